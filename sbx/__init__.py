"""Run a coding agent with full permissions in a per-project microVM. docs/python.md describes these names."""

from sbx.errors import (
    AlreadyExistsError,
    ConfirmationNeededError,
    ConflictError,
    DiskFullError,
    NotFoundError,
    NotRunningError,
    OutputLimitError,
    SbxError,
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
    "UnsavedWorkError",
    "UsageError",
    "__version__",
]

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
