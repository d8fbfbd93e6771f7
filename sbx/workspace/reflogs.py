"""Keeping the reflog of a branch that sbx deletes, for its new name or for an undo.

Git has no command that writes a reflog, so this uses its files. With a reftable there are none.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Container, Mapping

from sbx.tree import nofollow
from sbx.tree.git_values import BRANCHES, GitError, lines
from sbx.tree.repository import Repository
from sbx.workspace.journal import Recorder

_MAX_SIZE = 64 << 20
# With more deleted or new branches, none is taken for renamed.
_MAX_RENAMED = 10


class Reflogs:
    """Make it before the refs are changed. `refs` has their old values and their new ones."""

    def __init__(self, repository: Repository, refs: Mapping[str, tuple[str, str]], recorder: Recorder):
        self._repository, self._recorder = repository, recorder
        branches = {name: pair for name, pair in refs.items() if name.startswith(BRANCHES)}
        self._made = {name: new for name, (old, new) in branches.items() if not old}
        self._deleted: dict[str, bytes] = {}
        for name, (old, new) in branches.items():
            if not new and (log := nofollow.read(self._path(name), _MAX_SIZE)):
                (recorder.attic() / self._kept_as(name, old)).write_bytes(log)
                self._deleted[old] = log

    def _path(self, name: str) -> str:
        return f"{self._repository.common}/logs/{name}"

    def _kept_as(self, name: str, value: str) -> str:
        return f"reflog-{hashlib.sha256(lines([self._repository.common, name, value])).hexdigest()[:16]}"

    def restore(self, failed: Container[str]) -> None:
        """Put the earlier entries before those of each branch that was made."""
        for name, value in self._made.items():
            with contextlib.suppress(OSError, GitError):
                earlier = None if name in failed else self._earlier(name, value)
                if earlier and (own := nofollow.read(self._path(name))):
                    nofollow.write(self._path(name), self._still_readable(earlier) + own)

    def _earlier(self, name: str, value: str) -> bytes | None:
        if self._recorder.turn.cause == "undo":
            kept = self._recorder.journal.folder.glob(f"*.attic/{self._kept_as(name, value)}")
            if latest := max(kept, key=os.path.getmtime, default=None):
                return latest.read_bytes()
        if max(len(self._deleted), len(self._made)) > _MAX_RENAMED:
            return None
        is_ancestor = self._repository.is_ancestor
        return self._deleted.get(value) or next(
            (log for old, log in self._deleted.items() if is_ancestor(old, value)), None
        )

    def _still_readable(self, log: bytes) -> bytes:
        """`git gc` may have dropped commits since, and would fail on an entry that names one."""
        found = re.finditer(rb"(?m)^([0-9a-f]+) ([0-9a-f]+) .*\n", log)
        entries = [(each[0], {x.decode() for x in each.groups() if x.strip(b"0")}) for each in found]
        present = self._repository.existing({each for _, ids in entries for each in ids}, "commit")
        if self._repository.attempt("rev-list", "--quiet", "--stdin", input=lines(present)).returncode:
            return b""
        return b"".join(line for line, ids in entries if ids <= present)
