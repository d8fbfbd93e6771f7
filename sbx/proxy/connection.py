"""Handles a connection from the guest: detect its protocol, then inspect, relay or refuse it.

The guest only states the host and port that it wants. SNI and every request must name that same host.
"""

import asyncio
import contextlib
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable

from sbx.base.errors import SbxError
from sbx.channel.mux import Stream
from sbx.http.http1 import Http1Server
from sbx.http.http2 import Http2Server
from sbx.http.messages import HttpRequest, HttpResponse, MalformedError, Pipe, ResponseWriter, finish, splice
from sbx.http.names import BadNameError, Host, canonical_host
from sbx.policy.decision import Decision, Programs, Request
from sbx.policy.rules import WEB_PORTS
from sbx.proxy.dial import ConnectionPool
from sbx.proxy.exchange import Exchange
from sbx.proxy.gate import Gate, Transfer
from sbx.proxy.refusals import DeniedError, http_refusal, raw_refusal
from sbx.proxy.screening import Destination
from sbx.proxy.tls import CertificateAuthority, TlsPipe, read_hello

log = logging.getLogger(__name__)

_TLS = b"\x16"
_HTTP2 = b"PRI * HTTP/2.0"
_HTTP = re.compile(rb"[A-Z-]+ \S+ HTTP/|(?:GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) /\S{1000}")
# How long to wait for the client's first bytes before assuming that the server speaks first.
SERVER_FIRST_TIMEOUT = 0.2
_FIRST_BYTES_TIMEOUT = 5
# Some clients abandon one or two handshakes in normal use.
_FAILURES_TO_REPORT = 3

# Asks the guest, for each program that the host's rules name, whether it opened the stream.
AskPrograms = Callable[[Stream, Host, int], Awaitable[Programs]]


class Proxy:
    def __init__(self, gate: Gate, authority: CertificateAuthority, ask_programs: AskPrograms) -> None:
        self._ask_programs = ask_programs
        self.gate = gate
        self.authority = authority
        self.failed_handshakes: Counter[Host] = Counter()

    async def connect(self, stream: Stream, name: str, port: int) -> None:
        try:
            host = canonical_host(name)
        except BadNameError as error:
            unnamed = Decision(Request(Host("invalid"), port), "deny")
            self.gate.deny(unnamed.refused(error.message, error.hint))
            return stream.abort()
        programs = await self._ask_programs(stream, host, port)
        # A separate task, because a connection is cut off by cancelling its task.
        serving = asyncio.create_task(_GuestConnection(self, host, port, programs).serve(stream))
        closed = asyncio.create_task(stream.closed.wait())
        self.gate.budget.count(+1)
        try:
            await asyncio.wait((serving, closed), return_when=asyncio.FIRST_COMPLETED)
            if not serving.done():  # what the guest sent before it closed may still be on its way out
                await asyncio.wait((serving,), timeout=_FIRST_BYTES_TIMEOUT)
        finally:
            self.gate.budget.count(-1)
            closed.cancel()
            if serving.cancel() or serving.cancelled():
                stream.abort()
            elif failure := serving.exception():
                stream.abort()
                if not isinstance(failure, OSError):
                    log.error("a connection failed", exc_info=failure)
        return None


class _GuestConnection:
    def __init__(self, proxy: Proxy, host: Host, port: int, programs: Programs) -> None:
        self._programs = programs
        self._proxy = proxy
        self._gate = proxy.gate
        self._host = host
        self._port = port
        self._decision = self._gate.decide_connection(host, port, programs)
        self._refusal: Decision | None = None  # for a wrong SNI
        self._tls = False
        self._sent_data = False
        self._recorded = False  # whether the audit trail has a record of it

    async def serve(self, stream: Stream) -> None:
        try:
            await self._dispatch(stream)
        finally:
            if not self._recorded:
                self._record_unused()

    async def _dispatch(self, pipe: Pipe) -> None:
        first = await self._first_bytes(pipe)
        # The rules may have changed during the wait.
        self._decision = decision = self._gate.decide_connection(self._host, self._port, self._programs)
        if first is None and self._may_relay:
            first = await self._relay(pipe, b"", tentative=True)
        elif first is None:
            return await self._refuse(pipe, b"")
        if not first:
            return None
        if first.startswith(_TLS) and not self._tls:
            if decision.mode == "tunnel" and decision.effect != "deny":
                return await self._tunnel(pipe, first)
            return await self._terminate_tls(pipe, first)
        self._sent_data = True
        self._proxy.failed_handshakes.pop(self._host, None)
        web = self._port in WEB_PORTS and first[:1].isalpha() and not first.startswith(b"SSH-")
        if web or _HTTP.match(first) or (isinstance(pipe, TlsPipe) and pipe.protocol):
            await self._inspect(pipe, first)
        elif self._may_relay:
            await self._relay(pipe, first)
        else:
            await self._refuse(pipe, first)
        return None

    @property
    def _may_relay(self) -> bool:
        decision = self._decision
        passes = decision.effect != "deny" and decision.mode != "inspect" and self._refusal is None
        return passes and self._port not in WEB_PORTS

    async def _first_bytes(self, pipe: Pipe) -> bytes | None:
        """None if the client waits for the server to speak."""
        if isinstance(pipe, TlsPipe) and pipe.protocol:
            return await self._read_within(pipe, None)
        if self._may_relay and self._decision.allowed:
            return await self._read_within(pipe, SERVER_FIRST_TIMEOUT)
        is_patient = self._port in WEB_PORTS or (self._decision.allowed and not self._refusal)
        return await self._read_within(pipe, None if is_patient else _FIRST_BYTES_TIMEOUT)

    async def _read_within(self, pipe: Pipe, timeout: float | None) -> bytes | None:
        try:
            async with asyncio.timeout(timeout):
                return await pipe.read(self._gate.budget.chunk)
        except TimeoutError:
            return None

    def _check_name(self, asked: str | None, *, required: bool) -> None:
        with contextlib.suppress(BadNameError):
            if canonical_host(asked) == self._host if asked else not required:
                return
        place = self._decision.request
        reason = f"a connection to {place} asked for {asked or 'no name'} in its TLS handshake"
        self._refusal = self._decision.refused(reason, "connect to each host by its own name")

    async def _terminate_tls(self, pipe: Pipe, first: bytes) -> None:
        self._tls = True
        secured = TlsPipe(pipe, self._proxy.authority.context_for(self._host), first=first)
        try:
            await secured.handshake()
        finally:
            self._check_name(secured.server_name, required=False)
        await self._dispatch(secured)

    async def _tunnel(self, pipe: Pipe, first: bytes) -> None:
        hello, asked = await read_hello(pipe, first)
        self._check_name(asked, required=self._host.address is None)
        self._decision = self._gate.decide_connection(self._host, self._port, self._programs)
        if self._refusal or self._decision.mode != "tunnel":
            await self._terminate_tls(pipe, hello)
        else:
            await self._relay(pipe, hello)

    async def _inspect(self, pipe: Pipe, first: bytes) -> None:
        http2 = first.startswith(_HTTP2) or (isinstance(pipe, TlsPipe) and pipe.protocol == "h2")
        pool = ConnectionPool(self._gate.policy, self._gate.budget, tls=self._tls, http2=http2)
        to = Destination(self._gate, self._host, self._port, self._tls, pool, self._programs, self._refusal)

        async def handle(request: HttpRequest, reply: ResponseWriter) -> None:
            self._recorded = True
            await Exchange(to, request, reply).run()

        try:
            if http2:
                await Http2Server(pipe, self._gate.budget, handle).run(first)
            else:
                await Http1Server(pipe, self._gate.budget, handle, self._malformed).serve(first)
        except MalformedError as error:
            self._malformed(error)
        finally:
            pool.close()

    def _malformed(self, error: MalformedError) -> HttpResponse:
        reason = f"a request to {self._decision.request} is refused: {error}"
        refusal = self._decision.refused(reason, "correct the client")
        self._deny(refusal)
        return http_refusal(refusal, error.status)

    async def _relay(self, pipe: Pipe, first: bytes, *, tentative: bool = False) -> bytes:
        """If `tentative` and the client turns out to use TLS or HTTP, return its first bytes instead."""
        gate, decision = self._gate, self._decision
        transfer, connection = Transfer(gate), None
        self._recorded = True
        try:
            gate.check_load(decision)
            if decision.effect == "ask":
                decision = await transfer.approve(decision)
            if not decision.allowed:
                raise DeniedError(decision)
            transfer.decision = decision
            connection = await gate.dialer.dial(decision, tls=self._tls)
            transfer.address = connection.address
            transfer.record(decision)
            greeting = b""
            if tentative:
                first, greeting = await _first_from_either(pipe, connection.pipe)
                if not greeting and ((first.startswith(_TLS) and not self._tls) or _HTTP.match(first)):
                    return first
            hooks = transfer.count_sent, transfer.count_received
            await splice(gate.budget, (pipe, first), (connection.pipe, greeting), *hooks)
        except DeniedError as error:
            transfer.denied(error.decision)
            if connection:
                raise ConnectionAbortedError from None
            await self._send_refusal(pipe, error.decision, first)
        except SbxError as error:
            transfer.error = error.message
            if tentative:  # an HTTP client can be told why
                if (late := await self._read_within(pipe, _FIRST_BYTES_TIMEOUT)) is None:
                    raise ConnectionAbortedError from None
                return late
            await self._send_refusal(pipe, decision.refused(error.message, error.hint), first)
        finally:
            if connection:
                connection.socket.abort()
            transfer.close()
        return b""

    async def _refuse(self, pipe: Pipe, first: bytes) -> None:
        refusal = self._refusal or self._decision
        if refusal.effect != "deny":
            refusal = refusal.refused(
                f"only HTTP is let through to {refusal.request}, and this is something else",
                "other protocols need a port other than 80 and 443, with no secret, method or path rule",
            )
        self._deny(refusal)
        await self._send_refusal(pipe, refusal, first)

    async def _send_refusal(self, pipe: Pipe, refusal: Decision, first: bytes) -> None:
        if first.startswith(_TLS):
            raise ConnectionAbortedError
        await pipe.write(raw_refusal(refusal, first))
        await finish(pipe)
        # Closing with unread input would reset the connection, and the client would lose the message.
        with contextlib.suppress(OSError):
            async with asyncio.timeout(1):
                while await pipe.read():
                    pass

    def _deny(self, decision: Decision) -> None:
        self._recorded = True
        self._gate.deny(decision)

    def _record_unused(self) -> None:
        if self._refusal or self._decision.effect == "deny":
            self._deny(self._refusal or self._decision)
        elif self._tls and not self._sent_data:
            # Node checks the certificate after the handshake, so closing without any data counts too.
            failures = self._proxy.failed_handshakes
            if len(failures) > 1024:
                failures.clear()
            failures[self._host] += 1
            if failures[self._host] % 100 == _FAILURES_TO_REPORT:
                place = self._decision.request
                reason = f"TLS handshakes for {place} keep failing: a program does not trust the sandbox's CA"
                tunnel = f"sbx policy allow {place} --tunnel"
                hint = f"point it at $SSL_CERT_FILE; if it pins a certificate, `{tunnel}`"
                self._deny(self._decision.refused(reason, hint))


async def _first_from_either(guest: Pipe, upstream: Pipe) -> tuple[bytes, bytes]:
    reads = [asyncio.ensure_future(each.read(16 * 1024)) for each in (guest, upstream)]
    try:
        await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
        ours, theirs = (each.result() if each.done() else b"" for each in reads)
        return ours, theirs
    finally:
        for each in reads:
            each.cancel()
