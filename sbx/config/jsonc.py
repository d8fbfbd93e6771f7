"""JSON with comments and trailing commas, as editors and agents allow in their settings."""

import json
import re
from typing import Any

from sbx.config import limits

# ~/.claude.json holds history too.
_MAX_VALUES = 1_000_000
# A string or a comment that is not closed runs to the end, so that no text is scanned twice.
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|//[^\r\n]*|/\*.*?(?:\*/|\Z)|[][{},:]|[^][{},:"/\s]+', re.DOTALL)


def loads(text: str) -> Any:
    """Raises ValueError. A file that holds only comments is an empty object."""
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
    for count, token in enumerate(_TOKEN.finditer(text)):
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
            elif first in "-0123456789" and token.end() - start > limits.MAX_DIGITS:
                raise limits.long_number(text, start)
            comma = token.span() if first == "," and before not in "[{," else None
            before = first
        values += first in ",[{/"
        # No value takes more than four tokens, so any more belong to a file that is not JSON.
        if depth > limits.MAX_DEPTH or values > _MAX_VALUES or count > 4 * _MAX_VALUES:
            limits.check(depth, _MAX_VALUES + 1, text, start, _MAX_VALUES)
    return spans
