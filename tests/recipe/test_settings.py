import contextlib
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tunewright.errors import RecipeError
from tunewright.recipe import read_arguments, read_recipe
from tunewright.recipe.keys import KNOWN_KEYS

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize(
    ("keys", "implied"),
    [
        ({}, {"packing": False, "do_eval": False}),
        ({"stage": "PT"}, {"packing": True, "stage": "pt"}),
        ({"stage": "pt", "packing": False}, {"packing": False}),
        ({"neat_packing": True, "packing": False}, {"packing": True}),
        ({"eval_strategy": "steps", "logging_steps": 0.25}, {"do_eval": True, "eval_steps": 0.25}),
        ({"eval_strategy": False}, {"do_eval": False, "eval_strategy": "no"}),
        ({"save_steps": 0, "save_total_limit": -1}, {"save_strategy": "no", "save_total_limit": None}),
        ({"resume_from_checkpoint": "false", "max_steps": 0}, {"resume_from_checkpoint": None, "max_steps": -1}),
        ({"resume_from_checkpoint": Path("a/checkpoint-1")}, {"resume_from_checkpoint": "a/checkpoint-1"}),
        ({"report_to": "wandb,TensorBoard"}, {"report_to": ["tensorboard"]}),
        ({"output_dir": "~/run", "dataset": "~/d.csv"}, {"output_dir": "/me/run", "dataset": ["/me/d.csv"]}),
        ({"output_dir": "", "lora_rank": None}, {"output_dir": None, "lora_rank": 8}),
    ],
)
def test_implied_values(read, monkeypatch, keys, implied):
    monkeypatch.setenv("HOME", "/me")
    resolved = read(**keys).resolved()
    assert {key: resolved[key] for key in implied} == implied


@pytest.mark.parametrize(
    ("keys", "recompute"),
    [
        ({}, None),
        ({"disable_gradient_checkpointing": False}, None),
        ({"disable_gradient_checkpointing": True}, False),
        ({"gradient_checkpointing": False}, False),
        ({"activation_checkpointing": True, "disable_gradient_checkpointing": False}, True),
    ],
)
def test_recompute(read, keys, recompute):
    assert read(**keys).compute.recompute is recompute


def test_derived_numbers(read):
    assert (read(lora_rank=5).tuning.alpha, read(lora_alpha=3).tuning.alpha) == (10, 3)
    warmups = [{}, {"warmup_ratio": 0.1}, {"warmup_steps": 0.5}, {"warmup_steps": 1, "warmup_ratio": 0.9}]
    assert [read(**keys).optimizer.warmup(25) for keys in warmups] == [0, 3, 13, 1]
    optimizer = read(lr_scheduler_type="warmup_stable_decay", warmup_steps=10).optimizer
    assert optimizer.scheduler_arguments(100) == {"num_decay_steps": 60}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_name_or_path": None}, "model_name_or_path is missing"),
        ({"dataset": None}, "dataset is missing"),
        ({"output_dir": None}, "output_dir is missing"),
        ({"model_name_or_path": ".", "output_dir": "./"}, "base model's own folder"),
        ({"eval_strategy": "epoch"}, "eval_strategy asks for evaluation"),
        ({"eval_on_start": True}, "eval_on_start asks for evaluation"),
        ({"streaming": True}, "set max_steps"),
        ({"num_train_epochs": 0}, "num_train_epochs is 0"),
        ({"learning_rate": "nan"}, "learning_rate should be a finite number"),
        ({"learning_rate": "0,1"}, "learning_rate should be a number"),
        ({"lora_rank": 1.5}, "lora_rank should be a whole number"),
        ({"lora_dropout": 1}, "lora_dropout should be less than 1"),
        ({"lora_target": []}, "lora_target should name at least one"),
        ({"save_steps": 2.5}, "save_steps must be a whole number, or a fraction"),
        ({"lr_scheduler_type": "cosin"}, "Did you mean cosine?"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"min_lr": 0}}, "cosine schedule takes num_cycles"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "needs one of min_lr and min_lr_rate"),
        ({"report_to": "tensorbord"}, "Did you mean tensorboard?"),
        ({"bf16": True, "fp16": True}, "bf16 and fp16"),
        ({"val_size": 0.1, "eval_dataset": "e"}, "val_size and eval_dataset"),
        ({"mask_history": True, "train_on_prompt": True}, "contradict"),
        ({"mask_history": True, "stage": "pt"}, "are for stage: sft"),
        ({"adapter_name_or_path": "a", "finetuning_type": "full"}, "needs finetuning_type: lora"),
        ({"interleave_probs": "1"}, "needs a mix_strategy"),
        ({"interleave_probs": "0.5,0.5", "mix_strategy": "interleave_over"}, "has 2 values, and dataset has 1"),
        ({"interleave_probs": 0.5, "mix_strategy": "interleave_over"}, "add up to 1"),
    ],
)
def test_faults(fault, keys, message):
    assert message in fault(**keys)


def test_all_faults_come_at_once(fault):
    assert len(fault(lora_rank="x", seed=-1, stage="y").splitlines()) == 3


def test_secrets_are_usable_and_never_written(read):
    recipe = read(hf_auth_token="SECRET1", ms_hub_token="SECRET2", swanlab_api_key="SECRET3", hub_token="SECRET4")
    assert recipe.model.hf_hub_token.get_secret_value() == "SECRET1"
    assert "SECRET" not in f"{recipe!r}{recipe.resolved()}{recipe.to_yaml()}"


def test_different_jobs_are_not_equal(read):
    assert read() != read(seed=1)
    assert read() != read(stage="dpo")


PATHS = st.from_regex(r"[a-z0-9][a-z0-9 ,:#.=数]{0,8}[a-z0-9]", fullmatch=True).filter(lambda path: path != "null")


@seeded
@given(
    st.fixed_dictionaries(
        {"model_name_or_path": PATHS},
        optional={
            "default_system": st.text(max_size=200) | st.sampled_from(["null", "no", "None", "1e3", " a\n\n b "]),
            "dataset": st.lists(PATHS, max_size=2),
            "learning_rate": st.floats(0, 1),
            "enable_thinking": st.none() | st.booleans(),
            "eval_strategy": st.sampled_from(["no", "steps", "epoch"]),
            "stage": st.sampled_from(["pt", "sft", "dpo", "orpo"]),
            "quantization_bit": st.sampled_from([4, "8", None]),
            "do_predict": st.booleans(),
            "deepspeed": st.sampled_from(["gone.json", "examples/deepspeed/ds_z2_config.json"]),
        },
    )
)
def test_the_resolved_recipe_reads_back_equal(values):
    recipe = read_recipe(values)
    Path("r.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
    Path("r.json").write_text(json.dumps(recipe.resolved()))
    for source in ("r.yaml", "r.json"):
        again = read_recipe(source)
        assert (again.encoding, again.optimizer, again.data) == (recipe.encoding, recipe.optimizer, recipe.data)
        assert {refusal.key for refusal in again.refusals} == {refusal.key for refusal in recipe.refusals}
    assert read_recipe(recipe.resolved()) == read_recipe("r.yaml") == recipe
    assert yaml.safe_load(recipe.to_yaml()) == recipe.resolved()


ODD_VALUES = [True, False, 0, -1, 0.5, "1e999", 10**400, "x", "", "{", "{a: [}", "a\0", [], [None], [[1]], {"a": 1}]


@pytest.mark.parametrize("value", ODD_VALUES, ids=lambda value: repr(value)[:12])
def test_any_value_for_any_key_is_read_or_explained(read, value):
    explained = 0
    for key in sorted(KNOWN_KEYS):
        try:
            recipe = read(**{key: value})
            json.dumps(recipe.resolved())
            recipe.check_trainable()
        except RecipeError:
            explained += 1
    assert 0 < explained < len(KNOWN_KEYS)


@settings(seeded, max_examples=300)
@given(
    st.lists(st.sampled_from([*"\n\n \t:：-[]{}&*!|>%?'\"\\#,=.", ": ", "- ", "--", "seed", "a", "---"]), max_size=14)
)
def test_any_text_is_read_or_explained(pieces):
    Path("r.yaml").write_text("model_name_or_path: m\n" + "".join(pieces), encoding="utf-8")
    for argv in (["r.yaml"], ["--model_name_or_path=m", *"".join(pieces).split(" ")]):
        with contextlib.suppress(RecipeError):
            assert read_arguments(argv).model.model_name_or_path.startswith("m")


def test_fp8_is_a_precision_under_either_key(read):
    assert read(fp8=True) == read(fp8="true", precision="auto") == read(precision="FP8") != read(fp8=False)
    assert read(fp8=True, bf16=True).compute.precision == "fp8"
    read(precision="fp8", sharding="zero2", offload="optimizer").check_trainable()
    overruled = read(fp8=True, precision="bf16")
    assert (overruled.compute.precision, overruled.notes) == ("bf16", ("These have no effect here: fp8.",))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"finetuning_type": "full"}, "finetuning_type: full"),
        ({"finetuning_type": "freeze"}, "finetuning_type: freeze"),
        ({"quantization_bit": 4}, "quantization_bit"),
        ({"use_dora": True}, "use_dora"),
        ({"engine": "deepspeed"}, "engine: deepspeed"),
        ({"deepspeed": "examples/deepspeed/ds_z3_config.json"}, "sharding: zero3"),
        ({"offload": "all"}, "offload: all"),
    ],
)
def test_fp8_is_refused_where_weights_are_not_frozen_and_whole(read, fault, keys, named):
    before, remedy = fault(precision="fp8", **keys).split(": use ")
    assert before.endswith(named)
    key, value = remedy.removesuffix(", or precision: bf16").split(": ")
    read(precision="fp8", **keys | {key: value}).check_trainable()
