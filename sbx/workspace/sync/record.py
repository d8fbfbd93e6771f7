"""What the host stores about a sync. What was agreed is stored in the guest."""

from typing import ClassVar

import msgspec

from sbx.state.files import SandboxDocument


class Conflict(msgspec.Struct):
    time: float
    path: str
    copy: str

    def __str__(self) -> str:
        return f"changed on both sides: {self.path}; the other version is {self.copy}"


class SyncState(SandboxDocument, kw_only=True):
    NAME: ClassVar[str] = "sync.json"

    # Whether a guest has run since the last round that was made with its programs ended or frozen.
    armed: bool = False
    # Why nothing is being synced.
    problem: str | None = None
    # Why each of these paths differs between the two sides.
    waiting: dict[str, str] = {}
    # Found once, before the guest can write git's index. See `Scope.tracked`.
    tracked: list[bytes] | None = None
    conflicts: list[Conflict] = []
    # The programs that have made turns, and have yet to end.
    sessions: list[str] = []

    def lines(self, since: float = 0) -> list[str]:
        return [
            *(str(each) for each in self.conflicts if each.time >= since),
            *(f"not synced: {path} ({why})" for path, why in self.waiting.items()),
            *([f"the project is not being synced: {self.problem}"] if self.problem else []),
        ]
