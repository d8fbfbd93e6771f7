"""The proxy's interface to the policy. The proxy makes no decisions itself."""

from typing import Any, Protocol

from sbx.policy.decision import Decision, Request
from sbx.policy.engine import Policy


class PolicyChecker(Protocol):
    @property
    def current(self) -> Policy: ...

    def decide(self, request: Request) -> Decision: ...

    async def approve(self, decision: Decision, body_digest: str = "") -> Decision: ...

    def check_address(self, decision: Decision, address: str) -> Decision: ...

    def recheck(self, decision: Decision) -> Decision: ...

    def record(self, decision: Decision, **extra: Any) -> int: ...

    def finished(self, number: int, decision: Decision, **outcome: Any) -> None: ...

    def redirected(self, decision: Decision, location: str) -> None: ...


class DeniedError(Exception):
    def __init__(self, decision: Decision, status: int = 403) -> None:
        super().__init__(decision.reason)
        self.decision = decision
        self.status = status
