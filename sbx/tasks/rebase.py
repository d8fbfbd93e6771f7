"""Rebasing a task's commits in a scratch repository, where no hook, filter or merge driver is set up.

The result has no merge commit. Where the task resolved a conflict by merging, the commits from the one that
conflicts up to that merge become one, since only together do they apply.
"""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sbx.base import process
from sbx.base.errors import SbxError
from sbx.tasks.record import Landing
from sbx.workspace import git, trees
from sbx.workspace.git import Git
from sbx.workspace.trees import ConflictError

_MAX_COMMITS, _MAX_COMMIT_SIZE, _MERGE_TIMEOUT = 1000, 1 << 20, 600
_SQUASH = "squash the task's commits, and land it again"
_AUTHOR = re.compile(rb"(?m)^author (.*>).*\n")
_ENCODING = re.compile(rb"(?m)^encoding .*\n")


class _Commit(NamedTuple):
    id: str
    parents: list[str]
    # Whether the target has one with the same patch.
    is_copied: bool


def rebase(
    scratch: Git, tip: str, onto: str, known: Sequence[str], earlier: Sequence[Landing], committer: bytes
) -> str:
    """Put the commits of `tip` that `known` lack on `onto`. Raises ConflictError with the paths.

    `earlier` are the task's landings that `onto` has. What they took is not applied again.
    """
    known = [*known, *(each for landing in earlier for each in (landing.head, landing.commit))]
    last = earlier[-1] if earlier and scratch.is_ancestor(earlier[-1].head, tip) else None
    return _Rebase(scratch, onto, known, last, committer).run(tip)


class _Rebase:
    def __init__(
        self, scratch: Git, onto: str, known: list[str], last: Landing | None, committer: bytes
    ) -> None:
        self._onto, self._known, self._last, self._committer = onto, known, last, committer
        # The working files that the last landing took uncommitted, until a commit of the task changes them.
        taken = trees.changes(scratch, last.head, last.work) if last else {}
        self._taken = {path: change.new for path, change in taken.items()}
        # Git before 2.38 merges only in a work tree. This one gets the attributes, and no other file.
        Path(scratch.git_dir, "info/sparse-checkout").write_text(".gitattributes\n")
        scratch("config", "core.sparseCheckout", "true")
        folder = tempfile.mkdtemp(dir=os.path.dirname(scratch.git_dir))
        who = {f"GIT_{role}_{key}": "sbx" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
        self._git = trees.with_index(scratch, folder).using(None, **who)

    def run(self, tip: str) -> str:
        commits, result, stuck = self._commits(tip), self._onto, list[_Commit]()
        has_merges = any(each.parents[1:] for each in commits)
        for commit in commits:
            is_whole = has_merges and bool(commit.parents[1:] or commit.id == tip)
            if stuck and not is_whole:
                stuck.append(commit)
                continue
            try:
                tree = self._merge_whole(commit.id) if is_whole else self._pick(commit, result, tip)
            except ConflictError:
                if commit.is_copied and not is_whole:
                    continue
                if commit.id == tip or not has_merges:
                    raise
                stuck.append(commit)
                continue
            if tree != self._tree(result) or self._is_marker(commit):
                result = self._write(tree, result, [*stuck, commit])
            stuck = []
        if self._last and not commits and not self._has_landing(tip):
            # It has only dropped uncommitted files that landed.
            tree = self._merge([self._last.work], result, tip)
            if tree != self._tree(result):
                who = os.fsdecode(self._committer).partition(">")[0].split(" <")
                return trees.commit(self._git, tree, result, "Take back changes that the task dropped", who)
        return result

    def _commits(self, tip: str) -> list[_Commit]:
        """The oldest first."""
        how = ("--topo-order", "--reverse", "--parents", f"--max-count={_MAX_COMMITS + 1}", "--stdin")
        listed = self._git.line("rev-list", *how, input=git.revision_range([tip], [self._onto, *self._known]))
        rows = [line.split() for line in listed.splitlines()]
        if len(rows) > _MAX_COMMITS:
            raise SbxError(f"the task has more than {_MAX_COMMITS:,} commits", _SQUASH)
        ids = git.joined((row[0] for row in rows), "\n")
        sizes = self._git("cat-file", "--batch-check=%(objectsize)", input=ids).split()
        if any(int(size) > _MAX_COMMIT_SIZE for size in sizes):
            raise SbxError("a commit of the task has a message of more than 1M", _SQUASH)
        # This refuses a few small trees that expand to more files than the merges could hold.
        self._git.limited("diff-tree", "--stdin", "-r", "-m", "--root", "--no-renames", input=ids)
        landed = [f"^{self._last.commit}"] if self._last else []
        marked = self._git.maybe("rev-list", "--cherry", f"{self._onto}...{tip}", *landed) or ""
        copied = {line[1:] for line in marked.split() if line.startswith("=")}
        return [_Commit(ident, parents, ident in copied) for ident, *parents in rows]

    def _tree(self, commit: str | None) -> str:
        return trees.tree_of(self._git, commit)

    def _is_marker(self, commit: _Commit) -> bool:
        """Whether it was empty from the start, and so on purpose."""
        is_plain = len(commit.parents) == 1 and not commit.is_copied
        return is_plain and self._tree(commit.id) == self._tree(commit.parents[0])

    def _has_landing(self, commit: str) -> bool:
        return bool(self._last and self._git.is_ancestor(self._last.commit, commit))

    def _pick(self, commit: _Commit, result: str, tip: str) -> str:
        base = self._tree(next(iter(commit.parents), None))
        if self._taken and not self._has_landing(commit.id):
            paths = self._taken if commit.id == tip else trees.changes(self._git, base, commit.id)
            landed = {path: self._taken.pop(path) for path in self._taken.keys() & paths}
            base = trees.overlay(self._git, base, landed)
        if base == self._tree(result):
            return self._tree(commit.id)
        return self._merge([trees.commit(self._git, base, None, "base")], result, commit.id)

    def _merge_whole(self, commit: str) -> str:
        """All of the task up to this commit, in one merge with the target."""
        bases = (self._git.maybe("merge-base", "--all", commit, self._onto, *self._known) or "").split()
        if self._last and not self._has_landing(commit):
            bases.append(self._last.work)
        return self._merge(bases, self._onto, commit)

    def _merge(self, bases: Sequence[str], ours: str, theirs: str) -> str:
        """Git takes the bases from history, so each side gets a commit that has just those as parents."""
        parents = [word for each in bases for word in ("-p", each)]
        ours, theirs = (
            self._git.line("commit-tree", f"{commit}^{{tree}}", *parents, "-m", side)
            for side, commit in (("ours", ours), ("theirs", theirs))
        )
        self._git("reset", "-q", "--hard", ours)
        how = ("-q", "--no-commit", "--no-ff", "--allow-unrelated-histories")
        done = self._git.attempt("merge", *how, theirs, timeout=_MERGE_TIMEOUT)
        if unmerged := git.parse_index(self._git("ls-files", "-z", "--unmerged")):
            raise ConflictError(*sorted({each.path.removesuffix(f"~{theirs}") for each in unmerged}))
        if done.returncode:
            raise process.failure("`git merge`", done.stderr or done.stdout, "rebase the task by hand")
        return self._git.line("write-tree", "--missing-ok")

    def _write(self, tree: str, parent: str, commits: Sequence[_Commit]) -> str:
        first = commits[0]
        if len(commits) == 1 and first.parents == [parent] and tree == self._tree(first.id):
            return first.id
        own = [each for each in commits if not each.parents[1:]] or commits
        parts = [self._git("cat-file", "commit", each.id).partition(b"\n\n") for each in own]
        headers = [header + b"\n" for header, _, _ in parts]
        authors = [found for header in headers if (found := _AUTHOR.search(header))]
        if len(authors) < len(headers):
            raise SbxError("a commit of the task names no author", _SQUASH)
        others = list(dict.fromkeys(each[1] for each in authors))[1:]
        trailers = [b"".join(b"Co-authored-by: %s\n" % each for each in others)] if others else []
        content = [
            f"tree {tree}\nparent {parent}\n".encode(),
            authors[0][0],
            b"committer %s\n" % self._committer,
            *_ENCODING.findall(headers[0])[:1],
            b"\n",
            b"\n".join([*(message for _, _, message in parts), *trailers]),
        ]
        return self._git.line("hash-object", "-w", "-t", "commit", "--stdin", input=b"".join(content))
