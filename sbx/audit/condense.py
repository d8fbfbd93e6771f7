"""Summarises the records that rotation removes.

Traffic records become counts. Other records are kept whole while there is room. The chain continues from the
last hash, and the "rotation" record holds the summary's digest.
"""

import hashlib
from pathlib import Path

import msgspec

from sbx.audit import chain, floods
from sbx.audit.chain import Record
from sbx.errors import SbxError
from sbx.state.files import Document

FILE = "condensed.json"


class Condensed(Document):
    through: int = 0
    hash: str = chain.START
    # The summary's previous digest. The chain still holds that one if the writer crashed during rotation.
    before: str | None = None
    # Damage found before condensing, kept so that condensing does not hide it.
    damaged: list[str] = []
    records: list[Record] = []
    counts: list[Record] = []


def load(folder: Path) -> Condensed:
    return Condensed.load_or_new(folder / FILE)


def digest(folder: Path) -> str:
    try:
        return hashlib.sha256((folder / FILE).read_bytes()).hexdigest()
    except FileNotFoundError:
        return ""


def is_ahead(folder: Path, recorded_digest: str) -> bool:
    """Whether a rotation wrote the summary, but was interrupted before recording its digest."""
    try:
        return load(folder).before == recorded_digest
    except SbxError:
        return False


def absorb(folder: Path, segment: Path, room: int, expected: str | None) -> Condensed:
    """Add a segment to the summary. `expected` is the last digest recorded in the chain."""
    try:
        condensed = load(folder)
    except SbxError:
        condensed = Condensed()
    if expected is not None and expected not in (digest(folder), condensed.before):
        condensed.damaged.append(f"{FILE} was changed before record {int(segment.stem)} was condensed")
    condensed.before = expected
    counts = {floods.key_of(each["kind"], each): each for each in condensed.counts}
    absorbed = condensed.through  # an interrupted rotation may have added some already
    with segment.open("rb") as lines:
        for line in lines:
            record = chain.parse(line)
            if record and record["n"] <= absorbed:
                continue
            if record is None or not chain.follows(line, condensed.hash):
                condensed.damaged.append(f"the chain was broken after record {condensed.through}")
            if record is None:
                continue
            condensed.through, condensed.hash = record["n"], chain.claimed_hash(line)
            if record["kind"] in floods.TRAFFIC:
                _count(counts, record, max(room // 1000, 50))
            elif record["kind"] != "rotation":
                condensed.records.append(record)
    condensed.counts = list(counts.values())
    del condensed.damaged[20:]
    _trim(condensed, room // 3)
    return condensed


def _count(counts: dict[floods.Key, Record], record: Record, limit: int) -> None:
    key = floods.key_of(record["kind"], record)
    if key not in counts and len(counts) >= limit:
        key = floods.overflow_key(key)
    if key not in counts:
        counts[key] = {
            "n": record["n"],
            "time": record["time"],
            "kind": key[0],
            **floods.fields_of(key),
            "count": 0,
        }
    entry = counts[key]
    entry["count"] += record.get("count", 1)
    entry["until"], entry["last"] = record["time"], record["n"]


def _trim(condensed: Condensed, room: int) -> None:
    """Drop command records first, oldest first. They are numerous, and the others record permissions."""
    sizes = {id(each): len(msgspec.json.encode(each)) for each in condensed.records}
    excess, dropped = sum(sizes.values()) - room, set()
    for record in sorted(condensed.records, key=lambda each: not each["kind"].startswith("command")):
        if excess <= 0:
            break
        excess -= sizes[id(record)]
        dropped.add(id(record))
    counts = {floods.key_of(each["kind"], each): each for each in condensed.counts}
    for record in condensed.records:
        if id(record) in dropped:
            _count(counts, {name: record[name] for name in ("n", "time", "kind")}, len(counts) + 1)
    condensed.counts = list(counts.values())
    condensed.records = [each for each in condensed.records if id(each) not in dropped]
