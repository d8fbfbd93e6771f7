"""Agents' logins: who issues their tokens, where those may go, and whether a guest or the host holds them."""

import base64
import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec

from sbx.base import files, paths
from sbx.base.errors import SbxError
from sbx.config.reader import Section, checking, require
from sbx.policy.decision import Request
from sbx.sandbox.record import SandboxRecord
from sbx.secrets import store
from sbx.secrets.bindings import Binding, host_pattern
from sbx.secrets.store import Kind, Secret, backend

# Logins that a guest holds. The host keeps digests of their tokens, so that the proxy accepts no others.

# Per agent. Earlier tokens stay valid here, since a snapshot brings them back.
_KEPT = 1024


class GuestLogins(files.SandboxDocument):
    NAME: ClassVar[str] = "logins.json"

    # By agent, oldest first. An agent that signed in before sbx kept digests has no entry yet.
    digests: dict[str, list[str]] = {}


def token_digest(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def pin_guest_login(sandbox: SandboxRecord, agent: str, tokens: Iterable[str] = ()) -> list[str]:
    """Returns all of the agent's digests."""
    new = list(dict.fromkeys(token_digest(each.encode(errors="replace")) for each in tokens if each))
    with GuestLogins.editing(sandbox) as stored:
        earlier = [each for each in stored.digests.get(agent, ()) if each not in new]
        stored.digests[agent] = [*earlier, *new][-_KEPT:]
    return stored.digests[agent]


def forget_guest_login(sandbox: SandboxRecord, agent: str) -> None:
    with GuestLogins.editing(sandbox) as stored:
        stored.digests[agent] = []


# The messages of an OAuth token endpoint (RFC 6749), as agents send and receive them.

MAX_MESSAGE = 256 << 10
# Fields of an answer that hold a credential. The last is an API key that Anthropic's Console issues.
TOKEN_FIELDS = ("access_token", "refresh_token", "id_token", "raw_key")
# For a token whose end the provider does not state.
_ASSUMED_LIFETIME = 3600
# Agents refresh some minutes ahead.
_LEAD = 600


class Message(NamedTuple):
    fields: dict[str, Any]
    is_form: bool

    @classmethod
    def parse(cls, content: bytes, content_type: bytes) -> "Message":
        """Raises ValueError."""
        if content_type.lower().startswith(b"application/x-www-form-urlencoded"):
            return cls(dict(parse_qsl(content.decode(), keep_blank_values=True, errors="strict")), True)
        try:
            return cls(msgspec.json.decode(content, type=dict[str, Any]), False)
        except (msgspec.DecodeError, RecursionError):
            raise ValueError("it is neither a form nor a JSON object") from None

    def text(self, name: str) -> str:
        value = self.fields.get(name)
        return value if isinstance(value, str) else ""

    @property
    def content_type(self) -> bytes:
        return b"application/x-www-form-urlencoded" if self.is_form else b"application/json"

    def encode(self) -> bytes:
        """Without repeated fields, and no JSON that also reads as a form, so a server sees what sbx saw."""
        text = urlencode(self.fields) if self.is_form else json.dumps(self.fields).replace("&", "\\u0026")
        return text.encode()


class Tokens(msgspec.Struct, kw_only=True):
    format: int = 1
    access: str
    refresh: str = ""
    # The ID token without its signature. It says who the user is, and proves nothing.
    identity: str = ""
    scope: str = ""
    issued: float
    expires: float | None = None

    @classmethod
    def from_answer(cls, answer: Message, earlier: "Tokens | None" = None) -> "Tokens":
        """What the answer leaves out stays as it was."""
        now, access, signed = time.time(), answer.text("access_token"), answer.text("id_token")
        earlier = earlier or cls(access="", issued=now)
        expires = _stated_end(access)
        with contextlib.suppress(KeyError, TypeError, ValueError):
            expires = now + float(answer.fields["expires_in"])
        return cls(
            access=access,
            refresh=answer.text("refresh_token") or earlier.refresh,
            identity=f"{signed.rpartition('.')[0]}.dW5zaWduZWQ" if signed else earlier.identity,
            scope=answer.text("scope") or earlier.scope,
            issued=now,
            expires=expires,
        )

    @property
    def is_due(self) -> bool:
        end = self.expires or self.issued + _ASSUMED_LIFETIME
        return time.time() > end - min(_LEAD, (end - self.issued) / 2)

    def for_guest(self, placeholder: str, is_form: bool) -> Message:
        """Only fields that are known to be harmless."""
        fields = {
            "access_token": placeholder,
            "token_type": "Bearer",
            "refresh_token": self.refresh and placeholder,
            "id_token": self.identity,
            "scope": self.scope,
            "expires_in": self.expires and max(1, int(self.expires - time.time())),
        }
        return Message({name: value for name, value in fields.items() if value}, is_form)


def _stated_end(token: str) -> float | None:
    """The `exp` of a JSON Web Token."""
    with contextlib.suppress(IndexError, KeyError, TypeError, ValueError):
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    return None


SIGN_IN_TIME = 30 * 60


class Issuer(Section, kw_only=True):
    # Its OAuth token endpoint.
    url: str
    # Those that take its tokens.
    hosts: list[str]
    # Endpoints that answer a signed-in user with an API key.
    key_urls: list[str] = []
    # What the agent expects a token to start with.
    prefix: str = "sbx_"

    def __post_init__(self) -> None:
        for url in (self.url, *self.key_urls):
            plain = re.fullmatch(r"https://[a-z0-9.-]+/[\w./-]*", url)
            require(plain, "url", f"{url!r} is not a plain URL", "write it like https://example.com/token")
        with checking("hosts"):
            self.hosts = list(map(host_pattern, self.hosts))

    @property
    def binding(self) -> Binding:
        return Binding(hosts=self.hosts, prefix=self.prefix, length=len(self.prefix) + 36)


def _is_at(url: str, request: Request) -> bool:
    parts = urlsplit(url)
    return request.tls and (parts.hostname, 443, parts.path) == (request.host, request.port, request.path)


class AgentLogin(msgspec.Struct):
    agent: str
    issuers: list[Issuer] = []
    # The digests of the tokens that the guest may hold. None if it may hold none.
    digests: list[str] | None = None
    # Stores the digests of further tokens, and returns all. It blocks.
    pin: Callable[[Iterable[str]], list[str]] | None = None
    # Whether this sandbox only signs in for the host, and what that has yielded.
    for_host: bool = False
    captured: tuple[Secret, Tokens] | None = None
    _open_until: float = 0

    @property
    def is_open(self) -> bool:
        """Whether the user is signing in. At any other time a new token would be a stranger's."""
        return time.monotonic() < self._open_until

    def open(self) -> None:
        self._open_until = time.monotonic() + SIGN_IN_TIME

    def close(self) -> None:
        self._open_until = 0

    def covers(self, host: str, port: int) -> bool:
        return any(each.binding.covers(host, port) for each in self.issuers)

    def issuer_at(self, request: Request) -> Issuer | None:
        if not self.issuers and request.path.endswith("token"):  # a profile need not name them
            return Issuer(url="https://example.com/", hosts=[])
        return next((each for each in self.issuers if _is_at(each.url, request)), None)

    def issues_key_at(self, request: Request) -> bool:
        return any(_is_at(url, request) for each in self.issuers for url in each.key_urls)

    def accepts(self, token: bytes) -> bool:
        return token_digest(token) in reversed(self.digests or ())


# Logins that the host keeps for all sandboxes. Each is a secret whose value is a set of tokens.
# Whoever replaces or removes the tokens holds `locked`, since a refresh token works only once.


def shared_name(agent: str) -> str:
    """No secret of the user's can have such a name."""
    return f"{store.LOGIN_PREFIX}{agent}"


def find_shared(agent: str) -> Secret | None:
    return store.stored().get(shared_name(agent))


def _file(agent: str, suffix: str) -> Path:
    return paths.data_dir() / f".login-{agent}.{suffix}"


def locked_shared(name: str) -> contextlib.AbstractContextManager[None]:
    """`name` is the secret's. One that is no login needs no lock."""
    if not name.startswith(store.LOGIN_PREFIX):
        return contextlib.nullcontext()
    return files.locked(_file(name.removeprefix(store.LOGIN_PREFIX), "lock"))


def shared_stamp(agent: str) -> bytes:
    """It changes with the tokens, and is quicker to read than a keyring."""
    try:
        return _file(agent, "stamp").read_bytes()
    except FileNotFoundError:
        return b""


def read_shared(agent: str) -> Tokens:
    secret = find_shared(agent)
    value = backend(secret.backend).get(secret.slot) if secret and secret.backend else None
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(value or "", type=Tokens)
    raise SbxError(f"{agent} is not signed in", f"sbx login {agent}")


def check_backend(kind: Kind) -> None:
    """Raises if it cannot be used, as when the keyring is locked. Better before a sign-in than after."""
    backend(kind).get(store.LOGIN_PREFIX)


def put_shared(secret: Secret, tokens: Tokens) -> None:
    paths.private(paths.data_dir())
    with locked_shared(secret.name):
        store.put(secret, msgspec.json.encode(tokens).decode())


def rotate_shared(secret: Secret, tokens: Tokens) -> None:
    """The catalogue stays as it is, so no sandbox's requests are cut off."""
    assert secret.backend and secret.login
    backend(secret.backend).put(secret.slot, msgspec.json.encode(tokens).decode())
    files.write_atomic(_file(secret.login.agent, "stamp"), os.urandom(8))
