"""Getting ready to undo a run. A mount has no journal, so it needs a checkpoint."""

import os
import shutil

from sbx import events
from sbx.config.settings import load_settings
from sbx.errors import ConfirmationNeededError, SbxError, explain
from sbx.provision import power
from sbx.state import store as sandboxes
from sbx.state import usage
from sbx.state.booted import Booted
from sbx.state.sandbox import SandboxRecord
from sbx.text import some
from sbx.workspace.checkpoints import Store
from sbx.workspace.inventory import Inventory
from sbx.workspace.journal import Journal
from sbx.workspace.record import Workspace


def before_run(sandbox: SandboxRecord, program: str = "", confirmed: bool = False) -> None:
    """Raises ConfirmationNeededError if a mount gets no checkpoint, or one that lacks files git sees."""
    if sandbox.host or not sandbox.is_live:
        return
    journal = Journal(sandbox.project)
    needs_checkpoint = sandbox.workspace == "mount" and load_settings().files.checkpoints
    try:
        journal.note_run()
        why = _take(sandbox, journal.checkpoints, program) if needs_checkpoint else ""
    except (SbxError, OSError) as error:
        why = str(explain(error) or error)
    if why and needs_checkpoint and not confirmed:
        raise ConfirmationNeededError(
            f"`sbx undo` could not take this run back, since its checkpoint failed: {why}. Run it anyway?",
            "`sbx df` shows what uses the space; `files.checkpoints = false` runs without checkpoints",
        )
    if why:
        events.warn(f"`sbx undo` and `sbx diff --run` may not cover this run: {why}")


def _take(sandbox: SandboxRecord, store: Store, program: str) -> str:
    """Returns why the checkpoint is not whole."""
    settings, workspace = load_settings(), Workspace.of(sandbox)
    dependencies = [os.path.relpath(path, sandbox.project) for path in Booted.of(sandbox).dependencies]
    inventory = Inventory(store, settings.files, sandbox.hide, dependencies, workspace.tracked_secrets)
    with store.locked():
        store.expire(lambda: running_since(sandbox.project))
        used = usage.own([store.contents])
        free = shutil.disk_usage(store.folder).free - 2 * settings.limits.host_reserve
        room = min(free, settings.files.checkpoint_size - used)
        checkpoint = inventory.take(room, spare=(room + used) // 2)
        checkpoint.sandbox, checkpoint.program = sandbox.name, program
        last = store.numbers()[-1:] if inventory.missed else []
        earlier = {path for number in last for path in store.load(number).left_out}
        store.add(checkpoint)
    news = [f"{path} ({why})" for path, why in inventory.missed.items() if os.fsencode(path) not in earlier]
    if news:
        events.warn(f"`sbx undo` cannot bring back {some(news, 3)}")
    return inventory.failure


def running_since(project: str) -> list[float]:
    """When each program began that is running in a mount of the project."""
    mounts = (each for each in sandboxes.scan()[0] if each.workspace == "mount" and each.project == project)
    return [
        each.started for mount in mounts if mount.created for each in power.programs(mount) if not each.exit
    ]
