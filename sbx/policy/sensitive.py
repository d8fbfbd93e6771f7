"""Marks a sandbox that has read sensitive data. The mark is on the host, so a rollback does not clear it."""

from collections.abc import Iterable
from pathlib import Path

from sbx.state.files import Document
from sbx.state.sandbox import SandboxRecord


class _Mark(Document):
    servers: list[str] = []


def path_of(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "sensitive.json"


def marked(sandbox: SandboxRecord) -> tuple[str, ...]:
    """The servers that it has read from."""
    return tuple(_Mark.load_or_new(path_of(sandbox)).servers)


def mark(sandbox: SandboxRecord, servers: Iterable[str]) -> tuple[str, ...]:
    with _Mark.edit(path_of(sandbox)) as stored:
        stored.servers = sorted({*stored.servers, *servers})
    return tuple(stored.servers)


def clear(sandbox: SandboxRecord) -> tuple[str, ...]:
    """Returns what the mark was."""
    with _Mark.edit(path_of(sandbox)) as stored:
        before, stored.servers = stored.servers, []
    return tuple(before)
