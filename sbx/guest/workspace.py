"""The workspace as the guest sees it: mounting the share, and hearing of edits made on the host."""

import asyncio
import contextlib
import ctypes
import glob
import hashlib
import os
import socket
import struct
import sys
from pathlib import Path

from sbx.channel.mux import Stream, relay
from sbx.guest.files import AGENT, include_in_gitconfig, make_folder
from sbx.guest.link import answer, operation
from sbx.guest.machine import libc

_SHARE = "/run/sbx-share"
_GIT_SETTINGS = "/etc/gitconfig.workspace"
_GIT_IGNORE = "/etc/gitignore.workspace"
_LOCAL = "/var/lib/sbx-local"
_REMOUNT, _BIND = 32, 4096
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _UTIME_OMIT = -100, 0x100, (1 << 30) - 2


def _mount(source: str, target: str, kind: bytes | None, flags: int) -> None:
    if libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None):
        raise OSError(ctypes.get_errno(), f"cannot mount: {os.strerror(ctypes.get_errno())}", target)


def _bind(source: str, target: str) -> None:
    with contextlib.suppress(OSError):
        if os.path.samefile(source, target):
            return
    if os.path.isdir(source):
        make_folder(target)
    elif not os.path.exists(target):
        make_folder(os.path.dirname(target))
        os.close(os.open(target, os.O_CREAT))
    _mount(source, target, None, _BIND)
    if target.startswith("/root/"):
        os.chmod("/root", 0o711)


def _on_disk(target: str) -> str:
    return f"{_LOCAL}/{hashlib.sha256(os.fsencode(target)).hexdigest()[:16]}"


@operation("workspace_forget")
def forget() -> None:
    """A remount drops every name that is not in use, and the host closes its handle on each."""
    _mount("share", _SHARE, None, _REMOUNT)


@operation("workspace")
def set_up(root: str, shared: list[str], local: list[str], git_settings: str, git_ignore: str) -> None:
    """Mount what is not mounted yet. Folder N of the share goes to `shared[N]`.

    The `local` folders are on the guest's disk even where their path is in the share, or under /tmp.
    """
    if os.path.ismount(_SHARE):
        forget()
    elif shared:
        os.makedirs(_SHARE, exist_ok=True)
        _mount("share", _SHARE, b"virtiofs", 0)
    if root not in shared:
        make_folder(root)
    sources = {target: f"{_SHARE}/{number}" for number, target in enumerate(shared)}
    for target in local:
        sources[target] = _on_disk(target)
        make_folder(sources[target])
    for target, source in sorted(sources.items()):
        _bind(source, target)
    Path(_GIT_IGNORE).write_bytes(os.fsencode(git_ignore))
    Path(_GIT_SETTINGS).write_bytes(os.fsencode(f"{git_settings}[core]\n\texcludesFile = {_GIT_IGNORE}\n"))
    include_in_gitconfig(_GIT_SETTINGS)


def _refresh(path: str) -> None:
    """The kernel caches a name for a second, but looks it up again to create it. This link always fails."""
    with contextlib.suppress(OSError):
        os.link("/proc/version", path)


def _is_watched() -> bool:
    """Whether any process has an inotify watch in the share. Mostly none has, and edits are then free."""
    device = os.stat(_SHARE).st_dev
    sign = f" sdev:{os.major(device) << 20 | os.minor(device):x} "
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == "anon_inode:inotify":
                with open(link.replace("/fd/", "/fdinfo/")) as watches:
                    if any(sign in watch for watch in watches):
                        return True
    return False


@operation("workspace_changed")
def announce(stale: list[str], edited: list[tuple[str, int]]) -> None:
    """Drop the cached `stale` paths, and notify file watchers of the `edited` ones."""
    for path in stale:
        _refresh(path)
    if not edited or not _is_watched():
        return
    for path, modified in edited:
        _refresh(path)
        with contextlib.suppress(OSError):
            if os.lstat(path).st_mtime_ns == modified:
                # Setting only this time, to what it is already, raises IN_MODIFY and changes nothing.
                times = struct.pack("qqqq", 0, _UTIME_OMIT, *divmod(modified, 10**9))
                libc.utimensat(_AT_FDCWD, os.fsencode(path), times, _AT_SYMLINK_NOFOLLOW)


@operation("sync", streaming=True)
async def sync(stream: Stream, root: str) -> None:
    """It works on the folder behind the mount, so that no mount in the guest can pass for a deletion."""
    near, far = socket.socketpair()
    with far:
        program = [sys.executable, "-E", "-s", "-S", "-m", "sbx.tree.serving", _on_disk(root), str(AGENT)]
        # The agent's own priority is -10, and the user's programs come first.
        server = await asyncio.create_subprocess_exec("nice", "-n", "15", *program, stdin=far.fileno())
    await answer(stream)
    await relay(stream, *await asyncio.open_unix_connection(sock=near))
    await server.wait()
