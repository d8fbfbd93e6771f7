"""Validates the user's input for a secret's binding: its hosts, variables and headers."""

import copy
import json
import os
import re
import shutil
from urllib.parse import urlsplit

from sbx.base import paths, process
from sbx.base.errors import SbxError, UsageError
from sbx.base.units import checked_name
from sbx.http.names import canonical_host, split_authority
from sbx.secrets import store
from sbx.secrets.bindings import Binding, known_services
from sbx.secrets.store import Secret

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_HEADER = re.compile(r"[a-z0-9][a-z0-9_-]{0,127}")
_GIT_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,127}")
_RESERVED_VARIABLES = ("HOME", "LANG", "LOGNAME", "PATH", "PWD", "SHELL", "TERM", "USER")
# The proxy writes these itself, or acts on them.
_RESERVED_HEADERS = re.compile(
    r"host|connection|keep-alive|upgrade|expect|te|(content|transfer|accept|proxy|sec-websocket)-(?!protocol).*"
)


def draft(name: str, *, own_hosts: bool = False) -> Secret:
    """A copy of the stored secret or the known service to make changes to, or else a new one."""
    found, service = store.find(checked_name(name, "secret")), known_services().get(name)
    if found and (found.is_stored or not (own_hosts and service and service.yields_name)):
        return copy.deepcopy(found)
    variable = re.sub(r"\W|^(?=\d)", "_", name.upper())
    variable += "_SECRET" * (variable in _RESERVED_VARIABLES)
    return Secret(name=name, binding=Binding(variables=[variable]))


def change(
    secret: Secret,
    hosts: list[str] | None = None,
    variables: list[str] | None = None,
    headers: list[str] | None = None,
    git_user: str | None = None,
    own_tokens: bool | None = None,
) -> None:
    """Update the secret's binding. Arguments that are not given leave their field unchanged."""
    binding = secret.binding
    if hosts:
        binding.url = None
        binding.hosts = list(dict.fromkeys(host_pattern(each) for text in hosts for each in text.split(",")))
    elif binding.registry and not binding.hosts:
        binding.hosts = [_npm_registry(secret.name)]
    if variables:
        binding.variables = list(dict.fromkeys(map(_variable, variables)))
    if headers:
        binding.headers = list(dict.fromkeys(map(_header, headers)))
    if git_user is not None:
        if not _GIT_USER.fullmatch(git_user):
            raise UsageError(f"{git_user!r} is not a user name for git", "write it like oauth2")
        binding.git_user = git_user
    if own_tokens is not None:
        binding.own_tokens = own_tokens


def use_aws_profile(secret: Secret, profile: str) -> None:
    if not re.fullmatch(r"\w[\w.+=,@/:-]{0,127}", profile):
        raise UsageError(
            f"{profile!r} is not the name of an AWS profile", "`aws configure list-profiles` lists them"
        )
    if not secret.binding.signs:
        secret.binding = known_services()["aws"].binding()
    secret.backend, secret.slot, secret.command, secret.aws_profile = None, "", None, profile
    region = store.ask_aws(profile, "region")
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        secret.binding.env.pop(name, None)
        if region != "none":
            secret.binding.env[name] = region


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


def _variable(text: str) -> str:
    if not _VARIABLE.fullmatch(text) or text in _RESERVED_VARIABLES:
        shown = text.partition("=")[0] + "=..." * ("=" in text)
        raise UsageError(f"{shown!r} cannot be a secret's variable", "give only a name, like API_KEY")
    return text


def may_set_header(name: str) -> bool:
    return bool(_HEADER.fullmatch(name)) and not _RESERVED_HEADERS.fullmatch(name)


def _header(text: str) -> str:
    name = text.strip().lower().removesuffix(":")
    if not may_set_header(name):
        shown = text.partition(":")[0] + ": ..." * (":" in text)
        raise UsageError(f"{shown!r} cannot be a secret's header", "give only a name, like X-Api-Key")
    return name


def _npm_registry(name: str) -> str:
    hint = f"sbx secret set {name} --host HOST"
    path = store.trusted_path()
    if (npm := shutil.which("npm", path=path)) is None:
        raise SbxError("npm is not installed on the host, so its registry is not known", hint)
    # `npm run` exports the project's settings under these names.
    env = {key: value for key, value in os.environ.items() if not key.startswith("npm_config_")}
    asked = process.run(
        [npm, "config", "get", "registry"],
        cwd=paths.empty_dir(),
        env=env | {"PATH": path},
        hint=hint,
        timeout=60,
    )
    try:
        url = urlsplit(asked.stdout.decode().strip())
        if url.scheme == "https":
            return f"{canonical_host(url.hostname or '')}:{url.port or 443}"
    except (ValueError, UsageError):
        pass
    raise SbxError("npm's registry is not an https:// URL, and a secret is sent only over TLS", hint)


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


def headers_secret(name: str, hosts: list[str]) -> Secret:
    return Secret(name=name, binding=Binding(hosts=hosts, headers=[CUSTOM_HEADER], parameters=[]))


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
