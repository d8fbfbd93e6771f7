"""A project's checkpoints. They are outside every guest's reach, and outlive its sandboxes.

Each lists the version of every file, and each repository's values. A file's content is stored once, under its
digest. Format 1 has no such values, no ignored files, and no modes of folders.
"""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar, Literal

import msgspec

from sbx.base import files, paths
from sbx.base.errors import SbxError
from sbx.base.files import Document
from sbx.tree import versions
from sbx.tree.versions import Item

MAX_AGE = 14 * 86400
# Old ones go in batches, since finding unused content reads all the others.
_KEPT, _MOST = 10, 15


class CheckpointInfo(Document, kw_only=True):
    FORMAT: ClassVar[int] = 2

    number: int = 0
    time: float = 0
    project: bytes = b""
    before: Literal["run", "undo"] = "run"
    sandbox: str = ""
    program: str = ""


class SavedRepository(msgspec.Struct):
    """As in `repository.State`. Names are bytes, since they need not be UTF-8."""

    # Relative to the project. Empty if it is outside.
    git_dir: bytes
    refs: dict[bytes, bytes]
    # None if a merge or the like was under way.
    staged: dict[bytes, str] | None
    stashes: dict[str, bytes]


class Checkpoint(CheckpointInfo, kw_only=True):
    files: dict[bytes, str] = {}
    # Files and folders that were there but are not in it. An undo never touches them.
    left_out: list[bytes] = []
    # By the folder that each is in.
    repositories: dict[bytes, SavedRepository] = {}
    # The linked worktrees inside the project, what git ignored, and the sandbox's `--hide` globs.
    worktrees: list[bytes] = []
    ignored: list[bytes] = []
    hide: list[str] = []

    def versions(self) -> dict[str, str]:
        return {os.fsdecode(path): version for path, version in self.files.items()}


def _essence(checkpoint: Checkpoint) -> object:
    """Without the bytes of the index, which `git status` changes."""
    files = {
        path: each for path, each in checkpoint.files.items() if not (b"/" + path).endswith(b"/.git/index")
    }
    return checkpoint.before, files, checkpoint.repositories


def top() -> Path:
    return paths.data_dir() / "checkpoints"


class Store:
    def __init__(self, project: str) -> None:
        self.project = project
        self.folder = top() / hashlib.sha256(os.fsencode(project)).hexdigest()[:16]
        self.contents = self.folder / "contents"
        self.turns = self.folder / "turns"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        paths.private(self.contents)
        with files.locked(self.folder / "lock"):
            yield

    def follow(self, project: str) -> None:
        """For a project that was moved. Turns and checkpoints that were made in the new place win."""
        if self.last_number() and not (new := Store(project)).last_number():
            with self.locked():
                shutil.rmtree(new.folder, ignore_errors=True)
                self.folder.rename(new.folder)

    def path(self, number: int) -> Path:
        return self.folder / f"{number}.json"

    def numbers(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("[0-9]*.json") if path.stem.isdigit())

    def last_number(self) -> int:
        """Of checkpoints and turns, which are numbered together. 0 if there is none."""
        turns = (int(path.stem) for path in self.turns.glob("*.log") if path.stem.isdigit())
        return max([*turns, *self.numbers()], default=0)

    @contextlib.contextmanager
    def numbering(self) -> Iterator[int]:
        """Yields the last number. No other is given out during the block."""
        with files.locked(paths.private(self.turns) / "lock"):
            yield self.last_number()

    def infos(self) -> Iterator[CheckpointInfo]:
        """The newest first."""
        return (CheckpointInfo.load(self.path(number)) for number in reversed(self.numbers()))

    def load(self, number: int) -> Checkpoint:
        return Checkpoint.load(self.path(number))

    def add(self, new: Checkpoint) -> Checkpoint:
        """It replaces the latest if the files are the same, so that idle runs push out no history."""
        new.time, new.project = time.time(), os.fsencode(self.project)
        with self.numbering() as last:
            new.number = last + 1
            with contextlib.suppress(SbxError, FileNotFoundError):
                if _essence(self.load(last)) == _essence(new):
                    new.number = last
            new.save(self.path(new.number))
        return new

    def missing(self) -> list[str]:
        """The working files of the latest checkpoint that are gone."""
        found = (each for number in self.numbers()[-1:] for each in self.load(number).versions().items())
        working = (
            path for path, version in found if not (versions.is_folder(version) or versions.in_git_dir(path))
        )
        return sorted(path for path in working if not os.path.lexists(f"{self.project}/{path}"))

    def expire(self, running: Callable[[], list[float]]) -> None:
        """`running` tells when each running program began. Their checkpoints stay."""
        numbers = self.numbers()
        surplus = numbers[:-_KEPT] if len(numbers) > _MOST else []
        old = [each for each in numbers[:-1] if self.path(each).stat().st_mtime < time.time() - MAX_AGE]
        if not (due := {*surplus, *old}):
            return
        infos = list(self.infos())
        for began in running():
            # One that was replaced by its like has a later time.
            due -= {max((each.number for each in infos if each.time <= began), default=0)}
            due -= {min((each.number for each in infos if each.time > began), default=0)}
        for number in due:
            self.path(number).unlink()
        with contextlib.suppress(SbxError):  # one that cannot be read may need any of them
            kept = map(self.load, self.numbers())
            used = {versions.digest_of(version) for each in kept for version in each.files.values()}
            for path in self.contents.iterdir():
                if path.name not in used:
                    path.unlink()

    def content(self, version: str) -> Path:
        return self.contents / versions.digest_of(version)

    def put(self, item: Item) -> None:
        with files.staging(self.content(item.version)) as draft, draft.open("wb") as file:
            file.writelines(item.chunks())

    @contextlib.contextmanager
    def opened(self, path: str, version: str) -> Iterator[Item]:
        with self.content(version).open("rb") as content:
            item = Item(path, version, content)
            if versions.of(version.partition(":")[0], item.chunks()) != version:
                self.content(version).unlink()  # so that the next checkpoint stores it again
                raise versions.HeldError("its copy is damaged")
            yield item
