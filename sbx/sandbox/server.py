"""The control socket, which a supervisor or a link serves, and the methods that answer its calls."""

import asyncio
import contextlib
import functools
import inspect
import logging
import os
import resource
import socket
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from sbx.base.errors import SbxError, UsageError, explain
from sbx.base.events import Event
from sbx.channel import packets
from sbx.channel.frames import ProtocolError
from sbx.sandbox import client, wire
from sbx.sandbox.client import SUPERVISOR_CALLS, SupervisorCall
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import register

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

_CREDENTIALS = struct.Struct("3i")


def answers(call: SupervisorCall[Any, Any]) -> Callable[[F], F]:
    """The method gets the call's arguments after the sandbox, and `caller` or `notice` if it takes them."""

    def mark(method: F) -> F:
        method.answers = call.name  # type: ignore[attr-defined]
        return method

    return mark


def find_answers(*owners: object) -> dict[str, Any]:
    """Their methods, by the name of the call that each answers."""
    found: dict[str, Any] = {}
    for owner in owners:
        for name, method in inspect.getmembers(type(owner), lambda each: hasattr(each, "answers")):
            register(found, method.answers, getattr(owner, name))
    return found


class ControlCaller:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self._replied = False

    def send(self, kind: int, payload: bytes) -> None:
        if not self.writer.is_closing():
            self.writer.write(packets.encode(kind, payload))

    def notice(self, text: str) -> None:
        self.send(packets.NOTICE, wire.encode(Event("notice", text)))

    def reply(self, value: object) -> None:
        """Only the first reply is sent, so a method can reply early and then stream."""
        if not self._replied:
            self._replied = True
            self.send(packets.RESULT, wire.encode(value))


class ControlServer:
    def __init__(self, sandbox: SandboxRecord, *owners: object) -> None:
        self.sandbox = sandbox
        self.methods = find_answers(self, *owners)
        self.callers = 0
        self.closing = asyncio.Event()

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_unix_server(self._connected, sock=listener, backlog=1024)
        await self.closing.wait()
        # Clients that have just connected get NotRunningError, and start another process.
        await asyncio.sleep(0.02)
        server.close()

    def close(self) -> None:
        client.socket_path(self.sandbox).unlink(missing_ok=True)
        self.closing.set()

    def method_for(self, request: wire.Request, caller: ControlCaller) -> Callable[[], Any]:
        """With its arguments."""
        if not (method := self.methods.get(request.op)):
            raise UsageError(
                f'the supervisor of "{self.sandbox.name}" has no call `{request.op}`',
                "`sbx suspend` ends that supervisor and loses nothing; then try again",
            )
        _, *args = wire.arguments(SUPERVISOR_CALLS[request.op].function, request, sandbox=None).values()
        offered, taken = {"caller": caller, "notice": caller.notice}, inspect.signature(method).parameters
        return functools.partial(method, *args, **{name: offered[name] for name in offered.keys() & taken})

    async def answer(self, request: wire.Request, caller: ControlCaller) -> object:
        result = self.method_for(request, caller)()
        return await result if inspect.isawaitable(result) else result

    def caller_left(self) -> None:
        """A connection has ended."""

    async def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if _is_another_user(writer.get_extra_info("socket")):
            writer.close()
            return
        self.callers += 1
        caller = ControlCaller(reader, writer)
        try:
            caller.reply(await self.answer(await self._read_request(reader), caller))
        except Exception as error:
            caller.send(packets.ERROR, wire.encode(explain(error) or self._report_bug(error)))
        finally:
            writer.close()
            with contextlib.suppress(OSError):
                await writer.wait_closed()
            self.callers -= 1
            self.caller_left()

    async def _read_request(self, reader: asyncio.StreamReader) -> wire.Request:
        try:
            request: wire.Request = wire.decode((await packets.read(reader.readexactly))[1], wire.Request)
        except (EOFError, ConnectionError, ProtocolError, SbxError):
            raise UsageError("that is not a valid request", "use the sbx command") from None
        if request.protocol != wire.PROTOCOL:
            # The machine keeps running. The caller starts a supervisor of its own version, which adopts it.
            self.close()
        if self.closing.is_set():
            raise client.not_running(self.sandbox)
        return request

    def _report_bug(self, error: Exception) -> SbxError:
        log.error("a request failed", exc_info=error)
        hint = f"this is a bug in sbx; please report it with {client.log_path(self.sandbox)}"
        return SbxError(f"unexpected {type(error).__name__}: {error}", hint)


def set_up_process(lock: str, listener: str, most_files: int) -> socket.socket:
    """The first step of a process that `client.warm_up` has started. Returns the listening socket."""
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    for handle in (lock, listener):
        os.set_inheritable(int(handle), False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold secrets
    _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(allowed, most_files), allowed))
    return socket.socket(fileno=int(listener))


def _is_another_user(peer: socket.socket) -> bool:
    """A link also runs on a Mac, where the socket's permissions alone keep others out."""
    if not hasattr(socket, "SO_PEERCRED"):
        return False
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] != os.geteuid())
