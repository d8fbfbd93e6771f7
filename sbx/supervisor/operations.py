"""What a supervisor does for each request."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from sbx.control import client, messages
from sbx.control.messages import ControlRequest
from sbx.errors import SbxError
from sbx.image import store as images
from sbx.process import failure
from sbx.state import store
from sbx.supervisor import actions, saving
from sbx.supervisor.agent_home import GuestHome
from sbx.supervisor.agents import AgentService
from sbx.supervisor.caller import ControlCaller
from sbx.supervisor.container import ContainerService
from sbx.supervisor.egress import EgressService
from sbx.supervisor.history import History
from sbx.supervisor.hooks import HookService
from sbx.supervisor.jail_guard import JailGuardService
from sbx.supervisor.lifecycle import Lifecycle
from sbx.supervisor.mcp import McpService
from sbx.supervisor.monitor import Monitor
from sbx.supervisor.policy import PolicyService
from sbx.supervisor.ports import PortService
from sbx.supervisor.secrets import SecretService
from sbx.supervisor.service import Context
from sbx.supervisor.sessions import GuestLostError, SessionService
from sbx.supervisor.signing import SigningService
from sbx.supervisor.sync import SyncService
from sbx.supervisor.visitors import VisitorService
from sbx.supervisor.vm import Vm
from sbx.supervisor.workspace import WorkspaceService
from sbx.vm.faults import MachineError

# Egress claims every destination, so it comes after those that claim some.
_SERVICES = (
    ContainerService,
    HookService,
    WorkspaceService,
    PolicyService,
    SecretService,
    SigningService,
    JailGuardService,
    VisitorService,
    McpService,
    AgentService,
    PortService,
    EgressService,
)
# An image is shared, so it keeps nothing of the sandbox that it was made in.
_FORGET_IDENTITY = """
for file in /etc/apt/sources.list /etc/xdg/pip/pip.conf /etc/uv/uv.toml /etc/npmrc /.cargo/config.toml; do
    ! grep -qs '^# sbx writes this file' $file || shred -n 0 -zu $file
done
rm -f /etc/apt/apt.conf.d/sbx-build
rm -rf /etc/machine-id /etc/hostname /var/lib/docker/engine-id /etc/sbx/trust
rm -f /usr/local/share/ca-certificates/sbx.crt
find /etc/ssl/certs -xtype l -delete
update-ca-certificates
"""


class Operations:
    def __init__(self, context: Context, vm: Vm) -> None:
        self._context = context
        self.lifecycle = Lifecycle(context, vm)
        self._history = History(self.lifecycle)
        self._monitor = Monitor(self.lifecycle, self._history)
        self._sessions = SessionService(context)
        self._sessions.on_timeout_ignored = self._monitor.stop
        context.services = [*(kind(context) for kind in _SERVICES), self._sessions, self._monitor]
        # After the monitor, which must be watching the host's disk while the project is copied.
        context.services.append(SyncService(context))

    async def handle(self, request: ControlRequest[Any], caller: ControlCaller) -> object:
        lifecycle, history = self.lifecycle, self._history
        match request:
            case messages.Exec():
                return await self._with_guest(caller, lambda: self._sessions.execute(request, caller))
            case messages.Attach():
                return await self._with_guest(caller, lambda: self._sessions.attach(request, caller))
            case messages.ListSessions():
                return await self._with_guest(caller, self._sessions.listing)
            case messages.Reload():
                await lifecycle.admission.reload()
            case messages.Start():
                async with self._unpaused_transition(caller):
                    if lifecycle.running:
                        await lifecycle.admission.reload()
                    await lifecycle.start()
                    await lifecycle.apply_disk_changes()
            case messages.Adopt():
                async with lifecycle.transition(caller.notice):
                    pass  # every transition begins by adopting
            case messages.Stop(force, flush):
                if flush:
                    await self._flush(caller)
                if force:
                    await lifecycle.cut_power()
                async with lifecycle.transition(caller.notice, adopt=not force):
                    await lifecycle.stop(force=force)
            case messages.Suspend():
                async with self._unpaused_transition(caller):
                    await history.suspend()
            case messages.TakeSnapshot(label):
                async with self._unpaused_transition(caller):
                    return await history.snapshot(label)
            case messages.RestoreSnapshot(label):
                async with self._unpaused_transition(caller):
                    return await history.restore(label)
            case messages.SeedForks(children, label, share_memory):
                async with self._unpaused_transition(caller):
                    return await history.seed([store.by_id(each) for each in children], label, share_memory)
            case messages.RemoveSnapshot(label, purge):
                async with lifecycle.transition(caller.notice):
                    await asyncio.to_thread(history.remove, label, purge)
            case messages.UndoRemoveSnapshot(label):
                async with lifecycle.transition(caller.notice):
                    return await asyncio.to_thread(history.undo_removal, label)
            case messages.SaveSetUp(folder):
                async with self._unpaused_transition(caller):
                    await history.save_set_up(Path(folder))
            case messages.ReplaceState(folder, generation):
                async with lifecycle.transition(caller.notice):
                    await asyncio.to_thread(history.replace_state, Path(folder), generation)
            case messages.SealDisk():
                async with lifecycle.transition(caller.notice):
                    return await self._seal_disk()
            case _:
                if not lifecycle.admission.bound:
                    await lifecycle.wait_for_transition()
                if not lifecycle.admission.bound:
                    raise client.not_running(self._context.sandbox)
                if isinstance(request, messages.Dial):
                    await self._context.service(VisitorService).dial(request.port, caller)
                elif isinstance(request, messages.AcceptMcp):
                    await self._context.service(VisitorService).accept(caller)
                else:
                    return await ask_service(self._context, request, caller.notice)
        return None

    async def _flush(self, caller: ControlCaller) -> None:
        async def freeze() -> None:
            async with self.lifecycle.transition(caller.notice):
                if self.lifecycle.running:
                    self._refuse_if_paused()
                    await self._context.guest.call("freeze")
                    await self._context.settle(at_rest=True)

        # The transition is not cancelled: if it hangs, cutting the power ends it.
        freezing = asyncio.create_task(freeze())
        freezing.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            await asyncio.wait_for(asyncio.shield(freezing), messages.FLUSH_TIMEOUT)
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
            return SbxError(
                f'the connection to "{name}" was made anew', "`sbx attach` returns to the program"
            )
        if machine.resume_from:
            return SbxError(f'sandbox "{name}" was suspended', "`sbx attach` returns to the program")
        reason = f": {machine.stop_reason}" if machine.stop_reason else ""
        return SbxError(f'sandbox "{name}" stopped{reason}', "any command starts it again")

    async def shut_down(self) -> None:
        async with self.lifecycle.transition():
            await self._history.shut_down()

    async def _seal_disk(self) -> str:
        lifecycle = self.lifecycle
        await lifecycle.start()
        done = await self._context.guest.run(["sh", "-ec", _FORGET_IDENTITY], user="root")
        if done.status:
            raise failure("clearing the guest's identity", done.stderr, "check the recipe's commands")
        await self._context.guest.call("freeze")
        below = images.of(self._context.sandbox).manifest.layers
        await saving.merge(self._context, lifecycle.vm, lifecycle.machine, len(below))
        await lifecycle.stop()
        return lifecycle.machine.layers[-1]


async def ask_service(
    context: Context, request: ControlRequest[Any], notice: Callable[[str], None]
) -> object:
    """Handle a request that concerns one service of a running sandbox."""
    match request:
        case messages.SignalSession():
            return await context.service(SessionService).signal(request)
        case messages.ReadOutput():
            return await context.service(SessionService).output(request)
        case messages.PrepareAgent():
            return await context.service(AgentService).prepare_agent(request, notice)
        case messages.ListAgentLogins():
            return await context.service(AgentService).logins.held_in_guest()
        case messages.BeginSignIn(agent, for_host):
            await context.service(AgentService).logins.begin(agent, for_host, notice)
        case messages.FinishSignIn(agent):
            return await context.service(AgentService).logins.finish(agent, GuestHome(context.guest, notice))
        case messages.RunStartHooks():
            return await context.service(HookService).run_start_commands()
        case messages.GetPolicyStatus():
            return context.service(PolicyService).status()
        case messages.AnswerApproval(item_id, how):
            return context.service(PolicyService).answer(item_id, how)
        case messages.ListPortProblems():
            return context.service(PortService).problems()
        case messages.OfferSecrets(values):
            context.service(SecretService).offer(values)
        case messages.KeepSession(session):
            await context.guest.call("keep", id=session)
        case messages.MarkSensitive(server):
            context.service(PolicyService).mark_sensitive(server)
        case messages.AskApproval():
            return await context.service(VisitorService).ask(request)
        case messages.SendAction(digest):
            await actions.send(context, digest)
        case messages.CheckWorkspace(at_rest, rescan):
            await context.service(SyncService).settle(survey=True, rescan=rescan)
            await context.service(WorkspaceService).check(at_rest)
        case _:
            raise NotImplementedError(request.op)
    return None
