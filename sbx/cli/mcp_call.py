"""sbx mcp call"""

import json
from typing import Annotated, Any

import typer

from sbx import api
from sbx.cli import output
from sbx.cli.flags import Json, Many, Name, Server


def _arguments(words: list[str]) -> dict[str, Any]:
    found = {}
    for word in words:
        key, given, value = word.partition("=")
        if not (given and key.rstrip(":")):
            raise api.UsageError(f"{word!r} is not an argument", "write KEY=TEXT, or KEY:=JSON")
        try:
            found[key.removesuffix(":")] = json.loads(value) if key.endswith(":") else value
        except (ValueError, RecursionError):
            raise api.UsageError(
                f"the value of {key[:-1]} is not JSON", f"for text, write {key[:-1]}=..."
            ) from None
    return found


def call(
    server: Server,
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="The tool.")],
    words: Annotated[
        Many, typer.Argument(metavar="ARG", help="KEY=TEXT, or KEY:=JSON for other values.")
    ] = None,
    name: Name = None,
    as_json: Json = False,
) -> int:
    """Call a tool from inside the sandbox, with the agent's grants."""
    result = api.mcp_calls.call(name, server, tool, _arguments(words or []))
    content = result.get("content")
    if as_json or not (content and isinstance(content, list)):
        output.as_json(result)
    else:
        for part in content:
            text = part.get("text") if isinstance(part, dict) else None
            output.result(text if isinstance(text, str) else json.dumps(part))
    return int(result.get("isError") is True)
