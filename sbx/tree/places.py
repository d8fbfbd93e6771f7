"""What holds in each folder of a tree: which ignore rules apply, and which repository it is part of."""

import copy
import os
import stat
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from sbx.tree import ignoring, nofollow
from sbx.tree.git_values import common_dir, git_dir_of
from sbx.tree.reading import Reader


class Place(NamedTuple):
    # The folder of the nearest repository, or the top.
    repository: str = ""
    # The rules in force, the strongest first, each with the length of its folder's path and slash.
    rules: tuple[tuple[int, ignoring.Rules], ...] = ()
    is_ignored: bool = False
    # Whether it is in a linked worktree, which is a project of its own.
    is_worktree: bool = False


class Places:
    def __init__(
        self, folder: Reader, own_names: Iterable[str], ignore: str, tracked: Container[str]
    ) -> None:
        """`own_names` count as ignored everywhere.

        `ignore` has the weakest rules, as the user's global ones.
        """
        self._folder, self._tracked = folder, tracked
        self._own_names, self._weakest = set(own_names), ignoring.parse(ignore)
        self._places: dict[str, Place] = {}
        # By folder, the git folder of each repository that has been seen.
        self.repositories: dict[str, str] = {}
        # The git folders of linked worktrees that are part of the project, as a task's submodules are.
        self.submodules: set[str] = set()
        self._supposed: dict[str, str] = {}
        self._incomplete: dict[str, str] = {}
        # Takes a folder and the text of its .gitignore, whenever that is read.
        self.on_rules: Callable[[str, str], None] = lambda folder, text: None
        # Takes a repository's folder and its info/exclude, and gives the rules that its settings name.
        self.excluded_in: Callable[[str, str], str] = lambda folder, exclude: ""

    def forget(self) -> None:
        self._places.clear()

    def supposing(self, folder: str, text: str) -> "Places":
        """The same, if a folder's .gitignore said this."""
        other = copy.copy(self)
        other._places, other.repositories, other._supposed = {}, dict(self.repositories), {folder: text}
        other.on_rules = lambda folder, text: None
        return other

    def newly_complete(self) -> list[str]:
        """The folders whose `.git` has become a repository.

        Git makes that folder first, and it is not watched.
        """
        found = [each for each, git_dir in self._incomplete.items() if os.path.lexists(f"{git_dir}/HEAD")]
        for each in found:
            del self._incomplete[each]
        return found

    def is_ignored(self, path: str, is_folder: bool) -> bool:
        """By the rules alone. Git does not ignore what it tracks."""
        folder, _, name = path.rpartition("/")
        place = self._places.get(folder) or self.of(folder)
        if place.is_ignored or name in self._own_names:
            return True
        for start, rules in place.rules:
            if (verdict := rules.verdict(path[start:], is_folder)) is not None:
                return verdict
        return False

    def is_ignored_outside(self, path: str, is_folder: bool) -> bool:
        """Whether the rules would ignore it, had nobody run `git init` in a folder above it."""
        nested = (each for each in nofollow.parents(path) if each in self.repositories)
        return any(
            rules.covers(path[start:], is_folder)
            for top in nested
            if self.repositories[top] == f"{self._folder.top}/{top}/.git" and not self.is_ignored(top, True)
            for start, rules in self.of(os.path.dirname(top)).rules
        )

    def stays_ignored(self, old: str, new: str, inside: str, is_folder: bool) -> bool:
        """Whether an entry of a folder is ignored once that has been moved, with the rules in it."""
        for start, rules in self.of(os.path.dirname(path := f"{old}/{inside}")).rules:
            if start > len(old) and (verdict := rules.verdict(path[start:], is_folder)) is not None:
                return verdict
        return self.is_ignored(f"{new}/{inside}", is_folder)

    def in_worktree(self, path: str, is_folder: bool) -> bool:
        return self.of(path if is_folder else path.rpartition("/")[0]).is_worktree

    def of(self, folder: str) -> Place:
        if folder not in self._places:
            for each in ("", *reversed(list(nofollow.parents(folder))), folder):
                if each not in self._places:
                    self._places[each] = self._look(each)
        return self._places[folder]

    def _look(self, folder: str) -> Place:
        place, prefix = Place(rules=((0, self._weakest),)), f"{folder}/" if folder else ""
        self.repositories.pop(folder, None)
        if folder:
            place = self._places[folder.rpartition("/")[0]]._replace(is_ignored=self.is_ignored(folder, True))
        if place.is_worktree:
            return place
        if self._folder.stat(f"{prefix}.git") and (git_dir := git_dir_of(f"{self._folder.top}/{folder}")):
            common = common_dir(git_dir)
            looks_linked = folder and "/worktrees/" in git_dir
            if looks_linked and common == git_dir and not os.path.isdir(f"{git_dir}/objects"):
                common = ""  # a worktree that is being made, or whose repository is gone
            if common and not os.path.lexists(f"{git_dir}/HEAD"):
                self._incomplete[folder] = git_dir
            elif folder and common != git_dir and git_dir not in self.submodules:
                return place._replace(is_worktree=True)
            elif not place.is_ignored or folder in self._tracked:
                self.repositories[folder] = git_dir
                listed = nofollow.read(exclude := os.path.realpath(f"{common}/info/exclude"))
                own = os.fsdecode(listed or b"")
                unread = listed is None and os.path.isfile(exclude)  # it may ignore anything
                texts = "*" if unread else own, self.excluded_in(folder, own)
                rules = *map(ignoring.parse, texts), self._weakest
                place = Place(folder, tuple((len(prefix), each) for each in rules if each.rules))
        if place.is_ignored:
            return place
        text = self._supposed.get(folder, "")
        found = None if folder in self._supposed else self._folder.stat(f"{prefix}.gitignore")
        if found and stat.S_ISREG(found.st_mode):
            content = nofollow.read(f"{self._folder.top}/{prefix}.gitignore")
            if content is None:  # it may ignore anything
                return place._replace(rules=((len(prefix), ignoring.parse("*\n!.gitignore")), *place.rules))
            text = os.fsdecode(content)
        self.on_rules(folder, text)
        return place._replace(rules=((len(prefix), ignoring.parse(text)), *place.rules)) if text else place
