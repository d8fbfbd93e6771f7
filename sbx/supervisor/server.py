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
from sbx.state.sandbox import SandboxRecord
from sbx.supervisor.caller import ControlCaller
from sbx.supervisor.operations import Operations

log = logging.getLogger(__name__)

_FIRST_REQUEST_TIMEOUT = 30
# Seconds in which clients can still be told why their programs ended.
_SHUTDOWN_GRACE = 2
_CREDENTIALS = struct.Struct("3i")


class ControlServer:
    def __init__(self, sandbox: SandboxRecord, operations: Operations) -> None:
        self._sandbox = sandbox
        self._operations = operations
        self._callers = 0
        # `client.warm_up` starts a supervisor before its first request.
        self._expecting = True
        self._closing = asyncio.Event()
        self._shutdown: asyncio.Task[None] | None = None
        operations.lifecycle.after_transition = self._close_if_unneeded

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_unix_server(self._connected, sock=listener, backlog=1024)
        asyncio.get_running_loop().call_later(_FIRST_REQUEST_TIMEOUT, self._stop_expecting)
        await self._closing.wait()
        # Clients that have just connected get NotRunningError, and start another supervisor.
        await asyncio.sleep(0.02)
        server.close()

    def close(self) -> None:
        client.socket_path(self._sandbox).unlink(missing_ok=True)
        self._closing.set()

    def shut_down(self) -> None:
        """The host or the user's session is ending: suspend the machine, and exit."""
        self._shutdown = self._shutdown or asyncio.create_task(self._shut_down())

    async def _shut_down(self) -> None:
        try:
            await self._operations.shut_down()
        except Exception as error:
            log.error("%s", error, exc_info=not explain(error))
        self._stop_expecting()
        await asyncio.sleep(_SHUTDOWN_GRACE)
        self.close()

    def _stop_expecting(self) -> None:
        self._expecting = False
        self._close_if_unneeded()

    def _close_if_unneeded(self) -> None:
        lifecycle = self._operations.lifecycle
        if not (lifecycle.running or lifecycle.changing or self._callers or self._expecting):
            self.close()

    async def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
            writer.close()
            return
        self._callers += 1
        caller = ControlCaller(reader, writer)
        try:
            caller.reply(await self._dispatch(caller))
        except Exception as error:
            caller.send(packets.ERROR, messages.encode_error(explain(error) or self._report_bug(error)))
        finally:
            writer.close()
            with contextlib.suppress(OSError):
                await writer.wait_closed()
            self._callers -= 1
            self._close_if_unneeded()

    async def _dispatch(self, caller: ControlCaller) -> object:
        try:
            _, payload = await packets.read(caller.reader.readexactly)
            envelope = messages.decode(payload, messages.Envelope)
        except (EOFError, ConnectionError, ProtocolError, ValueError, msgspec.ValidationError):
            raise UsageError("that is no request", "use the sbx command") from None
        self._expecting = self._expecting and envelope.op == messages.Reload.op
        if envelope.protocol != messages.PROTOCOL:
            # The machine keeps running. The caller starts a supervisor of its own version, which adopts it.
            self.close()
        if self._closing.is_set():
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
