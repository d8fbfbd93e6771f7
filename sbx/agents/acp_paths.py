"""Translates the paths in the Agent Client Protocol's messages between the host and the guest. No I/O."""

from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urlsplit

_PATHS = ("path", "cwd", "additionalDirectories")
# A tool's own data, which the protocol gives no meaning.
_RAW = ("rawInput", "rawOutput")


class PathMap:
    def __init__(self, folders: Iterable[tuple[str, str]]) -> None:
        """Each folder's path on the sender's side, and on the receiver's."""
        self._folders = sorted(folders, key=lambda each: -len(each[0]))

    def find(self, path: str) -> str | None:
        """None if the other side has no such folder."""
        given = PurePosixPath(path)
        for here, there in self._folders:
            if given.is_relative_to(here):
                return path if here == there else str(there / given.relative_to(here))
        return None

    def translated(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {key: each if key in _RAW else self.translated(each, key) for key, each in value.items()}
        if isinstance(value, list):
            return [self.translated(each, key) for each in value]
        if isinstance(value, str) and key in _PATHS:
            return self.find(value) or value
        if isinstance(value, str) and key == "uri" and value.startswith("file:///"):
            parts = urlsplit(value)
            path = unquote(parts.path)
            if (found := self.find(path) or path) != path:
                return parts._replace(path=quote(found, errors="surrogatepass")).geturl()
        return value
