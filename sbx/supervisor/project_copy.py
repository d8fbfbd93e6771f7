"""The copy of a synced project that jailed servers get in its place. It holds only bytes that were synced.

Masks over the real folder would not do: a file that an editor saves by renaming comes out from under its
mask, and a new one has none, until the next request.
"""

import asyncio
import contextlib
import os
import shutil
import stat
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from sbx.errors import SbxError, disk_full
from sbx.supervisor.jail_masks import NOT_SYNCED
from sbx.tree import nofollow, versions
from sbx.vm.host import free_space

Listing = Callable[[], Awaitable[Mapping[str, str] | None]]


class ProjectCopy:
    def __init__(self, project: str, folder: Path, synced: Listing, reserve: int) -> None:
        """`synced` gives the version of each path that both sides have. `reserve` bytes stay free."""
        self.folder = folder.resolve()
        self._project, self._synced, self._reserve = project, synced, reserve
        self._held: dict[str, str] = {}
        self._lock = asyncio.Lock()
        self._is_new = True

    async def update(self) -> None:
        # A request that is cancelled must not free the lock while the thread still writes.
        await asyncio.shield(self._update())

    async def _update(self) -> None:
        async with self._lock:
            if (wanted := await self._synced()) is None:
                raise SbxError(NOT_SYNCED)
            try:
                await asyncio.to_thread(self._follow, wanted)
            except OSError as error:
                raise SbxError(
                    f"is not called, since the project cannot be copied: {error.strerror}"
                ) from None

    def _follow(self, wanted: Mapping[str, str]) -> None:
        if self._is_new:
            shutil.rmtree(self.folder, ignore_errors=True)  # what a killed supervisor left
            self.folder.mkdir()
            self._is_new = False
        for path in sorted(
            (path for path in self._held if not _fits(self._held[path], wanted.get(path))), reverse=True
        ):
            self._remove(path)
        for path in sorted(path for path, version in wanted.items() if self._held.get(path) != version):
            # It has changed since it was listed, and the next request gets it.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError, _ChangedError):
                self._put(path, wanted[path])
                self._held[path] = wanted[path]

    def _remove(self, path: str) -> None:
        folder, name = os.path.split(f"{self.folder}/{path}")
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), nofollow.folder(folder) as parent:
            if versions.is_folder(self._held[path]):
                shutil.rmtree(name, dir_fd=parent)
            else:
                os.unlink(name, dir_fd=parent)
        del self._held[path]

    def _put(self, path: str, version: str) -> None:
        folder, name = os.path.split(path)
        with (
            nofollow.folder(f"{self._project}/{folder}") as source,
            nofollow.folder(f"{self.folder}/{folder}", making=True) as target,
        ):
            found = os.lstat(name, dir_fd=source)
            if versions.is_folder(version):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=target)
            elif stat.S_ISLNK(found.st_mode):
                leads_to = os.readlink(name, dir_fd=source)
                _require(versions.of("link", [os.fsencode(leads_to)]) == version)
                nofollow.put_link(target, name, leads_to)
            else:
                _require(stat.S_ISREG(found.st_mode) and versions.is_file(version))
                if found.st_size > versions.CHUNK and free_space(self.folder) < found.st_size + self._reserve:
                    raise disk_full(": MCP servers get a copy of the project")
                with (
                    nofollow.open_in(source, name) as file,
                    nofollow.replacing(target, name, versions.mode_of(version)) as copy,
                ):
                    chunks = iter(lambda: file.read(versions.CHUNK), b"")
                    _require(versions.of(version[:3], chunks, copy) == version)
                os.utime(name, ns=(found.st_atime_ns, found.st_mtime_ns), dir_fd=target)


class _ChangedError(Exception):
    pass


def _require(is_same: bool) -> None:
    if not is_same:
        raise _ChangedError


def _fits(held: str, wanted: str | None) -> bool:
    """Whether the new version can take the old one's place in one step."""
    return wanted is not None and versions.is_folder(held) == versions.is_folder(wanted)
