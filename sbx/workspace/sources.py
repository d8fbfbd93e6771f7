"""One of a project's repositories on the host, opened beside a scratch repository."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from sbx.errors import SbxError
from sbx.state.sandbox import Sandbox
from sbx.workspace import git
from sbx.workspace.git import Git
from sbx.workspace.record import Repository


def kept_dir(sandbox: Sandbox) -> Path:
    """Objects that the sandbox's record names and that belong in no repository of the user's."""
    return sandbox.folder / "kept"


class Source:
    def __init__(self, record: Repository, real: Git, scratch: Git, kept: Path) -> None:
        self.record, self.real, self.scratch, self._kept = record, real, scratch, kept
        self.common_dir = git.common_dir(real.git_dir)
        self.head = real.resolve("HEAD")
        self.partial = git.is_partial(self.common_dir)
        self.refs = self._refs()

    def _refs(self) -> dict[str, str]:
        """No stash is among them: one may hold ignored files."""
        shape = "--format=%(objectname) %(refname) %(symref)"
        listing = os.fsdecode(self.real("for-each-ref", shape, "refs/heads", "refs/tags", "refs/remotes"))
        lines = (line.split(" ") for line in listing.split("\n")[:-1])
        return {name: tip for tip, name, leads_to in lines if not leads_to}

    @property
    def tips(self) -> list[str]:
        return sorted({*self.refs.values(), *filter(None, [self.head])})

    def inside(self, path: str) -> str:
        """A path of this repository, from the top of the project."""
        return os.path.join(self.record.path, path)

    def existing(self, objects: Iterable[str | None], among: Git | None = None) -> list[str]:
        asked = git.joined(sorted({each for each in objects if each}), "\n")
        answer = (among or self.real)("cat-file", "--batch-check=%(objectname)", input=asked).decode()
        return [line for line in answer.splitlines() if " " not in line]

    def pack(self, base: str, wanted: Iterable[str], known: Iterable[str] = ()) -> None:
        """Write a pack and its index, with names that begin with `base`."""
        revisions = git.joined([*wanted, *(f"^{each}" for each in known)], "\n")
        missing = "--missing=allow-any" if self.partial else "--missing=error"
        args = ("pack-objects", "-q", "--revs", "--non-empty", "--delta-base-offset", missing, base)
        self.scratch(*args, input=revisions)

    def keep(self, commit: str) -> None:
        self.pack(f"{self._kept}/pack/pack", [commit], self.tips)


@contextlib.contextmanager
def opened(sandbox: Sandbox, record: Repository) -> Iterator[Source]:
    work_tree = os.path.join(sandbox.project, record.path).rstrip("/")
    for place in (work_tree, f"{record.git_dir}/HEAD"):
        if not os.path.lexists(place) or os.path.realpath(os.path.dirname(place)) != os.path.dirname(place):
            raise SbxError(f"{place} is gone", "put it back; `sbx cp :PATH DEST` copies files out meanwhile")
    kept = kept_dir(sandbox) / record.key
    (kept / "pack").mkdir(parents=True, exist_ok=True)
    real = Git(record.git_dir, work_tree)
    with git.scratch(real, sandbox.folder, kept) as scratch:
        yield Source(record, real, scratch, kept)
