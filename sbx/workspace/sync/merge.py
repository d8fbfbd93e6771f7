"""Merging three ways: the host's version, the guest's, and the last one that they agreed on.

If both changed a path, the host's version keeps the name and the guest's is kept beside it. A change wins
over a deletion, and a folder over a file.

Refs, HEAD and staged entries are merged by value. No commit is ever dropped: where the host's value wins, the
guest's goes to a conflict branch. A side's current branch changes only together with its index.

Nothing here does I/O: the caller supplies the facts.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sbx.tree import versions
from sbx.tree.git_values import (
    BRANCHES,
    HEAD,
    SHARED,
    SYMBOLIC,
    Checkout,
    Entries,
    State,
    Update,
    blobs_in,
    branch_of,
    checkout_of,
    clash,
    commit_of,
)
from sbx.tree.versions import ABSENT, is_folder
from sbx.workspace.sync.scope import Scope

# The order of a round. Deletions come after what replaces them.
FOLDERS, FILES, DELETIONS, OVER_FOLDERS = range(4)


class Step(NamedTuple):
    host: str
    guest: str
    host_wins: bool
    # Whether the other version needs a conflict copy.
    keeps_both: bool = False

    @property
    def winner(self) -> str:
        return self.host if self.host_wins else self.guest

    @property
    def phase(self) -> int:
        if is_folder(self.winner) or self.winner == ABSENT:
            return DELETIONS if self.winner == ABSENT else FOLDERS
        return OVER_FOLDERS if is_folder(self.host) or is_folder(self.guest) else FILES


def merge(base: str, host: str, guest: str, doubted: bool, keeps_folder: bool) -> Step:
    """`host` and `guest` differ.

    `doubted`: what looks like the guest's edit or deletion may be a write that it lost in a crash.
    `keeps_folder`: something in the folder of this name has to stay.
    """
    if is_folder(host) != is_folder(guest) and keeps_folder:
        return Step(host, guest, host_wins=is_folder(host), keeps_both=ABSENT not in (host, guest))
    if base == "folder":  # format 1 stored no permissions, so having some is no change
        base = next(filter(is_folder, (guest, host)), base)
    if guest == base:
        return Step(host, guest, host_wins=True)
    if host == ABSENT or (host == base and not doubted):
        return Step(host, guest, host_wins=False)
    adds_nothing = guest == ABSENT or versions.is_empty(guest) or versions.same_bytes(host, guest)
    if adds_nothing or (is_folder(host) and is_folder(guest)):
        return Step(host, guest, host_wins=True)
    return Step(host, guest, host_wins=not is_folder(guest), keeps_both=True)


_IN_WORKTREE = "another worktree in the sandbox has it checked out"


class Waiting(NamedTuple):
    """Why a path or a ref differs between the two sides."""

    # Empty if that goes without saying.
    why: str
    # Whether the guest has the only copy.
    unsaved: bool = False
    # Whether time alone may end it.
    passing: bool = False


@dataclasses.dataclass
class Plan:
    base: State
    host: State
    guest: State
    # False after a crash, or if the guest's repository was replaced. It can then only add to the host's.
    trusted: bool
    is_ancestor: Callable[[str, str], bool]
    # The entries that changed from one commit to another, and whether a path's working file is as an entry.
    changed: Callable[[str, str], Entries]
    is_on_disk: Callable[[str, str], bool]
    # Why the host cannot have each of these objects of the guest's.
    refused: Mapping[str, str]
    read_only: bool
    scope: Scope = dataclasses.field(default_factory=Scope)

    def __post_init__(self) -> None:
        # The value that each ref is to have on both sides. Those that have it already are among them.
        self.refs: dict[str, str] = {}
        # By ref, the one that takes the guest's value. HEAD is among them if that was detached.
        self.diverted: dict[str, str] = {}
        self.waiting: dict[str, Waiting] = {}
        self.checkout: Checkout | None = None
        sides = self.base, self.host, self.guest
        names = {name for each in sides for name in each.refs if name.startswith(SHARED)}
        for name in sorted(names - {*self.host.broken, *self.guest.broken}):
            values = tuple(each.refs.get(name, "") for each in sides)
            if not any(each.startswith(SYMBOLIC) for each in values) and name not in self.diverted.values():
                self._merge(name, *values)
        self._avoid_clashes()
        if why := self._why_checkout_waits():
            self._hold_checkout(why)
        else:
            self._merge_checkout()

    def _merge(self, name: str, base: str, host: str, guest: str) -> None:
        may_delete, may_change = self.trusted and self.scope.may_delete(name), self.scope.may_change(name)
        is_no_news = guest in (host, base) or (not guest and (host != base or not may_delete))
        is_no_news |= not (may_change or name.startswith(BRANCHES))
        if is_no_news or self._is_discarded(name, guest):
            self.refs[name] = host
        elif self.read_only or guest in self.refused:
            why = "git is read-only" if self.read_only else self.refused[guest]
            self.waiting[name] = Waiting(why, bool(guest))
        elif may_change and name not in self.host.elsewhere and self._guest_wins(name, base, host, guest):
            self.refs[name] = guest
        else:
            self.refs[name] = host
            if guest and not (host and not name.startswith("refs/tags/") and self.is_ancestor(guest, host)):
                self.divert(name, guest)

    def _is_discarded(self, name: str, value: str) -> bool:
        """Whether the user, or an undo, has deleted the conflict branch on which this value was waiting."""
        stem = self.scope.stem(name)
        return any(
            tip == value and each not in self.host.refs and versions.conflict_origin(each) == stem
            for each, tip in self.base.refs.items()
        )

    def _guest_wins(self, name: str, base: str, host: str, guest: str) -> bool:
        if not host or (host == base and self.trusted):
            return True
        # The guest has built on the host's commits, and the user has not taken any back.
        is_built_on = not name.startswith("refs/tags/") and self.is_ancestor(host, guest)
        return is_built_on and (not base or self.is_ancestor(base, host))

    def divert(self, name: str, value: str) -> str:
        """An earlier conflict branch that the value builds on is used again, so that they do not pile up."""
        host, guest = self.host, self.guest
        stem = self.scope.stem(f"{BRANCHES}detached" if name == HEAD else name)
        if self.scope.task and not self.scope.may_change(name) and self._can_take(stem, name, value):
            self.diverted[name], self.refs[stem] = stem, value
            return stem
        if any(stem.startswith(f"{each}/") for each in host.refs):
            stem = "/".join([*stem.split("/")[:2], "-".join(stem.split("/")[2:])])
        earlier = (
            each
            for each, tip in host.refs.items()
            if versions.conflict_origin(each) == stem
            and each not in (*host.elsewhere, branch_of(host.refs[HEAD]))
            and all(
                had == value or (stem.startswith(BRANCHES) and self.is_ancestor(had, value))
                for had in {tip, guest.refs.get(each, tip)}
            )
        )
        copy = self.diverted[name] = next(earlier, None) or versions.conflict_name(stem)
        self.refs[copy] = value
        return copy

    def _can_take(self, branch: str, name: str, value: str) -> bool:
        """Whether the branch can get the guest's value of `name`, and lose nothing by it."""
        sides = self.host, self.guest
        current = [branch_of(side.refs[HEAD]) for side in sides]
        may_move = branch not in current or current[1] == name
        tips = {side.refs.get(branch, value) for side in sides} - {value}
        is_used = branch in (*self.host.elsewhere, *self.guest.elsewhere, *self.diverted.values())
        return not is_used and all(may_move and self.is_ancestor(each, value) for each in tips)

    def _avoid_clashes(self) -> None:
        host = self.host.refs
        for name in [name for name, value in self.refs.items() if value and name not in host]:
            if any(clash(name, each) and self.refs.get(each, True) for each in host):
                self.divert(name, self.refs[name])
                self.refs[name] = ""

    def _why_checkout_waits(self) -> str | None:
        base, host, guest = self.base, self.host, self.guest
        for side, state in (("on the host", host), ("in the sandbox", guest)):
            if state.busy:
                return f"{side}, {state.busy}"
            if (branch := branch_of(state.refs[HEAD])) in state.broken:
                return f"{side}, git cannot read its branch"
            is_alias = state.refs.get(branch or "", "").startswith(SYMBOLIC)
            if branch and (is_alias or not branch.startswith(BRANCHES)):
                return f"{side}, it names no ordinary branch"
            if branch in self.waiting:
                return self.waiting[branch].why
        if self.read_only and self.trusted and guest.refs[HEAD] not in (base.refs.get(HEAD), host.refs[HEAD]):
            return "git is read-only"
        needed = guest.refs[HEAD], *blobs_in(guest.staged.values())
        return next((self.refused[each] for each in needed if each in self.refused), None)

    def _hold_checkout(self, why: str) -> None:
        base, host, guest = self.base, self.host, self.guest
        for side in (host, guest):
            name = branch_of(side.refs[HEAD]) or ""
            if name in self.refs and self.refs[name] != side.refs.get(name, ""):
                self._hold(name, why)
        # During a rebase HEAD is detached, and the branch must stay for its end.
        for name in [name for name in self.diverted if host.busy and name in host.elsewhere]:
            self._hold(name, why)
        is_news = guest.refs[HEAD] not in (base.refs.get(HEAD), host.refs[HEAD])
        self.waiting[HEAD] = Waiting(why, is_news and (bool(guest.busy) or not branch_of(guest.refs[HEAD])))

    def _hold(self, name: str, why: str) -> None:
        base, host, guest = (each.refs.get(name, "") for each in (self.base, self.host, self.guest))
        self.refs.pop(name, None)
        self.refs.pop(self.diverted.pop(name, ""), None)
        self.waiting[name] = Waiting(why, guest not in (base, host, ""))

    def _merge_checkout(self) -> None:
        base, host, guest = self.base, self.host, self.guest
        ours, theirs = host.refs[HEAD], guest.refs[HEAD]
        follows = self.trusted and ours == base.refs.get(HEAD) and not self.read_only
        head = theirs if follows else ours
        branch = branch_of(head)
        is_barred = bool(branch and not self.scope.may_change(branch))
        # The user may have checked out a branch here that is not this guest's. Its first commit leaves it.
        moves = head != ours or (follows and is_barred and branch in self.diverted)
        if moves and branch and (is_barred or branch in host.elsewhere or branch in self.diverted):
            if value := guest.refs.get(branch):
                branch = self.diverted.get(branch) or self.divert(branch, value)
            head = SYMBOLIC + branch if value else ours
        elif theirs not in (head, base.refs.get(HEAD)) and not branch_of(theirs) and not self.read_only:
            is_named = any(value == theirs for name, value in guest.refs.items() if name != HEAD)
            if not (is_named or (commit_of(host.refs) and self.is_ancestor(theirs, commit_of(host.refs)))):
                self.divert(HEAD, theirs)
        if (branch := branch_of(head)) and self.refs.get(branch) == "" and guest.refs.get(branch):
            head = ours  # the user has deleted or discarded that branch
        commit = head
        if branch := branch_of(head):
            is_in_use = branch in guest.elsewhere and self.refs.get(branch) != guest.refs.get(branch)
            if branch in self.waiting or is_in_use:
                self._hold_checkout(self.waiting[branch].why if branch in self.waiting else _IN_WORKTREE)
                return
            # Only the user takes the last commit from under their own checkout.
            commit = self.refs[branch] = self.refs.get(branch) or host.refs.get(branch, "")
        staged = self._merge_staged() if self.trusted else host.staged
        if self.diverted.get(branch_of(theirs) or "", branch) != branch and head == ours:
            staged = host.staged | staged  # the guest's commit of these is not on this branch
        self.checkout = Checkout(head, commit, self._without_stale(staged, commit))

    def _merge_staged(self) -> Entries:
        """A new entry wins over one that was committed or unstaged.

        Of two new ones the host's wins, unless the working file shows that the guest's is the later.
        """
        base, host, guest = self.base.staged, self.host.staged, self.guest.staged
        merged = {}
        for path in host.keys() | guest.keys():
            before, ours, theirs = base.get(path), host.get(path), guest.get(path)
            entry = theirs if ours == before or (ours is None and theirs != before) else ours
            if theirs is not None and theirs not in (before, entry) and self.is_on_disk(path, theirs):
                entry = theirs
            if entry is not None:
                merged[path] = entry
        return merged

    def _without_stale(self, staged: Entries, commit: str) -> Entries:
        """One side may stage a file just before the other commits a later version. That must not undo it."""
        stale = set[str]()
        for side, other in ((self.host, self.guest), (self.guest, self.host)):
            names = {path for path, entry in staged.items() if other.staged.get(path) != entry}
            if names and commit and (old := commit_of(side.refs)) not in ("", commit):
                later = self.changed(old, commit)
                stale |= {path for path in names & later.keys() if self.is_on_disk(path, later[path])}
        return {path: entry for path, entry in staged.items() if path not in stale}

    def update_for(self, side: State, own: Entries) -> Update:
        """`own` are the staged entries of that side which the plan does not know, since they stay there."""
        refs = {name: (side.refs.get(name, ""), value) for name, value in self.refs.items()}
        changed = {name: pair for name, pair in refs.items() if pair[0] != pair[1]}
        if not self.checkout:
            return Update(changed)
        old, new = checkout_of(side), self.checkout._replace(staged=self.checkout.staged | own)
        return Update(changed, None if old == new else (old, new))
