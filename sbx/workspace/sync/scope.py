"""Which of the host's refs a guest may change. Tasks share one repository with the user and with each other.

A task's guest may change its branch `sbx/NAME`, and those named `sbx/NAME+...`. Any other guest may change
all but those. Nothing that a guest says has a part in this.
"""

import glob
import re
from collections.abc import Container
from typing import NamedTuple

from sbx.base import paths
from sbx.tree import nofollow
from sbx.tree.git_values import BRANCHES, HEAD, REMOTES, SYMBOLIC, State, branch_of, follow

_TASKS = f"{BRANCHES}sbx/"


def task_of(ref: str) -> str | None:
    """The task that would own a ref of this name."""
    name = ref.removeprefix(_TASKS)
    return name.partition("+")[0] if name != ref and "/" not in name else None


def tasks_in(common: str) -> frozenset[str]:
    """The names of a repository's tasks. Each has a worktree here, wherever its sandbox is."""
    layout = re.compile(rf"{re.escape(str(paths.worktrees_dir()))}/[^/]+/([^/]+)/")
    entries = glob.glob(f"{glob.escape(common)}/worktrees/*")
    places = (follow(each, nofollow.read(f"{each}/gitdir", 4096) or b"") for each in entries)
    return frozenset(found[1] for found in map(layout.match, places) if found)


class Scope(NamedTuple):
    # The guest's own task, if it has one. Otherwise, all the repository's tasks.
    task: str | None = None
    others: frozenset[str] = frozenset()

    def may_change(self, ref: str) -> bool:
        return task_of(ref) == self.task if self.task else task_of(ref) not in self.others

    def may_delete(self, ref: str) -> bool:
        return self.may_change(ref) and not (self.task and ref == _TASKS + self.task)

    def stem(self, ref: str) -> str:
        """How the name of a branch begins that takes the guest's value of this ref."""
        if not self.task:
            return ref if self.may_change(ref) else ref.replace(_TASKS, f"{BRANCHES}sbx-", 1)
        if self.may_change(ref):
            return ref if "+" in ref else f"{ref}+"
        return f"{_TASKS}{self.task}+{re.sub(r'[^A-Za-z0-9_-]+', '-', ref.removeprefix(BRANCHES))[:80]}"

    def seen_from_host(self, guest: State, known: Container[str]) -> tuple[State, dict[str, str]]:
        """A task's guest keeps its names for the branches that it makes, and keeps its new tags to itself.

        `known` are the refs that the host has or had. Also returns the guest's names, by the host's.
        """
        if not self.task:
            return guest, {}
        names, private = dict[str, str](), set[str]()
        for ref in sorted({*guest.refs, branch_of(guest.refs[HEAD]) or HEAD} - {HEAD}):
            if ref in known or self.may_change(ref) or ref.startswith(REMOTES):
                continue
            if not ref.startswith(BRANCHES):
                private.add(ref)
            elif self.stem(ref) not in guest.refs:
                names.setdefault(self.stem(ref), ref)
        ours = {theirs: name for name, theirs in names.items()}
        refs = {ours.get(ref, ref): value for ref, value in guest.refs.items() if ref not in private}
        refs[HEAD] = renamed(refs[HEAD], ours)
        return guest._replace(refs=refs, elsewhere=[ours.get(each, each) for each in guest.elsewhere]), names


def renamed(head: str, names: dict[str, str]) -> str:
    branch = branch_of(head)
    return SYMBOLIC + names.get(branch, branch) if branch else head
