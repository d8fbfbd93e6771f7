"""All that a user can do, as calls that return values, raise `SbxError` and report progress as events.

Nothing here prints or prompts. A parameter `name` is a sandbox's name or id, or None for the sandbox of the
current folder's project. A call's mark says what it does when another host is chosen.
Each module is imported on first use, so that a command loads only what it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

_MODULES = {
    "agents": "sbx.agents.operations",
    "attempts": "sbx.trials.operations",
    "audit": "sbx.audit.operations",
    "changes": "sbx.lifecycle.changes",
    "hooks": "sbx.environment.hooks",
    "images": "sbx.images.operations",
    "lifecycle": "sbx.lifecycle.operations",
    "listing": "sbx.lifecycle.listing",
    "mcp": "sbx.mcp.operations",
    "policy": "sbx.policy.operations",
    "ports": "sbx.ports.operations",
    "programs": "sbx.programs.operations",
    "project": "sbx.project.operations",
    "remote": "sbx.remote.operations",
    "secrets": "sbx.secrets.operations",
    "settings": "sbx.config.operations",
    "snapshots": "sbx.vm.operations",
    "ssh": "sbx.ssh.operations",
    "storage": "sbx.lifecycle.storage",
    "tasks": "sbx.tasks.operations",
    "undo": "sbx.workspace.undo.operations",
    "verify": "sbx.verify.operations",
    "workspace": "sbx.workspace.operations",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from sbx.agents import operations as agents
    from sbx.audit import operations as audit
    from sbx.config import operations as settings
    from sbx.environment import hooks
    from sbx.images import operations as images
    from sbx.lifecycle import changes, listing, storage
    from sbx.lifecycle import operations as lifecycle
    from sbx.mcp import operations as mcp
    from sbx.policy import operations as policy
    from sbx.ports import operations as ports
    from sbx.programs import operations as programs
    from sbx.project import operations as project
    from sbx.remote import operations as remote
    from sbx.secrets import operations as secrets
    from sbx.ssh import operations as ssh
    from sbx.tasks import operations as tasks
    from sbx.trials import operations as attempts
    from sbx.verify import operations as verify
    from sbx.vm import operations as snapshots
    from sbx.workspace import operations as workspace
    from sbx.workspace.undo import operations as undo
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(_MODULES[name])
