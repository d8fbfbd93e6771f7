"""The supervisor's policy, secret and egress services, with a Unix socket in place of the VM's channel."""

import asyncio
import json
import signal
import sys

import uvloop

from benchmarks.parts.proxy.load import ChannelEnd
from sbx.proxy.step import authority_path
from sbx.sandbox import store
from sbx.secrets import grants
from tests.support.proxy import serve_stream, start_services


async def main():
    loop, sandbox = asyncio.get_running_loop(), store.reserve(None)
    context = await start_services(sandbox)

    def accept(stream, header):
        context.spawn(serve_stream(context, stream, header))

    server = await loop.create_unix_server(lambda: ChannelEnd(accept, True), sys.argv[1])
    ended = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, ended.set)
    ready = {"ca": str(authority_path(sandbox)), "placeholder": grants.placeholder(sandbox, "key")}
    print(json.dumps(ready), flush=True)
    await ended.wait()
    server.close()


if __name__ == "__main__":
    uvloop.run(main())
