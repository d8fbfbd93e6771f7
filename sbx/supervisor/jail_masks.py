"""Hiding what a sync keeps from the guest from a server that the user gave the real project, read-only.

Such files come and go while the user works, and a restart would cost the server its state. So the masks are
added to the running jail, before each request.
"""

import asyncio
import contextlib
import json
import os
import re
import subprocess
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path

from sbx.errors import SbxError
from sbx.mcp import reach
from sbx.mcp.launch import Launch
from sbx.mcp.reach import Jail
from sbx.mcp.servers import Folder, ServerConfig
from sbx.namespaces import helper

NOT_SYNCED = "is not called while the project is not synced; `sbx inspect` says why"
_TIMEOUT = 60
# What git needs to show a repository. Its other files can hold a remote's token, or git-crypt's key. A lock
# is renamed when git is done, and would take its mask along.
_NEEDED_BY_GIT = re.compile(
    r"(?!FETCH_|ORIG_)\w*HEAD|index|sharedindex\..*|objects|refs|packed-refs|shallow|commondir|gitdir|info|.*\.lock"
)


def for_server(server: ServerConfig, unsynced: Iterable[str], git_dir: str | None) -> list[str]:
    """Only a server for git gets a part of git's folders. `git_dir` is one outside the project."""
    is_for_git = reach.is_for_git(server)
    found: list[str] = []
    for path in unsynced:
        if path.endswith("/.git") and not os.path.isdir(path):  # it only says where git's folder is
            continue
        # The jail has `git_dir` as a folder of its own, which cannot be masked as a whole.
        if path == git_dir or (is_for_git and path.endswith("/.git")):
            found += _private_in(path, _NEEDED_BY_GIT if is_for_git else None)
        else:
            found.append(path)
    return found


def _private_in(folder: str, needed: re.Pattern[str] | None) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        is_git_dir = os.path.lexists(f"{folder}/HEAD")
        for each in entries:
            leads_on = each.name in ("modules", "worktrees") or not is_git_dir
            if needed and leads_on and each.is_dir(follow_symlinks=False):
                yield from _private_in(each.path, needed)
            elif not (needed and needed.fullmatch(each.name)):
                yield each.path


def holder_of(jail: Jail, path: str) -> str | None:
    """The read-only folder that has the path. None if the user named the path, or let the server write."""
    if any(Path(each.path).is_relative_to(path) for each in jail.folders):
        return None
    around = [each for each in jail.folders if path.startswith(f"{each.path}/")]
    return around[-1].path if around and around[-1].read_only else None


def _deciding(jail: Jail, project: str) -> list[Folder]:
    """The folders inside the project, and the innermost one that holds all of it."""
    around = [each for each in jail.folders if Path(project).is_relative_to(each.path)]
    return [*around[-1:], *(each for each in jail.folders if Path(each.path).is_relative_to(project))]


def sees_into(jail: Jail | None, project: str) -> bool:
    return jail is not None and any(each.read_only for each in _deciding(jail, project))


def writes_to(jail: Jail, project: str) -> bool:
    return not all(each.read_only for each in _deciding(jail, project))


class JailMasks:
    def __init__(self, launch: Launch, own_paths: Callable[[], Awaitable[Sequence[str] | None]]) -> None:
        self._launch, self._own_paths = launch, own_paths
        # What lay at each path when it was masked. A file that is replaced loses its mask.
        self._masked: dict[str, tuple[int, int]] = {}
        self._lock = asyncio.Lock()

    async def update(self) -> None:
        async with self._lock:
            if (paths := await self._own_paths()) is None:
                raise SbxError(NOT_SYNCED)
            await asyncio.to_thread(self._mask, paths)

    def _mask(self, paths: Sequence[str]) -> None:
        assert self._launch.jail
        found: dict[str, tuple[int, int]] = {}
        wanted: dict[str, list[str]] = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.lstat(path)
                found[path] = status.st_ino, status.st_ctime_ns
                if self._masked.get(path) != found[path] and (top := holder_of(self._launch.jail, path)):
                    wanted.setdefault(top, []).append(path[len(top) + 1 :])
        if wanted:
            try:
                job = json.dumps([[top, os.stat(top).st_ino, inner] for top, inner in wanted.items()])
                command = helper("sbx.workspace.mounter", self._launch.jail_pid(), "hide")
                subprocess.run(command, input=job.encode(), capture_output=True, check=True, timeout=_TIMEOUT)
            except (OSError, ValueError, subprocess.SubprocessError):
                raise SbxError(
                    "is not called, since the project's ignored files cannot be hidden from it; "
                    "restart the sandbox"
                ) from None
        self._masked = found
