"""Appending to a sandbox's audit trail."""

from typing import Any


class AuditLog:
    def __init__(self, sandbox_id: str, name: str) -> None:
        self.generation = 0

    def record(self, kind: str, /, **fields: Any) -> int:
        """Append a record and return its number. Raises SbxError when it cannot be written."""
        return 0

    def close(self) -> None:
        pass
