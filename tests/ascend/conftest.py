import pytest

from tests.ascend.installing import installer


@pytest.fixture
def install(monkeypatch):
    with installer(monkeypatch) as install:
        yield install
