"""Starting the project's container and its start commands, and running the user's hooks on the host."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections import Counter, deque
from pathlib import PurePosixPath
from typing import Any

from sbx.agents import profile, records
from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.environment.hooks import EVENTS, hook_path, misnamed_hooks, run_hook
from sbx.project import devcontainer
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.server import answers
from sbx.sandbox.setup import RUN_COMMAND, Container, GuestHooks, Source, run_start_hooks
from sbx.tree import nofollow
from sbx.vm.service import Context, Service
from sbx.workspace.record import Workspace, shared_folders

log = logging.getLogger(__name__)

START_LOG = "/tmp/sbx-start.log"
# The output goes to a file, so that a server put in the background outlives the command.
_LOGGED = f"{RUN_COMMAND} >>{START_LOG} 2>&1 || {{ status=$?; tail -n 3 {START_LOG}; exit $status; }}"
# The guest decides how many denials there are, so each hook runs one at a time with a short queue.
MAX_WAITING = 32
# It outlives a generation, since an agent's last change comes with its machine's end.
_STATE_HOOK = "on-state-change"
# Where the guest's code is.
CODE = "/run/sbx/lib"
# Folders in a home that many programs share.
_COMMON = (".config", ".local", ".local/share", ".local/state", ".cache")


def _top(path: str) -> str:
    """The part of a path below the home folder that is one program's own."""
    above = [str(each) for each in reversed(PurePosixPath(path).parents)][1:]
    return next((each for each in above if each not in _COMMON), path)


def _git_links(sandbox: SandboxRecord) -> dict[str, str]:
    """By the relative path in a mounted project's `.git` file, the git folder that it stands for."""
    found = Workspace.of(sandbox).repositories if sandbox.workspace == "mount" else []
    if not found or not (nofollow.read(f"{sandbox.project}/.git") or b"").startswith(b"gitdir: .."):
        return {}
    return {os.path.relpath(found[0].git_dir, sandbox.project): found[0].git_dir}


def _container_needs(sandbox: SandboxRecord) -> dict[str, Any]:
    """For guest/container.py. Agents keep their settings and logins in the guest's home, which lasts."""
    folders, files, unset = set[str](), set[str](), []
    for name in records.prepared(sandbox):
        with contextlib.suppress(SbxError):
            agent = profile.load(name)
            for path in agent.home_files:
                (files if _top(path) == path else folders).add(_top(path))
            if agent.personal and agent.personal.variable:
                unset.append(agent.personal.variable)
    # In a mount, these include the git folder of a linked worktree or a submodule.
    mounts = [each.guest for each in shared_folders(sandbox) if each.guest != sandbox.guest_root]
    return {
        "root": sandbox.guest_root,
        "mounts": mounts,
        "git_links": _git_links(sandbox),
        "unset": unset,
        "folders": sorted(folders),
        "files": sorted(files),
    }


def bring_up_command(sandbox: SandboxRecord, source: Source, rebuild: bool) -> list[str]:
    """Run it as root, in CODE."""
    lock = devcontainer.lock_file(source)
    # An archive's path is the host's own business.
    wanted = {
        "kind": source.kind,
        "source": "" if source.kind == "archive" else source.name,
        "rebuild": rebuild,
        "lock": lock,
        # The guest lacks one that is ignored or hidden, and must not take that for having none.
        "host_has_lock": bool(rebuild and lock and devcontainer.has_lock(sandbox.project, lock)),
    }
    program = ["/usr/bin/python3", "-E", "-s", "-S", "-m", "sbx.guest.devcontainer"]
    return [*program, json.dumps(_container_needs(sandbox) | wanted)]


def last_line(said: bytes) -> str:
    return one_line(said.decode(errors="replace").strip().rpartition("\n")[2], 500)


class ContainerService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._starting = asyncio.Lock()

    async def opened(self) -> None:
        if self.context.fresh_boot and Container.of(self.context.sandbox).built:
            try:
                await self.entry()
            except SbxError as error:
                self.context.notice(f"warning: {error.message}; {error.hint}")

    async def entry(self) -> dict[str, Any]:
        """The guest's arguments for a program that belongs in the container, which is started if need be."""
        context, stored = self.context, Container.of(self.context.sandbox)
        if not stored.source:
            return {}
        outside = "`sbx shell --vm` opens a shell outside it"
        if not stored.built:
            raise SbxError("the project's container is not built yet", f"`sbx run` builds it; {outside}")
        async with self._starting:
            if not await context.guest.ask(bool, "container_running"):
                context.notice("Starting the project's container")
                done = await context.guest.run(
                    bring_up_command(context.sandbox, stored.source, rebuild=False),
                    user="root",
                    cwd=CODE,
                    env=context.environment(),
                    timeout=context.settings.hooks.setup_timeout,
                )
                context.audit.record("hook", hook="container", status=done.status)
                if done.status:
                    raise SbxError(
                        f"the project's container did not start: {last_line(done.stderr)}",
                        f"`sbx upgrade --rebuild` builds it anew; {outside}",
                    )
        return {"inside": _container_needs(context.sandbox)}


class HookService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waiting: dict[str, deque[dict[str, Any]]] = {}
        self._dropped: Counter[str] = Counter()
        self._has_run = False
        self._state_hooks: asyncio.Task[None] | None = None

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
        self._waiting = {name: queue for name, queue in self._waiting.items() if name == _STATE_HOOK}

    async def stopped(self) -> None:
        if self._state_hooks:
            await asyncio.wait([self._state_hooks], timeout=self.context.settings.hooks.timeout)
        if self._has_run:
            self._has_run = False
            await self._run_or_warn("after-stop", {})

    def on_event(self, event: str, details: dict[str, Any]) -> None:
        name = f"on-{event}"
        if name not in self._waiting:
            if name not in EVENTS or not os.path.lexists(hook_path(name)):
                return
            self._waiting[name] = deque()
            work = self._run_queue(name, self._waiting[name])
            if name == _STATE_HOOK:
                self._state_hooks = asyncio.create_task(work)
            else:
                self.context.spawn(work)
        if len(self._waiting[name]) < MAX_WAITING:
            self._waiting[name].append(details)
        else:
            self._dropped[name] += 1

    async def _run_queue(self, name: str, queue: deque[dict[str, Any]]) -> None:
        try:
            while queue:
                details = queue.popleft() | {"dropped": self._dropped.pop(name, 0)}
                await self._run_or_warn(name, details)
        finally:
            if self._waiting.get(name) is queue:
                del self._waiting[name]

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
