"""The ignore rules of a repository's other branches and its stash.

A file that was made while one of them was checked out is the user's own, though no sync saw the rule.
"""

import contextlib
import os

from sbx.tree import ignoring
from sbx.tree.git_values import BRANCHES, HEAD, STASH, GitError
from sbx.tree.ignoring import Rules
from sbx.tree.repository import Repository
from sbx.workspace import scan

_MAX_BRANCHES = 20


class OtherRules:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._stamps: tuple[object, object] = (0, 0)
        # By commit and folder, the rules that HEAD's commit lacks.
        self._found: dict[str, dict[str, Rules]] = {}

    def cover(self, path: str, is_folder: bool) -> bool:
        return any(
            path.startswith(prefix) and rules.covers(path[len(prefix) :], is_folder)
            for each in self._found.values()
            for prefix, rules in each.items()
        )

    def refresh(self) -> None:
        """Each commit, checkout and stash rewrites the index."""
        repository = self._repository
        stamps = scan.version(f"{repository.git_dir}/HEAD"), scan.version(repository.index)
        if stamps != self._stamps:
            known, self._stamps = self._found if stamps[0] == self._stamps[0] else {}, stamps
            how = ("--no-merged", HEAD, "--sort=-committerdate", f"--count={_MAX_BRANCHES}")
            with contextlib.suppress(GitError):
                tips = repository.git("for-each-ref", "--format=%(objectname)", *how, BRANCHES, STASH).split()
                self._found = {tip: known[tip] if tip in known else self._read(tip) for tip in tips}

    def _read(self, tip: str) -> dict[str, Rules]:
        how = ("-r", "-z", "--no-renames", "--diff-filter=AM", HEAD, tip, "--", ".gitignore", "*/.gitignore")
        fields, found = self._repository.git("diff-tree", *how).split("\0"), {}
        for about, path in zip(fields[:-1:2], fields[1::2], strict=True):
            ours, theirs = map(self._rules_in, about.split()[2:4])
            added = [line for line in theirs if line not in ours or line.startswith("!")]
            found[path.removesuffix(".gitignore")] = Rules(added)
        return found

    def _rules_in(self, blob: str) -> list[str]:
        return ignoring.rules_in(os.fsdecode(self._repository.attempt("cat-file", "blob", blob).stdout))
