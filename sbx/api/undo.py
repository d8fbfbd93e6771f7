"""Showing and undoing what has happened to a project since a checkpoint. No sandbox need exist any more."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from sbx import events
from sbx.api.routing import local_only
from sbx.audit.log import note
from sbx.errors import ConflictError, NotFoundError, SbxError, UsageError
from sbx.provision import checkpointing
from sbx.provision import workspace_access as access
from sbx.state import store as sandboxes
from sbx.text import some
from sbx.tree import versions
from sbx.tree.versions import ABSENT, FOLDER
from sbx.workspace import restoring, review
from sbx.workspace.checkpoints import Checkpoint, Store
from sbx.workspace.review import Flag
from sbx.workspace.sync import git_files


class CheckpointInfo(msgspec.Struct):
    number: int
    time: float
    before: Literal["run", "undo"]
    sandbox: str


class ChangedFile(msgspec.Struct):
    path: str
    change: Literal["added", "modified", "deleted"]


class Changes(msgspec.Struct):
    project: str
    checkpoint: int
    files: list[ChangedFile]
    # Of branches, tags, HEAD and the index, as paths in `.git`.
    git: list[ChangedFile]
    flags: list[Flag]
    # After an undo, the checkpoint of the state that it replaced.
    kept_as: int | None = None


@local_only("Undoing a run", "a sandbox there has a clone, and never changes your files")
def project_of(name: str | None) -> str:
    """The run may have deleted the `.git` that marked the project's top."""
    if name is not None:
        return sandboxes.require(name).project
    root = sandboxes.project_root()
    upwards = (
        each for each in (Path.cwd(), *Path.cwd().parents) if root == Path.cwd() or each.is_relative_to(root)
    )
    is_plain = not os.path.lexists(root / ".git") and not sandboxes.lookup(None)
    return str(next((each for each in upwards if is_plain and Store(str(each)).numbers()), root))


@local_only("Undoing a run", "a sandbox there has a clone, and never changes your files")
def list_all(name: str | None) -> list[CheckpointInfo]:
    """The newest first."""
    return [
        CheckpointInfo(each.number, each.time, each.before, each.sandbox)
        for each in Store(project_of(name)).headings()
    ]


@contextlib.contextmanager
def _compared(
    name: str | None, number: int | None, paths: Sequence[str]
) -> Iterator[tuple[Store, Checkpoint, restoring.Differences, Changes]]:
    store = Store(project_of(name))
    if not store.numbers():
        raise NotFoundError(
            f"{store.project} has no checkpoint", "`sbx run` takes one, unless the sandbox is a clone"
        )
    for sandbox in sandboxes.scan()[0]:
        if sandbox.project == store.project and sandbox.is_live and sandbox.created:
            with contextlib.suppress(SbxError):
                access.check_share(sandbox)
    with store.locked():
        if number is None:
            number = next((each.number for each in store.headings() if each.before == "run"), None)
        if number is None or number not in store.numbers():
            raise NotFoundError("there is no such checkpoint", "`sbx undo --list` lists them")
        then = store.load(number)
        now = checkpointing.inventory(store).take(then.versions())
        found, unsaved = restoring.differences(
            then, now, lambda path: not paths or any(review.covers(each, path) for each in paths)
        )
        if unsaved:
            events.warn(f"left as they are, since their present state cannot be saved: {some(unsaved)}")
        yield store, now, found, _described(store, number, found)


def _described(store: Store, number: int, found: restoring.Differences) -> Changes:
    changes = Changes(store.project, number, [], [], [])
    for path, pair in found.items():
        old, new = (ABSENT if each == FOLDER else each for each in pair)
        changed = ChangedFile(path, "deleted" if not new else "modified" if old else "added")
        if old == new:
            continue
        if git_files.is_gits(path):
            changes.git += [changed] * (git_files.kind(path, old, new) in ("ref", "packed", "index"))
            continue
        changes.files.append(changed)
        link = os.fsdecode(store.content(new).read_bytes()) if versions.is_link(new) else None
        runs = [versions.is_file(each) and bool(versions.mode_of(each) & 0o100) for each in (old, new)]
        if why := review.reason(path, link, runs == [False, True]):
            changes.flags.append(Flag(path, why))
    return changes


@local_only("Undoing a run", "a sandbox there has a clone, and never changes your files")
@contextlib.contextmanager
def changes(
    name: str | None, number: int | None = None, paths: Sequence[str] = ()
) -> Iterator[tuple[Changes, Callable[[], Iterator[bytes]]]]:
    """Since that checkpoint, or else since the last run began. The function yields the patch's lines."""

    def patch(store: Store, found: restoring.Differences) -> Iterator[bytes]:
        with restoring.patch(store, found) as text:
            yield from iter(lambda: text.readline(1 << 20), b"")

    with _compared(name, number, paths) as (store, _, found, described):
        try:
            yield described, partial(patch, store, found)
        finally:
            store.drop_unused()


@local_only("Undoing a run", "a sandbox there has a clone, and never changes your files")
def undo(name: str | None, number: int | None = None, paths: Sequence[str] = ()) -> Changes:
    """Returns what was undone. The present state becomes a checkpoint first, so this loses nothing.

    Raises ConflictError, with the same `result`, if some files could not be restored.
    """
    with _compared(name, number, paths) as (store, now, found, described):
        for chosen in paths:
            if not any(review.covers(chosen, path) for path in found):
                raise UsageError(
                    f"nothing has changed in {chosen}", "`sbx diff --run --stat` lists the changes"
                )
        if not found:
            return described
        now.before = "undo"
        described.kept_as = store.add(now).number
        failed = restoring.restore(store, found)
    if (sandbox := sandboxes.lookup(name)) and sandbox.created:
        with contextlib.suppress(SbxError):
            note(sandbox, "undo", checkpoint=described.checkpoint, files=len(described.files))
    if failed:
        raise ConflictError(
            f"not restored: {some([f'{path} ({why})' for path, why in failed.items()])}",
            "mend the cause, and run the same command again",
            described,
        )
    return described
