"""The entry point: loads only the command that was asked for, and is the one place that handles errors."""

import gc
import importlib
import io
import os
import sys
from typing import TYPE_CHECKING, NoReturn

from sbx import __version__, events
from sbx.errors import SbxError, UsageError, explain

if TYPE_CHECKING:
    import typer

# Each module has an `app` that holds these commands.
MODULES = {
    "run": ("run", "create"),
    "programs": ("exec", "attach", "ps"),
    "listing": ("ls", "inspect"),
    "lifecycle": ("start", "stop", "rm", "resize"),
    "snapshot": ("snapshot", "suspend", "resume"),
    "fork": ("fork",),
    "storage": ("df", "prune"),
    "work": ("diff", "pull", "sync"),
    "cp": ("cp",),
    "port": ("port",),
    "ssh": ("ssh-config", "ssh-proxy"),
    "policy": ("policy",),
    "approve": ("approve",),
    "secret": ("secret",),
    "mcp": ("mcp",),
    "log": ("log",),
    "top": ("top",),
    "image": ("image",),
    "profile": ("profile",),
    "project": ("init", "trust"),
    "config": ("config",),
    "hook": ("hook",),
    "manual": ("completion", "man"),
    "doctor": ("doctor",),
    "verify": ("verify",),
}
# These pass on a program's status, so sbx's own failures need a number that programs rarely use.
_PASS_STATUS = ("run", "exec", "attach")


def build(command: str | None = None) -> "typer.Typer":
    """The whole CLI, or only the part that holds `command`."""
    import typer

    def show_version(asked: bool) -> None:
        if asked:
            print(f"sbx {__version__}")
            raise typer.Exit

    def root(
        version: bool = typer.Option(
            False, "--version", callback=show_version, is_eager=True, help="Show the version."
        ),
    ) -> None:
        """Run a coding agent with full permissions in a per-project microVM."""

    app = typer.Typer(
        name="sbx",
        callback=root,
        epilog="Example: sbx run claude",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for module in [name for name, commands in MODULES.items() if command in commands] or MODULES:
        app.add_typer(importlib.import_module(f"sbx.cli.{module}").app)
    return app


def _report(error: BaseException) -> SbxError:
    import time
    import traceback

    from sbx.state import paths

    bug = f"unexpected {type(error).__name__}: {error}"
    try:
        path = paths.log_dir() / "errors.log"
        with path.open("a") as log:
            log.write(f"{time.ctime()} sbx {__version__}\n{''.join(traceback.format_exception(error))}\n")
    except (OSError, SbxError):
        return SbxError(bug, "this is a bug in sbx; please report it")
    return SbxError(bug, f"this is a bug in sbx; please report it with the end of {path}")


def command_words(args: list[str]) -> list[str]:
    """The arguments from the command's name on. A sandbox that is named before it becomes SBX_NAME."""
    if len(args) > 2 and args[0] in ("-n", "--name"):
        os.environ["SBX_NAME"] = args[1]
        return args[2:]
    if len(args) > 1 and args[0].startswith("--name="):
        os.environ["SBX_NAME"] = args[0].removeprefix("--name=")
        return args[1:]
    return args


def main() -> NoReturn:
    # Most of a short command's time goes into imports. They make next to no garbage, so looking for it
    # then, and again at exit, is wasted.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that cannot spell a name
    status = dispatch(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def dispatch(args: list[str]) -> int:
    """Run one command line, and return its exit status."""
    args = command_words(args)
    if args[:1] == ["help"]:
        args = [*args[1:], "--help"]
    command = args[0] if args else None
    try:
        with events.listening(_show):
            status = _perform(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except Exception as error:
        status = _fail(error, command)
    return status if isinstance(status, int) else 0


def _show(event: events.Event) -> None:
    from sbx.cli import output

    output.notice(event.text)


def _perform(args: list[str]) -> object:
    match args:
        case ["__complete", *words]:
            from sbx.cli.complete import complete

            return complete(words)
        # Scripts call these two in loops, and importing typer would take a quarter of their time.
        case ["exec", "--", program, *rest]:
            return _execute([program, *rest], os.environ.get("SBX_NAME") or None)
        case ["exec", "-n" | "--name", name, "--", program, *rest]:
            return _execute([program, *rest], name)
    from sbx.cli.parser import parser_for

    parser = parser_for(build(args[0] if args else None), args)
    return parser.main(args, prog_name="sbx", standalone_mode=False)


def _execute(command: list[str], name: str | None) -> int:
    from sbx.cli.executing import execute

    return execute(command, name)


def _fail(error: Exception, command: str | None) -> int:
    from typer import Abort
    from typer._click.exceptions import ClickException, NoArgsIsHelpError

    from sbx.cli import output

    if isinstance(error, Abort):
        return 130
    if isinstance(error, NoArgsIsHelpError):
        error.show()
        return 2
    if isinstance(error, ClickException):
        context = getattr(error, "ctx", None)
        error = UsageError(error.format_message(), f"{context.command_path if context else 'sbx'} --help")
    if isinstance(error, UnicodeEncodeError) and error.reason == "surrogates not allowed":
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        error = UsageError(f"an argument or a file name is not UTF-8, near {near!r}", "spell it in UTF-8")
    output.error(explain(error) or _report(error))
    if command in _PASS_STATUS:
        return 125
    return 2 if isinstance(error, UsageError) else 1
