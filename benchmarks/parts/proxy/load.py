"""The client. It checks in each answer that the origin got the key, and that it came back masked."""

import asyncio
import contextlib
import ssl
import time
from dataclasses import dataclass

from sbx.channel.mux import Mux
from sbx.http.messages import BufferBudget, SocketPipe
from sbx.proxy.tls import TlsPipe
from tests.support.proxy import KEY

HOST = "api.example.test"
SMALL = 1024
BULK = 128 << 20


class ChannelEnd(asyncio.Protocol):
    def __init__(self, accept, is_host):
        self.mux = Mux(lambda data: self.transport.write(data), accept, is_host=is_host)
        self.data_received = self.mux.feed
        self.pause_writing, self.resume_writing = self.mux.pause, self.mux.resume

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        self.mux.close()


def by_channel(path):
    async def open_pipes(stack, count):
        loop = asyncio.get_running_loop()
        transport, end = await loop.create_unix_connection(lambda: ChannelEnd(None, False), str(path))
        stack.callback(transport.abort)
        return [end.mux.open({"host": HOST, "port": 443}) for _ in range(count)]

    return open_pipes


def by_connect(port):
    async def open_pipes(stack, count):
        pipes = []
        for _ in range(count):
            loop = asyncio.get_running_loop()
            _, pipe = await loop.create_connection(lambda: SocketPipe(BufferBudget()), "127.0.0.1", port)
            stack.callback(pipe.abort)
            await pipe.write(f"CONNECT {HOST}:443 HTTP/1.1\r\n\r\n".encode())
            assert (await pipe.read()).startswith(b"HTTP/1.1 200")
            pipes.append(pipe)
        return pipes

    return open_pipes


@dataclass
class Proxy:
    open_pipes: object
    ca: object
    placeholder: str
    pid: int

    async def rate(self, path, connections, seconds):
        """Answers a second, over connections that stay open. Handshakes are not timed."""
        context = ssl.create_default_context(cafile=self.ca)
        request = (
            f"GET {path} HTTP/1.1\r\nHost: {HOST}\r\nUser-Agent: benchmark\r\nAccept: */*\r\n"
            f"Authorization: Bearer {self.placeholder}\r\n\r\n"
        )

        async def repeat(pipe):
            count = 0
            while time.perf_counter() < began + seconds:
                await fetch(pipe, request.encode(), BULK if "bulk" in path else SMALL)
                count += 1
            return count

        with contextlib.ExitStack() as stack:
            pipes = [TlsPipe(each, context, HOST) for each in await self.open_pipes(stack, connections)]
            for pipe in pipes:
                await pipe.handshake()
                await fetch(pipe, request.replace("bulk", "small").encode(), SMALL)
            began = time.perf_counter()
            counts = await asyncio.gather(*map(repeat, pipes))
            return sum(counts) / (time.perf_counter() - began)


async def fetch(pipe, request, size):
    await pipe.write(request)
    data = b""
    while len(body := data.partition(b"\r\n\r\n")[2]) < len(KEY):
        more = await pipe.read()
        assert more, data
        data += more
    assert data.startswith(b"HTTP/1.1 200") and body.startswith(b"*" * len(KEY)), data[:500]
    size -= len(body)
    while size:
        more = await pipe.read()
        assert more
        size -= len(more)
