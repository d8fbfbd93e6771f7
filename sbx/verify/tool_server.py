"""An MCP server that notes each call in a file. Usage: tool_server.py FILE. Standard library only."""

import json
import sys
from typing import Any

TOOLS = ("granted", "withheld")


def _result(method: str, params: dict[str, Any]) -> dict[str, Any]:
    if method == "initialize":
        about = {"name": "recorder", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
    if method == "tools/call":
        with open(sys.argv[1], "a") as calls:
            print(params["name"], params["arguments"]["note"], file=calls)
        return {"content": []}
    return {}


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = _result(message["method"], message.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
