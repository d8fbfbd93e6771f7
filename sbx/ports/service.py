"""Published ports: each connection to the host's socket becomes one made from inside the guest."""

import asyncio
import functools
from typing import Any

from sbx.base.errors import SbxError
from sbx.base.values import Port
from sbx.channel.mux import Stream, relay
from sbx.ports.record import bind_port, port_problems, published
from sbx.sandbox.server import answers
from sbx.vm.service import Context, Service

# Well under the channel's limit, so that a flood on a port leaves room for commands.
MAX_CONNECTIONS = 400


class PortService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._servers: dict[Port, list[asyncio.Server]] = {}
        self._connections: dict[asyncio.StreamWriter, tuple[Port, asyncio.Task[Any]]] = {}
        self._problems: dict[Port, SbxError] = {}
        self._changing = asyncio.Lock()
        self.is_open = False

    @answers(port_problems)
    def problems(self) -> dict[str, tuple[str, str]]:
        return {str(port): (error.message, error.hint) for port, error in self._problems.items()}

    async def opened(self) -> None:
        self.is_open = True
        await self.reload()
        # Another program took the port while the sandbox was down. That is no reason to keep it down.
        for error in self._problems.values():
            self.context.notice(f"warning: {error.message}; {error.hint}")

    async def reload(self) -> None:
        async with self._changing:
            wanted = published(self.context.sandbox) if self.is_open else []
            for port in self._servers.keys() - wanted:
                self._withdraw(port)
            self._problems = {}
            for port in (each for each in wanted if each not in self._servers):
                accept = functools.partial(self._accept, port)
                try:
                    sockets = bind_port(port)
                    self._servers[port] = [await asyncio.start_server(accept, sock=each) for each in sockets]
                except SbxError as error:
                    self._problems[port] = error

    async def release(self) -> None:
        self.is_open = False
        await self.reload()

    def busy(self) -> bool:
        return bool(self._servers)

    def _withdraw(self, port: Port) -> None:
        for server in self._servers.pop(port):
            server.close()
        for writer, (its_port, task) in list(self._connections.items()):
            if its_port == port:
                writer.transport.abort()
                task.cancel()

    def _accept(self, port: Port, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MAX_CONNECTIONS or not self.is_open:
            writer.transport.abort()
            return
        task = self.context.spawn(self._forward(port, reader, writer))
        self._connections[writer] = (port, task)
        task.add_done_callback(lambda _: self._connections.pop(writer))

    async def dial(self, port: int) -> Stream:
        return await self.context.guest.dial(port)

    async def _forward(self, port: Port, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await relay(await self.dial(port.guest_port), reader, writer)
        except SbxError:
            writer.transport.abort()  # nothing listens in the guest
        finally:
            writer.close()
