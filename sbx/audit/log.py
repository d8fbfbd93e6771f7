"""Appends to a sandbox's audit trail.

Any number of processes may append. A record has reached the kernel when `record` returns, so it survives a
crash of its writer. `sync` forces it to disk.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from sbx.audit import chain
from sbx.audit.chain import Head, Record, Trail
from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.config.settings import AuditSettings, load_settings
from sbx.sandbox import store
from sbx.sandbox.client import Closing
from sbx.sandbox.record import SandboxRecord

_RESERVED_FIELDS = frozenset(("n", "time", "kind", "hash"))
_encode = msgspec.json.Encoder(enc_hook=str).encode


class AuditLog(Closing):
    def __init__(self, sandbox_id: str, name: str) -> None:
        self.generation = 0
        # Gets each record's kind and fields, in the caller's thread, also in a flood.
        self.on_record: Callable[[str, Record], None] = lambda kind, fields: None
        self._id, self._name = sandbox_id, name
        self._floods = chain.FloodCounter(time.monotonic())
        self._thread_lock = threading.Lock()
        self._folder = Path()
        self._lock = self._file = -1
        self._head, self._head_bytes = Head(), b""
        self._max_size = self._segment_size = 0
        self._failing = self.unsynced = False

    def record(self, kind: str, /, **fields: Any) -> int:
        """Append a record and return its number. Raises SbxError when it cannot be written.

        In a flood of traffic the record is only counted, and its number is 0.
        """
        return self.append(kind, fields)

    def append(self, kind: str, fields: Record) -> int:
        """Like `record`, with the fields as a dict."""
        self.on_record(kind, fields)
        with self._thread_lock:
            now = time.monotonic()
            traffic = kind in chain.TRAFFIC
            if self._floods.due(now) or not traffic:
                self._write_counts()
            if traffic and not self._failing and self._floods.count_if_flooding(kind, fields, now):
                return 0
            return self._append(kind, fields)

    def flush(self, overdue: bool = False) -> None:
        """Write the counts of a flood, or with `overdue` only those that have waited long enough."""
        with self._thread_lock:
            if not overdue or self._floods.due(time.monotonic()):
                self._write_counts()

    def sync(self) -> None:
        """Force written records to disk. This blocks the caller, but not other writers."""
        with self._thread_lock:
            unsynced, self.unsynced = self.unsynced and self._file >= 0, False
            handles = [os.dup(self._file), os.dup(self._lock)] if unsynced else []
        for handle in handles:
            with contextlib.suppress(OSError):
                getattr(os, "fdatasync", os.fsync)(handle)
            os.close(handle)

    def close(self) -> None:
        with self._thread_lock:
            with contextlib.suppress(SbxError):
                self._write_counts()
            self._close_files()

    def _close_files(self) -> None:
        for handle in (self._lock, self._file):
            if handle >= 0:
                os.close(handle)
        self._lock = self._file = -1
        self._head_bytes = b""

    def _write_counts(self) -> None:
        for key, count in list(self._floods.counts.items()):
            self._append(key[0], {**chain.flood_fields(key), "count": count})
            del self._floods.counts[key]

    def _append(self, kind: str, fields: Record) -> int:
        try:
            self._acquire()
            try:
                if self._head.size >= self._segment_size:
                    self._rotate()
                self._write(kind, fields)
            finally:
                fcntl.flock(self._lock, fcntl.LOCK_UN)
        except OSError as error:
            self._failing = True
            self._close_files()
            raise SbxError(
                f'the audit trail of "{self._name}" cannot be written: {error.strerror}',
                f"requests are refused until it can; free some space, or check {self._folder}",
            ) from None
        self._failing = False
        return self._head.n

    def _acquire(self) -> None:
        """Take the lock and find the end of the chain, which is most often where this writer left it."""
        if self._lock < 0:
            self._open()
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        stored = os.pread(self._lock, chain.HEAD_SIZE, 0)
        if self._file >= 0 and stored == self._head_bytes:
            found = os.fstat(self._file)
            if found.st_nlink and found.st_size == self._head.size:
                return
        if not os.fstat(self._lock).st_nlink:
            self._close_files()
            self._acquire()
            return
        noted = chain.read_head(stored)
        if noted is None or not chain.segment_path(self._folder, noted.segment).exists():
            present = chain.segments(self._folder)
            noted = noted or Head(segment=int(present[-1].stem) if present else 1)
        if noted.n < self._head.n:  # records were removed; keep the gap visible
            noted.n, noted.hash = self._head.n, self._head.hash
        self._head = noted
        self._open_segment()
        self._catch_up()

    def _open(self) -> None:
        self._folder = paths.private(chain.trails_dir() / self._id)
        try:
            self._max_size = load_settings().audit.max_size
        except SbxError:
            # Other code reports invalid settings. Until they are fixed, use a limit so high that nothing is
            # condensed.
            self._max_size = AuditSettings().max_size << 20
        self._segment_size = min(self._max_size // 16, 4 << 20)
        try:
            Trail.load(self._folder / "trail.json")
        except FileNotFoundError:
            trail = Trail(id=self._id, name=self._name, started=time.time())
            with contextlib.suppress(FileNotFoundError, SbxError):
                sandbox = store.by_id(self._id)
                trail.project, trail.primary = sandbox.project, sandbox.primary
            trail.save(self._folder / "trail.json")
        self._lock = os.open(self._folder / "head", os.O_RDWR | os.O_CREAT, 0o600)

    def _open_segment(self) -> None:
        path = chain.segment_path(self._folder, self._head.segment)
        opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        if self._file >= 0:
            os.close(self._file)
        self._file = opened

    def _catch_up(self) -> None:
        """Recover from a writer that crashed before updating `head`. Record numbers are never reused."""
        head, size = self._head, os.fstat(self._file).st_size
        if size == head.size:
            return
        *lines, partial = os.pread(self._file, max(size - head.size, 0), head.size).split(b"\n")
        for line in lines:
            if (record := chain.parse(line)) and record["n"] > head.n:
                head.n, head.hash = record["n"], chain.claimed_hash(line + b"\n")
        if partial and partial.startswith(b'{"n":%d,' % (head.n + 1)):
            os.ftruncate(self._file, size := size - len(partial))
        elif size and os.pread(self._file, 1, size - 1) != b"\n":
            size += os.write(self._file, b"\n")
        head.size = size

    def _write(self, kind: str, fields: Record) -> None:
        head = self._head
        if not _RESERVED_FIELDS.isdisjoint(fields):
            fields = {
                f"{name}_" if name in _RESERVED_FIELDS else name: value for name, value in fields.items()
            }
        now = time.time_ns() // 1000 / 1e6
        record = {"n": head.n + 1, "time": now, "kind": kind, "generation": self.generation, **fields}
        line, digest = chain.hash_record(_bounded(record), head.hash)
        written = os.write(self._file, line)
        try:
            while written < len(line):
                written += os.write(self._file, line[written:])
        except OSError:
            os.ftruncate(self._file, head.size)
            raise
        head.n, head.hash, head.size = head.n + 1, digest, head.size + written
        self._store_head()
        self.unsynced = True

    def _store_head(self) -> None:
        self._head_bytes = self._head.encode()
        os.pwrite(self._lock, self._head_bytes, 0)

    def _rotate(self) -> None:
        """Start a new segment. Its first record holds the digest of the condensed records."""
        opening = chain.parse(os.pread(self._file, 1024, 0).partition(b"\n")[0]) or {}
        recorded_digest = opening.get("condensed", "" if self._head.segment == 1 else None)
        old = chain.segments(self._folder)
        room = min(self._max_size // 8, 4 << 20)
        excess = sum(each.stat().st_size for each in old) + self._segment_size + room - self._max_size
        renewed = recorded_digest is None or chain.summary_is_ahead(self._folder, recorded_digest)
        for segment in old[:-1]:
            if excess + chain.MAX_RECORD <= 0:
                break
            excess -= segment.stat().st_size
            chain.absorb(self._folder, segment, room, recorded_digest).save(self._folder / chain.SUMMARY_FILE)
            segment.unlink()
            renewed = True
        self._head.segment, self._head.size = self._head.n + 1, 0
        self._open_segment()
        self._store_head()
        digest = chain.summary_digest(self._folder) if renewed else recorded_digest
        self._write("rotation", {"condensed": digest})


def _bounded(record: Record) -> bytes:
    try:
        if len(encoded := _encode(record)) <= chain.MAX_RECORD:
            return encoded
    except UnicodeEncodeError:
        pass  # a file name that is not UTF-8; `_shortened` escapes it
    for limit in (2000, 200, 40):
        if len(encoded := _encode(_shortened(record, limit))) <= chain.MAX_RECORD:
            return encoded
    return _encode({name: record[name] for name in ("n", "time", "kind", "generation")} | {"cut": True})


def _shortened(value: Any, limit: int) -> Any:
    if isinstance(value, dict):
        return {_shortened(name, limit): _shortened(each, limit) for name, each in list(value.items())[:40]}
    if isinstance(value, list | tuple):
        kept = [_shortened(each, limit) for each in value[:limit]]
        return [*kept, "..."] if len(value) > limit else kept
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    return text[:limit].encode(errors="backslashreplace").decode() + ("..." if len(text) > limit else "")


def note(sandbox: SandboxRecord, kind: str, /, **fields: Any) -> int:
    """Append one record, from a process that does not keep the log open."""
    with AuditLog(sandbox.id, sandbox.name) as log:
        return log.record(kind, **fields)


def relabel(sandbox: SandboxRecord) -> None:
    """Let its trail be found by its present name and project, after it is removed."""
    trail = Trail.load(path := chain.trails_dir() / sandbox.id / "trail.json")
    trail.name, trail.project, trail.primary = sandbox.name, sandbox.project, sandbox.primary
    trail.save(path)
