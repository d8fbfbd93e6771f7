"""What one sandbox may use of each server, and the decisions that follow from it.

Grants are stored in the sandbox's folder, so `sbx rm` removes them.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, ClassVar, Literal, NamedTuple
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from sbx.base.files import SandboxDocument
from sbx.sandbox import following
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord

HOST = "mcp.sbx.internal"


class ArgumentRule(msgspec.Struct, frozen=True):
    tool: str
    argument: str
    test: Literal["equals", "glob", "under"]
    value: str

    def __str__(self) -> str:
        flag = "--arg" if self.test == "equals" else f"--arg-{self.test}"
        return f"{flag} {self.tool}:{self.argument}={self.value}"


class McpGrant(msgspec.Struct, kw_only=True):
    # The id of the server's record: another server that later takes the name is not granted.
    server: str
    tools: list[str] = []
    ask_tools: list[str] = []
    # Tools that no longer ask, after `sbx approve --always`.
    approved: list[str] = []
    # Revoked with `revoke --tool`. This overrides the globs above.
    revoked_tools: list[str] = []
    resources: list[str] = []
    prompts: list[str] = []
    arguments: list[ArgumentRule] = []
    sensitive: bool = False
    sampling: bool = False
    elicitation: bool = False
    # By name, each tool's definition as the user accepted it.
    pins: dict[str, dict[str, Any]] = {}
    # The server's instructions for the model, as the user accepted them.
    instructions: str | None = None

    @property
    def questions(self) -> frozenset[str]:
        """The requests that the server may make of the agent."""
        wanted = {"sampling/createMessage": self.sampling, "elicitation/create": self.elicitation}
        return frozenset(method for method, granted in wanted.items() if granted)


class Amendment(msgspec.Struct):
    is_revoked: bool = False
    revoked_tools: list[str] = []
    approved: list[str] = []


class McpGrants(SandboxDocument, kw_only=True):
    NAME: ClassVar[str] = "mcp.json"

    grants: dict[str, McpGrant] = {}
    # By server, the user's changes to what a task inherits, or a reserved sandbox would get from sbx.toml.
    amendments: dict[str, Amendment] = {}


def inherited_grants(sandbox: SandboxRecord) -> dict[str, McpGrant]:
    """A check gets none. What the project's sandbox no longer asks about, a task still does."""
    sources = [] if sandbox.task and sandbox.task.is_check else following.sources(sandbox)
    found: dict[str, McpGrant] = {}
    for holder in [*reversed(sources), sandbox] if sources else ():
        stored = McpGrants.of(holder)
        for name, own in stored.amendments.items():
            if (grant := found.pop(name, None)) and not own.is_revoked:
                revoked = grant.revoked_tools + own.revoked_tools
                found[name] = replace(grant, approved=own.approved, revoked_tools=revoked)
        if holder is not sandbox:
            found |= {name: replace(grant, approved=[]) for name, grant in stored.grants.items()}
    return found


def load_grants(sandbox: SandboxRecord) -> dict[str, McpGrant]:
    return inherited_grants(sandbox) | McpGrants.of(sandbox).grants


def granted_servers(sandbox: SandboxRecord) -> dict[str, str]:
    """By name, the URL in the guest of each server that the sandbox is granted."""
    return {name: f"http://{HOST}/{name}" for name in sorted(load_grants(sandbox))}


ToolStatus = Literal["allowed", "asks", "new", "changed", "not granted"]

_MAX_MATCHED = 8192
# `..` as a whole step, also with the characters that URL parsers drop or treat as a separator.
_UPWARD = re.compile(r"(^|[/\\:=])\s*\.\s*\.\s*($|[/\\;?#])")


class McpDecision(NamedTuple):
    decision: Literal["allow", "ask", "deny"]
    rule: str
    # For a denial: what the agent is told.
    reason: str = ""


_NOT_GRANTED = McpDecision("deny", "no grant", "is not granted")
_WITHHELD = {
    "new": "appeared after the grant, and is withheld until the user has seen it",
    "changed": "changed after the grant, and is withheld until the user has seen how",
}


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
        return _NOT_GRANTED
    if tool is None:
        return McpDecision("deny", "no such tool", "does not exist")
    status = tool_status(grant, tool)
    if status in _WITHHELD:
        return McpDecision("deny", "pin", _WITHHELD[status])
    if status == "asks":
        return McpDecision("ask", f"--ask-tool {matching(name, grant.ask_tools)}")
    approved = name in grant.approved
    return McpDecision("allow", "approve --always" if approved else f"--tool {matching(name, grant.tools)}")


def judge_prompt(grant: McpGrant, name: str) -> McpDecision:
    glob = matching(name, grant.prompts)
    return McpDecision("allow", f"--prompt {glob}") if glob else _NOT_GRANTED


def judge_resource(grant: McpGrant, uri: str) -> McpDecision:
    glob = next((glob for glob in grant.resources if uri == glob or _fits(uri, glob)), None)
    return McpDecision("allow", f"--resource {glob}") if glob else _NOT_GRANTED


def _fits(text: str, glob: str) -> bool:
    """Match a glob. Unless the glob is `*`, text that contains a `..` step never matches."""
    if glob == "*":
        return True
    if len(text) > _MAX_MATCHED or not fnmatchcase(text, glob):
        return False
    return not _UPWARD.search(unquote(unquote(text)))


def judge_arguments(rules: list[ArgumentRule], arguments: Mapping[str, Any]) -> McpDecision | None:
    """The denial, if any. Each argument that has rules must be there and meet one of them."""
    for argument in dict.fromkeys(rule.argument for rule in rules):
        choices = [rule for rule in rules if rule.argument == argument]
        found = _find(arguments, argument)
        values = found if isinstance(found, list) else [found]
        if not values or not all(any(_meets(value, rule) for rule in choices) for value in values):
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


def _meets(value: Any, rule: ArgumentRule) -> bool:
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
        return PurePosixPath(os.path.realpath(text)).is_relative_to(rule.value)
    except (OSError, ValueError, RecursionError):
        return False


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
            yield from _diff(f"tool {json.dumps(name)} is {state}", before.pins.get(name), tool)
    if offer.instructions not in (None, before.instructions):
        yield from _diff("the server's instructions changed", before.instructions, offer.instructions)


def _diff(heading: str, old: Any, new: Any) -> Iterator[str]:
    import difflib

    def lines(value: Any) -> list[str]:
        # Escaped to ASCII, so that no invisible character can hide in it.
        return [] if value is None else json.dumps(value, indent=2, sort_keys=True).splitlines()

    yield f"{heading}:"
    yield from list(difflib.unified_diff(lines(old), lines(new), lineterm=""))[3:]


# The calls to a supervisor from an MCP gateway that runs on the sandbox's client, on another machine.


@on_supervisor("mcp.accept")
def accept_mcp(sandbox: SandboxRecord) -> list[str]:
    """Wait for the guest's next connection to the gateway, which the call's connection then carries.

    Returns the sensitive servers that the sandbox has read from.
    """


@on_supervisor("mcp.ask")
def ask_approval(
    sandbox: SandboxRecord, summary: str, action: dict[str, Any], may_be_always: bool
) -> tuple[str | None, bool]:
    """Returns why a tool call is refused, if it is, and whether the answer was "always"."""
