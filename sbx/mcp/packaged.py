"""Servers that `npx` or `uvx` would download.

A server's jail has neither the user's package settings nor, often, a network. So the package is installed
first, and the jail runs the installed program. Installing runs the package's code, so it has a jail too.
"""

import contextlib
import hashlib
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sbx import process
from sbx.errors import SbxError
from sbx.mcp import downloads, jail
from sbx.mcp.network import Network
from sbx.mcp.reach import Jail, Surroundings
from sbx.mcp.servers import Folder
from sbx.state import paths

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
        if not any(downloads.uv_pythons().glob("*/bin")):
            inside["UV_PYTHON_INSTALL_DIR"] = f"{jail.PACKAGES}/python"
        files = downloads.client_files(self.client.name, inside, jail.HOME, around.writable)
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


def named_by(command: Sequence[str]) -> Package | None:
    """The package of a plain `npx PACKAGE` or `uvx PACKAGE`."""
    client, words = Path(command[0]), command[1:]
    while words and words[0] in ("-y", "--yes", "-q", "--quiet"):
        words = words[1:]
    if words and client.name in _NAMES and (named := _NAMES[client.name].fullmatch(words[0])):
        return Package(client, named[1], words[0], words[1:])
    return None
