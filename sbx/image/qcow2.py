"""Checking an untrusted qcow2 header before QEMU or qemu-img opens the file."""

import struct

from sbx.errors import SbxError

_HEADER = struct.Struct(">4sIQIIQI24xI8xQ")
HEADER_SIZE = _HEADER.size
_EXTERNAL_DATA = 1 << 2
# Compression type and extended L2 entries. Dirty, corrupt and whatever comes next are refused.
_HARMLESS_FEATURES = 1 << 3 | 1 << 4


def check_self_contained(header: bytes, name: str) -> None:
    """A qcow2 file can name other files, which QEMU would open on the host and hand to the guest."""
    if fault := _fault(header):
        raise SbxError(f"the disk {name} {fault}", "import only what `sbx image export` wrote")


def _fault(header: bytes) -> str | None:
    if len(header) < HEADER_SIZE or not header.startswith(b"QFI\xfb"):
        return "is not in qcow2 format"
    _, version, backing_at, backing_length, _, _, cipher, snapshots, features = _HEADER.unpack_from(header)
    if backing_at or backing_length:
        return "names a backing file"
    if version != 3:
        return f"is qcow2 version {version}, not 3"
    if features & _EXTERNAL_DATA:
        return "names an external data file"
    if cipher or snapshots or features & ~_HARMLESS_FEATURES:
        return "is encrypted, holds snapshots or was not closed cleanly"
    return None
