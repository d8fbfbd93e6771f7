"""The blocking work before a server starts: check its paths, install it, read its secrets, build its jail."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from sbx.base import paths, process
from sbx.base.errors import SbxError
from sbx.base.process import clean_path, memory_file
from sbx.config.settings import Settings, load_settings
from sbx.http import routes
from sbx.mcp import reach
from sbx.mcp.jail import HOME, PACKAGES, Contents, Network, RestrictedPaths, bubblewrap, wrap
from sbx.mcp.reach import Jail, Surroundings, jail_of
from sbx.mcp.servers import Folder, ServerConfig, written_credentials
from sbx.sandbox import store
from sbx.sandbox.record import Mount, SandboxRecord
from sbx.secrets import store as secrets
from sbx.workspace import discovery, git
from sbx.workspace.mounts import check_shareable
from sbx.workspace.record import reached_folders, writable_folders

if TYPE_CHECKING:
    from mcp.client.oauth import UserAuth

_HINT = "install the server yourself, and add its program by path"
# Names from a registry only: a path or URL could be a guest's.
_NAMES = {
    "npx": re.compile(r"((?:@[\w.-]+/)?\w[\w.-]*)(@[\w.^~-]+)?"),
    "uvx": re.compile(r"(\w[\w.-]*)((@|==)[\w.]+)?"),
}
# The user's values for these name folders that the jail lacks.
_PLACES = re.compile(r"(?i)npm_config_(cache|logs_dir)|uv_(cache|tool)_dir")


class Package(NamedTuple):
    """A server that `npx` or `uvx` would download.

    A server's jail has neither the user's package settings nor, often, a network. So the package is installed
    first, and the jail runs the installed program. Installing runs the package's code, so it has a jail too.
    """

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
        self, env: Mapping[str, str], loopback: list[tuple[str, int]], around: Surroundings, timeout: float
    ) -> list[str]:
        """Returns the server's command, for a jail that has the store. This one has no other folder."""
        folder, handles = self.store, list[int]()
        inside = {"npm_config_cache": f"{PACKAGES}/npm", "UV_CACHE_DIR": f"{PACKAGES}/uv"}
        others = "npm_config_" if self.client.name == "uvx" else "uv_"
        for key, value in env.items():
            if not (_PLACES.fullmatch(key) or key.lower().startswith((others, "pip_"))):
                inside[key] = value
        if not any(reach.uv_pythons().glob("*/bin")):
            inside["UV_PYTHON_INSTALL_DIR"] = f"{PACKAGES}/python"
        files = reach.client_files(self.client.name, inside, HOME, around.writable)
        contents = Contents([str(self.client)], inside, packages=Folder(str(folder)), files=files)
        try:
            words = wrap(Jail([], network=True), contents, around, handles)
            with contextlib.closing(Network(True, loopback, f"or {_HINT}")) as network:
                done = network.run([*words, *self._installer()], handles, timeout)
        except subprocess.TimeoutExpired:
            raise SbxError(f"installing {self.wanted} did not end within {timeout:g} s", _HINT) from None
        finally:
            for handle in handles:
                os.close(handle)
        if done.returncode:
            raise process.failure(f"installing {self.wanted} in a jail", _cause(done.stderr), _HINT)
        return self._command(done.stdout, lambda path: folder / path.relative_to(PACKAGES))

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


def _package_named_by(command: Sequence[str]) -> Package | None:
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
# bubblewrap takes longer for each mount than for the one before.
_MASKS_AT_START = 300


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
        self.secret_values: dict[str, str] = {}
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
            for name, value in self.secret_values.items()
        }

    def credentials(self) -> list[str]:
        """The values that must not reach the guest, including those that the user wrote in plain."""
        tokens = [match[1] for value in self.secret_values.values() if (match := _SCHEME.fullmatch(value))]
        written = written_credentials(replace(self.server, env=self.server.env | self.network))
        return [*self.secret_values.values(), *written, *tokens]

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


def guest_writable(sandbox: SandboxRecord | None) -> list[Path]:
    """What any guest can write, and what this sandbox's will once it exists."""
    own = [Path(folder.host) for folder in _reached(sandbox) if not folder.read_only]
    return sorted({*writable_folders(), *own})


def _reached(sandbox: SandboxRecord | None) -> list[Mount]:
    """A grant can be made anywhere, also in a folder that no sandbox will ever be given."""
    return [each for each in reached_folders(sandbox) if not _is_private(each.host)] if sandbox else []


def _is_private(path: str) -> bool:
    try:
        check_shareable(path)
    except SbxError:
        return True
    return False


def surroundings(sandbox: SandboxRecord | None) -> Surroundings:
    """A clone's guest must not reach the host's project, so neither do its servers."""
    others = store.sandboxes()
    if sandbox is None:  # no guest can call it
        synced = [Path(each.project) for each in others if each.workspace == "sync"]
        return Surroundings(guest_writable(None), _is_private, synced=synced)
    is_synced = sandbox.workspace == "sync"
    reached = [each for each in _reached(sandbox) if each not in sandbox.mounts]
    project = [Folder(each.host, each.read_only or is_synced) for each in reached]
    own = [Path(each.path) for each in project]
    foreign = {Path(each.project) for each in (*others, sandbox) if each.workspace != "none"}
    foreign |= set(_checkouts(sandbox))
    foreign -= {*own, *(Path(each.host) for each in sandbox.mounts)}
    synced = own if is_synced else []
    return Surroundings(guest_writable(sandbox), _is_private, project, synced, sorted(foreign))


def _checkouts(sandbox: SandboxRecord | None) -> list[Path]:
    """The user's own folders of a task's project, which it must not reach."""
    return (
        [Path(each) for each in {sandbox.task.project, *sandbox.users_folders} - {sandbox.project}]
        if sandbox and sandbox.task
        else []
    )


def _hidden_from_task(server: ServerConfig, sandbox: SandboxRecord | None) -> list[str]:
    """The user named the server's folders with the project's own sandbox in mind."""
    named, checkouts = [Path(each.path) for each in server.folders], _checkouts(sandbox)
    for folder in (each for each in named if any(map(each.is_relative_to, checkouts))):
        raise SbxError(
            f"this server's jail holds {folder}, and a task must not reach your checkout",
            "`sbx mcp set NAME --reset` gives it each sandbox's own files instead, read-only",
        )
    return [str(each) for each in checkouts if set(named) & set(each.parents)]


def check_can_start(config: ServerConfig) -> None:
    """Refuse a command whose code a guest can write, or that cannot work in its jail."""
    if config.command:
        around = surroundings(None)
        reach.check_code(config, around.writable, search_path(config, around.writable))
        reach.check(config, around)
        if config.jailed:
            bubblewrap()


def launch_inputs(server: ServerConfig, sandbox: SandboxRecord) -> object:
    """Differs from its last value if the server would now get other secrets, or its jail other contents."""
    stored, writable = secrets.stored() if server.secrets else {}, writable_folders()
    jail = jail_of(server, surroundings(sandbox))
    held = [Path(each.path) for each in jail.folders] if jail else []
    projects = {(each.project, each.workspace) for each in store.sandboxes() if each.workspace != "none"}
    return (
        [stored.get(name) for name in server.secrets.values()],
        reach.pointed_at(server, writable),
        [reach.writer_of(word, writable) for word in server.command[:1]],
        jail,
        {(project, mode) for project, mode in projects if _overlap(held, [Path(project)])},
    )


def _overlap(some: Sequence[Path], others: Sequence[Path]) -> bool:
    return any(one.is_relative_to(other) or other.is_relative_to(one) for one in some for other in others)


def prepare_launch(
    server: ServerConfig,
    sandbox: SandboxRecord | None,
    settings: Settings,
    unsynced: Sequence[str] = (),
    copy: Path | None = None,
) -> Launch:
    """`unsynced` are the project's paths that a sync keeps from the guest. A `copy` replaces the project."""
    around = surroundings(sandbox)
    project = sandbox.project if sandbox and copy else None
    # That of a linked worktree is outside the project.
    git_dirs = [each.path for each in around.project if project and each.path != project]
    around = around._replace(project=[each for each in around.project if each.path not in git_dirs])
    copied = [project] if project else []
    if project and sandbox and (place := sandbox.guest_root) == sandbox.checkout:
        # The agent names files by the main checkout's path, and so may the server's command. The server gets
        # the worktree's copy there, and nothing of the checkout.
        copied.append(place)
        around = around._replace(project=[Folder(place, True)], synced=[*around.synced, Path(place)])

    def restricted(jail: Jail) -> RestrictedPaths:
        if sandbox and sandbox.created and not sandbox.host:
            discovery.check_mounted(sandbox)
        hidden, protected, _ = _guards(sandbox, settings, jail)
        if not server.folders:  # a folder that it names, such as ~/code, may have other projects in it
            tops = [Path(each.path) for each in jail.folders]
            hidden = [*hidden, *(str(each) for each in around.foreign if set(tops) & set(each.parents))]
        hidden = [*hidden, *_hidden_from_task(server, sandbox)]
        if copied:
            hidden = [
                each for each in (*hidden, *git_dirs) if not any(map(Path(each).is_relative_to, copied))
            ]
            protected = [each for each in protected if not any(map(Path(each).is_relative_to, copied))]
            return RestrictedPaths(hidden, protected, dict.fromkeys(copied, str(copy)))
        # For a server that reads as it starts. Any others are masked before its first request.
        held = sorted((path for path in unsynced if jail.read_only_folder_of(path)), key=os.path.isfile)
        return RestrictedPaths([*hidden, *held[:_MASKS_AT_START]], protected)

    launch = Launch(server)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(launch.close)
        for key, name in server.secrets.items():
            launch.secret_values[key] = secrets.read(secrets.require(name))
        if server.oauth:
            from sbx.mcp import oauth

            launch.auth = oauth.auth_for(server, load_settings().network)
        if server.command:
            _prepare_command(launch, around, restricted, settings.mcp.start_timeout)
        on_failure.pop_all()
    return launch


def _git_identity() -> str:
    """Or a server would commit under the name of the user's account on this host."""
    found = {key: value for _, key, value in git.Git("/dev/null").labelled_settings("scope")}
    return git.render_settings([(key, found[key]) for key in ("user.name", "user.email") if key in found])


def _mirrors(around: Surroundings) -> dict[str, str]:
    from sbx.policy.package_clients import without_credentials
    from sbx.policy.package_hosts import of_host

    clients, (uv_default, uv_others) = of_host(*around.writable), reach.uv_indexes()
    found = {
        "npm_config_registry": clients.npm,
        **{f"npm_config_{scope}:registry": url for scope, url in clients.npm_scopes.items()},
        "PIP_INDEX_URL": clients.pip_index,
        "PIP_EXTRA_INDEX_URL": " ".join(clients.pip_extra),
        "UV_DEFAULT_INDEX": without_credentials(uv_default),
        "UV_INDEX": " ".join(filter(None, map(without_credentials, uv_others))),
    }
    return {key: value for key, value in found.items() if value}


def _guards(sandbox: SandboxRecord | None, settings: Settings, jail: Jail) -> RestrictedPaths:
    """sbx's own folders, and the guards of every sandbox that shares a part of the jail."""
    from sbx.workspace.mount.guard import guarded_paths

    own = (paths.config_dir, paths.data_dir, paths.cache_dir, paths.log_dir, paths.runtime_dir)
    hidden, protected = [os.path.realpath(folder()) for folder in own], []
    held = [Path(folder.path) for folder in jail.folders]
    for each in {each.id: each for each in (*store.sandboxes(), sandbox) if each}.values():
        reached = _reached(each) if each.created is None else reached_folders(each)
        if _overlap(held, [Path(folder.host) for folder in reached]):
            guarded = guarded_paths(each, settings.files)
            hidden += guarded.hidden
            # Unless the user gave the server such a folder by name.
            hidden += [top for top in guarded.guest_only if not any(one.is_relative_to(top) for one in held)]
            protected += guarded.read_only
    return RestrictedPaths(hidden, protected)


def _prepare_command(
    launch: Launch, around: Surroundings, restricted: Callable[[Jail], RestrictedPaths], timeout: float
) -> None:
    server, writable = launch.server, around.writable
    env = {"LANG": "C.UTF-8"} | {key: os.environ[key] for key in _INHERITED if key in os.environ}
    env["PATH"] = search_path(server, writable)
    # Again at each start: a folder may have been shared since the server was added.
    reach.check_code(server, writable, server.env.get("PATH", env["PATH"]))
    reach.check(server, around)
    launch.jail = jail_of(server, around)
    settings = {key: value for key, value in os.environ.items() if key.lower().startswith(_CLIENT_SETTINGS)}
    network = routes.program_environment(load_settings().network)
    if bundle := network.get(routes.BUNDLE):
        network |= dict.fromkeys(reach.CA_VARIABLES, bundle)
    network = reach.inherited_cas() | network
    settings |= network
    for key, value in server.env.items():
        if key in network or key.lower().endswith("_proxy") or key.lower().startswith(_CLIENT_SETTINGS):
            settings[key] = value
    launch.network = {} if launch.jail and not launch.jail.network else network
    package = _package_named_by(server.command)
    if (held := launch.jail) is None:
        launch.command = server.command
        if package:
            launch.command = package.install_on_host(env | settings, launch.folder, timeout)
        launch.env = env | network | server.env | launch.secret_values
        return

    env.pop("HOME", None)
    given, mirrors = dict(launch.network), {}
    command, packages = server.command, None
    if Path(command[0]).name in reach.PACKAGE_CLIENTS:
        mirrors = _mirrors(around)
        if any(reach.uv_pythons().glob("*/bin")):
            env = env | {"UV_PYTHON_INSTALL_DIR": str(reach.uv_pythons())}
    # A server's own variables may come from a project's file, so they open no port.
    granted = [("localhost", port) for port in held.host_ports]
    if package:
        inherited = settings.keys() - server.env
        proxies = {key: settings[key] for key in inherited if key.lower().endswith("_proxy")}
        sources = [*reach.loopback_addresses(proxies | mirrors), *granted]
        command = package.install_in_jail(env | settings, sources, around, timeout)
        packages = Folder(str(package.store), read_only=True)
    elif held.network:
        given |= mirrors
    loopback = [*reach.loopback_addresses(given), *granted]
    env = env | given | server.env | launch.secret_values
    may_write = not all(each.read_only for each in held.folders)
    files = {f"{HOME}/.gitconfig": os.fsencode(_git_identity())} if may_write else {}
    contents = Contents(server.command, env, restricted(held), packages, files)
    words = wrap(held, contents, around, launch.handles)
    launch.jail_info = memory_file("jail")
    launch.handles.append(launch.jail_info)
    words[1:1] = ["--info-fd", str(launch.jail_info)]
    launch.own_network = Network(held.network, loopback)
    launch.command = launch.own_network.command(*words, *command)
