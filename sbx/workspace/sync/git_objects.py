"""Carrying git's objects between the two sides, as packs, with the LFS files that they name."""

import contextlib
import os
import tempfile
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO

from sbx.errors import SbxError
from sbx.tree import nofollow
from sbx.tree.git_values import GitError, State, commit_of, ids_in, lines
from sbx.tree.versions import HeldError, Item
from sbx.workspace import git, lfs, objects
from sbx.workspace.project_repository import ProjectRepository
from sbx.workspace.sync.remote import RemoteReplica
from sbx.workspace.writer import Writer

# With no more, each value is tried by itself after a failure, so that one bad branch holds up no other.
_MAX_SINGLE = 20
# Seconds until objects that git refused are asked for again.
_REFUSAL = 60
# For a pack with so many objects the host makes the index, which it does faster.
_LARGE = 1000
# How a reason begins that is not about the objects themselves.
_PASSING = ("in the sandbox, ", "on the host, ")


class Objects:
    def __init__(self, guest: RemoteReplica, writer: Writer, spool: Path) -> None:
        self._guest, self._writer, self._spool = guest, writer, spool
        self._refused: dict[str, tuple[float, str]] = {}

    def fetch(
        self, repository: ProjectRepository, wanted: dict[str, str], host: State, hints: Iterable[str]
    ) -> dict[str, str]:
        """`wanted` has the kind that each object must be, if any. Returns why some cannot be had.

        `hints` are objects that the guest is likely to have.
        """
        values, tips = repository.values, ids_in(host.refs.values())
        self._refused = {key: each for key, each in self._refused.items() if each[0] > time.monotonic()}
        refused = {each: self._refused[each][1] for each in wanted if each in self._refused}
        missing = sorted(wanted.keys() - tips - refused.keys())
        if missing and not values.is_whole(missing, tips):
            known = sorted(tips.intersection(hints) | ids_in([commit_of(host.refs)]))
            # These are on no ref of the host's now, so their history may have gaps.
            likely = values.existing(set(hints) - tips - wanted.keys())
            if why := self._fetch(repository, missing, [*known, *likely], host):
                is_retried = len(missing) <= _MAX_SINGLE and bool(likely or missing[1:])
                for each in missing:
                    if reason := self._fetch(repository, [each], known, host) if is_retried else why:
                        refused[each] = reason
                        if not reason.startswith(_PASSING):
                            self._refused[each] = time.monotonic() + _REFUSAL, reason
        for kind in set(wanted.values()) - {""}:
            named = {each for each in wanted if wanted[each] == kind} - refused.keys()
            refused |= dict.fromkeys(named - values.existing(named, kind), f"it names no {kind}")
        return refused

    def _fetch(
        self, repository: ProjectRepository, wanted: list[str], known: list[str], host: State
    ) -> str | None:
        with tempfile.TemporaryFile(dir=self._spool) as pack:
            try:
                self._guest.git(
                    "pack",
                    type(None),
                    got=pack,
                    path=repository.path,
                    wanted=wanted,
                    known=known,
                    shallow=host.shallow,
                )
            except GitError as error:
                return f"in the sandbox, {error}"
            try:
                with git.scratch(repository.git, self._spool) as scratch:
                    tips = ids_in(host.refs.values())
                    objects.check(scratch, pack, wanted, tips, git.is_partial(repository.common))
                    self._fetch_large(repository, scratch, git.revision_range(wanted, tips))
                self._writer.require_room(pack.seek(0, os.SEEK_END), repository.common)
                repository.values.unpack(pack)
            except (SbxError, GitError, HeldError, OSError) as error:
                return error.message if isinstance(error, SbxError) else f"on the host, {error}"
        is_whole = repository.values.is_whole(wanted, tips)
        return None if is_whole else "on the host, git has dropped its new objects"

    def _fetch_large(self, repository: ProjectRepository, scratch: git.Git, revisions: bytes) -> None:
        for name in lfs.objects_named_in(scratch, revisions):
            if not lfs.find(name, [repository.common]):
                # The guest may have only the pointer, too.
                with tempfile.TemporaryFile(dir=self._spool) as file, contextlib.suppress(GitError):
                    self._guest.git("read_file", type(None), got=file, path=repository.path, name=name)
                    self._writer.require_room(file.tell(), repository.common)
                    objects.add_large_file(scratch, repository.common, name, Item(name, "", file).chunks())

    def send(
        self,
        repository: ProjectRepository,
        wanted: Collection[str],
        has: Collection[str],
        guest: State,
        shallow: list[str],
    ) -> None:
        """The guest `has` these objects with their history. `shallow` is for its file of that name."""
        values, path = repository.values, repository.path
        if not (wanted := set(wanted).difference(has)):
            return
        known, is_partial = values.existing(has), git.is_partial(repository.common)
        with (
            tempfile.TemporaryDirectory(prefix="scratch-", dir=self._spool) as folder,
            open(f"{folder}/new.pack", "w+b") as pack,
        ):
            values.pack(wanted, known, values.existing(guest.shallow), pack)
            if shallow:
                self._guest.git("add_shallow", type(None), path=path, commits=shallow)
            if os.path.isdir(f"{repository.common}/lfs/objects"):
                self._send_large(repository, git.revision_range(wanted, known), with_history=bool(known))
            if int.from_bytes(os.pread(pack.fileno(), 4, 8), "big") < _LARGE:
                self._guest.git("unpack", type(None), pack, path=path, promised=is_partial)
                return
            stem = f"objects/pack/pack-{values.git('index-pack', pack.name).strip()}"
            self._put(path, f"{stem}.pack", pack)
            if is_partial:
                self._put(path, f"{stem}.promisor", None)
            with open(f"{folder}/new.idx", "rb") as index:  # git uses a pack once this exists
                self._put(path, f"{stem}.idx", index)

    def _put(self, path: str, name: str, file: IO[bytes] | None) -> None:
        self._guest.git("write_file", type(None), file, path=path, name=name)

    def _send_large(self, repository: ProjectRepository, revisions: bytes, with_history: bool) -> None:
        named = lfs.objects_named_in(repository.git, revisions, *([] if with_history else ["--no-walk"]))
        present = sorted(name for name in named if lfs.find(name, [repository.common]))
        lacking = (
            self._guest.git("lacking", list[str], path=repository.path, names=present) if present else []
        )
        for name in named.intersection(lacking):
            with nofollow.opened(os.path.realpath(f"{repository.common}/{name}")) as file:
                self._put(repository.path, name, file)


def accept_shallow(repository: ProjectRepository, commits: list[str]) -> None:
    """Where the history of a repository that the guest cloned ends."""
    if commits:
        nofollow.write(f"{repository.common}/shallow", lines(commits))
