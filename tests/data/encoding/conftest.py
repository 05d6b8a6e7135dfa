import pytest

from tests.data.encoding import vocabularies
from tunewright.hub import model_folder
from tunewright.recipe import ModelSettings


@pytest.fixture
def chatml(tmp_path):
    return vocabularies.small(tmp_path / "chatml", vocabularies.CHATML)


@pytest.fixture
def bare(tmp_path):
    """A model with every family's tokens and no chat template."""
    return vocabularies.small(tmp_path / "bare")


@pytest.fixture
def published(tmp_path):
    return lambda name: vocabularies.small_for(tmp_path / name, vocabularies.published_template(name))


@pytest.fixture(scope="session")
def smollm2_vocabulary():
    return model_folder(ModelSettings(model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct"), weights=False)


@pytest.fixture(scope="session")
def qwen_vocabulary(tmp_path_factory):
    return vocabularies.qwen(tmp_path_factory.mktemp("qwen"), vocabularies.published_template("qwen2_5"))


@pytest.fixture(scope="session")
def mistral_v1_vocabulary(tmp_path_factory):
    return vocabularies.mistral(tmp_path_factory.mktemp("mistral"), "tokenizer.model.v1")


@pytest.fixture(scope="session")
def mistral_v3_vocabulary(tmp_path_factory):
    template = vocabularies.published_template("mistral_7b_v0_3")
    return vocabularies.mistral(
        tmp_path_factory.mktemp("mistral"), "mistral_instruct_tokenizer_240323.model.v3", template
    )
