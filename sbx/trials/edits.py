"""Telling an attempt's commits apart from the edits that the user had not committed when the trial began."""

import re
from collections.abc import Callable

from sbx.workspace import git, trees
from sbx.workspace.clone import pull
from sbx.workspace.git import Git
from sbx.workspace.work import Work

SUBJECT = "Your uncommitted edits from before `sbx try`"
_MAX_COMMITS = 1000
# A signature would not fit the copy, so it is not among these.
_KEPT_HEADERS = re.compile(rb"(?m)^(?:author|committer|encoding) .*\n")


def set_apart(work: Work, tip: str, subject: str, when: float) -> tuple[str, bool]:
    """A copy of `tip` in which no commit of the agent's has those edits, and whether they are in it at all.

    If the agent changed none of the edited files, they are left out. Otherwise they come first, as a commit
    of their own, and the copy has the very files of `tip`.
    """
    scratch, edits, start, sent = (
        work.scratch,
        work.carried,
        work.source.record.start,
        work.source.record.sent,
    )
    if not edits:
        return tip, False
    history = _history(scratch, start, tip)
    if history is None:  # it does not build on the start, so only its files can be told apart
        tip = pull.commit_as_user(work, trees.tree_of(scratch, tip), start, subject, when)
        history = {tip: [start] if start else []}
    changed = {each: trees.changes(scratch, start, each).keys() & edits.keys() for each in history}

    def without_edits(commit: str) -> str:
        return trees.overlay(scratch, commit, {path: edits[path].old for path in changed.get(commit, ())})

    def with_edits(commit: str) -> str:
        waiting = () if commit == tip else edits.keys() - changed[commit]
        return trees.overlay(scratch, commit, {path: edits[path].new for path in waiting})

    builds_on_them = any(paths & trees.changes(scratch, sent, each).keys() for each, paths in changed.items())
    # Putting back a file that the user deleted would remove a folder that the agent made in its place.
    if not builds_on_them and trees.changes(scratch, tip, without_edits(tip)).keys() <= edits.keys():
        return _copied(scratch, history, tip, start, start, without_edits), False
    own = pull.commit_as_user(work, trees.tree_of(scratch, sent), start, SUBJECT, when)
    return _copied(scratch, history, tip, start, own, with_edits), True


def _history(scratch: Git, start: str | None, tip: str) -> dict[str, list[str]] | None:
    """The parents of each commit that leads from `start` to `tip`, the oldest first."""
    if start and not scratch.is_ancestor(start, tip):
        return None
    how = ["--topo-order", "--reverse", "--parents", *(["--ancestry-path"] if start else [])]
    listed = scratch.limited("rev-list", *how, "--stdin", input=git.revision_range([tip], [start]))
    found = {commit: parents for commit, *parents in map(str.split, listed.decode().splitlines())}
    return found if len(found) <= _MAX_COMMITS else None


def _copied(
    scratch: Git,
    history: dict[str, list[str]],
    tip: str,
    start: str | None,
    onto: str | None,
    tree_for: Callable[[str], str],
) -> str:
    """A commit that needs no change keeps its id, and one that held only the user's edits is dropped."""
    copies = {start: onto}
    for commit, before in history.items():
        tree, own_tree = tree_for(commit), trees.tree_of(scratch, commit)
        moved = [copies.get(each, each) for each in before] or [onto]
        parents = list(dict.fromkeys(filter(None, moved)))
        is_empty = len(before) == 1 and own_tree == trees.tree_of(scratch, before[0])
        if (tree, parents) == (own_tree, before):
            copies[commit] = commit
        elif len(parents) == 1 and tree == trees.tree_of(scratch, parents[0]) and not is_empty:
            copies[commit] = parents[0]
        else:
            head, _, message = scratch.limited("cat-file", "commit", commit).partition(b"\n\n")
            links = "".join([f"tree {tree}\n", *(f"parent {each}\n" for each in parents)]).encode()
            content = b"".join([links, *_KEPT_HEADERS.findall(head + b"\n"), b"\n", message])
            copies[commit] = scratch.line("hash-object", "-w", "-t", "commit", "--stdin", input=content)
    return copies[tip] or tip
