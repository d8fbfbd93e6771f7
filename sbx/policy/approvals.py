"""What waits for the user's word, and the approvals that were given. No I/O; the caller brings the time.

An approval is bound to the action, its body, the policy and the generation. It works once, briefly.
"""

import hashlib
import json
import os
from typing import Any, Literal, NamedTuple

import msgspec

from sbx.policy.decision import Decision, Request
from sbx.policy.rules import Rule

MAX_LISTED = 200

State = Literal["held", "unanswered", "denied"]


class Answer(NamedTuple):
    approved: bool
    reason: str
    id: str


class Item(msgspec.Struct, kw_only=True):
    """One that was held until its client left or its time ran out is "unanswered", and may be retried."""

    id: str
    state: State
    kind: str
    summary: str
    time: float
    reason: str = ""
    hint: str = ""
    count: int = 1
    # Of the action and its body. Empty for a denial whose body was never read.
    digest: str = ""
    remedy: Rule | None = None


def action_of(request: Request, body_digest: str) -> dict[str, Any]:
    refs = [(ref.name, ref.old, ref.new) for ref in request.refs or ()]
    line = [request.tls, request.host, request.port, request.method, request.target, request.upgrade]
    return {"request": line, "content_type": request.content_type, "refs": refs, "body": body_digest}


def digest_of(kind: str, action: Any) -> str:
    return hashlib.sha256(json.dumps([kind, action], sort_keys=True, default=repr).encode()).hexdigest()


class Approval(NamedTuple):
    """All of it must be the same when the action comes again."""

    digest: str
    revision: int
    policy: str
    generation: int


class Ledger:
    def __init__(self) -> None:
        self.items: dict[str, Item] = {}
        self._denials: dict[tuple[str, str], tuple[Item, Request]] = {}
        self._banked: dict[Approval, tuple[str, float]] = {}

    def open(self, state: State, **details: Any) -> Item:
        """Ids are random, so that an answer never lands on a later request that took the same place."""
        while (name := os.urandom(3).hex()) in self.items:
            continue
        item = self.items[name] = Item(id=name, state=state, **details)
        if len(self.items) > MAX_LISTED:
            # A guest makes denials at will, so they never push out a question that is still open.
            oldest = next((each for each, _ in self._denials.values()), None)
            self.close(oldest or next(each for each in self.items.values() if each.state != "held"))
        return item

    def denial(self, decision: Decision, digest: str, now: float) -> Item:
        about = {name: getattr(decision, name) for name in ("reason", "hint", "remedy")}
        item = self.open(
            "denied", kind="egress", summary=str(decision.request), digest=digest, time=now, **about
        )
        self._denials[item.reason, item.hint] = (item, decision.request)
        return item

    def repeat(self, decision: Decision, now: float) -> bool:
        """Count a denial that is listed already. A digest stands for one request, so another voids it."""
        if (known := self._denials.get((decision.reason, decision.hint))) is None:
            return False
        item, first = known
        item.count, item.time = item.count + 1, now
        if decision.request != first:
            item.digest = ""
        return True

    def close(self, item: Item) -> None:
        self.items.pop(item.id, None)
        if item.state == "denied":
            self._denials.pop((item.reason, item.hint), None)

    def bank(self, approval: Approval, name: str, until: float) -> None:
        self._banked[approval] = (name, until)

    @property
    def has_approvals(self) -> bool:
        return bool(self._banked)

    def holds(self, approval: Approval, now: float) -> bool:
        self._banked = {key: entry for key, entry in self._banked.items() if entry[1] > now}
        return approval in self._banked

    def spend(self, approval: Approval, now: float) -> str | None:
        return self._banked.pop(approval)[0] if self.holds(approval, now) else None

    def void_approvals(self) -> None:
        self._banked.clear()
