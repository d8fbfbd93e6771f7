"""Showing and undoing what sandboxes did to a project. No sandbox need exist any more.

The journal is kept where the project is, so these calls are always about this machine.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec

from sbx.audit.log import note
from sbx.base import events
from sbx.base.errors import ConflictError, NotFoundError, SbxError, UsageError
from sbx.base.text import one_line, some
from sbx.sandbox import store as sandboxes
from sbx.tree import nofollow
from sbx.workspace import access, review, trees
from sbx.workspace.checkpoints import Store
from sbx.workspace.clone.pull import follow_undos
from sbx.workspace.journal import Contents, Journal
from sbx.workspace.record import Workspace
from sbx.workspace.sync import held_changes
from sbx.workspace.undo import delta as undo_delta
from sbx.workspace.undo import git
from sbx.workspace.undo.delta import Delta, NetChanges
from sbx.workspace.undo.history import History

_LISTS = "`sbx undo --list` lists them"


class TurnInfo(msgspec.Struct):
    """A turn, or a mount's checkpoint."""

    number: int
    time: float
    # What began it: "run", "prompt", "exec", "start", "cp", "pull", "approve" or "undo".
    before: str
    sandbox: str
    program: str
    # The number of the prompt in the program's session, or 0.
    prompt: int
    # The files, moved folders and paths in `.git` that it changed.
    files: list[str]
    undone: bool
    # For an undo, the turns that it took back whole.
    undoes: list[int]


class Changes(NetChanges, kw_only=True):
    project: str
    # The number of the first turn or checkpoint, if there is any.
    checkpoint: int | None
    # The rest is for an undo. Its own number, if it changed anything.
    kept_as: int | None = None
    # The files in which later edits were merged.
    merged: list[str] = []
    # By path, why it stays as it is.
    kept: dict[str, str] = {}


def project_of(name: str | None) -> str:
    """The run may have deleted the `.git` that marked the project's top."""
    if name is not None:
        elsewhere = [each for each in sandboxes.stubs() if each.name == name and not sandboxes.lookup(name)]
        try:
            return (elsewhere[0] if len(elsewhere) == 1 else sandboxes.require(name)).project
        except NotFoundError as error:
            hint = f"{error.hint}; for a removed one, leave out its name and run this in its project"
            raise NotFoundError(error.message, hint) from None
    root, here = sandboxes.project_root(), Path.cwd()
    upwards = (each for each in (here, *here.parents) if root == here or each.is_relative_to(root))
    is_plain = not os.path.lexists(root / ".git") and not sandboxes.lookup(None)
    return str(next((each for each in upwards if is_plain and Store(str(each)).last_number()), root))


@contextlib.contextmanager
def _history(project: str) -> Iterator[History]:
    for sandbox in sandboxes.scan()[0]:
        if sandbox.project == project and sandbox.is_live and sandbox.created:
            with contextlib.suppress(SbxError):
                access.flush(sandbox)
    journal = Journal(project)
    if not (journal.checkpoints.last_number() or journal.last_run()):
        raise NotFoundError(
            f"{project} has no turn or checkpoint", "`sbx run` begins one, unless the sandbox is a clone"
        )
    with journal.checkpoints.locked():
        yield History(journal)


def list_all(name: str | None) -> list[TurnInfo]:
    """Those that changed something. The newest is first."""
    found, project = [], project_of(name)
    with contextlib.suppress(NotFoundError), _history(project) as history:
        for number in reversed(history.numbers):
            files, undone = history.one(number, following=False).names(), number in history.undone
            # The checkpoints that format 1 took before an undo lead back to what that replaced.
            if not (files or (number in history.infos and history.is_undo(number))):
                continue
            if log := history.logs.get(number):
                turn = log.turn
                about = turn.time, turn.cause, turn.sandbox, turn.program, turn.prompt
            else:
                each = history.infos[number]
                about = each.time, each.before, each.sandbox, each.program, 0
            found.append(TurnInfo(number, *about, files, undone, log.turn.undoes if log else []))
    return found


def _require(history: History, number: int) -> int:
    if number not in history.numbers:
        raise NotFoundError(f"there is no turn {number}", _LISTS)
    return number


def _narrowed(parts: list[Delta], paths: Sequence[str]) -> list[Delta]:
    if paths:
        # A name such as pages/[id].tsx is a glob only if no changed file has it.
        changed = [path for each in parts for path, _ in each.all_files()]
        exact = {x for x in paths if any(nofollow.is_within(path, [x]) for path in changed)}
        globs = [x for x in paths if x not in exact]

        def wanted(path: str) -> bool:
            return nofollow.is_within(path, exact) or any(review.covers(x, path) for x in globs)

        parts = [each.narrowed(wanted) for each in parts]
    if unknown := [path for each in parts for path in each.unknown]:
        events.warn(f"left as they are, since their present state cannot be read: {some(unknown)}")
    return parts


def _described(project: str, number: int | None, parts: list[Delta], contents: Contents) -> Changes:
    found = Changes(project=project, checkpoint=number)
    for part in parts:
        for key, values in msgspec.structs.asdict(undo_delta.describe(part, contents, project)).items():
            getattr(found, key).extend(values)
    return found


@contextlib.contextmanager
def changes(
    name: str | None, turn: int | None = None, paths: Sequence[str] = ()
) -> Iterator[tuple[Changes, Callable[[], Iterator[bytes]]]]:
    """Of that turn, or else since the last run began. The function yields the patch's lines."""
    project = project_of(name)
    with _history(project) as history, history.contents() as contents:
        if turn is None:
            turn, part = history.last_run()
            sandbox = sandboxes.lookup(name)
            if sandbox and sandbox.workspace == "mount" and sandbox.created and not part.checkpoint:
                events.warn("the last run has no checkpoint, so changes made through the mount are not shown")
        else:
            part = history.one(_require(history, turn))
        [part] = _narrowed([part], paths)
        patch = partial(undo_delta.patch, part, contents, history.journal.checkpoints.folder)
        yield _described(project, turn, [part], contents), patch


def _choose(history: History, to: int | None, turn: int | None) -> tuple[list[int], list[Delta]]:
    if to is not None:
        return history.numbers[history.numbers.index(_require(history, to)) :], history.since(to)
    if turn is None:
        return history.latest()
    if _require(history, turn) in history.undone and turn in history.logs:
        raise UsageError(f"turn {turn} is undone already", _LISTS)
    return [turn], [history.one(turn)]


def _unchanged(path: str, numbers: list[int]) -> UsageError:
    return UsageError(
        f"nothing has changed in {one_line(path)}"
        + (f" in turn {numbers[0]}, or it is undone already" if numbers else ""),
        "`sbx undo --list` shows each turn's files, and --turn chooses one",
    )


def undo(
    name: str | None, to: int | None = None, paths: Sequence[str] = (), *, turn: int | None = None
) -> Changes:
    """Take back the last turn that is not undone, or that `turn`, or all from the number `to` on.

    Returns what was taken back. An undo is a turn too, so this loses nothing. Raises ConflictError, with the
    same `result`, if something could not be restored.
    """
    if to is not None and turn is not None:
        raise UsageError("--to contradicts --turn", "keep one of the two")
    project = project_of(name)
    with _history(project) as history:
        numbers, parts = _choose(history, to, turn)
        for number in sorted(history.logs.keys() & numbers):
            if history.journal.is_of_other_folder(history.logs[number].turn):
                raise SbxError(
                    f"turn {number} changed another folder, which was at {one_line(project)} then",
                    f"put that folder back, or read the changes with `sbx diff --turn {number}`",
                )
        parts = _narrowed(parts, paths)
        for chosen in paths:
            if not any(each.narrowed(partial(review.covers, chosen)).names() for each in parts):
                raise _unchanged(chosen, numbers)
        with history.contents() as contents:
            done = _described(project, min(numbers, default=None), parts, contents)
        if not numbers:
            return done
        for part in () if paths else parts:
            git.require_idle(project, part)
        for number in () if paths else history.logs.keys() & numbers:
            held_changes.deny_deletions(project, *history.span(number))
        done.kept_as, outcome = history.take_back(parts, numbers, is_whole=not paths)
    if paths and not (done.kept_as or outcome.kept or outcome.failed):
        raise _unchanged(paths[0], numbers)
    done.merged, done.kept = outcome.merged, outcome.kept
    left = outcome.kept.keys() | outcome.failed.keys()
    done.files = [each for each in done.files if done.kept_as and each.path not in left]
    done.moves = [each for each in done.moves if done.kept_as and each.new not in left]
    done.git = [each for each in done.git if done.kept_as and not nofollow.is_within(each.path, left)]
    with contextlib.suppress(SbxError):
        if (sandbox := sandboxes.lookup(name)) and sandbox.created:
            note(sandbox, "undo", checkpoint=done.checkpoint, files=len(done.files))
    if outcome.failed:
        raise ConflictError(
            f"not restored: {some([f'{path} ({why})' for path, why in outcome.failed.items()])}",
            "fix the cause, and run the same command again; --turn takes back an earlier turn",
            done,
        )
    # A pull does this too, but by then the turns may have expired.
    for clone in (each for each in sandboxes.grantees() if each.project == project and not each.is_live):
        with contextlib.suppress(SbxError, OSError), Workspace.editing(clone) as record:
            for repository in (each for each in record.repositories if each.applied):
                with trees.open_repository(clone, repository) as source:
                    follow_undos(source, history.journal, clone.id)
    return done
