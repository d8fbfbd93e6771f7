"""The calls to a supervisor about published ports."""

from sbx.control.client import on_supervisor
from sbx.state.sandbox import SandboxRecord


@on_supervisor("ports.problems", timeout=10)
def port_problems(sandbox: SandboxRecord) -> dict[str, tuple[str, str]]:
    """The error message and hint for each published port that is not being served."""


@on_supervisor("ports.dial")
def dial_port(sandbox: SandboxRecord, port: int) -> None:
    """The call's connection then carries one to this port in the guest."""
