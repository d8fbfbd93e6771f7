"""The OAuth tokens of one MCP server. All sandboxes and commands share them, so each is refreshed once."""

import time

import msgspec

from sbx.errors import SbxError
from sbx.mcp.servers import ServerConfig
from sbx.secrets.backends import backend
from sbx.state import paths
from sbx.state.files import locked

_VERSION = 1


class _Stored(msgspec.Struct):
    version: int = _VERSION
    # By the SDK's key: its value, and when that expires.
    values: dict[str, tuple[str, float | None]] = {}


class TokenStore:
    """Every call may block."""

    def __init__(self, server: ServerConfig) -> None:
        assert server.oauth
        self._backend, self._slot = backend(server.oauth.backend), f"mcp-login.{server.id}"

    def _read(self) -> dict[str, tuple[str, float | None]]:
        try:
            stored = msgspec.json.decode(self._backend.get(self._slot) or "{}", type=_Stored)
        except msgspec.DecodeError:
            stored = None
        if stored is None or stored.version != _VERSION:
            raise SbxError("the stored login cannot be read", "`sbx mcp logout` removes it")
        return {key: each for key, each in stored.values.items() if each[1] is None or each[1] > time.time()}

    def get(self, key: str) -> str | None:
        return self._read().get(key, (None,))[0]

    def compare_and_set(self, key: str, expected: str | None, value: str | None, ttl: int | None) -> bool:
        with locked(paths.data_dir() / ".mcp-login.lock"):
            values = self._read()
            if values.pop(key, (None,))[0] != expected:
                return False
            if value is not None:
                values[key] = (value, None if ttl is None else time.time() + ttl)
            self._backend.put(self._slot, msgspec.json.encode(_Stored(values=values)).decode())
            return True

    def clear(self) -> None:
        with locked(paths.data_dir() / ".mcp-login.lock"):
            self._backend.delete(self._slot)
