"""The files of a project that `sbx init` looks at. They are hostile, and may be damaged."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from yaml import BaseLoader

from sbx.config import jsonc, limits, toml, yaml
from sbx.tree import nofollow

# Their manifests describe something other than the project.
_ASIDE = re.compile(
    r"[._-].*|(example|sample|demo|template|fixture|test|spec|bench|benchmark|doc|vendor|playground)s?"
    r"|e2e|testdata|third[-_]?party|node_modules|venv|site-packages|target|dist|build",
    re.IGNORECASE,
)
_MAX_DEPTH = 3
_HEAD = 4096


class Listing:
    """Paths start at the project's top, which is the folder ""."""

    def __init__(self, root: Path, ignored: Callable[[list[str]], Iterable[str]]) -> None:
        """`ignored` picks the paths that a guest would lack."""
        self.root = root
        self.paths: set[str] = set()
        # The shallowest first.
        self.folders: list[str] = []
        level = [""]
        for _ in range(_MAX_DEPTH + 1):
            self.folders += level
            found = {
                f"{folder}/{each.name}".lstrip("/"): each for folder in level for each in self._in(folder)
            }
            kept = sorted(found.keys() - set(ignored(list(found))))
            self.paths.update(kept)
            level = [
                path
                for path in kept
                if found[path].is_dir(follow_symlinks=False)
                and not _ASIDE.fullmatch(found[path].name)
                and not os.path.lexists(root / path / ".git")
            ]

    def _in(self, folder: str) -> list[os.DirEntry[str]]:
        with contextlib.suppress(OSError), os.scandir(self.root / folder) as entries:
            return [each for each in entries if each.name.isprintable()]
        return []

    def first(self, folder: str, *names: str) -> str | None:
        return next((name for name in names if os.path.join(folder, name) in self.paths), None)

    def text(self, folder: str, name: str) -> str:
        """Empty if it is no plain file in the project, or is too large."""
        path = os.path.normpath(self.root / folder / name)
        content = nofollow.read(path, limits.MAX_SIZE) if nofollow.below(path, str(self.root)) else None
        return (content or b"").decode("utf-8-sig", errors="replace")

    def head(self, folder: str, name: str) -> str:
        """The start of a lock file, which may be of any size."""
        with contextlib.suppress(OSError), nofollow.opened(str(self.root / folder / name)) as file:
            return file.read(_HEAD).decode("utf-8-sig", errors="replace")
        return ""

    def parsed(self, folder: str, name: str) -> Any:
        """None if it is absent, damaged or too large. In YAML, values are strings and tags mean nothing."""
        with contextlib.suppress(ValueError):
            if name.endswith(".json"):
                return jsonc.loads(self.text(folder, name))
            if name.endswith(".toml"):
                return toml.loads(self.text(folder, name))
            return yaml.loads(self.text(folder, name), BaseLoader)
        return None


def at(value: Any, *keys: str) -> Any:
    """What these keys lead to, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: Any) -> list[Any]:
    """Where a file may have a list, or its only item."""
    return value if isinstance(value, list) else [] if value is None else [value]


def above(folder: str) -> list[str]:
    """The nearest first."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:count]) for count in reversed(range(len(parts)))]


def run_in(folder: str, command: str) -> str:
    return f"cd {shlex.quote(folder)} && {command}" if folder else command
