"""The host's sockets for a published port."""

import errno
import socket

from sbx.errors import SbxError
from sbx.state.ports import LOOPBACK, Port


def bind(port: Port) -> list[socket.socket]:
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
