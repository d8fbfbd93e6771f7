"""`top`: sandboxes, requests and attempts on one live screen."""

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
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from sbx import api
from sbx.base.errors import SbxError, UsageError
from sbx.base.text import one_line
from sbx.base.values import Flag, parse_duration, show_size
from sbx.cli import attempts, output, policy
from sbx.cli.flags import Json, Only
from sbx.policy.approvals import How, Pending, Traffic
from sbx.tasks.record import Attempt, TrialInfo

if TYPE_CHECKING:
    from rich.console import RenderableType

_MOVES = {"k": -1, "\x1b[A": -1, "\x1bOA": -1, "j": 1, "\x1b[B": 1, "\x1bOB": 1}
_ANSWERS: dict[str, How] = {"o": "once", "a": "always", "d": "deny"}
_SANDBOXES = ("NAME", "STATE", "MEMORY", "ALLOWED", "DENIED", "HELD", "SENT", "RECEIVED", "NOW")
_ATTEMPTS = ("TRIAL", *attempts.HEADINGS)
_KEYS = "up/down choose   o allow once   a allow always   d deny   q quit"
_ATTEMPT_KEYS = "For an attempt:   v view its diff   t attach   y accept"
_ALWAYS = "a allows it from now on, where that is possible"
_COMMANDS = {"v": "diff", "t": "attach", "y": "accept"}


class Board:
    def __init__(self, name: str | None = None) -> None:
        self._name = name
        self.rows: list[Traffic] = []
        self.items: list[Pending] = []
        self.trials: list[TrialInfo] = []
        self.message = ""
        # By id and never by place, and only by a key: the guest decides what appears in the list, and when.
        self._chosen: tuple[str, str] | None = None
        self._rates: dict[str, float] = {}
        self._seen = time.monotonic()

    def refresh(self) -> None:
        found, now = api.policy.activity(self._name, timeout=1), time.monotonic()
        before = {row.id: row.sent + row.received for row in self.rows}
        self.rows = found.sandboxes
        moved = {row.id: row.sent + row.received - before[row.id] for row in self.rows if row.id in before}
        self._rates = {key: max(size, 0) / (now - self._seen) for key, size in moved.items()}
        self.items, self._seen = found.requests, now
        self.trials = [
            trial
            for trial in api.attempts.list_all()
            if not self._name or any(self._name in (each.sandbox, each.sandbox_id) for each in trial.attempts)
        ]

    @property
    def _attempts(self) -> list[tuple[TrialInfo, Attempt]]:
        """Of the trials that still need a choice, the newest first."""
        return [(trial, each) for trial in self.trials[::-1] if not trial.accepted for each in trial.attempts]

    @property
    def _keys(self) -> list[tuple[str, str]]:
        requests = [(each.sandbox_id, each.item.id) for each in self.items]
        return requests + [(trial.id, str(each.number)) for trial, each in self._attempts]

    def _place(self) -> int:
        """Among the requests, and then the attempts. -1 if nothing is chosen."""
        return self._keys.index(self._chosen) if self._chosen in self._keys else -1

    def press(self, keys: Sequence[str]) -> list[str] | None:
        """Returns the arguments of an sbx command to run, if any.

        Letters that arrive together were pasted, or meant for another program, and are no answer.
        """
        place = self._place()
        if all(key in _MOVES for key in keys):
            for key in keys:
                self._move(_MOVES[key])
        elif len(keys) == 1 and keys[0] in _ANSWERS:
            if not 0 <= place < len(self.items):
                raise SbxError("no request is chosen", "choose one with the arrow keys")
            self.message = policy.answer(self.items[place], _ANSWERS[keys[0]])
            self._chosen = None
            self.refresh()
        elif len(keys) == 1 and keys[0] in _COMMANDS:
            if place < len(self.items):
                raise SbxError("no attempt is chosen", "choose one with the arrow keys")
            trial, number = self._keys[place]
            return ["try", _COMMANDS[keys[0]], number, "--trial", trial]
        return None

    def _move(self, step: int) -> None:
        if keys := self._keys:
            self._chosen = keys[min(max(self._place() + step, 0), len(keys) - 1)]
            self.message = ""

    def _attempt_cells(self) -> list[tuple[object, ...]]:
        return [(trial.id, *attempts.cells(trial, each)) for trial, each in self._attempts]

    def _sandbox_cells(self) -> list[tuple[object, ...]]:
        return [
            (
                *(row.name, row.state, show_size(row.memory), row.allowed, row.denied, row.held),
                *(show_size(row.sent), show_size(row.received), f"{show_size(self._rates.get(row.id, 0))}/s"),
            )
            for row in self.rows
        ]

    def _problems(self) -> list[str]:
        return [f"{row.name}: {row.problem}" for row in self.rows if row.problem]

    def print(self) -> None:
        output.table(_SANDBOXES, self._sandbox_cells())
        if self.items:
            output.result("")
            output.table(policy.REQUEST_HEADINGS, map(policy.request_cells, self.items))
        if self._attempts:
            output.result("")
            output.table(_ATTEMPTS, self._attempt_cells())
        for problem in self._problems():
            output.warn(problem)

    def render(self, height: int) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        place, notes = self._place(), [*self._problems()[:2], self.message]
        attempt_rows: list[RenderableType] = []
        if cells := self._attempt_cells():
            shown = _scrolled(_ATTEMPTS, cells, place - len(self.items), height // 3)
            attempt_rows = [Text(_ATTEMPT_KEYS, style="dim", no_wrap=True), shown, Text()]
            height -= min(len(cells), height // 3) + 3
        if 0 <= place < len(self.items):
            item = self.items[place].item
            otherwise = item.hint if item.state == "denied" else _ALWAYS
            notes += [item.summary, item.reason, f"a adds: {item.remedy}" if item.remedy else otherwise]
        else:
            place = -1
        running_first = sorted(self._sandbox_cells(), key=lambda cells: cells[1] != "running")
        sandboxes = running_first[: max(height // 3, 1)]
        room = max(height - len(sandboxes) - 6 - 2 * len(notes), 1)
        requests = list(map(policy.request_cells, self.items))
        hidden = len(self.rows) - len(sandboxes) + max(len(requests) - room, 0)
        return Group(
            Text(f"{_KEYS}   ({hidden} more)" if hidden else _KEYS, style="dim", no_wrap=True),
            output.rich_table(_SANDBOXES, sandboxes)
            if sandboxes
            else Text("There is no sandbox. `sbx run` makes one."),
            Text(),
            _scrolled(policy.REQUEST_HEADINGS, requests, place, room)
            if requests
            else Text(policy.NO_REQUESTS),
            Text(),
            *attempt_rows,
            *(Text(one_line(note)) for note in notes if note),
        )


def _scrolled(names: Sequence[str], rows: Sequence[Sequence[object]], at: int, room: int) -> "RenderableType":
    """A table of `room` rows, with the chosen one among them. None is chosen if `at` is negative."""
    first = max(at - room + 1, 0)
    return output.rich_table(names, rows[first : first + room], at - first)


app = typer.Typer()

# An escape sequence is one key, so that the A which ends "arrow up" is never taken for an answer.
_KEY = re.compile(r"\x1b\[200~.*?(?:\x1b\[201~|$)|\x1b[\[O][0-?]*[ -/]*[@-~]?|\x1b?.", re.DOTALL)


@app.command(epilog="Example: sbx top --interval 2s")
def top(
    name: Only = None,
    interval: Annotated[str, Flag("How often to refresh.", "TIME")] = "1s",
    once: Annotated[bool, Flag("Print once and exit. The default without a terminal.")] = False,
    as_json: Json = False,
) -> None:
    """Watch sandboxes and their requests live.

    Select a request with the arrow keys. Press `o` to allow it once, `a` to allow it always, or `d` to deny
    it. For an attempt of `sbx try`, `v` shows its diff, `t` attaches and `y` accepts it. `q` quits.
    """
    if (seconds := parse_duration(interval)) < 0.1:
        raise UsageError("the interval must be at least 100ms", "give --interval like 1s")
    board = Board(name)
    board.refresh()
    if as_json:
        requests = list(map(policy.described_request, board.items))
        output.as_json({"sandboxes": board.rows, "requests": requests, "trials": board.trials})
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
                except SbxError as error:
                    board.message = f"{error.message}; {error.hint}"
            else:
                board.refresh()
                due = time.monotonic() + interval
