"""Telling a task's commits from its target's, though the user amends, rebases and resets that branch."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from sbx.tasks import record
from sbx.tasks.record import Landing, Task
from sbx.tree.git_values import BRANCHES
from sbx.workspace import git
from sbx.workspace.git import Git
from sbx.workspace.trees import HostRepository

# How a reflog's entry begins if its commit was made on that branch.
_MADE_THERE = ("commit", "cherry-pick", "revert")


def _described(repository: Git, shape: str, tip: str, known: Iterable[str]) -> dict[str, str]:
    """By commit, the oldest first. Empty if git has pruned one of these."""
    how = ("--topo-order", "--reverse", "--no-commit-header", f"--format=%H {shape}", "--stdin")
    listed = repository.attempt("rev-list", *how, input=git.revision_range([tip], list(known))).stdout
    rows = (line.partition(" ") for line in listed.decode(errors="replace").split("\n")[:-1])
    return {commit: about for commit, _, about in rows}


def _marks(repository: Git, tip: str, *known: str) -> dict[str, str]:
    """What a rebase or an amendment leaves alone in each commit."""
    return _described(repository, "%at %<(200,trunc)%ae %<(200,trunc)%s", tip, known)


def landed_as(repository: Git, task: Task, landing: Landing, tip: str) -> str | None:
    """The landing's commit in the history of `tip`, or the user's copy of it. None if it was undone."""
    if repository.is_ancestor(landing.commit, tip):
        return landing.commit
    if not (lost := _marks(repository, landing.commit, tip)):
        return None
    own = _marks(repository, landing.commit, landing.onto) or lost
    gained = _marks(repository, tip, landing.commit)
    for later in task.landings[task.landings.index(landing) + 1 :]:
        for commit in _marks(repository, later.commit, later.onto):
            gained.pop(commit, None)
    # They are counted, since all of a task's commits of uncommitted files look alike.
    missing = Counter(lost.values()) - Counter(gained.values())
    if missing.keys() & own.values():
        return None
    last = lost[landing.commit]
    copies = [commit for commit, mark in gained.items() if mark == last]
    return copies[list(lost.values()).count(last) - 1]


def landings_in(repository: Git, task: Task, onto: str, tip: str) -> list[Landing]:
    """Those that `onto` has, without those whose commits in the task were rewritten, and then pruned.

    Each names its commit as the task's `tip` has it, or else as `onto` does.
    """
    has = repository.is_ancestor
    return [
        each if has(each.commit, tip) else replace(each, commit=commit)
        for each in task.landings
        if has(each.head, each.work) and (commit := landed_as(repository, task, each, onto))
    ]


def taken_in(source: HostRepository, task: Task, target: str, tip: str, known: list[str]) -> list[str]:
    """The commits that the task got from its target, and that are no longer there.

    One that builds on a commit of the task's own is left out, or that one would not land either.
    """
    parents = _described(source.scratch, "%P", tip, known)
    log = source.real.maybe("log", "-g", "--no-show-signature", "--format=%H %gs", BRANCHES + target, "--")
    entries = (line.partition(" ") for line in (log or "").split("\n"))
    foreign = {commit for commit, _, why in entries if why.startswith(_MADE_THERE)}
    for other in record.everyone(task.project):
        for each in other.landings if other.name != task.name else ():
            if each.target == target and each.commit in parents:
                foreign.update(_described(source.scratch, "%P", each.commit, [each.onto]))
    found: set[str] = set()
    for commit, above in parents.items():
        if commit in foreign and parents.keys() & above.split() <= found:
            found.add(commit)
    return sorted(found)
