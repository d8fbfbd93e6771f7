"""Running and ending host programs."""

import contextlib
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from sbx.base.errors import SbxError, disk_full
from sbx.base.namespaces import checked, libc
from sbx.base.text import one_line

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# A Python that was built for old systems, as conda's are, has no functions for these system calls.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1


class Completed(NamedTuple):
    """Of a program in a guest."""

    status: int
    stdout: bytes
    stderr: bytes


def find_program(name: str) -> str:
    """A system program. The caller's PATH comes second: it may lead into a workspace."""
    found = shutil.which(name, path=SYSTEM_PATH) or shutil.which(name, path=clean_path())
    if found is None:
        raise SbxError(f"{name} is not installed", "`sbx doctor` says what to install")
    return found


def clean_path(untrusted: Sequence[Path] = ()) -> str:
    """PATH without relative entries and those inside `untrusted` folders: a guest may write there."""
    return os.pathsep.join(
        entry
        for entry in os.environ.get("PATH", SYSTEM_PATH).split(os.pathsep)
        if os.path.isabs(entry) and not any(Path(entry).resolve().is_relative_to(top) for top in untrusted)
    )


def run(
    argv: Sequence[str | Path],
    *,
    what: str = "",
    hint: str = "`sbx doctor` checks this host",
    check: bool = True,
    cwd: Path | str = "/",
    env: Mapping[str, str] | None = None,
    input: bytes = b"",
    stdout: IO[bytes] | int = subprocess.PIPE,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Run a program to its end. A failure names `what`, or else the command, and its last words."""
    words = [str(word) for word in argv]
    program = words[0] if "/" in words[0] else find_program(words[0])
    try:
        done = subprocess.run(
            [program, *words[1:]],
            cwd=cwd,
            env=env,
            input=input,
            stdout=stdout,
            stderr=subprocess.PIPE,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise SbxError(f"`{shlex.join(words)}` did not end within {timeout:g} s", hint) from None
    if check and done.returncode:
        raise failure(what or f"`{shlex.join(words)}`", done.stderr, hint)
    return done


def failure(what: str, stderr: bytes, hint: str) -> SbxError:
    said = stderr.decode(errors="replace").strip()
    if "No space left on device" in said or "Disk quota exceeded" in said:
        return disk_full()
    return SbxError(f"{what} failed: {one_line(' '.join(said.splitlines()[-3:])) or 'no message'}", hint)


def new_namespaces(kinds: Sequence[str], what: str, hint: str) -> list[int]:
    """A handle of each. bubblewrap makes them, since on Ubuntu it is the one program that may."""
    words = [find_program("bwrap"), *(f"--unshare-{kind}" for kind in kinds), "--ro-bind", "/", "/"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*words, "/bin/sh", "-c", "echo $$; read _"], stdin=pipe, stdout=pipe, stderr=pipe, env={}
    ) as holder:
        assert holder.stdout and holder.stderr
        if not (pid := holder.stdout.readline().strip()):
            raise failure(what, holder.stderr.read(), hint)
        return [os.open(f"/proc/{int(pid)}/ns/{kind}", os.O_RDONLY) for kind in kinds]


def in_background(work: Callable[..., object], *args: object) -> threading.Thread:
    """A thread that leaves signals to the main one, which they would otherwise not interrupt."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work(*args)

    (thread := threading.Thread(target=run, daemon=True)).start()
    return thread


def memory_file(name: str) -> int:
    """As `os.memfd_create`, which conda's Python lacks too."""
    return checked(libc.memfd_create(name.encode(), _MFD_CLOEXEC))


class Process(NamedTuple):
    """A process, told apart from any later one that gets the same pid."""

    pid: int
    birth: str

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(pid, _birth(pid))

    @classmethod
    def noted(cls, path: Path) -> "Process | None":
        """The process that `note` wrote there, if it still lives."""
        try:
            process = cls(*json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None
        return process if process.alive() else None

    def note(self, path: Path) -> None:
        path.write_text(json.dumps(self))

    def alive(self) -> bool:
        return bool(self.birth) and _birth(self.pid) == self.birth

    def end(self, how: int = signal.SIGKILL, timeout: float = 20) -> bool:
        """Signal the process and wait for it. Returns whether it is gone."""
        try:
            handle = checked(libc.syscall(_PIDFD_OPEN, self.pid, 0))
        except OSError:
            return True
        try:
            if not self.alive():
                return True
            with contextlib.suppress(ProcessLookupError):
                checked(libc.syscall(_PIDFD_SEND_SIGNAL, handle, int(how), None, 0))
            poller = select.poll()
            poller.register(handle, select.POLLIN)
            return bool(poller.poll(timeout * 1000))
        finally:
            os.close(handle)


def _birth(pid: int) -> str:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    state, threads, started = fields[0], int(fields[17]), int(fields[19])
    if state == b"Z" and threads <= 1:
        return ""
    return f"{boot_id()}:{started}"


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
