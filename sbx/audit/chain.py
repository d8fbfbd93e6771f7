"""The format of an audit trail.

A trail is a folder of JSON Lines segments, each named for the number of its first record. Each line ends with
a SHA-256 over the previous line's hash and its own bytes before that field. The file `head` records where the
chain ends. Two things bound its size: a flood of records is written as counts, and rotation condenses the
oldest segments into a summary.
"""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.base.files import Document
from sbx.base.ratelimit import TokenBucket

Record = dict[str, Any]

START = "0" * 64
HEAD_SIZE = 200
MAX_RECORD = 16 * 1024
_HASH_FIELD = b',"hash":"'
_TAIL = len(_HASH_FIELD) + 64 + len(b'"}\n')


class Trail(Document, kw_only=True):
    id: str
    name: str
    project: str = ""
    primary: bool = False
    started: float = 0


class Head(msgspec.Struct):
    n: int = 0
    hash: str = START
    segment: int = 1
    size: int = 0

    def encode(self) -> bytes:
        return msgspec.json.encode(self).ljust(HEAD_SIZE - 1) + b"\n"


def trails_dir() -> Path:
    return paths.private(paths.log_dir() / "audit")


def segment_path(folder: Path, first: int) -> Path:
    return folder / f"{first:012d}.jsonl"


def segments(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]" * 12 + ".jsonl"))


def hash_record(encoded: bytes, previous: str) -> tuple[bytes, str]:
    """The line for an encoded record, and its hash."""
    body = encoded[:-1]
    digest = hashlib.sha256(previous.encode() + body).hexdigest()
    return b'%s%s%s"}\n' % (body, _HASH_FIELD, digest.encode()), digest


def claimed_hash(line: bytes) -> str:
    return line[-67:-3].decode("ascii", errors="replace")


def follows(line: bytes, previous: str) -> bool:
    digest = hashlib.sha256(previous.encode() + line[:-_TAIL]).hexdigest()
    return line[-_TAIL:] == b'%s%s"}\n' % (_HASH_FIELD, digest.encode())


def parse(line: bytes) -> Record | None:
    """None for a line that is no record."""
    try:
        record = msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    whole = (
        isinstance(record, dict)
        and isinstance(record.get("n"), int)
        and isinstance(record.get("time"), int | float)
        and isinstance(record.get("kind"), str)
    )
    return record if whole else None


def read_head(data: bytes) -> Head | None:
    try:
        return msgspec.json.decode(data, type=Head)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


# Floods.

FloodKey = tuple[Any, ...]

# A guest decides how many of these there are.
TRAFFIC = frozenset(("egress", "egress-result", "mcp", "mcp-result", "approval-request"))
# The fields that counts are grouped by. When there are too many groups, only the first two are used.
_KEPT = ("decision", "secrets", "host", "port", "method", "server", "tool", "status", "outcome")

# (burst, records a second). A large install fits in the burst; repeating a denial adds little.
ALLOWED, DENIED, OVERALL = (5000, 10), (200, 0.2), (40_000, 40)
MAX_KEYS = 2000
FLUSH_AFTER = 10


def flood_key(kind: str, fields: Record) -> FloodKey:
    values = [kind, *map(fields.get, _KEPT)]
    for at, value in enumerate(values):
        if isinstance(value, str):
            values[at] = value[:255]
        elif value is not None and not isinstance(value, int):
            values[at] = tuple(map(str, value)) if isinstance(value, list | tuple) else ""
    return tuple(values)


def flood_fields(key: FloodKey) -> Record:
    return {name: value for name, value in zip(_KEPT, key[1:], strict=True) if value is not None}


def overflow_key(key: FloodKey) -> FloodKey:
    return key[:3] + (None,) * (len(key) - 3)


class FloodCounter:
    """Each kind of request has its own rate limit, so a flood of one kind does not hide another."""

    def __init__(self, now: float) -> None:
        self._buckets: dict[FloodKey, TokenBucket] = {}
        self._overall = {sort: TokenBucket(*OVERALL) for sort in ("denied", "read", "act")}
        # Of the records that were not written. The writer removes each count that it has written.
        self.counts: dict[FloodKey, int] = {}
        self._since = now

    def count_if_flooding(self, kind: str, fields: Record, now: float) -> bool:
        """Whether the record was counted, and so is not to be written."""
        outcome = kind.endswith("-result")
        # An outcome is written if its request was. Otherwise the request would look unfinished.
        if outcome and fields.get("request") != 0:
            return False
        key = flood_key(kind, fields)
        reads = fields.get("method") in ("GET", "HEAD") and not fields.get("secrets")
        sort = "denied" if fields.get("decision") == "deny" else "read" if reads else "act"
        if not outcome and self._admits(key, sort, now):
            return False
        if not self.counts:
            self._since = now
        if key not in self.counts and len(self.counts) >= (200 if sort == "act" else 100):
            key = overflow_key(key)
        self.counts[key] = self.counts.get(key, 0) + 1
        return True

    def _admits(self, key: FloodKey, sort: str, now: float) -> bool:
        if key not in self._buckets and len(self._buckets) >= MAX_KEYS:
            key = overflow_key(key)
        if key not in self._buckets:
            self._buckets[key] = TokenBucket(*(DENIED if sort == "denied" else ALLOWED))
            return self._buckets[key].take(now)
        return self._buckets[key].take(now) and self._overall[sort].take(now)

    def due(self, now: float) -> bool:
        return bool(self.counts) and now - self._since >= FLUSH_AFTER


# Rotation. Traffic records become counts. Other records are kept whole while there is room. The chain
# continues from the last hash, and the "rotation" record holds the summary's digest.

SUMMARY_FILE = "condensed.json"


class Condensed(Document):
    through: int = 0
    hash: str = START
    # The summary's previous digest. The chain still holds that one if the writer crashed during rotation.
    before: str | None = None
    # Damage found before condensing, kept so that condensing does not hide it.
    damaged: list[str] = []
    records: list[Record] = []
    counts: list[Record] = []


def load_summary(folder: Path) -> Condensed:
    return Condensed.load_or_new(folder / SUMMARY_FILE)


def summary_digest(folder: Path) -> str:
    try:
        return hashlib.sha256((folder / SUMMARY_FILE).read_bytes()).hexdigest()
    except FileNotFoundError:
        return ""


def summary_is_ahead(folder: Path, recorded_digest: str) -> bool:
    """Whether a rotation wrote the summary, but was interrupted before recording its digest."""
    try:
        return load_summary(folder).before == recorded_digest
    except SbxError:
        return False


def absorb(folder: Path, segment: Path, room: int, expected: str | None) -> Condensed:
    """Add a segment to the summary. `expected` is the last digest recorded in the chain."""
    try:
        condensed = load_summary(folder)
    except SbxError:
        condensed = Condensed()
    if expected is not None and expected not in (summary_digest(folder), condensed.before):
        condensed.damaged.append(
            f"{SUMMARY_FILE} was changed before record {int(segment.stem)} was condensed"
        )
    condensed.before = expected
    counts = {flood_key(each["kind"], each): each for each in condensed.counts}
    absorbed = condensed.through  # an interrupted rotation may have added some already
    with segment.open("rb") as lines:
        for line in lines:
            record = parse(line)
            if record and record["n"] <= absorbed:
                continue
            if record is None or not follows(line, condensed.hash):
                condensed.damaged.append(f"the chain was broken after record {condensed.through}")
            if record is None:
                continue
            condensed.through, condensed.hash = record["n"], claimed_hash(line)
            if record["kind"] in TRAFFIC:
                _count(counts, record, max(room // 1000, 50))
            elif record["kind"] != "rotation":
                condensed.records.append(record)
    condensed.records = _trimmed(condensed.records, counts, room // 3)
    condensed.counts = list(counts.values())
    del condensed.damaged[20:]
    return condensed


def _count(counts: dict[FloodKey, Record], record: Record, limit: int) -> None:
    key = flood_key(record["kind"], record)
    if key not in counts and len(counts) >= limit:
        key = overflow_key(key)
    if key not in counts:
        first = {"n": record["n"], "time": record["time"], "kind": key[0]}
        counts[key] = {**first, **flood_fields(key), "count": 0}
    entry = counts[key]
    entry["count"] += record.get("count", 1)
    entry["until"], entry["last"] = record["time"], record["n"]


def _trimmed(records: list[Record], counts: dict[FloodKey, Record], room: int) -> list[Record]:
    """Command records become counts first, oldest first. They are numerous, and others record permissions."""
    excess, dropped = sum(len(msgspec.json.encode(each)) for each in records) - room, set()
    for record in sorted(records, key=lambda each: not each["kind"].startswith("command")):
        if excess <= 0:
            break
        excess -= len(msgspec.json.encode(record))
        dropped.add(id(record))
        _count(counts, {name: record[name] for name in ("n", "time", "kind")}, len(counts) + 1)
    return [each for each in records if id(each) not in dropped]
