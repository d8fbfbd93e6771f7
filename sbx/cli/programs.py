"""`exec`, `attach` and `ps`."""

import shlex
import time
from typing import Annotated, Any

import msgspec
import typer

from sbx.cli import attending, executing, flags, output
from sbx.cli.common import Json, Name
from sbx.cli.executing import USER
from sbx.control import client, messages
from sbx.errors import SbxError, UsageError
from sbx.state import store
from sbx.state.sandbox import Sandbox

app = typer.Typer()


@app.command(
    "exec", context_settings={"allow_interspersed_args": False}, epilog="Example: sbx exec -- npm test"
)
def execute(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    name: Name = None,
    tty: Annotated[
        bool | None,
        typer.Option(
            "--tty/--no-tty", "-t/-T", help="Use a terminal. The default: if all three streams are one."
        ),
    ] = None,
    user: Annotated[str, typer.Option("--user", "-u", metavar="USER", help="Run as this user.")] = USER,
    workdir: Annotated[str | None, typer.Option("--workdir", "-w", metavar="DIR", help="Start here.")] = None,
    env: flags.Env = None,
    timeout: flags.Timeout = None,
) -> int:
    """Run a command in the sandbox, waking it if need be."""
    return executing.execute(
        command, name, tty, user, workdir, flags.variables(env), flags.time_limit(timeout)
    )


def programs_of(sandbox: Sandbox) -> list[dict[str, Any]]:
    """Oldest first. A suspended sandbox is woken; a stopped one has none."""
    from sbx.control.status import state_of

    if state_of(sandbox) == "stopped":
        return []
    return list(msgspec.to_builtins(client.start_and_send(sandbox, messages.ListSessions())))


def _choose(sandbox: Sandbox, wanted: str | None) -> dict[str, Any]:
    found = programs_of(sandbox)
    if wanted is not None:
        found = [each for each in found if each["id"].startswith(wanted) or each["label"] == wanted]
        if not found:
            raise UsageError(f'there is no program "{wanted}" in "{sandbox.name}"', "`sbx ps` lists them")
    # Taking over another command's pipes would end that command.
    free = [each for each in found if each["terminal"] or not each["attached"]]
    if not free:
        raise SbxError(f'nothing in "{sandbox.name}" can be attached to', "`sbx run` starts a program")
    return max(
        free, key=lambda each: (not each["exit"], each["terminal"], not each["attached"], each["started"])
    )


@app.command(epilog="Example: sbx attach claude")
def attach(
    program: Annotated[
        str | None,
        typer.Argument(metavar="[PROGRAM]", help="An id or an agent from `sbx ps`. The default: the latest."),
    ] = None,
    name: Name = None,
) -> int:
    """Return to a running program, or see how one ended."""
    sandbox = store.require(name)
    chosen = _choose(sandbox, program)
    return attending.attend(sandbox, "attach", {"id": chosen["id"]}, chosen["terminal"]).status


def _state(program: dict[str, Any]) -> str:
    if program["exit"]:
        return "exited"
    return "attached" if program["attached"] else "detached"


@app.command(epilog="Example: sbx ps --json")
def ps(name: Name = None, as_json: Json = False) -> None:
    """List the programs that were started with `run` or `exec`."""
    from sbx.config.units import show_duration

    found: list[dict[str, Any]] = [
        each | {"state": _state(each)} for each in programs_of(store.require(name))
    ]
    if as_json:
        return output.as_json(found)
    rows = (
        (
            each["id"],
            each["state"] + (f" ({each['exit']['status']})" if each["exit"] else ""),
            each["user"][:32],
            show_duration(time.time() - (each["started"] or 0)),
            shlex.join(each["argv"])[:100],
        )
        for each in found
    )
    return output.table(("ID", "STATE", "USER", "AGE", "COMMAND"), rows)
