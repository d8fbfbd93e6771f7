"""A sandbox's published ports: how people write them, and how they are kept."""

import re
from pathlib import Path

import msgspec

from sbx.errors import UsageError
from sbx.state.files import Document
from sbx.state.sandbox import SandboxRecord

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
