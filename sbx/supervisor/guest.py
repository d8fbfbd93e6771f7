"""Calls to the guest agent. Its replies are untrusted until they are validated."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from sbx.channel import frames, packets
from sbx.channel.frames import ProtocolError
from sbx.channel.mux import Mux, Stream
from sbx.control import wire
from sbx.control.sessions import Exit
from sbx.errors import SbxError
from sbx.process import Completed
from sbx.text import one_line
from sbx.vm.faults import MachineError

T = TypeVar("T")

_RESTART = "try again; `sbx stop` and `sbx start` give the guest a fresh boot"
_MAX_OUTPUT = 8 * 1024 * 1024


def checked(payload: bytes, kind: type[T]) -> T:
    return _as(kind, frames.parse(payload))


def _as(kind: type[T], value: Any) -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise ProtocolError(str(error)) from None


@contextlib.asynccontextmanager
async def expecting_reply(what: str, timeout: float | None) -> AsyncIterator[None]:
    """Turn a guest that is silent, disconnected or breaking the protocol into an error for the user."""
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise MachineError(f"the guest did not answer `{what}` within {timeout:g} s", _RESTART) from None
    except (ConnectionError, EOFError):
        raise MachineError(f"the connection to the guest ended during `{what}`", _RESTART) from None
    except ProtocolError as error:
        raise MachineError(
            f"the guest answered `{what}` with nonsense: {one_line(str(error))}", _RESTART
        ) from None


class Guest:
    def __init__(self, mux: Mux) -> None:
        self.mux = mux

    async def open(self, op: str, /, *, timeout: float | None = 120, **args: Any) -> tuple[Any, Stream]:
        """Call an operation that goes on using its stream. The caller closes the stream."""
        request = frames.dump(args)
        if len(request) > packets.MAX_LENGTH:
            raise wire.too_large(op)
        async with expecting_reply(op, timeout):
            stream = self.mux.open({"op": op})
            try:
                await stream.write(packets.encode(packets.REQUEST, request))
                kind, payload = await packets.read(stream.read_exactly)
                message = frames.parse(payload)
                if kind != packets.RESULT:
                    said = one_line(str(message.get("message")), 500)
                    raise SbxError(f"in the guest: {said}", "check the command's arguments, and try again")
            except BaseException:
                stream.abort()
                raise
        return message.get("value"), stream

    async def call(self, op: str, /, *, timeout: float | None = 120, **args: Any) -> Any:
        value, stream = await self.open(op, timeout=timeout, **args)
        stream.close()
        return value

    async def ask(self, kind: type[T], op: str, /, **args: Any) -> T:
        """Like `call`, with the answer checked against a type."""
        async with expecting_reply(op, None):
            return _as(kind, await self.call(op, **args))

    async def dial(self, port: int, host: str = "localhost") -> Stream:
        """A TCP connection made from inside the guest."""
        return (await self.open("dial", host=host, port=port))[1]

    async def run(
        self,
        argv: Sequence[str],
        *,
        user: str = "agent",
        cwd: str = "/",
        env: Mapping[str, str] | None = None,
        timeout: float | None = 600,
        **more: Any,
    ) -> Completed:
        """Run a program with no input to its end, and collect its output."""
        _, stream = await self.open("exec", argv=list(argv), user=user, cwd=cwd, env=dict(env or {}), **more)
        output = {packets.STDOUT: bytearray(), packets.STDERR: bytearray()}
        try:
            async with expecting_reply(argv[0], timeout):
                await stream.write(packets.encode(packets.STDIN))
                while True:
                    kind, payload = await packets.read(stream.read_exactly)
                    if kind == packets.EXIT:
                        return Completed(checked(payload, Exit).status, *map(bytes, output.values()))
                    if kind in output:
                        output[kind] += payload
                        del output[kind][:-_MAX_OUTPUT]
        finally:
            stream.close()
