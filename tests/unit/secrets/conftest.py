import io
import sys

import keyring.backends.fail
import keyring.core
import pytest

from tests.support.inline import cli


@pytest.fixture
def secret(folders, monkeypatch):
    """`sbx secret`, with `value` on its stdin."""
    # keyring remembers its choice of backend.
    keyring.core.init_backend()

    def run(*args, value=b"", status=0):
        data = value if isinstance(value, bytes) else value.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli("secret", *args, status=status)

    yield run
    keyring.set_keyring(keyring.backends.fail.Keyring())
