"""How a call travels, to a supervisor or to another machine.

The function's annotations say how its arguments and its result are decoded. `sbx exec` imports this, so it
must not import asyncio or anything else that is slow to load.
"""

import functools
import json
import socket
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from sbx.base import events
from sbx.base.errors import NotRunningError, SbxError, UsageError, from_code
from sbx.channel import packets

# Increase it when a call changes so that the other side would misread it. A supervisor that receives another
# number exits, and the client starts one of its own version, which adopts the running machine.
PROTOCOL = 9


class Request(msgspec.Struct):
    """The same in every protocol version."""

    op: str
    args: dict[str, Any]
    protocol: int = PROTOCOL


class _Error(msgspec.Struct, kw_only=True):
    """The same in every protocol version, which is how a client learns that a supervisor has left."""

    # The first release gave no code, and all that its supervisor says to a later sbx is that it has left.
    code: str = NotRunningError.code
    message: str
    hint: str
    answer: bool | list[str] | None = None


@functools.cache
def types_of(function: Callable[..., Any]) -> dict[str, Any]:
    return typing.get_type_hints(function, include_extras=True)


def arguments(function: Callable[..., Any], request: Request, **supplied: Any) -> dict[str, Any]:
    """All of them, checked and in order. `supplied` are those that the answering side gives."""
    import inspect

    kinds, given = types_of(function), {}
    try:
        bound = inspect.signature(function).bind(**request.args, **supplied)
    except TypeError as error:
        raise _malformed(request, str(error)) from None
    for name, value in request.args.items():
        try:
            given[name] = convert(value, kinds[name])
        except ValueError as error:
            raise _malformed(request, f"{name}: {error}") from None
    bound.apply_defaults()
    return bound.arguments | given


def _malformed(request: Request, why: str) -> UsageError:
    return UsageError(f"the `{request.op}` request is malformed: {why}", "check its arguments")


def too_large(op: str) -> UsageError:
    return UsageError(f"the `{op}` request is too large", "pass large data as input or in a file")


def _plain(value: object) -> object:
    match value:
        case int():
            return int(value)
        case float():
            return float(value)
        case str() | Path():
            return str.__str__(str(value))
        case SbxError():
            answer = getattr(value, "answer", None)
            return _Error(code=value.code, message=value.message, hint=value.hint, answer=answer)
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def _rich(kind: type, value: Any) -> object:
    if kind is SbxError:
        return from_code(*msgspec.structs.astuple(msgspec.convert(value, _Error)))
    return kind(msgspec.convert(value, next((each for each in (int, float) if issubclass(kind, each)), str)))


def to_builtins(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=_plain)


def convert(value: object, kind: Any) -> Any:
    return msgspec.convert(value, kind, dec_hook=_rich)


def encode(value: object) -> bytes:
    """The json module, unlike msgspec's, carries file names that are not UTF-8."""
    return json.dumps(to_builtins(value)).encode()


def decode(payload: bytes, kind: Any) -> Any:
    try:
        return convert(json.loads(payload), kind)
    except (ValueError, RecursionError) as error:
        raise SbxError(
            f"a message from another sbx cannot be read: {error}",
            "install the same version of sbx on both machines",
        ) from None


def send(stream: socket.socket, kind: int, payload: bytes = b"") -> None:
    if len(payload) > packets.MAX_LENGTH:
        raise SbxError("that is too large to go to another machine", "ask for less at once")
    stream.sendall(packets.encode(kind, payload))


def receive(stream: socket.socket) -> tuple[int, bytes]:
    """Raises EOFError at the end. It reads no further than the packet."""

    def exactly(count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (part := stream.recv(count - len(data))):
                raise EOFError
            data += part
        return bytes(data)

    kind, length = packets.parse_header(exactly(packets.HEADER.size))
    return kind, exactly(length)


def report(kind: int, payload: bytes) -> tuple[int, bytes]:
    """Raise a packet that is an error, and emit one that is an event. Returns the packet."""
    if kind == packets.ERROR:
        raise decode(payload, SbxError)
    if kind == packets.NOTICE:
        events.emit(decode(payload, events.Event))
    return kind, payload
