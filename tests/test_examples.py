"""Every recipe in examples/ takes a step through the command line, with a tiny model of its family."""

import functools
import json
import math
import re
import runpy
from pathlib import Path

import pytest

from tests import tiny
from tests.data.encoding import vocabularies
from tests.in_process import invoke
from tests.models import original_chatglm
from tests.test_reports import write_glm4
from tests.vision import seeing
from tunewright.recipe import read_recipe

EXAMPLES = Path(__file__).parents[1] / "examples"
RECIPES = sorted(file.relative_to(EXAMPLES).as_posix() for file in EXAMPLES.rglob("*.yaml"))
USING_LORA = ["export.yaml", "predict.yaml"]


def write_text_model(family, template, folder):
    tokenizer = tiny.tokenizer()
    if template:
        tokenizer.chat_template = vocabularies.published_template(template)
    tokenizer.save_pretrained(folder)
    tiny.model(family).bfloat16().save_pretrained(folder)  # as published, so a faint adapter would not export


WRITERS = {  # by the start of a model's name, the first that fits
    "Qwen/Qwen2-VL": functools.partial(seeing.write_model, "qwen2_vl"),
    "Qwen/Qwen2.5-VL": functools.partial(seeing.write_model, "qwen2_5_vl"),
    "Qwen/Qwen2": functools.partial(write_text_model, "qwen2", "qwen2_5"),
    "HuggingFaceTB/SmolLM2": functools.partial(write_text_model, "llama", None),
    "mistralai/": functools.partial(write_text_model, "mistral", None),
    "THUDM/glm-4": write_glm4,
    "THUDM/chatglm2": original_chatglm.write_checkpoint,
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    @functools.cache
    def written(start):
        folder = tmp_path_factory.mktemp("model")
        WRITERS[start](folder)
        return folder

    return lambda name: written(next(start for start in WRITERS if name.startswith(start)))


@pytest.fixture
def run_example(stand_in, tmp_path, monkeypatch):
    """From a working folder that has examples/, as the repository's root does."""
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(command, name, *words):
        recipe = read_recipe(f"examples/{name}")
        model = stand_in(recipe.model.model_name_or_path)
        invoke(command, f"examples/{name}", f"model_name_or_path={model}", "use_cpu=true", *words)
        return recipe

    return run


@pytest.mark.parametrize("name", [name for name in RECIPES if name not in USING_LORA])
def test_a_training_recipe_takes_a_step_and_drops_no_row(run_example, name, caplog):
    if name == "demo/recipe.yaml":  # its script writes the data first
        task = runpy.run_path(str(EXAMPLES / "demo" / "orders.py"))
        file = Path(read_recipe(EXAMPLES / name).data.dataset[0])
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(task["orders"](48, **task["TRAINING"])))
    folder = run_example("train", name, "max_steps=1").output.output_dir
    assert 0 < json.loads((folder / "train_results.json").read_text())["train_loss"] < math.inf
    assert list(folder.glob("*.safetensors"))
    assert "Dropped" not in caplog.text


def test_the_lora_run_is_scored_and_exported(run_example):
    run_example("train", "lora.yaml")
    scored = run_example("predict", "predict.yaml", "--compare").output.output_dir
    rows = [json.loads(line) for line in (scored / "generated_predictions.jsonl").read_text("utf-8").split("\n")[:-1]]
    assert [row["label"] for row in rows[::3]] == ["At 6:40.", "半价。"]
    assert (run_example("export", "export.yaml").export.export_dir / "model.safetensors").is_file()


def test_each_recipe_says_what_it_is_and_is_listed():
    listed = re.findall(r"\]\((\S+\.yaml)\)", (EXAMPLES / "README.md").read_text("utf-8"))
    assert sorted([*listed, "demo/recipe.yaml"]) == RECIPES
    assert all((EXAMPLES / name).read_text("utf-8").startswith("# ") for name in RECIPES)
