"""Where things are in a TOML text. The parser keeps no positions, so it is asked one statement at a time."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sbx.config.reader import Keys
from sbx.errors import SbxError

_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
_MAX_STATEMENT_LINES = 500


def line_of(text: str, keys: Keys) -> int:
    """The line that sets `keys`, or else the first that sets the most of them."""
    best, best_depth = 1, 0
    table: Keys = ()
    lengths: dict[Keys, int] = {}
    for number, lines, parsed in _statements(text):
        if parsed is None:
            break
        is_header = lines[0].lstrip().startswith("[")
        if is_header:
            table, parsed = _table_of(parsed, lengths), {}
        depth = next((at for at, key in enumerate(table) if keys[at : at + 1] != (key,)), len(table))
        value: Any = parsed
        if depth == len(table):
            while depth < len(keys) and _holds(value, keys[depth]):
                value, depth = value[keys[depth]], depth + 1
        if depth > best_depth:
            best, best_depth = number, depth
            if isinstance(keys[depth - 1], int) and isinstance(value, str | int):
                best += next((at for at, line in enumerate(lines) if _mentions(line, value)), 0)
    return best


def _mentions(line: str, value: str | int) -> bool:
    spellings = (f'"{value}"', f"'{value}'") if isinstance(value, str) else (str(value).lower(),)
    return not line.lstrip().startswith("#") and any(each in line for each in spellings)


def _holds(value: Any, key: str | int) -> bool:
    if isinstance(key, int):
        return isinstance(value, list) and key < len(value)
    return isinstance(value, dict) and key in value


def _table_of(header: Any, lengths: dict[Keys, int]) -> Keys:
    """The keys of a header, with positions for the arrays of tables, whose lengths so far are kept."""
    table: Keys = ()
    while isinstance(header, dict) and header:
        [(name, header)] = header.items()
        table += (name,)
        if isinstance(header, list):
            lengths[table] = lengths.get(table, 0) + 1
        if table in lengths:
            table += (lengths[table] - 1,)
    return table


def _statements(text: str) -> Iterator[tuple[int, list[str], dict[str, Any] | None]]:
    """Each statement's first line number, lines and meaning. The last has no meaning if it never ends."""
    pending: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        pending.append(line)
        try:
            parsed = tomllib.loads("\n".join(pending))
        except (ValueError, RecursionError):
            if len(pending) < _MAX_STATEMENT_LINES:
                continue
            break
        yield number - len(pending) + 1, pending, parsed
        pending = []
    if pending:
        yield number - len(pending) + 1, pending, None


def syntax_error(text: str, error: Exception, source: Path | str) -> SbxError:
    said = "the values are nested too deeply" if isinstance(error, RecursionError) else str(error)
    position = _POSITION.search(said)
    if position and position[1]:
        number = int(position[1])
    else:
        number = [start for start, lines, _ in _statements(text) if "".join(lines).strip()][-1]
    cause = _POSITION.sub("", said)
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
