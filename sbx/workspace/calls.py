"""The calls to a supervisor about the workspace."""

from sbx.control.client import on_supervisor
from sbx.state.sandbox import SandboxRecord


@on_supervisor("workspace.check", timeout=120)
def check_workspace(sandbox: SandboxRecord, at_rest: bool, rescan: bool) -> None:
    """Disable the git hooks and config that the guest has written.

    `rescan` also looks for changes that caused no event, such as a write through a hard link elsewhere.
    """
