"""The supervisor's control server. It brings the machine into the state that each call needs.

It lives for as long as there is a machine, a caller, or a page that would wake the machine.
"""

import asyncio
import contextlib
import inspect
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from sbx.agents.service import AgentService
from sbx.audit.actions import Ledger
from sbx.base.errors import SbxError
from sbx.channel.mux import Stream, relay
from sbx.environment.service import ContainerService, HookService
from sbx.mcp.grants import HOST, accept_mcp, ask_approval
from sbx.mcp.service import JailGuardService, McpService
from sbx.policy.approvals import send_action
from sbx.policy.service import PolicyService
from sbx.ports.record import dial_port
from sbx.ports.service import PortService
from sbx.programs.service import GuestLostError, SessionService
from sbx.programs.watcher import ActivityService
from sbx.proxy.service import ProxyService
from sbx.sandbox import client, remotes, wire
from sbx.sandbox.server import ControlCaller, ControlServer, answers
from sbx.secrets.service import SecretService, SigningService
from sbx.supervisor.history import History
from sbx.supervisor.inheritance import InheritanceService
from sbx.supervisor.lifecycle import Lifecycle
from sbx.supervisor.monitor import Monitor
from sbx.supervisor.pages import PageService
from sbx.supervisor.vm import Vm
from sbx.vm import calls
from sbx.vm.service import Context, Service
from sbx.vm.status import MachineError
from sbx.workspace.mount.service import WorkspaceService
from sbx.workspace.sync.service import SyncService

_ACTION_TIMEOUT = 600
_WAIT_FOR_CLIENT = 20
_NO_CLIENT = b"sbx: the MCP servers run on the user's machine, which is not connected\n"
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: %d\r\n\r\n%s" % (len(_NO_CLIENT), _NO_CLIENT)


class RemoteClientService(Service):
    """Gives a client on another machine the guest's ports and its MCP connections."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waiting: list[asyncio.Future[tuple[Stream, asyncio.Event]]] = []
        self._arrived = asyncio.Event()

    def claims(self, host: str, port: int) -> bool:
        is_gateway = port == 80 and host.lower().removesuffix(".") == HOST
        return is_gateway and remotes.client_folder(self.context.sandbox.project) is not None

    async def connect(self, stream: Stream, host: str, port: int) -> None:
        try:
            async with asyncio.timeout(_WAIT_FOR_CLIENT):
                while not self._waiting:
                    self._arrived.clear()
                    await self._arrived.wait()
        except TimeoutError:
            await stream.write(_REFUSAL)
            return
        # The latest, since an earlier one may be of a connection that is dead.
        finished = asyncio.Event()
        self._waiting.pop().set_result((stream, finished))
        await finished.wait()

    async def release(self) -> None:
        while self._waiting:
            self._waiting.pop().set_exception(client.not_running(self.context.sandbox))

    @answers(accept_mcp)
    async def accept(self, caller: ControlCaller) -> None:
        self._waiting.append(taken := asyncio.get_running_loop().create_future())
        self._arrived.set()
        leaving = asyncio.ensure_future(caller.reader.read(1))
        await asyncio.wait((taken, leaving), return_when=asyncio.FIRST_COMPLETED)
        leaving.cancel()
        if not taken.done():
            self._waiting.remove(taken)
            return
        stream, finished = taken.result()
        try:
            with contextlib.suppress(asyncio.CancelledError, OSError):
                await leaving
            caller.reply(self.context.service(PolicyService).sensitive)
            await relay(stream, caller.reader, caller.writer)
        finally:
            finished.set()

    @answers(dial_port)
    async def dial(self, port: int, caller: ControlCaller) -> None:
        stream = await self.context.guest.dial(port)
        caller.reply(None)
        await relay(stream, caller.reader, caller.writer)

    @answers(ask_approval)
    async def ask(self, summary: str, action: dict[str, Any], may_be_always: bool) -> tuple[str | None, bool]:
        always = asyncio.Event()
        answer = await self.context.service(PolicyService).approvals.ask(
            "mcp", summary, action, always.set if may_be_always else None
        )
        return None if answer.approved else answer.reason, always.is_set()


class ActionService(Service):
    """Sends a held action that the user has approved, at most once."""

    @answers(send_action)
    async def send(self, digest: str) -> None:
        """After an error, the ledger says whether anything was sent."""
        ledger = Ledger(self.context.sandbox)
        action, body = await asyncio.to_thread(ledger.open, digest)
        sender = (
            self.context.service(ProxyService) if action.kind == "http" else self.context.service(McpService)
        )
        with body:
            try:
                async with asyncio.timeout(_ACTION_TIMEOUT):
                    succeeded, detail = await sender.send(action, body, lambda: ledger.begin(digest))
            except TimeoutError:
                raise SbxError(f"there was no answer within {_ACTION_TIMEOUT} s", "see `sbx log`") from None
        ledger.finish(digest, succeeded, detail)
        self.context.audit.record("action", digest=digest, outcome="done" if succeeded else "failed")


# The proxy claims every destination, so it comes after those that claim some.
SERVICES = (
    ContainerService,
    HookService,
    WorkspaceService,
    InheritanceService,
    PolicyService,
    SecretService,
    SigningService,
    JailGuardService,
    RemoteClientService,
    McpService,
    AgentService,
    PortService,
    ActionService,
    ProxyService,
)


_FIRST_REQUEST_TIMEOUT = 30
# Seconds in which clients can still be told why their programs ended.
_SHUTDOWN_GRACE = 2


class Supervisor(ControlServer):
    def __init__(self, context: Context, vm: Vm) -> None:
        self._context = context
        self.lifecycle = Lifecycle(context, vm)
        self.lifecycle.after_transition = self._close_if_unneeded
        self._history = History(self.lifecycle)
        self._monitor = Monitor(self.lifecycle, self._history)
        sessions = SessionService(context)
        sessions.on_timeout_ignored = self._monitor.stop
        context.services = [*(kind(context) for kind in SERVICES), sessions, self._monitor]
        self._pages = PageService(self.lifecycle, self._monitor)
        context.services.append(self._pages)
        # After the monitor, which must be watching the host's disk while the project is copied.
        context.services.append(SyncService(context))
        context.services.append(activity := ActivityService(context))
        sessions.is_resting = activity.is_resting
        sessions.container_entry = context.service(ContainerService).entry
        logins = context.service(AgentService).logins
        super().__init__(context.sandbox, self._history, logins, *context.services)
        # `client.warm_up` starts a supervisor before its first request.
        self._expecting = True
        # A newer sbx has made a call that this one lacks, and tells its user that suspending ends it.
        self._outdated = False
        self._shutdown: asyncio.Task[None] | None = None

    async def serve(self, listener: socket.socket) -> None:
        asyncio.get_running_loop().call_later(_FIRST_REQUEST_TIMEOUT, self._stop_expecting)
        await self._pages.listen(only_again=True)
        await super().serve(listener)

    def shut_down(self) -> None:
        """The host or the user's session is ending: suspend the machine, and exit."""
        self._shutdown = self._shutdown or asyncio.create_task(self._shut_down())

    async def _shut_down(self) -> None:
        await self.lifecycle.unattended(self._history.shut_down, even_if_stopped=True)
        self._stop_expecting()
        await asyncio.sleep(_SHUTDOWN_GRACE)
        self.close()

    def _stop_expecting(self) -> None:
        self._expecting = False
        self._close_if_unneeded()

    def _close_if_unneeded(self) -> None:
        if self.lifecycle.running or self.lifecycle.changing or self.callers or self._expecting:
            return
        if self._outdated or not self._pages.awaits_visit:
            self.close()

    caller_left = _close_if_unneeded

    async def answer(self, request: wire.Request, caller: ControlCaller) -> object:
        """Bring the machine into the state that the call is declared to need."""
        self._expecting = self._expecting and request.op == client.apply_changes.name
        self._outdated = self._outdated or request.op not in self.methods
        method = self.method_for(request, caller)
        starts = client.SUPERVISOR_CALLS[request.op].starts
        if starts == "machine":
            return await self._with_guest(caller, method)
        if self.methods[request.op].__self__ is self._history:
            return await self._in_transition(caller, method)
        is_passive = starts == "nothing" or request.op == client.apply_changes.name
        if is_passive and not (self.lifecycle.running or self.lifecycle.changing) and self.lifecycle.vm.alive:
            await self.adopt(caller)  # an earlier supervisor has left it
        if starts == "nothing" and not self.lifecycle.admission.bound:
            await self.lifecycle.wait_for_transition()
            if not self.lifecycle.admission.bound:
                raise client.not_running(self.sandbox)
        return await result if inspect.isawaitable(result := method()) else result

    async def _in_transition(self, caller: ControlCaller, method: Callable[[], Any]) -> object:
        if inspect.iscoroutinefunction(method):
            async with self._unpaused_transition(caller):
                return await method()
        async with self.lifecycle.transition(caller.notice):  # it only changes files, so a pause is no matter
            return await asyncio.to_thread(method)

    @answers(client.apply_changes)
    async def reload(self) -> None:
        await self.lifecycle.admission.reload()

    @answers(calls.start_machine)
    async def start(self, caller: ControlCaller) -> None:
        async with self._unpaused_transition(caller):
            if self.lifecycle.running:
                await self.reload()
            await self.lifecycle.start()
            await self.lifecycle.apply_disk_changes()

    @answers(calls.adopt_machine)
    async def adopt(self, caller: ControlCaller) -> None:
        async with self.lifecycle.transition(caller.notice):
            pass  # every transition begins by adopting

    @answers(calls.stop_machine)
    async def stop(self, force: bool, flush: bool, caller: ControlCaller) -> None:
        if flush:
            await self._flush(caller)
        if force:
            await self.lifecycle.vm.cut_power()  # without the lock, which a hung transition may be holding
        async with self.lifecycle.transition(caller.notice, adopt=not force):
            await self.lifecycle.stop(force=force)

    async def _flush(self, caller: ControlCaller) -> None:
        async def freeze() -> None:
            async with self.lifecycle.transition(caller.notice):
                if self.lifecycle.running:
                    self._refuse_if_paused()
                    await self._context.guest.call("freeze")
                    await self._context.flush(at_rest=True)

        # The transition is not cancelled: if it hangs, cutting the power ends it.
        freezing = asyncio.create_task(freeze())
        freezing.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            await asyncio.wait_for(asyncio.shield(freezing), calls.FLUSH_TIMEOUT)
        except (SbxError, OSError):
            caller.notice("The guest did not save its last writes, so its disk may lack them.")

    def _refuse_if_paused(self) -> None:
        if self._monitor.paused and self.lifecycle.running:
            raise self._monitor.paused

    @contextlib.asynccontextmanager
    async def _unpaused_transition(self, caller: ControlCaller) -> AsyncIterator[None]:
        self._monitor.touch()
        async with self.lifecycle.transition(caller.notice):
            self._refuse_if_paused()
            yield

    async def _with_guest(self, caller: ControlCaller, action: Callable[[], Awaitable[object]]) -> object:
        self._monitor.touch()
        if self.lifecycle.changing or not self.lifecycle.running:
            async with self.lifecycle.transition(caller.notice):
                await self.lifecycle.start()
        self._refuse_if_paused()
        try:
            return await action()
        except (GuestLostError, MachineError) as error:
            await asyncio.sleep(0)  # let the fault's handler take the lock first
            await self.lifecycle.wait_for_transition()
            if self.lifecycle.running and isinstance(error, MachineError):
                raise
            raise self._why_lost() from None

    def _why_lost(self) -> SbxError:
        name, machine = self._context.sandbox.name, self.lifecycle.machine
        if self.lifecycle.running:
            return SbxError(f'the connection to "{name}" was reset', "`sbx attach` returns to the program")
        if machine.resume_from:
            return SbxError(f'sandbox "{name}" was suspended', "`sbx attach` returns to the program")
        reason = f": {machine.stop_reason}" if machine.stop_reason else ""
        return SbxError(f'sandbox "{name}" stopped{reason}', "any command starts it again")
