"""What one sandbox may do with an MCP server."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from sbx import events
from sbx.audit.log import note
from sbx.control import client
from sbx.control.routing import forwarded, on_client
from sbx.errors import NotFoundError, SbxError, UsageError
from sbx.mcp import pins
from sbx.mcp.decision import matching, tool_status
from sbx.mcp.grants import HOST, ArgumentRule, McpGrant, McpGrants, grants_path, load_grants
from sbx.mcp.servers import ServerConfig, load_servers, require_server
from sbx.state import store
from sbx.state.sandbox import SandboxRecord

__all__ = ["ArgumentRule"]


class GrantProposal(msgspec.Struct):
    """The tools as the server offered them. `accept` takes this, so a later change cannot slip in."""

    sandbox_id: str
    sandbox: str
    server: str
    grant: McpGrant
    # How the tools differ from those of the earlier grant. A person should read this before it is accepted.
    differences: list[str]

    @property
    def url(self) -> str:
        return f"http://{HOST}/{self.server}"

    def tools(self, status: str) -> list[str]:
        return [name for name, tool in self.grant.pins.items() if tool_status(self.grant, tool) == status]


class ToolListing(msgspec.Struct):
    # Each tool's definition, with a "status" added.
    tools: dict[str, dict[str, Any]]
    # What has changed since the grant, and is withheld.
    differences: list[str]


def server_names() -> list[str]:
    return list(load_servers())


def _present(sandbox: SandboxRecord | None, server: str, config: ServerConfig) -> McpGrant | None:
    grant = load_grants(sandbox).get(server) if sandbox else None
    return grant if grant and grant.server == config.id else None


@on_client("on_own_stub")
def propose(
    name: str | None,
    server: str,
    *,
    tools: Sequence[str] = (),
    ask_tools: Sequence[str] = (),
    resources: Sequence[str] = (),
    prompts: Sequence[str] = (),
    arguments: Sequence[ArgumentRule] = (),
    sensitive: bool | None = None,
    sampling: bool | None = None,
    elicitation: bool | None = None,
) -> GrantProposal:
    """Starts the server for a moment. Globs or argument rules that are given replace the earlier ones."""
    from sbx.provision.steps.mcp import offer_of

    config, sandbox = require_server(server), store.reserve(name)
    before = _present(sandbox, server, config)
    after = (
        replace(before) if before else McpGrant(server=config.id, tools=["*"], resources=["*"], prompts=["*"])
    )
    if tools or ask_tools or resources or prompts:
        after = replace(after, tools=[*tools], ask_tools=[*ask_tools], approved=[], revoked_tools=[])
        after = replace(after, resources=[*resources], prompts=[*prompts])
    switches = {"sensitive": sensitive, "sampling": sampling, "elicitation": elicitation}
    after = replace(after, **{key: value for key, value in switches.items() if value is not None})
    after.arguments = [*arguments] or after.arguments
    offer = offer_of(server, config, sandbox, after)
    pins.pin(after, offer)
    _check_names(after, list(offer.tools), server, arguments)
    differences = list(pins.differences(before, after, offer)) if before else []
    return GrantProposal(sandbox.id, sandbox.name, server, after, differences)


def accept(proposal: GrantProposal) -> None:
    from sbx.provision.steps.mcp import save_grant

    sandbox = store.require_reserved(proposal.sandbox_id)
    save_grant(sandbox, proposal.server, proposal.grant)
    if sandbox.host:
        client.warm_up(sandbox)
    client.reload(sandbox)


def _check_names(grant: McpGrant, offered: list[str], server: str, rules: Sequence[ArgumentRule]) -> None:
    """A misspelt restriction would restrict nothing, so it is an error. A misspelt permission is harmless."""
    hint = f"`sbx mcp tools {server}` lists them"
    for glob in (*grant.tools, *grant.ask_tools):
        if glob != "*" and not any(matching(name, [glob]) for name in offered):
            if glob in grant.ask_tools:
                raise UsageError(f'no tool of "{server}" matches {glob}', hint)
            events.warn(f'no tool of "{server}" matches {glob}; {hint}')
    for rule in rules:
        if not any(matching(name, [rule.tool]) for name in offered):
            raise UsageError(f'no tool of "{server}" matches {rule.tool}', hint)
        for name, tool in grant.pins.items():
            known = set(tool.get("inputSchema", {}).get("properties", {}))
            if matching(name, [rule.tool]) and not {rule.argument, rule.argument.partition(".")[0]} & known:
                events.warn(f'{name} lists no argument "{rule.argument}", and is refused without it')


@on_client("on_own_stub")
def revoke(name: str | None, server: str, tools: Sequence[str] = ()) -> None:
    """End the grant, or only that of some tools. It holds for the next call, also on an open connection."""
    sandbox = store.require_reserved(name)
    if (present := load_grants(sandbox).get(server)) is None:
        raise NotFoundError(
            f'"{server}" is not granted to sandbox "{sandbox.name}"', "`sbx mcp ls` shows grants"
        )
    for glob in tools:
        if not any(matching(each, [glob]) for each in present.pins):
            raise NotFoundError(f"no granted tool matches {glob}", f"`sbx mcp tools {server}` lists them")
    _revoke(sandbox, server, present, list(tools))


def _revoke(sandbox: SandboxRecord, server: str, present: McpGrant, tools: list[str]) -> None:
    with McpGrants.edit(grants_path(sandbox)) as stored:
        if tools and server in stored.grants:
            stored.grants[server].revoked_tools += tools
        else:
            stored.grants.pop(server, None)
    # In this order: a trail that cannot be written must not keep a grant alive.
    try:
        client.reload(sandbox)
    finally:
        note(sandbox, "grant", of="mcp", event="revoked", server=server, tools=tools or list(present.pins))


def revoke_everywhere(server: str) -> None:
    """Reaches every sandbox, even if one fails."""
    errors = []
    for sandbox in store.grantees():
        try:
            if present := load_grants(sandbox).get(server):
                _revoke(sandbox, server, present, [])
                events.notice(f'Sandbox "{sandbox.name}" has lost its grant of "{server}".')
        except SbxError as error:
            errors.append(error)
    if errors:
        raise errors[0]


@on_client("on_stub_if_any")
def list_tools(name: str | None, server: str) -> ToolListing:
    """Starts the server for a moment."""
    from sbx.provision.steps.mcp import offer_of

    config = require_server(server)
    sandbox = store.require_reserved(name) if name else store.lookup(name)
    present = _present(sandbox, server, config)
    offer = offer_of(server, config, sandbox, present)
    tools = {
        key: tool | {"status": tool_status(present, tool) if present else "not granted"}
        for key, tool in offer.tools.items()
    }
    return ToolListing(tools, list(pins.differences(present, present, offer)) if present else [])


@forwarded("mcp_grants.declassify", via="declassify")
def declassify(name: str | None) -> list[str]:
    """Let it send data out without approval again. Returns the sensitive servers that it had read from."""
    from sbx.policy import sensitive

    sandbox = store.require(name)
    if servers := sensitive.marked(sandbox):
        note(sandbox, "grant", of="mcp", event="declassified", servers=servers)
        sensitive.clear(sandbox)
        client.reload(sandbox)
    return list(servers)
