"""JSON with comments and trailing commas, as editors and agents allow in their settings."""

import json
import re
from typing import Any


def loads(text: str) -> Any:
    """Raises ValueError. A file that holds only comments is an empty object."""
    try:
        return json.loads(text)  # first, since only it takes the half of a surrogate pair that agents store
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:
        pass
    import pyjson5  # most files are plain JSON, and every run imports this module

    try:
        values = pyjson5.decode(f"[{text}\n]", maxdepth=100)
    except pyjson5.Json5NestingTooDeep:
        raise ValueError("it is nested too deeply") from None
    except pyjson5.Json5Exception as error:
        raise ValueError(_with_line(str(error.message), text)) from None
    if len(values) > 1:
        raise ValueError("it holds more than one value")
    return values[0] if values else {}


def _with_line(message: str, text: str) -> str:
    def line(match: re.Match[str]) -> str:
        return f"near line {text.count(chr(10), 0, max(int(match[1]) - 2, 0)) + 1}"

    return re.sub(r"near (\d+)", line, message)
