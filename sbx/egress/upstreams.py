"""The upstream connections that serve one connection from the guest, and end with it."""

import asyncio
import dataclasses
import functools
import time

from sbx.egress.dial import Dialler, Link, ProtocolRefusedError
from sbx.egress.judge import Judge
from sbx.http.http1_client import Http1Call
from sbx.http.http2_client import Http2Client
from sbx.http.limits import Budget
from sbx.http.messages import Call, Request
from sbx.policy.decision import Decision

_MAX_IDLE = 16
_IDLE_SECONDS = 50


@dataclasses.dataclass(slots=True)
class Lease:
    """A connection that is ready for one request: `start` it or `cancel` it, without waiting in between."""

    owner: "Upstreams"
    link: Link
    shared: Http2Client | None
    reused: bool

    def start(self, request: Request) -> Call:
        if self.shared:
            return self.shared.call(request)
        if relay := self.link.relay:
            target = b"http://" + request.authority + request.target
            request = dataclasses.replace(request, target=target, headers=request.headers + relay.headers)
        release = functools.partial(self.owner.release, self.link)
        return Http1Call(self.link.pipe, self.owner.budget, request, release)

    def cancel(self) -> None:
        if not self.shared:
            self.owner.release(self.link, True)


class Upstreams:
    """The upstream is offered HTTP/2 if the guest speaks it, or if it will have nothing else."""

    def __init__(self, judge: Judge, budget: Budget, *, tls: bool, http2: bool) -> None:
        self.budget = budget
        self._judge = judge
        self._tls = tls
        self._try_http2 = http2
        self._idle: list[Link] = []
        self._shared: list[tuple[Link, Http2Client]] = []
        self._first = asyncio.Lock()
        self._closed = False

    async def lease(self, dialler: Dialler, decision: Decision, *, fresh: bool = False) -> Lease:
        if not fresh and (found := self._existing(decision)):
            return found
        if self._try_http2 and not decision.request.upgrade:
            # One connection may serve all the requests that are waiting, so they do not each dial.
            async with self._first:
                if not fresh and (found := self._existing(decision)):
                    return found
                if self._try_http2:
                    link = await dialler.dial(decision, tls=self._tls, protocols=("h2", "http/1.1"))
                    self._try_http2 = link.protocol == "h2" or not self._tls
                    return self._share(link) if self._try_http2 else Lease(self, link, None, False)
        plain = not self._tls and not decision.request.upgrade
        try:
            link = await dialler.dial(decision, tls=self._tls, protocols=("http/1.1",), plain_http=plain)
        except ProtocolRefusedError:
            if decision.request.upgrade:
                raise
            link = await dialler.dial(decision, tls=True, protocols=("h2",))
            self._try_http2 = True
            return self._share(link)
        return Lease(self, link, None, False)

    def release(self, link: Link, reusable: bool) -> None:
        if reusable and not self._closed and len(self._idle) < _MAX_IDLE:
            link.idle_since = time.monotonic()
            self._idle.append(link)
        else:
            link.socket.abort()

    def close(self) -> None:
        self._closed = True
        for link in self._idle:
            link.socket.abort()
        for _, client in self._shared:
            client.close()

    def _share(self, link: Link) -> Lease:
        for _, spent in self._shared:
            if spent.closing and not spent.streams:
                spent.close()
        self._shared = [each for each in self._shared if each[1].streams or not each[1].closing]
        client = Http2Client(link.pipe, self.budget, b"https" if self._tls else b"http")
        self._shared.append((link, client))
        return Lease(self, link, client, False)

    def _existing(self, decision: Decision) -> Lease | None:
        if decision.request.upgrade:
            return None
        for link, client in self._shared:
            if client.has_room and self._still_allowed(link, decision):
                return Lease(self, link, client, True)
        while self._idle:
            link = self._idle.pop()
            usable = (
                link.socket.quiet and link.pipe.quiet and time.monotonic() - link.idle_since < _IDLE_SECONDS
            )
            if usable and self._still_allowed(link, decision):
                return Lease(self, link, None, True)
            link.socket.abort()
        return None

    def _still_allowed(self, link: Link, decision: Decision) -> bool:
        return link.address is None or self._judge.vet(decision, link.address).allowed
