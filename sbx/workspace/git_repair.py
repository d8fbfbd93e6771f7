"""Bringing back, from a checkpoint, the files of a `.git` that were deleted or damaged.

That only makes git work again. Refs and the index then go back by value, as in any other repository. Files
are put back in place, since moving a `.git` would lift the write protection that a running mount has on it.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from sbx.state import files
from sbx.tree import git_values, nofollow, versions
from sbx.tree.git_values import GitError
from sbx.tree.versions import HeldError
from sbx.workspace.checkpoints import Checkpoint, SavedRepository, Store
from sbx.workspace.contents import Contents
from sbx.workspace.inventory import read_repository
from sbx.workspace.writer import Writer, open_repository

_OBJECT = re.compile(
    r"/objects/([0-9a-f]{2}/[0-9a-f]+|pack/\w+-[0-9a-f]+\.(pack|idx|promisor)|[0-9a-f/]+/[0-9a-f]{64})\Z"
)
# Only the user can have changed these, so they come back only if they are gone.
_SETTINGS = re.compile(
    r"(^|/)\.git(/(modules/.+/)?(config|hooks/.+|info/(exclude|attributes|sparse-checkout)))?\Z"
)


def add_values(store: Store, checkpoint: Checkpoint) -> None:
    """Format 1 has only the files of each `.git`. Git reads the values from a copy of those."""
    found = {path: each for path, each in checkpoint.versions().items() if versions.in_git_dir(path)}
    with files.scratch_folder(store.folder.resolve()) as top:
        for path, version in found.items():
            with contextlib.suppress(OSError):
                target = Path(top, path)
                (target if versions.is_folder(version) else target.parent).mkdir(parents=True, exist_ok=True)
                if versions.is_file(version):
                    copy = os.symlink if _OBJECT.search(path) else shutil.copyfile
                    copy(store.content(version).resolve(), target)
        for place in _places(found):
            if saved := read_repository(top, place):
                checkpoint.repositories[os.fsencode(place)] = saved


def _places(paths: Mapping[str, str]) -> list[str]:
    """The folders that have a `.git`."""
    pairs = map(os.path.split, paths)
    return sorted(place for place, name in pairs if name == ".git" and not versions.in_git_dir(place))


def damage(project: str, then: Checkpoint, end: Checkpoint) -> list[str]:
    """Each `.git` that git cannot read, each `objects` that lacks something needed, and lost settings."""
    new, unknown = end.versions(), set(map(os.fsdecode, end.left_out))
    old = {path: version for path, version in then.versions().items() if versions.in_git_dir(path)}
    differing = [path for path in old if new.get(path) != old[path] and not nofollow.is_within(path, unknown)]
    found = {path for path in differing if path not in new and _SETTINGS.search(path)}
    for name, saved in then.repositories.items():
        place = os.fsdecode(name)
        inside = f"{os.fsdecode(saved.git_dir)}/"
        objects = [path for path in differing if path.startswith(inside) and _OBJECT.search(path)]
        if name not in end.repositories:
            found.add(os.path.join(place, ".git"))
        elif any(path in new or "/lfs/" in path for path in objects) or (
            objects and not _has_objects(project, place, saved)
        ):
            found.add(os.path.join(place, ".git/objects"))
    return sorted(path for path in found if found.isdisjoint(nofollow.parents(path)))


def _ids(saved: SavedRepository) -> set[str]:
    staged = git_values.blobs_in((saved.staged or {}).values())
    return git_values.ids_in(map(os.fsdecode, saved.refs.values())) | staged | saved.stashes.keys()


def _has_objects(project: str, place: str, saved: SavedRepository) -> bool:
    repository = open_repository(project, place)
    return bool(repository and repository.is_whole(_ids(saved)))


class Repair:
    def __init__(self, writer: Writer, contents: Contents, then: Checkpoint) -> None:
        self._writer, self._contents, self._then = writer, contents, then
        self._project = writer.folder.top
        self._files = {path: each for path, each in then.versions().items() if versions.in_git_dir(path)}
        # Why some files could not be put back.
        self.failed: dict[str, str] = {}

    def run(self, damaged: list[str]) -> None:
        for path in damaged:
            place, _, inside = f"/{path}".partition("/.git")
            saved = self._then.repositories.get(os.fsencode(place[1:]))
            if saved and inside in ("", "/objects"):
                self._repository(place[1:], saved)
            else:
                self._put({path}, replacing=False)

    def _repository(self, place: str, saved: SavedRepository) -> None:
        tops = {os.path.join(place, ".git"), os.fsdecode(saved.git_dir)} - {""}
        paths = {path for path in self._files if nofollow.is_within(path, tops)}
        is_anew = self._is_made_anew(place, saved, paths)
        if is_anew:
            self._writer.remove_repository(place)
        was_readable = read_repository(self._project, place)
        self._put(set(filter(_OBJECT.search, paths)), replacing=True)
        self._put(set(filter(_SETTINGS.search, paths)), replacing=False)
        if not was_readable:
            self._put(paths, replacing=False)
            if not read_repository(self._project, place):
                self._put({path for path in paths if not _SETTINGS.search(path)}, replacing=True)
        if is_anew:
            self._writer.note_repository(place)

    def _is_made_anew(self, place: str, saved: SavedRepository, paths: set[str]) -> bool:
        """Whether it has neither the settings nor any object of the old repository."""
        repository, folder = open_repository(self._project, place), self._writer.folder
        if not repository or repository.git_dir != f"{repository.work_tree}/.git":
            return False
        config = os.path.join(place, ".git/config")
        if os.path.isdir(f"{repository.common}/worktrees") or folder.version(config) == self._files.get(
            config
        ):
            return False
        try:
            repository.read()
            return not repository.existing(_ids(saved)) and not any(
                map(folder.stat, filter(_OBJECT.search, paths))
            )
        except GitError:
            return False

    def _put(self, paths: set[str], replacing: bool) -> None:
        """HEAD comes last, so an interrupted repair leaves a repository that still counts as damaged."""
        for path in sorted(paths, key=lambda each: (each.endswith("/HEAD"), each)):
            version, current = self._files[path], self._writer.folder.version(path)
            if current and (not replacing or current == version or versions.is_folder(version)):
                continue
            try:
                with self._contents.opened(path, version) as item:
                    self._writer.repair(item._replace(modified=time.time_ns()), current)
                self.failed.pop(path, None)
            except (HeldError, OSError) as error:
                self.failed[path] = versions.held(error)[1:]
