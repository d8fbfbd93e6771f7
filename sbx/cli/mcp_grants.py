"""`sbx mcp grant`, `revoke`, `tools` and `declassify`: what one sandbox may do with a server."""

import os
from typing import Annotated, Literal

import typer
from msgspec.structs import replace

from sbx.cli import output
from sbx.cli.common import Json, Name, Yes
from sbx.cli.setup.mcp import offer_of, save_grant
from sbx.control import client
from sbx.errors import SbxError, UsageError
from sbx.mcp.grants import HOST, ArgumentRule, McpGrant, load_grants
from sbx.mcp.servers import ServerConfig, load_servers, require_server
from sbx.state import store
from sbx.state.sandbox import Sandbox

app = typer.Typer()


def server_names(incomplete: str) -> list[str]:
    return [name for name in load_servers() if name.startswith(incomplete)]


ServerName = Annotated[str, typer.Argument(metavar="SERVER", autocompletion=server_names)]
Texts = list[str] | None


def _present(sandbox: Sandbox | None, name: str, server: ServerConfig) -> McpGrant | None:
    grant = load_grants(sandbox).get(name) if sandbox else None
    return grant if grant and grant.server == server.id else None


@app.command(epilog="Example: sbx mcp grant files --tool 'read_*' --ask-tool write_file")
def grant(
    server_name: ServerName,
    tool: Annotated[Texts, typer.Option(metavar="GLOB", help="Tools that it may call.")] = None,
    ask_tool: Annotated[
        Texts, typer.Option(metavar="GLOB", help="Tools whose every call needs approval.")
    ] = None,
    resource: Annotated[
        Texts, typer.Option(metavar="GLOB", help="Resources that it may read, by URI.")
    ] = None,
    prompt: Annotated[Texts, typer.Option(metavar="GLOB", help="Prompts that it may get.")] = None,
    arg: Annotated[Texts, typer.Option(metavar="[TOOL:]ARG=VALUE", help="The argument must be this.")] = None,
    arg_glob: Annotated[Texts, typer.Option(metavar="[TOOL:]ARG=GLOB", help="It must match this.")] = None,
    arg_under: Annotated[
        Texts, typer.Option(metavar="[TOOL:]ARG=DIR", help="It must be a path under this.")
    ] = None,
    sensitive: Annotated[
        bool | None, typer.Option(help="Once it has read from this server, what it sends out needs approval.")
    ] = None,
    sampling: Annotated[
        bool | None, typer.Option(help="The server may put prompts to the agent's model.")
    ] = None,
    elicitation: Annotated[
        bool | None, typer.Option(help="The server may ask questions through the agent.")
    ] = None,
    name: Name = None,
    yes: Yes = False,
) -> None:
    """Let a sandbox use a server: the tools, resources and prompts named, or else all that it has now.

    Granting again shows new and changed tools and asks to accept them. Globs or argument rules that are given
    then replace the earlier ones; everything else stays.
    """
    from sbx.mcp import pins

    server = require_server(server_name)
    rules = [*_rules("equals", arg), *_rules("glob", arg_glob), *_rules("under", arg_under)]
    sandbox = store.reserve(name)
    before = _present(sandbox, server_name, server)
    after = (
        replace(before) if before else McpGrant(server=server.id, tools=["*"], resources=["*"], prompts=["*"])
    )
    if tool or ask_tool or resource or prompt:
        after = replace(after, tools=_globs(tool), ask_tools=_globs(ask_tool), approved=[], revoked_tools=[])
        after = replace(after, resources=resource or [], prompts=_globs(prompt))
    switches = {"sensitive": sensitive, "sampling": sampling, "elicitation": elicitation}
    after = replace(
        after, arguments=rules or after.arguments, **{k: v for k, v in switches.items() if v is not None}
    )
    offer = offer_of(server_name, server, sandbox, after)
    pins.pin(after, offer)
    _check_names(after, list(offer.tools), server_name, rules)
    if before and (lines := list(pins.differences(before, after, offer))):
        output.notice("\n".join(lines))
        output.confirm("Accept these?", answered=yes)
    save_grant(sandbox, server_name, after)
    client.reload(sandbox)
    _report(sandbox, server_name, after)


def _globs(texts: Texts) -> list[str]:
    return [glob.strip() for text in texts or () for glob in text.split(",") if glob.strip()]


def _rules(test: Literal["equals", "glob", "under"], texts: Texts) -> list[ArgumentRule]:
    rules = []
    for text in texts or ():
        subject, has_value, value = text.partition("=")
        tool, _, argument = subject.rpartition(":")
        if not has_value or not argument:
            raise UsageError(f"{text!r} is not a rule on an argument", "write it like write_file:path=VALUE")
        if test == "under":
            folder, value = value, os.path.realpath(os.path.expanduser(value))
            if not folder or not os.path.isdir(value):
                raise UsageError(f"{folder!r} is not a folder", "name one on this host")
        rules.append(ArgumentRule(tool or "*", argument, test, value))
    return rules


def _check_names(grant: McpGrant, offered: list[str], server: str, rules: list[ArgumentRule]) -> None:
    """A misspelt restriction would restrict nothing, so it is an error. A misspelt permission is harmless."""
    from sbx.mcp.decision import matching

    hint = f"`sbx mcp tools {server}` lists them"
    for glob in (*grant.tools, *grant.ask_tools):
        if glob != "*" and not any(matching(name, [glob]) for name in offered):
            if glob in grant.ask_tools:
                raise UsageError(f'no tool of "{server}" matches {glob}', hint)
            output.warn(f'no tool of "{server}" matches {glob}; {hint}')
    for rule in rules:
        if not any(matching(name, [rule.tool]) for name in offered):
            raise UsageError(f'no tool of "{server}" matches {rule.tool}', hint)
        for name, tool in grant.pins.items():
            known = tool.get("inputSchema", {}).get("properties", {})
            if matching(name, [rule.tool]) and not {rule.argument, rule.argument.partition(".")[0]} & set(
                known
            ):
                output.warn(f'{name} lists no argument "{rule.argument}", and is refused without it')


def _report(sandbox: Sandbox, name: str, grant: McpGrant) -> None:
    from sbx.mcp.decision import tool_status

    def tools(state: str) -> list[str]:
        return [tool for tool, definition in grant.pins.items() if tool_status(grant, definition) == state]

    output.result(f'Sandbox "{sandbox.name}" may use http://{HOST}/{name}')
    switches = [switch for switch in ("sensitive", "sampling", "elicitation") if getattr(grant, switch)]
    for label, values in (
        ("tools", tools("allowed")),
        ("with approval", tools("asks")),
        ("resources", grant.resources),
        ("prompts", grant.prompts),
        ("arguments", list(map(str, grant.arguments))),
        ("also", switches),
    ):
        if values:
            output.result(f"  {label}: {' '.join(', '.join(values).split())}")


@app.command(epilog="Example: sbx mcp revoke files --tool write_file")
def revoke(
    server_name: ServerName,
    tool: Annotated[Texts, typer.Option(metavar="GLOB", help="Only these tools.")] = None,
    name: Name = None,
) -> None:
    """End a grant. It holds for the next call, also on a connection that is open."""
    from sbx.mcp.decision import matching

    sandbox = store.lookup(name) or store.require(name)
    present = load_grants(sandbox).get(server_name)
    if present is None:
        raise SbxError(
            f'"{server_name}" is not granted to sandbox "{sandbox.name}"', "`sbx mcp ls` shows grants"
        )
    for glob in _globs(tool):
        if not any(matching(each, [glob]) for each in present.pins):
            raise SbxError(f"no granted tool matches {glob}", f"`sbx mcp tools {server_name}` lists them")
    _revoke(sandbox, server_name, present, _globs(tool))


def _revoke(sandbox: Sandbox, name: str, present: McpGrant, tools: list[str]) -> None:
    from sbx.audit.log import note
    from sbx.mcp.grants import McpGrants, grants_path

    with McpGrants.edit(grants_path(sandbox)) as stored:
        if tools and name in stored.grants:
            stored.grants[name].revoked_tools += tools
        else:
            stored.grants.pop(name, None)
    # In this order: a trail that cannot be written must not keep a grant alive.
    try:
        client.reload(sandbox)
    finally:
        note(sandbox, "grant", of="mcp", event="revoked", server=name, tools=tools or list(present.pins))


def revoke_everywhere(name: str) -> None:
    """Reaches every sandbox, even if one fails."""
    errors = []
    for sandbox in store.scan()[0]:
        try:
            if present := load_grants(sandbox).get(name):
                _revoke(sandbox, name, present, [])
                output.notice(f'Sandbox "{sandbox.name}" has lost its grant of "{name}".')
        except SbxError as error:
            errors.append(error)
    if errors:
        raise errors[0]


@app.command(epilog="Example: sbx mcp tools files")
def tools(server_name: ServerName, name: Name = None, as_json: Json = False) -> None:
    """Start a server for a moment, and list its tools with what the sandbox may do with each."""
    from sbx.mcp import pins
    from sbx.mcp.decision import tool_status

    server = require_server(server_name)
    sandbox = store.lookup(name) or (store.require(name) if name else None)
    present = _present(sandbox, server_name, server)
    offer = offer_of(server_name, server, sandbox, present)
    states = {
        key: tool_status(present, tool) if present else "not granted" for key, tool in offer.tools.items()
    }
    if as_json:
        output.as_json([tool | {"status": states[key]} for key, tool in offer.tools.items()])
        return
    rows = [
        (key, states[key], " ".join(str(tool.get("description") or "").split())[:80] or None)
        for key, tool in offer.tools.items()
    ]
    output.table(("TOOL", "STATUS", "DESCRIPTION"), rows)
    if present and (lines := list(pins.differences(present, present, offer))):
        output.result("\n" + "\n".join(lines))
        output.notice(f"These are withheld. To accept them: sbx mcp grant {server_name}")


@app.command(epilog="Example: sbx mcp declassify")
def declassify(name: Name = None) -> None:
    """Lift the mark of a sandbox that has read sensitive data. It may still hold that data."""
    from sbx.audit.log import note
    from sbx.policy import sensitive

    sandbox = store.require(name)
    if not (servers := sensitive.marked(sandbox)):
        output.notice(f'Sandbox "{sandbox.name}" has read from no sensitive server.')
        return
    note(sandbox, "grant", of="mcp", event="declassified", servers=servers)
    sensitive.clear(sandbox)
    client.reload(sandbox)
    output.notice(
        f'Sandbox "{sandbox.name}" may again send out, unasked, what it read from {", ".join(servers)}.'
    )
