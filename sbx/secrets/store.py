"""The user's secrets. The catalogue says where each may go; the values are kept apart from it."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Literal

import msgspec

from sbx import process
from sbx.errors import NotFoundError, SbxError, UsageError
from sbx.secrets import loans
from sbx.secrets.backends import Kind, backend
from sbx.secrets.services import Binding, known_services
from sbx.state import paths
from sbx.state import store as sandboxes
from sbx.state.files import Document

MAX_VALUE = 16 * 1024
LOGIN_PREFIX = "login:"
COMMAND_TIMEOUT = 30
_MAX_OUTPUT = 4 * MAX_VALUE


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
    def under(cls, name: str, terms: loans.Terms) -> "LentSecret":
        return cls(name=name, binding=terms.binding, updated=terms.updated)


class _Catalogue(Document):
    secrets: dict[str, Secret] = {}


def _path() -> Path:
    return paths.data_dir() / "secrets.json"


def stored() -> dict[str, Secret]:
    return _Catalogue.load_or_new(_path()).secrets


def find(name: str) -> Secret | None:
    """The stored secret, or else a known service that has no value yet."""
    if loan := loans.held().get(name):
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
    known = sandboxes.sandboxes()
    shared = [Path(each.project) for each in known if each.is_live]
    shared += [Path(mount.host) for each in known for mount in each.mounts if not mount.read_only]
    return process.clean_path(shared)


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
