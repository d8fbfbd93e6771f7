"""`mcp import`."""

from typing import Annotated

import typer

from sbx import api
from sbx.cli import mcp_jail, output
from sbx.cli.flags import Json, Many, Yes

app = typer.Typer()

Replace = Annotated[
    bool, typer.Option("--replace", help="Replace a server of that name, and end its grants.")
]


@app.command("import", epilog="Example: sbx mcp import .vscode/mcp.json")
def import_servers(
    sources: Annotated[
        Many,
        typer.Argument(
            metavar="SOURCE",
            help="A settings file, or claude, codex, gemini, cursor or vscode. Default: all five.",
        ),
    ] = None,
    only: Annotated[Many, typer.Option(metavar="NAME", help="Only this server.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what was found.")] = False,
    jail: mcp_jail.Folders = None,
    no_jail: mcp_jail.NoJail = False,
    replace: Replace = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Import servers from the settings of agents and editors. No sandbox can use them until granted."""
    found = api.mcp_import.find(
        sources or [], only or [], replace=replace, jailed=not no_jail, folders=mcp_jail.folders(jail)
    )
    if as_json:
        output.as_json(list(map(_described, found)))
    for line in () if as_json else (line for each in found for line in _lines(each)):
        output.result(api.one_line(line, 100_000))
    if (usable := [each.name for each in found if each.server]) and not dry_run:
        how = "with all your rights" if no_jail else "as shown"
        output.confirm(f"Add {', '.join(usable)}? They run outside the sandbox, {how}.", answered=yes)
        api.mcp_import.add(found, replace=replace)
        output.notice("No sandbox can use them yet: sbx mcp grant NAME")


def _lines(found: "api.mcp_import.Found") -> list[str]:
    if not (server := found.server):
        return [f"{found.name}: skipped, {found.problem}", f"    from {found.source}"]
    details = [f"from {found.source}"]
    details += [f"with {key}={value}" for key, value in api.mcp_import.masked_settings(server).items()]
    details += [f"takes the value of {what}" for what in dict.fromkeys(found.reads)]
    details += [api.mcp_servers.exposure(server)] if server.command else []
    return [f"{found.name}: {server.target}", *(f"    {line}" for line in (*details, *found.notes))]


def _described(found: "api.mcp_import.Found") -> dict[str, object]:
    said: dict[str, object] = {"name": found.name, "source": found.source, "skipped": found.problem}
    if server := found.server:
        said |= {
            "url" if server.url else "command": server.target,
            "reads": found.reads,
            "notes": found.notes,
        }
        said["headers" if server.url else "env"] = api.mcp_import.masked_settings(server)
    return said
