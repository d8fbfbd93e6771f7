"""Decides what a grant allows. Both the gateway and `sbx mcp tools` use it."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

from sbx.mcp.grants import ArgumentRule, McpGrant

ToolStatus = Literal["allowed", "asks", "new", "changed", "not granted"]

_MAX_MATCHED = 8192
# `..` as a whole step, also with the characters that URL parsers drop or treat as a separator.
_UPWARD = re.compile(r"(^|[/\\:=])\s*\.\s*\.\s*($|[/\\;?#])")


class McpDecision(NamedTuple):
    decision: Literal["allow", "ask", "deny"]
    rule: str
    # For a denial: what the agent is told.
    reason: str = ""


def matching(name: str, globs: Iterable[str]) -> str | None:
    return next((glob for glob in globs if name == glob or fnmatchcase(name, glob)), None)


def names_tool(grant: McpGrant, name: str) -> bool:
    named = matching(name, (*grant.tools, *grant.ask_tools))
    return named is not None and matching(name, grant.revoked_tools) is None


def tool_status(grant: McpGrant, tool: Mapping[str, Any]) -> ToolStatus:
    name = tool["name"]
    if not names_tool(grant, name):
        return "not granted"
    if name not in grant.pins:
        return "new"
    if grant.pins[name] != tool:
        return "changed"
    return "asks" if matching(name, grant.ask_tools) and name not in grant.approved else "allowed"


def judge_tool(grant: McpGrant, name: str, tool: Mapping[str, Any] | None) -> McpDecision:
    """`tool` is the server's present definition, or None if it offers no such tool."""
    if not names_tool(grant, name):
        return McpDecision("deny", "no grant", "is not granted")
    if tool is None:
        return McpDecision("deny", "no such tool", "does not exist")
    match tool_status(grant, tool):
        case "new":
            return McpDecision(
                "deny", "pin", "appeared after the grant, and is withheld until the user has seen it"
            )
        case "changed":
            return McpDecision(
                "deny", "pin", "changed after the grant, and is withheld until the user has seen how"
            )
        case "asks":
            return McpDecision("ask", f"--ask-tool {matching(name, grant.ask_tools)}")
    approved = name in grant.approved
    return McpDecision("allow", "approve --always" if approved else f"--tool {matching(name, grant.tools)}")


def judge_prompt(grant: McpGrant, name: str) -> McpDecision:
    glob = matching(name, grant.prompts)
    return (
        McpDecision("allow", f"--prompt {glob}")
        if glob
        else McpDecision("deny", "no grant", "is not granted")
    )


def judge_resource(grant: McpGrant, uri: str) -> McpDecision:
    glob = next((glob for glob in grant.resources if uri == glob or _fits(uri, glob)), None)
    return (
        McpDecision("allow", f"--resource {glob}")
        if glob
        else McpDecision("deny", "no grant", "is not granted")
    )


def _fits(text: str, glob: str) -> bool:
    """Match a glob. Unless the glob is `*`, text that contains a `..` step never matches."""
    if glob == "*":
        return True
    if len(text) > _MAX_MATCHED or not fnmatchcase(text, glob):
        return False
    return not _UPWARD.search(unquote(unquote(text)))


def rules_for(grant: McpGrant, tool: str) -> list[ArgumentRule]:
    return [rule for rule in grant.arguments if matching(tool, [rule.tool])]


def judge_arguments(
    rules: list[ArgumentRule],
    arguments: Mapping[str, Any],
    resolve: Callable[[str], str] = os.path.realpath,
) -> McpDecision | None:
    """The denial, if any. Each argument that has rules must be there and meet one of them."""
    for argument in dict.fromkeys(rule.argument for rule in rules):
        choices = [rule for rule in rules if rule.argument == argument]
        found = _find(arguments, argument)
        values = found if isinstance(found, list) else [found]
        if not values or not all(any(_meets(value, rule, resolve) for rule in choices) for value in values):
            wanted = " or ".join(_WANTED[rule.test].format(rule.value) for rule in choices)
            return McpDecision("deny", str(choices[0]), f'needs its argument "{argument}" to {wanted}')
    return None


_WANTED = {"equals": "be {}", "glob": "match {}", "under": "be an absolute path under {}"}


def _find(value: Any, dotted: str) -> Any:
    if "." in dotted and dotted in value and dotted.partition(".")[0] in value:
        return None  # ambiguous: the server could read either of the two
    for key in [dotted] if dotted in value else dotted.split("."):
        # Some JSON readers ignore case, and would take "Path" over the "path" that was checked.
        if not isinstance(value, Mapping) or sum(each.casefold() == key.casefold() for each in value) != 1:
            return None
        value = value.get(key)
    return value


def _meets(value: Any, rule: ArgumentRule, resolve: Callable[[str], str]) -> bool:
    if not isinstance(value, str | int | float):
        return False
    text = value if isinstance(value, str) else json.dumps(value)
    if rule.test == "equals":
        return text == rule.value
    if rule.test == "glob":
        return _fits(text, rule.value)
    # Servers differ on whether `link/..` is resolved before or after the link, so neither is allowed.
    path = PurePosixPath(text)
    if len(text) > _MAX_MATCHED or "\0" in text or not path.is_absolute() or ".." in path.parts:
        return False
    try:
        return PurePosixPath(resolve(text)).is_relative_to(rule.value)
    except (OSError, ValueError, RecursionError):
        return False
