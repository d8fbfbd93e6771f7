"""State shared by a sandbox's proxy connections, and the tracking of each allowed transfer."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from sbx.audit.actions import Ledger
from sbx.config.tables import NetworkSettings
from sbx.egress.checker import DeniedError, PolicyChecker
from sbx.egress.credentials import Credentials
from sbx.egress.dial import Dialer, Network
from sbx.egress.holding import TokenMeter
from sbx.egress.spool import check_size
from sbx.egress.tls import TlsConnector
from sbx.errors import SbxError
from sbx.http.limits import BufferBudget
from sbx.policy.decision import Decision, Programs, Request
from sbx.policy.engine import Policy
from sbx.policy.names import Host
from sbx.ratelimit import TokenBucket
from sbx.secrets.logins import AgentLogin
from sbx.secrets.vault import Vault
from sbx.uplink.routes import Routes

_BURST_SECONDS = 10


class Holder(NamedTuple):
    """What it takes to hold a sandbox's writes."""

    ledger: Ledger
    policy: Callable[[], Policy]


class Gate:
    def __init__(self, checker: PolicyChecker, vault: Vault, folder: Path, settings: NetworkSettings) -> None:
        self.checker = checker
        self.vault = vault
        self.folder = folder
        self.holder: Holder | None = None
        self.budget = BufferBudget()
        self.network = Network()
        self.transfers: set[Transfer] = set()
        self.credentials = functools.lru_cache(maxsize=256)(self._credentials)
        self._rate = TokenBucket(0, 0)  # `configure` sets its limits
        self.configure(settings)

    def configure(self, settings: NetworkSettings) -> None:
        """Raises SbxError, and then changes nothing."""
        connector = TlsConnector(settings)
        self.dialer = Dialer(self.checker, self.budget, Routes(settings, os.environ), connector, self.network)
        self._max_open = settings.max_open_requests
        self._rate.rate = settings.max_requests_per_second
        self._rate.burst = self._rate.rate * _BURST_SECONDS

    def _credentials(self, host: Host, port: int, agents: tuple[str, ...] = ()) -> Credentials | None:
        """`agents` are those whose login rules allow the request."""
        # A rule allows both web ports, so the credential checks for 443 must also apply to 80.
        port = 443 if port == 80 else port
        grants = self.vault.at(host, port)
        known = self.vault.logins
        # The user may have said that a host takes the guest's own tokens.
        is_open = any(each.secret.binding.own_tokens for each in grants)
        logins = [each for each in known.values() if each.covers(host, port) and not is_open]
        logins += [known.get(name) or AgentLogin(name) for name in agents]
        return Credentials(grants, logins) if grants or logins else None

    def decide_connection(self, host: Host, port: int, programs: Programs = ()) -> Decision:
        # A write cannot be told from a read in what is not inspected, and a secret makes it so.
        has_secret = self.credentials(host, port) is not None or self.holder is not None
        return self.checker.decide(Request(host, port, has_secret=has_secret, programs=programs))

    def check_load(self, decision: Decision) -> None:
        if len(self.transfers) > self._max_open:
            limit, setting = f"{self._max_open} requests open at once", "max_open_requests"
        elif not self._rate.take(time.monotonic()):
            limit, setting = f"{self._rate.rate} requests a second", "max_requests_per_second"
        else:
            return
        hint = f"slow down, or raise {setting} under [network] in config.toml"
        raise DeniedError(decision.refused(f"the sandbox is over its limit of {limit}", hint), 429)

    def deny(self, decision: Decision) -> None:
        """Record a denial. The request stays denied even if recording fails."""
        with contextlib.suppress(SbxError):
            self.checker.record(decision)

    def review(self, changed_secrets: Collection[str] = ()) -> None:
        """After a change to rules or secrets, cancel the transfers that are no longer allowed."""
        self.credentials.cache_clear()
        for transfer in list(self.transfers):
            transfer.review(changed_secrets)


class Transfer:
    """One request or relayed connection, from its decision to its outcome. It belongs to the current task."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.decision: Decision | None = None  # set once it is allowed
        self.secrets: list[str] = []
        # Further fields of its record in the audit trail.
        self.details: dict[str, Any] = {}
        self.address: str | None = None
        self.status: int | None = None
        self.error: str | None = None
        self.sent = self.received = 0
        self.meter: TokenMeter | None = None
        self._number: int | None = None
        self._task = asyncio.current_task()
        self._started = time.monotonic()
        gate.transfers.add(self)

    async def approve(self, decision: Decision, body_digest: str = "") -> Decision:
        decision = await self.gate.checker.approve(decision, body_digest)
        # The rules may have changed between the approval and this task resuming.
        if decision.allowed and not (again := self.gate.checker.recheck(decision)).allowed:
            return again
        return decision

    def record(self, decision: Decision) -> None:
        """Call before sending anything. A request that cannot be recorded is denied."""
        try:
            extra: dict[str, Any] = {"secrets": self.secrets} if self.secrets else {}
            self._number = self.gate.checker.record(decision, **extra, **self.details)
        except SbxError as error:
            raise DeniedError(decision.refused(error.message, error.hint), 503) from None

    def denied(self, decision: Decision) -> None:
        if self._number is None:
            self.decision = None
        self.error = decision.reason
        self.gate.deny(decision)

    def count_sent(self, data: bytes) -> bytes:
        self.sent += len(data)
        if self.decision and self.decision.max_request is not None:
            check_size(self.decision, self.sent, self.decision.max_request, "body of")
        return data

    def count_received(self, data: bytes) -> bytes:
        self.received += len(data)
        if self.meter:
            self.meter.feed(data, cumulative=self.status != 101)
        if self.decision and self.decision.max_response is not None:
            check_size(self.decision, self.received, self.decision.max_response, "answer to")
        return data

    def review(self, changed_secrets: Collection[str]) -> None:
        if self.decision and self._task and (reason := self._reason_to_stop(self.decision, changed_secrets)):
            self.error = f"cut off: {reason}"
            self._task.cancel()

    def _reason_to_stop(self, decision: Decision, changed_secrets: Collection[str]) -> str | None:
        for name in self.secrets:
            if name in changed_secrets:
                return f'secret "{name}" was changed or revoked'
        request, checker = decision.request, self.gate.checker
        verdict = checker.recheck(decision)
        if verdict.allowed and self.address:
            verdict = checker.check_address(verdict, self.address)
        if not verdict.allowed:
            return verdict.reason
        if (
            not request.method
            and self.gate.decide_connection(request.host, request.port, request.programs).mode
            != decision.mode
        ):
            return f"{request} now has to be inspected"
        return None

    def close(self) -> None:
        self.gate.transfers.discard(self)
        if self.decision is None:
            return
        if self._number is None:  # nothing was sent, but its host name may have been looked up
            self.secrets = []
            with contextlib.suppress(DeniedError):
                self.record(self.decision)
        self.gate.checker.finished(
            self._number or 0,
            self.decision,
            status=self.status,
            sent=self.sent,
            received=self.received,
            duration=time.monotonic() - self._started,
            error=self.error,
            tokens=self.meter and self.meter.total,
        )
