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
    """Oldest first. A suspended sandbox is resumed; a stopped one has none."""
    if status.state_of(sandbox) == "stopped":
        return []
    return client.start_and_send(sandbox, messages.ListSessions())


def kill(sandbox: SandboxRecord) -> None:
    for name in (status.WATCHDOG, status.SUPERVISOR):
        if process := Process.noted(sandbox.run_dir / name):
            process.end()
    running.kill(sandbox.run_dir)
    status.end_share_server(sandbox.run_dir)


def cut(sandbox: SandboxRecord) -> None:
    """The supervisor is asked first, so that it ends what it started."""
    if not sandbox.run_dir.exists():
        return
    try:
        client.start_and_send(sandbox, messages.Stop(force=True), timeout=_STOP_TIMEOUT)
    except (SbxError, OSError):
        kill(sandbox)
