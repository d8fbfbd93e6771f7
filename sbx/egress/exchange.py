"""One HTTP request, whichever version carries it: judge, hold, swap, record, send, scrub."""

import asyncio
import contextlib
import functools

from msgspec.structs import replace

from sbx.egress.credentials import Credentials, OwnTokenError
from sbx.egress.dial import relay_refusal
from sbx.egress.gate import Gate, Passage
from sbx.egress.holding import HeldBody, check_size
from sbx.egress.judge import DeniedError
from sbx.egress.push import RESULT_TYPE, Push
from sbx.egress.refusals import http_refusal
from sbx.egress.scrubbing import ResponseScrubber, WebSocketScrubber, scrub_headers
from sbx.egress.upstreams import Upstreams
from sbx.errors import SbxError
from sbx.http.http1_client import NoAnswerError
from sbx.http.messages import (
    Call,
    MalformedError,
    Reply,
    Request,
    Response,
    header,
    send_whole,
    whole_response,
)
from sbx.http.pipes import Splice
from sbx.policy import decision as policy
from sbx.policy.decision import READ_METHODS, Decision
from sbx.policy.names import BadNameError, Host, authority, split_authority

# With these, many servers act on another method or path than the one that was judged.
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_PLACE_OVERRIDES = (b"x-original-url", b"x-rewrite-url")


class Destination:
    """Where one connection from the guest leads."""

    def __init__(self, gate: Gate, host: Host, port: int, *, tls: bool, http2: bool) -> None:
        self.gate = gate
        self.host = host
        self.port = port
        self.tls = tls
        self.upstreams = Upstreams(gate.judge, gate.budget, tls=tls, http2=http2)
        # Something wrong with the connection itself, which every request on it is told.
        self.refusal: Decision | None = None
        self.requests = 0

    async def handle(self, request: Request, reply: Reply) -> None:
        self.requests += 1
        await _Exchange(self, request, reply).run()


@functools.lru_cache(maxsize=256)
def _names(spelled: bytes, host: Host, port: int) -> bool:
    try:
        return split_authority(spelled.decode("ascii"), port) == (host, port)
    except (BadNameError, UnicodeDecodeError):
        return False


class _Exchange(Passage):
    def __init__(self, destination: Destination, request: Request, reply: Reply) -> None:
        super().__init__(destination.gate)
        self._to = destination
        self._request = request
        self._reply = reply
        self._body = request.body
        self._push: Push | None = None
        self._held: HeldBody | None = None
        self._call: Call | None = None
        self._upload: asyncio.Task[None] | None = None
        self._upload_failure: Exception | None = None

    async def run(self) -> None:
        to, request = self._to, self._request
        question = policy.Request(
            to.host,
            to.port,
            request.method.decode(),
            request.target.decode("latin-1"),
            to.tls,
            header(request.headers, b"content-type").decode("latin-1"),
            request.length,
            request.upgrade,
            has_secret=self.gate.credentials(to.host, to.port) is not None,
        )
        decision = self.gate.judge.decide(question)
        try:
            decision = await self._admit(decision)
            scrubbed = await self._inject(decision)
            response = await self._send(decision)
            await self._answer(decision, response, scrubbed)
        except (DeniedError, SbxError, OSError) as error:
            await self._fail(decision, self._upload_failure or error)
        except asyncio.CancelledError:
            self.error = self.error or "the client left"
            raise
        finally:
            self._hang_up()
            if self._held:
                self._held.close()
            self.close()

    async def _admit(self, decision: Decision) -> Decision:
        self._check_form(decision)
        self.gate.check_load(decision)
        if decision.needs_refs:
            decision = await self._judge_push(decision)
        if decision.effect == "ask":
            if credentials := self.gate.credentials(self._to.host, self._to.port):
                self._secrets_used(credentials, decision)  # do not ask about what would then be refused
            await self._reply.proceed()
            self._held = HeldBody(self.gate.folder, self.gate.budget)
            digest = await self._held.fill(self._body, decision)
            self._body = self._held.replay()
            decision = await self.approve(decision, digest)
        if not decision.allowed:
            raise DeniedError(decision)
        self.decision = decision
        return decision

    def _check_form(self, decision: Decision) -> None:
        to, request = self._to, self._request
        if to.refusal:
            raise DeniedError(to.refusal)
        request.authority = request.authority or authority(to.host, to.port).encode()
        if len(request.authority) > 300 or not _names(request.authority, to.host, to.port):
            named = request.authority[:300].decode("latin-1")
            reason = f"a connection to {authority(to.host, to.port)} carried a request for {named}"
            raise DeniedError(decision.refused(reason, "connect to each host by its own name"))
        if request.method == b"TRACE" or b"#" in request.target:
            reason = f"{decision.request} is refused: neither TRACE nor a '#' in a target is passed on"
            raise DeniedError(decision.refused(reason, "leave it out"), 400)
        for name, value in request.headers:
            if name in _METHOD_OVERRIDES:
                other = replace(decision.request, method=value[:32].decode("latin-1").upper() or "?")
            elif name in _PLACE_OVERRIDES:
                other = replace(decision.request, target=value.decode("latin-1"))
            else:
                continue
            if decision.effect != "deny" and not self.gate.judge.decide(other).allowed:
                reason = f"the header {name.decode()} turns {decision.request} into {other}"
                raise DeniedError(decision.refused(reason, "send that request itself"))

    async def _judge_push(self, decision: Decision) -> Decision:
        if header(self._request.headers, b"content-encoding"):
            raise MalformedError("the refs of a compressed git push cannot be read")
        await self._reply.proceed()
        push = Push()
        while not push.feed(data := await self._body.read()):
            if not data:
                raise MalformedError("it is not a git push: its list of refs does not end")
        self._push, self._body = push, self._body.put_back(bytes(push.seen))
        return self.gate.judge.decide(replace(decision.request, refs=tuple(push.updates)))

    def _secrets_used(self, credentials: Credentials, decision: Decision) -> list[str]:
        place = authority(self._to.host, self._to.port)
        try:
            used = credentials.used_by(self._request.headers, self._request.target)
        except OwnTokenError as error:
            secret = credentials.strict[0]
            reason = f'{place} takes only the secret "{secret.name}", and {error.where} holds something else'
            switch = f"sbx secret set {secret.name} --own-tokens --keep-value"
            hint = f"use ${secret.binding.variables[0]}, or `{switch}`"
            raise DeniedError(decision.refused(reason, hint)) from None
        if used and (not self._to.tls or self._to.port == 80):
            reason = f'secret "{used[0]}" is sent to {self._to.host} only over TLS, and never to port 80'
            raise DeniedError(decision.refused(reason, "use https://"))
        return used

    async def _inject(self, decision: Decision) -> bool:
        """Returns whether the answer has to be scrubbed."""
        vault, to = self.gate.vault, self._to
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
        return True

    async def _send(self, decision: Decision) -> Response:
        whole = self._body.ended
        first = self.count_sent(self._body.take())
        whole = whole and self._body.done
        repeatable = whole and decision.request.method in READ_METHODS
        fresh = False
        while True:
            lease = await self._to.upstreams.lease(self.gate.dialler, decision, fresh=fresh)
            self.address = lease.link.address
            try:
                if not fresh:
                    self.record(decision)
            except DeniedError:
                lease.cancel()
                raise
            self._call = call = lease.start(self._request)
            try:
                with contextlib.suppress(OSError):  # the answer, or the lack of one, will say why
                    await call.send(first if whole else b"", whole)
                if not whole:
                    await self._reply.proceed()
                    self._upload = asyncio.create_task(self._send_body(call, first))
                response = await call.response()
            except NoAnswerError:
                if not (lease.reused and repeatable):
                    raise
                call.close()
                fresh = True
                continue
            if response.status == 407 and lease.link.relay:
                raise relay_refusal(407)
            return response

    async def _send_body(self, call: Call, data: bytes) -> None:
        """Runs beside the answer, which may begin at any time."""
        while True:
            end = self._body.done
            try:
                await call.send(data, end)
            except OSError:
                return
            if end:
                return
            try:
                data = self.count_sent(await self._body.read(self.gate.budget.chunk))
            except (DeniedError, OSError) as error:
                self._upload_failure = error
                call.close()
                return

    async def _answer(self, decision: Decision, response: Response, scrubbed: bool) -> None:
        gate, reply, body = self.gate, self._reply, response.body
        scrubber = ResponseScrubber(gate.vault.scrubber, response) if scrubbed else None
        self.status = response.status
        if response.status == 101:
            return await self._carry_websocket(response, scrubbed)
        if response.status == 401:
            for name in self.secrets:
                gate.vault.expire(name)
        elif response.status // 100 == 3 and (location := header(response.headers, b"location")):
            gate.judge.redirected(decision, location.decode("latin-1"))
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
            data = piece = b""  # not kept through a wait that may last an hour
            data = await body.read(gate.budget.chunk * 5 // 4)

    async def _carry_websocket(self, response: Response, scrubbed: bool) -> None:
        assert self._call is not None
        frames = WebSocketScrubber(self.gate.vault.scrubber) if scrubbed else None

        def inward(data: bytes) -> bytes:
            return self.count_received(frames.feed(data) if frames else data)

        splice = Splice(self.gate.budget, self.count_sent, inward)
        await splice.run(*await self._reply.switch(response), *self._call.switched())

    def _hang_up(self) -> None:
        if self._upload:
            self._upload.cancel()
        if self._call:
            self._call.close()

    async def _fail(self, decision: Decision, error: Exception) -> None:
        self._hang_up()
        if isinstance(error, MalformedError) and (self.decision is None or error is self._upload_failure):
            reason = f"{decision.request} is refused: {error}"
            error = DeniedError(decision.refused(reason, "correct the client"), error.status)
        if isinstance(error, DeniedError):
            refusal, status = error.decision, error.status
            self.denied(refusal)
        else:
            hint = error.hint if isinstance(error, SbxError) else "try again"
            said = str(error) if isinstance(error, SbxError) else f"{decision.request} failed: {error}"
            refusal, status = decision.refused(self.gate.vault.scrubber.scrub_text(said), hint), 502
            self.error = refusal.reason
        if self._reply.started:
            return
        report = (
            self._push and status == 403 and self._push.refusal(refusal.refused_refs, refusal.explanation)
        )
        if report:
            # git takes an answer that comes before the end of its pack for a broken connection.
            while await self._request.body.read():
                pass
            response = whole_response(200, b"OK", [(b"content-type", RESULT_TYPE)], report)
        else:
            response = http_refusal(refusal, status, self._request)
        await send_whole(self._reply, response)
