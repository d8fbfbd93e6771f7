"""Running a host program that prints what a guest chose, as ssh does, behind the escape filter."""

import contextlib
import os
import select
import signal
import subprocess

from sbx import api
from sbx.cli.terminal.escapes import EscapeFilter

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# The end of its output does not tell that it has ended: what it started may hold the pipes.
_POLL = 0.1


def _write(handle: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # the window is gone, and the program gets SIGHUP
        while data:
            select.select([], [handle], [])
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(handle, data) :]


def _status(pid: int) -> int | None:
    found, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
    if found and os.WIFSTOPPED(status):
        # ssh's ~^Z stops only ssh, and the shell waits for this process.
        os.kill(os.getpid(), signal.SIGTSTP)
        os.kill(pid, signal.SIGCONT)
    elif found:
        code = os.waitstatus_to_exitcode(status)
        return code if code >= 0 else 128 - code
    return None


def run(argv: list[str]) -> int:
    """Returns its exit status. It keeps stdin, from which ssh takes the terminal's modes and size."""
    settings = api.terminal.settings()
    stdout, stderr = (subprocess.PIPE if os.isatty(handle) else None for handle in (1, 2))
    with subprocess.Popen(argv, stdout=stdout, stderr=stderr) as child:
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda caught, _: os.kill(child.pid, caught))
        pipes = {pipe.fileno(): handle for handle, pipe in ((1, child.stdout), (2, child.stderr)) if pipe}
        filters = {handle: EscapeFilter(settings) for handle in pipes.values()}
        styled, status = set[int](), None
        while status is None:
            status = _status(child.pid)
            for pipe in select.select(list(pipes), [], [], _POLL if status is None else 0)[0]:
                # One read takes all that a pipe holds, so the last turn leaves nothing behind.
                if not (data := os.read(pipe, 1 << 20)):
                    del pipes[pipe]
                    continue
                _write(pipes[pipe], shown := filters[pipes[pipe]].feed(data))
                if b"\x1b" in shown or b"\x0e" in shown:
                    styled.add(pipes[pipe])
        child.returncode = status
    for handle in styled:
        _write(handle, filters[handle].modes.undo())
    return status
