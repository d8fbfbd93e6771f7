"""The sync service: a connection to the guest's replica, and a round whenever either side changes."""

import asyncio
import contextlib
import logging
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from sbx.base import paths
from sbx.base.errors import SbxError, explain
from sbx.base.text import one_line
from sbx.channel.mux import relay
from sbx.sandbox.server import answers
from sbx.vm.records import Machine
from sbx.vm.service import Context, Service
from sbx.workspace.access import check_workspace
from sbx.workspace.journal import Running
from sbx.workspace.mount.service import WorkspaceService
from sbx.workspace.scan import SHORT_OF_WATCHES
from sbx.workspace.sync.record import Conflict, HeldChange, SyncState

if TYPE_CHECKING:
    from sbx.workspace.sync.session import Session

log = logging.getLogger(__name__)

# A file is taken this long after its first event, so that it is seldom half written.
_QUIET, _MAX_PAUSE = 0.05, 0.4
_IDLE_PERIOD = 5
_MAX_BACKOFF = 60
# The longest that a stop or a snapshot, and a command, waits. A guest must not hold either up for ever.
_AT_REST_TIMEOUT, _FLUSH_TIMEOUT = 60, 600
# The guest may hash a large project before it answers.
_SILENCE = struct.pack("ll", 600, 0)
# The longest that a prompt waits for the last one's changes to cross.
_KEY_DELAY = 2
_GUEST_CODE = "/run/sbx/lib/sbx/tree"

T = TypeVar("T")


class SyncService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._session: Session | None = None
        self._socket: socket.socket | None = None
        self._lock = asyncio.Lock()
        self._news = asyncio.Event()
        self._active = False
        self._scope: object = None
        self._running = Running()
        # Why the last attempt failed, and who has lately been told what.
        self._problem: str | None = None
        self._warned = deque[tuple[object, str]](maxlen=16)

    async def bind(self) -> None:
        """The files are in step before any program runs."""
        context = self.context
        self._active = context.sandbox.workspace == "sync"
        if self._active:
            async with self._lock:
                self._running = Running.of(context.sandbox)
                self._set_running([] if context.fresh_boot else self._running.sessions)
                rollbacks = Machine.of(context.sandbox).rollbacks
                with SyncState.editing(context.sandbox) as state:
                    if context.fresh_boot:
                        is_whole = not state.armed if state.shut_down is None else state.shut_down
                        # A snapshot may be of a disk as a crash left it.
                        state.crashed |= not is_whole or rollbacks != state.rollbacks
                        state.turn = {}
                    state.armed, state.shut_down, state.rollbacks = True, False, rollbacks
                await self._attempt(lambda session: None, strict=True)
                if self._problem and state.inherits_from and not state.identity:
                    # The guest still has the other folder's files, and would later lose what is done there.
                    raise SbxError(f"the project cannot be synced: {self._problem}", "try --no-cache")

    async def opened(self) -> None:
        if self._active:
            self.context.spawn(self._follow())

    def _wanted_scope(self) -> object:
        return self.context.sandbox.include, self.context.settings.files.show

    async def reload(self) -> None:
        if self._active and self._session and self._scope != self._wanted_scope():
            await self.flush()
            async with self._lock:
                await self._disconnect()
                await self._attempt(lambda session: None)

    def on_event(self, event: str, details: dict[str, Any]) -> None:
        with contextlib.suppress(OSError, SbxError):
            if self._active and event == "shut-down":
                with SyncState.editing(self.context.sandbox) as state:
                    state.shut_down = True
                self._set_running([])
            elif event == "program-ended":
                self._set_running([each for each in self._running.sessions if each != details["session"]])
            elif self._active and event == "program-starting":
                self._warn(details["notice"])

    def _warn(self, notice: Callable[[str], None]) -> None:
        """A command is told once, though many attempts may fail while it waits."""
        if self._problem and (notice, self._problem) not in self._warned:
            self._warned.append((notice, self._problem))
            notice(f"warning: the project is not being synced: {self._problem}")

    def _set_running(self, sessions: list[str]) -> None:
        if sessions != self._running.sessions:
            self._running.sessions = sessions
            with contextlib.suppress(OSError):
                self._running.store(self.context.sandbox)

    async def begin_turn(self, program: str, cause: str, session: str, prompt: int) -> None:
        def begin(sync: "Session") -> None:
            if cause == "prompt" and sync.idle_time() is not None:
                sync.flush()
            sync.begin_turn(program, cause, session, prompt)

        async def work() -> None:
            async with self._lock:
                if self._session:
                    await self._attempt(begin)
                    self._news.set()

        # Beside a run, its changes would pass for the command's.
        if self._active and not (cause == "exec" and self._running.sessions):
            self._set_running(self._running.sessions + ([session] if cause == "run" else []))
            await asyncio.wait([self.context.spawn(work())], timeout=_KEY_DELAY if prompt else _FLUSH_TIMEOUT)

    async def _connect(self) -> "Session":
        from sbx.workspace.sync.remote import OtherProtocolError

        try:
            session = await self._open()
        except OtherProtocolError:  # a suspended guest keeps the code that it booted with
            await self._disconnect()
            sources = sorted(paths.PACKAGE.glob("tree/*.py"))
            files = [
                {"path": f"{_GUEST_CODE}/{each.name}", "text": each.read_text("utf-8")} for each in sources
            ]
            await self.context.guest.call("write_files", files=files)
            session = await self._open()
        if session.is_first:
            self.context.notice("Copying the project into the sandbox")
        await asyncio.to_thread(session.flush, save=True)
        if session.watches.exhausted:
            self.context.notice(SHORT_OF_WATCHES)
        return session

    async def _open(self) -> "Session":
        from sbx.tree.wire import Wire
        from sbx.workspace.sync.session import Session

        context, later = self.context, asyncio.get_running_loop().call_soon_threadsafe
        _, stream = await context.guest.open("sync", root=context.sandbox.guest_root)
        self._socket, far = socket.socketpair()
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, _SILENCE)
        context.spawn(relay(stream, *await asyncio.open_unix_connection(sock=far)))
        wire, self._scope = Wire(self._socket.dup().detach()), self._wanted_scope()
        session = self._session = Session(context.sandbox, wire, lambda found: later(self._conflict, found))
        session.on_held = lambda change: later(self._held, change)
        await asyncio.to_thread(session.open, context.settings.files, SyncState.of(context.sandbox).crashed)
        return session

    def _conflict(self, conflict: Conflict) -> None:
        self.context.notice(str(conflict))
        self.context.audit.record("conflict", path=one_line(conflict.path), copy=one_line(conflict.copy))

    def _held(self, change: HeldChange) -> None:
        about = {"id": change.id, "summary": str(change)}
        self.context.audit.record("approval-request", of="file", digest=change.new, **about)
        self.context.emit("approval-request", kind="file", **about)

    async def _attempt(self, work: "Callable[[Session], T]", strict: bool = False) -> T | None:
        """Call it with the lock. A failure is stored for the user, and the next call connects again."""
        from sbx.tree.wire import WireError
        from sbx.workspace.sync.support import ReplacedError

        try:
            result = await asyncio.to_thread(work, self._session or await self._connect())
        except Exception as error:
            lost = isinstance(error, EOFError | ConnectionError | BlockingIOError)
            why = "the guest's side of it does not answer" if lost else one_line(str(explain(error) or error))
            log.warning("sync: %r", error, exc_info=not (lost or explain(error)))
            await self._disconnect()
            with contextlib.suppress(OSError), SyncState.editing(self.context.sandbox) as state:
                state.problem, state.armed = why, True
            # It must still start if the project has grown too large, or is not there, so that its work can
            # be copied out.
            strict &= not isinstance(error, WireError | ReplacedError)
            if strict and isinstance(error, SbxError):
                raise
            if strict:
                raise SbxError(f"the project cannot be synced: {why}", "try again") from None
            self._problem = why
            self._warn(self.context.notice)
            return None
        self._problem = None
        return result

    async def _disconnect(self) -> None:
        session, self._session = self._session, None
        connection, self._socket = self._socket, None
        self._news.set()
        if connection:
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if session:
            await asyncio.to_thread(session.close)

    async def _follow(self) -> None:
        backoff = 1.0
        while True:
            began = time.monotonic()
            async with self._lock:
                self._news.clear()
                await self._attempt(lambda session: session.step())
                idle = await self._attempt(lambda session: session.idle_time()) if self._session else None
                took = time.monotonic() - began
            if not self._session:
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, _MAX_BACKOFF)
                continue
            backoff = 1
            if idle != 0:
                await self._await_news(min(idle or _IDLE_PERIOD, _IDLE_PERIOD))
            # In a burst of changes, larger rounds leave more time to the programs that make them.
            await asyncio.sleep(min(max(took, _QUIET), _MAX_PAUSE) if idle == 0 else _QUIET)

    async def _await_news(self, timeout: float) -> None:
        assert self._session and self._socket
        loop = asyncio.get_running_loop()
        # The loop would make the socket non-blocking if it watched it directly.
        with select.epoll() as both:
            for handle in (self._socket.fileno(), self._session.watches.handle):
                both.register(handle, select.EPOLLIN)
            loop.add_reader(both.fileno(), self._news.set)
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), timeout)
            finally:
                loop.remove_reader(both.fileno())

    @answers(check_workspace)
    async def check(self, rescan: bool) -> None:
        await self.flush(survey=True, rescan=rescan)
        await self.context.service(WorkspaceService).sweep()

    async def flush(self, at_rest: bool = False, survey: bool = False, rescan: bool = False) -> None:
        async def work() -> None:
            async with self._lock:
                for _ in range(2 if self._session else 1):  # the connection may have broken unnoticed
                    await self._attempt(
                        lambda session: session.flush(at_rest=at_rest, survey=survey, rescan=rescan)
                    )
                    if self._session:
                        break
                self._news.set()

        if self._active:
            # A task of its own, so that a caller who is interrupted does not leave a round unguarded.
            await asyncio.wait(
                [self.context.spawn(work())], timeout=_AT_REST_TIMEOUT if at_rest else _FLUSH_TIMEOUT
            )

    async def ask(self, question: "Callable[[Session], T]") -> T | None:
        """None while the project is not synced."""

        async def work() -> T | None:
            async with self._lock:
                self._news.set()
                return await self._attempt(question)

        return await asyncio.shield(self.context.spawn(work())) if self._active else None

    async def release(self) -> None:
        self._active = False
        await self._disconnect()
