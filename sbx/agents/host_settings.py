"""The settings that an agent would run with on the host, in its own order.

Callers ask only for what a profile names, so a key in one of these files is never used.
"""

import io
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sbx.agents import settings_file
from sbx.agents.personal import host_folder
from sbx.agents.profile import Profile
from sbx.config import limits
from sbx.errors import SbxError
from sbx.text import one_line

# Claude Code keeps its history beside its variables.
_MAX_FILE = 32 << 20


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, each) for each in patterns)


class HostSettings:
    """Without `with_files`, only the environment counts. With `project`, so do that project's files."""

    def __init__(self, agent: Profile, project: Path | None = None, *, with_files: bool = True) -> None:
        self._agent = agent
        folder = host_folder(agent.personal) if agent.personal else Path.home()
        self._folder = folder if with_files else None
        self.variables: dict[str, str] = {}
        # By variable, the file that sets it.
        self.files: dict[str, Path] = {}
        order: list[str | Path] = [*agent.provider.order]
        at = next((index for index, each in enumerate(order) if os.path.isabs(each)), len(order))
        order[at:at] = [project / each for each in agent.provider.project_files] if project else []
        for each in order:
            if each == "shell":
                self._take(dict(os.environ), None)
            elif self._folder:
                for path in self._expand(each):
                    table = self._read(path)
                    self._take(table if path.name == ".env" else table.get("env"), path)

    def _expand(self, name: str | Path) -> list[Path]:
        assert self._folder
        personal = self._agent.personal
        if personal and str(name).startswith("~/"):  # beside the personal folder, or in it if that was moved
            is_moved = os.path.isabs(os.environ.get(personal.variable or "", ""))
            name = (self._folder if is_moved else Path.home()) / str(name)[2:]
        path = self._folder / name
        return sorted(path.parent.glob(path.name)) if "*" in path.name else [path]

    def _take(self, table: Any, path: Path | None) -> None:
        for name, value in table.items() if isinstance(table, dict) else ():
            self.variables[name] = "" if value is None else str(value).strip()
            self.files.pop(name, None)
            self.files |= {name: path} if path else {}

    def get(self, name: str) -> str:
        return self.variables.get(name, "")

    def matching(self, patterns: Iterable[str]) -> dict[str, str]:
        patterns = list(patterns)
        return {name: value for name, value in self.variables.items() if value and matches(name, patterns)}

    def place(self, name: str) -> str:
        return one_line(f"{name} in {self.files[name]}" if name in self.files else f"${name}", 300)

    def settings(self, file: str, keys: Iterable[str], profile: str = "") -> list[tuple[Path, str, str]]:
        """The file, key and value of each that is set. A key may hold {key} for a top-level key's value.

        `profile` is the one that the command line chooses. It stands for {profile}, also in `file`.
        """
        if not self._folder:
            return []
        given = {"profile": profile} if profile else {}
        path = self._folder / settings_file.fill(file, given)
        leaves = settings_file.leaves(self._read(path))
        values = {".".join(map(str, each)): value for each, value in leaves if isinstance(value, str)}
        filled = [settings_file.fill(each, values | given) for each in keys]
        return [(path, each, values[each]) for each in filled if values.get(each)]

    def _read(self, path: Path) -> dict[str, Any]:
        data = b""
        try:
            if not path.is_file():
                return {}
            data = limits.read(path, _MAX_FILE)
            return _parse(path, data)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) or self._may_choose(data):
                raise SbxError(
                    f"{path} may choose a provider, and cannot be read: {one_line(str(error), 120)}",
                    "correct that file",
                ) from None
        return {}

    def _may_choose(self, data: bytes) -> bool:
        provider = self._agent.provider
        names = [key.rpartition(".")[2] for keys in provider.settings.values() for key in keys]
        words = set(re.findall(r"\w+", data.replace(b"\0", b"").decode("latin-1")))
        return any(matches(each, [*provider.variables, *names, "*base_url", "baseURL"]) for each in words)


def _parse(path: Path, data: bytes) -> dict[str, Any]:
    if path.name == ".env":
        from dotenv import dotenv_values

        limits.check_env_file(text := data.decode("utf-8-sig"))
        return dict(dotenv_values(stream=io.StringIO(text), interpolate=False))
    if path.suffix not in (".yaml", ".yml"):
        return settings_file.parse(path.name, data)
    from sbx.config import yaml

    table = yaml.loads(data.decode("utf-8-sig"))
    return table if isinstance(table, dict) else {}
