"""Starting a sandbox, and stopping one however badly it hangs."""

from sbx.control import client, messages, status
from sbx.errors import SbxError
from sbx.process import Process
from sbx.state.sandbox import SandboxRecord
from sbx.vm import running

_STOP_TIMEOUT = 15


def start(sandbox: SandboxRecord) -> None:
    client.start_and_send(sandbox, messages.Start())


def programs(sandbox: SandboxRecord) -> list[messages.SessionInfo]:
    """The user's, oldest first. A suspended sandbox is resumed; a stopped one has none."""
    if status.state_of(sandbox) == "stopped":
        return []
    found = client.start_and_send(sandbox, messages.ListSessions())
    return [each for each in found if not each.label.startswith(messages.HELPER)]


def kill(sandbox: SandboxRecord) -> None:
    for name in (status.WATCHDOG, status.SUPERVISOR):
        if process := Process.noted(sandbox.run_dir / name):
            process.end()
    running.kill(sandbox.run_dir)
    status.end_share_server(sandbox.run_dir)


def cut(sandbox: SandboxRecord, flush: bool = False) -> None:
    """The supervisor is asked first, to end what it started. `flush` saves the guest's last writes."""
    if not sandbox.run_dir.exists():
        return
    try:
        timeout = _STOP_TIMEOUT + messages.FLUSH_TIMEOUT * flush
        client.start_and_send(sandbox, messages.Stop(force=True, flush=flush), timeout=timeout)
    except (SbxError, OSError):
        kill(sandbox)


def has_programs(sandbox: SandboxRecord) -> bool:
    return any(not each.exit for each in programs(sandbox))
