"""Taking back changes to files and folders. What somebody else has changed since is merged, or kept."""

import contextlib
import errno
import io
import os
import tempfile
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sbx.base.errors import SbxError
from sbx.tree import versions
from sbx.tree.reading import CHANGED
from sbx.tree.versions import ABSENT, HeldError, Item
from sbx.workspace import git
from sbx.workspace.journal import Contents
from sbx.workspace.sync import project_paths
from sbx.workspace.undo.delta import Chain, Delta, Move, follow, net
from sbx.workspace.writer import Writer

MAX_MERGED = 16 << 20
_ATTEMPTS = 3
# The journal is flushed once for this many files.
_BATCH = 500


@dataclass
class Undo:
    """One that is under way, and what has come of it."""

    writer: Writer
    contents: Contents
    # The paths and versions that an interrupted undo of the same turns wrote.
    done: Collection[tuple[str, str]]
    # The files that an undo of chosen paths has taken back before. What they hold now is the user's choice.
    restored: Collection[str]
    merged: list[str] = field(default_factory=list)
    # By path, why it stays as it is.
    kept: dict[str, str] = field(default_factory=dict)
    # The same, where another try may succeed.
    failed: dict[str, str] = field(default_factory=dict)


class _Plan(NamedTuple):
    current: str
    wanted: str
    # The bytes of `wanted`, if they come from a merge.
    merged: bytes | None = None
    # Set if a step cannot be taken back: the version from before that step.
    lost: str | None = None


class FileUndo:
    def __init__(self, undo: Undo) -> None:
        self._undo, self._writer, self._folder = undo, undo.writer, undo.writer.folder
        # Folders that have to go, and may be empty once a move has been taken back.
        self._waiting: dict[str, Chain] = {}

    def take_back(self, delta: Delta) -> None:
        self._restore(delta.files)
        later: list[Move] = []
        for move in reversed(delta.moves):
            ends = map(os.path.split, (move.old, move.new))
            old, new = (os.path.join(follow(parent, later), name) for parent, name in ends)
            if move.is_own and self._move_back(follow(move.new, later), old, new):
                later.append(Move(new, old))
                self._waiting = {follow(path, later[-1:]): each for path, each in self._waiting.items()}
            later.insert(0, move)
            self._restore({new + path[len(move.new) :]: each for path, each in (move.covered or {}).items()})
        waiting, self._waiting = self._waiting, {}
        self._restore(waiting)
        for path, chain in self._waiting.items():
            if chain[0][0] and not versions.is_folder(chain[0][0]):
                self._keep(path, chain[0][0], "a folder with other files is there now")

    def _move_back(self, now: str, old: str, new: str) -> bool:
        if now == old or not versions.is_folder(self._folder.version(now)):
            return False
        if now != new:
            self._undo.kept[now] = f"it was moved again after it came from {old}"
        elif self._folder.stat(old):
            self._undo.kept[now] = f"it cannot move back, since {old} exists again"
        else:
            try:
                project_paths.pin_before_move(self._folder, new, old)
                self._writer.move_folder(new, old)
                return True
            except SbxError as error:
                self._undo.failed[now] = error.message
            except (HeldError, OSError) as error:
                self._undo.failed[now] = versions.held(error)[1:]
        return False

    def _restore(self, files: Mapping[str, Chain]) -> None:
        """What was added goes first, from the bottom up. The rest comes back from the top down."""
        added = sorted((path for path, chain in files.items() if not chain[0][0]), reverse=True)
        ordered = [*added, *sorted(files.keys() - set(added))]
        for start in range(0, len(ordered), _BATCH):
            plans = {path: self._plan(path, files[path]) for path in ordered[start : start + _BATCH]}
            changes = {k: (v.current, v.wanted) for k, v in plans.items() if v.current != v.wanted}
            self._writer.announce(changes)
            for path, plan in plans.items():
                self._carry_out(path, files[path], plan)
            self._writer.withdraw()

    def _plan(self, path: str, chain: Chain) -> _Plan:
        current = self._folder.version(path)
        plan = _Plan(current, current)
        if versions.is_held(current) or (path, current) in self._undo.done:
            return plan
        for old, new in reversed(net(chain, current)):
            if plan.wanted == old:
                continue
            if plan.wanted == new:
                plan = plan._replace(wanted=old, merged=None)
            else:
                plan = self._combine(path, plan, old, new) or plan._replace(lost=old or plan.lost or ABSENT)
        return plan

    def _combine(self, path: str, plan: _Plan, old: str, new: str) -> _Plan | None:
        """Take one step back in something that has changed since. None if the two changes conflict."""
        ours = plan.wanted
        if versions.is_folder(ours) and versions.is_folder(old):
            return plan
        if not versions.is_file(old):
            is_same = versions.same_bytes(ours, new) or all(map(versions.is_folder, (ours, new)))
            return plan._replace(wanted=old, merged=None) if is_same else None
        if not versions.is_file(ours):
            return None
        mode = old[:3] if ours[:3] == new[:3] else ours[:3]
        if versions.same_bytes(ours, old) or versions.same_bytes(old, new):
            return plan._replace(wanted=mode + ours[3:])
        if versions.same_bytes(ours, new):
            return plan._replace(wanted=mode + old[3:], merged=None)
        if not versions.is_file(new):
            return None
        texts = [self._undo.contents.data(path, each, MAX_MERGED) for each in (ours, new, old)]
        texts[0] = texts[0] if plan.merged is None else plan.merged
        if (merged := merge_texts(texts, self._folder.spool)) is None:
            return None
        return plan._replace(wanted=versions.of(mode, [merged]), merged=merged)

    def _carry_out(self, path: str, chain: Chain, plan: _Plan, attempts: int = _ATTEMPTS) -> None:
        try:
            if versions.is_held(plan.current):
                raise HeldError(plan.current[1:] or "it is not an ordinary file")
            if plan.wanted != plan.current:
                self._write(path, path, plan)
        except (HeldError, OSError) as error:
            code = error.errno if isinstance(error, OSError) else None
            if attempts and (str(error) == CHANGED or code in (errno.EEXIST, errno.ENOENT)):
                self._carry_out(path, chain, self._plan(path, chain), attempts - 1)
            elif code == errno.ENOTEMPTY:
                self._waiting[path] = chain
            elif code == errno.ENOTDIR:
                self._keep(path, plan.wanted, "its folder is a file now", path.replace("/", "_"))
            else:
                self._undo.failed[path] = versions.held(error)[1:]
            return
        if plan.wanted != plan.current and (plan.lost is not None or plan.merged is not None):
            self._undo.merged.append(path)
        if plan.lost is not None:
            is_needless = path in self._undo.restored and not self._existing_copy(path, plan.lost)
            why = "it has changed since" if plan.wanted else "it was deleted since"
            self._keep(path, ABSENT if is_needless else plan.lost, why)

    def _write(self, source: str, target: str, plan: _Plan) -> None:
        with contextlib.ExitStack() as held:
            if plan.merged is None:
                content = held.enter_context(self._undo.contents.opened(source, plan.wanted)).content
            else:
                content = io.BytesIO(plan.merged)
            # With its old time, a build would take the file for unchanged.
            self._writer.write(Item(target, plan.wanted, content, time.time_ns()), plan.current)

    def _keep(self, path: str, old: str, why: str, beside: str = "") -> None:
        """Leave the path alone, and put its old content in a conflict copy."""
        if old and not versions.is_folder(old):
            try:
                if not (copy := self._existing_copy(beside or path, old)):
                    self._write(path, copy := versions.conflict_name(beside or path), _Plan(ABSENT, old))
            except (HeldError, OSError) as error:
                if isinstance(error, NotADirectoryError) and not beside:
                    self._keep(path, old, why, path.replace("/", "_"))
                else:
                    self._undo.failed[path] = versions.held(error)[1:]
                return
            why = f"{why}; the old version is {copy}"
        self._undo.kept[path] = why

    def _existing_copy(self, path: str, version: str) -> str | None:
        folder = os.path.dirname(path)
        with contextlib.suppress(OSError, HeldError):
            for other in (os.path.join(folder, name) for name, _ in self._folder.entries(folder)):
                if versions.conflict_origin(other) == path and self._folder.version(other) == version:
                    return other
        return None


def merge_texts(texts: list[bytes | None], spool: str) -> bytes | None:
    """Of ours, the base and theirs. None if one is missing or binary, or if they conflict."""
    with tempfile.TemporaryDirectory(dir=spool) as top:
        for name, text in zip("abc", texts, strict=True):
            if text is None:
                return None
            Path(top, name).write_bytes(text)
        done = git.Git("/dev/null", top, **git.NO_SETTINGS).attempt("merge-file", "-q", "-p", "a", "b", "c")
    return None if done.returncode else done.stdout
