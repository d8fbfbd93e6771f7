"""Marks a sandbox that has read sensitive data. The mark is on the host, so a rollback does not clear it."""

from collections.abc import Iterable
from typing import ClassVar

from sbx.state.files import SandboxDocument
from sbx.state.sandbox import SandboxRecord


class Mark(SandboxDocument):
    NAME: ClassVar[str] = "sensitive.json"

    servers: list[str] = []


def marked(sandbox: SandboxRecord) -> tuple[str, ...]:
    """The servers that it has read from."""
    return tuple(Mark.of(sandbox).servers)


def mark(sandbox: SandboxRecord, servers: Iterable[str]) -> tuple[str, ...]:
    with Mark.editing(sandbox) as stored:
        stored.servers = sorted({*stored.servers, *servers})
    return tuple(stored.servers)


def clear(sandbox: SandboxRecord) -> tuple[str, ...]:
    """Returns what the mark was."""
    with Mark.editing(sandbox) as stored:
        before, stored.servers = stored.servers, []
    return tuple(before)
