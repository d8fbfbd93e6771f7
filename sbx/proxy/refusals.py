"""A denial, and its form for each kind of client, so that the client shows it to its user. No I/O."""

import json
import struct
from urllib.parse import quote

from sbx.http.messages import Headers, HttpRequest, HttpResponse, header, whole_response
from sbx.policy.decision import Decision
from sbx.proxy import frames


class DeniedError(Exception):
    def __init__(self, decision: Decision, status: int = 403) -> None:
        super().__init__(decision.reason)
        self.decision = decision
        self.status = status


# PERMISSION_DENIED, RESOURCE_EXHAUSTED and UNAVAILABLE; the rest is INTERNAL.
_GRPC_STATUS = {403: 7, 413: 8, 429: 8, 502: 14, 503: 14}
_POLICY_VIOLATION = 1008


def _line(decision: Decision) -> str:
    return "; ".join(filter(None, (decision.reason, decision.hint and f"hint: {decision.hint}")))


def http_refusal(decision: Decision, status: int, request: HttpRequest | None = None) -> HttpResponse:
    line = _line(decision)
    # apt and pip show only the reason phrase, and npm prints this header.
    phrase = line.encode("ascii", "backslashreplace")
    headers: Headers = [(b"x-sbx-refusal", phrase)]
    kind, content = b"text/plain; charset=utf-8", decision.explanation.encode()
    agent = header(request.headers, b"user-agent") if request else b""
    sent = header(request.headers, b"content-type") if request else b""
    if sent == b"application/x-git-upload-pack-request":
        # git shows the body of a failed GET, but of a POST only an ERR packet.
        status, kind = 200, b"application/x-git-upload-pack-result"
        content = b"%04xERR %b" % (len(phrase) + 8, phrase)
    elif sent.startswith(b"application/grpc"):
        headers.append((b"grpc-status", b"%d" % _GRPC_STATUS.get(status, 13)))
        headers.append((b"grpc-message", quote(line, safe=" :/").encode()))
        status, kind, content = 200, b"application/grpc", b""
    elif agent.startswith((b"docker/", b"containerd/", b"buildkit/")):
        kind = b"application/json"
        content = json.dumps({"errors": [{"code": "DENIED", "message": line}]}).encode()
    elif agent.startswith(b"npm/"):
        headers.append((b"npm-notice", phrase))
    if status == 429:
        headers.append((b"retry-after", b"1"))
    response = whole_response(status, phrase, [*headers, (b"content-type", kind)], content)
    if request and request.method == b"HEAD":
        response.body.take()
    return response


def websocket_refusal(decision: Decision) -> bytes:
    """An error event as OpenAI's API sends one, and a close. With any status but 400, Codex tries again."""
    error = {"type": "invalid_request_error", "code": "sbx_refusal", "message": _line(decision)}
    event = json.dumps({"type": "error", "status": 400, "error": error}).encode()
    close = _POLICY_VIOLATION.to_bytes(2) + decision.reason.encode("ascii", "replace")[:123]
    return frames.server_frame(frames.TEXT, event) + frames.server_frame(frames.CLOSE, close)


def raw_refusal(decision: Decision, first: bytes) -> bytes:
    """A denial for a client that does not use HTTP. `first` is what it has sent so far."""
    if first.startswith(b"SSH-"):
        # SSH_MSG_DISCONNECT with HOST_NOT_ALLOWED_TO_CONNECT (RFC 4253, 11.1).
        text = " ".join(decision.explanation.split()).encode()
        payload = struct.pack("!BII", 1, 1, len(text)) + text + bytes(4)
        padding = 4 + -(len(payload) + 9) % 8
        packet = struct.pack("!IB", len(payload) + padding + 1, padding) + payload + bytes(padding)
        return b"SSH-2.0-sbx\r\n" + packet
    return decision.explanation.encode()
