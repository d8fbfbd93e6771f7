"""A small program that joins the file server's jail and changes its mounts while it runs.

Each input line is a JSON list of [action, folder number, relative path]. Each output line lists the actions
that failed, with the reason, and those that removed access, with null. Actions are idempotent. Symbolic links
are never followed, since the guest can make them. The program stays running because a new secret is exposed
for as long as it takes to hide it.

A pin keeps a folder from being renamed or removed. The kernel refuses both for whatever is a mount point
anywhere in the namespace, so pins go on a second view of the folder: in the guest's own view they would make
every rename across them fail with EXDEV.
"""

import contextlib
import ctypes
import errno
import json
import os
import stat
import struct
import sys
from collections.abc import Iterator

from sbx.base.namespaces import checked, join, libc

# These system calls have the same number on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _OPENAT2, _MOUNT_SETATTR = 428, 429, 437, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_NO_XDEV, _NO_SYMLINKS = 0x01, 0x04
_CLONE, _BOTH_BY_HANDLE = 1, 0x44
_READ_ONLY = struct.pack("QQQQ", 1, 0, 0, 0)
_DETACH, _NOFOLLOW = 2, 8


def _call(*words: int | bytes) -> int:
    return checked(libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in words)))


@contextlib.contextmanager
def _opened(path: str, start: int = _AT_FDCWD, resolve: int = _NO_SYMLINKS) -> Iterator[int]:
    how = struct.pack("QQQ", os.O_PATH | os.O_NOFOLLOW, 0, resolve)
    handle = _call(_OPENAT2, start, os.fsencode(path), how, len(how))
    try:
        yield handle
    finally:
        os.close(handle)


def _bind_read_only(source: int, target: int) -> None:
    tree = _call(_OPEN_TREE, source, b"", _CLONE | _AT_EMPTY_PATH | _AT_RECURSIVE)
    try:
        _call(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, _READ_ONLY, len(_READ_ONLY))
        _call(_MOVE_MOUNT, tree, b"", target, b"", _BOTH_BY_HANDLE)
    finally:
        os.close(tree)


def _is_mask(handle: int) -> bool:
    return os.fstat(handle).st_dev == os.stat("/masks").st_dev


def _hide(path: str) -> bool:
    with _opened(f"/share/{path}") as target:
        if readable := not _is_mask(target):
            is_folder = stat.S_ISDIR(os.fstat(target).st_mode)
            with _opened("/masks/folder" if is_folder else "/masks/file") as mask:
                _bind_read_only(mask, target)
        return readable


def _show(path: str) -> None:
    folder, name = os.path.split(f"/share/{path}")
    with _opened(folder) as parent, _opened(name, parent) as target:
        if _is_mask(target):
            os.fchdir(parent)
            checked(libc.umount2(os.fsencode(name), _DETACH | _NOFOLLOW))


def _protect(path: str) -> bool:
    with _opened(f"/share/{path}") as target:
        if writable := not os.fstatvfs(target).f_flag & os.ST_RDONLY:
            _bind_read_only(target, target)
        return writable


def _pin(path: str) -> None:
    folder, name = os.path.split(f"/pins/{path}")
    with _opened(folder) as parent:
        try:
            with _opened(name, parent, _NO_SYMLINKS | _NO_XDEV) as target:
                _bind_read_only(target, target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # which means that it is a mount point already
                raise


def _lock_down() -> None:
    """Remove the running file server's access to everything but /share.

    With no capability it cannot enter a folder of mode 0, and on a read-only mount it cannot change that.
    """
    os.chmod("/pins", 0)
    for folder in (b"/proc", b"/usr"):
        checked(libc.umount2(folder, _DETACH))
    _call(_MOUNT_SETATTR, _AT_FDCWD, b"/", 0, _READ_ONLY, len(_READ_ONLY))


def _serve() -> None:
    actions = {"hide": _hide, "show": _show, "protect": _protect, "pin": _pin}
    for line in sys.stdin:
        report = []
        for action, number, path in json.loads(line):
            try:
                if actions[action](f"{number}/{path}" if path else str(number)):
                    report.append([action, number, path, None])
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):  # gone in the meantime
                    report.append([action, number, path, error.strerror])
        print(json.dumps(report), flush=True)


def _hide_in_server_jail() -> None:
    """For an MCP server's jail, whose root the server can write to. So any surprise ends this program."""
    # Empty and not unreadable, or git would fail on its config, and a server's walk at the first mask.
    os.close(os.open("/masks/empty", os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o444))
    os.makedirs("/masks/empty-folder", mode=0o555, exist_ok=True)
    with _opened("/masks/empty-folder") as folder_mask, _opened("/masks/empty") as file_mask:
        own = os.stat("/").st_dev
        if any(os.fstat(each).st_dev != own for each in (folder_mask, file_mask)):
            sys.exit("the masks were replaced")
        for top, inode, paths in json.load(sys.stdin):
            with _opened(top) as start:
                if os.fstat(start).st_ino != inode or os.fstat(start).st_dev == own:
                    sys.exit("the folder was moved")
                for path in paths:
                    with contextlib.suppress(FileNotFoundError), _opened(path, start) as target:
                        found = os.fstat(target)
                        if found.st_dev != own and not stat.S_ISLNK(found.st_mode):
                            _bind_read_only(folder_mask if stat.S_ISDIR(found.st_mode) else file_mask, target)


def main(pid: str, job: str) -> None:
    join(pid)
    os.makedirs("/masks/folder", mode=0, exist_ok=True)
    os.close(os.open("/masks/file", os.O_CREAT, 0))
    {"lock-down": _lock_down, "serve": _serve, "hide": _hide_in_server_jail}[job]()
