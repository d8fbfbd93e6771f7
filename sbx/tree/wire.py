"""The messages of a sync. The host asks and the guest answers, or between answers says that it has news.

What arrives is checked here, since the guest may say anything.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import IO, Any

from sbx.tree import versions
from sbx.tree.reading import Reader
from sbx.tree.versions import CHUNK, Item

# Raise it when a message changes. A guest that still runs other code then gets today's.
PROTOCOL = 2
MAX_PATHS = 500_000
_MAX_MESSAGE, _MAX_TABLE = 16 << 20, 128 << 20
_PAGE, _BATCH = 1000, 64 << 10
_NEWS = b"!"
_ZEROS = bytes(CHUNK)


class WireError(Exception):
    pass


def checked_path(path: object) -> str:
    if isinstance(path, str) and "\0" not in path and not {"", ".", ".."}.intersection(path.split("/")):
        with contextlib.suppress(UnicodeError):
            # Escaped bytes could spell a name that a rule knows only in its ordinary form.
            if os.fsdecode(os.fsencode(path)) == path:
                return path
    raise WireError("a path leads out of the project")


class Wire:
    def __init__(self, handle: int) -> None:
        self.connection = Connection(handle)
        self.has_news = False
        self._unsent = bytearray()

    def _queue(self, data: bytes) -> None:
        """Framed as `Connection` reads it. Small files go together, since each write wakes the relay."""
        self._unsent += len(data).to_bytes(4, "big") + data
        if len(self._unsent) >= _BATCH:
            self._flush()

    def _flush(self) -> None:
        while self._unsent:
            del self._unsent[: os.write(self.connection.fileno(), self._unsent)]

    def announce(self) -> None:
        self._queue(_NEWS)
        self._flush()

    def send(self, value: Any) -> None:
        self._queue(json.dumps(value).encode())
        self._flush()

    def _receive(self, most: int = _MAX_MESSAGE) -> bytes:
        data = self.connection.recv_bytes(most)
        if data == _NEWS:
            self.has_news = True
            return self.connection.recv_bytes(most)
        return data

    def receive(self) -> Any:
        return _parsed(self._receive(_MAX_TABLE))

    def send_table(self, table: Mapping[str, str]) -> None:
        rows = iter(table.items())
        while page := dict(itertools.islice(rows, _PAGE)):
            self.send(page)
        self.send({})

    def receive_table(self) -> dict[str, str]:
        """Texts by path."""
        table: dict[str, str] = {}
        size = 0
        while page := _parsed(data := self._receive()):
            if not isinstance(page, dict) or not all(isinstance(each, str) for each in page.values()):
                raise WireError("a list of files cannot be read")
            table.update(zip(map(checked_path, page), page.values(), strict=True))
            if len(table) > MAX_PATHS or (size := size + len(data)) > _MAX_TABLE:
                raise WireError(f"it has more than {MAX_PATHS:,} files and folders")
        return table

    def send_item(self, item: Item, expected: str = "") -> None:
        """It may wait for the next `send`."""
        self._queue(json.dumps([item.path, item.version, item.modified, item.size(), expected]).encode())
        self._queue_content(item)

    def _queue_content(self, item: Item) -> None:
        for chunk in item.chunks():
            self._queue(b"" if chunk == _ZEROS else chunk)

    def send_with_file(self, value: Any, file: IO[bytes] | None) -> None:
        item = Item("", "", file)
        self._queue(json.dumps([value, item.size()]).encode())
        self._queue_content(item)
        self._flush()

    def receive_with_file(self, file: IO[bytes] | None, most: int = 1 << 62) -> Any:
        """What comes with the value is written to `file`."""
        match self.receive():
            case [value, int(size)] if 0 <= size <= (most if file else 0):
                if file:
                    file.writelines(self._chunks(size))
                    file.flush()
                return value
        raise WireError("an answer cannot be read")

    def receive_items(self, folder: Reader, trusting: bool = False) -> Iterator[tuple[Item, str]]:
        """Until an empty message. Each item's content is good until the next."""
        while header := self.receive():
            match header:
                case [path, str(version), int(modified), int(size), str(expected)] if (
                    versions.is_valid(version) and 0 <= size <= folder.max_size and abs(modified) < 2**63
                ):
                    pass
                case _:
                    raise WireError("a file's description cannot be read")
            with folder.buffer(size) as content:
                if trusting:
                    for chunk in self._chunks(size):
                        versions.write_sparse(content, chunk)
                else:
                    actual = versions.of(version.partition(":")[0], self._chunks(size), content)
                    if (versions.is_file(version) or versions.is_link(version)) and actual != version:
                        raise WireError("a file does not match its digest")
                yield Item(checked_path(path), version, content, modified), expected

    def _chunks(self, left: int) -> Iterator[bytes]:
        """An empty one stands for a whole chunk of zeros."""
        while left:
            if len(chunk := self.connection.recv_bytes(min(left, CHUNK)) or _ZEROS) > left:
                raise WireError("a file is longer than announced")
            left -= len(chunk)
            yield chunk


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise WireError("a message cannot be read") from None
