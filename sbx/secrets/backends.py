"""The two places where values are kept. Every call may block."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from sbx.errors import SbxError
from sbx.state import paths
from sbx.state.files import Document

if TYPE_CHECKING:
    from keyring.backend import KeyringBackend

Kind = Literal["keyring", "file"]

_SERVICE = "sbx"
_USE_FILE = 'or put backend = "file" under [secrets] in config.toml and set the secret again'


class _Values(Document):
    values: dict[str, str] = {}


class FileBackend:
    @staticmethod
    def path() -> Path:
        return paths.data_dir() / "secret-values.json"

    def get(self, slot: str) -> str | None:
        return _Values.load_or_new(self.path()).values.get(slot)

    def put(self, slot: str, value: str) -> None:
        with _Values.edit(self.path()) as stored:
            stored.values[slot] = value

    def delete(self, slot: str) -> None:
        with _Values.edit(self.path()) as stored:
            stored.values.pop(slot, None)


class SystemKeyring:
    def get(self, slot: str) -> str | None:
        with _unlocked() as ring:
            return ring.get_password(_SERVICE, slot)

    def put(self, slot: str, value: str) -> None:
        with _unlocked() as ring:
            ring.set_password(_SERVICE, slot, value)

    def delete(self, slot: str) -> None:
        with _unlocked() as ring:
            if ring.get_password(_SERVICE, slot) is not None:
                ring.delete_password(_SERVICE, slot)


def backend(kind: Kind) -> FileBackend | SystemKeyring:
    return FileBackend() if kind == "file" else SystemKeyring()


def keyring_runs() -> bool:
    return _find_keyring() is not None


def _find_keyring() -> "KeyringBackend | None":
    import keyring
    from keyring.backends import chainer, fail, null

    try:
        ring = keyring.get_keyring()
    except Exception:  # a backend that the user's keyring settings name, and that cannot run here
        return None
    if isinstance(ring, chainer.ChainerBackend):
        ring = ring.backends[0]
    return None if isinstance(ring, fail.Keyring | null.Keyring) else ring


@contextlib.contextmanager
def _unlocked() -> Iterator["KeyringBackend"]:
    from keyring.backends import SecretService

    ring = _find_keyring()
    if ring is None:
        raise SbxError("no keyring is running", f"start one, {_USE_FILE}")
    try:
        if isinstance(ring, SecretService.Keyring):
            _refuse_if_locked()
        yield ring
    except SbxError:
        raise
    except Exception as error:  # each backend has errors of its own, whose text might quote the value
        raise SbxError(f"the keyring failed ({type(error).__name__})", f"unlock it, {_USE_FILE}") from None


def _refuse_if_locked() -> None:
    """Otherwise keyring would wait forever on an unlock dialog that nobody may see."""
    import secretstorage

    with contextlib.closing(secretstorage.dbus_init()) as bus:
        try:
            locked = secretstorage.Collection(bus).is_locked()
        except secretstorage.ItemNotFoundException:
            raise SbxError("the keyring has no default collection", f"create one, {_USE_FILE}") from None
    if locked:
        raise SbxError("the keyring is locked", f"unlock it, {_USE_FILE}")
