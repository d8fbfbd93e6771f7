"""What the CLI can ask of a supervisor."""

import asyncio
import functools
from typing import Any

from sbx.errors import SbxError
from sbx.image import store as images
from sbx.process import failure
from sbx.state import store
from sbx.supervisor import saving
from sbx.supervisor.agents import AgentService
from sbx.supervisor.call import Call
from sbx.supervisor.client import NotRunningError
from sbx.supervisor.egress import EgressService
from sbx.supervisor.history import History
from sbx.supervisor.hooks import HookService
from sbx.supervisor.lifecycle import Lifecycle
from sbx.supervisor.mcp import McpService
from sbx.supervisor.policy import PolicyService
from sbx.supervisor.ports import PortService
from sbx.supervisor.secrets import SecretService
from sbx.supervisor.service import Context, Operation
from sbx.supervisor.sessions import LostError, SessionService
from sbx.supervisor.vm import Vm
from sbx.supervisor.watch import Watch
from sbx.supervisor.workspace import WorkspaceService

# Egress claims every destination, so it comes after those that claim some.
_SUBJECTS = (
    HookService,
    WorkspaceService,
    PolicyService,
    SecretService,
    McpService,
    AgentService,
    PortService,
    EgressService,
)
# An image is shared, so it keeps nothing of the sandbox that it was made in.
_FORGET_IDENTITY = """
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
        self._watch = Watch(self.lifecycle, self._history)
        self._sessions = SessionService(context)
        self._sessions.on_defiance = self._watch.stop
        context.services = [*(kind(context) for kind in _SUBJECTS), self._sessions, self._watch]
        self.table: dict[str, Operation] = {
            name: functools.partial(self._of_service, operation)
            for service in context.services
            for name, operation in service.operations().items()
        }
        self.table |= {
            "start": self._start,
            "adopt": self._adopt,
            "stop": self._stop,
            "reload": lambda _: self.lifecycle.admission.reload(),
            "exec": functools.partial(self._of_session, self._sessions.execute),
            "attach": functools.partial(self._of_session, self._sessions.attach),
            "sessions": functools.partial(self._of_session, lambda _: self._sessions.listing()),
            "snapshot": self._snapshot,
            "snapshot-rm": self._remove_snapshot,
            "suspend": self._suspend,
            "go-back": self._go_back,
            "seed": self._seed,
            "seal-disk": self._seal_disk,
        }

    async def _of_service(self, operation: Operation, call: Call) -> Any:
        if not self.lifecycle.admission.bound:
            await self.lifecycle.settled()
        if not self.lifecycle.admission.bound:
            raise NotRunningError(f'sandbox "{self._context.sandbox.name}" is not running', "sbx start")
        return await operation(call)

    def _refuse_if_paused(self) -> None:
        if self._watch.paused and self.lifecycle.running:
            raise self._watch.paused

    async def _of_session(self, operation: Operation, call: Call) -> Any:
        self._watch.touch()
        if self.lifecycle.changing or not self.lifecycle.running:
            async with self.lifecycle.turn(call.notice):
                await self.lifecycle.start()
        self._refuse_if_paused()
        try:
            return await operation(call)
        except LostError:
            await asyncio.sleep(0)  # a fault's turn is taken first
            await self.lifecycle.settled()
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

    async def _start(self, call: Call) -> None:
        self._watch.touch()
        async with self.lifecycle.turn(call.notice):
            self._refuse_if_paused()
            if self.lifecycle.running:
                await self.lifecycle.admission.reload()
            await self.lifecycle.start()
            await self.lifecycle.catch_up()

    async def _adopt(self, call: Call) -> None:
        """Take over a machine that runs, and start none."""
        async with self.lifecycle.turn(call.notice):
            pass

    async def shut_down(self) -> None:
        async with self.lifecycle.turn():
            await self._history.shut_down()

    async def _stop(self, call: Call) -> None:
        force = bool(call.args.get("force"))
        if force:
            await self.lifecycle.cut_power()
        async with self.lifecycle.turn(call.notice, adopt=not force):
            await self.lifecycle.stop(force=force)

    async def _snapshot(self, call: Call) -> Any:
        self._watch.touch()
        async with self.lifecycle.turn(call.notice):
            self._refuse_if_paused()
            return await self._history.snapshot(call.args["label"])

    async def _remove_snapshot(self, call: Call) -> None:
        async with self.lifecycle.turn(call.notice):
            await asyncio.to_thread(self._history.remove, call.args["label"])

    async def _suspend(self, call: Call) -> None:
        async with self.lifecycle.turn(call.notice):
            self._refuse_if_paused()
            await self._history.suspend()

    async def _go_back(self, call: Call) -> Any:
        async with self.lifecycle.turn(call.notice):
            self._refuse_if_paused()
            return await self._history.go_back(call.args["label"])

    async def _seed(self, call: Call) -> Any:
        self._watch.touch()
        async with self.lifecycle.turn(call.notice):
            self._refuse_if_paused()
            return await self._history.seed(
                [store.by_id(each) for each in call.args["children"]], call.args["label"]
            )

    async def _seal_disk(self, call: Call) -> str:
        """Stop, with all that differs from the image in one layer, whose name is the answer."""
        lifecycle = self.lifecycle
        async with lifecycle.turn(call.notice):
            await lifecycle.start()
            done = await self._context.guest.run(["sh", "-ec", _FORGET_IDENTITY], user="root")
            if done.status:
                raise failure("clearing the guest's identity", done.stderr, "check the recipe's commands")
            await self._context.guest.call("freeze")
            below = images.of(self._context.sandbox).manifest.layers
            await saving.merge(self._context, lifecycle.vm, lifecycle.machine, len(below))
            await lifecycle.stop()
            return lifecycle.machine.layers[-1]
