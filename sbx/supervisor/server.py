"""The control socket. The supervisor lives for as long as there is a machine or a caller."""

import asyncio
import contextlib
import logging
import os
import socket
import struct

import msgspec

from sbx.channel import packets
from sbx.channel.frames import ProtocolError
from sbx.control import client, messages
from sbx.errors import SbxError, UsageError, explain
from sbx.state.sandbox import Sandbox
from sbx.supervisor.caller import Caller
from sbx.supervisor.operations import Operations

log = logging.getLogger(__name__)

_FIRST_CALL = 30
# For callers to hear why their programs are gone.
_LAST_ANSWERS = 2
_CREDENTIALS = struct.Struct("3i")


class Server:
    def __init__(self, sandbox: Sandbox, operations: Operations) -> None:
        self._sandbox = sandbox
        self._operations = operations
        self._callers = 0
        # It may have been started ahead of the call that it is for.
        self._expecting = True
        self._leaving = asyncio.Event()
        self._shutdown: asyncio.Task[None] | None = None
        operations.lifecycle.after_turn = self._leave_if_unneeded

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_unix_server(self._connected, sock=listener, backlog=1024)
        asyncio.get_running_loop().call_later(_FIRST_CALL, self._stop_expecting)
        await self._leaving.wait()
        # Those who connected just before are told to look for the next supervisor.
        await asyncio.sleep(0.02)
        server.close()

    def leave(self) -> None:
        client.socket_path(self._sandbox).unlink(missing_ok=True)
        self._leaving.set()

    def shut_down(self) -> None:
        """The host or the user's session is ending: save the machine, and leave."""
        self._shutdown = self._shutdown or asyncio.create_task(self._shut_down())

    async def _shut_down(self) -> None:
        try:
            await self._operations.shut_down()
        except Exception as error:
            log.error("%s", error, exc_info=not explain(error))
        self._stop_expecting()
        await asyncio.sleep(_LAST_ANSWERS)
        self.leave()

    def _stop_expecting(self) -> None:
        self._expecting = False
        self._leave_if_unneeded()

    def _leave_if_unneeded(self) -> None:
        lifecycle = self._operations.lifecycle
        if not (lifecycle.running or lifecycle.changing or self._callers or self._expecting):
            self.leave()

    async def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
            writer.close()
            return
        self._callers += 1
        caller = Caller(reader, writer)
        try:
            caller.reply(await self._dispatch(caller))
        except Exception as error:
            caller.send(packets.ERROR, messages.encode_error(explain(error) or self._report_bug(error)))
        finally:
            writer.close()
            with contextlib.suppress(OSError):
                await writer.wait_closed()
            self._callers -= 1
            self._leave_if_unneeded()

    async def _dispatch(self, caller: Caller) -> object:
        try:
            _, payload = await packets.read(caller.reader.readexactly)
            envelope = messages.decode(payload, messages.Envelope)
        except (EOFError, ConnectionError, ProtocolError, ValueError, msgspec.ValidationError):
            raise UsageError("that is no request", "use the sbx command") from None
        self._expecting = self._expecting and envelope.op == messages.Reload.op
        if envelope.protocol != messages.PROTOCOL:
            # The machine stays. The caller starts a supervisor of its own version, which adopts it.
            self.leave()
        if self._leaving.is_set():
            raise client.not_running(self._sandbox)
        if envelope.op not in messages.REQUESTS:
            raise SbxError(
                f'"{self._sandbox.name}" runs under an older sbx, which does not know `{envelope.op}`',
                "`sbx suspend` ends that supervisor and loses nothing; then try again",
            )
        return await self._operations.handle(envelope.request(), caller)

    def _report_bug(self, error: Exception) -> SbxError:
        log.error("a request failed", exc_info=error)
        hint = f"this is a bug in sbx; please report it with {client.log_path(self._sandbox)}"
        return SbxError(f"unexpected {type(error).__name__}: {error}", hint)
