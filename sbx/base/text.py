"""Untrusted text made safe to show, and counts and lists for messages."""

import re
from collections.abc import Sequence

# C0 and C1 controls, line separators, bidirectional controls, and undecodable bytes.
_UNSAFE = "\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_TEXT = re.compile(f"[{_UNSAFE}]")
_IN_LINE = re.compile(f"[{_UNSAFE}\t\n]")


def _spell(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def visible(text: str) -> str:
    """Spell out whatever a terminal would obey. Tabs and newlines stay."""
    return _IN_TEXT.sub(_spell, text)


def one_line(text: str, limit: int = 2000) -> str:
    """Like `visible`, for a field that must not forge a second line or run on."""
    return _IN_LINE.sub(_spell, text[:limit]) + ("..." if len(text) > limit else "")


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def some(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(one_line(name, 200) for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
