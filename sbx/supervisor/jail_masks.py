"""Hiding from a jailed server what a sync keeps from the guest, such as the files that git ignores.

They come and go while the user works, and a restart would cost the server its state. So the masks are added
to the running jail, before each request.
"""

import asyncio
import contextlib
import json
import os
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from sbx.mcp.launch import Launch
from sbx.mcp.lines import PeerError
from sbx.mcp.reach import Jail
from sbx.namespaces import helper

_TIMEOUT = 60


def holder_of(jail: Jail, path: str) -> str | None:
    """The read-only folder that has the path. None if the user named the path, or let the server write."""
    if any(Path(each.path).is_relative_to(path) for each in jail.folders):
        return None
    around = [each for each in jail.folders if path.startswith(f"{each.path}/")]
    return around[-1].path if around and around[-1].read_only else None


def sees_into(jail: Jail | None, project: str) -> bool:
    folders = jail.folders if jail else []
    return any(each.read_only and Path(each.path).is_relative_to(project) for each in folders)


class JailMasks:
    def __init__(self, launch: Launch, own_paths: Callable[[], Awaitable[Sequence[str] | None]]) -> None:
        self._launch, self._own_paths = launch, own_paths
        # What lay at each path when it was masked. A file that is replaced loses its mask.
        self._masked: dict[str, tuple[int, int]] = {}
        self._lock = asyncio.Lock()

    async def update(self) -> None:
        async with self._lock:
            if (paths := await self._own_paths()) is None:
                raise PeerError("is not called while the project is not synced; `sbx inspect` says why")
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
                raise PeerError(
                    "is not called, since the project's ignored files cannot be hidden from it; "
                    "restart the sandbox"
                ) from None
        self._masked = found
