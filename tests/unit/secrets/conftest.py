import io
import sys
from types import SimpleNamespace

import pytest

from sbx.cli.main import main


@pytest.fixture
def secret(folders, monkeypatch, capsys):
    """`sbx secret`, in this process."""
    # keyring remembers its choice of backend.
    monkeypatch.setattr("keyring.core._keyring_backend", None)

    def run(*args, value=b"", status=0):
        data = value if isinstance(value, bytes) else value.encode()
        monkeypatch.setattr(sys, "argv", ["sbx", "secret", *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return run
