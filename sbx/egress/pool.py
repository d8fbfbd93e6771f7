"""The pool of upstream connections for one guest connection. They close when it does."""

import asyncio
import dataclasses
import functools
import time

from sbx.egress.checker import PolicyChecker
from sbx.egress.dial import Dialer, ProtocolRefusedError, UpstreamConnection
from sbx.http.http1_client import Http1Request
from sbx.http.http2_client import Http2Client
from sbx.http.limits import BufferBudget
from sbx.http.messages import HttpRequest, OutgoingRequest
from sbx.policy.decision import Decision

_MAX_IDLE = 16
_IDLE_SECONDS = 50


@dataclasses.dataclass(slots=True)
class Lease:
    """A connection reserved for one request. Call `start` or `cancel` before any await."""

    owner: "ConnectionPool"
    connection: UpstreamConnection
    shared: Http2Client | None
    reused: bool

    def start(self, request: HttpRequest) -> OutgoingRequest:
        if self.shared:
            return self.shared.open_request(request)
        if proxy := self.connection.proxy:
            target = b"http://" + request.authority + request.target
            request = dataclasses.replace(request, target=target, headers=request.headers + proxy.headers)
        release = functools.partial(self.owner.release, self.connection)
        return Http1Request(self.connection.pipe, self.owner.budget, request, release)

    def cancel(self) -> None:
        if not self.shared:
            self.owner.release(self.connection, True)


class ConnectionPool:
    """Offers HTTP/2 to the upstream if the guest uses it, or if the upstream accepts nothing else."""

    def __init__(self, checker: PolicyChecker, budget: BufferBudget, *, tls: bool, http2: bool) -> None:
        self.budget = budget
        self._checker = checker
        self._tls = tls
        self._try_http2 = http2
        self._idle: list[UpstreamConnection] = []
        self._shared: list[tuple[UpstreamConnection, Http2Client]] = []
        self._first = asyncio.Lock()
        self._closed = False

    async def lease(self, dialer: Dialer, decision: Decision, *, fresh: bool = False) -> Lease:
        if not fresh and (found := self._existing(decision)):
            return found
        if self._try_http2 and not decision.request.upgrade:
            # One HTTP/2 connection can serve all waiting requests, so only the first one connects.
            async with self._first:
                if not fresh and (found := self._existing(decision)):
                    return found
                if self._try_http2:
                    connection = await dialer.dial(decision, tls=self._tls, protocols=("h2", "http/1.1"))
                    self._try_http2 = connection.protocol == "h2" or not self._tls
                    return (
                        self._share(connection) if self._try_http2 else Lease(self, connection, None, False)
                    )
        plain = not self._tls and not decision.request.upgrade
        try:
            connection = await dialer.dial(decision, tls=self._tls, protocols=("http/1.1",), plain_http=plain)
        except ProtocolRefusedError:
            if decision.request.upgrade:
                raise
            connection = await dialer.dial(decision, tls=True, protocols=("h2",))
            self._try_http2 = True
            return self._share(connection)
        return Lease(self, connection, None, False)

    def release(self, connection: UpstreamConnection, reusable: bool) -> None:
        if reusable and not self._closed and len(self._idle) < _MAX_IDLE:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.socket.abort()

    def close(self) -> None:
        self._closed = True
        for connection in self._idle:
            connection.socket.abort()
        for _, client in self._shared:
            client.close()

    def _share(self, connection: UpstreamConnection) -> Lease:
        for _, old in self._shared:
            if old.closing and not old.streams:
                old.close()
        self._shared = [each for each in self._shared if each[1].streams or not each[1].closing]
        client = Http2Client(connection.pipe, self.budget, b"https" if self._tls else b"http")
        self._shared.append((connection, client))
        return Lease(self, connection, client, False)

    def _existing(self, decision: Decision) -> Lease | None:
        if decision.request.upgrade:
            return None
        for connection, client in self._shared:
            if client.has_room and self._still_allowed(connection, decision):
                return Lease(self, connection, client, True)
        while self._idle:
            connection = self._idle.pop()
            usable = (
                connection.socket.idle
                and connection.pipe.idle
                and time.monotonic() - connection.idle_since < _IDLE_SECONDS
            )
            if usable and self._still_allowed(connection, decision):
                return Lease(self, connection, None, True)
            connection.socket.abort()
        return None

    def _still_allowed(self, connection: UpstreamConnection, decision: Decision) -> bool:
        return connection.address is None or self._checker.check_address(decision, connection.address).allowed
