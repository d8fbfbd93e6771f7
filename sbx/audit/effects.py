"""What a sandbox did to the outside world, which no rollback can undo."""

import itertools
from collections.abc import Iterable, Iterator

import msgspec

from sbx.audit import reader
from sbx.audit.chain import Record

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


def unfinished(records: Iterable[Record]) -> Iterator[Record]:
    """Requests with a possible effect and no recorded outcome: still running, or lost in a crash."""
    waiting = {}
    for record in records:
        if may_have_effect(record) and "count" not in record:
            waiting[record["n"]] = record
        elif record["kind"].endswith("-result"):
            waiting.pop(record.get("request"), None)
    yield from waiting.values()


def _label(record: Record) -> str:
    if record["kind"] == "mcp":
        return f"MCP call {record.get('server')}.{record['tool']}"
    act = record.get("method") or "connection to"
    label = f"{act} {record.get('host', '(several hosts)')}:{record.get('port', '')}{record.get('path', '')}"
    label += "".join(f" {ref}" for ref in record.get("refs", ()))
    return label + (f" with {', '.join(record['secrets'])}" if record.get("secrets") else "")


def between(sandbox_id: str, start: int, end: int | None = None) -> list[Effect]:
    effects: dict[str, Effect] = {}
    waiting: dict[int, Effect] = {}
    later = reader.records(sandbox_id, _KINDS, after=start)
    for record in itertools.takewhile(lambda each: end is None or each["n"] < end, later):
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


def not_undone(sandbox_id: str, snapshot: str, rollback: int | None = None) -> list[Effect]:
    """The effects since a snapshot was taken, up to a "rollback" record or until now."""
    taken = reader.records(sandbox_id, ("snapshot",), where=lambda each: each.get("id") == snapshot)
    return between(sandbox_id, next((each["n"] for each in taken), 0), rollback)
