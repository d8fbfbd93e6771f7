"""virtiofsd in a bubblewrap jail that holds the shared folders and nothing else of the host.

Folder N is at /share/N. A writable folder is also at /pins/N, which no guest can reach: `mounter` explains
why. Ubuntu's AppArmor profile leaves bubblewrap's children no capability, so virtiofsd cannot chroot. Instead
the jail is locked down from outside, after virtiofsd starts and before any guest connects.
"""

import json
import os
import resource
import select
import socket as sockets
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from sbx import namespaces
from sbx.errors import SbxError
from sbx.process import Process, failure, find_program, memory_file, run
from sbx.state.sandbox import Mount
from sbx.text import one_line
from sbx.workspace import set_id
from sbx.workspace.masks import HINT

_AGENT = 1000
_EVERY_ID = 2**32 - 1
_READY = b"Waiting for vhost-user socket connection"


def serve(tools: Path, socket: Path, folders: Sequence[Mount] = ()) -> Process:
    """Returns once virtiofsd listens. It outlives the caller, and ending it ends the jail."""
    expected = [_identity(folder.host) for folder in folders]
    socket.unlink(missing_ok=True)
    info, info_end = os.pipe()
    with (
        sockets.socket(sockets.AF_UNIX) as listener,
        open(info, "rb") as report,
        open(memory_file("filter"), "wb", buffering=0) as rules,
    ):
        try:
            os.pwrite(rules.fileno(), set_id.seccomp_filter(), 0)
            listener.bind(str(socket))
            listener.listen()
            jail = subprocess.Popen(
                [
                    *_jail(tools, folders, info_end, "--seccomp", str(rules.fileno())),
                    *_virtiofsd(listener.fileno()),
                ],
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
    except BaseException:
        server.end()
        jail.wait()
        raise
    return server


def lock_down(server: Process) -> None:
    done = run(namespaces.helper("sbx.workspace.mounter", server.pid, "lock-down"), check=False)
    if done.returncode:
        raise failure("locking down the file server's jail", done.stderr, HINT)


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
