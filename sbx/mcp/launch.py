"""The blocking work before a server starts: check its paths, read its secrets and build its jail."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from sbx.config.settings import load_settings
from sbx.mcp import downloads, jail, packaged, placement, reach
from sbx.mcp.jail import RestrictedPaths
from sbx.mcp.network import Network
from sbx.mcp.reach import Jail, Surroundings
from sbx.mcp.servers import Folder, ServerConfig, written_credentials
from sbx.process import clean_path, memory_file
from sbx.secrets import store as secrets
from sbx.state import paths
from sbx.uplink import programs

if TYPE_CHECKING:
    from mcp.client.oauth import UserAuth

_INHERITED = ("HOME", "USER", "LOGNAME", "LANG", "TZ")
# For the package client that installs a server, never for the server.
_CLIENT_SETTINGS = ("npm_config_", "uv_", "pip_", "ssl_cert_", "node_extra_ca_")
_SCHEME = re.compile(r"\w+ (\S{8,})")


class Launch:
    """One start of one server. Close it once the server has ended."""

    def __init__(self, server: ServerConfig) -> None:
        self.server = server
        self.jail: Jail | None = None
        self.command: list[str] = []
        self.env: dict[str, str] = {}
        # The variables that carry the [network] settings. A proxy's URL may hold a password.
        self.network: dict[str, str] = {}
        self.own_network: Network | None = None
        self.handles: list[int] = []
        self.folder = Path(tempfile.mkdtemp(prefix="mcp-", dir=paths.runtime_dir()))
        self.filled: dict[str, str] = {}
        self.auth: UserAuth | None = None
        # Raises SbxError if the server may not be asked now.
        self.before_request: Callable[[], Awaitable[None]] | None = None
        # A file to which bubblewrap writes the id of the jail's first process.
        self.jail_info = -1

    def jail_pid(self) -> int:
        return int(json.loads(os.pread(self.jail_info, 4096, 0))["child-pid"])

    @property
    def headers(self) -> dict[str, str]:
        return self.server.headers | {
            name: f"Bearer {value}" if name.lower() == "authorization" and " " not in value else value
            for name, value in self.filled.items()
        }

    def credentials(self) -> list[str]:
        """The values that must not reach the guest, including those that the user wrote in plain."""
        tokens = [match[1] for value in self.filled.values() if (match := _SCHEME.fullmatch(value))]
        written = written_credentials(replace(self.server, env=self.server.env | self.network))
        return [*self.filled.values(), *written, *tokens]

    def close(self) -> None:
        while self.handles:
            os.close(self.handles.pop())
        if self.own_network:
            self.own_network.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def search_path(server: ServerConfig, writable: Sequence[Path]) -> str:
    """The program's own folder comes first: that is where `npx` finds its `node`."""
    entries = [os.path.dirname(server.command[0]), *clean_path().split(os.pathsep)]
    return os.pathsep.join(
        entry for entry in dict.fromkeys(entries) if not placement.writer_of(entry, writable)
    )


class Site(NamedTuple):
    """What a launch needs to know of the sandboxes and of this host."""

    around: Surroundings
    restricted: Callable[[Jail], RestrictedPaths]
    # The variables that send package clients to the user's mirrors, without credentials.
    mirrors: Callable[[], dict[str, str]]
    git_settings: Callable[[], str]


def prepare(server: ServerConfig, site: Site, timeout: float) -> Launch:
    launch = Launch(server)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(launch.close)
        launch.filled = {key: secrets.read(secrets.require(name)) for key, name in server.secrets.items()}
        if server.oauth:
            from sbx.mcp import oauth

            launch.auth = oauth.auth_for(server, load_settings().network)
        if server.command:
            _prepare_command(launch, site, timeout)
        on_failure.pop_all()
    return launch


def _prepare_command(launch: Launch, site: Site, timeout: float) -> None:
    server, writable = launch.server, site.around.writable
    env = {"LANG": "C.UTF-8"} | {key: os.environ[key] for key in _INHERITED if key in os.environ}
    env["PATH"] = search_path(server, writable)
    # Again at each start: a folder may have been shared since the server was added.
    placement.check_code(server, writable, server.env.get("PATH", env["PATH"]))
    reach.check(server, site.around)
    launch.jail = reach.jail_of(server, site.around)
    settings = {key: value for key, value in os.environ.items() if key.lower().startswith(_CLIENT_SETTINGS)}
    network = programs.environment(load_settings().network)
    if bundle := network.get(programs.BUNDLE):
        network |= dict.fromkeys(downloads.CA_VARIABLES, bundle)
    network = downloads.inherited_cas() | network
    settings |= network
    settings |= {
        key: value
        for key, value in server.env.items()
        if key in network or key.lower().endswith("_proxy") or key.lower().startswith(_CLIENT_SETTINGS)
    }
    launch.network = {} if launch.jail and not launch.jail.network else network
    if launch.jail:
        env.pop("HOME", None)
        _confine(launch, launch.jail, env, settings, site, timeout)
        return
    package = packaged.named_by(server.command)
    launch.command = (
        package.install_on_host(env | settings, launch.folder, timeout) if package else server.command
    )
    launch.env = env | network | server.env | launch.filled


def _confine(
    launch: Launch, held: Jail, env: dict[str, str], settings: dict[str, str], site: Site, timeout: float
) -> None:
    server, given, mirrors = launch.server, dict(launch.network), {}
    command, packages = server.command, None
    if Path(command[0]).name in downloads.PACKAGE_CLIENTS:
        mirrors = site.mirrors()
        if any(downloads.uv_pythons().glob("*/bin")):
            env = env | {"UV_PYTHON_INSTALL_DIR": str(downloads.uv_pythons())}
    # A server's own variables may come from a project's file, so they open no port.
    granted = [("localhost", port) for port in held.host_ports]
    if package := packaged.named_by(command):
        proxies = {
            key: settings[key] for key in settings.keys() - server.env if key.lower().endswith("_proxy")
        }
        sources = [*downloads.loopback_addresses(proxies | mirrors), *granted]
        command = package.install_in_jail(env | settings, sources, site.around, timeout)
        packages = Folder(str(package.store), read_only=True)
    elif held.network:
        given |= mirrors
    loopback = [*downloads.loopback_addresses(given), *granted]
    env = env | given | server.env | launch.filled
    may_write = not all(each.read_only for each in held.folders)
    files = {f"{jail.HOME}/.gitconfig": os.fsencode(site.git_settings())} if may_write else {}
    contents = jail.Contents(server.command, env, site.restricted(held), packages, files)
    words = jail.wrap(held, contents, site.around, launch.handles)
    launch.jail_info = memory_file("jail")
    launch.handles.append(launch.jail_info)
    words[1:1] = ["--info-fd", str(launch.jail_info)]
    launch.own_network = Network(held.network, loopback)
    launch.command = launch.own_network.command(*words, *command)
