"""The workspace as the guest sees it: mounting the share, and hearing of edits made on the host."""

import asyncio
import contextlib
import ctypes
import os
import struct

from sbx.guest.operations import operation

_SHARE = "/run/sbx-share"
_GIT_SETTINGS = "/etc/gitconfig.workspace"
_AGENT = 1000
_REMOUNT, _BIND = 32, 4096
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _UTIME_OMIT = -100, 0x100, (1 << 30) - 2

_libc = ctypes.CDLL(None, use_errno=True)


def _mount(source: str, target: str, kind: bytes | None, flags: int) -> None:
    if _libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None):
        raise OSError(ctypes.get_errno(), f"cannot mount: {os.strerror(ctypes.get_errno())}", target)


def _make_folder(path: str) -> None:
    """New parents belong to the agent too, so that it can make a worktree beside the project."""
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path))
        os.mkdir(path)
        os.chown(path, _AGENT, _AGENT)


def _bind(source: str, target: str) -> None:
    with contextlib.suppress(OSError):
        if os.path.samefile(source, target):
            return
    if os.path.isdir(source):
        _make_folder(target)
    elif not os.path.exists(target):
        _make_folder(os.path.dirname(target))
        os.close(os.open(target, os.O_CREAT))
    _mount(source, target, None, _BIND)


def _set_up(root: str, shared: list[str], local: list[str], git_settings: str) -> None:
    if os.path.ismount(_SHARE):
        # After a resume. A remount makes the kernel forget the names that it remembers from before.
        _mount("share", _SHARE, None, _REMOUNT)
    elif shared:
        os.makedirs(_SHARE, exist_ok=True)
        _mount("share", _SHARE, b"virtiofs", 0)
    if root not in shared:
        _make_folder(root)
    for number, target in sorted(enumerate(shared), key=lambda each: each[1]):
        _bind(f"{_SHARE}/{number}", target)
    for target in local:
        _make_folder(f"/var/lib/sbx-local{target}")
        _bind(f"/var/lib/sbx-local{target}", target)
    with open(_GIT_SETTINGS, "wb") as file:
        file.write(os.fsencode(git_settings))
    with open("/etc/gitconfig", "a+", errors="replace") as file:
        file.seek(0)
        if _GIT_SETTINGS not in file.read():
            file.write(f"\n[include]\n\tpath = {_GIT_SETTINGS}\n")


@operation("workspace")
async def workspace(root: str, shared: list[str], local: list[str], git_settings: str) -> None:
    """Folder N of the share goes to `shared[N]`. The `local` folders are kept on the guest's disk."""
    await asyncio.to_thread(_set_up, root, shared, local, git_settings)


def _refresh(path: str) -> None:
    """The kernel believes a name for a second, except when asked to create it. This link can only fail."""
    with contextlib.suppress(OSError):
        os.link("/proc/version", path)


def _announce(stale: list[str], edited: list[tuple[str, int]]) -> None:
    for path in stale:
        _refresh(path)
    for path, modified in edited:
        _refresh(path)
        with contextlib.suppress(OSError):
            if os.lstat(path).st_mtime_ns == modified:
                # Setting only this time, to what it is already, raises IN_MODIFY and changes nothing.
                times = struct.pack("qqqq", 0, _UTIME_OMIT, *divmod(modified, 10**9))
                _libc.utimensat(_AT_FDCWD, os.fsencode(path), times, _AT_SYMLINK_NOFOLLOW)


@operation("workspace_changed")
async def workspace_changed(stale: list[str], edited: list[tuple[str, int]]) -> None:
    """Look at the `stale` paths afresh, and tell file watchers of the `edited` ones too."""
    await asyncio.to_thread(_announce, stale, edited)
