"""Comparing what a server offers now with what the user accepted."""

import difflib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from sbx.mcp.decision import names_tool, tool_status
from sbx.mcp.grants import McpGrant


class Offer(NamedTuple):
    tools: dict[str, dict[str, Any]]
    instructions: str | None


def pin(grant: McpGrant, offer: Offer) -> None:
    grant.pins = {name: tool for name, tool in offer.tools.items() if names_tool(grant, name)}
    grant.instructions = offer.instructions


def differences(before: McpGrant, after: McpGrant, offer: Offer) -> Iterator[str]:
    """Diff lines for the tools and instructions that `before` withholds and `after` would allow."""
    for name, tool in offer.tools.items():
        if (state := tool_status(before, tool)) in ("new", "changed") and names_tool(after, name):
            yield from _difference(f"tool {json.dumps(name)} is {state}", before.pins.get(name), tool)
    if offer.instructions not in (None, before.instructions):
        yield from _difference("the server's instructions changed", before.instructions, offer.instructions)


def _difference(heading: str, old: Any, new: Any) -> Iterator[str]:
    def lines(value: Any) -> list[str]:
        # Escaped to ASCII, so that no invisible character can hide in it.
        return [] if value is None else json.dumps(value, indent=2, sort_keys=True).splitlines()

    yield f"{heading}:"
    yield from list(difflib.unified_diff(lines(old), lines(new), lineterm=""))[3:]
