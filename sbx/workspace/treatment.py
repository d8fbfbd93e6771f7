"""What happens to a path of a project. What git sees crosses, and what git ignores stays on its side.

This is the one place that decides. It does no I/O: whoever asks supplies the facts.
"""

import enum
from typing import NamedTuple


class Treatment(enum.Enum):
    SHARED = enum.auto()
    # The host's changes cross. The guest's wait for `sbx approve`.
    GUARDED = enum.auto()
    # The host's changes cross, and the guest's never do.
    READ_ONLY = enum.auto()
    # Likewise, for an agent's ignored instructions. The guest's changes are no more work than other ignored
    # files.
    INSTRUCTIONS = enum.auto()
    # The guest has the form that git stores, such as git-crypt's ciphertext. Its changes stay there.
    STORED = enum.auto()
    # Each side has its own.
    IGNORED = enum.auto()
    SECRET = enum.auto()
    # Likewise, and the guest loses a copy that it got earlier.
    HIDDEN = enum.auto()
    WORKTREE = enum.auto()
    # Git sees the host's file, but only since something other than the user took a rule from it.
    WITHHELD = enum.auto()

    @property
    def reaches_guest(self) -> bool:
        """Whether the guest gets what the host's file holds."""
        return self in (Treatment.SHARED, Treatment.GUARDED, Treatment.READ_ONLY, Treatment.INSTRUCTIONS)


class Facts(NamedTuple):
    # A `--hide` glob matches it, or a hidden link leads to it.
    hidden: bool = False
    # It is named like a secret, is not plainly public, and `show` does not name it.
    secret: bool = False
    tracked: bool = False
    # By git's rules, or as a dependency folder.
    ignored: bool = False
    included: bool = False
    instructions: bool = False
    # It is in a linked worktree inside the project.
    in_worktree: bool = False
    # It has a filter other than LFS, or the user has told git to overlook its edits.
    filtered: bool = False
    # The host has something there that was ignored or hidden, until a rule changed or it was moved.
    was_own: bool = False
    read_only: bool = False
    # The host runs or obeys it unasked.
    runs_on_host: bool = False


def treatment(facts: Facts) -> Treatment:
    is_named = facts.tracked or facts.included
    if facts.hidden:
        return Treatment.HIDDEN
    if facts.in_worktree:
        return Treatment.WORKTREE
    if facts.secret and not facts.tracked:
        return Treatment.SECRET
    if facts.filtered and not facts.included:
        return Treatment.STORED
    if facts.ignored and not is_named:
        return Treatment.INSTRUCTIONS if facts.instructions else Treatment.IGNORED
    if facts.was_own and not is_named:
        return Treatment.WITHHELD
    if facts.read_only:
        return Treatment.READ_ONLY
    return Treatment.GUARDED if facts.runs_on_host else Treatment.SHARED
