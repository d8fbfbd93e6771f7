"""The calls to a supervisor from an MCP gateway that runs on the sandbox's client, on another machine."""

from typing import Any

from sbx.control.client import on_supervisor
from sbx.state.sandbox import SandboxRecord


@on_supervisor("mcp.accept")
def accept_mcp(sandbox: SandboxRecord) -> list[str]:
    """Wait for the guest's next connection to the gateway, which the call's connection then carries.

    Returns the sensitive servers that the sandbox has read from.
    """


@on_supervisor("mcp.mark")
def mark_sensitive(sandbox: SandboxRecord, server: str) -> None: ...


@on_supervisor("mcp.ask")
def ask_approval(
    sandbox: SandboxRecord, summary: str, action: dict[str, Any], may_be_always: bool
) -> tuple[str | None, bool]:
    """Returns why a tool call is refused, if it is, and whether the answer was "always"."""
