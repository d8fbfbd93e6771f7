"""File operations that follow no symbolic link in any part of a path.

A guest can swap any folder that it shares for a link between a check and a use, so sbx, which acts with all
of the user's authority, opens such paths one step at a time. Every path here is absolute.
"""

import contextlib
import errno
import os
import re
import stat
import subprocess
import sys
import zlib
from collections.abc import Collection, Iterator
from typing import BinaryIO

# Only Linux has O_PATH and O_TMPFILE, and a client may run elsewhere.
FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


def below(path: str, top: str) -> str | None:
    """`path` relative to `top`, empty if they are the same, and None if it is elsewhere."""
    if path == top:
        return ""
    prefix = top.rstrip("/") + "/"
    return path[len(prefix) :] if path.startswith(prefix) else None


def is_utf8(path: str) -> bool:
    return not re.search("[\ud800-\udfff]", path)


@contextlib.contextmanager
def descend(start: int, path: str, making: bool = False) -> Iterator[int]:
    """The folder at a path below an open one."""
    handle = os.dup(start)
    try:
        for name in filter(None, path.split("/")):
            try:
                if making:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=handle)
                inner = os.open(name, FOLDER, dir_fd=handle)
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None
            os.close(handle)
            handle = inner
        yield handle
    finally:
        os.close(handle)


@contextlib.contextmanager
def folder(path: str, making: bool = False) -> Iterator[int]:
    root = os.open("/", FOLDER)
    try:
        with descend(root, path, making) as handle:
            yield handle
    finally:
        os.close(root)


def opened(path: str) -> BinaryIO:
    with folder(os.path.dirname(path)) as parent:
        return open_in(parent, os.path.basename(path))


def open_in(parent: int, name: str) -> BinaryIO:
    """A regular file. Opening a FIFO instead would never return."""
    handle = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    if not stat.S_ISREG(os.fstat(handle).st_mode):
        os.close(handle)
        raise OSError(errno.EINVAL, "Not a regular file", name)
    return open(handle, "rb")


def read(path: str, limit: int = 1 << 20) -> bytes | None:
    """None for whatever is not a readable regular file of at most `limit` bytes."""
    try:
        with opened(path) as file:
            size = os.fstat(file.fileno()).st_size
            return file.read(size) if size <= limit else None
    except OSError:
        return None


@contextlib.contextmanager
def _temporary_name(parent: int, name: str, repeatable: bool = True) -> Iterator[str]:
    """`files.staging` works on paths, which a guest could redirect. This works in an open folder."""
    mark = f"{zlib.crc32(os.fsencode(name)):08x}" if repeatable else os.urandom(4).hex()
    temporary = f".sbx-{mark}.tmp"
    with contextlib.suppress(FileNotFoundError):
        os.unlink(temporary, dir_fd=parent)
    try:
        yield temporary
        os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=parent)
        raise


@contextlib.contextmanager
def replacing(parent: int, name: str, mode: int, repeatable: bool = False) -> Iterator[BinaryIO]:
    """Replace a file atomically. A link of that name is replaced, not followed.

    Where the filesystem allows, the new file has no name until it is complete. With `repeatable` its
    temporary name is then always the same, so the next call removes what a kill left. Git's files must not
    use that, since a guest could wait for the name.
    """
    with _temporary_name(parent, name, repeatable) as temporary:
        try:
            handle, nameless = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=parent), True
        except (OSError, AttributeError):
            handle = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            nameless = False
        with open(handle, "wb") as file:
            yield file
            os.fchmod(handle, mode)
            if nameless:
                file.flush()
                os.link(f"/proc/self/fd/{handle}", temporary, dst_dir_fd=parent)


def put_link(parent: int, name: str, target: str) -> None:
    with _temporary_name(parent, name) as temporary:
        os.symlink(target, temporary, dir_fd=parent)


def umask() -> int:
    """Read without setting it, which other threads would notice."""
    if sys.platform != "linux":
        return int(subprocess.check_output(["/bin/sh", "-c", "umask"]), 8)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1], 8) for line in status if line.startswith("Umask:"))


def write(path: str, data: bytes) -> None:
    with folder(os.path.dirname(path)) as parent, replacing(parent, os.path.basename(path), 0o644) as file:
        file.write(data)


def rename(old: str, new: str) -> None:
    with folder(os.path.dirname(old)) as source, folder(os.path.dirname(new)) as target:
        os.rename(os.path.basename(old), os.path.basename(new), src_dir_fd=source, dst_dir_fd=target)


def make_folder(path: str) -> None:
    """Does nothing if anything has that name already."""
    with contextlib.suppress(FileExistsError), folder(os.path.dirname(path)) as parent:
        os.mkdir(os.path.basename(path), dir_fd=parent)


def remove_if_empty(path: str) -> None:
    with contextlib.suppress(OSError), folder(os.path.dirname(path)) as parent:
        os.rmdir(os.path.basename(path), dir_fd=parent)


def allow_owner(path: str) -> bool:
    """Restore the owner's permissions, which a guest may remove to block a scan.

    Returns whether they changed.
    """
    with contextlib.suppress(OSError), folder(path) as handle:
        mode = stat.S_IMODE(os.fstat(handle).st_mode)
        if mode & 0o700 != 0o700:
            os.chmod(f"/proc/self/fd/{handle}", mode | 0o700)
            return True
    return False


def link_stays_inside(path: str, target: str) -> bool:
    """Whether a link at the relative `path` leads nowhere outside its tree, whatever other such links do.

    A `..` after a name is not counted back, since that name may itself be a link.
    """
    steps = [step for step in target.split("/") if step not in ("", ".")]
    ups = next((count for count, step in enumerate(steps) if step != ".."), len(steps))
    return not target.startswith("/") and ".." not in steps[ups:] and ups <= path.count("/")


def parents(path: str) -> Iterator[str]:
    """The folders above a relative path, the nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def is_within(path: str, tops: Collection[str]) -> bool:
    """Whether a relative path is one of `tops`, or below one. The empty path stands for everything."""
    return bool(tops) and (path in tops or "" in tops or any(each in tops for each in parents(path)))
