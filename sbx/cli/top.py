"""sbx top"""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import termios
import time
import tty
from collections.abc import Iterator
from typing import Annotated

import typer

from sbx import api
from sbx.cli import output
from sbx.cli.flags import Json, Only
from sbx.cli.top_view import Board

app = typer.Typer()

# An escape sequence is one key, so that the A which ends "arrow up" is never taken for an answer.
_KEY = re.compile(r"\x1b\[200~.*?(?:\x1b\[201~|$)|\x1b[\[O][0-?]*[ -/]*[@-~]?|\x1b?.", re.DOTALL)


@app.command(epilog="Example: sbx top --interval 2s")
def top(
    name: Only = None,
    interval: Annotated[str, typer.Option(metavar="TIME", help="How often to refresh.")] = "1s",
    once: Annotated[
        bool, typer.Option("--once", help="Print once and exit. The default without a terminal.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Watch sandboxes and their requests live.

    Select a request with the arrow keys. Press `o` to allow it once, `a` to allow it always, or `d` to deny
    it. For an attempt of `sbx try`, `v` shows its diff, `t` attaches and `y` accepts it. `q` quits.
    """
    if (seconds := api.parse_duration(interval)) < 0.1:
        raise api.UsageError("the interval must be at least 100ms", "give --interval like 1s")
    board = Board(name)
    board.refresh()
    if as_json:
        output.as_json(board.as_data())
    elif once or not (sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        board.print()
    else:
        while command := _watch(board, seconds):
            _run(command)
            board.refresh()


def _run(command: list[str]) -> None:
    """On the ordinary screen, where it can scroll and ask."""
    with contextlib.suppress(KeyboardInterrupt):
        if command[1] != "accept" or output.agrees(f"Accept attempt {command[2]}, and end the others?"):
            subprocess.run([sys.executable, "-P", "-m", "sbx", *command], check=False)
            print("Press Enter to go back.", end="", flush=True)
            sys.stdin.readline()


@contextlib.contextmanager
def _keyboard() -> Iterator[None]:
    saved = termios.tcgetattr(0)
    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        tty.setcbreak(0)
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSAFLUSH, saved)


def _watch(board: Board, interval: float) -> list[str] | None:
    """Returns the arguments of a command that the user asked for, or None to end."""
    from rich.console import Console
    from rich.live import Live

    console, due = Console(highlight=False), time.monotonic() + interval
    with _keyboard(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(board.render(console.height), refresh=True)
            if select.select([0], [], [], max(due - time.monotonic(), 0))[0]:
                keys = _KEY.findall(os.read(0, 4096).decode(errors="replace"))
                if not keys or keys[0] in ("q", "\x04"):
                    return None
                try:
                    if command := board.press(keys):
                        return command
                except api.SbxError as error:
                    board.message = f"{error.message}; {error.hint}"
            else:
                board.refresh()
                due = time.monotonic() + interval
