"""The entry point, and the one place that turns an error into a message and an exit status."""

import gc
import io
import os
import signal
import sys
from typing import NoReturn

from sbx import api
from sbx.base.errors import UsageError, explain
from sbx.base.events import listening
from sbx.cli import output
from sbx.version import __version__

# These pass on a program's status, so sbx's own failures need a number that programs rarely use.
_PASS_STATUS = ("run", "exec", "attach", "shell")
_BEFORE_COMMAND = {"-n": "SBX_NAME", "--name": "SBX_NAME", "--host": "SBX_HOST"}
# Those whose `-n` is `flags.Only`.
_IGNORE_VARIABLE = ("ls", "df", "top", "trust")


class _Signalled(KeyboardInterrupt):
    """A closed terminal or a `kill` gets the same clean-up as Ctrl-C."""


def _interrupt(number: int, _: object) -> NoReturn:
    signal.signal(number, lambda *_: None)  # a closing terminal sends two
    raise _Signalled(number)


def main() -> NoReturn:
    # Most of a short command's time goes into imports. They make next to no garbage, so looking for it
    # then, and again at exit, is wasted.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that cannot spell a name
    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    status = dispatch(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def dispatch(args: list[str]) -> int:
    """Run one command line, and return its exit status."""
    args = _command_words(args)
    try:
        with listening(output.event):
            status = _perform(args)
        sys.stdout.flush()
    except _Signalled as signalled:
        signal.signal(signalled.args[0], signal.SIG_DFL)
        signal.raise_signal(signalled.args[0])
        raise
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except Exception as error:
        status = _fail(error, args[0] if args else None)
    return status if isinstance(status, int) else 0


def _command_words(args: list[str]) -> list[str]:
    """The arguments from the command's name on. A sandbox or host named before it becomes a variable."""
    flag, equals, value = args[0].partition("=") if args else ("", "", "")
    rest = args[1:] if equals else args[2:]
    if flag not in _BEFORE_COMMAND or not rest:
        return args
    os.environ[_BEFORE_COMMAND[flag]] = value = value if equals else args[1]
    command, *rest = _command_words(rest)
    repeated = [flag, value] if flag != "--host" and command in _IGNORE_VARIABLE else []
    return [command, *repeated, *rest]


def _perform(args: list[str]) -> object:
    match args:
        # Scripts call `exec` in loops, and importing typer would take a quarter of its time.
        case ["exec", "--", program, *rest]:
            return _execute(os.environ.get("SBX_NAME") or None, [program, *rest])
        case ["exec", "-n" | "--name", name, "--", program, *rest]:
            return _execute(name, [program, *rest])
        case ["--version", *_] | ["version"]:
            return print(f"sbx {__version__}")
        case ["serve", "--stdio"]:
            from sbx.remote.served import serve

            serve(api)
        case ["__complete"] | ["__complete", "-n" | "--name", _]:
            return print(*api.listing.names(), sep="\n")
    from sbx.cli import commands

    if args[:1] == ["__complete"]:
        return print(*commands.complete(_command_words(args[1:])), sep="\n")
    return commands.build(args[0] if args else None).main(args, prog_name="sbx", standalone_mode=False)


def _execute(name: str | None, argv: list[str]) -> int:
    from sbx.cli import terminal

    return terminal.run(name, api.programs.Command(argv, from_here=True), terminal.on_terminal()).status


def _fail(error: Exception, command: str | None) -> int:
    import typer

    from sbx.base.files import report_bug

    if isinstance(error, typer.Abort):
        return 130
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        if error.message.startswith("Usage:"):  # a group of commands was given none
            print(error.message, file=sys.stderr)
            return 2
        error = UsageError(error.format_message(), f"{context.command_path if context else 'sbx'} --help")
    if isinstance(error, UnicodeEncodeError) and error.reason == "surrogates not allowed":
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        error = UsageError(f"an argument or a file name is not UTF-8, near {near!r}", "spell it in UTF-8")
    output.error(explain(error) or report_bug(error))
    if command in _PASS_STATUS:
        return 125
    return 2 if isinstance(error, UsageError) else 1
