"""What keeps a file the host's own after the rule that said so is gone.

A guest can edit a .gitignore and move a folder, and git rewrites ignore rules at each checkout. None of that
may hand over a file that was ignored or hidden. It is stored for the project, so it binds later sandboxes
too.
"""

import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from sbx.base import paths
from sbx.base.files import NamesDocument
from sbx.tree import ignoring, nofollow
from sbx.tree.versions import HeldError

# For a rule that also covers files which are yet to be made.
FOR_GOOD = 2**63 - 1
_MAX_DROPPED = 5000

Author = Literal["user", "git", "guest"]


class IgnoreFile(msgspec.Struct):
    # Its rules, as they were last seen.
    lines: list[str] = []
    # Those that a guest added.
    guests: list[str] = []
    # The rules that went without the user's doing. Each still covers what was made by this time, in ns.
    dropped: dict[str, int] = {}


class OwnFiles(NamesDocument, kw_only=True):
    # By the folder that each .gitignore is in.
    ignore_files: dict[str, IgnoreFile] = {}
    # Paths that no rule covers any more.
    pinned: set[str] = set()
    # By path, the identity of each hidden file and hidden or ignored folder, to know it after a move.
    hidden: dict[str, str] = {}
    # Files that have used a filter, such as git-crypt's.
    filtered: set[str] = set()
    # Ignored or secret names that a guest had git track. The user's edits to them cross only once staged.
    planted: set[str] = set()
    # Files that were marked skip-worktree when git ceased to track them. The mark returns with the entry.
    skipped: set[str] = set()

    def drop_rules(self, folder: str, rules: list[str], until: int) -> None:
        dropped = self.ignore_files.setdefault(folder, IgnoreFile()).dropped
        dropped |= {line: max(dropped.get(line, 0), until) for line in rules if not line.startswith("!")}

    def dropped_matches(self, path: str, is_folder: bool) -> Iterator[tuple[str, int]]:
        """Of each dropped rule over a path: what it matches, such as a folder above, and its time."""
        for folder in (*nofollow.parents(path), ""):
            known, start = self.ignore_files.get(folder), len(folder) + bool(folder)
            for rule, until in known.dropped.items() if known else ():
                if (top := ignoring.parse(rule).top_match(path[start:], is_folder)) is not None:
                    yield path[:start] + top, until

    def note_rules(self, folder: str, text: str, author: Author) -> None:
        """A folder's .gitignore now says this, or is about to."""
        known = self.ignore_files.setdefault(folder, IgnoreFile())
        old, new = known.lines, ignoring.rules_in(text)
        gone = [line for line in old if not line.startswith("!") and line not in new]
        dropped, now = dict(known.dropped), time.time_ns()
        if author == "user":
            dropped = {line: until for line, until in dropped.items() if line not in gone}
            freed, prefix = ignoring.Rules(gone), f"{folder}/" if folder else ""
            inside = (path for path in self.pinned if path.startswith(prefix))
            self.pinned -= {path for path in inside if freed.covers(path.removeprefix(prefix), True)}
        else:
            for line in (*gone, *_new_exceptions(old, new)):
                is_users = author == "guest" and line not in known.guests
                dropped[line] = max(dropped.get(line, 0), FOR_GOOD if is_users else now)
        if author == "guest" and len(dropped) > _MAX_DROPPED:
            raise HeldError(f"it would take back more than {_MAX_DROPPED:,} ignore rules")
        added = set(new).difference(old, known.dropped) if author == "guest" else set()
        known.guests = sorted(added.union(known.guests).intersection(new))
        known.lines, known.dropped = new, dropped
        if not (new or dropped):
            del self.ignore_files[folder]


def _new_exceptions(old: list[str], new: list[str]) -> list[str]:
    """The patterns of the `!` rules that are new, or that now come after a rule which overruled them."""
    before, after = ({line: at for at, line in enumerate(each)} for each in (old, new))
    return [
        line[1:]
        for line, at in after.items()
        if line.startswith("!")
        and (line not in before or any(after.get(each, at) < at for each in old[before[line] :]))
    ]


def place(project: str) -> Path:
    name = hashlib.sha256(os.fsencode(project)).hexdigest()[:16]
    return paths.private(paths.data_dir() / "own-files") / f"{name}.json"
