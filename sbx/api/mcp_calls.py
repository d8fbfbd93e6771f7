"""Calling an MCP tool from inside a sandbox, as its agent would: grants, approvals and the log all apply."""

import json
from typing import Any

from sbx.control.routing import forwarded
from sbx.control.sessions import run_in_guest
from sbx.errors import SbxError
from sbx.state import store
from sbx.text import one_line
from sbx.version import __version__

_HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "sbx mcp call", "version": __version__},
}


@forwarded("mcp_calls.call", via="waking")
def call(name: str | None, server: str, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the tool's result as MCP has it. The guest passes it on, so it is untrusted."""
    requests: list[dict[str, Any]] = [
        {"id": 1, "method": "initialize", "params": _HELLO},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": tool, "arguments": arguments}},
    ]
    lines = "".join(json.dumps({"jsonrpc": "2.0"} | each) + "\n" for each in requests).encode()
    done = run_in_guest(store.require(name), ["sbx-mcp", server], cwd="/", stdin=lines, helper="mcp_call")
    problem = done.stderr.decode(errors="replace").strip().removeprefix("sbx-mcp: ") or "there was no answer"
    for line in done.stdout.splitlines():
        try:
            answer = json.loads(line)
        except (ValueError, RecursionError):
            continue
        match answer:
            case {"id": 2, "result": dict(result)}:
                return result
            case {"error": {"message": str(problem)}}:
                break
    raise SbxError(
        f"the call failed: {one_line(problem)}", f"`sbx mcp tools {server}` shows what it may call"
    )
