"""Starting a program as a user, in a control group of its own."""

import contextlib
import fcntl
import os
import pwd
import shlex
import shutil
import signal
from pathlib import Path
from typing import Any, NamedTuple

from sbx.guest import container
from sbx.guest.files import COMMANDS, HOME, LAYERS
from sbx.guest.machine import WORK, counters

# With these beside it, a .venv may be made while the program runs.
_PYTHON_FILES = ("pyproject.toml", "requirements.txt", "setup.py", "Pipfile")
# What sbx's wrappers for `setup`, `start` and checks run by name, and the login profile that they read.
_RESERVED = ("sh", "bash", "env", "id", "tail", "sbx-mcp", "sbx-sign")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TIOCGPTN, _TIOCSPTLCK = 0x80045430, 0x40045431
_SIGNALS = set(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP}

# posix_spawn cannot change user or control group, and forking all of Python is slow, so a shell and setpriv
# do it. A failed exec then gives 126 or 127, as in any shell.
_ENTER = (
    'echo 0 >"$1/cgroup.procs" && echo 0 >/proc/self/oom_score_adj && cd "$2" && unset OLDPWD && shift 2 '
    '&& exec "$@"'
)

# The last step, as the program's user. setpriv and nsenter would report a missing program as their own fault.
_START = [
    "/bin/sh",
    "-c",
    'command -v -- "$1" >/dev/null || [ -e "$1" ] || '
    """{ printf 'sbx: there is no program "%s" in the sandbox\\n' "$1" >&2; exit 127; }; exec "$@\"""",
    "sbx",
]


class ControlGroup:
    """Holds a program and all that it starts."""

    def __init__(self, name: str) -> None:
        self.folder = WORK / "sessions" / name
        self.folder.mkdir(exist_ok=True)

    def usage(self) -> dict[str, float]:
        return {
            "peak_memory": int((self.folder / "memory.peak").read_text()),
            "cpu_seconds": counters(self.folder / "cpu.stat")["usage_usec"] / 1e6,
        }

    def ran_out_of_memory(self) -> bool:
        return counters(self.folder / "memory.events")["oom_kill"] > 0

    def kill(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self.folder / "cgroup.kill").write_text("1")

    def release(self) -> None:
        """The group stays while anything that the program started is still running."""
        with contextlib.suppress(OSError):
            self.folder.rmdir()


def _project_path(cwd: Path) -> list[str]:
    """The dependencies' program folders, nearest first, except any that would replace what sbx runs."""
    found = []
    for folder in (cwd, *cwd.parents)[:-1]:
        if _has(folder, "package.json"):
            found.append(folder / "node_modules/.bin")
        found += [folder / name / "bin" for name in (".venv", "venv") if _is_environment(folder, name)]
    return [str(each) for each in found if ":" not in str(each) and not _has(each, *_RESERVED)]


def _has(folder: Path, *names: str) -> bool:
    return any(os.path.exists(folder / name) for name in names)


def _is_environment(folder: Path, name: str) -> bool:
    if _has(folder / name, "pyvenv.cfg"):
        return _has(folder / name, "bin/python")  # one that the host made may lack its Python
    return name == ".venv" and _has(folder, *_PYTHON_FILES)


def account(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(user)) if user.isdigit() else pwd.getpwnam(user)
    except KeyError:
        raise LookupError(f"there is no user {shlex.quote(user)}") from None


def _with_own_node(argv: list[str]) -> list[str]:
    """An agent that is a script gets the image's Node, whichever one the project has put on the PATH."""
    path = COMMANDS / argv[0]
    with contextlib.suppress(OSError):
        if path.is_symlink() and path.resolve().is_relative_to(LAYERS):
            with path.open("rb") as script:
                is_node = script.readline(100) == b"#!/usr/bin/env node\n"
            # One that the user has installed comes first.
            if is_node and not (HOME / ".local/bin" / path.name).exists():
                return ["/usr/bin/node", str(path), *argv[1:]]
    return argv


class Launch(NamedTuple):
    """A command that becomes its user by itself."""

    argv: list[str]
    uid: int
    gid: int
    cwd: str
    env: dict[str, str]
    # A process of the container that it runs in.
    beside: int | None = None


def in_guest(argv: list[str], user: str, cwd: str, env: dict[str, str], label: str = "") -> Launch:
    """A program with a `label` is an agent, or else sbx's own."""
    who = account(user)
    if not Path(cwd).is_dir():
        raise LookupError(f"there is no folder {cwd}")
    base = {
        "HOME": who.pw_dir,
        "USER": who.pw_name,
        "LOGNAME": who.pw_name,
        "SHELL": who.pw_shell,
        "LANG": "C.UTF-8",
        "PATH": f"{who.pw_dir}/.local/bin:{who.pw_dir}/.local/share/mise/shims:{_SYSTEM_PATH}",
        # The whole machine is the virtual environment, and a global install should need no sudo.
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        # A project's .venv is a mount of its own, and uv would warn at each install that it cannot link.
        "UV_LINK_MODE": "copy",
        "NPM_CONFIG_PREFIX": f"{who.pw_dir}/.local" if who.pw_uid else "/usr/local",
    }
    argv = _with_own_node(argv)
    if who.pw_uid and not label.startswith("sbx:") and "PATH" not in env:
        # The project may depend on another version of the agent. A custom one may be a path in the project.
        if label and "/" not in argv[0]:
            argv = [shutil.which(argv[0], path=base["PATH"]) or argv[0], *argv[1:]]
        if folders := ":".join(_project_path(Path(cwd))):
            # A login shell resets the PATH, and its profile puts them back.
            base |= {"PATH": f"{folders}:{base['PATH']}", "SBX_PROJECT_PATH": folders}
    become = ["/usr/bin/setpriv", f"--reuid={who.pw_uid}", f"--regid={who.pw_gid}", "--init-groups", "--"]
    return Launch([*become, *_START, *argv], who.pw_uid, who.pw_gid, cwd, base | env)


def in_container(argv: list[str], user: str, cwd: str, env: dict[str, str], wanted: dict[str, Any]) -> Launch:
    pid, who, cwd, env = container.entry(wanted, argv[0], user, cwd, env)
    groups = ["/usr/bin/setpriv", f"--regid={who.gid}", f"--groups={','.join(map(str, who.groups))}", "--"]
    enter = ["/usr/bin/nsenter", f"--target={pid}", "-m", "-u", "-i", "-n", f"--wdns={cwd}"]
    # Its variables come last: one like LD_PRELOAD is meant for the container's programs, not for these.
    variables = [f"{key}={value}" for key, value in env.items() if key.startswith("LD_")]
    late = ["/usr/bin/env", *variables] if variables else []
    env = {key: value for key, value in env.items() if not key.startswith("LD_")}
    command = [*groups, *enter, f"--setuid={who.uid}", "--", *late, *_START, *argv]
    return Launch(command, who.uid, who.gid, "/", env, pid)


def open_terminal(launch: Launch) -> tuple[int, int, str]:
    """Both its ends, and the path of the program's. A container knows only its own terminals by name."""
    folder = f"/proc/{launch.beside}/root/dev/pts" if launch.beside else "/dev/pts"
    terminal = os.open(f"{folder}/ptmx", os.O_RDWR | os.O_NOCTTY)
    fcntl.ioctl(terminal, _TIOCSPTLCK, bytes(4))
    path = f"{folder}/{int.from_bytes(fcntl.ioctl(terminal, _TIOCGPTN, bytes(4)), 'little')}"
    return terminal, os.open(path, os.O_RDWR | os.O_NOCTTY), path


def spawn(launch: Launch, group: ControlGroup, streams: list[int] | str) -> int:
    """`streams` is three descriptors, or the path of a terminal, which becomes the controlling one."""
    actions: list[tuple[int | str, ...]]
    if isinstance(streams, str):
        os.chown(streams, launch.uid, -1)
        actions = [(os.POSIX_SPAWN_OPEN, 0, streams, os.O_RDWR, 0)]
        actions += [(os.POSIX_SPAWN_DUP2, 0, 1), (os.POSIX_SPAWN_DUP2, 0, 2)]
    else:
        for handle in streams:
            os.fchown(handle, launch.uid, launch.gid)  # or /dev/stdout could not be opened
        actions = [(os.POSIX_SPAWN_DUP2, handle, number) for number, handle in enumerate(streams)]
    with container.joined(launch.beside, container.PIDS) if launch.beside else contextlib.nullcontext():
        return os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", _ENTER, "sbx", str(group.folder), launch.cwd, *launch.argv],
            launch.env,
            file_actions=actions,
            setsid=True,
            setsigdef=_SIGNALS,
        )
