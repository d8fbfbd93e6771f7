"""`exec`, `attach` and `ps`."""

import shlex
from typing import Annotated

import typer

from sbx import api
from sbx.cli import flags, output
from sbx.cli.flags import Json, Name
from sbx.cli.terminal import relay

app = typer.Typer()


@app.command(
    "exec", context_settings={"allow_interspersed_args": False}, epilog="Example: sbx exec -- npm test"
)
def execute(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The command and its arguments, after `--`.")
    ],
    name: Name = None,
    tty: Annotated[
        bool | None,
        typer.Option(
            "--tty/--no-tty", "-t/-T", help="Use a terminal. The default: if all three streams are one."
        ),
    ] = None,
    user: Annotated[
        str, typer.Option("--user", "-u", metavar="USER", help="Run as this user.")
    ] = api.programs.USER,
    workdir: Annotated[str | None, typer.Option("--workdir", "-w", metavar="DIR", help="Start here.")] = None,
    env: flags.Env = None,
    timeout: flags.Timeout = None,
) -> int:
    """Run a command in the sandbox, starting or resuming it if need be."""
    wanted = api.programs.Command(
        command, user, workdir, from_here=True, env=flags.variables(env), timeout=flags.time_limit(timeout)
    )
    return relay.run(name, wanted, relay.on_terminal() if tty is None else tty).status


@app.command(epilog="Example: sbx attach claude")
def attach(
    program: Annotated[
        str | None,
        typer.Argument(metavar="PROGRAM", help="An id or an agent from `sbx ps`. The default: the latest."),
    ] = None,
    name: Name = None,
) -> int:
    """Return to a running program, or see how one ended."""
    return relay.attach(name, api.programs.choose(name, program)).status


def _state(program: api.programs.SessionInfo) -> str:
    return "exited" if program.exit else "attached" if program.attached else "detached"


@app.command(epilog="Example: sbx ps --json")
def ps(name: Name = None, as_json: Json = False) -> None:
    """List the programs that were started with `run` or `exec`."""
    found = api.programs.list_all(name)
    if as_json:
        return output.as_json([output.fields(each) | {"state": _state(each)} for each in found])
    rows = (
        (
            each.id,
            _state(each) + (f" ({each.exit.status})" if each.exit else ""),
            each.user[:32],
            output.age(each.started or 0),
            shlex.join(each.argv)[:100],
        )
        for each in found
    )
    return output.table(("ID", "STATE", "USER", "AGE", "COMMAND"), rows)
