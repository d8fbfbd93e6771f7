"""Looking at the files of a folder. Paths are relative, and no link is ever followed.

Only the kernel's leases tell reliably whether another program uses a file.
"""

import contextlib
import ctypes
import fcntl
import io
import os
import re
import signal
import stat
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO

from sbx.tree import nofollow, versions
from sbx.tree.inotify import libc
from sbx.tree.versions import ABSENT, CHUNK, IGNORED, IGNORED_FOLDER, HeldError, Item, chunks_of

SQLITE = b"SQLite format 3\0"
COMPANIONS = ("-wal", "-shm", "-journal")
# How a write-ahead log and a rollback journal begin.
LOGS = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83", b"\xd9\xd5\x05\xf9")
BUSY = "a program is writing to it"
READ_LEASE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def take_lease(handle: int, kind: int = fcntl.F_RDLCK) -> bool:
    """Whoever opens the file to write then waits until `handle` is closed. False if somebody has already.

    With F_WRLCK, the same goes for readers.
    """
    # The kernel announces a waiting program with SIGIO, which would end this one.
    fcntl.fcntl(handle, fcntl.F_SETSIG, signal.SIGURG)
    try:
        fcntl.fcntl(handle, fcntl.F_SETLEASE, kind)
    except BlockingIOError:
        return False
    return True


def has_writer(handle: int) -> bool:
    if not take_lease(handle):
        return True
    fcntl.fcntl(handle, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


@contextlib.contextmanager
def claim(parent: int, name: str, is_file: bool) -> Iterator[Callable[[], bool]]:
    """Keep writers waiting. Yields a way to ask whether one is."""
    with contextlib.ExitStack() as held:
        is_leased = False
        if is_file:
            handle = os.open(name, READ_LEASE, dir_fd=parent)
            held.callback(os.close, handle)
            with contextlib.suppress(PermissionError):  # only a file's owner may have a lease
                if not (is_leased := take_lease(handle)):
                    raise HeldError(BUSY)
        yield lambda: is_leased and fcntl.fcntl(handle, fcntl.F_GETLEASE) != fcntl.F_RDLCK


def head(parent: int, name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        handle = os.open(name, READ_LEASE, dir_fd=parent)
        try:
            return os.read(handle, len(SQLITE))
        finally:
            os.close(handle)
    return None


def database_of(name: str) -> str | None:
    return name.rpartition("-")[0] or None if name.endswith(COMPANIONS) else None


def require_at_rest(parent: int, name: str, handle: int) -> None:
    """Lease an SQLite database. One that is open, or whose log was not played back, is not whole."""
    logs = (head(parent, f"{name}{ending}") or b"" for ending in ("-wal", "-journal"))
    if not take_lease(handle):
        raise HeldError("the database is in use")
    if any(log.startswith(LOGS) for log in logs):
        raise HeldError("the database is in use, or was not closed; open and close it once")


CHANGED = "it changed meanwhile"
_TEMPORARY = re.compile(r"\.sbx-[0-9a-f]{8}\.tmp")
# File times are this coarse, so a second write within this time may leave no trace in them.
_TICK = 20_000_000
# A file that has been open for this many seconds, and ends in a line of text, is taken for a log.
LOG_AGE = 1
_LAST_LINE = re.compile(rb"[^\0-\x08\x0e-\x1a]{1,8}\n\Z")
_MAX_TIME = 2**63 - 1
_STATX_BIRTH, _STATX_INODE, _NO_FOLLOW = 0x800, 0x100, 0x100

# Says whether a path, with what `lstat` gave for it, is to be read.
Filter = Callable[[str, os.stat_result], bool]


class Reader:
    def __init__(self, top: str, spool: str, user: int | None = None, max_size: int = 1 << 62) -> None:
        """Large files are copied to the folder `spool`. `user` is whom the files belong to, if not us."""
        self.top, self.spool, self.max_size = top, spool, max_size
        self.user = os.geteuid() if user is None else user
        with nofollow.folder(top) as handle:
            self.root = os.open(".", os.O_RDONLY, dir_fd=handle)
        self._open: tuple[str, int] | None = None
        # By path, what saves reading a file again: its stamp, its version, and whether it is a database.
        self.known: dict[str, tuple[int, str, bool]] = {}
        # The inode of each file that has other names too.
        self.linked: dict[str, int] = {}
        # Since when each of these files has been seen open for writing.
        self._opened: dict[str, float] = {}
        self._began = time.time()

    def close(self) -> None:
        self.leave()
        os.close(self.root)

    def leave(self) -> None:
        """Forget the last folder, which is kept open for the next path and may be moved."""
        if self._open:
            os.close(self._open[1])
        self._open = None

    def _check(self, found: os.stat_result) -> None:
        if found.st_uid not in (0, self.user, os.geteuid()) and not found.st_mode & stat.S_IROTH:
            raise HeldError("it is private to another user, such as a container's")

    def locate(self, path: str, making: bool = False) -> tuple[int, str]:
        """An open folder, which stays so until the next call, and the name in it."""
        folder, _, last = path.rpartition("/")
        if last.startswith(".sbx-") and _TEMPORARY.fullmatch(last):
            raise HeldError("")
        if not self._open or self._open[0] != folder:
            self.leave()
            self._open = folder, self._enter(folder, making)
        return self._open[1], last

    def _enter(self, folder: str, making: bool) -> int:
        handle = os.dup(self.root)
        try:
            for name in filter(None, folder.split("/")):
                if making and not os.access(name, os.F_OK, dir_fd=handle, follow_symlinks=False):
                    self.make_folder(handle, name)
                self._check(os.lstat(name, dir_fd=handle))
                outer, handle = handle, os.open(name, nofollow.FOLDER, dir_fd=handle)
                os.close(outer)
        except BaseException:
            os.close(handle)
            raise
        return handle

    def make_folder(self, parent: int, name: str, mode: int = 0o777) -> None:
        os.mkdir(name, mode, dir_fd=parent)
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

    def stat(self, path: str) -> os.stat_result | None:
        try:
            return self._lstat(path, *self.locate(path))
        except (OSError, HeldError):
            return None

    def _lstat(self, path: str, parent: int, name: str) -> os.stat_result:
        found = os.lstat(name, dir_fd=parent)
        if found.st_nlink > 1 and stat.S_ISREG(found.st_mode):
            self.linked[path] = found.st_ino
        return found

    def identity(self, path: str) -> str:
        """Empty if nothing is there."""
        try:
            parent, name = self.locate(path)
        except (OSError, HeldError):
            return ""
        return identity_of(name, parent)

    def version(self, path: str, wanted: Filter | None = None) -> str:
        return self._look(path, False, wanted).version

    def read(self, path: str) -> Item:
        return self._look(path, True, None)

    def buffer(self, size: int) -> IO[bytes]:
        return io.BytesIO() if size <= CHUNK else tempfile.TemporaryFile(dir=self.spool)

    def _look(self, path: str, copying: bool, wanted: Filter | None) -> Item:
        try:
            parent, name = self.locate(path)
            found = self._lstat(path, parent, name)
            if wanted:
                if not wanted(path, found):
                    return Item(path, IGNORED_FOLDER if stat.S_ISDIR(found.st_mode) else IGNORED)
                parent, name = self.locate(path)  # the filter may have looked elsewhere
            return self.examine(parent, name, path, found, copying)
        except (FileNotFoundError, NotADirectoryError):
            self.known.pop(path, None)
            self._opened.pop(path, None)
            return Item(path, ABSENT)
        except (HeldError, OSError) as error:
            return Item(path, versions.held(error))

    def examine(self, parent: int, name: str, path: str, found: os.stat_result, copying: bool) -> Item:
        self._check(found)
        if stat.S_ISDIR(found.st_mode):
            return Item(path, versions.of_folder(found.st_mode))
        if stat.S_ISLNK(found.st_mode):
            target = os.fsencode(os.readlink(name, dir_fd=parent))
            return Item(path, versions.of("link", [target]), io.BytesIO(target))
        database = database_of(name)
        if not stat.S_ISREG(found.st_mode) or (database and head(parent, database) in (SQLITE, b"")):
            raise HeldError("")
        if found.st_size > self.max_size:
            raise HeldError("it is larger than files.max_transfer")
        was, version, is_database = self.known.get(path, (None, "", False))
        unchanged = was == stamp(found) and not copying
        if unchanged and not is_database:
            return Item(path, version)
        with open(os.open(name, READ_LEASE, dir_fd=parent), "rb", buffering=0) as file:
            began, found = time.time_ns(), os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode):
                raise HeldError("")
            first = os.pread(file.fileno(), len(SQLITE), 0)
            if database and first.startswith(LOGS):
                raise HeldError("")
            if is_database := first == SQLITE:
                require_at_rest(parent, name, file.fileno())
                found = os.fstat(file.fileno())
            is_log = not is_database and self._is_open_log(path, file.fileno(), found)
            if unchanged and was == stamp(found):
                return Item(path, version)
            copy = self.buffer(found.st_size) if copying else None
            version = versions.of(versions.kind_of(found.st_mode), chunks_of(file, found.st_size), copy)
            after = os.fstat(file.fileno())
            if stamp(after) != stamp(found) and not (is_log and after.st_size >= found.st_size):
                raise HeldError("the database is in use" if is_database else CHANGED)
        if found.st_ctime_ns + _TICK < began:
            self.known[path] = stamp(found), version, is_database
        return Item(path, version, copy, max(-_MAX_TIME, min(found.st_mtime_ns, _MAX_TIME)))

    def _is_open_log(self, path: str, handle: int, found: os.stat_result) -> bool:
        """Or one that nothing has written to since we began. Any other open file may be half written."""
        with contextlib.suppress(PermissionError):  # only a file's owner may have a lease
            if has_writer(handle):
                since = min(self._opened.setdefault(path, time.time()), found.st_ctime)
                end = os.pread(handle, min(found.st_size, 9), max(found.st_size - 9, 0))
                is_idle = found.st_ctime + LOG_AGE < self._began
                if not is_idle and (time.time() - since < LOG_AGE or not _LAST_LINE.search(end)):
                    raise HeldError(BUSY)
                return True
        self._opened.pop(path, None)
        return False


def stamp(found: os.stat_result) -> int:
    """One number, to save memory. Python hashes integers alike in every process."""
    return hash((found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


def identity_of(path: str, parent: int = -1) -> str:
    """What a file or folder keeps when it is moved: "INODE:BIRTH". Empty if nothing is there.

    An inode's number alone is soon used again. The time of birth is in nanoseconds, and 0 where the file
    system keeps none. Without an open `parent`, the path is absolute.
    """
    answer = ctypes.create_string_buffer(256)
    if libc.statx(parent, os.fsencode(path), _NO_FOLLOW, _STATX_BIRTH | _STATX_INODE, answer):
        return ""
    known, inode, seconds, rest = struct.unpack_from("I28xQ40xqI", answer)
    return f"{inode}:{seconds * 10**9 + rest if known & _STATX_BIRTH else 0}"
