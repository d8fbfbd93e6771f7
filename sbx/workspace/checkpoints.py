"""A project's checkpoints. They are outside every guest's reach, and outlive its sandboxes.

Each lists the version of every file. A file's content is stored once, under its digest.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from sbx.errors import SbxError
from sbx.state import files, paths
from sbx.state.files import Document
from sbx.tree import versions
from sbx.tree.versions import Item

MAX_AGE = 14 * 86400
# Old ones go in batches, since finding unused content reads all the others.
_KEPT, _MOST = 10, 15


class Heading(Document, kw_only=True):
    number: int = 0
    time: float = 0
    project: bytes = b""
    before: Literal["run", "undo"] = "run"
    sandbox: str = ""


class Checkpoint(Heading, kw_only=True):
    files: dict[bytes, str] = {}
    # Files and folders that were there but are not in it. An undo never touches them.
    left_out: list[bytes] = []

    def versions(self) -> dict[str, str]:
        return {os.fsdecode(path): version for path, version in self.files.items()}


def top() -> Path:
    return paths.data_dir() / "checkpoints"


class Store:
    def __init__(self, project: str) -> None:
        self.project = project
        self.folder = top() / hashlib.sha256(os.fsencode(project)).hexdigest()[:16]
        self.contents = self.folder / "contents"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        paths.private(self.contents)
        with files.locked(self.folder / "lock"):
            yield

    def follow(self, project: str) -> None:
        """For a project that was moved. Checkpoints that were taken in the new place win."""
        if self.numbers() and not (new := Store(project)).folder.exists():
            with self.locked():
                self.folder.rename(new.folder)

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.json"

    def numbers(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("[0-9]*.json") if path.stem.isdigit())

    def headings(self) -> Iterator[Heading]:
        """The newest first."""
        return (Heading.load(self._path(number)) for number in reversed(self.numbers()))

    def load(self, number: int) -> Checkpoint:
        return Checkpoint.load(self._path(number))

    def add(self, new: Checkpoint) -> Checkpoint:
        """It replaces the latest if the files are the same, so that idle runs push out no history."""
        numbers = self.numbers()
        new.number, new.time, new.project = (
            max(numbers, default=0) + 1,
            time.time(),
            os.fsencode(self.project),
        )
        for number in numbers[-1:]:
            with contextlib.suppress(SbxError):
                old = self.load(number)
                new.number = number if (old.files, old.before) == (new.files, new.before) else new.number
        new.save(self._path(new.number))
        return new

    def missing(self) -> list[str]:
        """The working files of the latest checkpoint that are gone."""
        found = (each for number in self.numbers()[-1:] for each in self.load(number).versions().items())
        working = (
            path for path, version in found if version != versions.FOLDER and not versions.in_git(path)
        )
        return sorted(path for path in working if not os.path.lexists(f"{self.project}/{path}"))

    def expire(self) -> None:
        numbers = self.numbers()
        surplus = numbers[:-_KEPT] if len(numbers) > _MOST else []
        old = [each for each in numbers[:-1] if self._path(each).stat().st_mtime < time.time() - MAX_AGE]
        for number in {*surplus, *old}:
            self._path(number).unlink()
        if surplus or old:
            self.drop_unused()

    def drop_unused(self) -> None:
        with contextlib.suppress(SbxError):  # one that cannot be read may need any of them
            used = {
                self.content(version).name
                for each in self.numbers()
                for version in self.load(each).files.values()
            }
            for path in self.contents.iterdir():
                if path.name not in used:
                    path.unlink()

    def content(self, version: str) -> Path:
        return self.contents / version.rpartition(":")[2]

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
