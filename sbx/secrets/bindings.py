"""Bindings, which say where a secret may be sent, in which headers, and what its placeholder looks like."""

import contextlib
import copy
import functools
import json
import os
import re
import secrets
import string
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec import field
from msgspec.structs import replace

from sbx.base import paths
from sbx.base.errors import UsageError
from sbx.config.reader import Section, read_toml
from sbx.http.names import HOST_LOOPBACK, Host, authority, split_authority
from sbx.http.urlpaths import read_path

_HEADER = re.compile(r"[a-z0-9][a-z0-9_-]{0,127}")
# The proxy writes these itself, or acts on them.
_RESERVED_HEADERS = re.compile(
    r"host|connection|keep-alive|upgrade|expect|te|(content|transfer|accept|proxy|sec-websocket)-(?!protocol).*"
)


class Binding(Section):
    # Each is a canonical name, maybe after "*.", "**." or "*-", then ":PORT". A service's may hold {region}.
    hosts: list[str] = []
    # The base URL of the gateway that takes the key in the service's place. `hosts` then holds its host.
    url: str | None = None
    # Whether the value is a set of AWS credentials. They are never sent: the proxy signs with them.
    signs: bool = False
    # Further variables for the guest. They are not secret.
    env: dict[str, str] = {}
    # The package client whose registry is the host, for a service that names none.
    registry: str | None = None
    # What holds the placeholder in the guest.
    variables: list[str] = []
    # Further variables of the host that may hold the value.
    also_from: list[str] = []
    # Lower case. The placeholder is swapped in these and nowhere else.
    headers: list[str] = field(default_factory=lambda: ["authorization"])
    # Query parameters by which the service also takes a token.
    parameters: list[str] = field(default_factory=lambda: ["access_token"])
    # The user name that git sends with the token.
    git_user: str | None = None
    # Whether the guest may use credentials of its own at these hosts.
    own_tokens: bool = False
    prefix: str = "sbx_"
    length: int = 40
    alphabet: str = string.ascii_letters + string.digits

    def covers(self, host: str, port: int) -> bool:
        """`host` must be canonical."""
        return any(_covers(pattern, f"{host}:{port}") for pattern in self.hosts)

    def new_placeholder(self) -> str:
        """Random, so it says nothing about the value, and shaped to pass a client's own checks."""
        count = self.length - len(self.prefix)
        return self.prefix + "".join(secrets.choice(self.alphabet) for _ in range(count))


def _covers(pattern: str, destination: str) -> bool:
    if "{region}" in pattern:  # not any label: "s3" there would name a stranger's bucket
        region = r"[a-z]{2,4}(-[a-z]+)+-\d"
        return bool(re.fullmatch(region.join(map(re.escape, pattern.split("{region}"))), destination))
    if pattern.startswith("**."):
        return destination.endswith(pattern[2:])
    if pattern.startswith("*"):
        return destination.endswith(pattern[1:]) and destination.count(".") == pattern.count(".")
    return destination == pattern


def host_pattern(text: str) -> str:
    """A name, a wildcard or a pasted URL, as `Binding.hosts` holds it."""
    scheme, is_url, rest = text.strip().partition("://")
    place = re.split("[/?#]", rest)[0] if is_url else scheme
    if "@" in place:
        raise UsageError("a host cannot hold a user name or password", "leave out all up to the '@'")
    stars = next((each for each in ("**.", "*.") if place.startswith(each)), "")
    host, port = split_authority(place.removeprefix(stars), 443)
    if port == 80 or (is_url and scheme.lower() not in ("https", "wss")):
        raise UsageError("a secret is sent only over TLS", "name the host alone, or its https:// URL")
    if stars and ("." not in host or host.address):
        raise UsageError(f"{text!r} would send the secret to strangers", "write it like *.example.com")
    return f"{stars}{host}:{port}"


def may_set_header(name: str) -> bool:
    return bool(_HEADER.fullmatch(name)) and not _RESERVED_HEADERS.fullmatch(name)


class Service(Binding):
    # The host's variables that name a gateway, each with the URL that it stands for. {} is its value.
    url_from: dict[str, str] = {}
    # The flags that `sbx secret set` needs for it.
    flags: str = ""
    # Whether a new secret of this name that is given --host is the user's own, and not this service's.
    yields_name: bool = False

    def binding(self) -> Binding:
        return Binding(**{key: copy.copy(getattr(self, key)) for key in Binding.__struct_fields__})


@functools.cache
def known_services() -> dict[str, Service]:
    files = sorted((paths.shipped("profiles") / "services").glob("*.toml"))
    return {path.stem: read_toml(path, Service) for path in files}


class Gateway(NamedTuple):
    """A server that takes a model service's requests and key in its place, as the guest reaches it."""

    scheme: str
    host: Host
    port: int
    path: str

    @classmethod
    def at(cls, url: str, named_by: str = "--url") -> "Gateway":
        """Errors do not quote the URL, which may hold a key."""
        try:
            parts = urlsplit(url.strip())
            host, port = split_authority(parts.netloc, 443 if parts.scheme == "https" else 80)
            path = parts.path.rstrip("/")
            has_extras = parts.query or parts.fragment or "*" in path or " " in path
            plain = not has_extras and read_path(path or "/")
        except (ValueError, UsageError):
            plain = None
        if not plain or parts.scheme not in ("http", "https"):
            raise UsageError(
                f"{named_by} is not a gateway's URL",
                "write it like https://llm.example.com/v1, with no password or query",
            )
        address = host.address
        if host == "localhost" or (address and (address.is_loopback or address.is_unspecified)):
            host = HOST_LOOPBACK
        if host != HOST_LOOPBACK and (parts.scheme == "http" or port == 80):
            raise UsageError(
                f"{named_by} would send a key over the network unencrypted",
                "use https://, or forward a port of localhost to it, as `ssh -L` does",
            )
        return cls(parts.scheme, host, port, path)

    @property
    def place(self) -> str:
        return authority(self.host, self.port)

    def __str__(self) -> str:
        usual = 443 if self.scheme == "https" else 80
        return f"{self.scheme}://{authority(self.host) if self.port == usual else self.place}{self.path}"


def bound_to_gateway(binding: Binding, gateway: Gateway) -> Binding:
    return replace(binding, url=str(gateway), hosts=[f"{gateway.host}:{gateway.port}"])


def unless_usual(name: str, gateway: Gateway) -> Gateway | None:
    """None if it is only the service's own host."""
    service = known_services().get(name)
    return None if service and service.covers(gateway.host, gateway.port) else gateway


def gateway_in_environment(name: str) -> tuple[str, Gateway] | None:
    """The variable of this process that names a gateway for that service, and the gateway."""
    service = known_services().get(name)
    for variable, template in service.url_from.items() if service else ():
        if value := os.environ.get(variable, "").strip():
            gateway = unless_usual(name, Gateway.at(template.replace("{}", value), f"${variable}"))
            return (variable, gateway) if gateway else None
    return None


# The headers that a user adds to an agent's model requests. They often hold a key, so they are a secret.
# The guest sends one header with a placeholder, and the proxy puts all of them in its place. Their values are
# never stored: each command hands them to the supervisor.

CUSTOM_HEADER = "x-sbx-headers"
HEADERS_PREFIX = "headers:"
# These switch features of the API, and the agent merges them with its own.
_PLAIN = ("anthropic-beta", "anthropic-version")
# Masking a short word, such as a team's name, would damage the model's answers.
_TOKEN = re.compile(r"(?=[A-Za-z_.~+/=-]*[0-9])[\w.~+/=-]{12,}|[\w.~+/=-]{24,}", re.ASCII)


def headers_name(agent: str) -> str:
    """No secret of the user's can have such a name."""
    return f"{HEADERS_PREFIX}{agent}"


def split_headers(text: str, place: str) -> tuple[list[str], str | None]:
    """The lines that the guest may have, and the secret's value, if any. Errors quote nothing."""
    plain, hidden = [], {}
    for number, line in enumerate(text.splitlines(), 1):
        name, colon, value = map(str.strip, line.partition(":"))
        if not line.strip():
            continue
        if not (colon and may_set_header(name.lower()) and value.isprintable()):
            raise UsageError(
                f"line {number} of {place} is not a header that sbx can send", "write it like X-Team: search"
            )
        if name.lower() in _PLAIN:
            plain.append(f"{name}: {value}")
        else:
            hidden[name.lower()] = value
    return plain, json.dumps(hidden) if hidden else None


def headers_in(value: str) -> dict[bytes, bytes]:
    return {name.encode(): text.encode() for name, text in json.loads(value).items()}


def tokens_in(value: str) -> list[str]:
    return [token for text in json.loads(value).values() for token in _TOKEN.findall(text)]


# Secrets that a client lends to this machine. Their values are never written here.


class Terms(msgspec.Struct):
    binding: Binding
    # When the user last set it.
    updated: float


class Loan(msgspec.Struct):
    terms: Terms
    value: str


# For a process that serves only one client.
inherited_loans: dict[str, Loan] = {}
_held: ContextVar[Mapping[str, Loan]] = ContextVar("loans", default=inherited_loans)


def held_loans() -> Mapping[str, Loan]:
    return _held.get()


@contextlib.contextmanager
def holding_loans(loans: Mapping[str, Loan]) -> Iterator[None]:
    token = _held.set(loans)
    try:
        yield
    finally:
        _held.reset(token)
