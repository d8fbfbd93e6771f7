"""Comparing, building and merging git trees, in a scratch repository."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from sbx.base.errors import SbxError
from sbx.base.files import HasFolder
from sbx.workspace import git
from sbx.workspace.git import Git
from sbx.workspace.record import Repository

FILES = ("100644", git.EXECUTABLE)


class Version(NamedTuple):
    mode: str
    blob: str


class Change(NamedTuple):
    """None stands for no file."""

    old: Version | None
    new: Version | None


class ConflictError(Exception):
    pass


def tree_of(repository: Git, commit: str | None) -> str:
    return repository.line("rev-parse", f"{commit}^{{tree}}") if commit else repository.line("mktree")


def changes(repository: Git, old: str | None, new: str | None) -> dict[str, Change]:
    """Between two trees or commits. None stands for the empty tree."""
    old, new = (each or tree_of(repository, None) for each in (old, new))
    fields = git.split(repository.limited("diff-tree", "-r", "-z", "--no-renames", "--no-abbrev", old, new))
    found = {}
    for about, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, old_blob, new_blob, _ = about[1:].split()
        both = Version(old_mode, old_blob), Version(new_mode, new_blob)
        found[path] = Change(*(None if each.mode == git.ABSENT else each for each in both))
    return found


def patch(repository: Git, old: str, new: str, stat: bool, prefix: str = "") -> Iterator[bytes]:
    """Line by line, or with `stat` its diffstat. `prefix` goes before each path of a patch."""
    shape = ["--stat=100"] if stat else ["--patch", f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}"]
    with repository.running("diff-tree", "-r", "-M", *shape, old, new) as text:
        yield from iter(lambda: text.readline(1 << 20), b"")


def line_counts(repository: Git, old: str, new: str) -> list[tuple[int, int]]:
    """For each changed file, the lines added and removed."""
    listed = git.split(repository.limited("diff-tree", "-r", "-z", "--no-renames", "--numstat", old, new))
    counts = (line.split("\t")[:2] for line in listed)
    return [(int(added), int(removed)) if added.isdigit() else (0, 0) for added, removed in counts]


def with_index(repository: Git, work_tree: str | None = None) -> Git:
    """The same repository with an empty index of its own."""
    return repository.using(work_tree, GIT_INDEX_FILE=f"{repository.git_dir}/index-{os.urandom(4).hex()}")


def enter(indexed: Git, versions: Mapping[str, Version | None]) -> None:
    if versions:
        nothing = Version("0", "0" * len(indexed.line("mktree")))
        ordered = sorted(versions.items(), key=lambda each: each[1] is not None)
        lines = ("{} {}\t{}".format(*(version or nothing), path) for path, version in ordered)
        indexed("update-index", "-z", "--index-info", input=git.joined(lines))


def commit(
    repository: Git,
    tree: str,
    parent: str | None,
    message: str,
    who: Iterable[str] = (),
    when: float | None = None,
) -> str:
    name, email = list(who) or ("sbx", "sbx@localhost")
    fields = {"NAME": name, "EMAIL": email} | ({"DATE": f"@{int(when)} +0000"} if when else {})
    env = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in fields.items()}
    parents = ["-p", parent] if parent else []
    return repository.using(**env).line("commit-tree", tree, *parents, "-m", message)


def merge_file(
    repository: Git, base: Version | None, ours: Version | None, theirs: Version | None
) -> Version | None:
    if base in (ours, theirs) or ours == theirs:
        return theirs if base == ours else ours
    if not (base and ours and theirs) or any(each.mode not in FILES for each in (base, ours, theirs)):
        raise ConflictError
    mode = theirs.mode if base.mode == ours.mode else ours.mode
    if base.blob in (ours.blob, theirs.blob) or ours.blob == theirs.blob:
        return Version(mode, theirs.blob if base.blob == ours.blob else ours.blob)
    with tempfile.TemporaryDirectory(dir=repository.git_dir) as folder:
        paths = [f"{folder}/{name}" for name in ("ours", "base", "theirs")]
        for path, version in zip(paths, (ours, base, theirs), strict=True):
            with open(path, "wb") as file:
                repository("cat-file", "blob", version.blob, stdout=file)
        if repository.attempt("merge-file", "-q", *paths).returncode:
            raise ConflictError
        return Version(mode, repository.line("hash-object", "-w", "--no-filters", paths[0]))


def replayed(
    repository: Git, made: Mapping[str, Change], base: str | None, onto: str | None
) -> dict[str, Version | None]:
    """The files of `onto` with changes that were `made` to `base`. Those that conflict are left out."""
    moved, versions = changes(repository, base, onto), {}
    for path, (old, new) in made.items():
        with contextlib.suppress(ConflictError):
            versions[path] = merge_file(repository, old, new, moved[path].new if path in moved else old)
    return versions


def overlay(repository: Git, tree: str | None, versions: Mapping[str, Version | None]) -> str:
    """`tree` is as for `changes`."""
    indexed = with_index(repository)
    indexed("read-tree", tree or "--empty")
    enter(indexed, versions)
    return indexed.line("write-tree", "--missing-ok")


class Owner(HasFolder, Protocol):
    """A sandbox, or whatever else keeps objects of a project."""

    project: str


class Standalone(msgspec.Struct):
    """The owner of a repository that is opened without a sandbox."""

    project: str
    folder: Path


def kept_dir(sandbox: Owner) -> Path:
    """Git objects that the sandbox's record refers to, stored outside the user's repositories."""
    return sandbox.folder / "kept"


class HostRepository:
    """One of a project's repositories on the host, opened beside a scratch repository."""

    def __init__(self, record: Repository, real: Git, scratch: Git, kept: Path) -> None:
        self.record, self.real, self.scratch, self._kept = record, real, scratch, kept
        self.common_dir = git.common_dir(real.git_dir)
        self.head = real.resolve("HEAD")
        self.partial = git.is_partial(self.common_dir)
        # Stashes are left out, since they may hold ignored files.
        shape = "--format=%(objectname) %(refname) %(symref)"
        listing = os.fsdecode(real("for-each-ref", shape, "refs/heads", "refs/tags", "refs/remotes"))
        lines = (line.split(" ") for line in listing.split("\n")[:-1])
        self.refs = {name: tip for tip, name, leads_to in lines if not leads_to}
        moved = {
            name: tip for name, tip in record.pulling.items() if self.refs.get(f"refs/heads/{name}") == tip
        }
        record.pulled, record.pulling = record.pulled | moved, {}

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
def open_repository(sandbox: Owner, record: Repository) -> Iterator[HostRepository]:
    work_tree = os.path.join(sandbox.project, record.path).rstrip("/")
    for place in (work_tree, f"{record.git_dir}/HEAD"):
        if not os.path.lexists(place) or os.path.realpath(os.path.dirname(place)) != os.path.dirname(place):
            raise SbxError(f"{place} is gone", "put it back; `sbx cp :PATH DEST` copies files out meanwhile")
    kept = kept_dir(sandbox) / record.key
    (kept / "pack").mkdir(parents=True, exist_ok=True)
    real = Git(record.git_dir, work_tree)
    with git.scratch(real, sandbox.folder, kept) as scratch:
        yield HostRepository(record, real, scratch, kept)
