"""Runs a server, and kills all its descendants when it exits or the supervisor disconnects.

Usage: keeper.py LIFELINE COMMAND...

LIFELINE is a pipe that closes when the supervisor ends, even by SIGKILL. On Linux this process is a
subreaper, so it also finds children that daemonised. Elsewhere it ends its process group.
It imports only the standard library.
"""

import ctypes
import os
import select
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_TERM_TIMEOUT = 1.0


def _children() -> list[int]:
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{entry}/stat", "rb") as file:
                parent = int(file.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        if parent == os.getpid():
            found.append(int(entry))
    return found


def _reap(server: int) -> int | None:
    """Collect the children that have ended. Returns the server's status if it is among them."""
    status = None
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == server:
                code = os.waitstatus_to_exitcode(ended[1])
                status = code if code >= 0 else 128 - code
    except ChildProcessError:
        pass
    return status


def _end_all(server: int) -> None:
    if sys.platform != "linux":
        os.killpg(0, signal.SIGTERM)
        return
    deadline, asked = time.monotonic() + _TERM_TIMEOUT, set()
    while children := _children():
        late = time.monotonic() > deadline
        for child in children:
            try:
                if late or child not in asked:
                    os.kill(child, signal.SIGKILL if late else signal.SIGTERM)
            except PermissionError:
                if late:
                    return
            asked.add(child)
        time.sleep(0.005)
        _reap(server)


def main(lifeline: int, command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(lifeline, False)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        server = os.posix_spawn(command[0], command, os.environ, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    os.close(0)
    while (status := _reap(server)) is None:
        if lifeline in select.select([lifeline, woken], [], [])[0] or signal.SIGTERM in os.read(woken, 4096):
            break
    _end_all(server)
    return status or 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
