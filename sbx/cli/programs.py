"""`exec`, `shell`, `attach`, `ps`, `logs` and `kill`."""

import shlex
import signal
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from sbx import api
from sbx.base.errors import UsageError
from sbx.base.text import visible
from sbx.base.values import Flag
from sbx.cli import flags, output, terminal
from sbx.cli.flags import Json, Name, Word
from sbx.sandbox.sessions import SessionInfo

app = typer.Typer()

User = Annotated[str, Flag("Run as this user.", "USER", "-u", name="--user")]
Vm = Annotated[bool, Flag("Run in the VM itself, not in the project's container.", name="--vm")]
Program = Annotated[
    flags.Many,
    Word("[NAME] [PROGRAM]", "The sandbox, and an id, agent or command from `sbx ps`.", "SANDBOX"),
]


class _NamedBeforeDashes(flags.Command):
    """`exec NAME -- COMMAND`. A first word that names no sandbox is the command, as in `exec ls -- -l`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else 0
        values = {word for each in self.params if not getattr(each, "is_flag", True) for word in each.opts}
        words = [at for at in range(end) if args[at][:1] != "-" and not (at and args[at - 1] in values)]
        if len(words) == 1 and args[words[0]] in api.listing.names():
            args = [*args[: words[0]], "--name", *args[words[0] :]]
        return super().parse_args(ctx, args)


@app.command(
    "exec",
    cls=_NamedBeforeDashes,
    context_settings={"allow_interspersed_args": False},
    epilog="Example: sbx exec -- npm test",
)
def execute(
    command: Annotated[list[str], Word("COMMAND", "The command and its arguments, after `--`.")],
    name: Name = None,
    tty: Annotated[
        bool | None,
        Flag(
            "Use a terminal. Default: if stdin, stdout and stderr are terminals.",
            short="-t/-T",
            name="--tty/--no-tty",
        ),
    ] = None,
    user: User = api.programs.USER,
    workdir: Annotated[str | None, Flag("The folder to run in.", "DIR", "-w")] = None,
    env: flags.Env = None,
    timeout: flags.Timeout = None,
    vm: Vm = False,
) -> int:
    """Run a command in the sandbox. A stopped or suspended sandbox is started first."""
    limit = float(timeout or 0) or None
    wanted = api.programs.Command(command, user, workdir, from_here=True, env=env or {}, timeout=limit, vm=vm)
    return terminal.run(name, wanted, terminal.on_terminal() if tty is None else tty).status


@app.command(epilog="Example: sbx shell -u root")
def shell(
    name: Name = None,
    user: User = api.programs.USER,
    vm: Vm = False,
) -> int:
    """Open a shell in the sandbox. Unlike `run`, this creates no sandbox and runs no set-up."""
    command = api.programs.Command(["bash", "--login"], user, from_here=True, vm=vm)
    return terminal.run(name, command, terminal.on_terminal()).status


def _program(words: flags.Many, name: str | None) -> tuple[str | None, str | None]:
    return flags.split(words, name, lambda word: api.programs.matching(name, word))


def show_summary(name: str | None, outcome: terminal.Outcome, since: float) -> None:
    for line in () if outcome.still_running else api.listing.end_run(name, since):
        output.notice(line)


@app.command(epilog="Example: sbx attach claude")
def attach(words: Program = None, name: Name = None) -> int:
    """Return to a running program, or see how one ended. The default is the latest."""
    name, wanted = _program(words, name)
    program = api.programs.choose(name, wanted)
    outcome = terminal.attach(name, program)
    show_summary(name, outcome, program.started)
    return outcome.status


def _lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        if len(rest) > 1 << 16:
            lines, rest = [*lines, rest], b""
        yield from lines
    yield from filter(None, [rest])


def plain_lines(pieces: Iterable[bytes]) -> Iterator[str]:
    from rich.ansi import AnsiDecoder

    for line in _lines(pieces):
        yield visible(AnsiDecoder().decode_line(line.rstrip(b"\r").decode(errors="replace")).plain)


@app.command(epilog="Example: sbx logs -f")
def logs(
    words: Program = None,
    name: Name = None,
    follow: Annotated[bool, Flag("Keep printing until it ends.", short="-f")] = False,
) -> None:
    """Print the output of a program that `sbx run -d` started. The default is the latest one.

    For the audit trail of requests, commands and approvals, see `sbx log`.
    """
    for line in plain_lines(api.programs.output(*_program(words, name), follow=follow)):
        print(line, flush=follow)


@app.command(epilog="Example: sbx kill npm")
def kill(
    words: Program = None,
    name: Name = None,
    sign: Annotated[
        str | None, Flag("Only send this signal, like HUP or 2.", "SIGNAL", "-s", name="--signal")
    ] = None,
) -> None:
    """End a program and its child processes. It gets SIGTERM, and is killed ten seconds later."""
    known = {key: each.value for each in signal.Signals for key in (each.name[3:], str(each.value))}
    number = None if sign is None else known.get(sign.upper().removeprefix("SIG"))
    if sign is not None and number is None:
        raise UsageError(f"{sign!r} is not a signal", "write it like TERM or 15")
    output.result(api.programs.kill(*_program(words, name), number).id)


def _state(program: SessionInfo) -> str:
    return "exited" if program.exit else "attached" if program.attached else "detached"


def _row(each: SessionInfo) -> tuple[object, ...]:
    state = _state(each) + (f" ({each.exit.status})" if each.exit else "")
    return each.id, state, each.user[:32], output.age(each.started or 0), shlex.join(each.argv)[:100]


@app.command(epilog="Example: sbx ps --json")
def ps(name: Name = None, as_json: Json = False) -> None:
    """List the programs that were started with `run` or `exec`."""
    found = api.programs.list_all(name)
    if as_json:
        return output.as_json([output.fields(each) | {"state": _state(each)} for each in found])
    return output.table(("ID", "STATE", "USER", "AGE", "COMMAND"), map(_row, found))
