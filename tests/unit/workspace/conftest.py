import pytest

from tests.support.workspace import Bench


@pytest.fixture
def empty(folders, monkeypatch):
    return Bench(folders, monkeypatch)


@pytest.fixture
def bench(empty):
    empty.host("git init -q --template=; seq 20 >list; echo shop >README; git add .; git commit -qm Start")
    return empty
