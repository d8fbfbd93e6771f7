"""`sbx mcp grant`, `revoke`, `tools` and `declassify`: what one sandbox may do with a server."""

import os
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sbx import api
from sbx.cli import output
from sbx.cli.flags import Json, Many, Name, Server, Yes, comma_separated

if TYPE_CHECKING:
    from sbx.api.mcp_grants import GrantProposal

app = typer.Typer()


@app.command(epilog="Example: sbx mcp grant files --tool 'read_*' --ask-tool write_file")
def grant(
    server_name: Server,
    tool: Annotated[Many, typer.Option(metavar="GLOB", help="Tools that it may call.")] = None,
    ask_tool: Annotated[
        Many, typer.Option(metavar="GLOB", help="Tools whose every call needs approval.")
    ] = None,
    resource: Annotated[
        Many, typer.Option(metavar="GLOB", help="Resources that it may read, by URI.")
    ] = None,
    prompt: Annotated[Many, typer.Option(metavar="GLOB", help="Prompts that it may get.")] = None,
    arg: Annotated[
        Many, typer.Option(metavar="[TOOL:]ARG=VALUE", help="The argument must have this value.")
    ] = None,
    arg_glob: Annotated[
        Many, typer.Option(metavar="[TOOL:]ARG=GLOB", help="The argument must match this glob.")
    ] = None,
    arg_under: Annotated[
        Many, typer.Option(metavar="[TOOL:]ARG=DIR", help="The argument must be a path in this folder.")
    ] = None,
    sensitive: Annotated[
        bool | None,
        typer.Option(help="After the sandbox reads from this server, sending data needs approval."),
    ] = None,
    sampling: Annotated[
        bool | None, typer.Option(help="The server may send prompts to the agent's model.")
    ] = None,
    elicitation: Annotated[
        bool | None, typer.Option(help="The server may ask questions through the agent.")
    ] = None,
    name: Name = None,
    yes: Yes = False,
) -> None:
    """Let a sandbox use a server.

    Name the tools, resources and prompts to allow. If you name none, it gets all that the server has now.

    Run it again to review new and changed tools. Globs and argument rules that you give then replace the
    earlier ones, and the rest of the grant stays.
    """
    proposal = api.mcp_grants.propose(
        name,
        server_name,
        tools=comma_separated(tool),
        ask_tools=comma_separated(ask_tool),
        resources=resource or [],
        prompts=comma_separated(prompt),
        arguments=[*_rules("equals", arg), *_rules("glob", arg_glob), *_rules("under", arg_under)],
        sensitive=sensitive,
        sampling=sampling,
        elicitation=elicitation,
    )
    if proposal.differences:
        output.notice("\n".join(proposal.differences))
        output.confirm("Accept these?", answered=yes)
    api.mcp_grants.accept(proposal)
    _report(proposal)


def _rules(test: Literal["equals", "glob", "under"], texts: Many) -> "list[api.mcp_grants.ArgumentRule]":
    rules = []
    for text in texts or ():
        subject, has_value, value = text.partition("=")
        tool, _, argument = subject.rpartition(":")
        if not has_value or not argument:
            raise api.UsageError(
                f"{text!r} is not a rule on an argument", "write it like write_file:path=VALUE"
            )
        if test == "under":
            folder, value = value, os.path.realpath(os.path.expanduser(value))
            if not folder or not os.path.isdir(value):
                raise api.UsageError(f"{folder!r} is not a folder", "name one on this host")
        rules.append(api.mcp_grants.ArgumentRule(tool or "*", argument, test, value))
    return rules


def _report(accepted: "GrantProposal") -> None:
    grant = accepted.grant
    output.result(f'Sandbox "{accepted.sandbox}" may use {accepted.url}')
    switches = [switch for switch in ("sensitive", "sampling", "elicitation") if getattr(grant, switch)]
    for label, values in (
        ("tools", accepted.tools("allowed")),
        ("with approval", accepted.tools("asks")),
        ("resources", grant.resources),
        ("prompts", grant.prompts),
        ("arguments", list(map(str, grant.arguments))),
        ("also", switches),
    ):
        if values:
            output.result(f"  {label}: {' '.join(', '.join(values).split())}")


@app.command(epilog="Example: sbx mcp revoke files --tool write_file")
def revoke(
    server_name: Server,
    tool: Annotated[Many, typer.Option(metavar="GLOB", help="Only these tools.")] = None,
    name: Name = None,
) -> None:
    """Stop a sandbox from using a server. It applies from the next call, even on an open connection."""
    api.mcp_grants.revoke(name, server_name, comma_separated(tool))


@app.command(epilog="Example: sbx mcp tools files")
def tools(server_name: Server, name: Name = None, as_json: Json = False) -> None:
    """List a server's tools, and whether the sandbox may call each. This starts the server briefly."""
    found = api.mcp_grants.list_tools(name, server_name)
    if as_json:
        output.as_json(list(found.tools.values()))
        return
    rows = [
        (key, tool["status"], " ".join(str(tool.get("description") or "").split())[:80] or None)
        for key, tool in found.tools.items()
    ]
    output.table(("TOOL", "STATUS", "DESCRIPTION"), rows)
    if found.differences:
        output.result("\n" + "\n".join(found.differences))
        output.notice(f"These are withheld. To accept them: sbx mcp grant {server_name}")


@app.command(epilog="Example: sbx mcp declassify")
def declassify(name: Name = None) -> None:
    """Let a sandbox that has read sensitive data send data out again. It may still hold that data."""
    servers, sandbox = api.mcp_grants.declassify(name), api.sandboxes.info(name).name
    if servers:
        output.notice(
            f'Sandbox "{sandbox}" may again send out, unasked, what it read from {", ".join(servers)}.'
        )
    else:
        output.notice(f'Sandbox "{sandbox}" has read from no sensitive server.')
