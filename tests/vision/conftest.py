import functools

import pytest

from tests.vision import seeing
from tunewright.data import prepare_data
from tunewright.recipe import read_recipe


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    return functools.cache(lambda family: seeing.write_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def job(seeing_model, tmp_path):
    """job(family, rows, **settings) is a recipe, as a mapping, for those rows beside the usual pictures."""
    seeing.write_media(tmp_path)

    def build(family="qwen2_vl", rows=None, **settings):
        rows = rows or seeing.mixed_rows(family)
        return {
            "model_name_or_path": str(seeing_model(family)),
            "dataset": seeing.write_rows(tmp_path / "rows.jsonl", rows),
            "output_dir": str(tmp_path / "run"),
            "per_device_train_batch_size": len(rows),
            "gradient_accumulation_steps": 1,
            "max_steps": 1,
            "logging_steps": 1,
            "precision": "fp32",
            "use_cpu": True,
        } | settings

    return build


@pytest.fixture
def prepare():
    def prepare(mapping):
        recipe = read_recipe(mapping)
        return prepare_data(recipe.model, recipe.data, recipe.encoding, recipe.schedule)

    return prepare
