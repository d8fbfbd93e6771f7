"""Sending an approved action. It takes the path of a guest's request, with today's rules and secrets."""

from collections.abc import Callable, Sequence
from typing import IO

from sbx.audit.actions import Action
from sbx.egress import exchange
from sbx.egress.destination import Approved, Destination
from sbx.egress.gate import Gate
from sbx.errors import SbxError
from sbx.http.limits import LARGEST_CHUNK
from sbx.http.messages import Body, Header, HttpRequest, HttpResponse, without
from sbx.http.pipes import Pipe
from sbx.policy.names import canonical_host
from sbx.text import one_line

_MAX_KEPT = 64 << 10


class _Answer:
    """Stands where the guest would."""

    def __init__(self) -> None:
        self.status, self.start_of_body, self.started, self.is_whole = 0, b"", False, False

    async def send_continue(self) -> None:
        pass

    def start(self, response: HttpResponse) -> None:
        self.status = response.status

    async def send(self, data: bytes, end: bool, trailers: Sequence[Header] = ()) -> None:
        self.started, self.is_whole = True, end
        self.start_of_body += data[: _MAX_KEPT - len(self.start_of_body)]

    async def switch(self, response: HttpResponse) -> tuple[Pipe, bytes]:
        raise ConnectionAbortedError


def _request(action: Action, content: IO[bytes]) -> HttpRequest:
    sent, body = action.request, Body()

    async def pull() -> None:
        body.put(content.read(LARGEST_CHUNK))
        body.ended = content.tell() == action.size

    body.pull, body.ended = pull, not action.size
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in sent["headers"]]
    headers = [
        *without(headers, b"content-length", b"accept-encoding"),
        (b"content-length", b"%d" % action.size),
    ]
    method, authority, target = (sent[key].encode("latin-1") for key in ("method", "authority", "target"))
    return HttpRequest(method, authority, target, headers, action.size, body)


async def send(
    gate: Gate, action: Action, content: IO[bytes], on_send: Callable[[], None]
) -> tuple[bool, str]:
    """Whether the server accepted it, and what it said. Raises SbxError if there was no whole answer."""
    sent, answer = action.request, _Answer()
    destination = Destination(gate, canonical_host(sent["host"]), sent["port"], tls=sent["tls"], http2=False)
    approved = destination.approved = Approved(action.digest[:12], on_send)
    try:
        await exchange.handle(destination, _request(action, content), answer)
    finally:
        destination.pool.close()
    if approved.failure or not answer.is_whole:
        raise SbxError(approved.failure or "its answer was cut short", "see `sbx log`")
    said = answer.start_of_body.decode(errors="replace")
    # git answers a push that it refuses with status 200.
    if action.refs and (refused := said.find("ng refs/")) >= 0:
        return False, one_line(said[refused:].partition("\n")[0], 200)
    if action.refs and answer.status < 300:
        return "unpack ok" in said, f"status {answer.status}"
    return answer.status < 300, one_line(f"status {answer.status} {said}".strip(), 200)
