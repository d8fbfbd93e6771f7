"""A connection to another machine: many streams over one pipe, and the client's calls on them."""

import asyncio
import contextlib
import dataclasses
import hmac
import inspect
import os
import re
import socket
import threading
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, TypeVar, cast, get_args, get_origin

from sbx.base.errors import SbxError, UnreachableError
from sbx.base.process import in_background
from sbx.base.text import one_line
from sbx.channel import packets
from sbx.channel.frames import MAX_PAYLOAD, ProtocolError
from sbx.channel.mux import Mux, Stream, relay
from sbx.sandbox import remotes, store, wire
from sbx.sandbox.routing import route_of
from sbx.secrets.bindings import Loan
from sbx.version import __version__

# Each side begins with it, so that whatever a login script prints is skipped.
MARKER = b"\0sbx serve\0"
# The client sends something this often, in seconds. After that many silent beats the connection is dead.
BEAT, _SILENT_BEATS = 10, 4

Handler = Callable[[socket.socket, dict[str, Any]], None]
P = ParamSpec("P")
T = TypeVar("T")


def key_of(project: Path | str) -> str:
    """A name for it, which tells another machine nothing."""
    if not (seed := remotes.load().seed):
        with remotes.Remotes.edit(remotes.path()) as stored:
            seed = stored.seed = stored.seed or os.urandom(32).hex()
    return hmac.digest(seed.encode(), os.fsencode(project), "sha256").hex()[:32]


def client_id() -> str:
    return key_of("")


def place_of(project: Path) -> str:
    """Where its copy is on another machine. The last part gives sandboxes their names."""
    name = re.sub(r"[^A-Za-z0-9_]+", "-", project.name).strip("-")[:50] or "sandbox"
    return f"{client_id()}/{key_of(project)}/{name}"


def copy(read: Callable[[], bytes], write: Callable[[bytes], object], end: socket.socket) -> None:
    """Until either side ends. Then nothing more is written to `end`."""
    with contextlib.suppress(OSError):
        while data := read():
            write(data)
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_WR)


class Connection:
    """Each stream is a socket here, and one thread carries them all.

    Only the client opens streams. The server's `handler` gets each, and must not block.
    """

    def __init__(self, pipe: socket.socket, handler: Handler | None = None) -> None:
        self._pipe, self._handler = pipe, handler
        self._tasks: set[asyncio.Task[None]] = set()
        self._silent = 0
        self._mux = Mux(self._write, self._accept, is_host=handler is None, marker=MARKER)
        self._opening = threading.Lock()
        self._started, self.ended = threading.Event(), threading.Event()
        in_background(asyncio.run, self._run())
        self._started.wait()

    @property
    def closed(self) -> bool:
        return self._mux.closed

    @property
    def was_answered(self) -> bool:
        return self._mux.synchronized

    def open(self, header: dict[str, Any]) -> socket.socket:
        """If the connection is lost, the socket reads as ended."""
        ours, theirs = socket.socketpair()

        def begin() -> None:
            try:
                self._spawn(self._carry(self._mux.open(header), theirs))
            except ConnectionError:
                theirs.close()

        with self._opening:
            if self.closed:
                theirs.close()
            else:
                self._loop.call_soon_threadsafe(begin)
        return ours

    def close(self) -> None:
        """What was written to a closed socket is sent first."""
        with self._opening:
            if not self.closed:
                self._loop.call_soon_threadsafe(self._loop.call_later, 0.02, self._writer.close)
        self.ended.wait(2)

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _accept(self, stream: Stream, header: dict[str, Any]) -> None:
        if not (self._handler and header):
            stream.close()
            return
        ours, theirs = socket.socketpair()
        self._spawn(self._carry(stream, theirs))
        self._handler(ours, header)

    async def _carry(self, stream: Stream, end: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=end)
        await relay(stream, reader, writer)
        with contextlib.suppress(OSError):  # or asyncio would print it
            await writer.wait_closed()

    async def _beat(self) -> None:
        """It counts beats, not time, so that being suspended is not taken for the other side's silence."""
        while self._silent <= _SILENT_BEATS:
            await asyncio.sleep(BEAT)
            self._silent += self.was_answered  # until then, ssh may be asking the user something
            if self.was_answered and not self._handler:
                self._loop.call_later(BEAT, self._mux.open({}).close)
        self._writer.transport.abort()

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        reader, self._writer = await asyncio.open_connection(sock=self._pipe)
        self._write(MARKER)
        self._started.set()
        beat = self._loop.create_task(self._beat())
        with contextlib.suppress(OSError, ProtocolError):
            while data := await reader.read(MAX_PAYLOAD):
                self._silent = 0
                self._mux.feed(data)
        beat.cancel()
        with self._opening:
            self._mux.close()
        self._writer.close()
        self.ended.set()
        await asyncio.sleep(0)  # for streams that were opened meanwhile
        await asyncio.gather(beat, self._writer.wait_closed(), *self._tasks, return_exceptions=True)


class RemoteRequest(wire.Request, kw_only=True):
    """After it, the stream carries the content of the argument `upload`, if the function has one."""

    # CLIENT/KEY/NAME of the caller's project.
    project: str
    loans: dict[str, Loan] = {}
    # Whether the function gets an `owner`, which is closed when the caller's is.
    is_owned: bool = False


def lost(address: str) -> UnreachableError:
    return UnreachableError(
        f"the connection to {address} was lost", "its programs run on, and `sbx attach` returns to one"
    )


def is_context_manager(function: Callable[..., Any]) -> bool:
    """One from `contextlib.contextmanager` is annotated as its generator is."""
    wrapped = getattr(function, "__wrapped__", None)
    return wrapped is not None and (
        function.__code__.co_filename == contextlib.__file__ or is_context_manager(wrapped)
    )


def item_type(function: Callable[..., Any]) -> Any:
    """What it yields, or None if it returns."""
    kind = wire.types_of(function)["return"]
    return get_args(kind)[0] if get_origin(kind) is Iterator else None


@dataclasses.dataclass(frozen=True)
class Server:
    """One `sbx serve`. Nothing that it answers is used before it is checked against a type."""

    address: str
    connection: Connection
    # Why it never answered, as the program that carried the connection tells.
    explain: Callable[[], UnreachableError]
    # The project that calls are about, if not that of the current folder.
    project: Path | None = None
    loans: dict[str, Loan] = dataclasses.field(default_factory=dict)
    # Writes the content of a function's argument `upload`.
    upload: Callable[[Any], object] | None = None

    def using(self, **changes: Any) -> "Server":
        return dataclasses.replace(self, **changes)

    def check_version(self) -> None:
        with self.connection.open({"op": "version"}) as stream:
            versions, name = self._answer(stream, tuple[list[int], str])
        if versions != [wire.PROTOCOL]:
            self.connection.close()
            raise SbxError(
                f"{self.address} has sbx {one_line(name, 40)}, which does not fit this one, {__version__}",
                "install the same version on both machines",
            )

    def call(self, function: Callable[P, T], /, *args: P.args, **options: P.kwargs) -> T:
        """An iterator, a context manager or a call with an `owner` keeps its stream until it is finished."""
        arguments = inspect.signature(function).bind_partial(*args, **options).arguments
        place = place_of(self.project or store.project_root())
        request = RemoteRequest(str(route_of(function).name), arguments, project=place, loans=self.loans)
        if owner := arguments.pop("owner", None):
            request.is_owned = True
            return cast(T, owner.enter_context(self._entered(request, wire.types_of(function)["return"])))
        if is_context_manager(function):
            return cast(T, self._entered(request, item_type(function)))
        if kind := item_type(function):
            return cast(T, self._items(request, kind))
        with self._sent(request) as stream:
            return cast(T, self._answer(stream, wire.types_of(function)["return"]))

    def send(self, function: Callable[..., None], write: Callable[[BinaryIO], object], *args: Any) -> None:
        """`write` makes the content of the function's last argument, `upload`."""
        self.using(upload=write).call(function, *args)

    @contextlib.contextmanager
    def _sent(self, request: wire.Request) -> Iterator[socket.socket]:
        with self.connection.open({"op": "call"}) as stream:
            # The answer says why the other side stopped reading.
            with contextlib.suppress(ConnectionError):
                wire.send(stream, packets.REQUEST, wire.encode(request))
                if self.upload:
                    with stream.makefile("wb") as file:
                        self.upload(file)
                    stream.shutdown(socket.SHUT_WR)
            yield stream

    def _next(self, stream: socket.socket) -> tuple[int, bytes]:
        while True:
            try:
                packet = wire.receive(stream)
            except (EOFError, ConnectionError, ProtocolError):
                raise (lost(self.address) if self.connection.was_answered else self.explain()) from None
            if wire.report(*packet)[0] != packets.NOTICE:
                return packet

    def _answer(self, stream: socket.socket, kind: Any) -> Any:
        return wire.decode(self._next(stream)[1], kind)

    def _items(self, request: wire.Request, kind: Any) -> Iterator[Any]:
        with self._sent(request) as stream:
            while (packet := self._next(stream))[0] != packets.RESULT:
                yield packet[1] if kind is bytes else wire.decode(packet[1], kind)

    @contextlib.contextmanager
    def _entered(self, request: wire.Request, kind: Any) -> Iterator[Any]:
        with self._sent(request) as stream:
            try:
                value = self._answer(stream, kind)
            except KeyboardInterrupt:
                with contextlib.suppress(ConnectionError):
                    wire.send(stream, packets.EXIT)
                raise
            try:
                yield value
            finally:
                with contextlib.suppress(ConnectionError, UnreachableError):
                    wire.send(stream, packets.EXIT)
                    self._next(stream)
