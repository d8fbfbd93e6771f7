"""Presents a request from sbx's HTTP server to the MCP SDK as ASGI. No port is opened on the host."""

import asyncio
import contextlib
from collections.abc import MutableMapping
from http import HTTPStatus
from typing import Any

import msgspec

from sbx.http.messages import (
    HOP_BY_HOP,
    Body,
    Headers,
    HttpResponse,
    ResponseWriter,
    header,
    whole_response,
    without,
)

Message = MutableMapping[str, Any]

_JSON_WAIT = 0.1


def scope(method: bytes, host: bytes, headers: Headers) -> Message:
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": method.decode(),
        "scheme": "http",
        "path": "/",
        "query_string": b"",
        "headers": [(b"host", host), *headers],
    }


def json_response(status: int, content: bytes, headers: Headers | None = None) -> HttpResponse:
    headers = [*without(headers or [], b"content-type"), (b"content-type", b"application/json")]
    return whole_response(status, HTTPStatus(status).phrase.encode(), headers, content)


def _answer_in(event: bytes) -> bytes | None:
    """The data of a server-sent event, if it is a JSON-RPC response."""
    data = b"".join(line.removeprefix(b"data:") for line in event.splitlines() if line.startswith(b"data:"))
    try:
        members = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError:
        return None
    return data.strip() if "result" in members or "error" in members else None


class AsgiRequest:
    """The `receive` and `send` of one request whose body has been read.

    With `prefer_json`, an event stream that starts promptly with the result is sent as plain JSON. The SDK
    answers every call of the legacy protocol with a stream. That takes three writes to the guest instead of
    one, and a client spends longer setting up its parser than on the call.
    """

    def __init__(
        self,
        body: bytes,
        reply: ResponseWriter,
        disconnected: asyncio.Event,
        *,
        head_only: bool,
        prefer_json: bool,
    ) -> None:
        self._body: bytes | None = body
        self._reply = reply
        self._disconnected = disconnected
        self._head_only = head_only
        self._prefer_json = prefer_json
        self._delayed: tuple[HttpResponse, asyncio.Task[None]] | None = None
        self._finished = False

    async def receive(self) -> Message:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body}
        await self._disconnected.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if "status" in message:
            await self._start(message["status"], without(message.get("headers", []), *HOP_BY_HOP))
            return
        data, end = message.get("body", b""), not message.get("more_body")
        if self._delayed and not self._reply.started and (answer := _answer_in(data)):
            response, data, end = self._delayed[0], answer, True
            self._reply.start(json_response(response.status, data, response.headers))
        await self._write(data, end)

    async def _start(self, status: int, headers: Headers) -> None:
        declared = header(headers, b"content-length")
        length = 0 if self._head_only or status in (204, 304) else int(declared) if declared else None
        response = HttpResponse(status, HTTPStatus(status).phrase.encode(), headers, length, Body())
        self._reply.start(response)
        if self._prefer_json and header(headers, b"content-type").startswith(b"text/event-stream"):
            self._delayed = response, asyncio.create_task(self._send_headers_later())
        elif length is None:  # otherwise the body is ready, and goes in the same write
            await self._write(b"", False)

    async def _send_headers_later(self) -> None:
        await asyncio.sleep(_JSON_WAIT)
        if not self._reply.started:
            await self._write(b"", False)

    async def _write(self, data: bytes, end: bool) -> None:
        if not self._finished:
            self._finished = end
            with contextlib.suppress(OSError):  # the SDK learns of a disconnect from `receive`
                await self._reply.send(b"" if self._head_only else data, end)

    def close(self) -> None:
        if self._delayed:
            self._delayed[1].cancel()
