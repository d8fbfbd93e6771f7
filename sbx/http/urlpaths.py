"""Request paths, and the globs that rules match them with.

The proxy forwards a path unchanged, and servers decode paths differently, so a path has several readings. An
allow rule must match all of them, and a deny rule any of them. A path with `..` or `//` has no reading.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from sbx.base.errors import UsageError

_PLAIN = re.compile(r"(?:/[\w~@:+,=!$&'()-][\w.~@:+,=!$&'()-]*)*/?", re.ASCII)
_BAD_ESCAPE = re.compile(r"%(?![0-9a-fA-F]{2})")
_HAZARD = re.compile(r"[\x00-\x1f\x7f\\]|//|/\.[. ]*(?:[/?#]|$)|%(?:2[eEfF5]|5[cC]|00)")
_PARAMETERS = re.compile(r";[^/]*")
_SLASH = re.compile("%2f", re.IGNORECASE)
# Placeholders that cannot occur in a path, since control characters are rejected.
_KEPT_SLASH, _STAR = "\x01", "\x02"


class PathReadings(NamedTuple):
    kept: str  # %2F stays inside its segment
    decoded: str
    bare: str  # and ;parameters are dropped


def read_path(path: str) -> PathReadings | None:
    """None if servers could disagree on where the path leads."""
    if path and _PLAIN.fullmatch(path):
        return PathReadings(path, path, path)
    if not path.startswith("/") or "#" in path or _BAD_ESCAPE.search(path):
        return None
    try:
        decoded = unquote(path, errors="strict")
    except UnicodeError:
        return None
    bare = _PARAMETERS.sub("", decoded)
    if _HAZARD.search(decoded) or _HAZARD.search(bare):
        return None
    return PathReadings(unquote(_SLASH.sub(_KEPT_SLASH, path)), decoded, bare)


def as_glob(path: str) -> str:
    """The glob that matches this path and no other."""
    return quote(path, safe="/%@:+,=;!$&'()", errors="replace")


def checked_glob(text: str) -> str:
    glob = text if text.startswith("/") else f"/{text}"
    if not text or "?" in glob or read_path(glob) is None:
        raise UsageError(
            f"{text!r} is not a path that a rule can match",
            "write it like /v1/messages or '/repos/*/issues/**', with no query, '..' or '//'",
        )
    return glob


def wildcard(pieces: Sequence[str], text: str) -> bool:
    """Match a pattern that was split at its stars. Unlike a regular expression, it never backtracks."""
    if len(pieces) == 1:
        return text == pieces[0]
    at, end = len(pieces[0]), len(text) - len(pieces[-1])
    if at > end or not text.startswith(pieces[0]) or not text.endswith(pieces[-1]):
        return False
    for piece in pieces[1:-1]:
        at = text.find(piece, at, end)
        if at < 0:
            return False
        at += len(piece)
    return True


class _Pattern:
    """Runs of segments, split at each `**`."""

    def __init__(self, glob: str) -> None:
        self.runs: list[list[list[str]]] = [[]]
        for segment in glob.split("/")[1:]:
            if segment == _STAR * 2:
                self.runs.append([])
            else:
                self.runs[-1].append(segment.split(_STAR))

    def matches(self, path: str) -> bool:
        segments = path.split("/")[1:]

        def fits(run: list[list[str]], at: int) -> bool:
            return all(map(wildcard, run, segments[at : at + len(run)]))

        first, last = self.runs[0], self.runs[-1]
        if len(self.runs) == 1:
            return len(first) == len(segments) and fits(first, 0)
        at, end = len(first), len(segments) - len(last)
        if at > end or not fits(first, 0) or not fits(last, end):
            return False
        for run in self.runs[1:-1]:
            at = next((i for i in range(at, end - len(run) + 1) if fits(run, i)), end + 1) + len(run)
        return at <= end


class Glob:
    """`*` matches within a segment, and `**` any number of segments, none included."""

    def __init__(self, text: str) -> None:
        starred = text.replace("*", _STAR)
        decoded = unquote(starred)
        readings = (unquote(_SLASH.sub(_KEPT_SLASH, starred)), decoded, _PARAMETERS.sub("", decoded))
        self._uniform = len(set(readings)) == 1
        self._exact = [_Pattern(each) for each in readings]
        self._loose = [_Pattern(_loosely(each)) for each in readings]

    def always_matches(self, path: PathReadings) -> bool:
        if self._uniform and path.kept == path.bare:
            return self._exact[0].matches(path.kept)
        return all(map(_Pattern.matches, self._exact, path))

    def may_match(self, path: PathReadings) -> bool:
        """Also true for another case or a final slash, which many servers ignore."""
        return any(map(_Pattern.matches, self._loose, map(_loosely, path)))


def _loosely(path: str) -> str:
    return path.casefold().removesuffix("/") or "/"


def index_keys(path: str) -> list[str]:
    """The segments of a decoded path, as loosely as any glob reads them."""
    return _PARAMETERS.sub("", path).casefold().split("/")[1:]


compiled = functools.lru_cache(maxsize=8192)(Glob)
