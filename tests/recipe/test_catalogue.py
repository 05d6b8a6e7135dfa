import dataclasses
import inspect
from collections import Counter
from pathlib import Path

import pytest

from tunewright.recipe import FIELDS, read_recipe
from tunewright.recipe.catalogue import LOOKALIKES, NO_EFFECT, REFUSED, REFUSED_VALUES, RENAMED, TRANSLATED
from tunewright.recipe.keys import KNOWN_KEYS
from tunewright.recipe.reference import key_reference
from tunewright.recipe.sections.schedules import ScheduleName


def keys_of(groups):
    return [key for group in groups for key in group.keys]


def test_each_key_has_exactly_one_fate():
    counts = Counter([*FIELDS, *RENAMED, *TRANSLATED, *keys_of(REFUSED), *keys_of(NO_EFFECT)])
    assert [key for key, count in counts.items() if count > 1] == []
    assert {*RENAMED.values(), *LOOKALIKES.values(), *REFUSED_VALUES} <= KNOWN_KEYS - RENAMED.keys()
    assert [key for key, field in FIELDS.items() if not field.description] == []


def test_the_reference_is_current():
    page = Path(__file__).parents[2] / "docs" / "recipe-keys.md"
    assert page.read_text(encoding="utf-8") == key_reference(), f"Run: python -m tunewright.recipe.reference {page}"
    assert [key for key in KNOWN_KEYS if f"`{key}`" not in page.read_text(encoding="utf-8")] == []


def test_one_error_names_every_refusal(fault):
    message = fault(**dict.fromkeys(keys_of(REFUSED), "yes"), stage="ppo", data_seed=1)
    harmless_when_true = {key for group in REFUSED for key, value in group.keys.items() if value is True}
    for key in {*keys_of(REFUSED), "stage", "data_seed"} - harmless_when_true:
        assert f"\n  {key}: " in message


def test_one_note_lists_every_key_without_effect(read):
    recipe = read(**dict.fromkeys(keys_of(NO_EFFECT), "other"))
    assert recipe == read()
    assert recipe.notes == (f"These have no effect here: {', '.join(keys_of(NO_EFFECT))}.",)


@pytest.mark.parametrize("spell", [lambda value: value, str], ids=["typed", "text"])
def test_harmless_values_pass_in_silence(read, spell):
    defaults = {key: value for group in (*REFUSED, *NO_EFFECT) for key, value in group.keys.items()}
    recipe = read(**{key: spell(value[0] if isinstance(value, tuple) else value) for key, value in defaults.items()})
    assert (recipe.notes, recipe.refusals) == ((), ())


@pytest.mark.parametrize(
    ("keys", "idle"),
    [
        ({"finetuning_type": "full", "lora_rank": 4, "lora_target": "all"}, "lora_rank"),
        ({"finetuning_type": "freeze", "loraplus_lr_ratio": 4}, "loraplus_lr_ratio"),
        ({"num_layer_trainable": 4}, "num_layer_trainable"),
        ({"eval_steps": 10}, "eval_steps"),
        ({"lr_scheduler_type": "constant", "warmup_ratio": 0.1}, "warmup_ratio"),
    ],
)
def test_an_honoured_key_with_nothing_to_do_is_noted(read, keys, idle):
    assert read(**keys).notes == (f"These have no effect here: {idle}.",)


def test_another_tracker_is_a_note(read):
    recipe = read(report_to="wandb")
    recipe.check_trainable()
    assert "wandb" in recipe.notes[0]


@pytest.mark.parametrize(
    ("typo", "meant"),
    [("learing_rate", "learning_rate"), ("epochs", "num_train_epochs"), ("max_seq_length", "cutoff_len")],
)
def test_a_typo_gets_the_nearest_key(fault, typo, meant):
    assert f"unknown key {typo}. Did you mean {meant}?" in fault(**{typo: 1})


def test_allow_extra_args_passes_unknown_keys_but_not_refused_ones(read, fault, monkeypatch):
    monkeypatch.setenv("ALLOW_EXTRA_ARGS", "Y")
    assert read(mine=1) == read()
    assert "mine" in read(mine=1).notes[0]
    assert "use_galore" in fault(mine=1, use_galore=True)


@pytest.mark.slow
def test_transformers_keys_are_known_and_its_defaults_are_ours():
    from transformers import Seq2SeqTrainingArguments

    fields = [field for field in dataclasses.fields(Seq2SeqTrainingArguments) if field.init]
    assert {field.name for field in fields} - KNOWN_KEYS == set()
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    # We train, and choose these for ourselves, where transformers waits to be asked.
    for key in ("do_train", "torch_compile", "gradient_checkpointing", "activation_checkpointing"):
        defaults.pop(key, None)
    recipe = read_recipe(defaults, model_name_or_path="m")
    assert recipe.resolved() == read_recipe({"model_name_or_path": "m"}).resolved()
    assert recipe.notes == ()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize("name", ScheduleName.__args__)
def test_each_schedule_takes_the_arguments_that_transformers_does(read, name):
    import torch
    from transformers import get_scheduler
    from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION

    supplied = {"optimizer", "num_warmup_steps", "num_training_steps", "last_epoch", "min_lr"}
    names = set(inspect.signature(TYPE_TO_SCHEDULER_FUNCTION[name]).parameters) - supplied
    arguments = {key: "linear" if key.endswith("_type") else "1" for key in names}
    settings = read(lr_scheduler_type=name, lr_scheduler_kwargs=arguments).optimizer
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    schedule = get_scheduler(name, optimizer, 2, 10, settings.scheduler_arguments(10))
    assert set(settings.lr_scheduler_kwargs) == names
    assert schedule.lr_lambdas[0](2) == pytest.approx(1)
