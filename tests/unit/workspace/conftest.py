import pytest

from tests.support.syncing import Pair
from tests.support.workspace import Bench, shell


@pytest.fixture
def empty(folders, monkeypatch):
    return Bench(folders, monkeypatch)


@pytest.fixture
def bench(empty):
    empty.host("git init -q --template=; seq 20 >list; echo shop >README; git add .; git commit -qm Start")
    return empty


@pytest.fixture
def start(folders):
    """Starts a sync of the project, which is a repository with one commit."""
    pairs = []
    folders.init_repository()
    folders.do = lambda script: shell(script, folders.project, folders.env)
    yield lambda *args, **how: pairs.append(Pair(folders, *args, **how)) or pairs[-1]
    for each in pairs:
        each.close()


@pytest.fixture
def pair(start):
    return start()
