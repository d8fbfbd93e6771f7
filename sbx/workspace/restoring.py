"""Comparing two checkpoints, so that undo can treat the difference as a turn."""

import contextlib
import os
import re
from collections.abc import Iterable

from sbx.tree import nofollow, versions
from sbx.tree.git_values import BRANCHES, HEAD, GitError
from sbx.tree.versions import ABSENT
from sbx.workspace import git_repair
from sbx.workspace.checkpoints import Checkpoint, SavedRepository
from sbx.workspace.delta import REPOSITORY, Delta, GitChains, rewind
from sbx.workspace.journal import AS_COMMITTED, MADE
from sbx.workspace.writer import open_repository

_SWITCH = re.compile(r"@\{(\d+)\} checkout: moving from (\S+) to (\S+)$", re.MULTILINE)


def difference(project: str, then: Checkpoint, end: Checkpoint, journaled: Delta) -> tuple[Delta, list[str]]:
    """What changed between the two, apart from what is `journaled`.

    Also returns the files of `then` whose later state is not known.
    """
    old, new = then.versions(), end.versions()
    was_out, is_out = (_decoded(each.left_out) for each in (then, end))
    # A linked worktree is a project of its own. It only comes back if it is gone.
    was_out |= _decoded(end.worktrees)
    # Format 1 holds no ignored files, so none of them counts as new.
    ignored = _decoded(end.ignored) if then.format == 1 else set()
    delta, unknown = Delta(damaged=git_repair.damage(project, then, end)), []
    for path in sorted({*old, *new}):
        before, after = old.get(path, ABSENT), new.get(path, ABSENT)
        after = rewind(journaled.files[path], after)[0] if path in journaled.files else after
        if before == "folder":  # format 1 has no mode
            before = after if versions.is_folder(after) else "folder:755"
        if before == after or (after == "folder" and versions.is_folder(before)):
            continue
        if nofollow.is_within(path, was_out) or (not before and nofollow.is_within(path, ignored)):
            continue
        if versions.in_git_dir(path):
            place = path.removesuffix("/.git")
            if not before and not versions.in_git_dir(place):  # the project's own new repository stays
                made = _git_difference(None, end.repositories.get(os.fsencode(place)), {})
                delta.git[place] = made | {REPOSITORY: [("", MADE)]}
        elif nofollow.is_within(path, is_out):
            unknown.append(path)
        else:
            delta.files[path] = [(before, after)]
    for name in then.repositories.keys() & end.repositories.keys():
        place = os.fsdecode(name)
        delta.git[place] = of_repository(project, then, place, end.repositories[name], journaled)
    return delta, unknown


def of_repository(
    project: str, then: Checkpoint, place: str, end: SavedRepository, journaled: Delta
) -> GitChains:
    chains = _git_difference(then.repositories[os.fsencode(place)], end, journaled.git.get(place, {}))
    if any(kind == "ref" and name != HEAD for kind, name in chains):
        for branch in _used_elsewhere(project, place, then.time):
            chains.pop(("ref", branch), None)
    return chains


def _decoded(paths: Iterable[bytes]) -> set[str]:
    return set(map(os.fsdecode, paths))


def _git_difference(
    then: SavedRepository | None, end: SavedRepository | None, journaled: GitChains
) -> GitChains:
    old, new = _values(then), _values(end)
    has_index = all(each.staged is not None for each in (then, end) if each)
    found = {}
    for key in {**old, **new}:
        nothing = AS_COMMITTED if key[0] == "staged" else ""
        before, after = old.get(key, nothing), rewind(journaled.get(key, []), new.get(key, nothing))[0]
        if before != after and (has_index or key[0] != "staged"):
            found[key] = [(before, after)]
    return found


def _values(saved: SavedRepository | None) -> dict[tuple[str, str], str]:
    if not saved:
        return {}
    return (
        {("ref", os.fsdecode(name)): os.fsdecode(value) for name, value in saved.refs.items()}
        | {("staged", os.fsdecode(path)): entry for path, entry in (saved.staged or {}).items()}
        | {("stash", commit): os.fsdecode(message) or "stash" for commit, message in saved.stashes.items()}
    )


def _used_elsewhere(project: str, place: str, since: float) -> set[str]:
    """The branches that another worktree has checked out, or has had since then."""
    if not (repository := open_repository(project, place)):
        return set()
    others = []
    with contextlib.suppress(OSError):
        others = [f"worktrees/{name}" for name in os.listdir(f"{repository.common}/worktrees")]
    if repository.git_dir != repository.common:
        own = nofollow.below(repository.git_dir, repository.common)
        others = ["main-worktree", *(each for each in others if each != own)]
    found = set()
    for other in others:
        said = repository.attempt(
            "log", "-g", "--date=unix", "--format=%gd %gs", f"{other}/HEAD", "--"
        ).stdout
        for time, *names in _SWITCH.findall(os.fsdecode(said)):
            found |= {BRANCHES + name for name in names if int(time) >= int(since)}
    with contextlib.suppress(GitError):
        found.update(repository.read().elsewhere if others else ())
    return found
