"""The stdio shim, in a process of its own, against the real gateway."""

import asyncio
import json
import sys

import pytest

from tests.support.cli import REPOSITORY
from tests.support.mcp.rig import run, until

pytestmark = pytest.mark.usefixtures("folders")


async def start_shim(rig, name):
    code = f"from sbx.guest.mcp import Shim; Shim({name!r}, ('127.0.0.1', {rig.port})).run()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    return await asyncio.create_subprocess_exec(
        sys.executable, "-S", "-c", code, cwd=REPOSITORY, limit=1 << 22, **pipes
    )


def test_the_shim_outlives_a_broken_connection():
    async def scenario(rig):
        await rig.offer()
        shim = await start_shim(rig, "test")

        def send(**message):
            shim.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

        async def receive():
            return json.loads(await shim.stdout.readline())

        send(id=0, method="initialize", params=rig.HELLO)
        assert (await receive())["result"]["instructions"] == "Be brief"
        send(method="notifications/initialized")
        send(id="slow", method="tools/call", params={"name": "wait"})
        await until(rig.log)
        rig.streams[0].abort()
        await rig.context.cancel_tasks()
        await rig.service.release()
        broken = await receive()
        assert (broken["id"], "may or may not have run" in broken["error"]["message"]) == ("slow", True)

        send(id=2, method="tools/call", params={"name": "echo", "arguments": {"text": "x" * 1_000_000}})
        shim.stdin.write_eof()
        answer = await receive()
        assert (answer["id"], len(answer["result"]["content"][0]["text"])) == (2, 1_000_012)
        assert await shim.wait() == 0

    run(scenario)


def test_the_shim_says_why_it_was_refused():
    async def scenario(rig):
        shim = await start_shim(rig, "mail")
        assert b'MCP server "mail" is not granted' in (await shim.communicate())[1]

    run(scenario)
