"""Servers that are reached over HTTP."""

import json
import queue

import pytest
from mcp import MCPError

from tests.support.mcp import server as fixture
from tests.support.mcp.rig import run, store_secret, value
from tests.support.upstream import Internet, Reply

KEY = "made-up-token-0123456789abcdef"
REMOTE = {"command": [], "url": "https://mcp.example.test/mcp"}


def answer_to(request):
    asked = request.json()
    if "id" in asked:
        result = fixture.METHODS[asked["method"]](asked.get("params") or {})
        return json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}).encode()
    return None


def streamable(request, session="one"):
    if request.method != "POST":
        return Reply(405)
    if request.headers.get("Mcp-Session-Id", session) != session:
        return Reply(404)
    if body := answer_to(request):
        return Reply(headers={"Content-Type": "application/json", "Mcp-Session-Id": session}, body=body)
    return Reply(202)


@pytest.fixture
def remote(folders):
    with Internet(folders.top / "internet") as internet:
        made = internet.serve("mcp.example.test", streamable)
        made.elsewhere = internet.serve("elsewhere.example.test", streamable)
        folders.configure(internet.config() + '[mcp]\nmax_result = "64K"')
        store_secret("token", KEY)
        yield made


def test_the_host_adds_the_token_and_follows_a_server_that_forgot_the_session(remote):
    async def scenario(rig):
        await rig.offer(server=REMOTE | {"secrets": {"Authorization": "token"}, "headers": {"X-Team": "a"}})
        async with rig.client(mode="2026-07-28") as client:
            assert value(await client.call_tool("echo", {"said": KEY})) == {"said": "*" * len(KEY)}
            remote.handler = lambda request: streamable(request, "two")
            assert value(await client.call_tool("echo", {"n": 2})) == {"n": 2}

    run(scenario)
    sent = {(each.headers["Authorization"], each.headers["X-Team"]) for each in remote.requests}
    assert sent == {(f"Bearer {KEY}", "a")}


def test_the_first_revision_of_the_http_transport(remote):
    events = queue.Queue()
    events.put(b"event: endpoint\ndata: /messages\n\n")

    def handle(request):
        if request.method == "GET":
            return Reply(headers={"Content-Type": "text/event-stream"}, body=iter(events.get, None))
        if body := answer_to(request):
            events.put(b"event: message\ndata: %b\n\n" % body)
        return Reply(202)

    async def scenario(rig):
        await rig.offer(server=REMOTE | {"sse": True})
        async with rig.client() as client:
            assert value(await client.call_tool("echo", {"n": 1})) == {"n": 1}
            events.put(None)

    remote.handler = handle
    run(scenario)


def test_each_failure_of_a_remote_server_is_named(remote):
    as_json = {"Content-Type": "application/json"}
    failures = {
        r"refused the credentials .*HTTP 401": Reply(401),
        "sent a message of more than 64K": Reply(
            headers=as_json | {"Content-Encoding": "UTF-8"}, body=b" " * 100_000
        ),
        "compressed its answer": Reply(headers=as_json | {"Content-Encoding": "gzip"}),
        "cannot be reached": None,
        "HTTP 503": Reply(503),
        "(?i)redirect": Reply(307, {"Location": "https://elsewhere.example.test/mcp"}),
    }

    async def scenario(rig):
        for said, reply in failures.items():
            remote.handler = streamable
            await rig.offer(server=REMOTE | {"secrets": {"X-Key": "token"}})
            async with rig.client(mode="2026-07-28") as client:
                await client.list_tools()
                remote.handler = lambda request, reply=reply: reply
                with pytest.raises(MCPError, match=said):
                    await client.call_tool("echo")
                remote.handler = streamable
                await client.call_tool("echo")

    run(scenario)
    assert not remote.elsewhere.requests
    assert {request.headers["Host"] for request in remote.requests} == {"mcp.example.test"}


def test_a_certificate_that_the_host_does_not_trust_is_refused(remote, folders):
    folders.configure(f'[network.hosts]\n"mcp.example.test:443" = "127.0.0.1:{remote.port}"')

    async def scenario(rig):
        await rig.offer(server=REMOTE)
        assert "CERTIFICATE_VERIFY" in (await rig.post("test", "initialize", rig.HELLO))["error"]["message"]

    run(scenario)
    assert not remote.requests


def test_no_grant_reaches_a_tool_that_the_imported_settings_leave_out(remote):
    async def scenario(rig):
        await rig.offer(server=REMOTE | {"hidden_tools": ["ec*"]})
        async with rig.client() as client:
            assert "echo" not in [tool.name for tool in (await client.list_tools()).tools]
        async with rig.shim() as ask:
            await ask("initialize", rig.HELLO)
            assert "does not exist" in json.dumps(await ask("tools/call", {"name": "echo"}))

    run(scenario)
