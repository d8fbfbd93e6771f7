"""Replaces a flood of guest-caused records with counts."""

from typing import Any

from sbx.audit.chain import Record
from sbx.ratelimit import TokenBucket

Key = tuple[Any, ...]

# A guest decides how many of these there are.
TRAFFIC = frozenset(("egress", "egress-result", "mcp", "mcp-result", "approval-request"))
# The fields that counts are grouped by. When there are too many groups, only the first two are used.
_KEPT = ("decision", "secrets", "host", "port", "method", "server", "tool", "status", "outcome")

# (burst, records a second). A large install fits in the burst; repeating a denial adds little.
ALLOWED, DENIED, OVERALL = (5000, 10), (200, 0.2), (40_000, 40)
MAX_KEYS = 2000
FLUSH_AFTER = 10


def key_of(kind: str, fields: Record) -> Key:
    values = [kind, *map(fields.get, _KEPT)]
    for at, value in enumerate(values):
        if isinstance(value, str):
            values[at] = value[:255]
        elif value is not None and not isinstance(value, int):
            values[at] = tuple(map(str, value)) if isinstance(value, list | tuple) else ""
    return tuple(values)


def fields_of(key: Key) -> Record:
    return {name: value for name, value in zip(_KEPT, key[1:], strict=True) if value is not None}


def overflow_key(key: Key) -> Key:
    return key[:3] + (None,) * (len(key) - 3)


class FloodCounter:
    """Each kind of request has its own rate limit, so a flood of one kind does not hide another."""

    def __init__(self, now: float) -> None:
        self._buckets: dict[Key, TokenBucket] = {}
        self._overall = {sort: TokenBucket(*OVERALL) for sort in ("denied", "read", "act")}
        self._counts: dict[Key, int] = {}
        self._since = now

    def count_if_flooding(self, kind: str, fields: Record, now: float) -> bool:
        """Whether the record was counted, and so is not to be written."""
        outcome = kind.endswith("-result")
        # An outcome is written if its request was. Otherwise the request would look unfinished.
        if outcome and fields.get("request") != 0:
            return False
        key = key_of(kind, fields)
        reads = fields.get("method") in ("GET", "HEAD") and not fields.get("secrets")
        sort = "denied" if fields.get("decision") == "deny" else "read" if reads else "act"
        if not outcome and self._admits(key, sort, now):
            return False
        if not self._counts:
            self._since = now
        if key not in self._counts and len(self._counts) >= (200 if sort == "act" else 100):
            key = overflow_key(key)
        self._counts[key] = self._counts.get(key, 0) + 1
        return True

    def _admits(self, key: Key, sort: str, now: float) -> bool:
        if key not in self._buckets and len(self._buckets) >= MAX_KEYS:
            key = overflow_key(key)
        if key not in self._buckets:
            self._buckets[key] = TokenBucket(*(DENIED if sort == "denied" else ALLOWED))
            return self._buckets[key].take(now)
        return self._buckets[key].take(now) and self._overall[sort].take(now)

    def due(self, now: float) -> bool:
        return bool(self._counts) and now - self._since >= FLUSH_AFTER

    def counts(self) -> list[tuple[Key, int]]:
        return list(self._counts.items())

    def written(self, key: Key) -> None:
        del self._counts[key]
