"""What was agreed since the guest last saved. Its crash must not bring back what the user has removed since.

The host writes these notes without flushing, so they count only until the host itself starts anew: after a
power cut, the guest's copy may be the only one.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from sbx.tree import versions

_FORMAT = 1
_BOOT = Path("/proc/sys/kernel/random/boot_id")


class RecentAgreements:
    def __init__(self, folder: Path, after_crash: bool) -> None:
        self._older, self._newer = (folder / f"sync-recent-{each}.jsonl" for each in ("older", "newer"))
        self._stamp, self._unwritten = [_FORMAT, _BOOT.read_text()], list[tuple[str, str]]()
        # By path, the versions from before the crash.
        self._lost: dict[str, set[str]] = {}
        for file in (self._older, self._newer) if after_crash else ():
            with contextlib.suppress(FileNotFoundError, ValueError), file.open("rb") as lines:
                for stamp, pairs in map(json.loads, lines):
                    for path, version in pairs if stamp == self._stamp else ():
                        self._lost.setdefault(path, set()).add(version)

    def had(self, path: str, version: str) -> bool:
        """Whether the host has had this before the crash, or the whole of what is now an empty file."""
        known = self._lost.get(path, ())
        return version in known or (bool(known) and versions.is_empty(version))

    def note(self, agreed: Mapping[str, str]) -> None:
        self._unwritten += (each for each in agreed.items() if each[1])

    def write(self) -> None:
        pairs, self._unwritten = self._unwritten, []
        if pairs:
            with contextlib.suppress(OSError), self._newer.open("a") as file:
                file.write(json.dumps([self._stamp, pairs]) + "\n")

    def age(self) -> None:
        """The guest begins to save. It has finished by the next time."""
        with contextlib.suppress(OSError):
            self._newer.replace(self._older)

    def clear(self) -> None:
        """The guest has saved."""
        for file in (self._older, self._newer):
            with contextlib.suppress(OSError):
                file.unlink()
