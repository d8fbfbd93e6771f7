"""The link passes programs' streams on, and serves the stub's grants for as long as the sandbox runs."""

import asyncio
import contextlib
import logging
import math
import socket
import time

from sbx.audit.log import AuditLog
from sbx.channel import packets
from sbx.channel.frames import MAX_PAYLOAD, ProtocolError
from sbx.channel.mux import Stream
from sbx.config.settings import load_settings
from sbx.control import client, wire
from sbx.control.ports import port_problems
from sbx.errors import NotFoundError, NotRunningError, SbxError, UnreachableError
from sbx.mcp.calls import accept_mcp
from sbx.mcp.grants import HOST, McpGrants, grants_path
from sbx.remote import lending, served, stubs
from sbx.remote.calling import lost
from sbx.remote.host import send_rules
from sbx.remote.link.far import FarSupervisor
from sbx.remote.link.services import Gateway, Ports
from sbx.secrets import grants
from sbx.secrets.calls import offer_secrets
from sbx.secrets.loans import Loan, Terms
from sbx.secrets.vault import Vault
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.supervisor.server import ControlCaller, ControlServer, answers
from sbx.supervisor.service import Context

log = logging.getLogger(__name__)

# In seconds: how long it stays without work, and how long it tries to reach a host that is gone.
_LINGER, _GIVE_UP = 60, 24 * 3600
_MAX_PAUSE = 30


class Link(ControlServer):
    def __init__(self, stub: SandboxRecord, audit: AuditLog) -> None:
        super().__init__(stub)
        self._context = Context(stub, load_settings(), audit)
        self._far, self._vault = FarSupervisor(stub), Vault()
        self._ports, self._gateway = Ports(self._context, self._far), Gateway(self._context, self._far)
        self._needed_until = time.monotonic() + _LINGER
        # `_outdated`: a change has not reached the other machine yet.
        self._running = self._outdated = False
        self._try_now = asyncio.Event()
        self._updating = asyncio.Lock()
        self._renew_at = math.inf

    async def serve(self, listener: socket.socket) -> None:
        tasks = [asyncio.create_task(each()) for each in (self._accompany, self._send_records, self._renew)]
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
            if name not in lending.allowed(self._far.address):
                continue
            if grant.secret.expires:
                self._renew_at = min(self._renew_at, time.monotonic() + max(grant.secret.ttl, 5))
            try:
                found[name] = Loan(
                    Terms(grant.secret.binding, grant.secret.updated), await self._vault.value(grant)
                )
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
            server = await asyncio.to_thread(self._far.server)
            await asyncio.to_thread(send_rules, server)
            servers = McpGrants.load(grants_path(stub)) if grants_path(stub).exists() else None
            server = server.using(loans=await self._loans())
            runs = await asyncio.to_thread(
                server.call, served.set_grants, self._far.id, grants.revoked(stub), servers
            )
            self._outdated = False
            if runs and stubs.has_grants(stub):
                await self._ports.opened()
            await asyncio.to_thread(stubs.send_records, server, stub)
        self._try_now.set()

    async def _accompany(self) -> None:
        pause, reached = 1.0, time.monotonic()
        while True:
            try:
                has_work = self._outdated or stubs.has_grants(self._context.sandbox)
                if has_work and await asyncio.to_thread(self._is_running):
                    await self._update()
                    pause, self._running = 1, True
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

    def _is_running(self) -> bool:
        return self._far.server().call(served.describe, self._far.id).running

    async def _accept_mcp(self) -> None:
        """Also without a server to serve: this is how the link learns that the supervisor has ended."""
        while True:
            self._gateway.marked, stream = await self._far.ask(accept_mcp)
            self._context.spawn(self._serve_mcp(stream))

    async def _serve_mcp(self, stream: Stream) -> None:
        with contextlib.closing(stream):
            await self._gateway.connect(stream, HOST, 80)

    async def _send_records(self) -> None:
        while await self._gateway.recorded.wait():
            self._gateway.recorded.clear()
            with contextlib.suppress(SbxError, OSError):  # they go with the next update
                await asyncio.to_thread(lambda: stubs.send_records(self._far.server(), self._context.sandbox))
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

    @answers(offer_secrets)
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
        reader, writer = await self._far.open(request, start=True)

        async def inward() -> None:
            with contextlib.suppress(ConnectionError):
                while data := await caller.reader.read(MAX_PAYLOAD):
                    writer.write(data)
                    await writer.drain()
            writer.close()

        sending = asyncio.create_task(inward())
        try:
            while True:
                try:
                    kind, data = await packets.read(reader.readexactly)
                except (EOFError, ConnectionError, ProtocolError):
                    raise lost(self._far.address) from None
                if kind == packets.RESULT:
                    self._try_now.set()
                caller.send(kind, data)
                await caller.writer.drain()
        except ConnectionError:
            pass  # the caller has left
        finally:
            sending.cancel()
            writer.close()
