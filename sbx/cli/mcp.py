"""`mcp`: the servers that the user has, and what each sandbox may do with them."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sbx import api
from sbx.base.errors import UsageError
from sbx.base.text import one_line
from sbx.base.values import Flag
from sbx.cli import log, output
from sbx.cli.flags import Json, Many, Name, Server, Word, Yes, add_group, comma_separated

if TYPE_CHECKING:
    from sbx.mcp.grants import ArgumentRule
    from sbx.mcp.operations import GrantProposal, ImportPreview, ServerInfo
    from sbx.mcp.servers import Folder

app = typer.Typer()
group = add_group(
    app, "mcp", "Let a sandbox use MCP servers that run on the host.", "sbx mcp grant files --tool 'read_*'"
)


Folders = Annotated[
    list[str] | None,
    Flag(
        "Let the server see only these folders. Default: the project, and the paths it is given.",
        "DIR[:ro]",
        name="--jail",
    ),
]
NoJail = Annotated[bool, Flag("Run it with all your rights. It can then read your keys.", name="--no-jail")]
Network = Annotated[
    bool | None,
    Flag(
        "Whether its jail has the network. Default: yes, unless it is given a sandbox's folder.",
        name="--network/--no-network",
    ),
]
HostPorts = Annotated[
    list[int] | None, Flag("Let the server reach this TCP port on localhost.", "PORT", name="--host-port")
]
Replace = Annotated[bool, Flag("Replace a server of that name, and end its grants.", name="--replace")]


def _folders(texts: list[str] | None) -> "list[Folder]":
    return [api.mcp.parse_folder(text) for text in texts or ()]


@group.callback()
def _before_each_command() -> None:
    api.mcp.announce_upgrade()


@group.command(epilog="Example: sbx mcp add files -- npx -y @modelcontextprotocol/server-filesystem ~/notes")
def add(
    name: Annotated[str, Word("NAME", "What to call it.")],
    command: Annotated[Many, Word("COMMAND", "The command that starts it, after `--`.")] = None,
    url: Annotated[str | None, Flag("A remote server, instead of a command.", "URL")] = None,
    env: Annotated[Many, Flag("Set a variable for the server.", "K[=V]", "-e")] = None,
    secret: Annotated[
        Many,
        Flag(
            "Pass a stored secret in a variable. With --url: as a bearer token, or as HEADER=NAME.",
            "[VAR=]NAME",
        ),
    ] = None,
    header: Annotated[Many, Flag("A header, with --url.", "K=V")] = None,
    sse: Annotated[bool, Flag("The URL speaks the older HTTP+SSE transport.")] = False,
    jail: Folders = None,
    no_jail: NoJail = False,
    network: Network = None,
    host_port: HostPorts = None,
    replace: Replace = False,
) -> None:
    """Add a server. A local one runs on the host, in a jail. No sandbox can use it until it is granted."""
    from sbx.mcp.servers import ServerConfig

    server = ServerConfig(
        command=command or [],
        url=url,
        sse=sse,
        env=dict(map(_variable, env or ())),
        headers=dict(map(_header, header or ())),
        secrets=dict(api.mcp.parse_secret(text, remote=url is not None) for text in secret or ()),
        jailed=not no_jail,
        folders=_folders(jail),
        network=network,
        host_ports=host_port or [],
    )
    api.mcp.add(name, server, replace=replace)
    output.notice(f"No sandbox can use it yet: sbx mcp grant {name}")


def _variable(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not has_value and key not in os.environ:
        raise UsageError(f"the variable {key} is not set", f"write --env {key}=VALUE")
    return key, value if has_value else os.environ[key]


def _header(text: str) -> tuple[str, str]:
    marks = [at for at in (text.find("="), text.find(":")) if at >= 0]
    if not marks:
        raise UsageError("a header needs a name and a value", "write it like --header X-Team=shop")
    return text[: min(marks)].strip(), text[min(marks) + 1 :].strip()


@group.command(epilog="Example: sbx mcp rm files")
def rm(servers: Annotated[list[str], Word("SERVER", "The servers.")]) -> None:
    """Remove servers, and end their grants in every sandbox."""
    api.mcp.remove(servers)


@group.command(epilog="Example: sbx mcp ls --json")
def ls(as_json: Json = False) -> None:
    """List the servers, and the sandboxes that they are granted to."""
    headings = ("NAME", "RUNS", "GRANTED TO", "COMMAND OR URL")
    empty = "No MCP servers. `sbx mcp add` or `sbx mcp import` adds one."
    output.listing(api.mcp.list_all(), as_json, headings, _row, empty, _record)


def _row(server: "ServerInfo") -> tuple[object, ...]:
    if server.remote:
        place = "remote, logged in" if server.oauth else "remote"
    elif server.jail:
        place = "jail" if server.jail.network else "jail, offline"
    else:
        place = "host"
    return server.name, place, ",".join(server.granted) or None, server.target


def _record(server: "ServerInfo") -> dict[str, Any]:
    keys = ("env", "headers", "secrets", "jail", "granted", "oauth", "only_tools", "hidden_tools")
    record = {"name": server.name, "url" if server.remote else "command": server.target}
    jail = server.jail._asdict() | {"project": server.has_project} if server.jail else None
    return record | output.fields(server, *keys) | {"jail": jail}


@group.command("set", epilog="Example: sbx mcp set db --host-port 5432")
def set_jail(
    server: Server,
    jail: Folders = None,
    no_jail: NoJail = False,
    network: Network = None,
    host_port: HostPorts = None,
    reset: Annotated[bool, Flag("Start from the default jail.")] = False,
) -> None:
    """Change a server's jail. Each flag replaces its earlier values, and the grants stay."""
    if not (jail or no_jail or network is not None or host_port or reset):
        raise UsageError("nothing to change", "give --jail, --host-port, --network, --no-jail or --reset")
    api.mcp.set_jail(
        server,
        jailed=not no_jail,
        folders=_folders(jail) or None,
        network=network,
        host_ports=host_port or None,
        reset=reset,
    )


@group.command("import", epilog="Example: sbx mcp import .vscode/mcp.json")
def import_servers(
    sources: Annotated[
        Many,
        Word("SOURCE", "A settings file, or claude, codex, gemini, cursor or vscode. Default: all five."),
    ] = None,
    only: Annotated[Many, Flag("Only this server.", "NAME")] = None,
    dry_run: Annotated[bool, Flag("Only show what was found.")] = False,
    jail: Folders = None,
    no_jail: NoJail = False,
    replace: Replace = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Import servers from the settings of agents and editors. No sandbox can use them until granted."""

    def accepts(found: "list[ImportPreview]") -> bool:
        if as_json:
            output.as_json(list(map(_described, found)))
        for line in () if as_json else (line for each in found for line in _lines(each)):
            output.result(one_line(line, 100_000))
        if dry_run or not (usable := [each.name for each in found if each.target]):
            return False
        how = "with all your rights" if no_jail else "as shown"
        output.confirm(f"Add {', '.join(usable)}? They run outside the sandbox, {how}.", answered=yes)
        return True

    if api.mcp.import_servers(
        sources or [], only or [], accepts, replace=replace, jailed=not no_jail, folders=_folders(jail)
    ):
        output.notice("No sandbox can use them yet: sbx mcp grant NAME")


def _lines(found: "ImportPreview") -> list[str]:
    if not found.target:
        return [f"{found.name}: skipped, {found.problem}", f"    from {found.source}"]
    details = [f"from {found.source}"]
    details += [f"with {key}={value}" for key, value in found.settings.items()]
    details += [f"takes the value of {what}" for what in dict.fromkeys(found.reads)]
    details += [] if found.remote else [found.exposure]
    return [f"{found.name}: {found.target}", *(f"    {line}" for line in (*details, *found.notes))]


def _described(found: "ImportPreview") -> dict[str, object]:
    said: dict[str, object] = {"name": found.name, "source": found.source, "skipped": found.problem}
    if found.target:
        target, settings = ("url", "headers") if found.remote else ("command", "env")
        said |= {target: found.target, "reads": found.reads, "notes": found.notes, settings: found.settings}
    return said


@group.command(epilog="Example: sbx mcp login linear")
def login(
    server: Server,
    scope: Annotated[Many, Flag("An OAuth scope. Default: those that the server suggests.", "SCOPE")] = None,
    client_id: Annotated[
        str | None, Flag("A client that you registered, or the URL of its metadata.", "ID")
    ] = None,
    client_secret: Annotated[
        str | None, Flag("The stored secret that holds the client secret.", "NAME")
    ] = None,
    private_key: Annotated[
        Path | None, Flag("The client's PEM key, instead of a client secret.", "FILE")
    ] = None,
    issuer: Annotated[
        str | None, Flag("The client's authorization server. Default: the one the server names.", "URL")
    ] = None,
    lax_issuer: Annotated[
        bool, Flag("Accept metadata that names another issuer, as some old servers do.")
    ] = False,
    callback_port: Annotated[
        int | None,
        typer.Option(metavar="PORT", min=1, max=65535, help="Redirect to http://localhost:PORT/callback."),
    ] = None,
    machine: Annotated[bool, Flag("Log in as the client itself, with no browser.")] = False,
) -> None:
    """Log in to a remote server with OAuth. The tokens stay on the host, and all sandboxes share them."""
    from sbx.mcp.servers import OAuthClient

    client = OAuthClient(
        scopes=[word for each in scope or () for word in each.split()],
        client_id=client_id,
        client_secret=client_secret,
        private_key=str(private_key.expanduser().absolute()) if private_key else None,
        issuer=issuer,
        lax_issuer=lax_issuer,
        callback_port=callback_port,
        machine=machine,
    )
    api.mcp.login(server, client)
    output.notice(f'Logged in to "{server}".')


@group.command(epilog="Example: sbx mcp logout linear")
def logout(server: Server) -> None:
    """Delete a server's tokens, and ask it to revoke them. Its grants stay."""
    api.mcp.logout(server)


@group.command(epilog="Example: sbx mcp grant files --tool 'read_*' --ask-tool write_file")
def grant(
    server_name: Server,
    tool: Annotated[Many, Flag("Tools that it may call.", "GLOB")] = None,
    ask_tool: Annotated[Many, Flag("Tools whose every call needs approval.", "GLOB")] = None,
    resource: Annotated[Many, Flag("Resources that it may read, by URI.", "GLOB")] = None,
    prompt: Annotated[Many, Flag("Prompts that it may get.", "GLOB")] = None,
    arg: Annotated[Many, Flag("The argument must have this value.", "[TOOL:]ARG=VALUE")] = None,
    arg_glob: Annotated[Many, Flag("The argument must match this glob.", "[TOOL:]ARG=GLOB")] = None,
    arg_under: Annotated[Many, Flag("The argument must be a path in this folder.", "[TOOL:]ARG=DIR")] = None,
    sensitive: Annotated[
        bool | None,
        Flag(
            "After the sandbox reads from this server, sending data needs approval.",
            name="--sensitive/--no-sensitive",
        ),
    ] = None,
    sampling: Annotated[
        bool | None,
        Flag("The server may send prompts to the agent's model.", name="--sampling/--no-sampling"),
    ] = None,
    elicitation: Annotated[
        bool | None,
        Flag("The server may ask questions through the agent.", name="--elicitation/--no-elicitation"),
    ] = None,
    name: Name = None,
    yes: Yes = False,
) -> None:
    """Let a sandbox use a server.

    Name the tools, resources and prompts to allow. If you name none, it gets all that the server has now.

    Run it again to review new and changed tools. Globs and argument rules that you give then replace the
    earlier ones, and the rest of the grant stays.
    """
    proposal = api.mcp.propose_grant(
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
    api.mcp.accept_grant(proposal)
    _report(proposal)


def _rules(test: Literal["equals", "glob", "under"], texts: Many) -> "list[ArgumentRule]":
    from sbx.mcp.grants import ArgumentRule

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


@group.command(epilog="Example: sbx mcp revoke files --tool write_file")
def revoke(
    server_name: Server,
    tool: Annotated[Many, Flag("Only these tools.", "GLOB")] = None,
    name: Name = None,
) -> None:
    """Stop a sandbox from using a server. It applies from the next call, even on an open connection."""
    api.mcp.revoke(name, server_name, comma_separated(tool))


@group.command(epilog="Example: sbx mcp tools files")
def tools(server_name: Server, name: Name = None, as_json: Json = False) -> None:
    """List a server's tools, and whether the sandbox may call each. This starts the server briefly."""
    found = api.mcp.list_tools(name, server_name)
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


@group.command(epilog="Example: sbx mcp declassify")
def declassify(name: Name = None) -> None:
    """Let a sandbox that has read sensitive data send data out again. It may still hold that data."""
    servers, sandbox = api.mcp.declassify(name), api.listing.info(name).name
    if servers:
        output.notice(f'Sandbox "{sandbox}" no longer needs approval to send data from {", ".join(servers)}.')
    else:
        output.notice(f'Sandbox "{sandbox}" has read from no sensitive server.')


def _arguments(words: list[str]) -> dict[str, Any]:
    found = {}
    for word in words:
        key, given, value = word.partition("=")
        if not (given and key.rstrip(":")):
            raise UsageError(f"{word!r} is not an argument", "write KEY=TEXT, or KEY:=JSON")
        try:
            found[key.removesuffix(":")] = json.loads(value) if key.endswith(":") else value
        except (ValueError, RecursionError):
            raise UsageError(
                f"the value of {key[:-1]} is not JSON", f"for text, write {key[:-1]}=..."
            ) from None
    return found


@group.command(epilog="Example: sbx mcp call files read_file path=notes.md head:=10")
def call(
    server: Server,
    tool: Annotated[str, Word("TOOL", "The tool.")],
    words: Annotated[Many, Word("ARG", "KEY=TEXT, or KEY:=JSON for other values.")] = None,
    name: Name = None,
    as_json: Json = False,
) -> int:
    """Call a tool from inside the sandbox, with the agent's grants."""
    result = api.mcp.call_tool(name, server, tool, _arguments(words or []))
    content = result.get("content")
    if as_json or not (content and isinstance(content, list)):
        output.as_json(result)
    else:
        for part in content:
            text = part.get("text") if isinstance(part, dict) else None
            output.result(text if isinstance(text, str) else json.dumps(part))
    return int(result.get("isError") is True)


group.command("log", epilog="Example: sbx mcp log files --denied --since 1h")(log.mcp_log)
