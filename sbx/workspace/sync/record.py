"""What the host stores about a sync. What was agreed is stored in the guest."""

import contextlib
import json
import os
import shlex
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from sbx.base import paths
from sbx.base.files import HasFolder, NamesDocument, SandboxDocument
from sbx.base.text import one_line
from sbx.tree import versions
from sbx.tree.versions import HeldError, Item


class Conflict(msgspec.Struct):
    time: float
    # A file and its copy. Or with a `repository`, a ref and the ref that has the guest's value.
    path: str
    copy: str
    repository: str | None = None

    def __post_init__(self) -> None:
        """Format 1 named a branch by its file."""
        place, found, _ = f"/{self.copy}".partition("/.git/refs/heads/")
        if found and self.repository is None:
            self.repository = place[1:]
            self.path, self.copy = (each[len(place) + len(".git/") :] for each in (self.path, self.copy))

    def __str__(self) -> str:
        if self.repository is None:
            return one_line(f"changed on both sides: {self.path}; the other version is {self.copy}")
        name, other = (each.split("/", 2)[-1] for each in (self.path, self.copy))
        where = f" in {self.repository}" if self.repository else ""
        said = f"{name}{where} could not take the sandbox's commits; they are on {other}"
        # Git refuses to merge over those files, so it gets an empty folder to write in.
        merge = f'git reset -q && git --work-tree="$(mktemp -d)" merge -- {shlex.quote(other)}'
        how = f". If their changes are in your files already, merge with: {merge}"
        return one_line(said + how if self.copy.startswith("refs/heads/") else said)

    def is_open(self, project: str) -> bool:
        """A ref's is taken off the list as the ref goes. Format 1 also listed git's own files."""
        return self.repository is not None or (
            not versions.in_git_dir(self.copy) and os.path.lexists(f"{project}/{self.copy}")
        )


class HeldChange(msgspec.Struct):
    """The guest's change that needs the user's approval. Each content gets an id of its own."""

    id: str
    time: float
    path: str
    old: str
    new: str
    why: str

    def __str__(self) -> str:
        verb = "delete" if not self.new else "change" if self.old else "add"
        return f"{verb} {one_line(self.path, 300)}"

    def content(self, sandbox: HasFolder) -> Path:
        return sandbox.folder / "held" / self.id

    def is_answered(self, sandbox: HasFolder) -> bool:
        return self.refusal(sandbox).exists() or not self.content(sandbox).exists()

    def refusal(self, sandbox: HasFolder) -> Path:
        """It exists once the user has said no."""
        return self.content(sandbox).with_suffix(".denied")


class SyncState(SandboxDocument, NamesDocument, kw_only=True):
    NAME: ClassVar[str] = "sync.json"

    # Whether a guest has run since the last round that was made with its programs ended or frozen.
    armed: bool = False
    # Whether the guest's disk has all that was written to it. None if format 1 did not say.
    shut_down: bool | None = None
    # How many the machine had had at its last start.
    rollbacks: int = 0
    # Whether a crash has yet to be dealt with.
    crashed: bool = False
    # The identities of the project's folder and of its repository, if it has one.
    identity: list[str] = []
    # Whether what was agreed is about another folder than the one that is there now.
    starts_over: bool = False
    # If the guest began as a saved set-up of another folder: the tag of the sandbox that saved it.
    inherits_from: str | None = None
    # Why nothing is being synced.
    problem: str | None = None
    # Why each of these paths or refs differs between the two sides.
    waiting: dict[str, str] = {}
    # Those of which the guest has the only copy.
    unsaved: list[str] = []
    # The guest's linked worktrees that hold work, when it was last asked.
    worktrees: list[str] = []
    conflicts: list[Conflict] = []
    held: list[HeldChange] = []
    # When each of the guest's ignored files and folders was first seen. A folder ends in a slash.
    ignored: dict[str, float] = {}
    # The current `journal.Turn`.
    turn: dict[str, Any] = {}

    def lines(self, project: str, since: float = 0) -> list[str]:
        held = {each.path for each in self.held}
        found = [f"the project is not being synced: {self.problem}"] if self.problem else []
        found += (str(each) for each in self.conflicts if each.time >= since and each.is_open(project))
        for each in self.held:
            found.append(f"waits for you: {each} ({one_line(each.why)}): sbx approve {each.id} --show")
        for path, why in self.waiting.items():
            if path not in held:
                found.append(one_line(f"not synced: {path} ({why})"))
        return found


_MAX_HELD, _MAX_SIZE = 200, 10 << 20


class HeldChanges:
    """The guest's changes that wait for `sbx approve`.

    The host keeps each content, so that what is shown is what counts.
    """

    def __init__(self, sandbox: HasFolder, earlier: list[HeldChange]) -> None:
        self._sandbox = sandbox
        self.changes = {each.path: each for each in earlier}
        self.on_new: Callable[[HeldChange], object] = lambda change: None

    def has(self, path: str, old: str, new: str) -> bool:
        return path in self.changes and (self.changes[path].old, self.changes[path].new) == (old, new)

    def is_denied(self, path: str, old: str, new: str) -> bool:
        return self.has(path, old, new) and self.changes[path].refusal(self._sandbox).exists()

    def hold(self, item: Item, old: str, why: str) -> None:
        """Raises HeldError or OSError if it cannot be offered."""
        is_new = item.path not in self.changes
        self.drop(item.path)
        if len(self.changes) >= _MAX_HELD or item.size() > _MAX_SIZE:
            raise HeldError(f"{why}, and it is too much to approve; `sbx cp` copies it")
        change = HeldChange(os.urandom(3).hex(), time.time(), item.path, old, item.version, why)
        paths.private(change.content(self._sandbox).parent)
        change.content(self._sandbox).write_bytes(item.data())
        self.changes[item.path] = change
        if is_new:
            self.on_new(change)

    def drop(self, path: str) -> None:
        if change := self.changes.pop(path, None):
            for file in (change.content(self._sandbox), change.refusal(self._sandbox)):
                with contextlib.suppress(OSError):
                    file.unlink()


_FORMAT = 1
_BOOT = Path("/proc/sys/kernel/random/boot_id")


class RecentAgreements:
    """What was agreed since the guest last saved. Its crash must not bring back what the user has removed.

    The host writes these notes without flushing, so they count only until the host itself restarts: after a
    power cut, the guest's copy may be the only one.
    """

    def __init__(self, folder: Path, after_crash: bool) -> None:
        self._older, self._newer = (folder / f"sync-recent-{each}.jsonl" for each in ("older", "newer"))
        self._stamp, self._unwritten = [_FORMAT, _BOOT.read_text()], list[tuple[str, str]]()
        # By path, the versions from before the crash.
        self._lost: dict[str, set[str]] = {}
        for file in (self._older, self._newer) if after_crash else ():
            with contextlib.suppress(FileNotFoundError, ValueError), file.open("rb") as lines:
                for stamp, pairs in map(json.loads, lines):
                    for path, version in pairs if stamp == self._stamp else ():
                        self._lost.setdefault(path, set()).add(version)

    def had(self, path: str, version: str) -> bool:
        """Whether the host has had this before the crash, or the whole of what is now an empty file."""
        known = self._lost.get(path, ())
        return version in known or (bool(known) and versions.is_empty(version))

    def note(self, agreed: Mapping[str, str]) -> None:
        self._unwritten += (each for each in agreed.items() if each[1])

    def write(self) -> None:
        pairs, self._unwritten = self._unwritten, []
        if pairs:
            with contextlib.suppress(OSError), self._newer.open("a") as file:
                file.write(json.dumps([self._stamp, pairs]) + "\n")

    def age(self) -> None:
        """The guest begins to save. It has finished by the next time."""
        with contextlib.suppress(OSError):
            self._newer.replace(self._older)

    def clear(self) -> None:
        """The guest has saved."""
        for file in (self._older, self._newer):
            with contextlib.suppress(OSError):
                file.unlink()
