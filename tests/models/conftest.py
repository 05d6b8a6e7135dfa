import pytest

from tests import oracle

pytest.register_assert_rewrite("tests.models.runs")


@pytest.fixture
def samples(model_folder, conversations):
    return oracle.encode(model_folder(), conversations)
