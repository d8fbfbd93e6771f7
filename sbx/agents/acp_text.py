"""Keeping an agent's text from making an editor load a URL, which would pass no rule. No I/O.

A space goes into whatever could open an image: `! [alt](url)`, `< img src=url>`. Code gets it too, since
editors differ on where code ends. An escape would show there as noise, and an invisible character would
spoil what the user copies. No result ends in half an opening, so an editor may join them in any order.
"""

import re
from typing import Any

# Editors may strip these, and so join what they part.
_CONTROL = r"\x00-\x08\x0b-\x1f\x7f-\x9f"
# A tag loads nothing without a value. After a line break, `>` could be a quote's and not the tag's end.
_PLAIN = rf"[A-Za-z][^=<>\n{_CONTROL}]{{0,80}}"
_OPENING = re.compile(
    rf"!(?=[\[{_CONTROL}]|\Z)|<(?=(?i:style|script)\b|[{_CONTROL}]|\Z|(?!{_PLAIN}>)[A-Za-z])"
)
_UNDECIDED = re.compile(rf"[!<]{{0,8}}(!|<({_PLAIN})?)\Z")


def defused(value: Any) -> Any:
    """Any JSON value, since editors show titles, plans, errors and a tool's raw output as Markdown too."""
    if isinstance(value, str):
        return _OPENING.sub(r"\g<0> ", value)
    if isinstance(value, list):
        return [defused(each) for each in value]
    if isinstance(value, dict):
        dropped = "uri" if value.get("type") == "image" else None
        return {defused(key): defused(each) for key, each in value.items() if key != dropped}
    return value


def split_undecided(text: str) -> tuple[str, str]:
    """The second part is the end that only the next chunk can show to be harmless, as the `!` of `!=`."""
    found = _UNDECIDED.search(text, max(0, len(text) - 100))
    return (text[: found.start()], found[0]) if found else (text, "")
