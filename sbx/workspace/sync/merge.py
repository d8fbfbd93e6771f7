"""Merging one path three ways: the host's version, the guest's, and the last one that they agreed on.

If both changed, the host's keeps the name and the guest's is kept beside it. A change wins over a deletion,
and a folder over a file. No I/O.
"""

from typing import NamedTuple

from sbx.tree import versions
from sbx.tree.versions import ABSENT, is_folder

# The order of a round. Deletions come after what replaces them.
FOLDERS, FILES, DELETIONS, OVER_FOLDERS = range(4)


class Outcome(NamedTuple):
    host_wins: bool
    # Whether the other version needs a conflict copy.
    keeps_both: bool = False


class Step(NamedTuple):
    host: str
    guest: str
    outcome: Outcome

    @property
    def winner(self) -> str:
        return self.host if self.outcome.host_wins else self.guest

    @property
    def phase(self) -> int:
        if is_folder(self.winner) or self.winner == ABSENT:
            return DELETIONS if self.winner == ABSENT else FOLDERS
        return OVER_FOLDERS if is_folder(self.host) or is_folder(self.guest) else FILES


def merge(base: str, host: str, guest: str, doubted: bool, keeps_folder: bool) -> Outcome:
    """`host` and `guest` differ.

    `doubted`: what looks like the guest's edit or deletion may be a write that it lost in a crash.
    `keeps_folder`: something in the folder of this name has to stay.
    """
    if is_folder(host) != is_folder(guest) and keeps_folder:
        return Outcome(is_folder(host), ABSENT not in (host, guest))
    if base == "folder":  # format 1 stored no permissions, so having some is no change
        base = next(filter(is_folder, (guest, host)), base)
    if guest == base:
        return Outcome(True)
    if host == ABSENT or (host == base and not doubted):
        return Outcome(False)
    if guest == ABSENT or versions.same_bytes(host, guest) or (is_folder(host) and is_folder(guest)):
        return Outcome(True)
    if versions.is_empty(guest):
        return Outcome(True)
    return Outcome(not is_folder(guest), True)
