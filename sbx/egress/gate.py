"""What all of a sandbox's connections share, and the record of each thing that is let through."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Collection
from pathlib import Path

from sbx.config.tables import NetworkSettings
from sbx.egress.credentials import Credentials
from sbx.egress.dial import Dialler, Network
from sbx.egress.holding import check_size
from sbx.egress.judge import DeniedError, Judge
from sbx.egress.limits import Budget, Rate
from sbx.egress.routes import Routes
from sbx.egress.tls import Verifier
from sbx.errors import SbxError
from sbx.policy.decision import Decision, Request
from sbx.policy.names import Host
from sbx.secrets.vault import Vault
from sbx.state import paths


class Gate:
    def __init__(self, judge: Judge, vault: Vault, folder: Path, settings: NetworkSettings) -> None:
        self.judge = judge
        self.vault = vault
        self.folder = folder
        self.budget = Budget()
        self.network = Network()
        self.passages: set[Passage] = set()
        self.credentials = functools.lru_cache(maxsize=256)(self._credentials)
        self._rate = Rate(settings.max_requests_per_second)
        self.configure(settings)

    def configure(self, settings: NetworkSettings) -> None:
        """Raises SbxError, and then changes nothing."""
        verifier = Verifier(paths.config_dir() / Path(name).expanduser() for name in settings.ca_files)
        self.dialler = Dialler(self.judge, self.budget, Routes(settings, os.environ), verifier, self.network)
        self._max_open = settings.max_open_requests
        self._rate.per_second = settings.max_requests_per_second

    def _credentials(self, host: Host, port: int) -> Credentials | None:
        # A rule opens both web ports, so what guards the one must guard the other.
        grants = self.vault.at(host, 443 if port == 80 else port)
        return Credentials(grants) if grants else None

    def decide_connection(self, host: Host, port: int) -> Decision:
        return self.judge.decide(Request(host, port, has_secret=self.credentials(host, port) is not None))

    def check_load(self, decision: Decision) -> None:
        if len(self.passages) > self._max_open:
            limit, setting = f"{self._max_open} requests open at once", "max_open_requests"
        elif not self._rate.admits():
            limit, setting = f"{self._rate.per_second} requests a second", "max_requests_per_second"
        else:
            return
        hint = f"slow down, or raise {setting} under [network] in config.toml"
        raise DeniedError(decision.refused(f"the sandbox is over its limit of {limit}", hint), 429)

    def deny(self, decision: Decision) -> None:
        """A refusal stands whether or not it can be recorded."""
        with contextlib.suppress(SbxError):
            self.judge.record(decision)

    def review(self, changed_secrets: Collection[str] = ()) -> None:
        """Rules or secrets changed: cut whatever would not be let through now."""
        self.credentials.cache_clear()
        for passage in list(self.passages):
            passage.review(changed_secrets)


class Passage:
    """One request or relayed connection, from its decision to its outcome. It belongs to the current task."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.decision: Decision | None = None  # set once it is allowed
        self.secrets: list[str] = []
        self.address: str | None = None
        self.status: int | None = None
        self.error: str | None = None
        self.sent = self.received = 0
        self._number: int | None = None
        self._task = asyncio.current_task()
        self._began = time.monotonic()
        gate.passages.add(self)

    async def approve(self, decision: Decision, body_digest: str = "") -> Decision:
        decision = await self.gate.judge.approve(decision, body_digest)
        # The rules may have changed between the answer and this task's turn.
        if decision.allowed and not (again := self.gate.judge.rejudge(decision)).allowed:
            return again
        return decision

    def record(self, decision: Decision) -> None:
        """Before anything is sent. If it cannot be recorded, it is refused."""
        try:
            extra = {"secrets": self.secrets} if self.secrets else {}
            self._number = self.gate.judge.record(decision, **extra)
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
        if self.decision and self.decision.max_response is not None:
            check_size(self.decision, self.received, self.decision.max_response, "answer to")
        return data

    def review(self, changed_secrets: Collection[str]) -> None:
        if self.decision and self._task and (objection := self._objection(self.decision, changed_secrets)):
            self.error = f"cut off: {objection}"
            self._task.cancel()

    def _objection(self, decision: Decision, changed_secrets: Collection[str]) -> str | None:
        for name in self.secrets:
            if name in changed_secrets:
                return f'secret "{name}" was changed or revoked'
        request, judge = decision.request, self.gate.judge
        verdict = judge.rejudge(decision)
        if verdict.allowed and self.address:
            verdict = judge.vet(verdict, self.address)
        if not verdict.allowed:
            return verdict.reason
        if (
            not request.method
            and self.gate.decide_connection(request.host, request.port).mode != decision.mode
        ):
            return f"{request} now has to be inspected"
        return None

    def close(self) -> None:
        self.gate.passages.discard(self)
        if self.decision is None:
            return
        if self._number is None:  # it never got as far as sending, but its name may have been looked up
            self.secrets = []
            with contextlib.suppress(DeniedError):
                self.record(self.decision)
        self.gate.judge.finished(
            self._number or 0,
            self.decision,
            status=self.status,
            sent=self.sent,
            received=self.received,
            duration=time.monotonic() - self._began,
            error=self.error,
        )
