"""Reads a request to a model, or each message of its WebSocket, and checks what it asks to be fetched."""

from sbx.config.units import show_size
from sbx.egress import frames, model_requests
from sbx.egress.bodies import parse, read_whole, refusing_unreadable
from sbx.egress.checker import DeniedError
from sbx.egress.fetch_rules import FetchRules
from sbx.egress.fetches import Fetch
from sbx.egress.gate import Gate
from sbx.errors import SbxError
from sbx.http.limits import MAX_MODEL_BYTES
from sbx.http.messages import Body, HttpRequest, ResponseWriter, header, without
from sbx.policy.decision import Decision

UNREADABLE_HINT = f"send a model one plain JSON object, of at most {show_size(model_requests.MAX_BODY)}"


def _fetches_in_frames(message: list[bytes]) -> list[Fetch]:
    return model_requests.fetches_in_message(frames.payload_of(message))


class ModelCheck:
    """Each step raises DeniedError. `check_message` raises MalformedError for what cannot be read."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._held = 0
        self._fetches: list[Fetch] = []

    def close(self) -> None:
        self._gate.budget.model_bytes -= self._held
        self._held = 0

    def hold(self, decision: Decision, size: int) -> None:
        """Count `size` bytes as all that this request has in memory."""
        grows, budget = size > self._held, self._gate.budget
        budget.model_bytes += size - self._held
        self._held = size
        if grows and budget.model_bytes > MAX_MODEL_BYTES:
            reason = f"over {show_size(MAX_MODEL_BYTES)} of requests to models are open at once"
            raise DeniedError(decision.refused(reason, "send fewer at a time"), 429)

    async def read(self, decision: Decision, request: HttpRequest, body: Body, reply: ResponseWriter) -> Body:
        """Returns the body to send."""
        content = b""
        if request.upgrade:  # compressed messages could not be read
            request.headers = without(request.headers, b"sec-websocket-extensions")
        with refusing_unreadable(decision, UNREADABLE_HINT):
            if request.length != 0 and model_requests.is_readable(decision.request):
                limit = model_requests.MAX_BODY
                content = await read_whole(
                    body, decision, reply, limit, lambda size: self.hold(decision, self._held + size)
                )
                body = body.put_back(content)
            coding = header(request.headers, b"content-encoding")
            self._fetches = await parse(model_requests.fetches_in, decision.request, content, coding)
        return body

    def check(self, decision: Decision) -> list[str]:
        """The destinations of what was read, for the audit trail."""
        return FetchRules(self._gate, decision).check(self._fetches) if self._fetches else []

    async def check_message(self, decision: Decision, message: list[bytes]) -> None:
        self._fetches = await parse(_fetches_in_frames, message)
        if places := self.check(decision):
            # The WebSocket's own record is already written, so the message gets one of its own.
            checker = self._gate.checker
            try:
                checker.finished(checker.record(decision, fetches=places), decision)
            except SbxError as error:
                raise DeniedError(decision.refused(error.message, error.hint), 503) from None
