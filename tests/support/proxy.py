"""The real policy, secret and egress services in one process, behind a real channel, with no VM.

Ordinary clients reach it by ports on loopback, each of which stands for one destination, as the guest's
redirect would. Nothing can leave the machine: `network` is a fake that resolves only what a test gives it.
"""

import asyncio
import contextlib
import functools
import http.client
import resource
import socket
import ssl
import threading

import uvloop

from sbx.audit import reader
from sbx.audit.log import AuditLog
from sbx.channel.mux import relay
from sbx.config.settings import load_settings
from sbx.policy import store as rules
from sbx.policy.rules import RuleSpec, make_rule
from sbx.policy.service import PolicyService
from sbx.proxy.dial import Network
from sbx.proxy.service import ProxyService
from sbx.proxy.step import authority_path
from sbx.sandbox import store as sandboxes
from sbx.sandbox.server import find_answers
from sbx.secrets import grants, store
from sbx.secrets.bindings import Binding
from sbx.secrets.service import SecretService
from sbx.supervisor.calls import ActionService
from sbx.vm.service import Context
from tests.support.channel import channel_pair
from tests.support.upstream import Internet

KEY = "sk-real-4f9a1c7e2b8d46039e5f7a1b2c3d4e5f"


class FakeNetwork(Network):
    """`answers` holds the successive answers for a name, and `places` the loopback port behind an address."""

    def __init__(self):
        self.answers = {}
        self.places = {}
        self.lookups = []
        self.dialled = []

    async def resolve(self, host):
        self.lookups.append(host)
        if not self.answers.get(host):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return self.answers[host].pop(0)

    async def connect(self, address, port, pipe):
        self.dialled.append(address)
        if address != "127.0.0.1" and address not in self.places:
            raise ConnectionRefusedError
        await super().connect("127.0.0.1", self.places.get(address, port), pipe)


class SilentGuest:
    async def call(self, op, **args):
        return None


async def start_services(sandbox):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))  # as a supervisor does
    context = Context(sandbox, load_settings(), AuditLog(sandbox.id, sandbox.name))
    context.services = [kind(context) for kind in (PolicyService, SecretService, ProxyService)]
    context.guest = SilentGuest()
    for service in context.services:
        await service.prepare(False)
    for service in context.services:
        await service.bind()
    return context


async def serve_stream(context, stream, header):
    try:
        await context.service(ProxyService).connect(stream, header["host"], header["port"])
    finally:
        stream.close()


def store_secret(sandbox, name, value, *hosts, command=None, ttl=300, **binding):
    """Store and grant it. Returns the placeholder."""
    where = Binding(hosts=[each if ":" in each else f"{each}:443" for each in hosts], **binding)
    where.variables = where.variables or [name.upper()]
    backend = None if command else "file"
    store.put(store.Secret(name=name, binding=where, backend=backend, command=command, ttl=ttl), value)
    grants.grant(sandbox, name)
    return grants.placeholder(sandbox, name)


def add_rule(sandbox, host, effect="allow", **details):
    with rules.edit(sandbox) as stored:
        stored.add([make_rule(RuleSpec(host=host, ask=effect == "ask", **details), deny=effect == "deny")])


class Rig(contextlib.ExitStack):
    """`installation` is the `folders` fixture."""

    def __init__(self, installation):
        super().__init__()
        self.installation = installation
        self.internet = self.enter_context(Internet(installation.top / "internet"))
        self.network = FakeNetwork()
        self.sandbox = sandboxes.reserve(None)
        with rules.edit(self.sandbox) as stored:
            stored.presets = ["locked"]
        self.settings = ""
        self.ca = str(authority_path(self.sandbox))
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listeners = []
        self.callback(self._stop)
        self.run(self._start())

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(120)

    async def _start(self):
        self.context = await start_services(self.sandbox)
        self.policy = self.context.service(PolicyService)
        self.gate = self.context.service(ProxyService)._gate
        self.gate.network = self.network
        self.gate.configure(self.context.settings.network)
        _, self.guest = channel_pair(lambda *opened: self.context.spawn(serve_stream(self.context, *opened)))

    def _stop(self):
        async def stop():
            for listener in self._listeners:
                listener.close()
            await self.context.cancel_tasks()
            for service in self.context.services:
                await service.release()
            while rest := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in rest:
                    task.cancel()
                await asyncio.wait(rest)
            self.context.audit.close()

        self.run(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def reload(self):
        async def reload():
            self.context.settings = load_settings()
            for service in self.context.services:
                await service.reload()

        self.installation.configure(self.internet.config(self.settings))
        self.run(reload())

    def serve(self, host, *handler, allow=True, **how):
        server = self.internet.serve(host, *handler, **how)
        if allow:
            add_rule(self.sandbox, f"{host}:{how['port']}" if "port" in how else host)
        self.reload()
        return server

    def rule(self, host, effect="allow", **details):
        add_rule(self.sandbox, host, effect, **details)
        self.reload()

    def secret(self, name, value, *hosts, **details):
        placeholder = store_secret(self.sandbox, name, value, *hosts, **details)
        self.reload()
        return placeholder

    def operate(self, call, *args):
        async def answer():
            result = find_answers(*self.context.services, ActionService(self.context))[call.name](*args)
            return await result if asyncio.iscoroutine(result) else result

        return self.run(answer())

    def records(self, kind="egress"):
        async def flush():
            self.context.audit.flush()

        self.run(flush())
        return list(reader.records(self.sandbox.id, kinds=(kind,)))

    def port(self, host, port=443):
        """A port on loopback that leads to `host:port` through the proxy. With None, the two are the same."""

        async def carry(reader, writer):
            place = {"host": host, "port": port or writer.get_extra_info("sockname")[1]}
            with contextlib.suppress(asyncio.CancelledError):
                await relay(self.guest.open(place), reader, writer)

        self._listeners.append(self.run(asyncio.start_server(carry, "127.0.0.1", 0, backlog=1024)))
        return self._listeners[-1].sockets[0].getsockname()[1]

    def client_context(self, *protocols):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations(self.ca)
        context.set_alpn_protocols(protocols)
        return context

    def socket(self, host, port=443, tls=None, context=None, sni=None):
        plain = self.enter_context(socket.create_connection(("127.0.0.1", self.port(host, port)), timeout=60))
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not (port == 443 if tls is None else tls):
            return plain
        context = context or self.client_context()
        return self.enter_context(context.wrap_socket(plain, server_hostname=sni or host))

    def http(self, host, port=443, **how):
        connection = http.client.HTTPConnection(host, port)
        connection.default_port = port if port in (80, 443) else 0
        connection.auto_open = False
        connection.sock = self.socket(host, port, **how)
        return connection

    def fetch(self, host, target="/", headers=None, method="GET", body=None, port=443, **how):
        """The response, with its body in `content`."""
        return ask(self.http(host, port, **how), target, headers, method, body)

    def curl(self, host, port=443):
        """The start of a command that reaches `host` through the proxy."""
        route = f"{host}:{port}:127.0.0.1:{self.port(host, port)}"
        return [
            "curl",
            "-q",
            "-sS",
            "--noproxy",
            "*",
            "--cacert",
            self.ca,
            "--capath",
            "/none",
            "--connect-to",
            route,
        ]


def ask(connection, target="/", headers=None, method="GET", body=None):
    connection.request(method, target, body, headers or {})
    response = connection.getresponse()
    response.content = response.read()
    return response


def read_to_end(peer):
    """Everything until the connection ends, however it does."""
    data = b""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        for part in iter(functools.partial(peer.recv, 65536), b""):
            data += part
    return data
