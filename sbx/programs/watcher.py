"""Watches a sandbox's agent: gathers what `states` decides on, stores the result, and tells the user."""

import asyncio
import contextlib
import functools
import logging
import math
import threading
import time
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec.structs import replace

from sbx.agents import profile
from sbx.base.errors import SbxError
from sbx.mcp.service import McpService
from sbx.policy.service import PolicyService, notify
from sbx.programs import states
from sbx.programs.activity import StoredActivity, ending_of
from sbx.programs.service import SessionService
from sbx.programs.states import Ended, Looked, Run
from sbx.sandbox.sessions import Exit, OutputPiece
from sbx.vm.records import Machine
from sbx.vm.service import Context, Service
from sbx.vm.status import MachineError, state_of

if TYPE_CHECKING:
    from sbx.programs.screen import Screen

log = logging.getLogger(__name__)

# Seconds between two looks while it works, and while it does not.
_OFTEN, _SELDOM = 1, 5
# Drawing gets at most this share of a core.
_DRAWING_SHARE = 0.02
# The most output that one look draws. The first has a whole screen to rebuild.
_MOST, _MOST_AT_FIRST = 32 << 10, 256 << 10
_STORE_INTERVAL = 3
# Seconds between two notifications, and after the last key of a user who is attached.
_NOTIFY_INTERVAL, _PRESENT_FOR = 20, 60
_NEWS = {"waiting": "is waiting for you", "done": "has finished", "failed": "has failed"}
_ENDINGS = {"timeout": "it reached its time limit", "out-of-memory": "it ran out of memory"}

_Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e12)]
_Cells = Annotated[int, msgspec.Meta(ge=0)]


class _Glance(OutputPiece):
    """As reported by the guest. An earlier release's gives only the output."""

    size: tuple[_Cells, _Cells] | None = None
    reads_keys: bool = True
    cpu_seconds: _Seconds = 0
    uptime: _Seconds = 0
    latest_job: _Seconds = 0


class _Program:
    """Looks at one program in the guest."""

    def __init__(self, context: Context, ident: str, is_terminal: bool) -> None:
        self._context, self.id, self._is_terminal = context, ident, is_terminal
        self._screen: Screen | None = None
        self._last = _Glance(b"", 0, False)
        self._looked = time.monotonic()
        self._is_current = True
        self.last_output = ""
        # The processor time that the last look took.
        self.cost = 0.0

    async def _glance(self, most: int) -> _Glance:
        guest, which = self._context.guest, {"id": self.id, "start": self._last.end}
        if self._is_current:
            try:
                return await guest.ask(_Glance, "glance", timeout=20, quiet=True, most=most, **which)
            except MachineError:
                raise
            except SbxError:
                self._is_current = False
        return await guest.ask(_Glance, "output", timeout=20, quiet=True, wait=False, **which)

    async def look(self) -> Looked:
        most = _MOST if self._screen else _MOST_AT_FIRST
        before, found = self._last, await self._glance(most)
        self._last, self.cost, news = found, 0, (False, False)
        if found.data:
            news = await asyncio.to_thread(self._draw, found.data[-most:], found.size)
        now = time.monotonic()
        elapsed, self._looked = now - self._looked, now
        return Looked(
            elapsed,
            self._is_terminal and not (self._screen and self._screen.lines),
            *news,
            reads_keys=found.reads_keys,
            cpu=(found.cpu_seconds - before.cpu_seconds) / elapsed if before.uptime else 0,
            uptime=found.uptime,
            latest_job=found.latest_job,
        )

    def _draw(self, data: bytes, size: tuple[int, int] | None) -> tuple[bool, bool]:
        from sbx.programs.screen import Screen

        began = time.thread_time()
        screen = self._screen = self._screen or Screen(self._is_terminal)
        news = screen.feed(data, size)
        self.last_output, self.cost = screen.last_output(), time.thread_time() - began
        return news


def _ending(ended: Exit | None) -> Ended:
    if ended is None:
        return Ended("failed", "it was lost")
    if ended.reason == "interrupted":
        return Ended(None)
    if ended.status == 0:
        return Ended("done")
    return Ended("failed", _ENDINGS.get(ended.reason, f"it ended with status {ended.status}"))


class ActivityService(Service):
    """It follows one agent, the latest. The model's traffic does not say which of several is calling."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        try:
            stored = StoredActivity.of(context.sandbox)
            self._is_storing = True
        except SbxError as error:  # no reason to keep a sandbox down
            log.warning("%s", error.message)
            stored, self._is_storing = StoredActivity(), False
        self._activity, self._session = replace(stored.activity), stored.session
        self._run = stored.run or Run(
            state=stored.activity.state, reason=stored.activity.reason, is_over=True
        )
        self._stored, self._latest, self._writing = stored, stored, threading.Lock()
        self._program: _Program | None = None
        self._needless = functools.cache(profile.needless_requests)
        self._news, self._unstored = asyncio.Event(), asyncio.Event()
        self._is_untold = False
        self._typed = self._told = -math.inf
        context.audit.on_record = self._count_denial

    @property
    def _sessions(self) -> SessionService:
        return self.context.service(SessionService)

    def is_resting(self, ident: str) -> bool:
        """Whether that program is an agent which does nothing until the user comes."""
        return ident == self._session and self._activity.state != "working" and self._run.state != "working"

    async def prepare(self, adopting: bool) -> None:
        sandbox = self.context.sandbox
        if not (adopting or self._run.is_over) and state_of(sandbox) == "stopped":
            self._end(ending_of(Machine.of(sandbox)))
            self._is_untold = False  # it is old news

    async def opened(self) -> None:
        self._apply(states.Interrupted(is_cut=True))
        if not self._run.is_over and self._session not in self._sessions.agents:
            # It ended while there was no supervisor, or a snapshot was restored.
            listed = [] if self.context.fresh_boot else await self._sessions.listing()
            ended = next((each.exit for each in listed if each.id == self._session), None)
            self._end(_ending(ended) if ended else Ended(None))
        self._follow_latest()
        self.context.spawn(self._watch())
        self.context.spawn(self._keep_stored())

    async def release(self) -> None:
        self._program = None
        self._publish()
        self._store()

    async def stopped(self) -> None:
        machine = Machine.of(self.context.sandbox)
        if not (self._run.is_over or machine.resume_from):
            self._end(ending_of(machine))
        self._tell(at_once=True)

    async def flush(self, at_rest: bool = False) -> None:
        if at_rest:
            self._apply(states.Interrupted(is_cut=False))

    async def begin_turn(self, program: str, cause: str, session: str, prompt: int) -> None:
        if cause == "prompt" and session == self._session:
            self._apply(states.Prompted())

    def on_event(self, event: str, details: dict[str, Any]) -> None:
        is_ours = details.get("session") == self._session
        if event == "model-tokens":
            self._activity.tokens += details["count"]
            self._unstored.set()
        elif event == "model-asked":
            self._apply(states.Asked(**details))
        elif event == "model-answered":
            self._apply(states.Answered(**details))
        elif event == "approval-request":
            self._news.set()
        elif event == "agent-started" and self._is_followed(details["agent"]):
            self._publish()  # the end of the one before
            self._typed = time.monotonic()
            self._follow(details["session"], "working")
        elif event == "typed" and is_ours:
            self._typed, self._is_untold = time.monotonic(), False
            self._apply(states.Typed())
        elif event == "program-ended" and is_ours:
            machine = Machine.of(self.context.sandbox)
            self._apply(ending_of(machine) if machine.stopping else _ending(details["exit"]))
            self._news.set()
            if self._sessions.is_attached(details["session"]):  # the user's next command may ask
                self._publish()
                self._tell()

    def _count_denial(self, kind: str, record: dict[str, Any]) -> None:
        if kind in ("egress", "mcp") and record.get("decision") == "deny":
            is_held = record.get("approval") or record.get("rule") == "held"
            if not (is_held or f"{record.get('host')}{record.get('path')}" in self._needless()):
                self._activity.denials += 1
                self._unstored.set()

    def _is_followed(self, agent: str) -> bool:
        """A shell that the user opens beside the sandbox's agent does not take its place."""
        task, own = self.context.sandbox.task, self.context.sandbox.agent
        return not (task and task.is_check) and (agent != "shell" or own in (None, "shell"))

    def _follow_latest(self) -> None:
        agents = self._sessions.agents
        if self._session in agents and not self._run.is_over:
            self._program = _Program(self.context, self._session, agents[self._session][1].terminal)
        elif running := [ident for ident, (agent, _) in agents.items() if self._is_followed(agent)]:
            self._follow(running[-1], "waiting" if agents[running[-1]][1].terminal else "working")
            self._is_untold = False

    def _follow(self, ident: str, state: states.State) -> None:
        agent, prompts = self._sessions.agents[ident]
        self._session, self._program = ident, _Program(self.context, ident, prompts.terminal)
        self._run = Run(state=state, converses=prompts.terminal or agent.endswith("-acp"))
        self._activity.agent, self._activity.last_output = agent, ""
        self._publish()
        self._store()
        self._news.set()

    def _apply(self, event: states.Event) -> None:
        """That it works is stored at once. Any other state is published by `_watch`, after its files."""
        self._run = states.advance(self._run, event)
        if self._run.shown[0] == "working" != self._activity.state:
            self._publish()
            self._news.set()

    def _end(self, ending: Ended) -> None:
        self._apply(ending)
        self._publish()

    async def _watch(self) -> None:
        while True:
            self._news.clear()
            program, pause = self._program, None
            if program:
                with contextlib.suppress(SbxError):  # the guest is paused, or has forgotten the program
                    await self._look(program)
                is_lively = self._run.state == "working" or self._run.new_screens
                pause = _OFTEN if is_lively else _SELDOM
            if self._run.shown[0] not in ("working", self._activity.state):
                await self.context.flush()  # whoever waits for it expects its commits
            self._publish()
            self._tell()
            if program is self._program and program and self._run.is_over:
                self._program = None
                self._follow_latest()
            await asyncio.sleep(program.cost / _DRAWING_SHARE if program and self._program else 0)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), pause or (_SELDOM if self._is_untold else None))

    async def _look(self, program: _Program) -> None:
        look, context = await program.look(), self.context
        if program is not self._program:
            return
        is_held, uses_host = context.service(PolicyService).busy(), context.service(McpService).busy()
        self._apply(look._replace(is_held=is_held, uses_host=uses_host))
        if program.last_output not in ("", self._activity.last_output):
            self._activity.last_output = program.last_output
            self._unstored.set()

    def _publish(self) -> None:
        activity, (state, reason) = self._activity, self._run.shown
        before = activity.state
        if (state, reason) == (before, activity.reason):
            if self._run.is_over and self._latest.run:
                self._store()
            return
        activity.state, activity.reason = state, reason
        if state != before:
            activity.since = time.time()
        self._store()
        # An approval has a notification of its own.
        self._is_untold = state in _NEWS and not self._run.is_held
        if self._sessions.is_attached(self._session) and time.monotonic() < self._typed + _PRESENT_FOR:
            # The user has seen it end, or come up. After an answer, they may have turned to something else.
            self._is_untold &= not self._run.is_over and self._run.since_answer is not None
        about = {"agent": activity.agent, "task": (task := self.context.sandbox.task) and task.name}
        self.context.emit("state-change", state=state, previous=before, reason=reason, **about)

    def _tell(self, at_once: bool = False) -> None:
        now, activity, sandbox = time.monotonic(), self._activity, self.context.sandbox
        is_present = self._sessions.is_attached(self._session) and now < self._typed + _PRESENT_FOR
        if not self._is_untold or (not at_once and (is_present or now < self._told + _NOTIFY_INTERVAL)):
            return
        self._is_untold, self._told = False, now
        # Not the agent's name, which may have come from the guest.
        if sandbox.task:
            subject, command = f'The task "{sandbox.task.name}"', f"sbx task attach {sandbox.task.name}"
        else:
            subject, command = f'The agent in "{sandbox.name}"', f"sbx attach -n {sandbox.name}"
        why = f": {activity.reason}" if activity.reason else ""
        can_attach = sandbox.task or not self._run.is_over
        notify(self.context, f"{subject} {_NEWS[str(activity.state)]}{why}", command if can_attach else "")

    def _note(self) -> None:
        session, run = (None, None) if self._run.is_over else (self._session, self._run)
        self._latest = StoredActivity(activity=replace(self._activity), session=session, run=run)

    def _store(self) -> None:
        self._note()
        self._write()

    def _write(self) -> None:
        with self._writing:
            if self._is_storing and (latest := self._latest) != self._stored:
                try:
                    latest.store(self.context.sandbox)
                    self._stored = latest
                except OSError as error:
                    log.warning("the agent's state was not stored: %s", error)

    async def _keep_stored(self) -> None:
        """Output and totals change often, so they are written in batches, off the event loop."""
        while await self._unstored.wait():
            self._unstored.clear()
            self._note()
            await asyncio.to_thread(self._write)
            await asyncio.sleep(_STORE_INTERVAL)
