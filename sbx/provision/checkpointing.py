"""The checkpoint before each run."""

import os
import shutil

from sbx import events
from sbx.config.settings import load_settings
from sbx.errors import SbxError, explain
from sbx.provision import workspace_access as access
from sbx.state import store as sandboxes
from sbx.state import usage
from sbx.state.sandbox import SandboxRecord
from sbx.text import some
from sbx.workspace.checkpoints import Store
from sbx.workspace.inventory import Inventory


def inventory(store: Store) -> Inventory:
    """Call it under the store's lock."""
    settings = load_settings()
    free = shutil.disk_usage(store.folder).free - 2 * settings.limits.host_reserve
    room = min(free, settings.files.checkpoint_size - usage.own([store.contents]))
    is_mounted = any(
        each.workspace == "mount" and each.project == store.project for each in sandboxes.scan()[0]
    )
    return Inventory(store, settings.files, room, may_link=not is_mounted)


def before_run(sandbox: SandboxRecord) -> None:
    if not (sandbox.is_live and load_settings().files.checkpoints):
        return
    store = Store(sandbox.project)
    try:
        if sandbox.workspace == "sync":
            access.check_share(sandbox)
        with store.locked():
            store.expire()
            taker = inventory(store)
            checkpoint = taker.take()
            checkpoint.sandbox = sandbox.name
            earlier = (
                {path for number in store.numbers()[-1:] for path in store.load(number).left_out}
                if taker.missed
                else set()
            )
            store.add(checkpoint)
    except (SbxError, OSError) as error:
        events.warn(
            f"`sbx undo` cannot undo this run, since no checkpoint was taken: {explain(error) or error}"
        )
        return
    if news := [f"{path} ({why})" for path, why in taker.missed.items() if os.fsencode(path) not in earlier]:
        events.warn(f"`sbx undo` cannot bring back {some(news, 3)}")
