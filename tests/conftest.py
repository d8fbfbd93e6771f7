import pytest
from hypothesis import settings

from sbx.base import events
from sbx.cli import output
from tests.support.cli import CACHE, REPOSITORY, Sbx, using

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def needs_vm(node):
    return node.path.parent in [
        REPOSITORY / "tests" / name for name in ("vm", "host", "tools", "arm64", "cluster")
    ]


def pytest_itemcollected(item):
    if needs_vm(item):
        item.add_marker(pytest.mark.vm)


def _turn(item):
    """So that neither worker idles. One starts with the longest file, and builds the image for it. The other
    meanwhile runs unit tests, which need no image. The rest of those are short, and fill the end."""
    if item.path.name == "test_devcontainer.py" and needs_vm(item):
        return 0
    if item.path.parent == REPOSITORY / "tests/unit/workspace":
        return 1
    return 2 if needs_vm(item) else 3


def pytest_collection_modifyitems(items):
    items.sort(key=_turn)


def _installation(request):
    made = Sbx(CACHE if needs_vm(request.node) else None)
    yield made
    made.destroy()


sbx = pytest.fixture(_installation, name="sbx")
module_sbx = pytest.fixture(_installation, name="module_sbx", scope="module")


@pytest.fixture
def folders(sbx):
    """Makes code in this process use the folders of the `sbx` fixture, which it returns, and print events."""
    with using(sbx), events.listening(output.event):
        yield sbx
