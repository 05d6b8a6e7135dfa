import json

import pytest

import tunewright
from tests import tiny
from tests.inference.lessons import LESSONS, TEMPLATE


@pytest.fixture(scope="session")
def taught(model_folder, tmp_path_factory):
    """A run in which a tiny Llama has learnt the lessons by heart, a tool call among them."""
    folder = tmp_path_factory.mktemp("taught")
    (folder / "lessons.json").write_text(json.dumps(LESSONS))
    (folder / "short.jinja").write_text(TEMPLATE)
    settings = {"finetuning_type": "full", "learning_rate": 6e-3, "max_steps": 120, "precision": "fp32"}
    data = {"dataset": folder / "lessons.json", "template": str(folder / "short.jinja")}
    tunewright.train({"model_name_or_path": model_folder(), "output_dir": folder / "run"}, **settings, **data)
    (folder / "short.jinja").unlink()  # the run must not need it
    return folder / "run"


@pytest.fixture(scope="session")
def adapted(model_folder, tmp_path_factory):
    """The recipe of a finished LoRA run, with four of its twelve rows held out."""
    folder = tmp_path_factory.mktemp("adapted")
    tiny.write_sharegpt(folder, tiny.conversations(12))
    recipe = {
        "model_name_or_path": str(model_folder("qwen2")),
        "dataset": "chat",
        "dataset_dir": str(folder),
        "val_size": 4,
        "output_dir": str(folder / "run"),
        "default_system": "Be brief.",
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 3e-3,
        "precision": "fp32",
        "use_cpu": True,
    }
    tunewright.train(recipe)
    return recipe
