"""Proxies one HTTP request: has it screened, records it, sends it, and scrubs the response."""

import asyncio
import contextlib

from msgspec.structs import replace

from sbx.egress import token_requests, websocket
from sbx.egress.checker import DeniedError
from sbx.egress.compressed import scrubber_for
from sbx.egress.credentials import misplaced
from sbx.egress.destination import Destination
from sbx.egress.dial import upstream_proxy_error
from sbx.egress.gate import Transfer
from sbx.egress.push import RESULT_TYPE
from sbx.egress.refusals import http_refusal
from sbx.egress.screening import Screening
from sbx.egress.scrubbing import scrub_headers
from sbx.egress.spool import check_size
from sbx.egress.user_agents import is_package_client
from sbx.errors import SbxError
from sbx.http.http1_client import NoResponseError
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
from sbx.policy.decision import READ_METHODS, Decision, Request


async def handle(destination: Destination, request: HttpRequest, reply: ResponseWriter) -> None:
    destination.requests += 1
    await _HttpTransfer(destination, request, reply).run()


class _HttpTransfer(Transfer):
    def __init__(self, destination: Destination, request: HttpRequest, reply: ResponseWriter) -> None:
        super().__init__(destination.gate)
        self._destination = destination
        self._request = request
        self._reply = reply
        self._screening = Screening(self, destination, request, reply)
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
            decision = await self._screening.admit(decision)
            await self._screening.inject(decision)
            grants = self.gate.vault.grants
            if grants and (hint := misplaced(grants.values(), request.headers, request.target)):
                self.details["hint"] = hint
            if decision.logins and (token_request := token_requests.recognise(self.gate, decision)):
                response = await self._ask_issuer(decision, token_request)
            else:
                response = await self._send(decision)
            await self._send_response(decision, response)
        except (DeniedError, SbxError, OSError) as error:
            await self._fail(decision, self._upload_failure or error)
        except asyncio.CancelledError:
            self.error = self.error or "the client left"
            raise
        finally:
            self._abort_upstream()
            self._screening.close()
            self.close()

    async def _ask_issuer(self, decision: Decision, asked: token_requests.TokenRequest) -> HttpResponse:
        await self._reply.send_continue()
        self._screening.body = await asked.check(self._request, self._screening.body)
        if not asked.shared:
            return await asked.take(await self._send(decision))
        self.secrets = [asked.shared.secret.name]
        self.record(decision)
        return await asked.refresh(self._request)

    async def _send(self, decision: Decision) -> HttpResponse:
        body = self._screening.body
        whole = body.ended
        first = self.count_sent(body.take())
        whole = whole and body.done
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
        body = self._screening.body
        while True:
            end = body.done
            try:
                await outgoing.send(data, end)
            except OSError:
                return
            if end:
                return
            try:
                data = self.count_sent(await body.read(self.gate.budget.chunk))
            except (DeniedError, OSError) as error:
                self._upload_failure = error
                outgoing.close()
                return

    async def _send_response(self, decision: Decision, response: HttpResponse) -> None:
        gate, reply, body, injection = self.gate, self._reply, response.body, self._screening.injection
        scrubber = await scrubber_for(gate.vault.scrubber, response) if injection.scrubbed else None
        self.status = response.status
        if response.status == 101:
            assert self._outgoing is not None
            guest = await reply.switch(response)
            return await websocket.carry(self, self._screening, guest, self._outgoing.switched())
        if response.status == 401 or (injection.signing_key and response.status in (400, 403)):
            for name in injection.values.keys() & self.secrets:
                gate.vault.reject(name, injection.values[name])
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
                if not (piece or last):
                    await asyncio.sleep(0)  # decompressing can take long, and send nothing
            if end:
                return None
            data = piece = b""  # free the buffer: the next read can wait for an hour
            data = await body.read(gate.budget.chunk * 5 // 4)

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
            hint = "tell the server's owner" if isinstance(error, MalformedError) else "try again"
            hint = error.hint if isinstance(error, SbxError) else hint
            message = str(error) if isinstance(error, SbxError) else f"{decision.request} failed: {error}"
            refusal, status = decision.refused(self.gate.vault.scrubber.scrub_text(message), hint), 502
            self.error = refusal.reason
        if self._destination.approved:
            self._destination.approved.failure = refusal.reason
        if self._reply.started:
            return
        push = self._screening.push
        report = push and status == 403 and push.refusal(refusal.refused_refs, refusal.explanation)
        if report:
            # git treats a response that arrives before it has sent its whole pack as a broken connection.
            while await self._request.body.read():
                pass
            response = whole_response(200, b"OK", [(b"content-type", RESULT_TYPE)], report)
        else:
            response = http_refusal(refusal, status, self._request)
        await send_whole(self._reply, response)
