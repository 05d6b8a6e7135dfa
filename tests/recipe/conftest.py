import pytest

from tunewright.errors import RecipeError
from tunewright.recipe import read_recipe


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ALLOW_EXTRA_ARGS", raising=False)


@pytest.fixture
def read():
    """Reads a trainable recipe with the given keys on top."""
    return lambda **keys: read_recipe({"model_name_or_path": "m", "dataset": "d", "output_dir": "out"}, **keys)


@pytest.fixture
def fault(read):
    """The message with which such a recipe is turned down, while reading or before training."""

    def message(**keys):
        with pytest.raises(RecipeError) as caught:
            read(**keys).check_trainable()
        return str(caught.value)

    return message
