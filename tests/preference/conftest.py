import pytest

from tests import oracle
from tests.preference import papers


@pytest.fixture(scope="session")
def tuned_adapter(model_folder, tmp_path_factory):
    """With dropout, which these stages must turn off."""
    return str(oracle.write_random_adapter(model_folder(), tmp_path_factory.mktemp("adapter"), lora_dropout=0.3))


@pytest.fixture(scope="session")
def step(model_folder):
    return papers.tokenized(model_folder(), papers.rows())


@pytest.fixture
def recipe(recipe, tmp_path):
    """Two epochs of two steps, in the order of the rows."""
    dataset = papers.write(tmp_path / "rows.jsonl", papers.rows())
    steady = {"lr_scheduler_type": "constant", "learning_rate": 2e-3, "adam_epsilon": 1e-4, "disable_shuffling": True}
    return recipe | steady | {"stage": "dpo", "dataset": dataset, "num_train_epochs": 2}
