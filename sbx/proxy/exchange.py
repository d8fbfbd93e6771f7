"""Proxies one HTTP request: has it screened, records it, sends it, and scrubs the response.

A held request that the user approves takes the same path, with today's rules and secrets.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING, Any

from msgspec.structs import replace

from sbx.audit.actions import Action
from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.http.http1 import Http1Request, NoResponseError
from sbx.http.messages import (
    LARGEST_CHUNK,
    Body,
    Header,
    HttpRequest,
    HttpResponse,
    MalformedError,
    Pipe,
    ResponseWriter,
    file_body,
    finish,
    header,
    send_whole,
    splice,
    whole_response,
    without,
)
from sbx.http.names import canonical_host
from sbx.policy.decision import READ_METHODS, Decision, Request
from sbx.proxy import frames, model_calls, tokens
from sbx.proxy.bodies import check_size, refusing_unreadable
from sbx.proxy.credentials import misplaced
from sbx.proxy.dial import ConnectionPool, login_wanted
from sbx.proxy.gate import Gate
from sbx.proxy.git import RESULT_TYPE
from sbx.proxy.models import MAX_MODEL_BODY, UNREADABLE_HINT, ModelCheck
from sbx.proxy.refusals import DeniedError, http_refusal, websocket_refusal
from sbx.proxy.screening import Destination, ScreenedTransfer
from sbx.proxy.scrubbing import WebSocketScrubber, scrub_headers, scrubber_for

if TYPE_CHECKING:
    from sbx.http.http2 import Http2Request

# By their User-Agent, so that a denial can offer read-only access.
_PACKAGE_CLIENTS = re.compile(
    rb"(?:cargo|npm|yarn|pnpm|bun|pip|uv|poetry|twine|apache-maven|gradle|ruby, rubygems|rubygems|bundler"
    rb"|nuget|composer|libfetch|apk-tools|debian apt-\w+|go-http-client|conda|mamba|micromamba|rustup"
    rb"|playwright|docker|containerd|buildkit|git-lfs)[/ ]|.{0,100}\bhf_hub/",
    re.IGNORECASE,
)
_CLOSE_TIMEOUT = 1
_MAX_KEPT = 64 << 10


class _CheckedGuest:
    """The guest's end as a pipe, from which nothing of a message can be read until all of it has passed."""

    def __init__(
        self, pipe: Pipe, first: bytes, check: ModelCheck, decision: Decision, on_message: Callable[[], None]
    ) -> None:
        self._pipe = pipe
        self._check = check
        self._decision = decision
        self._on_message = on_message
        self._messages = frames.MessageReader(MAX_MODEL_BODY)
        self._messages.feed(first)
        self._gaps = frames.MessageGaps()
        self._writing = False

    async def read(self, limit: int = LARGEST_CHUNK, /) -> bytes:
        with refusing_unreadable(self._decision, UNREADABLE_HINT):
            # What was returned last has been sent by now, so it no longer counts.
            while True:
                self._check.hold(self._decision, self._messages.held)
                if message := self._messages.take():
                    break
                if not (data := await self._pipe.read(limit)):
                    return b""
                self._messages.feed(data)
            if not message.is_control:
                await self._check.check_message(self._decision, message.frames)
                self._on_message()
        return b"".join(message.frames)

    async def write(self, data: bytes, /) -> None:
        self._gaps.feed(data)
        self._writing = True
        await self._pipe.write(data)
        self._writing = False

    def __getattr__(self, name: str) -> Any:
        """It ends as the guest's own pipe does."""
        return getattr(self._pipe, name)

    async def refuse(self, refusal: Decision) -> None:
        """In the middle of a server's message there is no place for the reason, which is in the log."""
        if self._writing or not self._gaps.at_gap:
            return
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await self._pipe.write(websocket_refusal(refusal))
                await finish(self._pipe)
                # Closing with unread input would reset the connection, and the client would lose the reason.
                while await self._pipe.read():
                    pass


class Exchange(ScreenedTransfer):
    _outgoing: "Http1Request | Http2Request | None" = None
    _upload: asyncio.Task[None] | None = None
    _upload_failure: Exception | None = None
    _calls: model_calls.ModelCalls | None = None

    @property
    def is_idle(self) -> bool:
        return self.status == 101 and self._calls is not None and not self._calls.is_open

    def count_received(self, data: bytes) -> bytes:
        if self._calls:
            self._calls.feed(data)
        return super().count_received(data)

    def _note_question(self) -> None:
        if self._calls and self.model and self.model.question:
            self._calls.ask(self.model.question)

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
        decision = self.gate.policy.decide(policy_request)
        if decision.remedy and _PACKAGE_CLIENTS.match(header(request.headers, b"user-agent")):
            decision = self.gate.policy.decide(replace(policy_request, package_client=True))
        try:
            decision = await self.admit(decision)
            await self.inject(decision)
            grants = self.gate.vault.grants
            if grants and (hint := misplaced(grants.values(), request.headers, request.target)):
                self.details["hint"] = hint
            if self.model and model_calls.generates(decision.request):
                self._calls = model_calls.ModelCalls(self.gate.emit, is_socket=request.upgrade)
                self._note_question()
            if decision.logins and (token_request := tokens.recognise(self.gate, decision)):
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
            if self._calls:
                self._calls.finish(self.status if (self.status or 0) >= 400 else None)
            self._abort_upstream()
            self.close()

    async def _ask_issuer(self, decision: Decision, asked: tokens.TokenRequest) -> HttpResponse:
        await self._reply.send_continue()
        self.body = await asked.check(self._request, self.body)
        if not asked.shared:
            return await asked.take(await self._send(decision))
        self.secrets = [asked.shared.secret.name]
        self.record(decision)
        return await asked.refresh(self._request)

    async def _send(self, decision: Decision) -> HttpResponse:
        body, pool, approved = self.body, self._destination.pool, self._destination.approved
        first = self.count_sent(body.take())
        whole = body.done
        repeatable = whole and decision.request.method in READ_METHODS and not approved
        fresh = False
        while True:
            connection, reused = await pool.lease(self.gate.dialer, decision, fresh)
            self.address = connection.address
            try:
                if not fresh:
                    self.record(decision)
                    self._destination.on_send()
            except (DeniedError, SbxError, OSError):
                pool.release(connection, True)
                raise
            self._outgoing = outgoing = pool.start(connection, self._request)
            try:
                with contextlib.suppress(OSError):  # reading the response reports the failure
                    await outgoing.send(first if whole else b"", whole)
                if not whole:
                    await self._reply.send_continue()
                    self._upload = asyncio.create_task(self._send_body(outgoing, first))
                response = await outgoing.response()
            except NoResponseError:
                if not (reused and repeatable):
                    raise
                outgoing.close()
                fresh = True
                continue
            if response.status == 407 and connection.proxy:
                raise login_wanted("407")
            return response

    async def _send_body(self, outgoing: "Http1Request | Http2Request", data: bytes) -> None:
        """Runs concurrently with the response, which can start at any time."""
        body = self.body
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
        gate, reply, body = self.gate, self._reply, response.body
        scrubber = await scrubber_for(gate.vault.scrubber, response) if self.scrubbed else None
        self.status = response.status
        if response.status == 101:
            return await self._carry_websocket(decision, await reply.switch(response))
        if response.status == 401 or (self.is_signed and response.status in (400, 403)):
            for name in self.values.keys() & self.secrets:
                gate.vault.reject(name, self.values[name])
        elif response.status // 100 == 3 and (location := header(response.headers, b"location")):
            gate.policy.redirected(decision, location.decode("latin-1"))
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

    async def _carry_websocket(self, decision: Decision, guest: tuple[Pipe, bytes]) -> None:
        """Each side comes with what has been read of it. A model gets only messages that were checked."""
        assert isinstance(self._outgoing, Http1Request)
        server = self._outgoing.pipe, self._outgoing.beyond_head
        scrubber = WebSocketScrubber(self.gate.vault.scrubber) if self.scrubbed else None

        def inward(data: bytes) -> bytes:
            return self.count_received(scrubber.feed(data) if scrubber else data)

        if self.model is None:
            return await splice(self.gate.budget, guest, server, self.count_sent, inward)
        checked = _CheckedGuest(*guest, self.model, decision, self._note_question)
        try:
            await splice(self.gate.budget, (checked, b""), server, self.count_sent, inward)
        except DeniedError as error:
            self.denied(error.decision)
            await checked.refuse(error.decision)
        return None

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
        if self._calls:
            self._calls.finish(status)
        if self._reply.started:
            return
        report = self.push and status == 403 and self.push.refusal(refusal.refused_refs, refusal.explanation)
        if report:
            # git treats a response that arrives before it has sent its whole pack as a broken connection.
            while await self._request.body.read():
                pass
            response = whole_response(200, b"OK", [(b"content-type", RESULT_TYPE)], report)
        else:
            response = http_refusal(refusal, status, self._request)
        await send_whole(self._reply, response)


class _Answer(ResponseWriter):
    """Stands where the guest would."""

    status = 0
    start_of_body = b""
    started = is_whole = False

    async def send_continue(self) -> None:
        pass

    def start(self, response: HttpResponse) -> None:
        self.status = response.status

    async def send(self, data: bytes, end: bool, trailers: Sequence[Header] = ()) -> None:
        self.started, self.is_whole = True, end
        self.start_of_body += data[: _MAX_KEPT - len(self.start_of_body)]


def _request(action: Action, body: Body) -> HttpRequest:
    sent = action.request
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in sent["headers"]]
    headers = without(headers, b"content-length", b"accept-encoding")
    headers.append((b"content-length", b"%d" % action.size))
    method, authority, target = (sent[key].encode("latin-1") for key in ("method", "authority", "target"))
    return HttpRequest(method, authority, target, headers, action.size, body)


async def send_approved(
    gate: Gate, action: Action, content: IO[bytes], on_send: Callable[[], None]
) -> tuple[bool, str]:
    """Whether the server accepted it, and what it said. Raises SbxError if there was no whole answer."""
    sent, answer = action.request, _Answer()
    pool = ConnectionPool(gate.policy, gate.budget, tls=sent["tls"], http2=False)
    destination = Destination(gate, canonical_host(sent["host"]), sent["port"], sent["tls"], pool)
    destination.approved, destination.on_send = action.digest[:12], on_send
    exchange = Exchange(destination, _request(action, file_body(content, action.size, gate.budget)), answer)
    with contextlib.closing(pool):
        await exchange.run()
    if exchange.error or not answer.is_whole:
        raise SbxError(exchange.error or "its answer was cut short", "see `sbx log`")
    said = answer.start_of_body.decode(errors="replace")
    # git answers a push that it refuses with status 200.
    if action.refs and (refused := said.find("ng refs/")) >= 0:
        return False, one_line(said[refused:].partition("\n")[0], 200)
    if action.refs and answer.status < 300:
        return "unpack ok" in said, f"status {answer.status}"
    return answer.status < 300, one_line(f"status {answer.status} {said}".strip(), 200)
