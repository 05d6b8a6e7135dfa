import re
import shlex
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunewright.errors import RecipeError, TunewrightError
from tunewright.recipe import FIELDS, SECRET_KEYS, read_arguments, read_recipe
from tunewright.recipe.documents import write_yaml
from tunewright.ui import form
from tunewright.ui.runs import Workspace

BASE = {"model_name_or_path": "org/1.10", "dataset": "a,b", "output_dir": "saves/007"}
WRITTEN = {
    "learning_rate": st.floats(1e-9, 1),
    "num_train_epochs": st.sampled_from([1, 2.5, 10.0]),
    "lora_r": st.integers(1, 512),
    "lora_target": st.sampled_from(["q_proj,v_proj", ["q_proj", "k_proj"]]),
    "enable_thinking": st.sampled_from([True, False, None]),
    "gradient_checkpointing": st.sampled_from([True, "False", "yes", None]),
    "quantization_bit": st.sampled_from([4, "8", None]),
    "save_strategy": st.sampled_from(["no", "Epoch", False]),
    "default_system": st.sampled_from(["Be brief.", '"quoted" $HOME `x`\nsecond line', "--flag", "null", "42"]),
    "deepspeed": st.just({"zero_optimization": {"stage": 2}}),
    "flash_attn": st.just("auto"),
}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.fixed_dictionaries({}, optional=WRITTEN))
def test_a_recipe_means_the_same_after_the_form_as_a_file_and_as_a_command(tmp_path_factory, written):
    expected, file = read_recipe(BASE | written), tmp_path_factory.getbasetemp() / "saved.yaml"
    values = form.given(form.filled(BASE | written))
    file.write_text(write_yaml(form.checked(values, Workspace(Path("data"), Path("saves")))))
    assert read_recipe(file) == expected
    assert read_arguments(shlex.split(form.command_line(values).replace(" \\\n", " "))[2:]) == expected


def test_every_setting_of_a_finished_run_survives_the_form():
    recipe = read_recipe(BASE, lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr": 1e-6})
    assert read_recipe(form.given(form.filled(recipe.resolved()))) == recipe


def test_choices_come_from_the_schema():
    assert form.options("quantization_bit") == ["4", "8"]
    assert form.options("use_dora") == ["true", "false"]
    assert form.options("enable_thinking") == ["true", "false", "null"]
    assert {"pt", "sft"} <= set(form.options("stage")) and not form.options("lora_rank")


OTHERS_SECRETS = ["hf_auth_token", "hub_token", "om_hub_token", "push_to_hub_token", "swanlab_api_key"]
OTHERS_SECRETS += ["swanlab_lark_secret", "swanlab_lark_webhook_url"]


def test_no_setting_is_mistaken_for_a_secret():
    assert set(filter(form.is_secret, FIELDS)) == SECRET_KEYS


@pytest.mark.parametrize("key", [*sorted(SECRET_KEYS), *OTHERS_SECRETS])
def test_a_secret_is_neither_loaded_nor_taken(key):
    assert "s3cret" not in str(form.filled({key: "s3cret"}))
    with pytest.raises(RecipeError) as refusal:
        form.given({form.OTHER: f"{key.upper()} = s3cret"})
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("values", "keys"),
    [
        ({"learning_rate": "fast", "lora_rank": "0"}, {"learning_rate", "lora_rank"}),
        ({"dataset": []}, {"dataset"}),
        ({"model_name_or_path": " "}, {"model_name_or_path"}),
        ({"bf16": "true", "fp16": "true"}, {"bf16"}),
        ({"output_dir": "saves"}, {"output_dir"}),
        ({"output_dir": "saves/../elsewhere"}, {"output_dir"}),
        ({"dataset": ["private.txt"]}, {"dataset"}),
        ({"eval_dataset": "../private.txt"}, {"eval_dataset"}),
        ({"dataset_dir": "."}, {"dataset_dir"}),
        ({form.OTHER: "lora_rank 4"}, {form.OTHER}),
        ({"lora_rank": "4", form.OTHER: "lora_r=8"}, {form.OTHER}),
    ],
)
def test_a_fault_is_laid_at_its_field(workspace, values, keys):
    Path("private.txt").touch()
    with pytest.raises(RecipeError) as refusal:
        form.checked(form.given(BASE | values), workspace)
    assert set(form.faults_by_key(str(refusal.value))) == keys


def test_the_common_faults_of_a_form_are_told_in_chinese(workspace):
    from tunewright.ui.words import Words

    Path("private.txt").touch()
    faulty = [
        {"learning_rate": "fast", "lora_rank": "1.5", "use_dora": "{maybe}"},
        {"lora_rank": "0", "warmup_ratio": "2", "adam_epsilon": "0", "lora_dropout": "1"},
        {"model_name_or_path": ""},
        {"dataset": "", "do_train": "true", "num_train_epochs": "0", "streaming": "true", "do_predict": "true"},
        {"bf16": "true", "fp16": "true", "val_size": "1", "eval_dataset": "c"},
        {"train_on_prompt": "true", "mask_history": "true", "adapter_name_or_path": "a", "finetuning_type": "full"},
        {"quantization_bit": "4", "finetuning_type": "full", "precision": "fp8"},
        {"eval_on_start": "true", "load_best_model_at_end": "true"},
        {"output_dir": "elsewhere"},
        {"dataset": "private.txt"},
        *({form.OTHER: line} for line in ("lora_rnk=4", "lora_rank 4", "dataset=c", "hub_token=x")),
    ]
    attempts = [partial(lambda values: form.checked(form.given(BASE | values), workspace), each) for each in faulty]
    attempts.append(partial(form.checked, {"model_name_or_path": "a"}, workspace, to_train=False))
    attempts.append(partial(workspace.keep_upload, Path("a.exe")))
    t, said = Words("zh"), []
    for attempt in attempts:
        with pytest.raises(TunewrightError) as refusal:
            attempt()
        said += t.fault(str(refusal.value)).splitlines()
    assert [line for line in said if re.search(r"[a-z]+ [a-z]+ [a-z]+", line)] == []
    assert {"use_dora 应为 true 或 false，而不是 '{maybe}'。", "lora_rank 不能小于 1，现在是 '0'。"} <= set(said)
    assert "无法识别配置项 lora_rnk。是不是想写 lora_rank？" in said
    assert t.fault("Something else.") == "Something else."


def test_a_reward_models_predictions_are_shown_as_rewards():
    from tunewright.ui.words import Words

    rows = [{"chosen": 1.25, "rejected": -0.5}]
    shown = Words("en").show.predictions(["predict_accuracy"], {"predict_accuracy": 1.0}, rows, "file")
    cells = re.findall(r"<(?:th|p)>(.*?)</", shown.partition('class="answers"')[2])
    assert cells == ["chosen", "rejected", "1.25", "-0.5"]
    assert "Base model" not in shown


def test_chinese_keeps_up_with_the_pages_and_falls_back_to_english():
    from tunewright.ui import words
    from tunewright.ui.pages.parts import TITLES

    t, folder = words.Words("zh"), Path(words.__file__).parent
    source = "".join(file.read_text() for file in folder.rglob("*") if file.suffix in (".py", ".html"))
    english = [*re.findall(r'\bt\(\s*"([^"]+)"', source), *TITLES.values()]
    assert [text for text in english if text not in t._words] == ["Top-p"]
    for english, chinese in t._words.items():
        assert sorted(re.findall(r"{\w+}", english)) == sorted(re.findall(r"{\w+}", chinese))
    assert t._keys.keys() <= FIELDS.keys()
    assert t.describe("lora_rank") == "适配器矩阵的秩。"
    assert t.describe("hf_hub_token") == FIELDS["hf_hub_token"].description
