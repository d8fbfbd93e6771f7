"""Running commands in a guest: sbx's own scripts, and set-up commands, whose output becomes notices."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO, Any, BinaryIO, cast

from sbx.base import events
from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.sessions import run_in_guest
from sbx.sandbox.setup import RUN_COMMAND
from sbx.vm.calls import start_machine
from sbx.workspace.guest_scripts import COPY_JOBS, GuestScripts

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MAX_LINE = 4096
_APT = (
    'exec 2>&1; apt-get update -qq && apt-get install -y -qq --no-install-recommends -o Dpkg::Use-Pty=0 "$@"'
)

# These must see files that root made unreadable. They stay the agent, so that what they write is the agent's.
_READ_EVERYTHING = ("export", "large_files")
_WITH_CAPABILITY = [
    *("/usr/bin/setpriv", "--reuid=agent", "--regid=agent", "--init-groups"),
    *("--inh-caps=+dac_override", "--ambient-caps=+dac_override", "--", "env", "HOME=/home/agent"),
]


def scripts_in(sandbox: SandboxRecord, user: str = "agent", timeout: float | None = None) -> GuestScripts:
    """Starts the sandbox."""

    def run(
        job: str, argv: list[str], stdin: bytes | BinaryIO, stdout: BinaryIO | None
    ) -> tuple[int, bytes, bytes]:
        who, argv = ("root", [*_WITH_CAPABILITY, *argv]) if job in _READ_EVERYTHING else (user, argv)
        return run_in_guest(
            sandbox,
            argv,
            user=who,
            cwd="/",
            stdin=stdin,
            stdout=stdout,
            timeout=timeout,
            helper=job,
            inside=job in COPY_JOBS,  # `sbx cp` has the same paths as `sbx exec`
        )

    start_machine(sandbox)
    return GuestScripts(run, sandbox.guest_root)


class _Indented(io.RawIOBase):
    """Reports whole lines, set off from sbx's own."""

    def __init__(self) -> None:
        self._pending = b""

    def write(self, data: Any) -> int:
        *lines, self._pending = re.split(rb"[\r\n]+", self._pending + bytes(data))
        if len(self._pending) > _MAX_LINE:
            lines, self._pending = [*lines, self._pending], b""
        for line in filter(None, lines):
            events.notice("  | " + COLOUR.sub("", line.decode(errors="replace")))
        return len(data)


@contextlib.contextmanager
def shown_output() -> Iterator[IO[bytes]]:
    shown = _Indented()
    yield cast(IO[bytes], shown)
    shown.write(b"\n")


def install_packages(sandbox: SandboxRecord, packages: list[str], timeout: float | None) -> None:
    events.notice(f"Installing {' '.join(packages)}")
    argv = ["env", "DEBIAN_FRONTEND=noninteractive", "sh", "-c", _APT, "apt", *packages]
    _run(sandbox, f"installing {' '.join(packages)}", argv, "root", "/", timeout)


def run_shown(sandbox: SandboxRecord, command: str, *, user: str, cwd: str, timeout: float | None) -> None:
    events.notice(f"Running {one_line(command)}")
    argv = ["sh", "-c", f"exec {RUN_COMMAND} 2>&1", "setup", command]
    _run(sandbox, f"`{one_line(command, 200)}`", argv, user, cwd, timeout)


def _run(
    sandbox: SandboxRecord, what: str, argv: list[str], user: str, cwd: str, timeout: float | None
) -> None:
    with shown_output() as shown:
        status = run_in_guest(
            sandbox, argv, user=user, cwd=cwd, stdout=shown, timeout=timeout, inside=True
        ).status
    if status:
        raise SbxError(f"{what} ended with status {status}")
