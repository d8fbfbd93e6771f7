"""Reports when a model is asked, how it answers, and the tokens used. No decision of policy rests on this."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from sbx.policy.decision import Request
from sbx.proxy.gate import TokenMeter

# "tool": it wants one run. "final": it could have, but has said all. "text": it was offered none, as when
# asked for a title. "unknown": the answer cannot be read, or was cut off.
Outcome = Literal["tool", "final", "text", "unknown", "refused"]

# Not the paths for counting tokens, listing models or telemetry.
_GENERATES = re.compile(
    r"(?:/messages|/responses(?:/compact)?|/completions|/converse(?:-stream)?|/invoke(?:-with-response-stream)?"
    r"|generatecontent|(?<!count-tokens:)rawpredict)/?\Z"
)
# In a string of JSON the quotes would be escaped, so a text that quotes these does not match.
_RESULTS = (b'"tool_result"', b'_call_output"', b'"tool_call_id"', b'"functionResponse"', b'"toolResult"')
_TOOLS = re.compile(rb'"tools": ?\[ ?\{|"previous_response_id": ?"')
_MARKS = re.compile(
    rb'"(?:(?P<tool>(?:stop_reason|stopReason|finish_reason)": ?"tool_|functionCall": ?\{'
    rb'|type": ?"(?:function|custom_tool|local_shell|shell|apply_patch)_call")'
    rb'|(?P<final>(?:stop_reason|stopReason|finish_?[rR]eason)": ?"(?:end_turn|stop|STOP)")'
    rb'|type": ?"(?:(?P<end>response\.(?:completed|incomplete|done))|(?P<refused>error|response\.failed))")'
)
_LONGEST_MARK = 64


class Question(NamedTuple):
    # Whether the model is offered tools, and whether the conversation holds the result of one.
    has_tools: bool
    has_results: bool


def generates(request: Request) -> bool:
    is_call = request.method == "POST" or request.upgrade
    return is_call and bool(_GENERATES.search(request.path.casefold()))


def question_in(content: bytes) -> Question:
    return Question(bool(_TOOLS.search(content)), any(each in content for each in _RESULTS))


def question_in_message(content: bytes) -> Question | None:
    """None for a WebSocket's message that asks for no answer, such as one that only warms the connection."""
    asks = b'"response.create"' in content and not re.search(rb'"generate": ?false', content)
    return question_in(content) if asks else None


class ModelCalls:
    """The one call of a request, or the successive calls on a WebSocket."""

    def __init__(self, emit: Callable[..., None], is_socket: bool) -> None:
        self._emit, self._is_socket = emit, is_socket
        self._meter = TokenMeter()
        self._tail = b""
        self._seen: set[str | None] = set()
        self.is_open = self._has_tools = False

    def ask(self, question: Question) -> None:
        self.finish()
        self._seen, self._tail, self.is_open = set(), b"", True
        self._has_tools = any(question)
        self._emit("model-asked", has_results=question.has_results)

    def feed(self, data: bytes) -> None:
        before = self._meter.total or 0
        self._meter.feed(data, cumulative=not self._is_socket)
        if used := (self._meter.total or 0) - before:
            self._emit("model-tokens", count=used)
        text = self._tail + data
        self._seen.update(each.lastgroup for each in _MARKS.finditer(text))
        self._tail = text[-_LONGEST_MARK:]
        if self._is_socket and self._seen & {"end", "refused"}:
            self.finish()

    def finish(self, refusal: int | None = None) -> None:
        """`refusal` is the status of a request that failed."""
        if not self.is_open:
            return
        outcome: Outcome = "unknown"
        if refusal or "refused" in self._seen:
            outcome = "refused"
        elif "tool" in self._seen:
            outcome = "tool"
        elif self._seen:
            outcome = "final" if self._has_tools else "text"
        self.is_open = False
        self._emit("model-answered", outcome=outcome, status=refusal)
