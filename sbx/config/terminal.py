"""The [terminal] table of the user's settings."""

import re
from typing import Literal

from sbx.config.reader import BadValueError, Section

_KEY = re.compile(r"(?:(ctrl[-+]|control[-+]|c-|\^)([a-z\\\]^_@])|([!-~]))")


def parse_keys(text: str) -> list[tuple[str, bool]]:
    """Each key of "ctrl-p,ctrl-q" and the like, as its character and whether Ctrl is held."""
    if text.strip().lower() in ("", "none"):
        return []
    matches = [_KEY.fullmatch(word) for word in re.split(r"\s*,\s*|\s+", text.strip().lower())]
    keys = [(match[2] or match[3], bool(match[1])) for match in matches if match]
    if len(keys) < len(matches) or not keys[0][1]:
        raise BadValueError(
            ("detach_key",), f"{text!r} is not a key", 'write it like "ctrl-]" or "ctrl-p,ctrl-q"'
        )
    if keys[0][0] in "ijm":
        raise BadValueError(("detach_key",), f"{text!r} is what Tab or Enter sends", "choose another key")
    return keys


class TerminalSettings(Section):
    detach_key: str = "ctrl-\\"
    # What a program in the guest may do besides drawing on the screen.
    title: bool = True
    links: bool = True
    notifications: bool = False
    images: bool = False
    clipboard: Literal["off", "write", "read-write"] = "off"
    # Every other sequence: file transfer, tmux passthrough, window control...
    passthrough: bool = False

    def __post_init__(self) -> None:
        parse_keys(self.detach_key)
