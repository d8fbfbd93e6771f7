"""The calls to a supervisor about the project's own commands."""

from sbx.control.client import on_supervisor
from sbx.state.sandbox import SandboxRecord


@on_supervisor("start-hooks")
def run_start_hooks(sandbox: SandboxRecord) -> list[str]:
    """Describes each command that failed."""
