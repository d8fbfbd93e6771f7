"""The list of requests that wait for the user or were denied, and the calls to a supervisor about them."""

import hashlib
import json
import os
from typing import Any, Literal, NamedTuple

import msgspec

from sbx.policy.decision import Decision, Request
from sbx.policy.rules import Rule
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord

MAX_LISTED = 200
# The kind of an item that is a change to a file.
HELD_FILE = "file"

State = Literal["held", "unanswered", "denied"]
How = Literal["once", "always", "deny"]


class Answer(NamedTuple):
    approved: bool
    reason: str
    id: str


class Item(msgspec.Struct, kw_only=True):
    """A listed request. It becomes "unanswered" if its client leaves or it times out, and may be retried."""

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


class RequestList:
    def __init__(self) -> None:
        self.items: dict[str, Item] = {}
        self._denials: dict[tuple[str, str], tuple[Item, Request]] = {}

    def open(self, state: State, **details: Any) -> Item:
        """Ids are random, so that a late answer cannot apply to a different request."""
        while (name := os.urandom(3).hex()) in self.items:
            continue
        item = self.items[name] = Item(id=name, state=state, **details)
        if len(self.items) > MAX_LISTED:
            # A guest can cause any number of denials, so they never evict a request that is still waiting.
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
        """Count a repeat of a listed denial. If the request differs, the item's digest no longer applies."""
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


class Pending(msgspec.Struct):
    sandbox_id: str
    sandbox: str
    item: Item


class Traffic(msgspec.Struct):
    """Totals count from the start of the sandbox's supervisor."""

    id: str
    name: str
    state: str
    memory: int = 0
    allowed: int = 0
    denied: int = 0
    held: int = 0
    sent: int = 0
    received: int = 0
    problem: str = ""


class PolicyStatus(msgspec.Struct):
    revision: int
    problem: str  # why the stored rules cannot be read, or ""
    totals: dict[str, int]  # requests "allowed" and "denied", bytes "sent" and "received"
    items: list[Item]


@on_supervisor("policy.status")
def policy_status(sandbox: SandboxRecord) -> PolicyStatus: ...


@on_supervisor("policy.answer", timeout=30)
def answer_approval(sandbox: SandboxRecord, item_id: str, how: How) -> bool:
    """Returns whether the guest's request was still waiting for the answer."""


@on_supervisor("policy.send-action")
def send_action(sandbox: SandboxRecord, digest: str) -> None:
    """Send a held action, which the user has approved."""


@on_supervisor("mcp.mark")
def mark_sensitive(sandbox: SandboxRecord, server: str) -> None: ...
