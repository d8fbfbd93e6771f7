"""`python -m sbx.remote.link STUB LOCK LISTENER` is started in place of a stub's supervisor.

It passes programs' streams on, and serves the stub's ports, MCP servers and secrets while the sandbox runs.
A task's pages are also served while it is suspended.
"""

import asyncio
import contextlib
import logging
import math
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, cast

from sbx.audit.log import AuditLog
from sbx.base import paths
from sbx.base.errors import NotFoundError, NotRunningError, SbxError, UnreachableError
from sbx.channel import packets
from sbx.channel.frames import MAX_PAYLOAD, ProtocolError
from sbx.channel.mux import Stream, in_background
from sbx.config.settings import load_settings
from sbx.mcp.grants import HOST, McpGrants, accept_mcp, ask_approval
from sbx.mcp.service import McpService
from sbx.policy.approvals import mark_sensitive
from sbx.ports import pages
from sbx.ports.page_server import PageServer
from sbx.ports.record import dial_port, port_problems
from sbx.ports.service import PortService
from sbx.remote import loans, served, stubs
from sbx.remote import operations as remote
from sbx.remote.connection import Server, lost
from sbx.remote.host import send_rules
from sbx.sandbox import client, store, wire
from sbx.sandbox.client import P, SupervisorCall, T
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.server import ControlCaller, ControlServer, answers, set_up_process
from sbx.secrets import grants
from sbx.secrets.bindings import Loan, Terms
from sbx.secrets.vault import Vault
from sbx.vm.service import Context

log = logging.getLogger("sbx.link")

# In seconds: how long it stays without work, and how long it tries to reach a host that is gone.
_LINGER, _GIVE_UP = 60, 24 * 3600
_MAX_PAUSE = 30
# In seconds: how often it asks about a suspended sandbox that has pages.
_SUSPENDED_PAUSE = 10


class _SocketStream:
    """A socket, where ports and the gateway expect a stream from the guest."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.closed = asyncio.Event()

    async def read(self, limit: int = MAX_PAYLOAD) -> bytes:
        return await self._reader.read(limit)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    def write_eof(self) -> None:
        if not self._writer.is_closing():
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.close()
        self.closed.set()

    abort = close


def _server(stub: SandboxRecord, wake: bool = False) -> Server:
    """It blocks."""
    return remote.host_at(str(stub.host)).server(stubs.remote_id(stub), wake).using(project=paths.empty_dir())


def _send(stub: SandboxRecord, request: wire.Request, start: bool = False) -> socket.socket:
    """To the supervisor of its sandbox. It blocks."""
    header = {"op": "control", "sandbox": stubs.remote_id(stub), "start": start}
    stream = _server(stub, wake=start).connection.open(header)
    with contextlib.suppress(ConnectionError):  # reading the answer reports it
        wire.send(stream, packets.REQUEST, wire.encode(request))
    return stream


async def _receive(stub: SandboxRecord, reader: asyncio.StreamReader) -> tuple[int, bytes]:
    try:
        return await packets.read(reader.readexactly)
    except (EOFError, ConnectionError, ProtocolError):
        raise lost(str(stub.host)) from None


async def _ask(
    stub: SandboxRecord, call: SupervisorCall[P, T], *args: P.args, **options: P.kwargs
) -> tuple[T, Stream]:
    """The caller closes the stream."""
    sent = await asyncio.to_thread(_send, stub, call.request(*args, **options), call.starts != "nothing")
    reader, writer = await asyncio.open_connection(sock=sent)
    try:
        while (packet := wire.report(*await _receive(stub, reader)))[0] == packets.NOTICE:
            pass
        return call.result(packet[1]), cast(Stream, _SocketStream(reader, writer))
    except BaseException:
        writer.close()
        raise


class Ports(PortService):
    async def dial(self, port: int) -> Stream:
        return (await _ask(self.context.sandbox, dial_port, port))[1]


def _describe(stub: SandboxRecord) -> served.Description:
    """It blocks."""
    return _server(stub).call(served.describe, stubs.remote_id(stub))


class RemotePages:
    """Serves the stub's pages, if it has any."""

    def __init__(self, context: Context, on_wake: Callable[[], None]) -> None:
        self._context, self._on_wake = context, on_wake
        self._server: PageServer | None = None
        self._is_suspended = self._is_touched = False

    async def listen(self) -> None:
        stub = self._context.sandbox
        try:
            if not self._server and (site := pages.Pages.of(stub).site):
                await (server := PageServer(stub, self)).listen(site.name)
                self._server = server
        except (SbxError, OSError) as error:
            self._context.notice(f"warning: its pages cannot be opened: {error}")

    async def announce(self) -> None:
        if self._server:
            (await _ask(self._context.sandbox, pages.announce_site, self._server.site))[1].close()

    def watch(self) -> None:
        if self._server:
            self._context.spawn(self._server.watch())

    def note_down(self, is_suspended: bool) -> bool:
        """Returns whether a page would wake it."""
        self._is_suspended = is_suspended
        if self._server and not is_suspended:
            self._server.store_servers([])
        return is_suspended and self._server is not None

    async def dial(self, port: int, wake: bool) -> Stream:
        stub = self._context.sandbox
        with contextlib.suppress(NotRunningError):
            return (await _ask(stub, pages.dial_page.using(starts="nothing"), port, False))[1]
        # Asked first, since a call that may start a supervisor also starts a stopped sandbox's pod.
        if wake:
            self._is_suspended = (await asyncio.to_thread(_describe, stub)).suspended
        if not (wake and self._is_suspended):
            raise pages.is_down(stub, self._is_suspended)
        try:
            return (await _ask(stub, pages.dial_page, port, True))[1]
        finally:
            self._on_wake()

    async def servers(self, known: list[int] | None) -> list[int]:
        found, stream = await _ask(self._context.sandbox, pages.await_servers, known)
        stream.close()
        return found

    def touch(self) -> None:
        if not self._is_touched:
            self._is_touched = True
            in_background(self._note_visit())

    async def _note_visit(self) -> None:
        with contextlib.suppress(SbxError, OSError):
            (await _ask(self._context.sandbox, pages.note_visit))[1].close()
        await asyncio.sleep(1)
        self._is_touched = False


class Gateway(McpService):
    """It checks the grants here, so the other machine can do no more with a server than the guest may."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.marked: list[str] = []
        self.recorded = asyncio.Event()

    @property
    def read_from(self) -> tuple[str, ...]:
        return tuple(self.marked)

    def mark_read(self, server: str) -> None:
        # Every time, since the mark may have been cleared there. Nothing else happens until it is in force.
        with _send(self.context.sandbox, mark_sensitive.request(server)) as stream:
            try:
                mark_sensitive.result(wire.report(*wire.receive(stream))[1])
            except (EOFError, ConnectionError):
                raise lost(str(self.context.sandbox.host)) from None
        self.marked = sorted({*self.marked, server})

    def record(self, kind: str, /, **fields: Any) -> int:
        self.recorded.set()
        return super().record(kind, **fields)

    async def objection(
        self, summary: str, action: dict[str, Any], always: Callable[[], None] | None
    ) -> str | None:
        stub = self.context.sandbox
        (refusal, is_always), stream = await _ask(stub, ask_approval, summary, action, bool(always))
        stream.close()
        if is_always and always:
            always()
        return refusal


class Link(ControlServer):
    def __init__(self, stub: SandboxRecord, audit: AuditLog) -> None:
        super().__init__(stub)
        self._context = Context(stub, load_settings(), audit)
        self._vault = Vault()
        self._ports, self._gateway = Ports(self._context), Gateway(self._context)
        self._needed_until = time.monotonic() + _LINGER
        # `_outdated`: a change has not reached the other machine yet.
        self._running = self._outdated = False
        self._try_now = asyncio.Event()
        self._pages = RemotePages(self._context, self._try_now.set)
        self._updating = asyncio.Lock()
        self._renew_at = math.inf

    async def serve(self, listener: socket.socket) -> None:
        await self._pages.listen()
        tasks = list(map(asyncio.create_task, (self._stay_connected(), self._send_records(), self._renew())))
        serving = asyncio.create_task(super().serve(listener))
        while self._is_needed() and not any(each.done() for each in (serving, *tasks)):
            await asyncio.wait([serving], timeout=1)
        self.close()
        await serving
        await self._release()
        for each in tasks:
            if each.done():
                log.error("the link failed", exc_info=each.exception())

    def _is_needed(self) -> bool:
        has_work = bool(self.callers) or self._running or time.monotonic() < self._needed_until
        return has_work and (self.sandbox.folder / "sandbox.json").exists()

    def _stay(self, seconds: float) -> None:
        self._needed_until = time.monotonic() + seconds

    async def _release(self) -> None:
        self._running = False
        await self._ports.release()
        await self._gateway.release()
        await self._context.cancel_tasks()

    async def _loans(self) -> dict[str, Loan]:
        found, self._renew_at = {}, math.inf
        self._vault.update(grants.granted(self._context.sandbox))
        for name, grant in list(self._vault.grants.items()):
            if name not in loans.allowed(str(self.sandbox.host)):
                continue
            secret = grant.secret
            if secret.expires:
                self._renew_at = min(self._renew_at, time.monotonic() + max(secret.ttl, 5))
            try:
                found[name] = Loan(Terms(secret.binding, secret.updated), await self._vault.value(grant))
            except SbxError as error:
                self._context.notice(f"{error.message}; {error.hint}")
        return found

    async def _update(self) -> None:
        """Put the stub's grants in force: those that this machine enforces first."""
        async with self._updating:
            context, self._outdated = self._context, True
            stub = context.sandbox = store.by_id(context.sandbox.id)
            context.settings = load_settings()
            await self._gateway.reload()
            await self._ports.reload()
            await self._pages.listen()
            server = await asyncio.to_thread(_server, self.sandbox)
            await asyncio.to_thread(send_rules, server)
            servers = McpGrants.load(McpGrants.file(stub)) if McpGrants.file(stub).exists() else None
            server = server.using(loans=await self._loans())
            runs = await asyncio.to_thread(
                server.call, served.set_grants, stubs.remote_id(stub), grants.revoked(stub), servers
            )
            self._outdated = False
            if runs and stubs.has_grants(stub):
                await self._ports.opened()
                await self._pages.announce()
            await asyncio.to_thread(stubs.send_records, server, stub)
        self._try_now.set()

    async def _stay_connected(self) -> None:
        pause, reached = 1.0, time.monotonic()
        while True:
            try:
                has_work = self._outdated or stubs.has_grants(self._context.sandbox)
                found = await asyncio.to_thread(_describe, self.sandbox) if has_work else None
                if found and not found.running and self._pages.note_down(found.suspended):
                    pause, reached = _SUSPENDED_PAUSE, time.monotonic()
                    self._stay(_LINGER)
                if found and found.running:
                    await self._update()
                    pause, self._running = 1, True
                    self._pages.watch()
                    try:
                        await self._accept_mcp()
                    finally:
                        reached = time.monotonic()
                        self._stay(_LINGER)
                        await self._release()
            except NotRunningError:
                pause = 1
            except NotFoundError:
                (self._context.sandbox.folder / "sandbox.json").unlink(missing_ok=True)
                await asyncio.Future()
            except (SbxError, OSError) as error:
                log.warning("%s", error)
                pause = min(pause * 2, _MAX_PAUSE)
                if time.monotonic() - reached < _GIVE_UP:
                    self._stay(_LINGER + pause)
            self._try_now.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._try_now.wait(), pause)

    async def _accept_mcp(self) -> None:
        """Also without a server to serve: this is how the link learns that the supervisor has ended."""
        while True:
            self._gateway.marked, stream = await _ask(self.sandbox, accept_mcp)
            self._context.spawn(self._serve_mcp(stream))

    async def _serve_mcp(self, stream: Stream) -> None:
        with contextlib.closing(stream):
            await self._gateway.connect(stream, HOST, 80)

    async def _send_records(self) -> None:
        while await self._gateway.recorded.wait():
            self._gateway.recorded.clear()
            with contextlib.suppress(SbxError, OSError):  # they go with the next update
                server = await asyncio.to_thread(_server, self.sandbox)
                await asyncio.to_thread(stubs.send_records, server, self._context.sandbox)
            await asyncio.to_thread(self._context.audit.sync)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self._running and time.monotonic() > self._renew_at:
                with contextlib.suppress(SbxError, OSError):
                    await self._update()

    def caller_left(self) -> None:
        self._needed_until = max(self._needed_until, time.monotonic() + _LINGER)

    async def answer(self, request: wire.Request, caller: ControlCaller) -> object:
        if not (self.sandbox.folder / "sandbox.json").exists():
            await self._release()
            self.close()
            raise client.not_running(self.sandbox)
        if request.op in self.methods:
            return await super().answer(request, caller)
        await self._pass_on(request, caller)
        return None

    @answers(port_problems)
    def port_problems(self) -> dict[str, tuple[str, str]]:
        if not self._ports.is_open:
            raise client.not_running(self._context.sandbox)
        return self._ports.problems()

    @answers(grants.offer_secrets)
    async def offer_secrets(self, values: dict[str, str], caller: ControlCaller) -> None:
        self._vault.update(grants.granted(self._context.sandbox))
        for name, value in values.items():
            self._vault.offer(name, value)
        await self.reload(caller)

    @answers(client.apply_changes)
    async def reload(self, caller: ControlCaller) -> None:
        self._context.notice = caller.notice
        try:
            await self._update()
        except NotRunningError:
            pass
        except UnreachableError as error:
            caller.notice(f'warning: "{self._context.sandbox.name}" gets this later, since {error.message}')
        finally:
            self._context.notice = log.warning

    async def _pass_on(self, request: wire.Request, caller: ControlCaller) -> None:
        sent = await asyncio.to_thread(_send, self.sandbox, request, start=True)
        reader, writer = await asyncio.open_connection(sock=sent)

        async def inward() -> None:
            with contextlib.suppress(ConnectionError):
                while data := await caller.reader.read(MAX_PAYLOAD):
                    writer.write(data)
                    await writer.drain()
            writer.close()

        sending = asyncio.create_task(inward())
        try:
            while True:
                kind, data = await _receive(self.sandbox, reader)
                if kind == packets.RESULT:
                    self._try_now.set()
                caller.send(kind, data)
                await caller.writer.drain()
        except ConnectionError:
            pass  # the caller has left
        finally:
            sending.cancel()
            writer.close()


def main(stub_id: str, lock: str, listener: str) -> None:
    control = set_up_process(lock, listener, most_files=8192)
    # Nobody is there to answer ssh's questions.
    os.environ["SSH_ASKPASS_REQUIRE"] = "never"
    stub = store.by_id(stub_id)

    async def serve() -> None:
        with AuditLog(stub.id, stub.name) as audit:
            await Link(stub, audit).serve(control)
        os._exit(0)  # threads may be waiting for a host that is gone

    asyncio.run(serve())


if __name__ == "__main__":
    main(*sys.argv[1:])
