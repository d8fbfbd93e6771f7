"""The requests that wait for the user or were denied, and the calls to a supervisor about them."""

from typing import Literal

import msgspec

from sbx.policy.rules import Rule
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord

# The kind of an item that is a change to a file.
HELD_FILE = "file"

How = Literal["once", "always", "deny"]


class Item(msgspec.Struct, kw_only=True):
    """A listed request. It becomes "unanswered" if its client leaves or it times out, and may be retried."""

    id: str
    state: Literal["held", "unanswered", "denied"]
    kind: str
    summary: str
    time: float
    reason: str = ""
    hint: str = ""
    count: int = 1
    # Of the action and its body. Empty for a denial whose body was never read.
    digest: str = ""
    remedy: Rule | None = None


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
