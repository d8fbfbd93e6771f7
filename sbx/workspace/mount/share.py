"""virtiofsd in a bubblewrap jail that holds the shared folders and nothing else of the host.

Folder N is at /share/N. A writable folder is also at /pins/N, which no guest can reach: `mounter` explains
why. Ubuntu's AppArmor profile leaves bubblewrap's children no capability, so virtiofsd cannot chroot. Instead
the jail is locked down from outside, after virtiofsd starts and before any guest connects.
"""

import contextlib
import errno
import json
import os
import resource
import select
import socket
import stat
import struct
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sbx.base import namespaces
from sbx.base.arch import native
from sbx.base.errors import SbxError
from sbx.base.files import write_atomic
from sbx.base.process import Process, failure, find_program, memory_file, run
from sbx.base.text import one_line
from sbx.sandbox.record import Mount
from sbx.tree.nofollow import below
from sbx.vm.status import SHARE_SERVER

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x50000 | errno.EPERM


def seccomp_filter() -> bytes:
    """Keeps the file server from giving a host file a set-id bit.

    The kernel ignores these bits for a new folder. The filter cannot see the mode that openat2 gives a new
    file, but the kernel clears the bits at that file's first write. Each instruction is an operation, how far
    to jump if true and if false, and a value.
    """
    arch = native()
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, arch.seccomp), (_RETURN, 0, 0, _REFUSE), (_LOAD, 0, 0, 0)]
    for call, argument in arch.mode_arguments.items():
        program += [
            (_IF_EQUAL, 0, 4, call),
            (_LOAD, 0, 0, 16 + 8 * argument),
            (_IF_ANY_BIT, 0, 1, stat.S_ISUID | stat.S_ISGID),
            (_RETURN, 0, 0, _REFUSE),
            (_RETURN, 0, 0, _ALLOW),
        ]
    return b"".join(struct.pack("HBBI", *each) for each in [*program, (_RETURN, 0, 0, _ALLOW)])


HINT = "guarding shared folders needs Linux 5.12; --clone shares none"

_Command = tuple[str, int, str]


class PathMasks:
    """Hides and write-protects host paths in a running jail, in every shared folder that shows them.

    Without a file server no guest is running, and every method does nothing.
    """

    def __init__(self, server: Process | None, folders: Sequence[Mount]) -> None:
        self.live = server is not None
        self._folders = folders
        self._lock = threading.Lock()
        self._mounter = server and subprocess.Popen(
            namespaces.helper("sbx.workspace.mount.mounter", server.pid, "serve"),
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def hide(self, paths: Iterable[str]) -> set[str]:
        """Returns those that were readable until now."""
        return self._apply("hide", paths)

    def protect(self, paths: Iterable[str]) -> set[str]:
        """Returns those that were writable until now."""
        return self._apply("protect", paths)

    def pin(self, paths: Iterable[str]) -> None:
        self._apply("pin", paths)

    def show(self, paths: Iterable[str]) -> None:
        self._send([("show", number, inside) for number, inside in self._views(paths)])

    def close(self) -> None:
        if self._mounter:
            self._mounter.kill()
            with contextlib.suppress(BrokenPipeError):
                self._mounter.communicate()

    def _views(self, paths: Iterable[str]) -> Iterator[tuple[int, str]]:
        for path in sorted(paths):
            for number, folder in enumerate(self._folders):
                if (inside := below(path, folder.host)) is not None:
                    yield number, inside

    def _apply(self, action: str, paths: Iterable[str]) -> set[str]:
        """Parents are pinned too, or the guest could rename one and put its own file at the masked path."""
        commands: list[_Command] = []
        pins: set[_Command] = set()
        for number, inside in self._views(paths):
            if action != "pin":
                commands.append((action, number, inside))
                inside = os.path.dirname(inside)
            while inside and not self._folders[number].read_only:
                pins.add(("pin", number, inside))
                inside = os.path.dirname(inside)
        return self._send(commands + sorted(pins))

    def _send(self, commands: list[_Command]) -> set[str]:
        if not commands or not (mounter := self._mounter):
            return set()
        assert mounter.stdin and mounter.stdout and mounter.stderr
        with self._lock:
            with contextlib.suppress(BrokenPipeError):
                mounter.stdin.write(json.dumps(commands).encode() + b"\n")
                mounter.stdin.flush()
            if not (answer := mounter.stdout.readline()):
                raise failure("joining the file server's jail", mounter.stderr.read(), HINT)
        masked = set()
        for action, number, inside, problem in json.loads(answer):
            path = os.path.normpath(os.path.join(self._folders[number].host, inside))
            if problem:
                raise SbxError(f"cannot {action} {path} in the share: {problem}", HINT)
            masked.add(path)
        return masked


class JailMasks(PathMasks):
    """The masks that MCP servers' jails get as they start. One is lost when its file is replaced."""

    def __init__(self) -> None:
        super().__init__(None, [])
        self.live = True
        self._inodes: dict[tuple[str, str], int] = {}

    def _apply(self, action: str, paths: Iterable[str]) -> set[str]:
        unmasked = set()
        for path in paths:
            with contextlib.suppress(OSError):
                inode, before = os.lstat(path).st_ino, self._inodes.get((action, path))
                self._inodes[action, path] = inode
                unmasked |= {path} if inode != before else set()
        return unmasked


_AGENT = 1000
_EVERY_ID = 2**32 - 1
_READY = b"Waiting for vhost-user socket connection"


def serve(tools: Path, run_dir: Path, folders: Sequence[Mount] = ()) -> Process:
    """Returns once virtiofsd listens. It outlives the caller, and ending it ends the jail."""
    expected = [_identity(folder.host) for folder in folders]
    address = run_dir / "share.sock"
    address.unlink(missing_ok=True)
    info, info_end = os.pipe()
    with (
        socket.socket(socket.AF_UNIX) as listener,
        open(info, "rb") as report,
        open(memory_file("filter"), "wb", buffering=0) as rules,
    ):
        try:
            os.pwrite(rules.fileno(), seccomp_filter(), 0)
            listener.bind(str(address))
            listener.listen()
            command = _jail(tools, folders, info_end, "--seccomp", str(rules.fileno()))
            jail = subprocess.Popen(
                [*command, *_virtiofsd(listener.fileno())],
                cwd="/",
                env={},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=(listener.fileno(), info_end, rules.fileno()),
                start_new_session=True,
            )
        finally:
            os.close(info_end)
        described = report.read()
    server = Process.of(json.loads(described)["child-pid"] if described else jail.pid)
    try:
        _await_listening(jail)
        lock_down(server)
        for number, folder in enumerate(folders):
            found = os.stat(f"/proc/{server.pid}/root/share/{number}")
            if (found.st_dev, found.st_ino) != expected[number]:
                raise SbxError(f"{folder.host} was replaced while it was being shared", "try again")
        write_atomic(run_dir / SHARE_SERVER, json.dumps(server).encode())
    except BaseException:
        server.end()
        jail.wait()
        raise
    return server


def lock_down(server: Process) -> None:
    command = namespaces.helper("sbx.workspace.mount.mounter", server.pid, "lock-down")
    run(command, what="locking down the file server's jail", hint=HINT)


def handles(server: Process) -> tuple[int, int] | None:
    """How many files the server has open, and how many it may. None once it is gone."""
    try:
        folder = f"/proc/{server.pid}/fd"
        # Since Linux 6.2 the folder's size is the count.
        used = os.stat(folder).st_size or len(os.listdir(folder))
        return used, resource.prlimit(server.pid, resource.RLIMIT_NOFILE)[0]
    except OSError:
        return None


def _identity(path: str) -> tuple[int, int]:
    """The device and inode at a path without links.

    bubblewrap follows links, so its mounts are checked against this.
    """
    handle = os.open(path, os.O_PATH)
    try:
        if (actual := os.readlink(f"/proc/self/fd/{handle}")) != path:
            raise SbxError(f"{path} now leads to {actual}", "put the folder back, or make a new sandbox")
        found = os.fstat(handle)
        return found.st_dev, found.st_ino
    finally:
        os.close(handle)


def _jail(tools: Path, folders: Sequence[Mount], info: int, *options: str) -> list[str]:
    # As root in the jail, virtiofsd would try to keep capabilities.
    words = [find_program("bwrap"), "--unshare-all", "--unshare-user", "--cap-drop", "ALL"]
    words += ["--uid", str(_AGENT), "--gid", str(_AGENT), "--dir", "/pins"]
    words += ["--as-pid-1", "--info-fd", str(info), *options, "--proc", "/proc"]
    words += ["--ro-bind", str(tools / "usr"), "/usr"]
    words += ["--symlink", "usr/lib", "/lib", "--symlink", "usr/lib64", "/lib64", "--tmpfs", "/share"]
    for number, folder in enumerate(folders):
        words += ["--ro-bind" if folder.read_only else "--bind", folder.host, f"/share/{number}"]
        if not folder.read_only:
            words += ["--ro-bind", folder.host, f"/pins/{number}"]
    return [*words, "--remount-ro", "/share", "--"]


def _virtiofsd(listener: int) -> list[str]:
    words = ["/usr/libexec/virtiofsd", f"--fd={listener}", "--shared-dir=/share", "--sandbox=none"]
    words += ["--cache=auto", "--no-announce-submounts", "--inode-file-handles=never"]
    words += ["--migration-mode=find-paths", "--migration-on-error=guest-error"]
    for kind in ("uid", "gid"):
        words += [f"--translate-{kind}=squash-guest:0:{_AGENT}:{_EVERY_ID}"]
        words += [f"--translate-{kind}=squash-host:0:{_AGENT}:{_EVERY_ID}"]
    return words


def _await_listening(jail: subprocess.Popen[bytes]) -> None:
    """The log is closed afterwards: a guest can provoke any number of lines."""
    assert jail.stderr
    said, deadline = b"", time.monotonic() + 60
    with jail.stderr as log:
        poller = select.poll()
        poller.register(log, select.POLLIN)
        while _READY not in said:
            waiting = poller.poll(max(deadline - time.monotonic(), 0) * 1000)
            if not waiting or not (more := os.read(log.fileno(), 4096)):
                raise _failure(said.decode(errors="replace"))
            said += more


def _failure(said: str) -> SbxError:
    last = one_line(" ".join(said.splitlines()[-2:])) or "it did not start within a minute"
    if any(sign in said for sign in ("namespace", "uid map", "RTM_NEWADDR")):
        return SbxError(
            f"folders cannot be shared, because this host blocks user namespaces: {last}",
            "`sbx doctor` says how to allow them",
        )
    return SbxError(f"the file server failed: {last}", "`sbx doctor` checks this host")
