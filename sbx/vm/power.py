"""Starting a sandbox, and stopping one however badly it hangs."""

from sbx.base.errors import SbxError
from sbx.base.process import Process
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.sessions import HELPER, SessionInfo, list_programs
from sbx.vm import status
from sbx.vm.calls import FLUSH_TIMEOUT, start_machine, stop_machine

_STOP_TIMEOUT = 15


def start(sandbox: SandboxRecord) -> None:
    start_machine(sandbox)


def programs(sandbox: SandboxRecord) -> list[SessionInfo]:
    """The user's, oldest first. A suspended sandbox is resumed; a stopped one has none."""
    if status.state_of(sandbox) == "stopped":
        return []
    found = list_programs(sandbox)
    return [each for each in found if not each.label.startswith(HELPER)]


def kill(sandbox: SandboxRecord) -> None:
    for name in (status.WATCHDOG, status.SUPERVISOR):
        if process := Process.noted(sandbox.run_dir / name):
            process.end()
    status.kill_qemu(sandbox.run_dir)
    status.end_share_server(sandbox.run_dir)


def cut(sandbox: SandboxRecord, flush: bool = False) -> None:
    """The supervisor is asked first, to end what it started. `flush` saves the guest's last writes."""
    if not sandbox.run_dir.exists():
        return
    try:
        timeout = _STOP_TIMEOUT + FLUSH_TIMEOUT * flush
        stop_machine.using(timeout=timeout)(sandbox, force=True, flush=flush)
    except (SbxError, OSError):
        kill(sandbox)


def has_programs(sandbox: SandboxRecord) -> bool:
    return any(not each.exit for each in programs(sandbox))
