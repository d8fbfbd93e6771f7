"""Logins that the host keeps for all sandboxes. Each is a secret whose value is a set of tokens.

Whoever replaces or removes the tokens holds `locked`, since a refresh token works only once.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from sbx.errors import SbxError
from sbx.secrets import store
from sbx.secrets.backends import Kind, backend
from sbx.secrets.oauth import Tokens
from sbx.secrets.store import Secret
from sbx.state import files, paths


def name_of(agent: str) -> str:
    """No secret of the user's can have such a name."""
    return f"{store.LOGIN_PREFIX}{agent}"


def find(agent: str) -> Secret | None:
    return store.stored().get(name_of(agent))


def signed_out(agent: str) -> SbxError:
    return SbxError(f"{agent} is not signed in", f"sbx login {agent}")


def _file(agent: str, suffix: str) -> Path:
    return paths.data_dir() / f".login-{agent}.{suffix}"


def locked(name: str) -> contextlib.AbstractContextManager[None]:
    """`name` is the secret's. One that is no login needs no lock."""
    if not name.startswith(store.LOGIN_PREFIX):
        return contextlib.nullcontext()
    return files.locked(_file(name.removeprefix(store.LOGIN_PREFIX), "lock"))


def stamp(agent: str) -> bytes:
    """It changes with the tokens, and is quicker to read than a keyring."""
    try:
        return _file(agent, "stamp").read_bytes()
    except FileNotFoundError:
        return b""


def read(agent: str) -> Tokens:
    secret = find(agent)
    value = backend(secret.backend).get(secret.slot) if secret and secret.backend else None
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(value or "", type=Tokens)
    raise signed_out(agent)


def check_backend(kind: Kind) -> None:
    """Raises if it cannot be used, as when the keyring is locked. Better before a sign-in than after."""
    backend(kind).get(store.LOGIN_PREFIX)


def put(secret: Secret, tokens: Tokens) -> None:
    paths.private(paths.data_dir())
    with locked(secret.name):
        store.put(secret, msgspec.json.encode(tokens).decode())


def rotate(secret: Secret, tokens: Tokens) -> None:
    """The catalogue stays as it is, so no sandbox's requests are cut off."""
    assert secret.backend and secret.login
    backend(secret.backend).put(secret.slot, msgspec.json.encode(tokens).decode())
    files.write_atomic(_file(secret.login.agent, "stamp"), os.urandom(8))
