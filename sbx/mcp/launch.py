"""The blocking work before a server starts: check its paths, read its secrets and build its jail."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec.structs import replace

from sbx.base import paths, process
from sbx.base.errors import SbxError
from sbx.base.process import clean_path, memory_file
from sbx.config.settings import Settings, load_settings
from sbx.http import routes
from sbx.mcp import jail, reach
from sbx.mcp.jail import Network, RestrictedPaths
from sbx.mcp.reach import Jail, Surroundings
from sbx.mcp.servers import Folder, ServerConfig, written_credentials
from sbx.secrets import store as secrets
from sbx.secrets.scrub import Scrubber

if TYPE_CHECKING:
    from mcp.client.oauth import UserAuth

# Servers that `npx` or `uvx` would download.
# A server's jail has neither the user's package settings nor, often, a network. So the package is installed
# first, and the jail runs the installed program. Installing runs the package's code, so it has a jail too.

_HINT = "install the server yourself, and add its program by path"
# Names from a registry only: a path or URL could be a guest's.
_NAMES = {
    "npx": re.compile(r"((?:@[\w.-]+/)?\w[\w.-]*)(@[\w.^~-]+)?"),
    "uvx": re.compile(r"(\w[\w.-]*)((@|==)[\w.]+)?"),
}
# The user's values for these name folders that the jail lacks.
_PLACES = re.compile(r"(?i)npm_config_(cache|logs_dir)|uv_(cache|tool)_dir")


class Package(NamedTuple):
    client: Path
    name: str
    # The name, with any version.
    wanted: str
    arguments: Sequence[str]

    @property
    def store(self) -> Path:
        """One for each package, so that none can change another's code."""
        digest = hashlib.sha256(f"{self.client} {self.wanted}".encode()).hexdigest()[:16]
        return paths.private(paths.private(paths.cache_dir() / "mcp-packages") / digest)

    def install_on_host(self, env: Mapping[str, str], cwd: Path, timeout: float) -> list[str]:
        """Returns the server's command."""
        done = process.run(self._installer(), hint=_HINT, env=env, cwd=cwd, timeout=timeout)
        return self._command(done.stdout, Path)

    def install_in_jail(
        self,
        env: Mapping[str, str],
        loopback: Iterable[tuple[str, int]],
        around: Surroundings,
        timeout: float,
    ) -> list[str]:
        """Returns the server's command, for a jail that has the store. This one has no other folder."""
        store, handles = self.store, list[int]()
        inside = {"npm_config_cache": f"{jail.PACKAGES}/npm", "UV_CACHE_DIR": f"{jail.PACKAGES}/uv"}
        others = "npm_config_" if self.client.name == "uvx" else "uv_"
        inside |= {
            key: value
            for key, value in env.items()
            if not (_PLACES.fullmatch(key) or key.lower().startswith((others, "pip_")))
        }
        if not any(reach.uv_pythons().glob("*/bin")):
            inside["UV_PYTHON_INSTALL_DIR"] = f"{jail.PACKAGES}/python"
        files = reach.client_files(self.client.name, inside, jail.HOME, around.writable)
        contents = jail.Contents([str(self.client)], inside, packages=Folder(str(store)), files=files)
        try:
            words = jail.wrap(Jail([], network=True), contents, around, handles)
            with contextlib.closing(Network(True, loopback, f"or {_HINT}")) as network:
                done = network.run([*words, *self._installer()], handles, timeout)
        except subprocess.TimeoutExpired:
            raise SbxError(f"installing {self.wanted} did not end within {timeout:g} s", _HINT) from None
        finally:
            for handle in handles:
                os.close(handle)
        if done.returncode:
            raise process.failure(f"installing {self.wanted} in a jail", _cause(done.stderr), _HINT)
        return self._command(done.stdout, lambda path: store / path.relative_to(jail.PACKAGES))

    def _installer(self) -> list[str]:
        """Its last line says where the package is."""
        if self.client.name == "npx":
            return [str(self.client), "--yes", f"--package={self.wanted}", "--call", 'echo "$PATH"']
        return [str(self.client), "--from", self.wanted, "python", "-c", "import sys; print(sys.prefix)"]

    def _command(self, output: bytes, on_host: Callable[[Path], Path]) -> list[str]:
        said = os.fsdecode(output).strip().rpartition("\n")[2]
        if self.client.name == "uvx":
            return [f"{said}/bin/{self.name}", *self.arguments]
        for entry in said.split(os.pathsep):
            folder = Path(entry).parent / self.name
            # The package has written what is read here.
            with contextlib.suppress(ValueError, AttributeError, TypeError, StopIteration):
                if "_npx" in folder.parts and (manifest := on_host(folder) / "package.json").is_file():
                    programs = json.loads(manifest.read_bytes()).get("bin")
                    if not isinstance(programs, str):
                        programs = programs.get(folder.name) or next(iter(programs.values()))
                    return [str(folder / programs), *self.arguments]
        raise SbxError(f"npx did not say where it installed {self.name}", _HINT)


def _cause(said: bytes) -> bytes:
    """npm gives it first, and ends with advice and the path of a log."""
    return b"\n".join(re.findall(rb"(?m)^npm (?:error|ERR!) (.+)", said)[:2]) or said


def package_named_by(command: Sequence[str]) -> Package | None:
    """The package of a plain `npx PACKAGE` or `uvx PACKAGE`."""
    client, words = Path(command[0]), command[1:]
    while words and words[0] in ("-y", "--yes", "-q", "--quiet"):
        words = words[1:]
    if words and client.name in _NAMES and (named := _NAMES[client.name].fullmatch(words[0])):
        return Package(client, named[1], words[0], words[1:])
    return None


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
    return os.pathsep.join(entry for entry in dict.fromkeys(entries) if not reach.writer_of(entry, writable))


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
    reach.check_code(server, writable, server.env.get("PATH", env["PATH"]))
    reach.check(server, site.around)
    launch.jail = reach.jail_of(server, site.around)
    settings = {key: value for key, value in os.environ.items() if key.lower().startswith(_CLIENT_SETTINGS)}
    network = routes.program_environment(load_settings().network)
    if bundle := network.get(routes.BUNDLE):
        network |= dict.fromkeys(reach.CA_VARIABLES, bundle)
    network = reach.inherited_cas() | network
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
    package = package_named_by(server.command)
    launch.command = (
        package.install_on_host(env | settings, launch.folder, timeout) if package else server.command
    )
    launch.env = env | network | server.env | launch.filled


def _confine(
    launch: Launch, held: Jail, env: dict[str, str], settings: dict[str, str], site: Site, timeout: float
) -> None:
    server, given, mirrors = launch.server, dict(launch.network), {}
    command, packages = server.command, None
    if Path(command[0]).name in reach.PACKAGE_CLIENTS:
        mirrors = site.mirrors()
        if any(reach.uv_pythons().glob("*/bin")):
            env = env | {"UV_PYTHON_INSTALL_DIR": str(reach.uv_pythons())}
    # A server's own variables may come from a project's file, so they open no port.
    granted = [("localhost", port) for port in held.host_ports]
    if package := package_named_by(command):
        proxies = {
            key: settings[key] for key in settings.keys() - server.env if key.lower().endswith("_proxy")
        }
        sources = [*reach.loopback_addresses(proxies | mirrors), *granted]
        command = package.install_in_jail(env | settings, sources, site.around, timeout)
        packages = Folder(str(package.store), read_only=True)
    elif held.network:
        given |= mirrors
    loopback = [*reach.loopback_addresses(given), *granted]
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


# What the gateway needs from the supervisor.


class GatewayHost(Protocol):
    scrubber: Scrubber

    @property
    def settings(self) -> Settings: ...

    @property
    def sandbox_name(self) -> str: ...

    @property
    def read_from(self) -> tuple[str, ...]:
        """The sensitive servers that the sandbox has read from."""

    def mark_read(self, server: str) -> None: ...

    def record(self, kind: str, /, **fields: Any) -> int:
        """Append to the audit trail. Raises SbxError when that fails."""

    async def objection(
        self, summary: str, action: dict[str, Any], always: Callable[[], None] | None
    ) -> str | None:
        """Ask the user. Returns why not, or None if they approve."""

    @property
    def holds_writes(self) -> bool: ...

    def propose(self, server: str, params: dict[str, Any], summary: str) -> str:
        """Keep a tool call for the user to send later. Returns its digest."""

    def approve_always(self, server: str, tool: str) -> None: ...

    async def launch(self, server: ServerConfig) -> Launch: ...
