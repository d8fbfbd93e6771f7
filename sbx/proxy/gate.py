"""State shared by a sandbox's proxy connections, and the tracking of each allowed transfer.

Where the sandbox's writes are held, this also tells a write from a read. The policy decides all the rest.
"""

import asyncio
import contextlib
import functools
import re
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

from sbx.audit.actions import Action, Ledger
from sbx.base.errors import SbxError
from sbx.base.ratelimit import TokenBucket
from sbx.base.text import one_line
from sbx.base.values import show_size
from sbx.config.settings import NetworkSettings
from sbx.http.messages import BufferBudget, HttpRequest
from sbx.http.names import Host
from sbx.policy.decision import READ_METHODS, Decision, Programs, Request
from sbx.policy.engine import Policy
from sbx.policy.rules import git_operation
from sbx.policy.service import PolicyService
from sbx.proxy.bodies import check_size
from sbx.proxy.credentials import Credentials
from sbx.proxy.dial import Dialer, Network
from sbx.proxy.refusals import DeniedError
from sbx.secrets.logins import AgentLogin
from sbx.secrets.vault import Vault

# These headers make many servers act on another method or path than the one that was checked.
METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
PATH_OVERRIDES = (b"x-original-url", b"x-rewrite-url")
_OVERRIDES = METHOD_OVERRIDES + PATH_OVERRIDES
_GIT_READS = ("application/x-git-upload-pack-request", "application/vnd.git-lfs+json")
# sbx's own rules under these sources let through only what a download or a model call needs.
_READING = ("profile:", "preset:packages", "preset:github-read")
_MAX_PREVIEW = 200
_BURST_SECONDS = 10
_USAGE = re.compile(
    rb'"((?:input|output|prompt|completion|cache_read_input|cache_creation_input)_tokens'
    rb'|(?:prompt|candidates|thoughts)TokenCount)": ?([0-9]{1,9})[,}\s]'
)


@functools.lru_cache(maxsize=2)
def _harmless(policy: Policy) -> Policy:
    return Policy(
        [rule for rule in policy.rules if rule.opens and (rule.model or rule.source.startswith(_READING))]
    )


def is_graphql(request: Request) -> bool:
    return request.path.rstrip("/").casefold().endswith("/graphql")


def effect_of(request: Request, http: HttpRequest, policy: Policy) -> Literal["read", "write"]:
    """Whatever is not known to read is a write. A push must have its refs, and GraphQL its operations."""
    query = request.target.partition("?")[2]
    operation = git_operation(request.method, request.path, query)
    if any(name in _OVERRIDES for name, _ in http.headers):
        is_read = False
    elif operation and operation.step == "push":
        is_read = request.refs == () and request.size == len(b"0000")  # how git tests its login
    elif is_graphql(request) and (request.method not in READ_METHODS or query or request.size != 0):
        kinds = {each.kind for each in request.operations or ()}
        is_read = kinds == {"query"} and not query
    elif request.upgrade or (request.method not in READ_METHODS and not operation):
        is_read = _harmless(policy).decide(request).allowed
    else:
        is_read = request.method in READ_METHODS or request.content_type.partition(";")[0] in _GIT_READS
    return "read" if is_read else "write"


def action_of(request: Request, http: HttpRequest, body_digest: str, size: int, start: bytes) -> Action:
    """`start` is the beginning of its body."""
    refs = {each.name: each.new for each in request.refs or ()}
    _, mark, query = request.target.partition("?")
    parts = [str(request) + one_line(mark + query, 200)]
    for each in request.refs or ():
        parts.append(f"delete {each.name}" if each.deletes else f"set {each.name} to {each.new[:10]}")
    for name, value in http.headers:
        if name in _OVERRIDES:
            parts.append(f"as {one_line(value.decode('latin-1'), 200)}")
    if size and not refs:
        parts.append(f"{show_size(size)}: {one_line(start.decode(errors='replace'), _MAX_PREVIEW)}")
    headers = [[name.decode("latin-1"), value.decode("latin-1")] for name, value in http.headers]
    sent = {"host": str(request.host), "port": request.port, "tls": request.tls, "method": request.method}
    sent |= {"target": request.target, "authority": http.authority.decode("latin-1"), "headers": headers}
    return Action(
        kind="http", request=sent, body_digest=body_digest, size=size, summary=", ".join(parts), refs=refs
    )


class TokenMeter:
    """Reads the usage that a model's API reports in one response."""

    def __init__(self) -> None:
        self._tail = b""
        self._counts: dict[bytes, int] = {}

    def feed(self, data: bytes, cumulative: bool) -> None:
        """A stream repeats its running totals. A WebSocket carries many responses, each with its own."""
        text, end = self._tail + data, 0
        for found in _USAGE.finditer(text):
            before, count, end = self._counts.get(found[1], 0), int(found[2]), found.end()
            self._counts[found[1]] = max(before, count) if cumulative else before + count
        self._tail = text[max(end, len(text) - 64) :]

    @property
    def total(self) -> int | None:
        return sum(self._counts.values()) or None


class Gate:
    def __init__(self, policy: PolicyService, vault: Vault, folder: Path, settings: NetworkSettings) -> None:
        self.policy = policy
        self.vault = vault
        self.folder = folder
        # Set if the sandbox's writes are held, to be sent later.
        self.ledger: Ledger | None = None
        # Gets the events of `model_calls`.
        self.emit: Callable[..., None] = lambda event, **details: None
        self.budget = BufferBudget()
        self.network = Network()
        self.transfers: set[Transfer] = set()
        self.credentials = functools.lru_cache(maxsize=256)(self._credentials)
        self._rate = TokenBucket(0, 0)  # `configure` sets its limits
        self.configure(settings)

    def configure(self, settings: NetworkSettings) -> None:
        """Raises SbxError, and then changes nothing."""
        self.dialer = Dialer(self.policy, self.budget, settings, self.network)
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
        has_secret = self.credentials(host, port) is not None or self.ledger is not None
        return self.policy.decide(Request(host, port, has_secret=has_secret, programs=programs))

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
            self.policy.record(decision)

    def hold_writes(self, ledger: Ledger) -> None:
        """From now on. What is under way may be a write, or uninspected, so it ends."""
        self.ledger = ledger
        for transfer in list(self.transfers):
            transfer.stop("the sandbox may only read from now on")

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

    @property
    def is_idle(self) -> bool:
        """Whether it is open only in case that it is needed again."""
        return False

    async def approve(self, decision: Decision, body_digest: str = "") -> Decision:
        decision = await self.gate.policy.approve(decision, body_digest)
        # The rules may have changed between the approval and this task resuming.
        if decision.allowed and not (again := self.gate.policy.recheck(decision)).allowed:
            return again
        return decision

    def record(self, decision: Decision) -> None:
        """Call before sending anything. A request that cannot be recorded is denied."""
        try:
            extra: dict[str, Any] = {"secrets": self.secrets} if self.secrets else {}
            self._number = self.gate.policy.record(decision, **extra, **self.details)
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
        if self.decision and (reason := self._reason_to_stop(self.decision, changed_secrets)):
            self.stop(reason)

    def stop(self, reason: str) -> None:
        if self._task:
            self.error = f"cut off: {reason}"
            self._task.cancel()

    def _reason_to_stop(self, decision: Decision, changed_secrets: Collection[str]) -> str | None:
        for name in self.secrets:
            if name in changed_secrets:
                return f'secret "{name}" was changed or revoked'
        request, policy = decision.request, self.gate.policy
        verdict = policy.recheck(decision)
        if verdict.allowed and self.address:
            verdict = policy.check_address(verdict, self.address)
        if not verdict.allowed:
            return verdict.reason
        if request.method:
            return None
        mode = self.gate.decide_connection(request.host, request.port, request.programs).mode
        return None if mode == decision.mode else f"{request} now has to be inspected"

    def close(self) -> None:
        self.gate.transfers.discard(self)
        if self.decision is None:
            return
        if self._number is None:  # nothing was sent, but its host name may have been looked up
            self.secrets = []
            with contextlib.suppress(DeniedError):
                self.record(self.decision)
        self.gate.policy.finished(
            self._number or 0,
            self.decision,
            status=self.status,
            sent=self.sent,
            received=self.received,
            duration=time.monotonic() - self._started,
            error=self.error,
            tokens=self.meter and self.meter.total,
        )
