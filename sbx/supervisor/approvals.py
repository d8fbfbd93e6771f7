"""Holding actions until the user answers, and taking those answers."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from sbx.config.units import show_duration
from sbx.errors import NotFoundError
from sbx.policy.approvals import MAX_LISTED, Answer, Approval, ApprovalQueue, Item, action_of, digest_of
from sbx.policy.decision import Decision, Request
from sbx.policy.engine import Policy
from sbx.supervisor.notify import Notifier
from sbx.supervisor.service import Context
from sbx.text import one_line

MAX_HELD = 64
RULES_CHANGED = "the rules changed meanwhile"


class Approvals:
    def __init__(self, context: Context, current: Callable[[], Policy]) -> None:
        self.context = context
        self.ledger = ApprovalQueue()
        self._current = current
        self._held: dict[str, asyncio.Future[Answer]] = {}
        self._always: dict[str, Callable[[], None]] = {}
        self._requests: dict[str, Request] = {}
        self._notifier = Notifier(context)

    def _bound(self, digest: str) -> Approval:
        policy = self._current()
        return Approval(digest, policy.revision, policy.digest, self.context.generation)

    def is_approved(self, digest: str) -> bool:
        return self.ledger.is_approved(self._bound(digest), time.time())

    def keep_for_retry(self, item: Item) -> None:
        self.ledger.approve(
            self._bound(item.digest), item.id, time.time() + self.context.settings.approvals.valid_for
        )

    async def ask(
        self,
        kind: str,
        summary: str,
        action: Any,
        always: Callable[[], None] | None,
        about: Decision | None = None,
    ) -> Answer:
        digest, summary, reason = (
            digest_of(kind, action),
            one_line(summary, 600),
            about.reason if about else "",
        )
        if name := self.ledger.consume(self._bound(digest), time.time()):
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
        if about:
            self._requests[item.id] = about.request
            # Shown to the user first, since "always" allows everything that the rule matches.
            if (rule := about.rule) and (rule.effect, rule.source) == ("ask", "sandbox"):
                item.remedy = replace(rule, effect="allow")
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
            self._requests.pop(item.id, None)
            item.state = "unanswered"

    def denied(self, decision: Decision) -> None:
        request = decision.request
        if self.ledger.repeat(decision, time.time()):
            return
        # The proxy also refuses requests for reasons that no approval or rule can change.
        by_rules = self._current().decide(request).reason == decision.reason
        whole = by_rules and decision.remedy and request.method and request.size == 0
        digest = digest_of("egress", action_of(request, "")) if whole else ""
        item = self.ledger.denial(decision, digest, time.time())
        if by_rules:
            self._requests[item.id] = request
        if len(self._requests) > 2 * MAX_LISTED:
            self._requests = {k: v for k, v in self._requests.items() if k in self.ledger.items}
        where = {"host": request.host, "port": request.port, "method": request.method}
        path = one_line(request.path, 500)
        self.context.emit("denial", id=item.id, **where, path=path, reason=item.reason, hint=item.hint)
        self._notifier.denied(item)

    def find(self, name: str) -> Item:
        if name not in self.ledger.items:
            raise NotFoundError(
                f"nothing waits under the id {name!r} any more", "`sbx approve` lists what does"
            )
        return self.ledger.items[name]

    def always(self, item: Item) -> Callable[[], None] | None:
        return self._always.get(item.id)

    def resolve(self, item: Item, approved: bool, reason: str) -> bool:
        """Returns whether the request was still waiting."""
        self.ledger.close(item)
        waiter = self._held.get(item.id)
        if waiter is None or waiter.done():
            return False
        waiter.set_result(Answer(approved, reason, item.id))
        return True

    def reconsider(self) -> None:
        """After a policy change, drop the held requests that a rule now decides, and outdated denials."""
        policy = self._current()
        self.ledger.clear_approvals()
        for item in list(self.ledger.items.values()):
            if request := self._requests.get(item.id):
                effect = policy.decide(request).effect
                if effect != ("ask" if item.state == "held" else "deny"):
                    self.resolve(item, False, RULES_CHANGED)

    def end(self) -> None:
        for item in list(self.ledger.items.values()):
            self.resolve(item, False, "the sandbox was stopped or resumed meanwhile")
        self.ledger.clear_approvals()

    @property
    def waiting(self) -> int:
        return len(self._held)
