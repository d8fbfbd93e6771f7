"""How a call of the API travels. Its function's annotations say how arguments and results are decoded."""

import functools
import json
import socket
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from sbx.channel import packets
from sbx.config.units import Duration, Size
from sbx.control import messages
from sbx.errors import ConfirmationNeededError, SbxError, from_code
from sbx.policy.engine import Policy
from sbx.policy.names import Host
from sbx.policy.rules import Rule
from sbx.secrets.loans import Loan

# Increase it when a call changes so that the other side would misread it.
PROTOCOL = 1
VERSIONS = [PROTOCOL, messages.PROTOCOL]


class Request(msgspec.Struct):
    """After it, the stream carries the content of the argument `upload`, if the function has one."""

    function: str
    arguments: dict[str, Any]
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
    go_modules: list[str] = []


def name_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__name__}"


@functools.cache
def types_of(function: Callable[..., Any]) -> dict[str, Any]:
    return typing.get_type_hints(function, include_extras=True)


def _plain(value: object) -> object:
    match value:
        case Size():
            return int(value)
        case Duration():
            return float(value)
        case Path() | Host():
            return str.__str__(str(value))
        case SbxError():
            return [value.code, value.message, value.hint, getattr(value, "answer", None)]
        case Policy():
            return {key: getattr(value, key) for key in _Policy.__struct_fields__}
    raise NotImplementedError(type(value))


def _rich(kind: type, value: Any) -> object:
    if kind is SbxError:
        code, message, hint, answer = msgspec.convert(value, tuple[str, str, str, bool | list[str] | None])
        is_question = code == ConfirmationNeededError.code
        return (
            ConfirmationNeededError(message, hint, answer) if is_question else from_code(code, message, hint)
        )
    if kind is Policy:
        return Policy(**msgspec.structs.asdict(convert(value, _Policy)))
    plain: dict[type, type] = {Size: int, Duration: float}
    return kind(msgspec.convert(value, plain.get(kind, str)))


def to_builtins(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=_plain)


def convert(value: object, kind: Any) -> Any:
    return msgspec.convert(value, kind, dec_hook=_rich)


def encode(value: object) -> bytes:
    """The json module, unlike msgspec's, carries file names that are not UTF-8."""
    return json.dumps(to_builtins(value)).encode()


def decode(payload: bytes, kind: Any) -> Any:
    return convert(json.loads(payload), kind)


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
