"""When hooks run: the user's programs on the host, and the start commands in the guest."""

import logging
import os
import time
from collections import Counter, deque
from typing import Any

from sbx.errors import SbxError
from sbx.project.calls import run_start_hooks
from sbx.state.guest_hooks import RUN_COMMAND, GuestHooks
from sbx.supervisor.container import ContainerService
from sbx.supervisor.host_hooks import hook_path, misnamed_hooks, run_hook
from sbx.supervisor.server import answers
from sbx.supervisor.service import Context, Service
from sbx.text import one_line

log = logging.getLogger(__name__)

START_LOG = "/tmp/sbx-start.log"
# The output goes to a file, so that a server put in the background outlives the command.
_LOGGED = f"{RUN_COMMAND} >>{START_LOG} 2>&1 || {{ status=$?; tail -n 3 {START_LOG}; exit $status; }}"
# The guest decides how many denials there are, so each hook runs one at a time with a short queue.
MAX_WAITING = 32


class HookService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waiting: dict[str, deque[dict[str, Any]]] = {}
        self._dropped: Counter[str] = Counter()
        self._has_run = False

    async def prepare(self, adopting: bool) -> None:
        if not adopting:
            for warning in misnamed_hooks():
                self.context.notice(f"warning: {warning}")
            await self._run("before-start", {})

    async def opened(self) -> None:
        self._has_run = True
        if self.context.fresh_boot and GuestHooks.of(self.context.sandbox).ready:
            for problem in await self.run_start_commands():
                self.context.notice(f"warning: {problem}")

    async def release(self) -> None:
        self._waiting = {}

    async def stopped(self) -> None:
        if self._has_run:
            self._has_run = False
            await self._run_or_warn("after-stop", {})

    def on_event(self, event: str, details: dict[str, Any]) -> None:
        name = f"on-{event}"
        if name not in self._waiting:
            if not os.path.lexists(hook_path(name)):
                return
            self._waiting[name] = deque()
            self.context.spawn(self._run_queue(name, self._waiting))
        if len(self._waiting[name]) < MAX_WAITING:
            self._waiting[name].append(details)
        else:
            self._dropped[name] += 1

    async def _run_queue(self, name: str, waiting: dict[str, deque[dict[str, Any]]]) -> None:
        try:
            while waiting[name]:
                await self._run_or_warn(
                    name, waiting[name].popleft() | {"dropped": self._dropped.pop(name, 0)}
                )
        finally:
            del waiting[name]

    async def _run(self, event: str, details: dict[str, Any]) -> None:
        sandbox = self.context.sandbox
        shown = ("id", "name", "project", "workspace", "agent", "image")
        about = {key: getattr(sandbox, key) for key in shown} | {"throwaway": sandbox.temporary}
        message = details | {"time": time.time(), "sandbox": about}
        await run_hook(event, message, self.context.settings.hooks.timeout)

    async def _run_or_warn(self, event: str, details: dict[str, Any]) -> None:
        """For a hook whose failure changes nothing."""
        try:
            await self._run(event, details)
        except SbxError as error:
            log.warning("%s", error.message)
            self.context.notice(f"warning: {error.message}; {error.hint}")

    @answers(run_start_hooks)
    async def run_start_commands(self) -> list[str]:
        """Returns the failures. They do not stop the sandbox, or nobody could get in to fix them."""
        problems = []
        for command in GuestHooks.of(self.context.sandbox).start:
            try:
                done = await self.context.guest.run(
                    ["bash", "-c", _LOGGED, "start", command],
                    cwd=self.context.sandbox.guest_root,
                    env=self.context.environment(),
                    timeout=self.context.settings.hooks.start_timeout,
                    **await self.context.service(ContainerService).entry(),
                )
            except SbxError as error:
                remedy = "end a command that keeps running with &"
                problems.append(f"the start command `{one_line(command)}` failed: {error.message}; {remedy}")
                continue
            self.context.audit.record("hook", hook="start", status=done.status)
            if done.status:
                said = one_line(" ".join(done.stdout.decode(errors="replace").splitlines()), 500)
                problems.append(
                    f"the start command `{one_line(command)}` failed: {said or done.status}; "
                    f"its output is in the guest's {START_LOG}"
                )
        return problems
