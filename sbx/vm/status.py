"""The state of a sandbox, read from the disk and /proc, so that a hung machine cannot block it."""

import contextlib
from pathlib import Path
from typing import Literal

from sbx.process import Process
from sbx.state.sandbox import SandboxRecord
from sbx.vm import running
from sbx.vm.records import Machine

State = Literal["running", "paused", "suspended", "stopped"]

# Files in a sandbox's run folder.
SUPERVISOR = "supervisor.pid"
WATCHDOG = "watchdog.pid"
SHARE_SERVER = "share.pid"
PAUSED = "paused"

LOST = "its machine ended unexpectedly, or the host restarted"


def state_of(sandbox: SandboxRecord, machine: Machine | None = None) -> State:
    machine = machine or Machine.of(sandbox)
    if machine.current and running.processes(sandbox.run_dir):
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
    return running.memory_used(sandbox.run_dir) + sum(map(running.private_memory, helpers))


def end_share_server(run_dir: Path) -> None:
    if server := Process.noted(run_dir / SHARE_SERVER):
        server.end()
    (run_dir / SHARE_SERVER).unlink(missing_ok=True)
