"""Flags, sizes, times, names and ports, as people type and read them."""

import re
from typing import Any, Literal

import msgspec

from sbx.base.errors import UsageError

# How a project gets into its sandbox.
Mode = Literal["sync", "mount", "clone", "none"]
LOOPBACK = "127.0.0.1"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_PORT = re.compile(r"(?:(?:(\[[^\]]*\]|[^:]*):)?([0-9]{0,9}):)?([0-9]{1,9})(?:/(tcp|udp))?", re.IGNORECASE)
_PORT_FORMS = "write PORT, HOSTPORT:PORT or ADDRESS:HOSTPORT:PORT, like 8080:3000"
_MAX_SIZE = 1 << 50
_MAX_SECONDS = 36500 * 86400
_NUMBER = r"((?<!\d)\d++(?:\.\d++)?|\.\d++)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(?:i?b|i)?|b|bytes?)")
_SPAN = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*")
_SECONDS = {
    word: seconds
    for seconds, words in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for word in words.split()
}


class Size(int):
    """Bytes. In a settings file it is written like "4G"."""


class Duration(float):
    """Seconds. In a settings file it is written like "30m"."""


class Flag(msgspec.Struct, frozen=True):
    """Annotates a command's parameter, or a field that is both a flag and a key in TOML."""

    help: str
    metavar: str | None = None
    short: str | None = None
    # What `sbx trust` says that a value does.
    effect: str = ""
    # By default it follows the name of the field or the parameter.
    name: str = ""
    # The environment variable that gives its default.
    variable: str | None = None
    # `flags_of` fills this in from the field.
    kind: Any = None


def parse_size(text: str) -> Size:
    """Every unit is binary. A bare number is refused, since 4096 could mean bytes or megabytes."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size", "give a number and a unit, like 512M or 1.5G")
    if (size := float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) > _MAX_SIZE:
        raise UsageError("that size is too large", "give at most 1024T")
    return Size(size)


def parse_duration(text: str) -> Duration:
    """A bare number is seconds, as for timeout(1)."""
    words = text.strip().lower()
    if re.fullmatch(_NUMBER, words):
        words += "s"
    spans = _SPAN.findall(words)
    if not spans or _SPAN.sub("", words) or any(unit not in _SECONDS for _, unit in spans):
        raise UsageError(f"{text!r} is not a length of time", "write it like 90s, 30m, 1h30m or 7d")
    if (seconds := sum(float(number) * _SECONDS[unit] for number, unit in spans)) > _MAX_SECONDS:
        raise UsageError("that time is too long", "give at most 36500d")
    return Duration(seconds)


def show_size(size: float) -> str:
    for unit in "BKMG":
        if size < 1024:
            return f"{size:.1f}".removesuffix(".0") + unit if size < 10 else f"{size:.0f}{unit}"
        size /= 1024
    return f"{size:.1f}T"


def show_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length or seconds == length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def checked_name(name: str, kind: str = "sandbox") -> str:
    """A name that is safe as a file name, an argument, a host name and a git branch."""
    if not _NAME.fullmatch(name) or ".." in name or name.endswith((".", ".lock")):
        raise UsageError(
            f"{name!r} is not a valid {kind} name",
            "use up to 63 letters, digits, '-', '_' and '.', starting with a letter or digit",
        )
    return name


class Port(msgspec.Struct, frozen=True):
    address: str
    # 0 until a free port has been chosen.
    host_port: int
    guest_port: int

    @property
    def endpoint(self) -> str:
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"{address}:{self.host_port}"

    @property
    def is_local(self) -> bool:
        return self.address.startswith("127.") or self.address == "::1"

    def __str__(self) -> str:
        return f"{self.endpoint}:{self.guest_port}"


def parse_port(text: str) -> Port:
    """A lone port is the same on both sides. A host port of 0, or an empty one, means any free port."""
    import ipaddress

    match = _PORT.fullmatch(text.strip())
    if not match:
        raise UsageError(f"{text!r} is not a port", _PORT_FORMS)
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
        raise UsageError(f"{address!r} is not an IP address", _PORT_FORMS) from None
