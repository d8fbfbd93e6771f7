"""Holding actions until the user answers, and taking those answers."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from sbx.config.units import show_duration
from sbx.errors import SbxError
from sbx.policy.approvals import Answer, Item, Ledger, digest_of
from sbx.policy.decision import Decision
from sbx.supervisor.notify import Notifier
from sbx.supervisor.service import Context
from sbx.text import one_line

MAX_HELD = 64


class Approvals:
    """The approvals of one generation. `binding` stands for the policy in force."""

    def __init__(self, context: Context, binding: Callable[[], str]) -> None:
        self.context = context
        self.ledger = Ledger()
        self._binding = binding
        self._held: dict[str, asyncio.Future[Answer]] = {}
        self._always: dict[str, Callable[[], None]] = {}
        self._notifier = Notifier(context)

    def digest(self, kind: str, action: Any) -> str:
        return digest_of(kind, action, self._binding(), self.context.generation)

    async def ask(
        self, kind: str, summary: str, action: Any, always: Callable[[], None] | None, reason: str = ""
    ) -> Answer:
        digest, summary = self.digest(kind, action), one_line(summary, 600)
        if name := self.ledger.spend(digest, time.time()):
            self.context.audit.record("approval", id=name, event="used", digest=digest, summary=summary)
            return Answer(True, "approved", name)
        if len(self._held) >= MAX_HELD:
            return Answer(False, f"{MAX_HELD} requests are already waiting for approval", "")
        for earlier in [each for each in self.ledger.items.values() if each.digest == digest]:
            if earlier.state != "held":
                self.ledger.close(earlier)
        item = self.ledger.open(
            "held", kind=kind, summary=summary, reason=reason, digest=digest, time=time.time()
        )
        self._always = {name: act for name, act in self._always.items() if name in self.ledger.items}
        if always:
            self._always[item.id] = always
        waiter = self._held[item.id] = asyncio.get_running_loop().create_future()
        timeout = self.context.settings.approvals.timeout
        try:
            self.context.audit.record("approval-request", id=item.id, of=kind, digest=digest, summary=summary)
            self.context.emit("approval-request", id=item.id, kind=kind, summary=summary)
            self._notifier.held(item)
            await asyncio.wait([waiter], timeout=timeout)
            late = f"no answer came within {show_duration(timeout)}; `sbx approve {item.id}`, then try again"
            return waiter.result() if waiter.done() else Answer(False, late, item.id)
        finally:
            del self._held[item.id]
            item.state = "unanswered"

    def denied(self, decision: Decision, digest: str) -> None:
        request = decision.request
        item = self.ledger.denial(
            kind="egress",
            summary=str(request),
            reason=decision.reason,
            hint=decision.hint,
            remedy=decision.remedy,
            digest=digest,
            time=time.time(),
        )
        if item.count == 1:
            where = {"host": request.host, "port": request.port, "method": request.method}
            path = one_line(request.path, 500)
            self.context.emit("denial", id=item.id, **where, path=path, reason=item.reason, hint=item.hint)
            self._notifier.denied(item)

    def find(self, name: str) -> Item:
        if name not in self.ledger.items:
            raise SbxError(f"nothing waits under the id {name!r} any more", "`sbx approve` lists what does")
        return self.ledger.items[name]

    def always(self, item: Item) -> Callable[[], None] | None:
        return self._always.get(item.id)

    def settle(self, item: Item, approved: bool, reason: str) -> bool:
        """Returns whether the request was still there to hear it."""
        self.ledger.close(item)
        waiter = self._held.get(item.id)
        if waiter is None or waiter.done():
            return False
        waiter.set_result(Answer(approved, reason, item.id))
        return True

    def end(self) -> None:
        for item in list(self.ledger.items.values()):
            self.settle(item, False, "the sandbox was stopped or resumed meanwhile")
        self.ledger.void_approvals()

    @property
    def waiting(self) -> int:
        return len(self._held)
