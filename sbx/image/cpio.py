"""Writing the kernel's "newc" archives. The same entries always give the same bytes.

The standard library has no cpio writer.
"""

import stat
from collections.abc import Mapping
from pathlib import PurePosixPath


def _entry(name: str, mode: int, data: bytes) -> bytes:
    encoded = name.encode() + b"\0"
    # Inode, mode, owner, group, links, time, size, four device numbers, name length, checksum.
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(encoded), 0)
    head = b"070701" + b"".join(b"%08X" % field for field in fields) + encoded
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)


def archive(files: Mapping[str, bytes]) -> bytes:
    """Executables are recognised by their first bytes, since wheels and some checkouts lose file modes."""
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
    parts = [_entry(folder, stat.S_IFDIR | 0o755, b"") for folder in sorted(folders)]
    for name, data in sorted(files.items()):
        mode = 0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644
        parts.append(_entry(name, stat.S_IFREG | mode, data))
    return b"".join(parts) + _entry("TRAILER!!!", 0, b"")
