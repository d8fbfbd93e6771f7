import logging

import pytest

from tests.support.proxy import Rig


@pytest.fixture
def rig(folders, monkeypatch, caplog):
    for name in ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    # The host's store is slow to load, and no server here is in it.
    monkeypatch.setenv("SSL_CERT_FILE", "/dev/null")
    with Rig(folders) as made:
        yield made
    assert [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []
