"""A sandbox's published ports: how people write them, and how they are kept."""

import errno
import re
import socket
from pathlib import Path

import msgspec

from sbx.base.errors import SbxError, UsageError
from sbx.base.files import Document
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord

LOOPBACK = "127.0.0.1"

_SPEC = re.compile(r"(?:(?:(\[[^\]]*\]|[^:]*):)?([0-9]{0,9}):)?([0-9]{1,9})(?:/(tcp|udp))?", re.IGNORECASE)
_FORMS = "write PORT, HOSTPORT:PORT or ADDRESS:HOSTPORT:PORT, like 8080:3000"


class Port(msgspec.Struct, frozen=True):
    address: str
    # 0 until a free port has been chosen.
    host_port: int
    guest_port: int

    @property
    def endpoint(self) -> str:
        return (
            f"[{self.address}]:{self.host_port}"
            if ":" in self.address
            else f"{self.address}:{self.host_port}"
        )

    @property
    def is_local(self) -> bool:
        return self.address.startswith("127.") or self.address == "::1"

    def __str__(self) -> str:
        return f"{self.endpoint}:{self.guest_port}"


class Published(Document):
    ports: list[Port] = []


def ports_path(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "ports.json"


def published(sandbox: SandboxRecord) -> list[Port]:
    return Published.load_or_new(ports_path(sandbox)).ports


def parse_port(text: str) -> Port:
    """A lone port is the same on both sides. A host port of 0, or an empty one, means any free port."""
    import ipaddress

    match = _SPEC.fullmatch(text.strip())
    if not match:
        raise UsageError(f"{text!r} is not a port", _FORMS)
    address, host, guest, protocol = match.groups()
    if (protocol or "").lower() == "udp":
        raise UsageError(f"{text!r}: only TCP ports can be published", "leave out /udp")
    host_port, guest_port = int(guest if host is None else host or 0), int(guest)
    if not 0 < guest_port < 65536 or host_port > 65535:
        raise UsageError(f"{text!r} is not a port", "ports run from 1 to 65535")
    if address in (None, "", "localhost"):
        return Port(LOOPBACK, host_port, guest_port)
    try:
        return Port(str(ipaddress.ip_address(address.strip("[]"))), host_port, guest_port)
    except ValueError:
        raise UsageError(f"{address!r} is not an IP address", _FORMS) from None


# The host's sockets for a published port.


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


# The calls to a supervisor about published ports.


@on_supervisor("ports.problems", timeout=10)
def port_problems(sandbox: SandboxRecord) -> dict[str, tuple[str, str]]:
    """The error message and hint for each published port that is not being served."""


@on_supervisor("ports.dial")
def dial_port(sandbox: SandboxRecord, port: int) -> None:
    """The call's connection then carries one to this port in the guest."""
