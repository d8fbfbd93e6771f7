"""What is at a path, as a short text that both sides of a sync compute alike.

A file is its permissions and a digest, like "644:9f…", a link is "link:" and a digest of its target, and a
folder is like "folder:755". A path that cannot be synced now is "?" and the reason.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

ABSENT = ""
# Sockets, git's own files and the like. Nobody expects them on the other side, so they are not reported.
OWN = "?"
# There is something, which this side keeps to itself.
IGNORED, IGNORED_FOLDER = "?-", "?/"
CHUNK = 1 << 20

_VERSION = re.compile(r"|folder:7[0-7]{2}|([4-7][0-7]{2}|link):[0-9a-f]{32}|\?.{0,200}")
_CONFLICT = re.compile(r"\.sbx-conflict-[0-9a-f]{6}\Z")
_HOLE = bytes(64 << 10)


class Item(NamedTuple):
    path: str
    version: str
    # A private copy of a file's bytes, or of a link's target.
    content: IO[bytes] | None = None
    modified: int = 0

    def data(self, limit: int = -1) -> bytes:
        if not self.content:
            return b""
        self.content.seek(0)
        return self.content.read(limit)

    def size(self) -> int:
        return self.content.seek(0, os.SEEK_END) if self.content else 0

    def stored_size(self) -> int:
        """Without the holes of a sparse file."""
        size = self.size()
        if self.content and size > CHUNK:
            return min(size, os.fstat(self.content.fileno()).st_blocks * 512)
        return size

    def chunks(self, limit: int = 1 << 62) -> Iterable[bytes]:
        if not self.content:
            return ()
        self.content.seek(0)
        return chunks_of(self.content, limit)


def chunks_of(file: IO[bytes], left: int) -> Iterator[bytes]:
    """A file that grows all the time must still end."""
    while left and (chunk := file.read(min(left, CHUNK))):
        left -= len(chunk)
        yield chunk


class HeldError(Exception):
    """The path cannot be read or written now. The text says why."""


def held(error: HeldError | OSError) -> str:
    return f"?{error.strerror if isinstance(error, OSError) else error}"[:200]


def is_held(version: str) -> bool:
    return version.startswith("?")


def is_own(version: str) -> bool:
    return version in (OWN, IGNORED, IGNORED_FOLDER)


def is_valid(version: str) -> bool:
    return bool(_VERSION.fullmatch(version))


def is_file(version: str) -> bool:
    return version[:3].isdigit()


def is_link(version: str) -> bool:
    return version.startswith("link:")


def is_folder(version: str) -> bool:
    """In format 1 of what is stored, a folder has no permissions."""
    return version.startswith("folder")


def kind_of(mode: int) -> str:
    """Set-id bits never cross, and the owner can always read."""
    return f"{mode & 0o777 | 0o400:o}"


def of_folder(mode: int) -> str:
    return f"folder:{mode & 0o777 | 0o700:o}"


def mode_of(version: str) -> int:
    return int(version[7:] or "755" if is_folder(version) else version[:3], 8)


def digest_of(version: str) -> str:
    return version.rpartition(":")[2]


def of(kind: str, chunks: Iterable[bytes], copy: IO[bytes] | None = None) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for chunk in chunks:
        digest.update(chunk)
        if copy:
            write_sparse(copy, chunk)
    return f"{kind}:{digest.hexdigest()}"


def write_sparse(file: IO[bytes], chunk: bytes) -> None:
    """Add to the end of a file. A long run of zeros takes no space."""
    if len(chunk) < len(_HOLE):
        file.write(chunk)
        return
    for start in range(0, len(chunk), len(_HOLE)):
        is_last = start + len(_HOLE) >= len(chunk)
        if not chunk.startswith(_HOLE, start):
            file.write(chunk[start : start + len(_HOLE)])
        elif is_last and hasattr(file, "getbuffer"):  # in memory, `truncate` does not extend
            file.write(_HOLE)
        else:
            file.seek(len(_HOLE), os.SEEK_CUR)
            if is_last:
                file.truncate()


def is_empty(version: str) -> bool:
    return same_bytes(version, of("644", []))


def same_bytes(one: str, other: str) -> bool:
    return is_file(one) and one[3:] == other[3:]


def conflict_name(path: str) -> str:
    """It also suits a git branch. The extension goes, so that no tool builds or runs the copy."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f"{os.fsdecode(os.fsencode(name)[:200])}.sbx-conflict-{os.urandom(3).hex()}")


def conflict_origin(path: str) -> str | None:
    """What a path is the conflict copy of."""
    return path[: found.start()] if (found := _CONFLICT.search(path)) else None


def in_git_dir(path: str) -> bool:
    """Git itself refuses the name in any case."""
    return "/.git/" in f"/{path}/".lower()
