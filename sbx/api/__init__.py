"""All that a user can do, as calls that return values, raise `SbxError` and report progress as events.

Nothing here prints or prompts. A parameter `name` is a sandbox's name or id, or None for the sandbox of the
current folder's project. A call's mark says what it does when another host is chosen.
Each module is imported on first use, so that a command loads only what it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sbx.config.units import Duration, Size, parse_duration, parse_size, show_duration, show_size
from sbx.errors import (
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
from sbx.events import Event, listening
from sbx.text import counted, one_line, some, visible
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
    "approvals",
    "attempts",
    "audit",
    "contexts",
    "copying",
    "counted",
    "editors",
    "explain",
    "hooks",
    "host",
    "images",
    "installation",
    "lifecycle",
    "listening",
    "logins",
    "mcp_calls",
    "mcp_grants",
    "mcp_import",
    "mcp_servers",
    "one_line",
    "parse_duration",
    "parse_size",
    "policy",
    "ports",
    "programs",
    "project",
    "sandboxes",
    "secrets",
    "settings",
    "sharing",
    "show_duration",
    "show_size",
    "signing",
    "snapshots",
    "some",
    "ssh",
    "storage",
    "terminal",
    "trash",
    "undo",
    "visible",
    "work",
]

if TYPE_CHECKING:
    from sbx.api import (
        agents,
        approvals,
        attempts,
        audit,
        contexts,
        copying,
        editors,
        hooks,
        host,
        images,
        installation,
        lifecycle,
        logins,
        mcp_calls,
        mcp_grants,
        mcp_import,
        mcp_servers,
        policy,
        ports,
        programs,
        project,
        sandboxes,
        secrets,
        settings,
        sharing,
        signing,
        snapshots,
        ssh,
        storage,
        terminal,
        trash,
        undo,
        work,
    )
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
