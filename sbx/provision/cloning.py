"""Making a sandbox's clone. Whatever uses the workspace calls `finish`, so nothing sees half a checkout."""

from sbx import events
from sbx.state.sandbox import SandboxRecord
from sbx.text import some


def is_unfinished(sandbox: SandboxRecord) -> bool:
    if sandbox.workspace != "clone" or sandbox.host:  # that host finishes it
        return False
    from sbx.workspace.record import Workspace

    return not Workspace.of(sandbox).branch


def finish(sandbox: SandboxRecord, keep_ignored: bool = False) -> None:
    """`keep_ignored`: the guest has an earlier sandbox's clone, whose ignored files are the set-up's."""
    if not is_unfinished(sandbox):
        return
    from sbx.config.settings import load_settings
    from sbx.provision.guest_commands import scripts_in
    from sbx.workspace import clone

    events.notice("Cloning the project into the sandbox")
    for why, left in clone.create(sandbox, load_settings().files, scripts_in(sandbox), keep_ignored).items():
        events.warn(f"not carried: {some(left)} ({why})")
