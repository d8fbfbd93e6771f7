"""Parsing the files that people, repositories and guests write, within the limits in docs/configuration.md.

A parser can need a thousand times a file's size in memory, so the size alone is not enough.
"""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sbx.base.errors import SbxError
from sbx.base.values import show_size

MAX_SIZE = 1 << 20
MAX_CERTIFICATES = 16 << 20
MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_DIGITS = 100
_LONG_NUMBER = f"a number has more than {MAX_DIGITS} digits"

# The path to a value: table names, keys and list indexes.
Keys = tuple[str | int, ...]


class BadValueError(SbxError, ValueError):
    """Raise it in a section's `__post_init__`: the reader adds the file, and the line of `keys`.

    It is a ValueError so that msgspec reports the path of the section that raised it.
    """

    def __init__(self, keys: Keys, message: str, hint: str) -> None:
        super().__init__(message, hint)
        self.keys = keys


class LimitError(ValueError):
    def __init__(self, message: str, text: str, position: int) -> None:
        self.message, self.line = message, text.count("\n", 0, position) + 1
        super().__init__(f"{message} (at line {self.line})")


def check(depth: int, values: int, text: str, position: int, max_values: int = MAX_VALUES) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(f"values are nested more than {MAX_DEPTH} deep", text, position)
    if values > max_values:
        raise LimitError(f"the file holds more than {max_values:,} values", text, position)


def check_env_file(text: str) -> None:
    """python-dotenv's time grows with the square of the length of a run of blanks."""
    if blanks := re.search(r"(?<!\s)\s{1001}", text):
        raise LimitError("more than 1,000 blanks follow each other", text, blanks.start())


def read(path: Path, limit: int = MAX_SIZE) -> bytes:
    """Raises FileNotFoundError when the file is absent."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise SbxError(f"{path} is larger than {show_size(limit)}", "make it smaller, or name another file")
    return data


# A string that is not closed runs to the end, so that no text is scanned twice.
_TOML_TOKEN = re.compile(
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


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError. The limits come first: tomllib's memory grows with the square of a key's length."""
    if len(text) > MAX_SIZE:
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
    for token in _TOML_TOKEN.finditer(text):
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
            raise LimitError(_LONG_NUMBER, text, token.start())
        elif sign == "=":
            in_key = False
        elif sign == "," and depths:
            depth = depths[-1]
        elif sign == "\n" and not depths:
            depth, in_key = table, True
            yield token.start()
        values += sign in "[{,=."
        check(depth, values, text, token.start())


# ~/.claude.json holds history too.
_MAX_VALUES = 1_000_000
# A string or a comment that is not closed runs to the end, so that no text is scanned twice.
_JSONC_TOKEN = re.compile(
    r'"(?:[^"\\]++|\\.)*+"?|//[^\r\n]*|/\*.*?(?:\*/|\Z)|[][{},:]|[^][{},:"/\s]+', re.DOTALL
)


def parse_jsonc(text: str) -> Any:
    """JSON with comments and trailing commas. Raises ValueError. Comments alone are an empty object."""
    pieces: list[str] = []
    copied = 0
    for start, end in sorted(_not_json(text)):
        # Blanks keep the lines and columns of errors right.
        pieces += text[copied:start], "\n".join(" " * len(line) for line in text[start:end].split("\n"))
        copied = end
    plain = "".join((*pieces, text[copied:])) if pieces else text
    return {} if not plain or plain.isspace() else json.loads(plain)


def _not_json(text: str) -> list[tuple[int, int]]:
    """The spans of comments and trailing commas. Checks the limits on the way."""
    spans, depth, values = [], 0, 0
    comma, before = None, ""
    for count, token in enumerate(_JSONC_TOKEN.finditer(text)):
        start = token.start()
        first = text[start]
        if first == "/":
            if text.endswith("*/", start + 2, token.end()) or text[start + 1] == "/":
                spans.append(token.span())
        else:
            if first in "[{":
                depth += 1
            elif first in "]}":
                depth -= 1
                spans += [comma] if comma else []
            elif first in "-0123456789" and token.end() - start > MAX_DIGITS:
                raise LimitError(_LONG_NUMBER, text, start)
            comma = token.span() if first == "," and before not in "[{," else None
            before = first
        values += first in ",[{/"
        # No value takes more than four tokens, so any more belong to a file that is not JSON.
        if depth > MAX_DEPTH or values > _MAX_VALUES or count > 4 * _MAX_VALUES:
            check(depth, _MAX_VALUES + 1, text, start, _MAX_VALUES)
    return spans


def at(value: Any, *keys: str) -> Any:
    """What these keys lead to, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
