"""A TLS server that costs little. Each answer starts with the key that it was sent. It prints its port."""

import asyncio
import contextlib
import random
import ssl
import sys

import uvloop

from benchmarks.parts.proxy.load import BULK, SMALL
from sbx.http.messages import BufferBudget, SocketPipe, keep_buffers_mapped
from sbx.proxy.tls import TlsPipe

BLOCK = random.Random(0).randbytes(256 * 1024)


async def answer(pipe):
    with contextlib.suppress(OSError):
        await pipe.handshake()
        while request := await pipe.read():
            key = request.partition(b"Bearer ")[2].partition(b"\r\n")[0]
            size = BULK if request.startswith(b"GET /v1/bulk") else SMALL
            head = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n" % size
            await pipe.write(head + key + BLOCK[len(key) : size])
            for _ in range(size // len(BLOCK) - 1):
                await pipe.write(BLOCK)
    pipe.abort()


async def main():
    keep_buffers_mapped()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*sys.argv[1:])

    def accept():
        pipe = SocketPipe(BufferBudget())
        pipe.task = asyncio.create_task(answer(TlsPipe(pipe, context)))
        return pipe

    server = await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
