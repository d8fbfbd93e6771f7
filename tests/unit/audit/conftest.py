import pytest

from sbx.audit import chain
from sbx.audit.log import AuditLog


@pytest.fixture
def log(folders):
    with AuditLog("abc", "shop") as opened:
        yield opened


@pytest.fixture
def folder(folders):
    return chain.trails_dir() / "abc"
