"""Run a coding agent with full permissions in a per-project microVM. docs/python.md describes these names."""

import sys

from sbx.errors import (
    AlreadyExistsError,
    CannotSyncError,
    ConfirmationNeededError,
    ConflictError,
    DiskFullError,
    NotFoundError,
    NotRunningError,
    OutputLimitError,
    SbxError,
    UnreachableError,
    UnsavedWorkError,
    UsageError,
)
from sbx.version import __version__

__all__ = [
    "AlreadyExistsError",
    "AsyncClient",
    "AsyncFiles",
    "AsyncRunningCommand",
    "AsyncSandbox",
    "CannotSyncError",
    "Client",
    "ConfirmationNeededError",
    "ConflictError",
    "DiskFullError",
    "Event",
    "ExecResult",
    "Files",
    "NotFoundError",
    "NotRunningError",
    "Output",
    "OutputLimitError",
    "Plan",
    "RunningCommand",
    "Sandbox",
    "SbxError",
    "Trial",
    "UnreachableError",
    "UnsavedWorkError",
    "UsageError",
    "__version__",
]

if sys.platform == "win32":
    raise SystemExit(
        "error: sbx does not run on Windows itself\n"
        "hint:  install it in WSL. It can run sandboxes there, or on another machine with --host"
    )

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sbx.api.aio import AsyncClient, AsyncFiles, AsyncRunningCommand, AsyncSandbox
    from sbx.api.attempts import Plan
    from sbx.api.client import Client, Files, Sandbox
    from sbx.api.commands import ExecResult, Output, RunningCommand
    from sbx.api.trial import Trial
    from sbx.events import Event
else:

    def __getattr__(name: str) -> object:
        """Every process of sbx imports this package, and most need none of these."""
        import importlib

        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        modules = (
            importlib.import_module(f"sbx.{each}")
            for each in ("events", "api.client", "api.commands", "api.aio", "api.attempts")
        )
        return next(getattr(module, name) for module in modules if hasattr(module, name))
