"""Proxies one HTTP request: check it, get approval, inject secrets, record, send, and scrub the response."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from sbx.config.units import show_size
from sbx.egress import holding
from sbx.egress.checker import DeniedError
from sbx.egress.credentials import Credentials, OwnTokenError, misplaced
from sbx.egress.dial import upstream_proxy_error
from sbx.egress.gate import Gate, Holder, Transfer
from sbx.egress.pool import ConnectionPool
from sbx.egress.push import RESULT_TYPE, Push
from sbx.egress.refusals import http_refusal
from sbx.egress.scrubbing import ResponseScrubber, WebSocketScrubber, scrub_headers
from sbx.egress.spool import SpooledBody, check_size
from sbx.egress.user_agents import is_package_client
from sbx.errors import SbxError
from sbx.http.http1_client import NoResponseError
from sbx.http.limits import MAX_READ_AHEAD
from sbx.http.messages import (
    HttpRequest,
    HttpResponse,
    MalformedError,
    OutgoingRequest,
    ResponseWriter,
    header,
    send_whole,
    whole_response,
)
from sbx.http.pipes import splice
from sbx.policy.decision import READ_METHODS, Decision, Programs, Request
from sbx.policy.names import HOST_LOOPBACK, BadNameError, Host, authority, split_authority


@dataclass
class Approved:
    """A held request that the user has approved."""

    id: str
    # Called just before it is sent.
    on_send: Callable[[], None]
    # Why the server's answer did not come.
    failure: str | None = None


class Destination:
    """The host and port of one guest connection, with its upstream connections."""

    def __init__(self, gate: Gate, host: Host, port: int, *, tls: bool, http2: bool) -> None:
        self.gate = gate
        self.host = host
        self.port = port
        self.tls = tls
        self.pool = ConnectionPool(gate.checker, gate.budget, tls=tls, http2=http2)
        # Set when the connection itself is denied. Every request on it gets this denial.
        self.refusal: Decision | None = None
        self.programs: Programs = ()
        self.approved: Approved | None = None
        self.requests = 0

    async def handle(self, request: HttpRequest, reply: ResponseWriter) -> None:
        self.requests += 1
        await _HttpTransfer(self, request, reply).run()


@functools.lru_cache(maxsize=256)
def _authority_matches(original: bytes, host: Host, port: int) -> bool:
    try:
        return split_authority(original.decode("ascii"), port) == (host, port)
    except (BadNameError, UnicodeDecodeError):
        return False


class _HttpTransfer(Transfer):
    def __init__(self, destination: Destination, request: HttpRequest, reply: ResponseWriter) -> None:
        super().__init__(destination.gate)
        self._destination = destination
        self._request = request
        self._reply = reply
        self._body = request.body
        self._push: Push | None = None
        self._reserved = 0
        self._signed = False
        self._spooled: SpooledBody | None = None
        self._outgoing: OutgoingRequest | None = None
        self._upload: asyncio.Task[None] | None = None
        self._upload_failure: Exception | None = None

    async def run(self) -> None:
        to, request = self._destination, self._request
        policy_request = Request(
            to.host,
            to.port,
            request.method.decode(),
            request.target.decode("latin-1"),
            to.tls,
            header(request.headers, b"content-type").decode("latin-1"),
            request.length,
            request.upgrade,
            has_secret=self.gate.credentials(to.host, to.port) is not None,
            programs=to.programs,
        )
        decision = self.gate.checker.decide(policy_request)
        if decision.remedy and is_package_client(header(request.headers, b"user-agent")):
            decision = self.gate.checker.decide(replace(policy_request, package_client=True))
        try:
            decision = await self._admit(decision)
            scrubbed = await self._inject(decision)
            if grants := self.gate.vault.grants:
                self.hint = misplaced(grants.values(), request.headers, request.target)
            response = await self._send(decision)
            await self._send_response(decision, response, scrubbed)
        except (DeniedError, SbxError, OSError) as error:
            await self._fail(decision, self._upload_failure or error)
        except asyncio.CancelledError:
            self.error = self.error or "the client left"
            raise
        finally:
            self._abort_upstream()
            if self._spooled:
                self._spooled.close()
            self.gate.budget.read_ahead -= self._reserved
            self.close()

    async def _admit(self, decision: Decision) -> Decision:
        self._validate(decision)
        self.gate.check_load(decision)
        if decision.needs_refs:
            decision = await self._check_push(decision)
        elif decision.needs_operations:
            decision = await self._check_graphql(decision)
        self._check_overrides(decision)
        if approved := self._destination.approved:
            if decision.effect != "deny":
                decision = replace(decision, effect="allow", reason="", hint="", approval=approved.id)
        elif self.gate.holder and decision.effect != "deny":
            await self._hold_if_write(self.gate.holder, decision)
        if decision.effect == "ask":
            if credentials := self.gate.credentials(self._destination.host, self._destination.port):
                self._secrets_used(credentials, decision)  # do not ask about what would then be refused
            spooled = await self._spool(decision, "approval", "allow it with a rule that does not ask")
            decision = await self.approve(decision, spooled.digest if spooled.size else "")
        if not decision.allowed:
            raise DeniedError(decision)
        self.decision = decision
        return decision

    async def _hold_if_write(self, holder: Holder, decision: Decision) -> None:
        request = decision.request
        if request.method == "POST" and holding.is_graphql(request) and request.operations is None:
            request = (await self._check_graphql(decision)).request
        if holding.effect_of(request, self._request, holder.policy()) == "read":
            if request.upgrade or request.method == "POST":  # as every call of a model is
                self.meter = holding.TokenMeter()
            return
        if request.upgrade:
            raise DeniedError(
                decision.refused(f"{request} could write, and this is an attempt", "do without it")
            )
        spooled = await self._spool(decision, "a proposal", "send a body that ends")
        action = holding.action_of(request, self._request, spooled.digest, spooled.size, spooled.start())
        digest = await asyncio.to_thread(holder.ledger.propose, action, spooled.rewound())
        reason = f"{request} was not sent, since this is one of several attempts"
        hint = f"go on without it. It is kept as action {digest[:12]}, which the user can send later"
        raise DeniedError(replace(decision.refused(reason, hint), approval=digest[:12]))

    async def _spool(self, decision: Decision, purpose: str, hint: str) -> SpooledBody:
        if self._spooled is None:
            await self._reply.send_continue()
            self._spooled = SpooledBody(self.gate.folder, self.gate.budget)
            await self._spooled.fill(self._body, decision, purpose, hint)
            self._body = self._spooled.replay()
        return self._spooled

    def _validate(self, decision: Decision) -> None:
        to, request = self._destination, self._request
        if to.refusal:
            raise DeniedError(to.refusal)
        request.authority = request.authority or authority(to.host, to.port).encode()
        if len(request.authority) > 300 or not _authority_matches(request.authority, to.host, to.port):
            named = request.authority[:300].decode("latin-1")
            reason = f"a connection to {authority(to.host, to.port)} carried a request for {named}"
            raise DeniedError(decision.refused(reason, "connect to each host by its own name"))
        if request.method == b"TRACE" or b"#" in request.target:
            reason = f"{decision.request} is refused: neither TRACE nor a '#' in a target is passed on"
            raise DeniedError(decision.refused(reason, "leave it out"), 400)

    def _check_overrides(self, decision: Decision) -> None:
        for name, value in self._request.headers:
            if name in holding.METHOD_OVERRIDES:
                other = replace(decision.request, method=value[:32].decode("latin-1").upper() or "?")
            elif name in holding.PATH_OVERRIDES:
                other = replace(decision.request, target=value.decode("latin-1"))
            else:
                continue
            if decision.effect != "deny" and not self.gate.checker.decide(other).allowed:
                reason = f"the header {name.decode()} turns {decision.request} into {other}"
                raise DeniedError(decision.refused(reason, "send that request itself"))

    async def _check_push(self, decision: Decision) -> Decision:
        if header(self._request.headers, b"content-encoding"):
            raise MalformedError("the refs of a compressed git push cannot be read")
        await self._reply.send_continue()
        push = Push()
        while not push.feed(data := await self._body.read()):
            if not data:
                raise MalformedError("it is not a git push: its list of refs does not end")
        self._push, self._body = push, self._body.put_back(bytes(push.seen))
        return self.gate.checker.decide(replace(decision.request, refs=tuple(push.updates)))

    async def _check_graphql(self, decision: Decision) -> Decision:
        from sbx.egress import graphql  # slow to import, and most sandboxes never need it

        request, content = decision.request, bytearray()
        await self._reply.send_continue()
        try:
            while len(content) <= graphql.MAX_BODY and (data := await self._body.read()):
                content += data
                self._reserve(decision, len(data))
            self._body = self._body.put_back(bytes(content))
            if len(content) > graphql.MAX_BODY or header(self._request.headers, b"content-encoding"):
                raise graphql.UnreadableError(
                    f"it is compressed, or larger than {show_size(graphql.MAX_BODY)}"
                )
            found = await asyncio.to_thread(graphql.operations_in, bytes(content), request.content_type)
            request = replace(request, operations=found)
        except graphql.UnreadableError as error:
            request = replace(request, operations=(), unreadable=str(error))
        return self.gate.checker.decide(request)

    def _reserve(self, decision: Decision, size: int) -> None:
        self._reserved += size
        self.gate.budget.read_ahead += size
        if self.gate.budget.read_ahead > MAX_READ_AHEAD:
            reason = f"over {show_size(MAX_READ_AHEAD)} of request bodies are being read at once"
            raise DeniedError(decision.refused(reason, "send fewer at a time"), 429)

    def _secrets_used(self, credentials: Credentials, decision: Decision) -> list[str]:
        place = authority(self._destination.host, self._destination.port)
        try:
            used = credentials.used_by(self._request.headers, self._request.target, decision.own_tokens)
        except OwnTokenError as error:
            secret = credentials.strict[0]
            reason = f'{place} takes only the secret "{secret.name}", and {error} holds something else'
            switch = f"sbx secret set {secret.name} --own-tokens --keep-value"
            hint = f"use ${secret.binding.variables[0]}, or `{switch}`"
            raise DeniedError(decision.refused(reason, hint)) from None
        exposed = not self._destination.tls or self._destination.port == 80
        if used and exposed and self._destination.host != HOST_LOOPBACK:
            reason = (
                f'secret "{used[0]}" is sent to {self._destination.host} only over TLS, and never to port 80'
            )
            raise DeniedError(decision.refused(reason, "use https://"))
        return used

    async def _inject(self, decision: Decision) -> bool:
        """Replace placeholders with secret values. Returns whether the response must be scrubbed."""
        vault, to = self.gate.vault, self._destination
        credentials = self.gate.credentials(to.host, to.port)
        if credentials is None:
            if not vault.may_know_value(to.host, to.port):
                return False
            credentials = Credentials(())
        self.secrets = self._secrets_used(credentials, decision)
        # Every value is fetched, used or not, since the scrubber must know them all.
        values = {}
        for grant in credentials.grants:
            name = grant.secret.name
            try:
                values[name] = vault.cached(name) or await vault.value(grant)
            except SbxError as error:
                raise DeniedError(decision.refused(error.message, error.hint)) from None
        self._request.headers = credentials.swapped(self._request.headers, values)
        if signer := credentials.signer(self._request.headers):
            await self._sign(decision, values[signer])
        return True

    async def _sign(self, decision: Decision, credentials: str) -> None:
        from sbx.egress import signing  # slow to import, and most sandboxes never need it

        try:
            signer, digest = signing.Signer(self._request, credentials), ""
            if signer.needs_body:
                spooled = await self._spool(decision, "a signature", "send a body that ends")
                signer.check(spooled.start(), spooled.size)
                self._body, digest = spooled.replay(), spooled.digest
            self._body = signer.sign(self._body, digest, functools.partial(self._reserve, decision))
        except signing.UnsignableError as error:
            raise DeniedError(
                decision.refused(f"{decision.request} cannot be signed: {error}", "do it on the host")
            ) from None
        self._signed = True

    async def _send(self, decision: Decision) -> HttpResponse:
        whole = self._body.ended
        first = self.count_sent(self._body.take())
        whole = whole and self._body.done
        repeatable = whole and decision.request.method in READ_METHODS and not self._destination.approved
        fresh = False
        while True:
            lease = await self._destination.pool.lease(self.gate.dialer, decision, fresh=fresh)
            self.address = lease.connection.address
            try:
                if not fresh:
                    self.record(decision)
                    if self._destination.approved:
                        self._destination.approved.on_send()
            except (DeniedError, SbxError, OSError):
                lease.cancel()
                raise
            self._outgoing = outgoing = lease.start(self._request)
            try:
                with contextlib.suppress(OSError):  # reading the response reports the failure
                    await outgoing.send(first if whole else b"", whole)
                if not whole:
                    await self._reply.send_continue()
                    self._upload = asyncio.create_task(self._send_body(outgoing, first))
                response = await outgoing.response()
            except NoResponseError:
                if not (lease.reused and repeatable):
                    raise
                outgoing.close()
                fresh = True
                continue
            if response.status == 407 and lease.connection.proxy:
                raise upstream_proxy_error(407)
            return response

    async def _send_body(self, outgoing: OutgoingRequest, data: bytes) -> None:
        """Runs concurrently with the response, which can start at any time."""
        while True:
            end = self._body.done
            try:
                await outgoing.send(data, end)
            except OSError:
                return
            if end:
                return
            try:
                data = self.count_sent(await self._body.read(self.gate.budget.chunk))
            except (DeniedError, OSError) as error:
                self._upload_failure = error
                outgoing.close()
                return

    async def _send_response(self, decision: Decision, response: HttpResponse, scrubbed: bool) -> None:
        gate, reply, body = self.gate, self._reply, response.body
        scrubber = ResponseScrubber(gate.vault.scrubber, response) if scrubbed else None
        self.status = response.status
        if response.status == 101:
            return await self._carry_websocket(response, scrubbed)
        if response.status == 401 or (self._signed and response.status in (400, 403)):
            for name in self.secrets:
                gate.vault.expire(name)
        elif response.status // 100 == 3 and (location := header(response.headers, b"location")):
            gate.checker.redirected(decision, location.decode("latin-1"))
        check_size(decision, response.length or 0, decision.max_response, "answer to")
        reply.start(response)
        data = body.take(gate.budget.chunk * 5 // 4)
        while True:
            end = body.done
            trailers = body.trailers
            if trailers and scrubber:
                trailers = scrub_headers(gate.vault.scrubber, trailers)
            for piece, last in scrubber.feed(data, end) if scrubber else ((data, end),):
                await reply.send(self.count_received(piece), last, trailers)
            if end:
                return None
            data = piece = b""  # free the buffer: the next read can wait for an hour
            data = await body.read(gate.budget.chunk * 5 // 4)

    async def _carry_websocket(self, response: HttpResponse, scrubbed: bool) -> None:
        assert self._outgoing is not None
        frames = WebSocketScrubber(self.gate.vault.scrubber) if scrubbed else None

        def inward(data: bytes) -> bytes:
            return self.count_received(frames.feed(data) if frames else data)

        guest = await self._reply.switch(response)
        await splice(self.gate.budget, guest, self._outgoing.switched(), self.count_sent, inward)

    def _abort_upstream(self) -> None:
        if self._upload:
            self._upload.cancel()
        if self._outgoing:
            self._outgoing.close()

    async def _fail(self, decision: Decision, error: Exception) -> None:
        self._abort_upstream()
        if isinstance(error, MalformedError) and (self.decision is None or error is self._upload_failure):
            reason = f"{decision.request} is refused: {error}"
            error = DeniedError(decision.refused(reason, "correct the client"), error.status)
        if isinstance(error, DeniedError):
            refusal, status = error.decision, error.status
            self.denied(refusal)
        else:
            hint = error.hint if isinstance(error, SbxError) else "try again"
            message = str(error) if isinstance(error, SbxError) else f"{decision.request} failed: {error}"
            refusal, status = decision.refused(self.gate.vault.scrubber.scrub_text(message), hint), 502
            self.error = refusal.reason
        if self._destination.approved:
            self._destination.approved.failure = refusal.reason
        if self._reply.started:
            return
        report = (
            self._push and status == 403 and self._push.refusal(refusal.refused_refs, refusal.explanation)
        )
        if report:
            # git treats a response that arrives before it has sent its whole pack as a broken connection.
            while await self._request.body.read():
                pass
            response = whole_response(200, b"OK", [(b"content-type", RESULT_TYPE)], report)
        else:
            response = http_refusal(refusal, status, self._request)
        await send_whole(self._reply, response)
