"""What a guest can send to the gateway besides well-formed MCP."""

import json
import logging
import random

import pytest

from tests.support.mcp.rig import run, until, value

pytestmark = pytest.mark.usefixtures("folders")

ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
ODD = [None, True, -1, 1e308, 10**30, "", "\0\x1b", "\ud800", "x" * 9000, [], [[]], {}, {"": {"type": 1}}]
REQUESTS = {
    "tools/call": {"name": "echo", "arguments": {"a": 1}, "requestState": None, "inputResponses": None},
    "tools/list": {"cursor": None},
    "prompts/get": {"name": "greet", "arguments": {}},
    "resources/read": {"uri": "notes://public/a"},
    "resources/subscribe": {"uri": "notes://public/a"},
    "resources/unsubscribe": {"uri": "notes://public/a"},
    "logging/setLevel": {"level": "info"},
    "completion/complete": {
        "ref": {"type": "ref/prompt", "name": "greet"},
        "argument": {"name": "to", "value": ""},
    },
}


async def exchange(rig, data):
    stream = rig.guest.open({})
    await stream.write(data)
    stream.write_eof()
    answer = b""
    while part := await stream.read():
        answer += part
    return answer


def test_the_body_is_judged_and_not_the_headers():
    async def scenario(rig):
        await rig.offer(tools=["echo"])
        params = {"name": "die", "_meta": ENVELOPE}
        headers = {"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "echo"}
        for lie in ({}, {"mcp-method": "tools/list"}, {"mcp-name": "die"}):
            assert "error" in await rig.post("test", "tools/call", params, headers | lie)
        assert "result" in await rig.post("test", "tools/call", params | {"name": "echo"}, headers)
        assert [call["tool"] for call in rig.log() if call["decision"] == "allow"] == ["echo"]

    run(scenario)


def test_a_server_that_is_not_granted_looks_like_one_that_does_not_exist():
    async def scenario(rig):
        await rig.offer("mail")
        await rig.command("revoke", "mail")
        added, absent = [await rig.post(name, "initialize", rig.HELLO) for name in ("mail", "chat")]
        assert json.dumps(added).replace("mail", "chat") == json.dumps(absent)
        assert [call["server"] for call in rig.log("--denied")] == ["mail", "chat"]

    run(scenario)


def test_a_web_page_in_the_guest_cannot_call_a_server():
    async def scenario(rig):
        await rig.offer()
        async with rig.http() as http:
            for headers in ({"origin": "https://example.test"}, {"host": "example.test"}):
                assert (await http.post("/test", json={}, headers=headers)).status_code in (403, 421)
        assert not rig.log("--events")

    run(scenario)


def test_broken_http_is_answered_and_closed():
    async def scenario(rig):
        await rig.offer()
        post = b"POST /test HTTP/1.1\r\nHost: localhost\r\n"
        for data in (
            b"\x16\x03\x01 not http\r\n\r\n",
            post + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n",
            post + b"Content-Length: 99\r\n\r\n{",
            post + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
            post + b"Host: example.test\r\nContent-Length: 0\r\n\r\n",
            b"POST /test HTTP/1.1\r\nContent-Length: 0\r\n\r\n",
            post + b"X: " + b"x" * 50_000,
            b"GET /../control.sock HTTP/1.1\r\nHost: localhost\r\n\r\n",
        ):
            assert (await exchange(rig, data)).startswith(b"HTTP/1.1 4"), data[:80]

    run(scenario)


def test_pipelined_requests_are_answered_in_order_and_head_gets_no_body():
    async def scenario(rig):
        rest = b" /absent HTTP/1.1\r\nHost: localhost\r\n\r\n"
        first, second, body = (await exchange(rig, b"HEAD" + rest + b"GET" + rest)).split(b"\r\n\r\n")
        assert first.startswith(b"HTTP/1.1 404") and second == first
        assert "no MCP server is granted" in json.loads(body)["error"]["message"]

    run(scenario)


@pytest.mark.parametrize("leave", ["write_eof", "abort"])
def test_a_client_that_leaves_an_event_stream_frees_its_connection(leave):
    async def scenario(rig):
        await rig.offer()
        async with rig.http() as http:
            hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": rig.HELLO}
            accept = {"accept": "application/json, text/event-stream"}
            session = (await http.post("/test", json=hello, headers=accept)).headers["mcp-session-id"]
        stream = rig.guest.open({})
        headers = f"Host: localhost\r\nAccept: text/event-stream\r\nMcp-Session-Id: {session}"
        await stream.write(f"GET /test HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert (await stream.read()).startswith(b"HTTP/1.1 200")
        getattr(stream, leave)()
        await until(lambda: rig.service._gateway._in_use["connections"] == 0)

    run(scenario)


def test_connections_and_sessions_are_bounded(monkeypatch):
    monkeypatch.setattr("sbx.mcp.gateway.MAX_CONNECTIONS", 4)
    monkeypatch.setattr("sbx.mcp.gateway.MAX_SESSIONS", 2)

    async def scenario(rig):
        await rig.offer()
        async with rig.client() as client:
            await client.call_tool("echo")
            for _ in range(10):
                assert "result" in await rig.post("test", "initialize", rig.HELLO)
            await until(lambda: len(rig.service._gateway._endpoints["test"].endpoint._sessions) == 2)
            # The client holds some of the four, and may close one at any time.
            idle = []
            while b"at most 4 connections" not in await exchange(rig, b""):
                assert len(idle) < 4
                idle.append(rig.guest.open({}))
            assert idle
            for stream in idle:
                stream.abort()
            assert value(await client.call_tool("echo")) == {}

    run(scenario)


@pytest.mark.parametrize("modern", [False, True])
def test_odd_values_get_an_answer_and_break_nothing(modern, caplog):
    chance = random.Random(1)

    def mutated(tree):
        if not isinstance(tree, dict) or not tree or chance.random() < 0.15:
            return chance.choice(ODD)
        key = chance.choice(list(tree))
        return tree | {key: mutated(tree[key])}

    async def scenario(rig):
        await rig.offer(sampling=True)
        async with rig.shim() as ask:
            if not modern:
                await ask("initialize", rig.HELLO)
            meta = {"_meta": {"progressToken": 1} | (ENVELOPE if modern else {})}
            await ask("tools/list", meta)
            for method in chance.choices(list(REQUESTS), k=200):
                assert (await ask(method, mutated(REQUESTS[method] | meta))).keys() & {"result", "error"}
            assert "result" in await ask("tools/call", {"name": "echo"} | meta)

    run(scenario)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_quick_answer_is_plain_json_and_any_other_is_a_stream(monkeypatch):
    async def scenario(rig):
        await rig.offer()
        async with rig.http() as http:
            http.headers["accept"] = "application/json, text/event-stream"

            async def post(method, params):
                message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
                return await http.post("/test", json=message)

            http.headers["mcp-session-id"] = (await post("initialize", rig.HELLO)).headers["mcp-session-id"]
            monkeypatch.setattr("sbx.mcp.gateway.JSON_WAIT", 60)
            quick = await post("tools/call", {"name": "echo", "arguments": {"a": "data: \n"}})
            assert json.loads(quick.json()["result"]["content"][0]["text"]) == {"a": "data: \n"}
            chatty = await post("tools/call", {"name": "progress", "_meta": {"progressToken": 1}})
            assert chatty.text.count("event: message") == 4
            monkeypatch.setattr("sbx.mcp.gateway.JSON_WAIT", 0)
            slow = await post("tools/call", {"name": "wait", "arguments": {"seconds": 0.05}})
            assert slow.text.count("event: message") == 1

    run(scenario)
