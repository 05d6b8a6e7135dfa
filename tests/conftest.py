import functools
import json
import os
import subprocess
import sys

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores. A folder's conftest may import torch
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no NVIDIA card")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """model_folder("qwen2") is a saved tiny model of that family."""
    from tests import tiny

    @functools.cache
    def build(family="llama", **changes):
        folder = tmp_path_factory.mktemp(family)
        tiny.model(family, **changes).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return folder

    return build


@pytest.fixture(scope="session")
def conversations():
    from tests import tiny

    return tiny.conversations(12)


@pytest.fixture
def recipe(model_folder, conversations, tmp_path):
    """Three steps of LoRA on a tiny Llama, as a mapping."""
    from tests import tiny

    tiny.write_sharegpt(tmp_path / "data", conversations)
    return {
        "model_name_or_path": str(model_folder()),
        "dataset": "chat",
        "dataset_dir": str(tmp_path / "data"),
        "output_dir": str(tmp_path / "run"),
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "precision": "fp32",
        "use_cpu": True,
    }


@pytest.fixture
def command(tmp_path):
    """The real command line for a recipe."""

    def build(subcommand, recipe, *words):
        (tmp_path / "recipe.json").write_text(json.dumps(recipe))
        return [sys.executable, "-m", "tunewright", subcommand, str(tmp_path / "recipe.json"), *words]

    return build


@pytest.fixture
def run(command):
    return lambda *arguments: subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300)
