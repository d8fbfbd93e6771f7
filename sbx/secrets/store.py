"""The user's secrets. The catalogue says where each may go; the values are kept apart from it.

A value is in a file, in the keyring or a command's output, so a call that needs one may block.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from sbx.base import paths, process
from sbx.base.errors import NotFoundError, SbxError, UsageError
from sbx.base.files import Document
from sbx.sandbox import store as sandboxes
from sbx.secrets.bindings import Binding, Terms, held_loans, known_services

if TYPE_CHECKING:
    from keyring.backend import KeyringBackend

Kind = Literal["keyring", "file"]

MAX_VALUE = 16 * 1024
LOGIN_PREFIX = "login:"
COMMAND_TIMEOUT = 30
_MAX_OUTPUT = 4 * MAX_VALUE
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


def find_keyring() -> "KeyringBackend | None":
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

    ring = find_keyring()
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


class SharedLogin(msgspec.Struct, kw_only=True):
    agent: str
    # The token endpoint, and the fields with which the agent named itself there.
    issuer: str
    client: dict[str, str] = {}
    # The agent's token file as it wrote it, with "{key}" for the placeholder.
    token_file: dict[str, Any] = {}


class Secret(msgspec.Struct, kw_only=True):
    name: str
    binding: Binding
    # Where the value is. Each new value gets a new slot, so a failed write loses nothing.
    backend: Kind | None = None
    slot: str = ""
    # Or a command that prints the value, and how many seconds its output stays valid.
    command: str | None = None
    ttl: float = 300
    # Or the profile under which AWS's credential chain finds it.
    aws_profile: str | None = None
    updated: float = 0
    # Set if the value is the tokens of an agent's login.
    login: SharedLogin | None = None

    @property
    def is_stored(self) -> bool:
        return self.backend is not None or self.expires

    @property
    def expires(self) -> bool:
        return self.command is not None or self.aws_profile is not None


class LentSecret(Secret):
    @classmethod
    def under(cls, name: str, terms: Terms) -> "LentSecret":
        return cls(name=name, binding=terms.binding, updated=terms.updated)


class _Catalogue(Document):
    secrets: dict[str, Secret] = {}


def _path() -> Path:
    return paths.data_dir() / "secrets.json"


def stored() -> dict[str, Secret]:
    return _Catalogue.load_or_new(_path()).secrets


def find(name: str) -> Secret | None:
    """The stored secret, or else a known service that has no value yet."""
    if loan := held_loans().get(name):
        return LentSecret.under(name, loan.terms)
    if secret := stored().get(name):
        return secret
    service = known_services().get(name)
    return Secret(name=name, binding=service.binding()) if service else None


def require(name: str) -> Secret:
    if secret := stored().get(name):
        return secret
    raise missing(name)


def command_to_set(name: str) -> str:
    if name.startswith(LOGIN_PREFIX):
        return f"sbx login {name.removeprefix(LOGIN_PREFIX)}"
    service = known_services().get(name)
    return f"sbx secret set {name} {service.flags if service else '--host HOST'}".rstrip()


def missing(name: str) -> SbxError:
    return NotFoundError(f'there is no secret "{name}"', command_to_set(name))


def checked_value(text: str) -> str:
    """The value without the space that pasting and `echo` put round it."""
    value = text.removeprefix("\ufeff").strip()
    if not value:
        raise UsageError("the value is empty", "give the key or token itself")
    if len(value) > MAX_VALUE or not value.isprintable():
        raise UsageError(
            f"the value must be one line of printable text, of at most {MAX_VALUE} characters",
            "give only the key or token, as UTF-8",
        )
    return value


def check_aws_value(value: str) -> None:
    if len(value.split()) not in (2, 3):
        raise UsageError(
            "AWS credentials are an access key's id, its secret and perhaps a session token, on one line",
            "or let sbx find them: sbx secret set aws --aws-profile default",
        )


def put(secret: Secret, value: str | None) -> None:
    """Store or replace a secret. `value` goes to `secret.backend`; a secret with a command has none."""
    secret.updated = time.time()
    with _Catalogue.edit(_path()) as catalogue:
        if secret.backend and value is not None:
            secret.slot = f"{secret.name}.{os.urandom(4).hex()}"
            backend(secret.backend).put(secret.slot, value)
        replaced = catalogue.secrets.get(secret.name)
        catalogue.secrets[secret.name] = secret
    if replaced and replaced.backend and replaced.slot != secret.slot:
        # A keyring that has gone away must not stop the move to another backend.
        with contextlib.suppress(SbxError):
            backend(replaced.backend).delete(replaced.slot)


def remove(name: str) -> None:
    """Remove the catalogue entry first, so that the secret is unusable even if deleting its value fails."""
    with _Catalogue.edit(_path()) as catalogue:
        secret = catalogue.secrets.pop(name, None)
    if secret and secret.backend:
        try:
            backend(secret.backend).delete(secret.slot)
        except SbxError as error:
            raise SbxError(
                f'secret "{name}" is out of use, but its value could not be deleted: {error.message}',
                f'delete the entry "{secret.slot}" from the {secret.backend} yourself',
            ) from None


def read(secret: Secret) -> str:
    """The value. It blocks: this may ask the keyring or run the secret's command."""
    if secret.login:
        raise SbxError(f'"{secret.name}" is only for the requests of {secret.login.agent}', "use an API key")
    if secret.aws_profile is not None:
        return ask_aws(secret.aws_profile, "credentials")
    if secret.command is not None:
        hint = "`sbx secret ls` shows the command; try it on the host"
        return _run(["/bin/sh", "-c", secret.command], f'the command of secret "{secret.name}"', hint)
    value = backend(secret.backend).get(secret.slot) if secret.backend else None
    if value is None:
        raise SbxError(f'secret "{secret.name}" has no value', f"sbx secret set {secret.name}")
    return value


def trusted_path() -> str:
    """PATH without the folders that some guest can write to."""
    return process.clean_path([folder for each in sandboxes.sandboxes() for folder in each.writable])


def ask_aws(profile: str, wanted: Literal["credentials", "region"]) -> str:
    hint = f"on the host, try `aws sts get-caller-identity --profile {profile}`, or `aws sso login`"
    words = [sys.executable, "-P", "-m", "sbx.secrets.aws", profile, wanted]
    return _run(words, f'the search for the {wanted} of AWS profile "{profile}"', hint)


def _run(words: list[str], what: str, hint: str) -> str:
    """Neither the command nor its output is ever quoted: the guest reads these errors."""
    with subprocess.Popen(
        words,
        cwd=paths.empty_dir(),
        env=os.environ | {"PATH": trusted_path()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as child:
        try:
            output = _output_of(child)
        except TimeoutError:
            raise SbxError(f"{what} ran for {COMMAND_TIMEOUT} s", hint) from None
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode and len(output) <= _MAX_OUTPUT:
        raise SbxError(f"{what} ended with status {child.returncode}", hint)
    try:
        return checked_value(output.decode(errors="surrogateescape"))
    except UsageError as error:
        raise SbxError(f"{what} gave no usable value: {error}", hint) from None


def _output_of(child: "subprocess.Popen[bytes]") -> bytes:
    """Read until the command exits. A daemon that it starts, such as gpg-agent, may keep the pipe open."""
    assert child.stdout is not None
    output, deadline = b"", time.monotonic() + COMMAND_TIMEOUT
    pipe = select.poll()
    pipe.register(child.stdout, select.POLLIN)
    while len(output) <= _MAX_OUTPUT:
        exited = child.poll() is not None
        if pipe.poll(0 if exited else 20):
            if data := os.read(child.stdout.fileno(), _MAX_OUTPUT):
                output += data
                continue
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(deadline - time.monotonic())
        if exited:
            break
        if time.monotonic() > deadline:
            raise TimeoutError
    return output
