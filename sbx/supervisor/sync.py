"""The sync service: a connection to the guest's replica, and a round whenever either side changes."""

import asyncio
import contextlib
import logging
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from sbx.channel.relay import relay
from sbx.errors import SbxError, explain
from sbx.supervisor.service import Context, Service
from sbx.text import one_line
from sbx.workspace.sync.record import Conflict, SyncState
from sbx.workspace.watch import SHORT_OF_WATCHES

if TYPE_CHECKING:
    from sbx.workspace.sync.session import Session

log = logging.getLogger(__name__)

# A file is taken this long after its first event, so that it is seldom half written.
_QUIET, _MAX_PAUSE = 0.05, 0.4
_IDLE_PERIOD = 5
_MAX_BACKOFF = 60
# The longest that a stop or a snapshot, and a command, waits. A guest must not hold either up for ever.
_AT_REST, _SETTLING = 60, 600
# The guest may hash a large project before it answers.
_SILENCE = struct.pack("ll", 600, 0)


class SyncService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._session: Session | None = None
        self._socket: socket.socket | None = None
        self._lock = asyncio.Lock()
        self._news = asyncio.Event()
        self._active = False

    async def bind(self) -> None:
        """The files are in step before any program runs."""
        self._active = self.context.sandbox.workspace == "sync"
        if self._active:
            async with self._lock:
                with SyncState.editing(self.context.sandbox) as state:
                    crashed, state.armed = state.armed and self.context.fresh_boot, True
                await self._attempt(lambda session: None, crashed, strict=True)

    async def opened(self) -> None:
        if self._active:
            self.context.spawn(self._follow())

    async def _connect(self, after_crash: bool) -> "Session":
        from sbx.tree.wire import Wire
        from sbx.workspace.sync.session import Session

        context, loop = self.context, asyncio.get_running_loop()
        _, stream = await context.guest.open("sync", root=context.sandbox.guest_root)
        self._socket, far = socket.socketpair()
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, _SILENCE)
        context.spawn(relay(stream, *await asyncio.open_unix_connection(sock=far)))
        session = self._session = Session(
            context.sandbox,
            Wire(self._socket.dup().detach()),
            lambda conflict: loop.call_soon_threadsafe(self._conflict, conflict),
        )
        await asyncio.to_thread(session.open, context.settings.files, after_crash)
        if session.is_first:
            context.notice("Copying the project into the sandbox")
        await asyncio.to_thread(session.settle, save=True)
        if session.watches.exhausted:
            context.notice(SHORT_OF_WATCHES)
        return session

    def _conflict(self, conflict: Conflict) -> None:
        self.context.notice(str(conflict))
        self.context.audit.record("conflict", path=conflict.path, copy=conflict.copy)

    async def _attempt(
        self, work: "Callable[[Session], object]", after_crash: bool = False, strict: bool = False
    ) -> object:
        """Call it with the lock. A failure is stored for the user, and the next call connects again."""
        from sbx.tree.wire import WireError

        try:
            return await asyncio.to_thread(work, self._session or await self._connect(after_crash))
        except Exception as error:
            lost = isinstance(error, EOFError | ConnectionError | BlockingIOError)
            why = "the guest's side of it does not answer" if lost else one_line(str(explain(error) or error))
            log.warning("sync: %r", error, exc_info=not (lost or explain(error)))
            await self._disconnect()
            with contextlib.suppress(OSError), SyncState.editing(self.context.sandbox) as state:
                state.problem, state.armed = why, True
            # A project that has grown too large must still start, so that it can be cleaned up.
            if strict and isinstance(error, SbxError):
                raise
            if strict and not isinstance(error, WireError):
                raise SbxError(f"the project cannot be synced: {why}", "try again") from None
            self.context.notice(f"warning: the project is not being synced: {why}")
            return None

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
                is_dirty = self._session and await self._attempt(lambda session: session.is_dirty())
                took = time.monotonic() - began
            if not self._session:
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, _MAX_BACKOFF)
                continue
            backoff = 1
            if not is_dirty:
                await self._await_news()
            # In a burst of changes, larger rounds leave more time to the programs that make them.
            await asyncio.sleep(min(max(took, _QUIET), _MAX_PAUSE) if is_dirty else _QUIET)

    async def _await_news(self) -> None:
        assert self._session and self._socket
        loop = asyncio.get_running_loop()
        # The loop would make the socket non-blocking if it watched it directly.
        with select.epoll() as both:
            for handle in (self._socket.fileno(), self._session.watches.handle):
                both.register(handle, select.EPOLLIN)
            loop.add_reader(both.fileno(), self._news.set)
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), _IDLE_PERIOD)
            finally:
                loop.remove_reader(both.fileno())

    async def settle(self, at_rest: bool = False) -> None:
        async def work() -> None:
            async with self._lock:
                for _ in range(2 if self._session else 1):  # the connection may have broken unnoticed
                    await self._attempt(lambda session: session.settle(at_rest=at_rest))
                    if self._session:
                        break
                self._news.set()

        if self._active:
            # A task of its own, so that a caller who is interrupted does not leave a round unguarded.
            await asyncio.wait([self.context.spawn(work())], timeout=_AT_REST if at_rest else _SETTLING)

    async def release(self) -> None:
        self._active = False
        await self._disconnect()
