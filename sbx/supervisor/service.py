"""The base class of services (egress, workspace, MCP...), with the hooks that the lifecycle calls."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from sbx.audit.log import AuditLog
from sbx.channel.mux import Stream
from sbx.config.settings import Settings
from sbx.state.sandbox import SandboxRecord
from sbx.supervisor.guest import Guest

log = logging.getLogger(__name__)

S = TypeVar("S", bound="Service")


class Context:
    """What the services of one supervisor share."""

    guest: Guest  # set before `bind`, and replaced at each admission

    def __init__(self, sandbox: SandboxRecord, settings: Settings, audit: AuditLog) -> None:
        self.sandbox = sandbox
        self.settings = settings
        self.audit = audit
        self.generation = 0
        # Whether this admission follows a boot of the guest's kernel or a template, not a resume.
        self.fresh_boot = False
        self.services: list[Service] = []
        self.notice: Callable[[str], None] = log.info  # reaches the user who is waiting, if any
        self._tasks: set[asyncio.Task[Any]] = set()

    def service(self, kind: type[S]) -> S:
        return next(each for each in self.services if isinstance(each, kind))

    def environment(self) -> dict[str, str]:
        """The variables of a command in the guest."""
        merged = {key: value for each in self.services for key, value in each.environment().items()}
        return _time_zone() | merged | self.sandbox.env

    def emit(self, event: str, **details: Any) -> None:
        for each in self.services:
            each.on_event(event, details)

    async def settle(self, at_rest: bool = False) -> None:
        for each in self.services:
            await each.settle(at_rest)

    async def begin_turn(self, program: str, cause: str, session: str, prompt: int = 0) -> None:
        for each in self.services:
            await each.begin_turn(program, cause, session, prompt)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run in the background until it ends or the generation does."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    async def cancel_tasks(self) -> None:
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=5)


def _time_zone() -> dict[str, str]:
    zone = os.environ.get("TZ", "").removeprefix(":") or "/etc/localtime"
    if zone.startswith("/"):
        zone = os.path.realpath(zone).partition("/zoneinfo/")[2]
    return {"TZ": zone} if zone else {}


class Service:
    """Every step is optional. An error in `prepare`, `bind` or `opened` stops the VM.

    An admission calls prepare, bind and opened; its generation ends with release. Restoring a snapshot
    repeats these steps in the same process.
    """

    def __init__(self, context: Context) -> None:
        self.context = context

    async def prepare(self, adopting: bool) -> None:
        """Check and load, before the VM runs. `adopting`: it already does, left by a dead supervisor."""

    async def bind(self) -> None:
        """Apply the current grants. The workload is frozen and egress closed: only `guest.call` works."""

    async def opened(self) -> None:
        """The workload runs and egress is open: `guest.run` works too."""

    async def reload(self) -> None:
        """Stored rules, grants or settings changed. The command that changed them waits for this."""

    async def release(self) -> None:
        """The generation is over. The VM may still exist. Also called after a failed admission."""

    async def stopped(self) -> None:
        """The VM is gone."""

    def environment(self) -> dict[str, str]:
        return {}

    def claims(self, host: str, port: int) -> bool:
        """Whether `connect` serves this destination. The first service to claim it gets it."""
        return False

    async def connect(self, stream: Stream, host: str, port: int) -> None:
        """Serve a connection from the guest. `host` is untrusted, and has at most 255 characters."""

    def on_event(self, event: str, details: dict[str, Any]) -> None:
        """Handle an event of `Context.emit`, such as "denial", "stopping", "shut-down" or "fatal"."""

    async def settle(self, at_rest: bool = False) -> None:
        """Catch up with the workspace: before a command starts, and before its exit status is sent.

        `at_rest`: the workload is frozen or has ended, and the machine is about to be saved or stopped.
        """

    async def begin_turn(self, program: str, cause: str, session: str, prompt: int) -> None:
        """A program is about to start, or an agent to get a prompt. See `journal.Turn`."""

    def busy(self) -> bool:
        """Whether this keeps an otherwise idle sandbox from suspending."""
        return False
