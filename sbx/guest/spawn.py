"""Starting a program as a user, in a control group of its own."""

import contextlib
import os
import pwd
import shlex
import signal
from pathlib import Path

from sbx.guest.machine import WORK

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SIGNALS = set(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP}

# posix_spawn cannot change user or control group, and forking all of Python is slow, so a shell and setpriv
# do it. A failed exec then gives 126 or 127, as in any shell.
_ENTER = (
    'echo 0 >"$1/cgroup.procs" && echo 0 >/proc/self/oom_score_adj && cd "$2" && unset OLDPWD && shift 2 '
    '&& exec "$@"'
)


class ControlGroup:
    """Holds a program and all that it starts."""

    def __init__(self, name: str) -> None:
        self._folder = WORK / "sessions" / name
        self._folder.mkdir(exist_ok=True)

    def __fspath__(self) -> str:
        return str(self._folder)

    def _counter(self, file: str, key: str) -> int:
        words = (self._folder / file).read_text().split()
        return int(words[words.index(key) + 1])

    def usage(self) -> dict[str, float]:
        return {
            "peak_memory": int((self._folder / "memory.peak").read_text()),
            "cpu_seconds": self._counter("cpu.stat", "usage_usec") / 1e6,
        }

    def ran_out_of_memory(self) -> bool:
        return self._counter("memory.events", "oom_kill") > 0

    def kill(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self._folder / "cgroup.kill").write_text("1")

    def release(self) -> None:
        """The group stays while anything that the program started is still running."""
        with contextlib.suppress(OSError):
            self._folder.rmdir()


def account(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(user)) if user.isdigit() else pwd.getpwnam(user)
    except KeyError:
        raise LookupError(f"there is no user {shlex.quote(user)}") from None


def spawn(
    argv: list[str], user: str, cwd: str, env: dict[str, str], group: ControlGroup, streams: list[int] | str
) -> int:
    """`streams` is three descriptors, or the path of a terminal, which becomes the controlling one."""
    who = account(user)
    if not Path(cwd).is_dir():
        raise LookupError(f"there is no folder {cwd}")
    base = {
        "HOME": who.pw_dir,
        "USER": who.pw_name,
        "LOGNAME": who.pw_name,
        "SHELL": who.pw_shell,
        "LANG": "C.UTF-8",
        "PATH": f"{who.pw_dir}/.local/bin:{_SYSTEM_PATH}",
        # The whole machine is the virtual environment, and a global install should need no sudo.
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        "NPM_CONFIG_PREFIX": f"{who.pw_dir}/.local" if who.pw_uid else "/usr/local",
    }
    become = ["/usr/bin/setpriv", f"--reuid={who.pw_uid}", f"--regid={who.pw_gid}", "--init-groups", "--"]
    actions: list[tuple[int | str, ...]]
    if isinstance(streams, str):
        os.chown(streams, who.pw_uid, -1)
        actions = [(os.POSIX_SPAWN_OPEN, 0, streams, os.O_RDWR, 0)]
        actions += [(os.POSIX_SPAWN_DUP2, 0, 1), (os.POSIX_SPAWN_DUP2, 0, 2)]
    else:
        for handle in streams:
            os.fchown(handle, who.pw_uid, who.pw_gid)  # or /dev/stdout could not be opened
        actions = [(os.POSIX_SPAWN_DUP2, handle, number) for number, handle in enumerate(streams)]
    return os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", _ENTER, "sbx", os.fspath(group), cwd, *become, *argv],
        base | env,
        file_actions=actions,
        setsid=True,
        setsigdef=_SIGNALS,
    )
