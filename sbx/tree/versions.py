"""What is at a path, as a short text that both sides of a sync compute alike.

A file is its permissions and a digest, like "644:9f…", and a link is "link:" and a digest of its target. A
path that cannot be synced now is "?" and the reason.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from typing import IO, NamedTuple

ABSENT, FOLDER = "", "folder"
# Dependency folders, sockets and the like. Nobody expects them on the other side, so they are not reported.
OWN = "?"
CHUNK = 1 << 20

_VERSION = re.compile(r"|folder|([4-7][0-7]{2}|link):[0-9a-f]{32}|\?.{0,200}")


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

    def chunks(self) -> Iterable[bytes]:
        content = self.content
        if not content:
            return ()
        content.seek(0)
        return iter(lambda: content.read(CHUNK), b"")


class HeldError(Exception):
    """The path cannot be read or written now. The text says why."""


def held(error: HeldError | OSError) -> str:
    return f"?{error.strerror if isinstance(error, OSError) else error}"


def is_held(version: str) -> bool:
    return version.startswith("?")


def is_valid(version: str) -> bool:
    return bool(_VERSION.fullmatch(version))


def is_file(version: str) -> bool:
    return version[:3].isdigit()


def is_link(version: str) -> bool:
    return version.startswith("link:")


def kind_of(mode: int) -> str:
    """Set-id bits never cross, and the owner can always read."""
    return f"{mode & 0o777 | 0o400:o}"


def mode_of(version: str) -> int:
    return int(version[:3], 8)


def of(kind: str, chunks: Iterable[bytes], copy: IO[bytes] | None = None) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for chunk in chunks:
        digest.update(chunk)
        if copy:
            copy.write(chunk)
    return f"{kind}:{digest.hexdigest()}"


def same_bytes(one: str, other: str) -> bool:
    return is_file(one) and one[3:] == other[3:]


def conflict_name(path: str) -> str:
    """It also suits a git branch. The extension goes, so that no tool builds or runs the copy."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f"{os.fsdecode(os.fsencode(name)[:200])}.sbx-conflict-{os.urandom(3).hex()}")


def in_git(path: str) -> bool:
    return "/.git/" in f"/{path}"
