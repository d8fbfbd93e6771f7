"""Reads trails in constant memory, skipping the parts that a query does not need."""

import contextlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from sbx.audit import chain, condense
from sbx.audit.chain import Record, Trail
from sbx.errors import SbxError
from sbx.state.sandbox import is_stub

Filter = Callable[[Record], bool]


def trails() -> list[Trail]:
    """The newest first, those of removed sandboxes included."""
    found = []
    # A stub's records are copied into its sandbox's trail.
    for path in (each for each in chain.trails_dir().glob("*/trail.json") if not is_stub(each.parent.name)):
        with contextlib.suppress(SbxError, FileNotFoundError):
            found.append(Trail.load(path))
    return sorted(found, key=lambda each: -each.started)


class _Query:
    def __init__(
        self, kinds: Collection[str], since: float | None, after: int, where: Filter | None, text: str
    ) -> None:
        self.kinds, self.since, self.after, self.where = kinds, since, after, where
        self._marks = [b',"kind":"%s"' % kind.encode() for kind in kinds]
        self._any_mark = re.compile(b"|".join(map(re.escape, self._marks))).search
        self._text = text.encode()

    def matches(self, record: Record) -> bool:
        return (
            (not self.kinds or record["kind"] in self.kinds)
            and (record.get("last") or record["n"]) > self.after
            and (self.since is None or (record.get("until") or record["time"]) >= self.since)
            and (self.where is None or self.where(record))
        )

    def select(self, data: bytes, backwards: bool = False) -> Iterator[Record]:
        """Parsing is the slow part, so lines that cannot match are skipped first."""
        if self._text not in data or (self._marks and not any(mark in data for mark in self._marks)):
            return
        lines = data.split(b"\n")
        if self._text:
            lines = [line for line in lines if self._text in line]
        if self._marks:
            lines = list(filter(self._any_mark, lines))
        for line in reversed(lines) if backwards else lines:
            if (record := chain.parse(line)) and self.matches(record):
                yield record


def _whole_lines(path: Path, start: int = 0, end: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(-1 if end is None else end - start)
    except FileNotFoundError:
        return b""
    return data[: data.rfind(b"\n") + 1]


def _end_of(path: Path) -> int:
    """The offset just after the file's last complete line."""
    try:
        start = max(path.stat().st_size - 2 * chain.MAX_RECORD, 0)
    except FileNotFoundError:
        return 0
    return start + len(_whole_lines(path, start))


def _recent(present: list[Path], since: float | None) -> list[Path]:
    for at in reversed(range(len(present)) if since is not None else ()):
        with contextlib.suppress(FileNotFoundError), present[at].open("rb") as file:
            if (first := chain.parse(file.readline())) and first["time"] < since:
                return present[at:]
    return present


def _condensed(folder: Path, query: _Query) -> list[Record]:
    old = condense.load(folder)
    wanted = [each | {"rotated": True} for each in old.records + old.counts if query.matches(each)]
    return sorted(wanted, key=lambda each: each["n"])


def records(
    sandbox_id: str,
    kinds: Collection[str] = (),
    since: float | None = None,
    last: int | None = None,
    follow: bool = False,
    where: Filter | None = None,
    text: str = "",
    after: int = 0,
) -> Iterator[Record]:
    """Oldest first. A record with a `count` stands for that many.

    `text` only speeds things up: it must be in the stored line of every record that `where` accepts.
    """
    folder, query = chain.trails_dir() / sandbox_id, _Query(kinds, since, after, where, text)
    everything = chain.segments(folder)
    passed = sum(int(path.stem) <= after for path in everything)
    present = _recent(everything[max(passed - 1, 0) :], since)
    newest = present[-1] if present else chain.segment_path(folder, 1)
    end = _end_of(newest)

    def stored(backwards: bool) -> Iterator[Record]:
        if not backwards and present == everything:
            yield from _condensed(folder, query)
        for path in reversed(present) if backwards else present:
            yield from query.select(_whole_lines(path, 0, end if path == newest else None), backwards)
        if backwards and present == everything:
            yield from reversed(_condensed(folder, query))

    yield from stored(False) if last is None else reversed(list(itertools.islice(stored(True), last)))
    if follow:
        yield from _follow(newest, end, query)


def _follow(path: Path, offset: int, query: _Query) -> Iterator[Record]:
    from sbx.state.changes import changes

    for _ in changes(path.parent):
        # List the segments before reading: once a later segment exists, this one is complete.
        for segment in [path, *(each for each in chain.segments(path.parent) if each > path)]:
            if segment != path:
                path, offset = segment, 0
            data = _whole_lines(path, offset)
            offset += len(data)
            yield from query.select(data)
