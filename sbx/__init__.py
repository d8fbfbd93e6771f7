"""Run a coding agent with full permissions in a per-project microVM. docs/python.md describes these names."""

import sys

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
    SetupError,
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
    "AsyncTask",
    "CannotSyncError",
    "Client",
    "ConfirmationNeededError",
    "ConflictError",
    "DiskFullError",
    "Event",
    "ExecResult",
    "Files",
    "NoKeyError",
    "NotFoundError",
    "NotRunningError",
    "Output",
    "OutputLimitError",
    "Plan",
    "RunningCommand",
    "Sandbox",
    "SbxError",
    "SetupError",
    "Task",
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
    from sbx.base.events import Event
    from sbx.sdk.aio import AsyncClient, AsyncFiles, AsyncRunningCommand, AsyncSandbox, AsyncTask
    from sbx.sdk.client import Client, ExecResult, Files, Output, RunningCommand, Sandbox, Task, Trial
    from sbx.trials.record import Plan
else:

    def __getattr__(name: str) -> object:
        """Every process of sbx imports this package, and most need none of these."""
        import importlib

        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        modules = (
            importlib.import_module(f"sbx.{each}")
            for each in ("base.events", "sdk.client", "sdk.aio", "trials.record")
        )
        return next(getattr(module, name) for module in modules if hasattr(module, name))
