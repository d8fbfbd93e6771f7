"""Classifies IP addresses, and converts host names to canonical form, once, where they enter sbx.

Policy, secrets and the log all compare that form: lower case, punycode and no final dot. Any text that a
resolver could read as an IP address is converted to that address.
"""

import contextlib
import functools
import re
import socket
from collections.abc import Collection
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Literal

from sbx.base.errors import UsageError

Address = IPv4Address | IPv6Address

_LABEL = re.compile(r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?")
_NUMBER = re.compile(r"0x[0-9a-f]*|[0-9]+")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([0-9]{1,5}))?")


class BadNameError(UsageError):
    def __init__(self, text: str, why: str) -> None:
        hint = "write it like example.com or example.com:5432"
        super().__init__(f"{text[:100]!r} is not a valid host: {why}", hint)


class Host(str):
    """A canonical name or address. Only `canonical_host` makes one from outside text."""

    @functools.cached_property
    def address(self) -> Address | None:
        if ":" in self:
            return IPv6Address(self)
        return IPv4Address(self) if self.rpartition(".")[2].isdigit() else None


HOST_LOOPBACK = Host("host.sbx.internal")


@functools.lru_cache(maxsize=4096)
def canonical_host(text: str) -> Host:
    if len(text) > 255:
        raise BadNameError(text, "it is too long")
    if ":" in text or text.startswith("["):
        return _ipv6(text)
    name = (text.lower() if text.isascii() else _punycode(text)).removesuffix(".")
    labels = name.split(".")
    if len(name) > 253 or not all(_LABEL.fullmatch(label) for label in labels):
        raise BadNameError(text, "a name has only letters, digits and '-', between single dots")
    if not _NUMBER.fullmatch(labels[-1]):
        return Host(name)
    try:
        return Host(socket.inet_ntoa(socket.inet_aton(name)))
    except OSError:
        raise BadNameError(text, "it ends in a number but is no address") from None


def _punycode(text: str) -> str:
    import idna

    try:
        labels = idna.uts46_remap(text, std3_rules=False).split(".")
        return ".".join(label if label.isascii() else idna.alabel(label).decode() for label in labels)
    except (idna.IDNAError, ValueError):
        raise BadNameError(text, "it is no international domain name") from None


def _ipv6(text: str) -> Host:
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    try:
        address = IPv6Address(bare)
    except ValueError:
        raise BadNameError(text, "brackets and colons belong to IPv6 addresses") from None
    if address.scope_id is not None:
        raise BadNameError(text, "an address cannot name an interface")
    return Host(address.ipv4_mapped or address)


def split_authority(text: str, default_port: int) -> tuple[Host, int]:
    """Read `host`, `host:port` or `[address]:port`."""
    match = _AUTHORITY.fullmatch(text)
    if not match:
        raise BadNameError(text, "expected a host and perhaps a port")
    if match[2] and not 0 < int(match[2]) < 65536:
        raise BadNameError(text, "a port is a number from 1 to 65535")
    return canonical_host(match[1]), int(match[2] or default_port)


def authority(host: str, port: int | str | None = None) -> str:
    name = f"[{host}]" if ":" in host else host
    return name if port is None else f"{name}:{port}"


Network = IPv4Network | IPv6Network
Kind = Literal["public", "private", "loopback", "link-local", "metadata", "reserved", "own"]

# Spelled out, because what `ipaddress` calls global differs between Python versions. The first match counts.
_KINDS: dict[Kind, str] = {
    "metadata": "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 "
    "fd00:ec2::/32 fd20:ce::254 fd00:c1::a9fe:a9fe",
    "loopback": "127.0.0.0/8 0.0.0.0/8 ::/127",
    "link-local": "169.254.0.0/16 fe80::/10",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 198.18.0.0/15 192.0.2.0/24 "
    "198.51.100.0/24 203.0.113.0/24 fc00::/7 fec0::/10 2001:db8::/32",
    "reserved": "192.0.0.0/24 192.88.99.0/24 224.0.0.0/3 2001::/23 3fff::/20",
    "public": "0.0.0.0/0 2000::/3",
}
_RANGES = [(ip_network(each), kind) for kind, ranges in _KINDS.items() for each in ranges.split()]
# Where VPNs that invent an address for each name take them, unless they are told otherwise.
FAKE_IP_RANGE = ip_network("198.18.0.0/15")
# Mapped, translated, NAT64 and the old compatible form: the last 32 bits are an IPv4 address.
_WRAPPERS = [ip_network(each) for each in ("::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96", "::/96")]


def special_ranges() -> list[Network]:
    return [network for network, _ in _RANGES]


@functools.lru_cache(maxsize=4096)
def effective_address(address: Address | str) -> Address:
    """The address at which a packet would really arrive."""
    address = ip_address(address.partition("%")[0]) if isinstance(address, str) else address
    if isinstance(address, IPv4Address) or int(address) <= 1:
        return address
    if any(address in wrapper for wrapper in _WRAPPERS):
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return address.sixtofour or address


@functools.lru_cache(maxsize=4096)
def _range_of(address: Address) -> Kind:
    return next((kind for network, kind in _RANGES if address in network), "reserved")


def classify_address(address: Address | str, own: Collection[Address] = ()) -> Kind:
    real = effective_address(address)
    kind = _range_of(real)
    return "own" if kind in ("public", "private") and real in own else kind


def own_addresses(tables: Path = Path("/proc/net")) -> frozenset[Address]:
    """The addresses of this host's interfaces. They reach its services just as loopback does."""
    found: set[Address] = set()
    with contextlib.suppress(FileNotFoundError):
        routes = (tables / "fib_trie").read_text()
        found.update(map(IPv4Address, re.findall(r"-- ([\d.]+)\n(?:\s+/.*\n)*?\s+/32 host LOCAL", routes)))
    with contextlib.suppress(FileNotFoundError):
        found.update(IPv6Address(int(row[:32], 16)) for row in (tables / "if_inet6").read_text().splitlines())
    return frozenset(map(effective_address, found))
