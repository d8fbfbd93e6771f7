"""The servers that the user has added, and what makes one valid. Adding one grants it to nobody."""

import ipaddress
import itertools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec

from sbx.base import paths
from sbx.base.errors import NotFoundError, UsageError
from sbx.base.files import Document
from sbx.mcp.grants import matching
from sbx.secrets import store as secrets

T = TypeVar("T")

# Agents build tool names from the server name, and accept only these characters.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_HEADER = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_CREDENTIAL = re.compile(
    r"(?i)(key|token|secret|passw(or)?d|cookie|credentials?|authorization|(\b|_)(pat|auth|pass))($|[_-])"
)
_SETTING = re.compile(r"(?<![\w-])([\w-]+)(?:=|: ?)(?=((?:Bearer )?[^&\s]+))")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_SHORTEST_CREDENTIAL = 8
_MAX_HOST_PORTS = 32


class Folder(msgspec.Struct, frozen=True):
    path: str
    read_only: bool = False


class OAuthClient(msgspec.Struct, kw_only=True):
    """How sbx presents itself to a server's authorization server. By default it registers itself there."""

    # Where the tokens are.
    backend: Literal["keyring", "file"] = "file"
    scopes: list[str] = []
    # An id that was registered by hand, or the URL of a Client ID Metadata Document.
    client_id: str | None = None
    # The name of a stored secret, and the path of a PEM file.
    client_secret: str | None = None
    private_key: str | None = None
    # The only authorization server that gets those.
    issuer: str | None = None
    # Whether that server's metadata may name another issuer, as that of some older ones does.
    lax_issuer: bool = False
    callback_port: int | None = None
    # Whether sbx signs in as itself, with the client credentials grant.
    machine: bool = False


class ServerConfig(msgspec.Struct, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: os.urandom(6).hex())
    command: list[str] = []
    url: str | None = None
    # The HTTP transport of the first protocol revision.
    sse: bool = False
    env: dict[str, str] = {}
    headers: dict[str, str] = {}
    # Maps a variable, or a header for a URL, to the name of the stored secret that supplies its value.
    secrets: dict[str, str] = {}
    jailed: bool = True
    # Without any, a jail holds the project and the paths in the command and the variables.
    folders: list[Folder] = []
    # None: a jail has the network unless the server is pointed at a folder that a guest can write.
    network: bool | None = None
    # The TCP ports of the host's loopback that a jail reaches.
    host_ports: list[int] = []
    # Set by `sbx mcp login`.
    oauth: OAuthClient | None = None
    # Globs from the settings that it was imported from. No grant can reach a tool that they leave out.
    only_tools: list[str] | None = None
    hidden_tools: list[str] = []

    def offers(self, tool: str) -> bool:
        is_listed = self.only_tools is None or matching(tool, self.only_tools) is not None
        return is_listed and matching(tool, self.hidden_tools) is None

    @property
    def target(self) -> str:
        """The command or URL, with any credentials in it masked."""
        return self._masked(self.url or shlex.join(self.command))

    @property
    def masked_settings(self) -> dict[str, str]:
        """Its variables or headers, for review. A variable such as NODE_OPTIONS is as good as a command."""
        written = self.env | self.headers
        return {key: "***" if is_credential(key) else self._masked(value) for key, value in written.items()}

    def _masked(self, text: str) -> str:
        for value in written_credentials(self):
            text = text.replace(value, "***")
        return text


class Servers(Document, kw_only=True):
    FORMAT: ClassVar[int] = 2

    servers: dict[str, ServerConfig] = {}
    # The servers whose access an upgrade has narrowed, until the user has been told.
    narrowed: list[str] = []

    @staticmethod
    def _decode(data: bytes, kind: type[T]) -> T:
        stored = msgspec.json.decode(data, type=dict[str, Any])
        if kind is Servers and stored["format"] == 1:
            _jail_by_default(stored)
        return msgspec.convert(stored, kind)


def _jail_by_default(stored: dict[str, Any]) -> None:
    """In format 1, `jailed` was null unless the user had chosen, and a jail shared the host's loopback."""
    stored["servers"] = msgspec.convert(stored.get("servers", {}), dict[str, dict[str, Any]])
    stored["narrowed"] = []
    for name, server in stored["servers"].items():
        server["jailed"] = server.get("jailed") is not False
        if server["jailed"] and server.get("command"):
            stored["narrowed"].append(name)


def upgrade_notice(names: Sequence[str]) -> str:
    return (
        f"These local MCP servers now run in a jail, without this host's loopback: {', '.join(names)}. "
        "Each has the folders of its --jail, or else the project and the paths that it names. Grants are "
        "unchanged. If one needs more, `sbx mcp set NAME` takes --jail DIR, --host-port PORT or --no-jail."
    )


def servers_path() -> Path:
    return paths.config_dir() / "mcp.json"


def load_servers() -> dict[str, ServerConfig]:
    return Servers.load_or_new(servers_path()).servers


def require_server(name: str) -> ServerConfig:
    if server := load_servers().get(name):
        return server
    raise NotFoundError(f'there is no MCP server "{name}"', "`sbx mcp ls` lists them; `sbx mcp add` adds one")


def is_credential(key: str) -> bool:
    """Whether a variable, header or query parameter of this name is likely to hold a secret."""
    return _CREDENTIAL.search(key) is not None


def written_credentials(server: ServerConfig) -> list[str]:
    """What looks like a secret among the variables, headers, arguments and URLs written in plain."""
    words = [*server.command, *server.env.values(), server.url or ""]
    pairs = [*server.env.items(), *server.headers.items()]
    pairs += [(flag, value) for flag, value in itertools.pairwise(server.command) if flag.startswith("--")]
    pairs += [pair for word in words for pair in _SETTING.findall(word)]
    values = [value.rpartition(" ")[2] for key, value in pairs if is_credential(key)]
    values += [password for word in words for password in re.findall(r"://[^/:@]*:([^/@]+)@", word)]
    return [each for each in values if len(each) >= _SHORTEST_CREDENTIAL and not each.startswith(("/", "-"))]


def check_definition(name: str, server: ServerConfig) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} is not a valid server name",
            "use up to 63 letters, digits, '-' and '_', starting with a letter or digit",
        )
    if bool(server.command) == (server.url is not None):
        raise UsageError(
            "a server is either a command or a URL", f"sbx mcp add {name} -- COMMAND, or --url URL"
        )
    folders = (folder.path for folder in server.folders)
    if any(map(_UNSTORABLE.search, (*server.command, *server.env.values(), *folders))):
        raise UsageError("a command, variable or folder holds a NUL, or bytes that are not text", "use UTF-8")
    if server.url is None:
        _check_command(server)
    else:
        _check_remote(server, server.url)


def _check_command(server: ServerConfig) -> None:
    if server.headers or server.sse:
        raise UsageError("--header and --sse are for a server with --url", "use --env for a command")
    if not isinstance(server.jailed, bool):
        raise UsageError("`jailed` is True or False", "leave it out, and the server is jailed")
    if not server.jailed and (server.folders or server.host_ports or server.network is False):
        raise UsageError("--no-jail contradicts --jail, --host-port and --no-network", "choose one")
    if len(server.host_ports) > _MAX_HOST_PORTS or not all(0 < port < 65536 for port in server.host_ports):
        raise UsageError(
            f"--host-port takes up to {_MAX_HOST_PORTS} ports, from 1 to 65535",
            "write it like --host-port 5432",
        )
    for variable in (*server.env, *server.secrets):
        if not _VARIABLE.fullmatch(variable):
            raise UsageError(f"{variable!r} is not a variable name", "use letters, digits, '_', '.' and '-'")


def _check_remote(server: ServerConfig, url: str) -> None:
    if server.env or not server.jailed or server.folders or server.host_ports or server.network is not None:
        raise UsageError("--env and the flags of a jail are for a command", "use --header with --url")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or " " in url:
        raise UsageError("that is not an http or https URL", "write it like https://mcp.example.com/mcp")
    if parts.username is not None:
        raise UsageError(
            "the URL holds a password", "store it with `sbx secret set`, and name it with --secret"
        )
    for header in (*server.headers, *server.secrets):
        value = server.headers.get(header, "")
        if not _HEADER.fullmatch(header) or not (value.isascii() and value.isprintable()):
            raise UsageError(f"the header {header!r} is not valid", "write it like --header X-Team=shop")
    carries_secret = server.secrets or any(map(is_credential, server.headers))
    if carries_secret and parts.scheme == "http" and not is_loopback(parts.hostname or ""):
        raise UsageError("a secret would cross the network unencrypted", "use an https URL")


def check_login(server: str, config: ServerConfig, client: OAuthClient) -> None:
    if not config.url:
        raise UsageError(
            f'"{server}" is a command, and only a URL has a login', "pass it a key with --secret"
        )
    if "authorization" in map(str.lower, (*config.headers, *config.secrets)):
        raise UsageError(f'"{server}" has a token of its own', "add it again without one, with --replace")
    credentials = [each for each in (client.client_secret, client.private_key) if each]
    if (credentials or client.issuer or client.machine) and not client.client_id:
        raise UsageError("that describes a client, but none is named", "add --client-id ID")
    if len(credentials) > 1 or (client.machine and not credentials):
        raise UsageError("a client has a secret or a key", "give one of --client-secret and --private-key")
    if client.client_secret and client.client_secret not in secrets.stored():
        # What was typed may be the value, which is not to be shown.
        raise NotFoundError("--client-secret names no stored secret", "store it with `sbx secret set NAME`")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
