"""Advancing the branch that a task lands on. Where it is checked out, the index and the files follow.

The files are written first, and the branch moves last. Each is merged with what is there, so repeating an
advance that was killed completes it.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from sbx.base import files, paths
from sbx.base.errors import SbxError
from sbx.base.text import one_line, some
from sbx.tasks.worktrees import repository_at
from sbx.tree import git_values, nofollow
from sbx.tree.git_values import BRANCHES, HEAD, SYMBOLIC, Checkout, Entries, GitError, Update
from sbx.tree.versions import HeldError
from sbx.workspace import git, trees
from sbx.workspace.checkpoints import Store
from sbx.workspace.clone import pull
from sbx.workspace.journal import Journal, Turn
from sbx.workspace.record import Repository
from sbx.workspace.trees import ConflictError, Version
from sbx.workspace.undo.history import History
from sbx.workspace.work import Work
from sbx.workspace.writer import TAG, open_folder, open_repository, open_writer

_AGAIN = "land the task again"


class MovedError(Exception):
    """The branch is no longer at the commit that the work was rebased on."""


class Advance(msgspec.Struct):
    branch: str
    old: str
    new: str
    # The worktree that has the branch checked out, or else the project. Its journal gets the turn.
    place: str


def planned(project: str, branch: str, old: str, new: str) -> Advance:
    """Raises MovedError, or SbxError if the user's own work is in the way. Nothing is changed."""
    advance = Advance(branch, old, new, _place(project, branch))
    with _prepared(advance):
        return advance


def _place(project: str, branch: str) -> str:
    real, ref = repository_at(project), BRANCHES + branch
    listed = (each.split("\n") for each in real.line("worktree", "list", "--porcelain").split("\n\n"))
    places = [lines[0].removeprefix("worktree ") for lines in listed if f"branch {ref}" in lines]
    if places[1:]:
        raise SbxError(f"{branch} is checked out in {some(places)}", "leave it in one of them")
    if not places or real.maybe("symbolic-ref", "-q", HEAD) == ref:
        return project
    if not os.path.lexists(f"{places[0]}/.git"):
        raise SbxError(
            f"{branch} is checked out in {places[0]}, which is gone",
            "put that back, or forget it with `git worktree prune`",
        )
    return os.path.realpath(places[0])


@contextlib.contextmanager
def _prepared(advance: Advance) -> Iterator[tuple[Update, Work | None]]:
    """The change to git, and the one to the files if the branch is checked out."""
    ref, place = BRANCHES + advance.branch, advance.place
    git_dir = repository_at(place).git_dir
    try:
        state = git.by_value(place, git_dir, TAG).read()
    except GitError as error:
        raise SbxError(f"git cannot read {place}: {error}", "`git status` there may say more") from None
    if state.refs.get(ref) != advance.old:
        raise MovedError
    if ref in state.elsewhere:
        raise SbxError(
            f"{advance.branch} is in use by a rebase, a bisect or another worktree",
            f"finish or abort that, and {_AGAIN}",
        )
    refs = {ref: (advance.old, advance.new)}
    if state.refs[HEAD] != SYMBOLIC + ref:
        yield Update(refs), None
        return
    if state.busy:
        raise SbxError(f"in {place}, {state.busy}", f"finish or abort that, and {_AGAIN}")
    with (
        files.scratch_folder(paths.private(Store(place).folder).resolve()) as spool,
        trees.open_repository(trees.Standalone(place, Path(spool)), Repository("", git_dir)) as source,
    ):
        work = Work(source, advance.new, trees.tree_of(source.scratch, advance.new), {}, [])
        work.measure_from(advance.old)
        # A sparse checkout lacks these on purpose.
        marked = (each[2:] for each in git.split(source.real("ls-files", "-zt")) if each[0] == "S")
        absent = {path for path in work.changes.keys() & marked if not os.path.lexists(f"{place}/{path}")}
        work.wanted = lambda path: path not in absent
        staged, conflicts = _staged_after(work, state.staged)
        if conflicts := sorted({*conflicts, *pull.conflicts(work)}):
            raise _in_the_way(place, conflicts)
        before = git_values.checkout_of(state)
        yield Update(refs, (before, Checkout(before.head, advance.new, staged))), work


def _in_the_way(place: str, conflicts: list[str]) -> SbxError:
    return SbxError(
        f"the task's work conflicts with what you have not committed in {place}: {some(conflicts)}",
        f"commit that, stash it or move it away, and {_AGAIN}",
    )


def _staged_after(work: Work, staged: Entries) -> tuple[Entries, list[str]]:
    """What the user has staged, merged with the work, and the paths where that fails."""
    after, conflicts = dict(staged), []
    for path in staged.keys() & work.changes.keys():
        (old, new), own = work.changes[path], Version(*staged[path].split()) if staged[path] else None
        try:
            merged = trees.merge_file(work.scratch, old, own, new)
        except ConflictError:
            conflicts.append(path)
            continue
        if merged == new:
            del after[path]
        else:
            after[path] = " ".join(merged or ())
            if merged and merged.mode in trees.FILES:
                content = work.scratch("cat-file", "blob", merged.blob)
                work.source.real("hash-object", "-w", "--no-filters", "--stdin", input=content)
    # The index cannot hold a file and a folder of one name.
    ours = {path for path, entry in after.items() if entry}
    theirs = {path for path, change in work.changes.items() if change.new}
    conflicts += (path for path in ours if theirs.intersection(nofollow.parents(path)))
    conflicts += (above for path in theirs for above in ours.intersection(nofollow.parents(path)))
    return after, conflicts


def begin_turn(advance: Advance, name: str, sandbox: str) -> int:
    """Its number is known before anything is written, so that a landing that was killed can go on in it."""
    journal = Journal(advance.place)
    with journal.checkpoints.locked():
        return journal.create(Turn(cause="pull", program=f"sbx task land {name}", sandbox=sandbox)).number


def tidy(advance: Advance) -> None:
    """Remove the temporary files of an advance that was killed, and its lock on the index."""
    if not (repository := open_repository(advance.place, "")):
        return
    store = Store(advance.place)
    with store.locked(), open_folder(advance.place, str(store.folder)) as folder:
        repository.tidy()
        changed = trees.changes(repository_at(advance.place), advance.old, advance.new)
        for parent in set(map(os.path.dirname, changed)):
            folder.tidy(os.path.join(parent, folder.temporary), folder.temporary)


def is_taken_back(advance: Advance, turn: int) -> bool:
    """Also if the turn has expired."""
    journal = Journal(advance.place)
    with journal.checkpoints.locked():
        history = History(journal)
        return turn in history.undone or turn not in history.logs


def carry_out(advance: Advance, turn: int) -> None:
    """Raises MovedError or SbxError, after which `take_back` restores the files."""
    place, journal = advance.place, Journal(advance.place)
    with (
        journal.checkpoints.locked(),
        _prepared(advance) as (update, work),
        open_writer(place, journal.turn(turn)) as writer,
    ):
        if work:
            if conflicts := pull.apply([work], writer, 0, True)[1]:
                raise _in_the_way(place, conflicts)
            for path, (old, new) in work.changes.items():
                if new and new.mode == git.GITLINK and not old:  # or git would take it for deleted
                    with contextlib.suppress(OSError), nofollow.descend(writer.folder.root, path, True):
                        pass
        real = repository_at(place)
        try:
            repository = git.by_value(place, real.git_dir, TAG)
            why = next(iter(writer.update(repository, update, [advance.new]).values()), None)
        except (GitError, HeldError) as error:
            why = str(error)
    if why and real.resolve(BRANCHES + advance.branch) != advance.old:
        raise MovedError
    if why:
        raise SbxError(f"cannot advance {advance.branch}: {one_line(why)}", f"fix that, and {_AGAIN}")


def take_back(advance: Advance, turn: int) -> list[str]:
    """Undo an advance that did not finish. Returns the files that keep its change.

    Those that the user has committed meanwhile are theirs, and stay.
    """
    journal, real = Journal(advance.place), repository_at(advance.place)
    now = real.resolve(BRANCHES + advance.branch)
    committed = trees.changes(real, advance.old, now) if now and real.resolve(f"{advance.old}^0") else {}
    with journal.checkpoints.locked():
        history = History(journal)
        if turn in history.undone or turn not in history.logs or not history.logs[turn].entries:
            return []
        part = history.one(turn)
        if committed:
            part = part.narrowed(lambda path: path not in committed)
        part.git = {}
        _, outcome = history.take_back([part], [turn], is_whole=True)
    # A kill can also come between the change of the index and that of the branch.
    staged = git.split(real.attempt("diff-index", "--cached", "-z", "--name-only", HEAD).stdout)
    was_staging = any(each.kind == "ref" for each in history.logs[turn].entries)
    return sorted({*outcome.kept, *outcome.failed, *(part.files.keys() & staged if was_staging else ())})
