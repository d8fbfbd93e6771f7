"""Parsing TOML within the limits. tomllib's memory grows with the square of a dotted key's length."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any

from sbx.config import limits

# A string that is not closed runs to the end, so that no text is scanned twice.
_TOKEN = re.compile(
    r"""
      (?<!\w) \d \w{100}
    | "{3} (?: [^"\\]++ | \\. | "(?!"") )* "{0,5}
    | '{3} (?: [^']++ | '(?!'') )* '{0,5}
    | " (?: [^"\\\n]++ | \\. )* "?
    | ' [^'\n]*+ '?
    | \# [^\n]*
    | [][{},=.\n]
    """,
    re.DOTALL | re.VERBOSE,
)


def loads(text: str) -> dict[str, Any]:
    """Raises ValueError."""
    if len(text) > limits.MAX_SIZE:
        raise ValueError("it is larger than 1M")
    for _ in statement_ends(text):
        pass
    return tomllib.loads(text)


def statement_ends(text: str) -> Iterator[int]:
    """The position of each line break that is not inside a value. Checks the limits on the way."""
    # For each open bracket, the depth of what it holds.
    depths: list[int] = []
    table = depth = values = 0
    in_key = True
    for token in _TOKEN.finditer(text):
        sign = text[token.start()]
        if sign in "[{":
            is_header = in_key and sign == "[" and not depths
            depth = 1 if is_header else depth + 1
            depths.append(depth)
        elif sign in "]}":
            table = depth if in_key and len(depths) == 1 and sign == "]" else table
            depth = depths.pop() - 1 if depths else depth
        elif sign == ".":
            depth += 1
        elif sign.isdigit() and not in_key:
            raise limits.long_number(text, token.start())
        elif sign == "=":
            in_key = False
        elif sign == "," and depths:
            depth = depths[-1]
        elif sign == "\n" and not depths:
            depth, in_key = table, True
            yield token.start()
        values += sign in "[{,=."
        limits.check(depth, values, text, token.start())
