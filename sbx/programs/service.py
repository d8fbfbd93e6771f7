"""Programs in the guest: starting them, relaying their input and output, and enforcing their timeouts."""

import asyncio
import contextlib
import logging
import math
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, ClassVar

import msgspec

from sbx.base.errors import SbxError
from sbx.base.files import SandboxDocument
from sbx.base.process import boot_id
from sbx.base.text import one_line
from sbx.channel import packets
from sbx.channel.frames import ProtocolError
from sbx.channel.mux import Stream
from sbx.sandbox import sessions
from sbx.sandbox.server import ControlCaller, answers
from sbx.sandbox.sessions import HELPER, TIMED_OUT, ExecSpec, Exit, OutputPiece, SessionInfo
from sbx.vm.service import Context, Service, checked

log = logging.getLogger(__name__)

_FROM_GUEST = (packets.STDOUT, packets.STDERR, packets.REPLAY, packets.TAKEN)
_MAX_TRACKED = 256
# How long the guest has to end a program whose time is up, before the host ends the whole machine.
_KILL_TIMEOUT = 30
# How long an agent has to become ready for a prompt, and then to read it.
_READY = 300

_PASTE_START, _PASTE_END = b"\x1b[200~", b"\x1b[201~"
# Enter, also as the keyboard protocol of some terminals sends it; other sequences; any other byte.
_KEY = re.compile(rb"(\r|\x1b\[13(?:;1)?u)|\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]P][^\a\x1b]*|\x1bO?.|.", re.DOTALL)
_TEXT = re.compile(rb"[^\0-\x20\x7f]|\x1b\[(?:A|\d{2,3}(?:;[12])?u)")
# As an editor sends one, and as a program does to an agent that reads lines of JSON.
_MESSAGE = re.compile(rb'"method": ?"session/prompt"|(?:^|\n)\{"type": ?"user"')


class Prompts:
    """Tells from a program's input when the user has given an agent a prompt."""

    def __init__(self, terminal: bool) -> None:
        self.terminal, self.count = terminal, 0
        # The user's keys so far. A terminal also sends reports of its own.
        self.keys = 0
        self._is_pasting = self._has_text = False

    def feed(self, data: bytes) -> bool:
        """Returns whether a prompt is sent with this. Enter alone only answers a question of the agent's."""
        is_sent = self._feed_keys(data) if self.terminal else bool(_MESSAGE.search(data))
        self.count += is_sent
        self.keys += is_sent
        return is_sent

    def _feed_keys(self, data: bytes) -> bool:
        is_sent = False
        for key in _KEY.finditer(data):
            self.keys += bool(key[1] or len(key[0]) == 1 or _TEXT.fullmatch(key[0]))
            if key[0] in (_PASTE_START, _PASTE_END):
                self._is_pasting, self._has_text = key[0] == _PASTE_START, True
            elif key[1] and not self._is_pasting:
                is_sent, self._has_text = is_sent or self._has_text, False
            elif _TEXT.fullmatch(key[0]):
                self._has_text = True
        return is_sent


class Deadlines(SandboxDocument, kw_only=True):
    """Stored, so that they survive a restart of the supervisor and a suspend."""

    NAME: ClassVar[str] = "deadlines.json"

    sessions: dict[str, float] = {}
    # Those that leave out the host's sleep, by the monotonic clock, which holds for this one boot.
    awake: dict[str, float] = {}
    boot: str = ""

    def add(self, ident: str, timeout: float, counts_sleep: bool) -> None:
        self.sessions[ident] = time.time() + timeout
        if not counts_sleep:
            self.awake[ident], self.boot = time.monotonic() + timeout, boot_id()

    def left(self, ident: str) -> float:
        if ident in self.awake:
            return self.awake[ident] - time.monotonic()
        return self.sessions.get(ident, math.inf) - time.time()


class SessionService(Service):
    # The owner sets it. It gives the guest's arguments for a program that runs in the project's container.
    container_entry: Callable[[], Awaitable[dict[str, Any]]]
    # And this, which tells whether a program is an agent that does nothing until the user comes.
    is_resting: Callable[[str], bool]

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.on_timeout_ignored: Callable[[str], None] = log.error
        self._running: dict[str, asyncio.Event] = {}
        self._timed_out: set[str] = set()
        self._helpers: set[str] = set()
        # By session, each agent that is running, and the prompts that it has had.
        self.agents: dict[str, tuple[str, Prompts]] = {}
        self._streams: dict[str, Stream] = {}
        self._callers: set[ControlCaller] = set()
        self._deadlines = Deadlines()
        self._pasting = asyncio.Lock()

    def busy(self) -> bool:
        if not self.context.sandbox.task:
            return bool(self._running)
        return any(self.is_attached(each) or not self.is_resting(each) for each in self._running)

    def is_attached(self, ident: str | None) -> bool:
        return ident in self._streams

    async def opened(self) -> None:
        self._deadlines = Deadlines()
        if self.context.fresh_boot:
            Deadlines.file(self.context.sandbox).unlink(missing_ok=True)
            return
        self._deadlines = Deadlines.of(self.context.sandbox)
        if self._deadlines.boot != boot_id():
            self._deadlines.awake.clear()
        for session in [each for each in await self.listing() if not each.exit][:_MAX_TRACKED]:
            if session.label.startswith(HELPER):
                self._helpers.add(session.id)
            elif session.label:
                self.agents[session.id] = one_line(session.label, 60), Prompts(session.terminal)
            self._track(session.id)
            self.context.spawn(self._await_end(session.id))

    def on_event(self, event: str, details: dict[str, Any]) -> None:
        if event in ("paused", "stopping"):
            for caller in self._callers:
                caller.notice(details["message"])

    async def release(self) -> None:
        self._running.clear()
        self.agents.clear()

    @answers(sessions.list_programs)
    async def listing(self) -> list[SessionInfo]:
        return await self.context.guest.ask(list[SessionInfo], "sessions")

    @answers(sessions.exec_program)
    async def execute(self, spec: ExecSpec, caller: ControlCaller) -> None:
        ident, args = os.urandom(4).hex(), msgspec.structs.asdict(spec)
        del args["timeout"], args["counts_sleep"], args["is_run"], args["inside"]  # the host's business
        args["env"] = self.context.environment() | spec.env
        await self.context.flush()
        if not spec.label.startswith(HELPER):
            self.context.emit("program-starting", notice=caller.notice)
        await self._begin_turn(ident, spec)
        if spec.inside:
            args |= await self.container_entry()
        self._record_start(ident, spec)
        if spec.timeout is not None:
            self._deadlines.add(ident, spec.timeout, spec.counts_sleep)
            self._deadlines.store(self.context.sandbox)
        try:
            _, stream = await self.context.guest.open("exec", id=ident, **args)
        except SbxError:
            self._running[ident] = asyncio.Event()
            self._ended(ident, None, "not-started")
            raise
        self._track(ident)
        if spec.label and ident not in self._helpers:
            self.agents[ident] = spec.label, Prompts(spec.size is not None)
            self.context.emit("agent-started", session=ident, agent=spec.label)
        caller.reply(ident)
        await self._relay(caller, ident, stream, detached=spec.detach)

    async def _begin_turn(self, ident: str, spec: ExecSpec) -> None:
        """A command beside a working agent begins none, since the agent's changes would pass for its own."""
        program = spec.label or os.path.basename(spec.argv[0])
        if spec.is_run:
            await self.context.begin_turn(program, "run", ident)
        elif spec.label == f"{HELPER}copy_in" and not self.agents:
            await self.context.begin_turn("sbx cp", "cp", "")
        elif not (self.agents or spec.label.startswith(HELPER)):
            await self.context.begin_turn(program, "exec", "")

    async def _to_guest(self, caller: ControlCaller, ident: str, stream: Stream) -> None:
        with contextlib.suppress(ConnectionError, EOFError, ProtocolError):
            while True:
                kind, payload = await packets.read(caller.reader.readexactly)
                if kind == packets.STDIN and ident in self.agents:
                    await self._note_input(ident, payload)
                await stream.write(packets.encode(kind, payload))
        stream.close()

    async def _note_input(self, ident: str, data: bytes) -> None:
        agent, prompts = self.agents[ident]
        keys, is_prompt = prompts.keys, prompts.feed(data)
        if prompts.keys > keys:
            self.context.emit("typed", session=ident)
        if is_prompt:
            await self.context.begin_turn(agent, "prompt", ident, prompts.count)

    def _record_start(self, ident: str, spec: ExecSpec) -> None:
        audit = self.context.audit
        if spec.label.startswith(HELPER):
            audit.record("helper", session=ident, job=spec.label.removeprefix(HELPER), user=spec.user)
            self._helpers.add(ident)
            return
        # Arguments may hold a prompt, so only their number is recorded.
        program, count = os.path.basename(spec.argv[0]), len(spec.argv) - 1
        run = {"run": True} if spec.is_run else {}
        audit.record("command", session=ident, program=program, arguments=count, user=spec.user, **run)

    @answers(sessions.signal_program)
    async def signal(self, ident: str, number: int, grace: float | None) -> bool:
        self.context.audit.record("command-signal", session=ident, signal=number)
        with _needing_current_guest():
            return await self.context.guest.ask(
                bool, "signal", timeout=(grace or 0) + 60, id=ident, number=number, grace=grace
            )

    @answers(sessions.read_output)
    async def output(self, ident: str, start: int, wait: bool) -> OutputPiece:
        with _needing_current_guest():
            return await self.context.guest.ask(OutputPiece, "output", id=ident, start=start, wait=wait)

    @answers(sessions.paste_prompt)
    async def paste(self, ident: str, text: str, wait: bool) -> None:
        guest = self.context.guest
        async with self._pasting:
            with _needing_current_guest():
                is_ready = await guest.ask(
                    bool, "await-input", timeout=_READY + 60, id=ident, seconds=_READY if wait else 0
                )
            if ident not in self.agents or (wait and not is_ready):
                raise SbxError(
                    "the agent did not become ready for the prompt, which was not sent",
                    f"see what it says: sbx attach -n {self.context.sandbox.name} {ident}",
                )
            agent, prompts = self.agents[ident]
            prompts.count += 1
            await self.context.begin_turn(agent, "prompt", ident, prompts.count)
            await guest.call("paste", timeout=_READY, id=ident, text=text)

    @answers(sessions.keep_program)
    async def keep(self, ident: str) -> None:
        await self.context.guest.call("keep", id=ident)

    @answers(sessions.attach_program)
    async def attach(self, ident: str, size: tuple[int, int] | None, caller: ControlCaller) -> None:
        _, stream = await self.context.guest.open("attach", id=ident, size=size)
        caller.reply(ident)
        await self._relay(caller, ident, stream, detached=False)

    async def _relay(self, caller: ControlCaller, ident: str, stream: Stream, detached: bool) -> None:
        forwarding = asyncio.create_task(self._to_guest(caller, ident, stream))
        self._streams[ident] = stream
        self._callers.add(caller)
        try:
            if not detached:
                ended = self._ended(ident, await relay_output(stream, caller))
                await self.context.flush()
                caller.send(packets.EXIT, msgspec.json.encode(ended))
        except (ConnectionError, EOFError, ProtocolError) as error:
            if ident in self._timed_out:
                caller.send(packets.EXIT, msgspec.json.encode(Exit(TIMED_OUT, "timeout")))
                return
            if stream.lost:
                raise GuestLostError from None
            if isinstance(error, ProtocolError):
                raise SbxError(
                    "the guest sent invalid data for this command", "`sbx stop` gives it a fresh boot"
                ) from None
            raise SbxError(
                "another terminal has attached to this program", "`sbx attach` takes it back"
            ) from None
        finally:
            forwarding.cancel()
            self._callers.discard(caller)
            if self._streams.get(ident) is stream:
                del self._streams[ident]
            stream.close()
            if ident in self._running and not stream.lost:
                self.context.spawn(self._await_end(ident))

    def _track(self, ident: str) -> None:
        ended = self._running[ident] = asyncio.Event()
        if ident in self._deadlines.sessions:
            self.context.spawn(self._enforce_timeout(ident, ended))

    async def _await_end(self, ident: str) -> None:
        guest = self.context.guest
        try:
            self._ended(ident, await guest.ask(Exit, "wait", id=ident, timeout=None))
        except SbxError:
            if not guest.mux.closed:
                self._ended(ident, None, "interrupted")

    def _ended(self, ident: str, ending: Exit | None, reason: str = "") -> Exit | None:
        if ident in self._timed_out:
            ending = msgspec.structs.replace(ending or Exit(0), status=TIMED_OUT, reason="timeout")
        if ended := self._running.pop(ident, None):
            ended.set()
            self.agents.pop(ident, None)
            self.context.emit("program-ended", session=ident, exit=ending)
            with contextlib.suppress(SbxError, OSError):
                fields: dict[str, Any] = msgspec.structs.asdict(ending) if ending else {"reason": reason}
                kind = "helper-exit" if ident in self._helpers else "command-exit"
                self._helpers.discard(ident)
                self.context.audit.record(kind, session=ident, **fields)
                self._deadlines.awake.pop(ident, None)
                if self._deadlines.sessions.pop(ident, None):
                    self._deadlines.store(self.context.sandbox)
        return ending

    async def _enforce_timeout(self, ident: str, ended: asyncio.Event) -> None:
        # Poll, because the event loop's clock stops while the host sleeps.
        while (left := self._deadlines.left(ident)) > 0:
            if await _set_in_time(ended, min(left, 5)):
                return
        self._timed_out.add(ident)
        try:
            await self.context.guest.call("kill", id=ident, reason="timeout", timeout=_KILL_TIMEOUT)
            if not await _set_in_time(ended, _KILL_TIMEOUT) and ident in self._streams:
                # A program has not ended until its output is delivered, and its reader may be slow.
                self._streams[ident].close()
                self.context.spawn(self._await_end(ident))
            obeyed = await _set_in_time(ended, _KILL_TIMEOUT)
        except SbxError:
            obeyed = False
        if not obeyed:
            self.on_timeout_ignored("a command ran past its --timeout, and the guest did not end it")


@contextlib.contextmanager
def _needing_current_guest() -> Iterator[None]:
    """A guest runs the agent that it booted with, which may be an earlier release's."""
    try:
        yield
    except SbxError as error:
        error.hint = "if the sandbox last booted under an older sbx, `sbx restart` updates it"
        raise


async def _set_in_time(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


class GuestLostError(Exception):
    """The connection to the guest ended while a client was attached."""


async def relay_output(stream: Stream, caller: ControlCaller) -> Exit:
    while True:
        kind, payload = await packets.read(stream.read_exactly)
        if kind == packets.EXIT:
            return checked(payload, Exit)
        if kind not in _FROM_GUEST:
            raise ProtocolError(f"packet of kind {kind}")
        caller.send(kind, payload)
        if caller.writer.is_closing():
            raise ConnectionResetError
        await caller.writer.drain()
