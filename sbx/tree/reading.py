"""Looking at the files of a synced folder. Paths are relative, and no link is ever followed."""

import io
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from typing import IO, NamedTuple

from sbx.tree import leases, nofollow, versions
from sbx.tree.versions import ABSENT, CHUNK, FOLDER, HeldError, Item

_TEMPORARY = re.compile(r"\.sbx-[0-9a-f]{8}\.tmp")
# A virtual environment has the first. Cargo and many other tools mark their caches with the second.
_MARKERS = ("pyvenv.cfg", "CACHEDIR.TAG")
# File times are this coarse, so a second write within this time may leave no trace in them.
_TICK = 20_000_000


class Scope(NamedTuple):
    """What both sides leave alone."""

    # At any depth.
    own_names: list[str]
    own_paths: list[str]
    # Folders with tracked files, which are synced whatever their name.
    tracked: list[str]
    max_size: int
    # Eight hex digits that mark this sandbox's temporary files.
    tag: str


class Reader:
    def __init__(self, top: str, scope: Scope, spool: str, user: int) -> None:
        """Large files are copied to the folder `spool`. `user` is whom the project's files belong to."""
        self.top, self.scope, self.spool, self.user = top, scope, spool, user
        self._names, self._paths = set(scope.own_names), set(scope.own_paths)
        self._tracked = set(scope.tracked)
        with nofollow.folder(top) as handle:
            self.root = os.open(".", os.O_RDONLY, dir_fd=handle)
        self._open: tuple[str, int] | None = None
        # By path, what saves reading a file again: its stamp, its version, and whether it is a database.
        self.known: dict[str, tuple[int, str, bool]] = {}

    def close(self) -> None:
        self.leave()
        os.close(self.root)

    def leave(self) -> None:
        """Forget the last folder, which is kept open for the next path and may be moved."""
        if self._open:
            os.close(self._open[1])
        self._open = None

    def is_own(self, path: str, name: str) -> bool:
        named = name in self._names and not versions.in_git(path)
        if named or path in self._paths:
            return path not in self._tracked
        return name.startswith(".sbx-") and bool(_TEMPORARY.fullmatch(name))

    def _check(self, parent: int, name: str, path: str, found: os.stat_result) -> None:
        if found.st_uid not in (0, self.user, os.geteuid()) and not found.st_mode & stat.S_IROTH:
            raise HeldError("it is private to another user, such as a container's")
        if stat.S_ISDIR(found.st_mode) and path not in self._tracked and not versions.in_git(path):
            for marker in _MARKERS:
                if os.access(f"{name}/{marker}", os.F_OK, dir_fd=parent):
                    raise HeldError("")

    def locate(self, path: str, making: bool = False) -> tuple[int, str]:
        """An open folder, which stays so until the next call, and the name in it."""
        folder, _, last = path.rpartition("/")
        if self.is_own(path, last):
            raise HeldError("")
        if not self._open or self._open[0] != folder:
            self.leave()
            self._open = folder, self._enter(folder, making)
        return self._open[1], last

    def _enter(self, folder: str, making: bool) -> int:
        handle, path = os.dup(self.root), ""
        try:
            for name in filter(None, folder.split("/")):
                path = f"{path}/{name}" if path else name
                if self.is_own(path, name):
                    raise HeldError("")
                if making and not os.access(name, os.F_OK, dir_fd=handle, follow_symlinks=False):
                    self.make_folder(handle, name)
                self._check(handle, name, path, os.lstat(name, dir_fd=handle))
                outer, handle = handle, os.open(name, nofollow.FOLDER, dir_fd=handle)
                os.close(outer)
        except BaseException:
            os.close(handle)
            raise
        return handle

    def make_folder(self, parent: int, name: str) -> None:
        os.mkdir(name, dir_fd=parent)
        if self.user != os.geteuid():
            os.chown(name, self.user, self.user, dir_fd=parent, follow_symlinks=False)

    def entries(self, path: str) -> list[tuple[str, bool]]:
        """The names in a folder, each with whether it is one too."""
        parent, name = self.locate(path) if path else (self.root, ".")
        handle = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            with os.scandir(handle) as listing:
                return [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing]
        finally:
            os.close(handle)

    def version(self, path: str) -> str:
        return self._look(path, False).version

    def read(self, path: str) -> Item:
        return self._look(path, True)

    def buffer(self, size: int) -> IO[bytes]:
        return io.BytesIO() if size <= CHUNK else tempfile.TemporaryFile(dir=self.spool)

    def _look(self, path: str, copying: bool) -> Item:
        try:
            parent, name = self.locate(path)
            return self.examine(parent, name, path, os.lstat(name, dir_fd=parent), copying)
        except (FileNotFoundError, NotADirectoryError):
            self.known.pop(path, None)
            return Item(path, ABSENT)
        except (HeldError, OSError) as error:
            return Item(path, versions.held(error))

    def examine(self, parent: int, name: str, path: str, found: os.stat_result, copying: bool) -> Item:
        self._check(parent, name, path, found)
        if stat.S_ISDIR(found.st_mode):
            return Item(path, FOLDER)
        if stat.S_ISLNK(found.st_mode):
            target = os.fsencode(os.readlink(name, dir_fd=parent))
            return Item(path, versions.of("link", [target]), io.BytesIO(target))
        database = leases.database_of(name)
        if not stat.S_ISREG(found.st_mode) or (
            database and leases.head(parent, database) in (leases.SQLITE, b"")
        ):
            raise HeldError("")
        if found.st_size > self.scope.max_size:
            raise HeldError("it is larger than files.max_transfer")
        was, version, is_database = self.known.get(path, (None, "", False))
        unchanged = was == stamp(found) and not copying
        if unchanged and not is_database:
            return Item(path, version)
        with open(os.open(name, leases.READ, dir_fd=parent), "rb", buffering=0) as file:
            began, found = time.time_ns(), os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode):
                raise HeldError("")
            first = os.pread(file.fileno(), len(leases.SQLITE), 0)
            if database and first.startswith(leases.LOGS):
                raise HeldError("")
            if is_database := first == leases.SQLITE:
                leases.require_at_rest(parent, name, file.fileno())
                found = os.fstat(file.fileno())
            if unchanged and was == stamp(found):
                return Item(path, version)
            copy = self.buffer(found.st_size) if copying else None
            version = versions.of(versions.kind_of(found.st_mode), _chunks(file, found.st_size), copy)
            if is_database and stamp(os.fstat(file.fileno())) != stamp(found):  # the lease ran out
                raise HeldError("the database is in use")
        if found.st_ctime_ns + _TICK < began:
            self.known[path] = stamp(found), version, is_database
        return Item(path, version, copy, found.st_mtime_ns)


def stamp(found: os.stat_result) -> int:
    """One number, to save memory. Python hashes integers alike in every process."""
    return hash((found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


def _chunks(file: IO[bytes], left: int) -> Iterator[bytes]:
    """A file that grows all the time must still end."""
    while left and (chunk := file.read(min(left, CHUNK))):
        left -= len(chunk)
        yield chunk
