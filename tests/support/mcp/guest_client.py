"""Runs in a guest: SDK clients that stay connected, driven by one JSON request a line.

A request is [SERVER, GENERATION, METHOD, ARGUMENTS...]. The generation is "old" or "new", or "shim" for the
old one over the stdio shim. The answer has the protocol's version and the result, or the error.
"""

import asyncio
import contextlib
import json
import sys

import mcp_types as types
from mcp import Client, MCPError, StdioServerParameters


async def sample(context, params):
    return types.CreateMessageResult(role="assistant", content=types.TextContent(text="teal"), model="mock")


async def roots(context):
    return types.ListRootsResult(roots=[types.Root(uri="file:///")])


def connect(server, generation):
    place = f"http://mcp.sbx.internal/{server}"
    if generation == "shim":
        place = StdioServerParameters(command="sbx-mcp", args=[server])
    mode = "auto" if generation == "new" else "legacy"
    return Client(place, mode=mode, sampling_callback=sample, list_roots_callback=roots)


async def answer(client, method, arguments):
    steps = []

    async def on_progress(progress, total, message):
        steps.append(progress)

    options = {"progress_callback": on_progress} if method == "call_tool" else {}
    try:
        result = await getattr(client, method)(*arguments, **options)
    except MCPError as error:
        return {"error": error.message}
    return result.model_dump(by_alias=True, mode="json") | {
        "version": client.protocol_version,
        "steps": steps,
    }


async def main():
    clients = {}
    async with contextlib.AsyncExitStack() as stack:
        while line := await asyncio.to_thread(sys.stdin.readline):
            server, generation, method, *arguments = json.loads(line)
            if (server, generation) not in clients:
                clients[server, generation] = await stack.enter_async_context(connect(server, generation))
            print(json.dumps(await answer(clients[server, generation], method, arguments)), flush=True)


asyncio.run(main())
