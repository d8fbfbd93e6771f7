"""Servers that hang, flood, die or print junk, and clients that ask too much."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest
from mcp import MCPError

from sbx.base.errors import SbxError
from sbx.base.process import Process
from sbx.mcp import keeper
from sbx.mcp.reach import CA_VARIABLES
from tests.support.cli import wait_for
from tests.support.mcp.rig import COMMAND, run, until, value

pytestmark = pytest.mark.usefixtures("folders")


async def pid_of(client):
    return value(await client.call_tool("introspect"))["pid"]


def test_a_server_starts_on_first_use_once_with_little_and_ends_with_its_children(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "of-the-host")
    monkeypatch.setenv("SSH_AUTH_SOCK", "/nowhere")
    started = []

    async def scenario(rig):
        await rig.offer(server={"env": {"COLOUR": "teal"}})
        assert not rig.log("--events")
        async with rig.client() as one, rig.client(mode="2026-07-28") as other:
            seen = value(await one.call_tool("introspect"))
            assert await pid_of(other) == seen["pid"]
            script = "setsid sleep 600 >/dev/null 2>&1 & echo $!"
            daemon = int(value(await one.call_tool("shell", {"script": script})))
        assert seen["cwd"] == []
        variables = seen["env"].keys() - set(CA_VARIABLES)
        assert {"COLOUR", "PATH"} <= variables <= {"COLOUR", "PATH", "HOME", "LANG", "LC_CTYPE"}
        started.extend(map(Process.of, (seen["pid"], daemon)))
        assert all(each.alive() for each in started)

    run(scenario)
    assert not any(each.alive() for each in started)


def test_a_server_ends_when_its_supervisor_is_killed():
    far_end, lifeline = os.pipe()
    supervisor = subprocess.Popen(["sleep", "600"], pass_fds=[lifeline])
    stubborn = ["/bin/sh", "-c", "trap '' TERM; echo $$; exec sleep 600"]
    command = [sys.executable, "-IS", keeper.__file__, str(far_end), *stubborn]
    with subprocess.Popen(command, pass_fds=[far_end], stdout=subprocess.PIPE) as kept:
        os.close(far_end)
        os.close(lifeline)
        server = Process.of(int(kept.stdout.readline()))
        assert server.alive()
        supervisor.send_signal(signal.SIGKILL)
        supervisor.wait()
        wait_for(lambda: not server.alive(), every=0.02)


def test_each_fault_gives_a_clear_error_and_harms_no_other_server(folders):
    folders.configure('[mcp]\nmax_result = "64K"')
    faults = [
        ("die", {}, "exited with status 3; its last words: out of cheese"),
        ("emit", {"text": '{"jsonrpc": "2.0", "id": \n'}, "garbled a message"),
        ("emit", {"text": "x" * 1000, "times": 100}, "sent a message of more than 64K"),
        ("emit", {"text": "junk\n" * 100, "times": 10**6}, "flooded its output"),
    ]

    async def scenario(rig):
        await rig.offer()
        await rig.offer("other")
        async with rig.client() as client, rig.client("other") as other:
            bystander = await pid_of(other)
            for tool, arguments, said in faults:
                server = Process.of(await pid_of(client))
                with pytest.raises(MCPError, match=f'MCP server "test" {said}'):
                    await client.call_tool(tool, arguments)
                assert not server.alive()
            assert value(await client.call_tool("echo")) == {}
            assert await pid_of(other) == bystander
        assert [call["outcome"] for call in rig.log() if call["tool"] in ("die", "emit")] == ["failed"] * 4

    run(scenario)


def test_stray_lines_are_skipped():
    async def scenario(rig):
        rig.steer(start="banner")
        await rig.offer()
        async with rig.client() as client:
            server = await pid_of(client)
            await client.call_tool("emit", {"text": 'debug: {"a": 1}\n\x1b[31m\n[1]\n'})
            assert await pid_of(client) == server

    run(scenario)


def test_a_slow_call_times_out_and_only_a_frozen_server_is_replaced():
    async def scenario(rig):
        await rig.offer()
        async with rig.client() as client:
            server = Process.of(await pid_of(client))
            for tool, limit, survives in (("wait", 1, True), ("freeze", 0.1, False)):
                with rig.limits(call_timeout=limit), pytest.raises(MCPError, match="did not answer within"):
                    await client.call_tool(tool)
                assert (await pid_of(client) == server.pid) == survives
            assert not server.alive()

    run(scenario)


def test_a_server_that_cannot_start_says_why_and_is_not_started_without_end():
    async def refusal(rig, name):
        return (await rig.post(name, "initialize", rig.HELLO))["error"]["message"]

    async def scenario(rig):
        await rig.offer()
        await rig.offer("absent", server={"command": ["/no/such/program"]})
        assert "/no/such/program: No such file" in await refusal(rig, "absent")
        rig.steer(start="hang")
        with rig.limits(start_timeout=0.1):
            assert "did not answer within 0.1 s of its start" in await refusal(rig, "test")
        rig.steer(start="die")
        assert "exited with status 3; its last words: no such database" in await refusal(rig, "test")
        while "keeps failing" not in await refusal(rig, "absent"):
            pass

    run(scenario)


def test_limits_on_request_size_and_concurrent_calls(folders):
    folders.configure('[mcp]\nmax_request = "100K"\nmax_calls = 2')

    async def scenario(rig):
        await rig.offer()
        async with rig.client() as client:
            assert len(value(await client.call_tool("echo", {"text": "x" * 90_000}))["text"]) == 90_000
            with pytest.raises(MCPError, match="at most 100K"):
                await client.call_tool("echo", {"text": "x" * 200_000})
            waiting = [asyncio.create_task(client.call_tool("wait")) for _ in range(2)]
            await until(lambda: len(rig.log()) == 3)
            with pytest.raises(MCPError, match="2 calls to this server are under way"):
                await client.call_tool("echo")
            for call in waiting:
                call.cancel()
            await until(lambda: not rig.service.busy())
            await client.call_tool("echo")

    run(scenario)


def test_grants_that_cannot_be_read_grant_nothing():
    async def scenario(rig):
        await rig.offer()
        async with rig.client() as client:
            (rig.sandbox.folder / "mcp.json").write_text("{")
            with pytest.raises(Exception, match="is damaged"):
                await rig.reload()
            with pytest.raises(MCPError, match="is not granted"):
                await client.call_tool("echo")

    run(scenario)


@pytest.mark.parametrize(
    ("control", "pages"),
    [
        ({"cursors": [str(each) for each in range(150)]}, 151),
        ({"cursors": ["", "b"]}, 3),
        ({"cursors": ["a", ""], "restarts": True}, 2),
        ({"cursors": ["a", "b"], "restarts": True}, None),
    ],
)
def test_a_list_is_whole_or_fails(control, pages):
    async def scenario(rig):
        rig.steer(**control)
        await rig.command("add", "test", "--no-jail", "--", *COMMAND, "--control", rig.control)
        if pages is None:
            with pytest.raises(SbxError, match="pages that repeat"):
                await rig.command("grant", "test")
        else:
            await rig.command("grant", "test")
            async with rig.client() as client:
                assert len((await client.list_tools()).tools) == pages

    run(scenario)
