"""`top`: tasks, sandboxes, requests and attempts on one live screen."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from sbx import api
from sbx.base.errors import UsageError
from sbx.base.values import Flag, parse_duration
from sbx.cli import output, policy
from sbx.cli.flags import Json, Only
from sbx.sandbox import remotes

if TYPE_CHECKING:
    from rich.text import Text

    from sbx.cli.dashboard.board import Snapshot

app = typer.Typer()


@app.command(epilog="Example: sbx top --interval 2s")
def top(
    name: Only = None,
    interval: Annotated[str, Flag("How often to refresh.", "TIME")] = "1s",
    once: Annotated[bool, Flag("Print once and exit. The default without a terminal.")] = False,
    as_json: Json = False,
) -> int:
    """Watch tasks, sandboxes and their requests live.

    Choose a row with the arrow keys or Tab. For a task, `t` attaches, `v` shows its diff, `u` undoes a turn
    and `l` lands it. For a request, `o` allows it once, `a` allows it always and `d` denies it. For an
    attempt of `sbx try`, `y` accepts it. `n` starts a task, and `q` quits.
    """
    from sbx.cli.dashboard.board import Board

    if (seconds := parse_duration(interval)) < 0.1:
        raise UsageError("the interval must be at least 100ms", "give --interval like 1s")
    board = Board(name, seconds)
    if as_json:
        _print_json(board.fetch_all())
    elif once or not (sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        _print(board.fetch_all())
    else:
        from sbx.cli.dashboard.app import watch

        if name or remotes.current():  # a wrong name is an error, and ssh can still ask its questions
            api.policy.activity(name, timeout=1)
        return watch(board)
    return 0


def _print_json(found: "Snapshot") -> None:
    output.as_json(
        {
            "tasks": [output.fields(it.info) | {"state": it.state, "held": it.held} for it in found.tasks],
            "sandboxes": [output.fields(each.traffic) | {"activity": each.agent} for each in found.sandboxes],
            "requests": [policy.described_request(each.pending) for each in found.requests],
            "trials": found.trials,
            "problems": found.problems,
        }
    )


def _table(headings: Sequence[str], rows: "Sequence[dict[str, Text]]") -> None:
    output.table(headings, ([cell.plain or None for cell in row.values()] for row in rows))


def _print(found: "Snapshot") -> None:
    from sbx.cli.dashboard import layout

    if found.tasks:
        with_project = len({each.info.project for each in found.tasks}) > 1
        _table(layout.TASKS, [layout.task_cells(each, with_project) for each in found.tasks])
        output.result("")
    _table(layout.SANDBOXES, list(map(layout.sandbox_cells, found.sandboxes)))
    if found.requests:
        output.result("")
        output.table(policy.REQUEST_HEADINGS, (policy.request_cells(each.pending) for each in found.requests))
    if found.attempts:
        output.result("")
        _table(layout.ATTEMPTS, list(map(layout.attempt_cells, found.attempts)))
    for problem in found.problems:
        output.warn(problem)
