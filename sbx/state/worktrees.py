"""Recognising a linked git worktree from its files. A guest may have written them, so git is not run."""

import os
import stat
from pathlib import Path

from sbx.state import trash
from sbx.state.sandbox import SandboxRecord

# File times lag behind the clock, and some file systems round them.
_MARGIN = 2


def _first_line(path: Path) -> str:
    """Empty for anything but a regular file. A pipe would block."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return os.fsdecode(file.readline(4096).partition(b"\0")[0].rstrip(b"\r\n"))
    except OSError:
        return ""


def links(folder: Path) -> list[Path]:
    """The files by which a linked worktree and its repository name each other. Empty if it is none."""
    entry = folder / ".git"
    if not (line := _first_line(entry)).startswith("gitdir: "):
        return []
    git_dir = Path(os.path.realpath(folder / line.removeprefix("gitdir: ")))
    named = os.path.normpath(git_dir / _first_line(git_dir / "gitdir"))
    return [entry, git_dir / "gitdir"] if git_dir.parent.name == "worktrees" and named == str(entry) else []


def possible_planter(files: list[Path], known: list[SandboxRecord]) -> SandboxRecord | None:
    """A sandbox that could write one of these through a mount when it last changed.

    No guest can set that time. A synced guest cannot write them at all.
    """
    lives = [(each, float("inf")) for each in known] + [
        (each, each.removed / 1e9) for each in trash.entries()
    ]
    for path in files:
        changed = path.lstat().st_ctime
        for sandbox, removed in lives:
            if sandbox.created is None or not sandbox.created - _MARGIN <= changed <= removed:
                continue
            writable = [each.host for each in sandbox.mounts if not each.read_only]
            if sandbox.workspace == "mount":
                writable.append(sandbox.project)
            if any(map(path.is_relative_to, writable)):
                return sandbox
    return None
