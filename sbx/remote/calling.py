"""The client's side of a call on another machine."""

import collections.abc
import contextlib
import dataclasses
import inspect
import socket
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

import msgspec

from sbx.channel import packets
from sbx.channel.frames import ProtocolError
from sbx.control import wire
from sbx.control.routing import route_of
from sbx.errors import SbxError, UnreachableError
from sbx.policy.engine import Policy
from sbx.policy.rules import Rule
from sbx.remote import identity
from sbx.remote.connection import Connection
from sbx.secrets.loans import Loan
from sbx.state import store
from sbx.text import one_line
from sbx.version import __version__

P = ParamSpec("P")
T = TypeVar("T")


class RemoteRequest(wire.Request, kw_only=True):
    """After it, the stream carries the content of the argument `upload`, if the function has one."""

    # CLIENT/KEY/NAME of the caller's project.
    project: str
    loans: dict[str, Loan] = {}


class _Policy(msgspec.Struct):
    rules: list[Rule]
    name: str
    selector: list[str]
    revision: int
    presets: list[str]
    sensitive: list[str]
    go_modules: list[str]


wire.STRUCTS[Policy] = _Policy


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
    return typing.get_args(kind)[0] if typing.get_origin(kind) is collections.abc.Iterator else None


@dataclasses.dataclass(frozen=True)
class Server:
    """One `sbx serve`. Nothing that it answers is used before it is checked against a type."""

    address: str
    connection: Connection
    # Why the connection ended, as the program that carried it tells.
    explain: Callable[[], UnreachableError]
    # The project that calls are about, if not that of the current folder.
    project: Path | None = None
    loans: Mapping[str, Loan] = dataclasses.field(default_factory=dict)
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
        """An iterator or a context manager keeps its stream until it is finished."""
        arguments = inspect.signature(function).bind_partial(*args, **options).arguments
        place = identity.place_of(self.project or store.project_root())
        request = RemoteRequest(
            str(route_of(function).name), arguments, project=place, loans=dict(self.loans)
        )
        result: Any
        if is_context_manager(function):
            result = self._holding(request, item_type(function))
        elif kind := item_type(function):
            result = self._items(request, kind)
        else:
            with self._sent(request) as stream:
                result = self._answer(stream, wire.types_of(function)["return"])
        return typing.cast(T, result)

    def send(self, function: Callable[..., None], write: Callable[[IO[bytes]], object], *args: Any) -> None:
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
                raise self.explain() from None
            if wire.report(*packet)[0] != packets.NOTICE:
                return packet

    def _answer(self, stream: socket.socket, kind: Any) -> Any:
        return wire.decode(self._next(stream)[1], kind)

    def _items(self, request: wire.Request, kind: Any) -> Iterator[Any]:
        with self._sent(request) as stream:
            while (packet := self._next(stream))[0] != packets.RESULT:
                yield packet[1] if kind is bytes else wire.decode(packet[1], kind)

    @contextlib.contextmanager
    def _holding(self, request: wire.Request, kind: Any) -> Iterator[Any]:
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
