import io
import sys

import pytest

from tests.support.inline import cli


@pytest.fixture
def secret(folders, monkeypatch):
    """`sbx secret`, with `value` on its stdin."""
    # keyring remembers its choice of backend.
    monkeypatch.setattr("keyring.core._keyring_backend", None)

    def run(*args, value=b"", status=0):
        data = value if isinstance(value, bytes) else value.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli("secret", *args, status=status)

    return run
