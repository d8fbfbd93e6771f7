"""A sandbox's published ports: how they are kept, their sockets, and the supervisor's calls about them."""

import errno
import socket
from typing import ClassVar

from sbx.base.errors import SbxError
from sbx.base.files import SandboxDocument
from sbx.base.values import LOOPBACK, Port
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord


class Published(SandboxDocument):
    NAME: ClassVar[str] = "ports.json"

    ports: list[Port] = []


def published(sandbox: SandboxRecord) -> list[Port]:
    return Published.of(sandbox).ports


def bind_port(port: Port) -> list[socket.socket]:
    """Listening sockets. Loopback gets IPv6 too, where there is any: `localhost` may mean either."""
    sockets: list[socket.socket] = []
    try:
        sockets.append(_listen(port.address, port.host_port))
        if port.address == LOOPBACK:
            try:
                sockets.append(_listen("::1", sockets[0].getsockname()[1]))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise
    except OSError as error:
        for each in sockets:
            each.close()
        raise _refusal(port, error) from None
    return sockets


def _listen(address: str, number: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, number), family=family, backlog=128)


def _refusal(port: Port, error: OSError) -> SbxError:
    another = f"publish it on another host port, as HOSTPORT:{port.guest_port}; 0:{port.guest_port} picks one"
    if error.errno == errno.EADDRINUSE:
        return SbxError(f"{port.endpoint} is already in use on the host", another)
    if error.errno == errno.EACCES:
        return SbxError(f"only root may listen on host port {port.host_port}", another)
    if error.errno == errno.EADDRNOTAVAIL:
        return SbxError(
            f"{port.address} is not an address of this host", "leave the address out for loopback"
        )
    return SbxError(f"cannot listen on {port.endpoint}: {error.strerror}", another)


@on_supervisor("ports.problems", timeout=10)
def port_problems(sandbox: SandboxRecord) -> dict[str, tuple[str, str]]:
    """The error message and hint for each published port that is not being served."""


@on_supervisor("ports.dial")
def dial_port(sandbox: SandboxRecord, port: int) -> None:
    """The call's connection then carries one to this port in the guest."""
