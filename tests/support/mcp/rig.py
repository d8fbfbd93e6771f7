"""The supervisor's MCP and policy services with no VM. SDK clients reach them over an in-process channel."""

import asyncio
import contextlib
import io
import itertools
import json
import sys
import time
from pathlib import Path

import httpx2
import uvloop
from hypothesis import strategies as st
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from msgspec.structs import force_setattr

from sbx.audit.log import AuditLog
from sbx.base import events
from sbx.channel.mux import relay
from sbx.cli import commands, output
from sbx.config.settings import load_settings
from sbx.mcp.grants import HOST, McpGrant, McpGrants, Offer, pin
from sbx.mcp.servers import ServerConfig, Servers, servers_path
from sbx.mcp.service import McpService
from sbx.policy import store as rules
from sbx.policy.service import PolicyService
from sbx.sandbox import store
from sbx.secrets import store as secrets
from sbx.secrets.bindings import Binding
from sbx.vm.service import Context
from tests.support.channel import channel_pair
from tests.support.mcp import server as fixture

COMMAND = [sys.executable, "-IS", fixture.__file__]
GENERATIONS = ("legacy", "2026-07-28")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("aAb\n"), inner),
    max_leaves=5,
)


def command(*args):
    """Run an `sbx mcp` command in this process, and return what it printed: (stdout, stderr)."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), events.listening(output.event):
        commands.build("mcp").main(["mcp", *map(str, args)], prog_name="sbx", standalone_mode=False)
    return out.getvalue(), err.getvalue()


def make_sandbox(workspace="none"):
    sandbox = store.reserve(None)
    sandbox.created, sandbox.workspace = time.time(), workspace
    sandbox.store()
    with rules.edit(sandbox) as stored:
        stored.presets = ["locked"]  # the default one runs every package client
    return sandbox


def store_secret(name, text, **binding):
    binding = Binding(variables=[f"{name.upper()}_KEY"], **binding)
    secrets.put(secrets.Secret(name=name, binding=binding, backend="file"), text)


def value(result):
    """What a tool of the test server returned."""
    return json.loads(result.content[0].text)


async def succeeds(client, script):
    """Whether a shell script does, where the test server runs."""
    return value(await client.call_tool("shell", {"script": f"({script}) >/dev/null && echo yes"})) == "yes\n"


async def until(condition):
    async with asyncio.timeout(20):
        while not (found := condition()):
            await asyncio.sleep(0.005)
    return found


def run(scenario, workspace="none"):
    """Call `scenario(rig)` on the event loop that the supervisor uses."""

    async def go():
        async with Rig(make_sandbox(workspace)) as rig, asyncio.timeout(60):
            await scenario(rig)

    uvloop.run(go())


class Rig:
    HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.context = Context(sandbox, load_settings(), AuditLog(sandbox.id, sandbox.name))
        self.policy, self.service = PolicyService(self.context), McpService(self.context)
        self.context.services = [self.policy, self.service]
        self.control = Path.home() / "control.json"
        self.streams = []
        self.steer()

    async def __aenter__(self):
        for service in self.context.services:
            await service.prepare(False)
        self.guest = channel_pair(lambda stream, header: self.context.spawn(self._connect(stream)))[1]
        self._listener = await asyncio.start_server(
            lambda reader, writer: relay(self.guest.open({}), reader, writer), "127.0.0.1", 0
        )
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        await self.context.cancel_tasks()
        for service in self.context.services:
            await service.release()
        self.context.audit.close()

    async def _connect(self, stream):
        self.streams.append(stream)
        try:
            await self.service.connect(stream, HOST, 80)
        finally:
            stream.close()

    def steer(self, **control):
        self.control.write_text(json.dumps(control))

    async def reload(self):
        for service in self.context.services:
            await service.reload()

    async def command(self, *args):
        printed = await asyncio.to_thread(command, *args)
        await self.reload()
        return printed

    async def offer(self, name="test", *, flags=(), server=None, **terms):
        """Add and grant the test server without starting it, which `sbx mcp grant` would.

        Unless `server` says otherwise it has no jail, so that tests can steer it and watch its process.
        """
        server = ServerConfig(
            **{"command": [*COMMAND, "--control", str(self.control), *flags]}
            | {"jailed": False}
            | (server or {})
        )
        grant = McpGrant(server=server.id, **{"tools": ["*"], "resources": ["*"], "prompts": ["*"]} | terms)
        tools = fixture.list_tools({})["tools"] + fixture.list_tools({"cursor": "more"})["tools"]
        pin(grant, Offer({tool["name"]: tool for tool in tools}, "Be brief"))
        with Servers.edit(servers_path()) as servers, McpGrants.editing(self.sandbox) as grants:
            servers.servers[name], grants.grants[name] = server, grant
        await self.reload()

    def http(self):
        return httpx2.AsyncClient(
            base_url=f"http://127.0.0.1:{self.port}", verify=False, trust_env=False, timeout=30
        )

    @contextlib.asynccontextmanager
    async def client(self, name="test", mode="legacy", **options):
        async with self.http() as http:
            transport = streamable_http_client(f"http://127.0.0.1:{self.port}/{name}", http_client=http)
            async with Client(transport, mode="auto" if mode != "legacy" else mode, **options) as client:
                assert (client.protocol_version == "2026-07-28") == (mode != "legacy")
                yield client

    async def post(self, name, method, params, headers=None):
        """One request with no client round it. Returns the last message of the answer."""
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers = {"accept": "application/json, text/event-stream"} | (headers or {})
        async with self.http() as http:
            answer = await http.post(f"/{name}", json=message, headers=headers)
        return json.loads(answer.text.rpartition("data: ")[2])

    @contextlib.asynccontextmanager
    async def shim(self, name="test"):
        """The connection that the guest's shim makes, as a function from a request to its answer."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        upgrade = "Connection: upgrade\r\nUpgrade: mcp-stdio"
        writer.write(f"GET /{name} HTTP/1.1\r\nHost: {HOST}\r\n{upgrade}\r\n\r\n".encode())
        await reader.readuntil(b"\r\n\r\n")
        numbers = itertools.count(1)

        async def ask(method, params):
            message = {"jsonrpc": "2.0", "id": next(numbers), "method": method, "params": params}
            writer.write(json.dumps(message).encode() + b"\n")
            while "id" not in (answer := json.loads(await reader.readline())):
                pass
            return answer

        with contextlib.closing(writer):
            yield ask

    @contextlib.contextmanager
    def limits(self, **values):
        """Short time limits for a while only: a loaded machine may need long for anything else."""
        limits = self.context.settings.mcp
        before = {name: getattr(limits, name) for name in values}
        for name, number in values.items():
            force_setattr(limits, name, number)
        try:
            yield
        finally:
            for name, number in before.items():
                force_setattr(limits, name, number)

    def log(self, *flags):
        return [json.loads(line) for line in command("log", "--json", *flags)[0].splitlines()]

    async def held(self):
        return await until(lambda: next((i for i in self.policy.status().items if i.state == "held"), None))

    async def answer(self, how):
        """What `sbx approve` does for the request that is waiting."""
        item = await self.held()
        self.policy.answer(item.id, how)
        return item
