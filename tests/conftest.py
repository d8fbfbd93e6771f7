import pytest
from hypothesis import settings

from sbx import events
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


def pytest_collection_modifyitems(items):
    """So that neither worker idles: one builds its own image while the other builds the shared one, and the
    quick tests fill the end."""
    items.sort(key=lambda item: (item.path.name != "test_installed.py", not needs_vm(item)))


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
