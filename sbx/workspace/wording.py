"""Counts and lists, for messages."""

from collections.abc import Sequence

from sbx.text import one_line


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(one_line(name, 200) for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
