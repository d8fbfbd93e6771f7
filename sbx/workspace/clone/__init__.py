"""Clone mode: the guest has a private clone, whose work is pulled.

Whatever uses the workspace calls `finish` first, so that nothing sees half a checkout.
"""

from sbx.base import events
from sbx.base.text import some
from sbx.sandbox.record import SandboxRecord


def is_unfinished(sandbox: SandboxRecord) -> bool:
    if sandbox.workspace != "clone" or sandbox.host:  # that host finishes it
        return False
    from sbx.workspace.record import Workspace

    return not Workspace.of(sandbox).branch


def finish(sandbox: SandboxRecord, keep_ignored: bool = False) -> None:
    """`keep_ignored`: the guest has an earlier sandbox's clone, whose ignored files are the set-up's."""
    if not is_unfinished(sandbox):
        return
    from sbx.workspace.clone import seed
    from sbx.workspace.guest_commands import scripts_in

    events.notice("Cloning the project into the sandbox")
    for why, left in seed.create(sandbox, scripts_in(sandbox), keep_ignored).items():
        events.warn(f"not carried: {some(left)} ({why})")
