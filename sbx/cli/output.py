"""Printing. Results go to stdout, everything else to stderr, and no text is ever obeyed by the terminal."""

import contextlib
import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import IO, TYPE_CHECKING, Any, TypeVar

import msgspec

from sbx.base.errors import ConfirmationNeededError, SbxError
from sbx.base.events import Event
from sbx.base.text import one_line, visible
from sbx.base.values import show_duration

if TYPE_CHECKING:
    from rich.table import Table

T = TypeVar("T")


def has_colour(stream: IO[str]) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _styled(text: str, code: str) -> str:
    return f"\x1b[{code}m{text}\x1b[0m" if has_colour(sys.stderr) else text


def event(reported: Event) -> None:
    if reported.kind == "warning":
        warn(reported.text)
    elif reported.kind == "notice":
        notice(reported.text)
    elif sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        print(f"\x1b[K{one_line(reported.text, 78)}", end="\r", file=sys.stderr, flush=True)


def age(since: float) -> str:
    return show_duration(time.time() - since)


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def result(text: str) -> None:
    print(visible(text))


def _tell(*words: str, end: str = "\n") -> None:
    with contextlib.suppress(BrokenPipeError):  # the work goes on, and the last flush reports it
        sys.stdout.flush()  # a remark or a question about a result comes after it
    print(*words, end=end, file=sys.stderr, flush=True)


def notice(text: str) -> None:
    _tell(visible(text))


def warn(text: str) -> None:
    _tell(_styled("warning:", "33"), one_line(text))


def error(problem: SbxError) -> None:
    print(_styled("error:", "1;31"), one_line(problem.message), file=sys.stderr)
    if problem.hint:
        print(_styled("hint: ", "36"), one_line(problem.hint), file=sys.stderr)


def write_all(handle: int, data: bytes) -> None:
    """Unfiltered, and also to a handle that another process has made non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(handle, rest) :]
        except BlockingIOError:
            select.select([], [handle], [])


def as_json(value: Any, *, lines: bool = False) -> None:
    """One document, or with `lines` one record of a log."""
    print(json.dumps(msgspec.to_builtins(value, enc_hook=str), indent=None if lines else 2), flush=lines)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[one_line("-" if cell is None else str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def rich_table(
    headings: Sequence[str], rows: Sequence[Sequence[object]], chosen: int | None = None
) -> "Table":
    from rich.table import Table
    from rich.text import Text

    made = Table(box=None, padding=(0, 1, 0, 0), expand=True)
    made.add_column(width=1)
    for heading in headings:
        made.add_column(heading, no_wrap=True, ratio=1 if heading == headings[-1] else None)
    for at, row in enumerate(rows):
        # Text, because a plain string would be read as markup.
        cells = (Text(one_line(str(cell))) for cell in row)
        made.add_row(">" if at == chosen else "", *cells, style="reverse" if at == chosen else None)
    return made


def listing(
    found: Sequence[T],
    in_json: bool,
    headings: Sequence[str],
    row: Callable[[T], Sequence[object]],
    empty: str = "",
    record: Callable[[T], object] = lambda each: each,
) -> None:
    """A `record` in JSON for each item, or a `row` of a table. `empty` replaces a table with no rows."""
    if in_json:
        as_json(list(map(record, found)))
    elif empty and not found:
        notice(empty)
    else:
        table(headings, map(row, found))


def fields(value: Any, *names: str) -> dict[str, Any]:
    """The named attributes, or else all the fields of a struct."""
    return {name: getattr(value, name) for name in names or value.__struct_fields__}


def can_prompt() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def agrees(question: str, default: bool = False) -> bool:
    _tell(one_line(question), "[Y/n]" if default else "[y/N]", end=" ")
    typed = sys.stdin.readline()
    return default if typed == "\n" else typed.strip().lower() in ("y", "yes")


def choice(question: str, answers: Sequence[str]) -> str | None:
    """The answer that the user typed, in full or by its first letter. None for anything else."""
    _tell(one_line(question), end=" ")
    typed = sys.stdin.readline().strip().lower()
    return next((each for each in answers if typed in (each, each[0])), None)


def confirm(question: str, *, answered: bool) -> None:
    """Return if the user agrees, by flag or at the terminal. Raise otherwise."""
    if answered:
        return
    if not can_prompt():
        raise SbxError(f"no terminal to ask on: {question}", "pass --yes")
    if not agrees(question):
        raise SbxError("nothing was changed", "answer y, or pass --yes")


def confirming(call: Callable[..., T], answered: bool) -> T:
    """Make a call that takes `confirmed`, and put each of its questions to the user."""
    confirmed = answered
    while True:
        try:
            return call(confirmed=confirmed)
        except ConfirmationNeededError as question:
            confirm(question.message, answered=False)
            confirmed = question.answer
