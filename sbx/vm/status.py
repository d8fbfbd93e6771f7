"""A machine's state, its processes, and why it stopped.

All is read from the disk and /proc, without libvirt or the supervisor, so a hung machine cannot block it.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Literal

from sbx.base import files, paths
from sbx.base.errors import SbxError
from sbx.base.process import Process
from sbx.base.text import one_line
from sbx.sandbox.record import SandboxRecord, jail_pid
from sbx.vm.records import Machine

State = Literal["running", "paused", "suspended", "stopped"]

# Files in a sandbox's run folder.
SUPERVISOR = "supervisor.pid"
WATCHDOG = "watchdog.pid"
SHARE_SERVER = "share.pid"
PAUSED = "paused"

LOST = "its machine ended unexpectedly, or the host restarted"

# QEMU's run states that sbx asks for, or passes through. It does not leave any other by itself.
EXPECTED = ("running", "paused", "prelaunch", "inmigrate", "finish-migrate", "postmigrate")
# The host's disk refused a write for lack of space. QEMU tries it again when it is resumed.
IO_ERROR = "io-error"
# Not a state of QEMU's: it went without a word.
GONE = "gone"
REPORT_IT = "try again; if it comes back, `sbx doctor --full` writes a report for a bug"

_PANIC = "the guest's kernel panicked"
# By run state, or by the reason that QEMU gave for shutting down.
_CAUSES = {
    GONE: "QEMU was killed, or failed",
    "internal-error": "QEMU stopped with an internal error",
    "host-signal": "QEMU was told to end by a signal",
    "host-qmp-quit": "QEMU was told to quit",
    "guest-panic": _PANIC,
    "guest-shutdown": "the guest powered off",
    "guest-reset": "the guest rebooted, or its CPU was reset",
}
_LOGS_KEPT, _READ = 20, 256 << 10
# What libvirt writes before QEMU starts. The command line is its last part.
_PREAMBLE = re.compile(r"\A.* \\\n[^\n]*\n", re.DOTALL)
# libvirt's own lines, a dump of registers, and what a healthy QEMU says too.
_NOISE = re.compile(r"^\S+ \S+\+0000: |^ ?[A-Z]\w* ?=|warning:|Discarding RAM|^char device|^\s*$")


class MachineError(SbxError):
    """QEMU or its guest has stopped working, through no fault of the request."""


def libvirt_root(run_dir: Path) -> Path:
    return run_dir / "v"


def qemu_log(run_dir: Path) -> Path:
    return libvirt_root(run_dir) / "log" / "qemu" / "sbx.log"


def state_dir(run_dir: Path) -> Path:
    """The one folder besides its disks' that QEMU can write."""
    return libvirt_root(run_dir) / "lib" / "qemu"


def ram_dir(run_dir: Path) -> Path:
    return state_dir(run_dir) / "ram"


def qemu_processes(run_dir: Path) -> list[Process]:
    """The jail's process and then QEMU's, if they are alive."""
    found = []
    with contextlib.suppress(OSError, ValueError):
        if pid := jail_pid(run_dir):
            found.append(Process.of(pid))
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text()
            found += [Process.of(int(child)) for child in children.split()]
    return found


def qemu_of(run_dir: Path) -> Process:
    found = qemu_processes(run_dir)
    if len(found) < 2:
        raise SbxError("QEMU is not running", "sbx start")
    return found[1]


def kill_qemu(run_dir: Path) -> None:
    for each in reversed(qemu_processes(run_dir)):
        each.end()


def ram_file(run_dir: Path) -> Path:
    for file in Path(f"/proc/{qemu_of(run_dir).pid}/root{ram_dir(run_dir)}").glob("*/*"):
        return file
    raise FileNotFoundError(2, "QEMU is gone")


def private_memory(process: Process) -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]) << 10
    return 0


def machine_memory(run_dir: Path) -> int:
    """The guest's RAM as far as it is in use, and QEMU's own."""
    with contextlib.suppress(OSError, SbxError):
        ram = ram_file(run_dir)
        is_own = ram.stat().st_dev == ram.parent.stat().st_dev  # not so where forks share it
        return (ram.stat().st_blocks * 512 if is_own else 0) + private_memory(qemu_of(run_dir))
    return 0


def cpu_seconds(process: Process) -> float:
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return 0


def state_of(sandbox: SandboxRecord, machine: Machine | None = None) -> State:
    machine = machine or Machine.of(sandbox)
    if machine.current and qemu_processes(sandbox.run_dir):
        return "paused" if (sandbox.run_dir / PAUSED).exists() else "running"
    return "suspended" if machine.resume_from else "stopped"


def reason_for(sandbox: SandboxRecord, machine: Machine, state: State) -> str | None:
    """Why it is not running, unless the user asked for that."""
    if state == "paused":
        with contextlib.suppress(OSError):
            return (sandbox.run_dir / PAUSED).read_text()
    if state == "stopped" and machine.current:
        return machine.stop_reason or LOST
    return None if state == "running" else machine.stop_reason


def memory_used(sandbox: SandboxRecord) -> int:
    """Of the host's memory: the guest's RAM, QEMU, the supervisor and the file server."""
    helpers = filter(None, (Process.noted(sandbox.run_dir / name) for name in (SUPERVISOR, SHARE_SERVER)))
    return machine_memory(sandbox.run_dir) + sum(map(private_memory, helpers))


def end_share_server(run_dir: Path) -> None:
    if server := Process.noted(run_dir / SHARE_SERVER):
        server.end()
    (run_dir / SHARE_SERVER).unlink(missing_ok=True)


def kill_all(run_dir: Path) -> None:
    """The watchdog goes first, or it would start another supervisor."""
    for name in (WATCHDOG, SUPERVISOR):
        if process := Process.noted(run_dir / name):
            process.end()
    kill_qemu(run_dir)
    end_share_server(run_dir)


def kept_logs_dir() -> Path:
    """Not in the sandbox's folder, which goes at once if the sandbox is temporary."""
    return paths.private(paths.log_dir() / "qemu").resolve()


def _log(run_dir: Path) -> str:
    with contextlib.suppress(OSError), qemu_log(run_dir).open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _READ))
        return file.read(_READ).decode(errors="replace")
    return ""


def keep_log(run_dir: Path, console: bytes = b"") -> Path | None:
    """Copy QEMU's log out of the run folder, which is deleted. None if there is no log, or no room for it."""
    if not (text := _log(run_dir)):
        return None
    if console:
        text += f"\nThe guest's console:\n{console.decode(errors='replace')}"
    with contextlib.suppress(OSError, SbxError):
        path = kept_logs_dir() / f"{time.time_ns() // 1_000_000}-{run_dir.name}.log"
        files.write_atomic(path, "".join(f"{one_line(line, 9000)}\n" for line in text.splitlines()).encode())
        for old in sorted(path.parent.glob("*.log"))[:-_LOGS_KEPT]:
            old.unlink(missing_ok=True)
        return path
    return None


def where_kept(run_dir: Path, console: bytes = b"") -> str:
    """Keeps the log, and returns the end of a message that says where."""
    return f"; QEMU's log is kept as {path}" if (path := keep_log(run_dir, console)) else ""


def quote_log(run_dir: Path) -> str:
    """The end of a message with QEMU's own last words, if it had any."""
    said = _PREAMBLE.sub("", _log(run_dir))
    lines = [line for line in said.splitlines() if not _NOISE.search(line)]
    # KVM's report is long, and begins with the cause.
    first = next((at for at, line in enumerate(lines) if line.startswith(("KVM", "error: kvm"))), -3)
    return f"; QEMU said: {one_line(' | '.join(lines[first:][:3]), 500)}" if lines else ""


def last_lines(console: bytes) -> str:
    """The end of a message with the end of the guest's console."""
    words = one_line(" | ".join(console.decode(errors="replace").strip().splitlines()[-3:]), 400)
    return f"; its console ends with: {words}" if words else ""


def error_for(condition: str, run_dir: Path, console: bytes) -> MachineError:
    cause = _CAUSES.get(condition, f'QEMU stopped in the state "{one_line(condition, 40)}"')
    # The console has nothing to do with an end that the guest did not bring about.
    if not condition.startswith("guest-"):
        cause += quote_log(run_dir)
    elif panic := re.search(rb"Kernel panic - not syncing: ([^\r\n]*)", console):
        cause = f"{_PANIC}: {one_line(panic[1].decode(errors='replace'), 200)}"
    return MachineError(f"its machine ended: {cause}{where_kept(run_dir, console)}", REPORT_IT)
