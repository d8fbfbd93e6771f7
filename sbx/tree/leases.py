"""Finding out whether other programs use a file. Only the kernel's leases tell that reliably."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Callable, Iterator

from sbx.tree.versions import HeldError

SQLITE = b"SQLite format 3\0"
COMPANIONS = ("-wal", "-shm", "-journal")
# How a write-ahead log and a rollback journal begin.
LOGS = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83", b"\xd9\xd5\x05\xf9")
BUSY = "a program is writing to it"
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def take(handle: int, kind: int = fcntl.F_RDLCK) -> bool:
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
    if not take(handle):
        return True
    fcntl.fcntl(handle, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


@contextlib.contextmanager
def claim(parent: int, name: str, is_file: bool) -> Iterator[Callable[[], bool]]:
    """Keep writers waiting. Yields a way to ask whether one is."""
    with contextlib.ExitStack() as held:
        is_leased = False
        if is_file:
            handle = os.open(name, READ, dir_fd=parent)
            held.callback(os.close, handle)
            with contextlib.suppress(PermissionError):  # only a file's owner may have a lease
                if not (is_leased := take(handle)):
                    raise HeldError(BUSY)
        yield lambda: is_leased and fcntl.fcntl(handle, fcntl.F_GETLEASE) != fcntl.F_RDLCK


def head(parent: int, name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        handle = os.open(name, READ, dir_fd=parent)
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
    if not take(handle):
        raise HeldError("the database is in use")
    if any(log.startswith(LOGS) for log in logs):
        raise HeldError("the database is in use, or was not closed; open and close it once")
