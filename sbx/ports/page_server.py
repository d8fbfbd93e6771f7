"""The HTTP server on the host's loopback that passes a browser's requests to a sandbox's web servers.

It outlives the machine, so that a request can wake that.
"""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from http import HTTPStatus
from typing import Protocol

from sbx.base.errors import NotRunningError, SbxError
from sbx.base.text import one_line
from sbx.channel.mux import Stream, in_background
from sbx.http.http1 import Http1Request, Http1Server, NoResponseError
from sbx.http.messages import (
    BufferBudget,
    HttpRequest,
    HttpResponse,
    MalformedError,
    ResponseWriter,
    SocketPipe,
    header,
    send_whole,
    splice,
    whole_response,
)
from sbx.ports import page_headers
from sbx.ports.pages import Pages, Site, bind_site
from sbx.sandbox.record import SandboxRecord

log = logging.getLogger(__name__)

# With the published ports' limit, it leaves room on the channel for commands.
MAX_CONNECTIONS = 256
# Seconds until the head of a connection's next request must be complete.
HEAD_TIMEOUT = 30
_MAX_REFUSAL = 128 * 1024


class Backend(Protocol):
    async def dial(self, port: int, wake: bool) -> Stream:
        """Raises NotRunningError if the sandbox is stopped, or is suspended and not to be woken."""

    async def servers(self, known: list[int] | None) -> list[int]:
        """See `await_servers`."""

    def touch(self) -> None:
        """Somebody uses the pages."""


class PageServer:
    site: Site

    def __init__(self, sandbox: SandboxRecord, backend: Backend, head_timeout: float = HEAD_TIMEOUT) -> None:
        self.backend, self.head_timeout = backend, head_timeout
        self.budget = BufferBudget()
        # How many answers somebody is waiting for.
        self.awaited = 0
        self._sandbox = sandbox
        self._listeners: list[asyncio.Server] = []
        self._pipes: set[SocketPipe] = set()

    async def listen(self, name: str) -> None:
        self.site, sockets = await asyncio.to_thread(bind_site, self._sandbox, name)
        loop = asyncio.get_running_loop()
        self._listeners = [await loop.create_server(lambda: _Accepted(self), sock=each) for each in sockets]

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        for pipe in self._pipes:
            pipe.abort()

    async def watch(self) -> None:
        """Keep the stored list of servers up to date, until the guest goes or is too old to report them."""
        known = None
        try:
            while True:
                if (found := await self.backend.servers(known)) != known:
                    await asyncio.to_thread(self.store_servers, known := found)
                await asyncio.sleep(1)
        except (SbxError, OSError) as error:
            log.debug("servers are no longer looked for: %s", error)

    def store_servers(self, ports: list[int]) -> None:
        if Pages.of(self._sandbox).servers != (ports := sorted(set(ports))):
            with Pages.editing(self._sandbox) as stored:
                stored.servers = ports

    def accept(self, pipe: SocketPipe) -> None:
        if len(self._pipes) >= MAX_CONNECTIONS:
            pipe.abort()
            return
        self._pipes.add(pipe)
        in_background(self._serve(pipe))

    async def _serve(self, pipe: SocketPipe) -> None:
        try:
            with contextlib.suppress(OSError):
                await _Connection(self).serve(pipe)
        finally:
            self._pipes.discard(pipe)
            pipe.abort()


class _Accepted(SocketPipe):
    def __init__(self, server: PageServer) -> None:
        super().__init__(server.budget)
        self._server = server

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._server.accept(self)


def _notice(status: int, text: str) -> HttpResponse:
    headers = [
        (b"content-type", b"text/plain; charset=utf-8"),
        (b"x-content-type-options", b"nosniff"),
        (b"cache-control", b"no-store"),
    ]
    content = f"sbx: {one_line(text, 1000)}\n".encode()
    return whole_response(status, HTTPStatus(status).phrase.encode(), headers, content)


class _Connection:
    """One of a browser's. It keeps its last connection to the guest, for the next request."""

    def __init__(self, server: PageServer) -> None:
        self._server, self._site = server, server.site
        self._idle: dict[int, Stream] = {}
        self._deadline = asyncio.timeout(server.head_timeout)

    async def serve(self, pipe: SocketPipe) -> None:
        def refuse(error: MalformedError) -> HttpResponse:
            return _notice(error.status, f"The request is refused: {error}.")

        try:
            async with self._deadline:
                if first := await pipe.read():
                    await Http1Server(pipe, self._server.budget, self._handle, refuse).serve(first)
        finally:
            self._drop_idle()

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()

    async def _handle(self, request: HttpRequest, reply: ResponseWriter) -> None:
        self._deadline.reschedule(None)
        if notice := await self._answer(request, reply):
            if request.method == b"HEAD":
                notice.body.take()
            await send_whole(reply, notice)
        self._deadline.reschedule(asyncio.get_running_loop().time() + self._server.head_timeout)

    async def _answer(self, request: HttpRequest, reply: ResponseWriter) -> HttpResponse | None:
        """Returns sbx's own answer, if the guest's server gives none."""
        if (port := page_headers.guest_port(self._site, request.authority)) is None:
            # The right name is left out: a site that has rebound its own name to loopback can read this.
            return _notice(421, "This port serves no page of that name. `sbx task ls` shows the addresses.")
        if page_headers.is_from_another_site(self._site, request):
            return _notice(403, "Only this task's own pages may call it. `sbx port publish` opens a port.")
        try:
            await self._forward(request, reply, port)
        except NotRunningError as error:
            return _notice(503, f"{error.message}; {error.hint}")
        except SbxError as error:
            return _notice(502, f"{error.message}; {error.hint}")
        except OSError as error:
            if reply.started:
                raise
            return _notice(502, f"The server on port {port} gave no web page: {error}.")
        return None

    async def _forward(self, request: HttpRequest, reply: ResponseWriter, port: int) -> None:
        # The server may have closed it just now, so only a request that can be repeated takes it.
        can_repeat = request.method in (b"GET", b"HEAD") and request.length == 0
        if can_repeat and (idle := self._idle.pop(port, None)):
            with contextlib.suppress(NoResponseError):
                return await self._exchange(request, reply, port, idle)
        self._drop_idle()
        stream = await self._server.backend.dial(port, page_headers.is_deliberate(request))
        return await self._exchange(request, reply, port, stream)

    async def _exchange(self, request: HttpRequest, reply: ResponseWriter, port: int, stream: Stream) -> None:
        def release(is_reusable: bool) -> None:
            if is_reusable:
                self._idle[port] = stream
            else:
                stream.abort()

        sent = dataclasses.replace(request, headers=page_headers.for_server(request, port))
        upstream = Http1Request(stream, self._server.budget, sent, release)
        sending = asyncio.create_task(_send(request, reply, upstream))
        try:
            with self._visiting(request):
                response = await upstream.response()
            response.headers = page_headers.for_browser(self._site, request, response.headers)
            if response.status == 101:
                browser = await reply.switch(response)
                await splice(self._server.budget, browser, (stream, upstream.beyond_head), bytes, bytes)
            elif (url := page_headers.one_label_url(request)) and await _is_blocked_by_rails(response):
                redirect = whole_response(307, b"Temporary Redirect", [(b"location", url)], b"")
                await send_whole(reply, redirect)
            else:
                reply.start(response)
                await reply.send(response.body.take(), is_done := response.body.done)
                while not is_done:
                    await reply.send(await response.body.read(), is_done := response.body.done)
                    self._touch(request)
        finally:
            sending.cancel()
            upstream.close()

    @contextlib.contextmanager
    def _visiting(self, request: HttpRequest) -> Iterator[None]:
        awaited = int(page_headers.is_deliberate(request))
        self._server.awaited += awaited
        try:
            yield
        finally:
            self._server.awaited -= awaited
        self._touch(request)

    def _touch(self, request: HttpRequest) -> None:
        """A forgotten tab keeps its WebSockets and event streams beating, so those do not count."""
        if not request.upgrade and b"text/event-stream" not in header(request.headers, b"accept"):
            self._server.backend.touch()


async def _send(request: HttpRequest, reply: ResponseWriter, upstream: Http1Request) -> None:
    """Beside the wait for the response, which may come early. That wait also reports a failure."""
    with contextlib.suppress(OSError):
        await reply.send_continue()
        await upstream.send(request.body.take(), is_done := request.body.done)
        while not is_done:
            try:
                data = await request.body.read()
            except OSError:
                upstream.pipe.abort()
                raise
            await upstream.send(data, is_done := request.body.done)


async def _is_blocked_by_rails(response: HttpResponse) -> bool:
    if response.status != 403 or not 0 < (response.length or 0) <= _MAX_REFUSAL:
        return False
    await response.body.fill(_MAX_REFUSAL)
    page = response.body.peek(_MAX_REFUSAL)
    return b"Blocked host" in page and b"config.hosts" in page
