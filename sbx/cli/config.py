"""`init`, `trust`, `config`, `hook`, `context` and `serve`: the project's settings, and the user's."""

import contextlib
import json
import os
import subprocess
import sys
from typing import Annotated, Literal

import typer

from sbx import api
from sbx.base.errors import SbxError, UsageError
from sbx.base.text import one_line
from sbx.base.values import Flag
from sbx.cli import output
from sbx.cli.flags import Json, Only, Word, Yes, add_group
from sbx.config.settings import settings_path

app = typer.Typer()
group = typer.Typer(invoke_without_command=True)
app.add_typer(group, name="config", epilog="Example: sbx config set memory 8G")

Key = Annotated[str, Word("KEY", "The setting, such as cpus or network.ca_files.", "SETTING")]


@group.callback()
def config(ctx: typer.Context) -> None:
    """Read and change your settings. Comments in the file are kept."""
    if ctx.invoked_subcommand is None:
        list_settings()


@group.command("ls", epilog="Example: sbx config ls --json")
def list_settings(as_json: Json = False) -> None:
    """List every setting with its current value. Passwords in URLs are masked."""
    values = api.settings.list_all()
    if as_json:
        output.as_json(values)
    else:
        usual = {key: f"{json.dumps(value)} (default)" for key, value in api.settings.built_in().items()}
        given = {key: json.dumps(value) for key, value in values.items() if value not in (None, [], {})}
        output.table(("KEY", "VALUE"), [(key, given.get(key, usual.get(key))) for key in values])


@group.command(epilog="Example: sbx config get limits.idle_suspend")
def get(key: Key, as_json: Json = False) -> None:
    """Print one setting. A list is printed one item to a line."""
    value = api.settings.get(key)
    if as_json or isinstance(value, dict | bool):
        output.as_json(value)
    elif value is not None:
        for item in value if isinstance(value, list) else [value]:
            output.result(str(item))


@group.command("set", epilog="Example: sbx config set network.ca_files company-ca.pem")
def set_key(
    key: Key,
    values: Annotated[list[str], Word("VALUE", "The value. For a list, give several.")],
) -> None:
    """Change one setting. Where possible, it applies to running sandboxes at once."""
    api.settings.put(key, values)


@group.command(epilog="Example: sbx config unset memory")
def unset(key: Key) -> None:
    """Put one setting back to its default."""
    api.settings.unset(key)


@group.command(epilog="Example: sbx config path")
def path() -> None:
    """Print where config.toml is."""
    output.result(str(settings_path()))


@group.command(epilog="Example: EDITOR=nano sbx config edit")
def edit() -> None:
    """Open config.toml in your editor, and check it afterwards."""
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR")
    if not editor and not output.can_prompt():
        raise SbxError("there is no terminal for an editor", "use `sbx config set KEY VALUE`")
    command = ["/bin/sh", "-c", f'{editor or "vi"} "$1"', "sbx", str(settings_path())]
    if subprocess.run(command, cwd=settings_path().parent).returncode:
        raise SbxError(f"the editor `{editor or 'vi'}` failed", "set EDITOR to another")
    api.settings.reload()


hooks = add_group(
    app,
    "hook",
    "Run your own programs on the host when something happens to a sandbox.",
    "sbx hook add on-denial",
)

Event = Literal["before-start", "after-stop", "on-denial", "on-approval-request", "on-state-change"]


@hooks.command("ls", epilog="Example: sbx hook ls --json")
def list_hooks(as_json: Json = False) -> None:
    """List the events, and whether each has a working hook."""
    headings = ("EVENT", "HOOK", "RUNS")
    output.listing(api.hooks.list_all(), as_json, headings, lambda each: (each.event, each.state, each.runs))


@hooks.command("add", epilog="Example: sbx hook add before-start")
def add_hook(event: Annotated[Event, Word("EVENT", "When it runs.")]) -> None:
    """Copy a working example into your hooks folder, and print its path.

    A hook is any program, and gets its event as JSON on stdin. Delete the file to turn it off.
    """
    output.result(str(api.hooks.add_example(event)))


contexts = add_group(
    app, "context", "Choose the machine or cluster that sandboxes run on.", "sbx context use ssh://build-box"
)

Host = Annotated[str, Word("HOST", "A context or an address.", "CONTEXT")]


@contexts.command("add", epilog="Example: sbx context add box ssh://me@build-box")
def add_context(
    context: Annotated[str, Word("CONTEXT", "A name for it.", "NEW")],
    address: Annotated[str, Word("ADDRESS", "ssh://[USER@]HOST[:PORT] or k8s://CONTEXT/NAMESPACE.")],
) -> None:
    """Save a machine's or a cluster's address under a name."""
    api.remote.add(context, address)


@contexts.command(epilog="Example: sbx context use local")
def use(host: Host) -> None:
    """Run all later commands on this host. `sbx --host HOST` and SBX_HOST override it."""
    api.remote.use(host)


@contexts.command("ls", epilog="Example: sbx context ls --json")
def list_contexts(as_json: Json = False) -> None:
    """List the hosts, and the secrets that each may hold."""
    output.listing(
        api.remote.list_all(),
        as_json,
        ("", "CONTEXT", "ADDRESS", "SECRETS"),
        lambda each: ("*" if each.current else "", each.name, each.address, ", ".join(each.secrets) or None),
    )


@contexts.command(epilog="Example: sbx context rm box")
def rm(host: Host) -> None:
    """Forget a host, and take back its secrets, MCP servers and ports. Its sandboxes stay."""
    api.remote.remove(host)


@app.command(epilog="Example: sbx serve --stdio")
def serve(
    stdio: Annotated[bool, Flag("Talk over stdin and stdout. Required.")] = False,
) -> None:
    """Run commands for sbx on another machine. `sbx --host` starts this for you."""
    # With --stdio, `main` has served before typer is loaded.
    raise UsageError(
        "`sbx serve` is not meant to be run by hand", "on the other machine: sbx --host ssh://HOST run"
    )


@app.command(epilog="Example: sbx init claude")
def init(
    agent: Annotated[str | None, Word("AGENT", "The project's default agent.")] = None,
    force: Annotated[bool, Flag("Overwrite an existing sbx.toml.")] = False,
) -> None:
    """Write an sbx.toml that suits this project."""
    path = api.project.init(agent, force=force)
    output.notice(f"Wrote {path}. Edit it as you like; `sbx trust` then puts it into effect.")


@app.command(epilog="Example: sbx trust")
def trust(
    name: Only = None,
    yes: Yes = False,
    revoke: Annotated[bool, Flag("Stop using the file, and take back what it granted.")] = False,
) -> None:
    """Review what sbx.toml grants, and put it into effect.

    The repository and the agent can both edit that file, so sbx uses only the copy that you last trusted.
    With NAME, it is the file of that sandbox's project. It applies to all the sandboxes of the project.
    """
    if name:
        os.chdir(api.undo.project_of(name))
    if revoke:
        output.notice(f"{api.project.revoke()} has no effect now.")
        return
    review = api.project.review()
    _show(review)
    if not review.is_trusted:
        output.confirm("Trust this file?", answered=yes)
    api.project.trust(review)
    output.notice("It is already trusted." if review.is_trusted else "Trusted.")


def offer_trust() -> None:
    """Whatever the answer, the caller goes on. It warns if the file is still untrusted."""
    try:
        review = api.project.review()
    except SbxError as error:
        output.warn(f"{error.message}; {error.hint}")
        return
    with contextlib.redirect_stdout(sys.stderr):
        _show(review)
    if output.agrees("Trust this file?"):
        api.project.trust(review)


def _show(review: "api.project.ProjectReview") -> None:
    path, lines, earlier = str(review.path), review.effects, review.earlier

    def show(mark: str, marked: list[str]) -> None:
        for line in marked:
            output.result(f"{mark} {one_line(line, len(line))}")  # whole: the end of a command matters too

    output.result(f"{one_line(path)}:" if lines or earlier else f"{one_line(path)} sets nothing.")
    show(" ", [line for line in lines if earlier is None or line in earlier])
    if earlier is not None:
        same = set(lines) == set(earlier)
        output.result("Only its comments or order changed." if same else "Changed since you last trusted it:")
        show("-", [line for line in earlier if line not in lines])
        show("+", [line for line in lines if line not in earlier])
    if review.opens:
        output.result("On the network, this newly opens:")
        show(" ", review.opens)
    sys.stdout.flush()
