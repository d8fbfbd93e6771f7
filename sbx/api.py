"""All that a user can do, as calls that return values, raise `SbxError` and report progress as events.

Nothing here prints or prompts. A parameter `name` is a sandbox's name or id, or None for the sandbox of the
current folder's project. A call's mark says what it does when another host is chosen.
Each module is imported on first use, so that a command loads only what it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sbx.base.errors import (
    AlreadyExistsError,
    CannotSyncError,
    ConfirmationNeededError,
    ConflictError,
    DiskFullError,
    NoKeyError,
    NotFoundError,
    NotRunningError,
    OutputLimitError,
    SbxError,
    UnreachableError,
    UnsavedWorkError,
    UsageError,
    explain,
)
from sbx.base.events import Event, listening
from sbx.base.text import counted, one_line, some, visible
from sbx.base.units import Duration, Size, parse_duration, parse_size, show_duration, show_size
from sbx.version import __version__

__all__ = [
    "AlreadyExistsError",
    "CannotSyncError",
    "ConfirmationNeededError",
    "ConflictError",
    "DiskFullError",
    "Duration",
    "Event",
    "NoKeyError",
    "NotFoundError",
    "NotRunningError",
    "OutputLimitError",
    "SbxError",
    "Size",
    "UnreachableError",
    "UnsavedWorkError",
    "UsageError",
    "__version__",
    "agents",
    "attempts",
    "audit",
    "counted",
    "explain",
    "hooks",
    "images",
    "installation",
    "lifecycle",
    "listening",
    "listing",
    "mcp",
    "one_line",
    "parse_duration",
    "parse_size",
    "policy",
    "ports",
    "programs",
    "project",
    "remote",
    "secrets",
    "settings",
    "show_duration",
    "show_size",
    "snapshots",
    "some",
    "ssh",
    "storage",
    "undo",
    "verify",
    "visible",
    "workspace",
]

if TYPE_CHECKING:
    from sbx.agents import operations as agents
    from sbx.audit import operations as audit
    from sbx.base import installation
    from sbx.config import operations as settings
    from sbx.environment import hooks
    from sbx.images import operations as images
    from sbx.lifecycle import listing, storage
    from sbx.lifecycle import operations as lifecycle
    from sbx.mcp import operations as mcp
    from sbx.policy import operations as policy
    from sbx.ports import operations as ports
    from sbx.programs import operations as programs
    from sbx.project import operations as project
    from sbx.remote import operations as remote
    from sbx.secrets import operations as secrets
    from sbx.ssh import operations as ssh
    from sbx.tasks import operations as attempts
    from sbx.verify import operations as verify
    from sbx.vm import operations as snapshots
    from sbx.workspace import operations as workspace
    from sbx.workspace.undo import operations as undo
else:
    _MODULES = {
        "agents": "sbx.agents.operations",
        "attempts": "sbx.tasks.operations",
        "audit": "sbx.audit.operations",
        "hooks": "sbx.environment.hooks",
        "images": "sbx.images.operations",
        "installation": "sbx.base.installation",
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
        "undo": "sbx.workspace.undo.operations",
        "verify": "sbx.verify.operations",
        "workspace": "sbx.workspace.operations",
    }

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(_MODULES[name])
