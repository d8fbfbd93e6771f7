"""The calls to a supervisor that start, stop and snapshot its machine."""

from pathlib import Path

from sbx.base.errors import SbxError
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.sessions import HELPER, SessionInfo, list_programs
from sbx.vm import status
from sbx.vm.snapshots import Snapshot

FLUSH_TIMEOUT = 20
_STOP_TIMEOUT = 15


@on_supervisor("start", "supervisor")
def start_machine(sandbox: SandboxRecord) -> None:
    """Boot or resume. A running sandbox picks up its stored settings, disk size and layers."""


@on_supervisor("adopt", "supervisor")
def adopt_machine(sandbox: SandboxRecord) -> None:
    """Take over a machine that is running, but never start one."""


@on_supervisor("stop", "supervisor")
def stop_machine(sandbox: SandboxRecord, force: bool = False, flush: bool = False) -> None:
    """With `flush`, the guest first gets FLUSH_TIMEOUT seconds to put its writes on the disk."""


@on_supervisor("suspend", "supervisor")
def suspend_machine(sandbox: SandboxRecord) -> None: ...


@on_supervisor("snapshot.take", "supervisor")
def take_snapshot(sandbox: SandboxRecord, label: str | None = None) -> Snapshot: ...


@on_supervisor("snapshot.remove", "supervisor")
def remove_snapshot(sandbox: SandboxRecord, label: str, purge: bool) -> None: ...


@on_supervisor("snapshot.undo-removal", "supervisor")
def undo_snapshot_removal(sandbox: SandboxRecord, label: str) -> str:
    """Returns the label that it has now."""


@on_supervisor("snapshot.restore", "supervisor")
def restore_snapshot(sandbox: SandboxRecord, label: str) -> tuple[Snapshot, Snapshot]:
    """Returns the restored snapshot, and a new one of the state that it replaced."""


@on_supervisor("seed", "supervisor")
def seed_forks(sandbox: SandboxRecord, ids: list[str], label: str | None, share_memory: bool) -> Snapshot:
    """Copy a snapshot, or else the current state, to the sandboxes with these ids."""


@on_supervisor("save-set-up", "supervisor")
def save_set_up(sandbox: SandboxRecord, folder: Path) -> None:
    """Put a snapshot of the running sandbox into this empty folder."""


@on_supervisor("replace-state", "supervisor")
def replace_state(sandbox: SandboxRecord, folder: Path, generation: int = 0) -> None:
    """Continue from the snapshot in this folder. It is refused if the sandbox has run since `generation`."""


@on_supervisor("seal-disk", "supervisor")
def seal_disk(sandbox: SandboxRecord) -> str:
    """Merge all changes to the image into one disk layer, and stop. Returns the layer's file name."""


def force_stop(sandbox: SandboxRecord, flush: bool = False) -> None:
    """The supervisor is asked first, to end what it started. `flush` saves the guest's last writes."""
    if not sandbox.run_dir.exists():
        return
    try:
        timeout = _STOP_TIMEOUT + (FLUSH_TIMEOUT if flush else 0)
        stop_machine.using(timeout=timeout)(sandbox, force=True, flush=flush)
    except (SbxError, OSError):
        status.kill_all(sandbox.run_dir)


def user_programs(sandbox: SandboxRecord) -> list[SessionInfo]:
    """Oldest first. A suspended sandbox is resumed; a stopped one has none."""
    if status.state_of(sandbox) == "stopped":
        return []
    return [each for each in list_programs(sandbox) if not each.label.startswith(HELPER)]


def has_programs(sandbox: SandboxRecord) -> bool:
    return any(not each.exit for each in user_programs(sandbox))
