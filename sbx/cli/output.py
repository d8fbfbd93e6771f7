"""Printing. Results go to stdout, everything else to stderr, and no text is ever obeyed by the terminal."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from sbx.errors import SbxError
from sbx.text import one_line, visible


def _styled(text: str, code: str) -> str:
    plain = not sys.stderr.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain else f"\x1b[{code}m{text}\x1b[0m"


def result(text: str) -> None:
    print(visible(text))


def notice(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    print(_styled("warning:", "33"), one_line(text), file=sys.stderr, flush=True)


def error(problem: SbxError) -> None:
    print(_styled("error:", "1;31"), one_line(problem.message), file=sys.stderr)
    if problem.hint:
        print(_styled("hint: ", "36"), one_line(problem.hint), file=sys.stderr)


def as_json(value: Any, *, lines: bool = False) -> None:
    """One document, or with `lines` one record of a log."""
    print(json.dumps(msgspec.to_builtins(value, enc_hook=str), indent=None if lines else 2), flush=lines)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [
        list(headings),
        *([one_line("-" if cell is None else str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(len(row[column]) for row in cells) for column in range(len(headings))]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def can_prompt() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str, *, answered: bool, flag: str = "--yes") -> None:
    """Return if the user agrees, by flag or at the terminal. Raise otherwise."""
    if answered:
        return
    if not can_prompt():
        raise SbxError(f"no terminal to ask on: {question}", f"pass {flag}")
    print(f"{one_line(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SbxError("nothing was changed", f"answer y, or pass {flag}")
