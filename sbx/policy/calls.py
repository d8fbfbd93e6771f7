"""The calls to a supervisor about its policy and what waits for approval."""

from typing import Literal

import msgspec

from sbx.control.client import on_supervisor
from sbx.policy.approvals import Item
from sbx.state.sandbox import SandboxRecord


class PolicyStatus(msgspec.Struct):
    revision: int
    problem: str  # why the stored rules cannot be read, or ""
    totals: dict[str, int]  # requests "allowed" and "denied", bytes "sent" and "received"
    items: list[Item]


@on_supervisor("policy.status")
def policy_status(sandbox: SandboxRecord) -> PolicyStatus: ...


@on_supervisor("policy.answer", timeout=30)
def answer_approval(sandbox: SandboxRecord, item_id: str, how: Literal["once", "always", "deny"]) -> bool:
    """Returns whether the guest's request was still waiting for the answer."""


@on_supervisor("policy.send-action")
def send_action(sandbox: SandboxRecord, digest: str) -> None:
    """Send a held action, which the user has approved."""
