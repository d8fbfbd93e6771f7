"""The format of an audit trail.

A trail is a folder of JSON Lines segments, each named for the number of its first record. Each line ends with
a SHA-256 over the previous line's hash and its own bytes before that field. The file `head` records where the
chain ends.
"""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from sbx.state import paths
from sbx.state.files import Document

Record = dict[str, Any]

START = "0" * 64
HEAD_SIZE = 200
MAX_RECORD = 16 * 1024
_HASH_FIELD = b',"hash":"'
_TAIL = len(_HASH_FIELD) + 64 + len(b'"}\n')


class Trail(Document, kw_only=True):
    id: str
    name: str
    project: str = ""
    primary: bool = False
    started: float = 0


class Head(msgspec.Struct):
    n: int = 0
    hash: str = START
    segment: int = 1
    size: int = 0

    def encode(self) -> bytes:
        return msgspec.json.encode(self).ljust(HEAD_SIZE - 1) + b"\n"


def trails_dir() -> Path:
    return paths.private(paths.log_dir() / "audit")


def segment_path(folder: Path, first: int) -> Path:
    return folder / f"{first:012d}.jsonl"


def segments(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]" * 12 + ".jsonl"))


def hash_record(encoded: bytes, previous: str) -> tuple[bytes, str]:
    """The line for an encoded record, and its hash."""
    body = encoded[:-1]
    digest = hashlib.sha256(previous.encode() + body).hexdigest()
    return b'%s%s%s"}\n' % (body, _HASH_FIELD, digest.encode()), digest


def claimed_hash(line: bytes) -> str:
    return line[-67:-3].decode("ascii", errors="replace")


def follows(line: bytes, previous: str) -> bool:
    digest = hashlib.sha256(previous.encode() + line[:-_TAIL]).hexdigest()
    return line[-_TAIL:] == b'%s%s"}\n' % (_HASH_FIELD, digest.encode())


def parse(line: bytes) -> Record | None:
    """None for a line that is no record."""
    try:
        record = msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    whole = (
        isinstance(record, dict)
        and isinstance(record.get("n"), int)
        and isinstance(record.get("time"), int | float)
        and isinstance(record.get("kind"), str)
    )
    return record if whole else None


def read_head(data: bytes) -> Head | None:
    try:
        return msgspec.json.decode(data, type=Head)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
