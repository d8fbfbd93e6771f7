"""Synthetic addresses for names. No lookup leaves the guest: the name is sent with the connection instead."""

import socket
import struct
from pathlib import Path

# Many clients refuse a name that leads to a private or reserved address. This block counts as public, and its
# owner runs no public service in it.
_FIRST = 0x1C120010  # 28.18.0.16
_COUNT = 2**17 - 32
_A = 1
_HEAD = struct.Struct("!6H")


class Names:
    """The table is also kept in a file, so that addresses which programs remember outlive this process."""

    def __init__(self, journal: Path) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._given = 0
        journal.touch()
        for name in journal.read_text().split():
            self._assign(name)
        self._journal = journal

    def _assign(self, name: str) -> None:
        address = socket.inet_ntoa(struct.pack("!I", _FIRST + self._given % _COUNT))
        self._given += 1
        self._addresses.pop(self._names.get(address, ""), None)
        self._addresses[name] = address
        self._names[address] = name

    def address_of(self, name: str) -> str:
        if name not in self._addresses:
            self._assign(name)
            with self._journal.open("a") as journal:
                journal.write(f"{name}\n")
        return self._addresses[name]

    def name_of(self, address: str) -> str:
        return self._names.get(address, address)

    def reply(self, query: bytes) -> bytes | None:
        """An address for an A question, and an empty answer for any other."""
        try:
            ident, flags, *_ = _HEAD.unpack_from(query)
            labels, at = [], _HEAD.size
            while length := query[at]:
                labels.append(query[at + 1 : at + 1 + length].decode("ascii"))
                at += 1 + length
            (kind,) = struct.unpack_from("!H", query, at + 1)
        except (struct.error, IndexError, UnicodeDecodeError):
            return None
        name = ".".join(labels).lower()
        # A bare word is a typo or a container that is not there, and should fail as it does anywhere.
        exists = len(labels) > 1 and len(name) <= 253 and name.isprintable() and " " not in name
        record = b""
        if exists and kind == _A:
            # Names below localhost are the asker's own loopback (RFC 6761).
            address = "127.0.0.1" if name.endswith(".localhost") else self.address_of(name)
            record = struct.pack("!HHHIH", 0xC00C, _A, 1, 600, 4) + socket.inet_aton(address)
        flags = 0x8480 | flags & 0x0100 | (0 if exists else 3)
        return _HEAD.pack(ident, flags, 1, bool(record), 0, 0) + query[_HEAD.size : at + 5] + record
