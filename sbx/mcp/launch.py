"""The blocking work before a server starts: check its paths, read its secrets and build its jail."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sbx.config.settings import load_settings
from sbx.mcp import jail, packaged, placement
from sbx.mcp.jail import Jail, RestrictedPaths
from sbx.mcp.servers import Folder, ServerConfig, written_credentials
from sbx.process import clean_path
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
        self.handles: list[int] = []
        self.folder = Path(tempfile.mkdtemp(prefix="mcp-", dir=paths.runtime_dir()))
        self.filled: dict[str, str] = {}
        self.auth: UserAuth | None = None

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
        shutil.rmtree(self.folder, ignore_errors=True)


def search_path(server: ServerConfig, writable: Sequence[Path]) -> str:
    """The program's own folder comes first: that is where `npx` finds its `node`."""
    entries = [os.path.dirname(server.command[0]), *clean_path().split(os.pathsep)]
    return os.pathsep.join(
        entry for entry in dict.fromkeys(entries) if not placement.writer_of(entry, writable)
    )


def prepare(
    server: ServerConfig,
    writable: Sequence[Path],
    restricted: Callable[[Jail], RestrictedPaths],
    timeout: float,
) -> Launch:
    launch = Launch(server)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(launch.close)
        launch.filled = {key: secrets.read(secrets.require(name)) for key, name in server.secrets.items()}
        if server.oauth:
            from sbx.mcp import oauth

            launch.auth = oauth.auth_for(server, load_settings().network)
        if server.command:
            _prepare_command(launch, writable, restricted, timeout)
        on_failure.pop_all()
    return launch


def _prepare_command(
    launch: Launch, writable: Sequence[Path], restricted: Callable[[Jail], RestrictedPaths], timeout: float
) -> None:
    server = launch.server
    env = {"LANG": "C.UTF-8"} | {key: os.environ[key] for key in _INHERITED if key in os.environ}
    env["PATH"] = search_path(server, writable)
    # Again at each start: a folder may have been shared since the server was added.
    placement.check_code(server, writable, server.env.get("PATH", env["PATH"]))
    launch.jail = jail.jail_of(server, writable)
    settings = {key: value for key, value in os.environ.items() if key.lower().startswith(_CLIENT_SETTINGS)}
    network = programs.environment(load_settings().network)
    settings |= network
    settings |= {
        key: value
        for key, value in server.env.items()
        if key in network or key.lower().endswith("_proxy") or key.lower().startswith(_CLIENT_SETTINGS)
    }
    launch.command = packaged.installed(server.command, env | settings, launch.folder, timeout)
    if launch.jail and not launch.jail.network:
        network = {}
    if jailed := launch.jail:
        if bundle := network.get(programs.BUNDLE):
            jailed = jailed._replace(folders=[*jailed.folders, Folder(bundle, read_only=True)])
        launch.command = jail.wrap(
            jailed, launch.command, env["PATH"], restricted(launch.jail), writable, launch.handles
        )
        env["HOME"] = jail.HOME
    launch.network = network
    launch.env = env | network | server.env | launch.filled
