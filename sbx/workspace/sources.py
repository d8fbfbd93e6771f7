"""One of a project's repositories on the host, opened beside a scratch repository."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from sbx.errors import SbxError
from sbx.workspace import git
from sbx.workspace.git import Git
from sbx.workspace.record import Repository


class Owner(Protocol):
    """A sandbox, or whatever else keeps objects of a project."""

    project: str

    @property
    def folder(self) -> Path: ...


def kept_dir(sandbox: Owner) -> Path:
    """Git objects that the sandbox's record refers to, stored outside the user's repositories."""
    return sandbox.folder / "kept"


class HostRepository:
    def __init__(self, record: Repository, real: Git, scratch: Git, kept: Path) -> None:
        self.record, self.real, self.scratch, self._kept = record, real, scratch, kept
        self.common_dir = git.common_dir(real.git_dir)
        self.head = real.resolve("HEAD")
        self.partial = git.is_partial(self.common_dir)
        self.refs = self._refs()
        moved = {
            name: tip for name, tip in record.pulling.items() if self.refs.get(f"refs/heads/{name}") == tip
        }
        record.pulled, record.pulling = record.pulled | moved, {}

    def _refs(self) -> dict[str, str]:
        """Stashes are left out, since they may hold ignored files."""
        shape = "--format=%(objectname) %(refname) %(symref)"
        listing = os.fsdecode(self.real("for-each-ref", shape, "refs/heads", "refs/tags", "refs/remotes"))
        lines = (line.split(" ") for line in listing.split("\n")[:-1])
        return {name: tip for tip, name, leads_to in lines if not leads_to}

    @property
    def tips(self) -> list[str]:
        return sorted({*self.refs.values(), *filter(None, [self.head])})

    def known_commits(self) -> list[str]:
        """Pulled commits count even if their branch is gone, since the user chose to delete it."""
        return self.tips + self.existing([self.record.start, *self.record.pulled.values()])

    def inside(self, path: str) -> str:
        """A path of this repository, from the top of the project."""
        return os.path.join(self.record.path, path)

    def existing(self, objects: Iterable[str | None]) -> list[str]:
        asked = git.joined(sorted({each for each in objects if each}), "\n")
        answer = self.real("cat-file", "--batch-check=%(objectname)", input=asked).decode()
        return [line for line in answer.splitlines() if " " not in line]

    def pack(self, base: str, wanted: Iterable[str], known: Iterable[str] = ()) -> None:
        """Write a pack and its index, with names that begin with `base`."""
        missing = "--missing=allow-any" if self.partial else "--missing=error"
        args = ("pack-objects", "-q", "--revs", "--non-empty", "--delta-base-offset", missing, base)
        self.scratch(*args, input=git.revision_range(wanted, known))

    def keep(self, commit: str) -> None:
        self.pack(f"{self._kept}/pack/pack", [commit], self.tips)


@contextlib.contextmanager
def opened(sandbox: Owner, record: Repository) -> Iterator[HostRepository]:
    work_tree = os.path.join(sandbox.project, record.path).rstrip("/")
    for place in (work_tree, f"{record.git_dir}/HEAD"):
        if not os.path.lexists(place) or os.path.realpath(os.path.dirname(place)) != os.path.dirname(place):
            raise SbxError(f"{place} is gone", "put it back; `sbx cp :PATH DEST` copies files out meanwhile")
    kept = kept_dir(sandbox) / record.key
    (kept / "pack").mkdir(parents=True, exist_ok=True)
    real = Git(record.git_dir, work_tree)
    with git.scratch(real, sandbox.folder, kept) as scratch:
        yield HostRepository(record, real, scratch, kept)
