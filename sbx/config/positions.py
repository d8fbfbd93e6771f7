"""Line numbers and hints for mistakes in TOML text. tomllib keeps no positions, so these re-parse it."""

import bisect
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sbx.config import toml
from sbx.errors import SbxError

_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")


def line_of(text: str, keys: Sequence[str | int]) -> int:
    """The line that sets `keys`. If none does, the first line that sets the longest prefix of them."""
    lines, starts = text.split("\n"), list(_statement_starts(text))
    ends = [*starts[1:], len(lines)]

    def follow(end: int) -> tuple[int, Any]:
        """How many of the keys the lines before `end` set, and the value that those lead to."""
        value: Any = tomllib.loads("\n".join(lines[:end]))
        for depth, key in enumerate(keys):
            if not _contains(value, key):
                return depth, value
            value = value[key]
        return len(keys), value

    depth, value = follow(len(lines))
    at = bisect.bisect_left(ends, depth, key=lambda end: follow(end)[0])
    is_list_item = depth and isinstance(keys[depth - 1], int) and isinstance(value, str | int)
    mentions = (number for number in range(starts[at], ends[at]) if _mentions(lines[number], value))
    return 1 + (next(mentions, starts[at]) if is_list_item else starts[at])


def _contains(value: Any, key: str | int) -> bool:
    if isinstance(key, int):
        return isinstance(value, list) and key < len(value)
    return isinstance(value, dict) and key in value


def _mentions(line: str, value: str | int) -> bool:
    spellings = (f'"{value}"', f"'{value}'") if isinstance(value, str) else (str(value).lower(),)
    return not line.lstrip().startswith("#") and any(each in line for each in spellings)


def _statement_starts(text: str) -> Iterator[int]:
    """The index of each statement's first line. A statement that is not closed is the last one."""
    line = counted = 0
    yield line
    for end in toml.statement_ends(text):
        line += text.count("\n", counted, end + 1)
        counted = end + 1
        yield line


def syntax_error(text: str, error: Exception, source: Path | str) -> SbxError:
    message = str(error)
    position = _POSITION.search(message)
    # Without a line number the text ended too early, in its last statement.
    number = int(position[1]) if position and position[1] else 1 + max(_statement_starts(text.rstrip()))
    cause = _POSITION.sub("", message)
    if "overwrite" in cause or "twice" in cause:
        return SbxError(f"{source}:{number}: this is set a second time", "keep one of the two")
    return SbxError(
        f"{source}:{number}: {cause[0].lower()}{cause[1:]}", _remedy(text.split("\n")[number - 1], cause)
    )


def _remedy(line: str, cause: str) -> str:
    if re.search("[\u2018\u2019\u201c\u201d\u201e]", line):
        return 'replace the curly quotes with straight ones (")'
    if odd := re.search("[\u00a0\u2000-\u200b\u202f\u3000\ufeff]", line):
        return f"remove the invisible character U+{ord(odd[0]):04X}"
    if "Unescaped" in cause or "hex value" in cause:
        return "put text that holds a backslash in single quotes"
    if "Unclosed array" in cause:
        return "put a comma between items, and end the list with ]"
    if match := re.fullmatch(r"\s*([\w.-]+)\s*([=:])\s*([^\"'\[{#]+?)\s*(#.*)?", line):
        key, value = match[1], match[3]
        if value.lower() in ("true", "false") or re.fullmatch(r"[1-9]\d*", value):
            return f"write {key} = {value.lower()}"
        return f'write {key} = "{value}"'
    return 'a line is key = "text", key = 4, key = ["a", "b"] or [table]'
