"""Reads and verifies trails in constant memory, skipping the parts that a query does not need."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from sbx.audit import chain
from sbx.audit.chain import Record, Trail
from sbx.base.errors import SbxError
from sbx.base.files import locked
from sbx.base.text import counted, one_line
from sbx.http.names import authority
from sbx.sandbox.record import is_stub

Filter = Callable[[Record], bool]

_MAX_DENIALS_SHOWN = 5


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

    def begins_after_start_of(self, segment: Path) -> bool:
        if self.since is not None:
            with contextlib.suppress(FileNotFoundError), segment.open("rb") as file:
                if (first := chain.parse(file.readline())) and first["time"] < self.since:
                    return True
        return int(segment.stem) <= self.after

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


def _condensed(folder: Path, query: _Query) -> list[Record]:
    old = chain.load_summary(folder)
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
    # The records that are wanted begin in the last segment that starts before them.
    starts = (at for at in reversed(range(len(everything))) if query.begins_after_start_of(everything[at]))
    present = everything[next(starts, 0) :]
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
    from sbx.base.changes import changes

    for _ in changes(path.parent):
        # List the segments before reading: once a later segment exists, this one is complete.
        for segment in [path, *(each for each in chain.segments(path.parent) if each > path)]:
            if segment != path:
                path, offset = segment, 0
            data = _whole_lines(path, offset)
            offset += len(data)
            yield from query.select(data)


def describe_request(record: Record, place_only: bool = False) -> str:
    """An "egress" record of the audit trail in a few words."""
    place = authority(record["host"], record.get("port")) if "host" in record else "(several hosts)"
    act = record.get("method") or record.get("mode") or "connect"
    details = [*record.get("refs", ()), *record.get("graphql", ())]
    return place if place_only else " ".join([act, place + record.get("path", ""), *details])


def summarize_denials(
    records: Iterable[Record], left_out: Collection[str], selector: Sequence[str]
) -> list[str]:
    """What was blocked, and how to allow it. `left_out` has requests as HOST/PATH."""
    blocked: Counter[tuple[str, str]] = Counter()
    hints: dict[str, str] = {}
    for record in records:
        if record.get("decision") != "deny" or f"{record.get('host')}{record.get('path')}" in left_out:
            continue
        # A count has no hint of its own, and one that allows a host stands for all the requests to it.
        place = describe_request(record, place_only=True)
        hint = record.get("hint", hints.get(place, "") if "count" in record else "")
        if whole := hint.startswith("sbx policy allow") and " --" not in hint:
            hints[place] = hint
        blocked[describe_request(record, whole), hint] += record.get("count", 1)
    lines = [f"Blocked {counted(blocked.total(), 'request')}:"] if blocked else []
    for (request, hint), count in blocked.most_common(_MAX_DENIALS_SHOWN):
        times = f" ({count} times)" if count > 1 else ""
        lines.append(f"  {request}{times}: {hint}" if hint else f"  {request}{times}")
    if (more := len(blocked) - _MAX_DENIALS_SHOWN) > 0:
        lines.append(f"  and {more} more: {' '.join(['sbx policy log --denied', *selector])}")
    return list(map(one_line, lines))


# What a sandbox did to the outside world, which no rollback can undo.

_READS = ("GET", "HEAD", "OPTIONS")
_KINDS = ("egress", "egress-result", "mcp", "mcp-result")
_MAX_EFFECTS = 1000


class Effect(msgspec.Struct):
    what: str
    count: int = 0
    # How many of them have no recorded outcome.
    unknown: int = 0


def may_have_effect(record: Record) -> bool:
    """Whether it went out, and either may write or used a secret."""
    if record["kind"] not in ("egress", "mcp") or record.get("decision") != "allow":
        return False
    if record["kind"] == "mcp":
        return bool(record.get("tool"))
    reads = record.get("method") in _READS or str(record.get("path")).endswith("/git-upload-pack")
    return not reads or bool(record.get("secrets") or record.get("upgrade"))


def _label(record: Record) -> str:
    if record["kind"] == "mcp":
        return f"MCP call {record.get('server')}.{record['tool']}"
    act = record.get("method") or "connection to"
    label = f"{act} {record.get('host', '(several hosts)')}:{record.get('port', '')}{record.get('path', '')}"
    label += "".join(f" {ref}" for ref in record.get("refs", ()))
    return label + (f" with {', '.join(record['secrets'])}" if record.get("secrets") else "")


def not_undone(sandbox_id: str, snapshot: str, rollback: int | None = None) -> list[Effect]:
    """The effects since a snapshot was taken, up to a "rollback" record or until now."""
    taken = records(sandbox_id, ("snapshot",), where=lambda each: each.get("id") == snapshot)
    effects: dict[str, Effect] = {}
    waiting: dict[int, Effect] = {}
    later = records(sandbox_id, _KINDS, after=next((each["n"] for each in taken), 0))
    for record in itertools.takewhile(lambda each: rollback is None or each["n"] < rollback, later):
        if may_have_effect(record):
            label = _label(record)
            label = label if label in effects or len(effects) < _MAX_EFFECTS else "other requests"
            effect = effects.setdefault(label, Effect(label))
            effect.count += record.get("count", 1)
            if "count" not in record:
                waiting[record["n"]] = effect
        elif record["kind"].endswith("-result"):
            waiting.pop(record.get("request", 0), None)
    for effect in waiting.values():
        effect.unknown += 1
    return list(effects.values())


# Checking a trail's chain.

_MAX_PROBLEMS = 50


class VerifyResult(msgspec.Struct):
    records: int = 0
    condensed: int = 0
    last: int = 0
    hash: str = chain.START
    problems: list[str] = []

    def report(self, problem: str) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)


def verify(sandbox_id: str) -> VerifyResult:
    folder, result = chain.trails_dir() / sandbox_id, VerifyResult()
    with contextlib.ExitStack() as files:
        # Writers wait only while the files are opened; what they add later is not looked at.
        with locked(folder / "head"):
            head = chain.read_head((folder / "head").read_bytes())
            digests = _start_from_condensed(folder, result)
            left = [path for path in chain.segments(folder) if int(path.stem) > result.condensed]
            present = [(files.enter_context(path.open("rb")), path.stat().st_size) for path in left]
        recorded_digest, ending = "", result.hash if head and head.n == result.last else None
        for file, unread in present:
            while unread > 0 and (line := file.readline()):
                unread -= len(line)
                if not line.endswith(b"\n") and head and result.last >= head.n:
                    break  # the writer crashed mid-record, before the action ran
                _check(line, result)
                if b',"kind":"rotation",' in line[:80]:
                    recorded_digest = (chain.parse(line) or {}).get("condensed", "")
                if head and result.last == head.n:
                    ending = result.hash
    if recorded_digest not in digests:
        result.report(f"{chain.SUMMARY_FILE} was changed or removed")
    if head is None:
        result.report("the note of where the chain ends is missing or damaged")
    elif result.last < head.n:
        result.report(f"{_span(result.last + 1, head.n)} missing from the end")
    elif ending != head.hash:
        result.report(f"record {head.n} is not the one that was written last")
    return result


def _start_from_condensed(folder: Path, result: VerifyResult) -> tuple[str | None, ...]:
    """Returns the summary digests that the chain may validly hold."""
    try:
        old = chain.load_summary(folder)
    except SbxError as error:
        result.report(error.message)
        return (chain.summary_digest(folder),)
    result.condensed = result.last = old.through
    result.hash = old.hash
    result.problems += old.damaged
    return chain.summary_digest(folder), old.before


def _check(line: bytes, result: VerifyResult) -> None:
    expected = result.last + 1
    number = expected
    if not (line.startswith(b'{"n":%d,' % expected) and chain.follows(line, result.hash)):
        record = chain.parse(line)
        if record is None:
            result.report(f"the line after record {result.last} is not a record")
            return
        number = record["n"]
        if number < expected:
            result.report(f"record {number} is repeated or out of order")
            return
        missing = f"{_span(expected, number - 1)} missing"
        result.report(missing if number > expected else f"record {number} was changed")
    result.records += 1
    result.last, result.hash = number, chain.claimed_hash(line)


def _span(first: int, last: int) -> str:
    return f"record {first} is" if first == last else f"records {first} to {last} are"
