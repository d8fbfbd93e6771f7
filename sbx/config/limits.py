"""The limits on files that people, repositories and guests write. docs/configuration.md states them.

A parser can need a thousand times a file's size in memory, so the size alone is not enough.
"""

import re
from pathlib import Path

from sbx.config.units import show_size
from sbx.errors import SbxError

MAX_SIZE = 1 << 20
MAX_CERTIFICATES = 16 << 20
MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_DIGITS = 100


class LimitError(ValueError):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(f"{message} (at line {line})")
        self.message, self.line = message, line


def check(depth: int, values: int, text: str, position: int, max_values: int = MAX_VALUES) -> None:
    if depth > MAX_DEPTH:
        message = f"values are nested more than {MAX_DEPTH} deep"
    elif values > max_values:
        message = f"the file holds more than {max_values:,} values"
    else:
        return
    raise LimitError(message, text.count("\n", 0, position) + 1)


def long_number(text: str, position: int) -> LimitError:
    return LimitError(f"a number has more than {MAX_DIGITS} digits", text.count("\n", 0, position) + 1)


def check_env_file(text: str) -> None:
    """python-dotenv's time grows with the square of the length of a run of blanks."""
    if blanks := re.search(r"(?<!\s)\s{1001}", text):
        raise LimitError("more than 1,000 blanks follow each other", text.count("\n", 0, blanks.start()) + 1)


def read(path: Path, limit: int = MAX_SIZE) -> bytes:
    """Raises FileNotFoundError when the file is absent."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise SbxError(f"{path} is larger than {show_size(limit)}", "make it smaller, or name another file")
    return data
