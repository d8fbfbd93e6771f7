"""Converts host names to canonical form, once, where they enter sbx.

Policy, secrets and the log all compare that form: lower case, punycode and no final dot. Any text that a
resolver could read as an IP address is converted to that address.
"""

import functools
import re
import socket
from ipaddress import IPv4Address, IPv6Address

from sbx.errors import UsageError

Address = IPv4Address | IPv6Address

_LABEL = re.compile(r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?")
_NUMBER = re.compile(r"0x[0-9a-f]*|[0-9]+")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([0-9]{1,5}))?")


class BadNameError(UsageError):
    def __init__(self, text: str, why: str) -> None:
        super().__init__(
            f"{text[:100]!r} is not a valid host: {why}", "write it like example.com or example.com:5432"
        )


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
