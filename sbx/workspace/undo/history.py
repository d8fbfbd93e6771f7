"""A project's turns and checkpoints as one sequence, and taking some of them back.

A checkpoint stands for all that changed between it and the next one, or now, and is not in the journal.
"""

import contextlib
import functools
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from sbx.base import files
from sbx.config.settings import load_settings
from sbx.tree import git_values, nofollow, versions
from sbx.tree.git_values import BRANCHES, HEAD, GitError
from sbx.tree.versions import ABSENT, HeldError
from sbx.workspace.checkpoints import Checkpoint, SavedRepository, Store
from sbx.workspace.journal import AS_COMMITTED, MADE, Contents, Journal, Log, Turn
from sbx.workspace.undo import git
from sbx.workspace.undo.delta import REPOSITORY, Delta, GitChains, of_turns, rewind
from sbx.workspace.undo.files import FileUndo, Undo
from sbx.workspace.undo.inventory import Inventory, read_repository
from sbx.workspace.writer import open_folder, open_repository, open_writer

_OBJECT = re.compile(
    r"/objects/([0-9a-f]{2}/[0-9a-f]+|pack/\w+-[0-9a-f]+\.(pack|idx|promisor)|[0-9a-f/]+/[0-9a-f]{64})\Z"
)
# Only the user can have changed these, so they come back only if they are gone.
_SETTINGS = re.compile(
    r"(^|/)\.git(/(modules/.+/)?(config|hooks/.+|info/(exclude|attributes|sparse-checkout)))?\Z"
)


def add_values(store: Store, checkpoint: Checkpoint) -> None:
    """Format 1 has only the files of each `.git`. Git reads the values from a copy of those."""
    found = {path: each for path, each in checkpoint.versions().items() if versions.in_git_dir(path)}
    with files.scratch_folder(store.folder.resolve()) as top:
        for path, version in found.items():
            with contextlib.suppress(OSError):
                target = Path(top, path)
                (target if versions.is_folder(version) else target.parent).mkdir(parents=True, exist_ok=True)
                if versions.is_file(version):
                    copy = os.symlink if _OBJECT.search(path) else shutil.copyfile
                    copy(store.content(version).resolve(), target)
        for place, name in map(os.path.split, found):
            if name == ".git" and not versions.in_git_dir(place) and (saved := read_repository(top, place)):
                checkpoint.repositories[os.fsencode(place)] = saved


def damage(project: str, then: Checkpoint, end: Checkpoint) -> list[str]:
    """Each `.git` that git cannot read, each `objects` that lacks something needed, and lost settings."""
    new, unknown = end.versions(), set(map(os.fsdecode, end.left_out))
    old = {path: version for path, version in then.versions().items() if versions.in_git_dir(path)}
    differing = [path for path in old if new.get(path) != old[path] and not nofollow.is_within(path, unknown)]
    found = {path for path in differing if path not in new and _SETTINGS.search(path)}
    for name, saved in then.repositories.items():
        place = os.fsdecode(name)
        inside = f"{os.fsdecode(saved.git_dir)}/"
        objects = [path for path in differing if path.startswith(inside) and _OBJECT.search(path)]
        is_spoilt = any(path in new or "/lfs/" in path for path in objects)
        if name not in end.repositories:
            found.add(os.path.join(place, ".git"))
        elif objects:
            repository = None if is_spoilt else open_repository(project, place)
            if not (repository and repository.is_whole(_ids(saved))):
                found.add(os.path.join(place, ".git/objects"))
    return sorted(path for path in found if found.isdisjoint(nofollow.parents(path)))


def _ids(saved: SavedRepository) -> set[str]:
    staged = git_values.blobs_in((saved.staged or {}).values())
    return git_values.ids_in(map(os.fsdecode, saved.refs.values())) | staged | saved.stashes.keys()


class Repair:
    """Brings back, from a checkpoint, the files of a `.git` that were deleted or damaged.

    That only makes git work again. Refs and the index then go back by value, as in any other repository.
    Files are put back in place, since moving a `.git` would lift a running mount's write protection.
    """

    def __init__(self, undo: Undo, then: Checkpoint) -> None:
        self._undo, self._writer, self._then = undo, undo.writer, then
        self._project = undo.writer.folder.top
        self._files = {path: each for path, each in then.versions().items() if versions.in_git_dir(path)}

    def run(self, delta: Delta) -> None:
        """Adds to `delta` what git could not tell while a repository was damaged."""
        for path in delta.damaged:
            place, _, inside = f"/{path}/".partition("/.git/")
            saved = self._then.repositories.get(os.fsencode(place[1:]))
            if saved and inside in ("", "objects/"):
                self._repository(place[1:], saved)
            else:
                self._put({path}, replacing=False)
        for place in map(os.fsdecode, self._then.repositories):
            is_repaired = any(os.path.join(place, each) in delta.damaged for each in (".git", ".git/objects"))
            if is_repaired and (now := read_repository(self._project, place)):
                delta.git[place] = repository_difference(self._project, self._then, place, now, Delta())

    def _repository(self, place: str, saved: SavedRepository) -> None:
        tops = {os.path.join(place, ".git"), os.fsdecode(saved.git_dir)} - {""}
        paths = {path for path in self._files if nofollow.is_within(path, tops)}
        is_anew = self._is_made_anew(place, saved, paths)
        if is_anew:
            self._writer.remove_repository(place)
        was_readable = read_repository(self._project, place)
        self._put(set(filter(_OBJECT.search, paths)), replacing=True)
        self._put(set(filter(_SETTINGS.search, paths)), replacing=False)
        if not was_readable:
            self._put(paths, replacing=False)
            if not read_repository(self._project, place):
                self._put({path for path in paths if not _SETTINGS.search(path)}, replacing=True)
        if is_anew:
            self._writer.note_repository(place)

    def _is_made_anew(self, place: str, saved: SavedRepository, paths: set[str]) -> bool:
        """Whether it has neither the settings nor any object of the old repository."""
        repository, folder = open_repository(self._project, place), self._writer.folder
        if not repository or repository.git_dir != f"{repository.work_tree}/.git":
            return False
        config = os.path.join(place, ".git/config")
        has_settings = folder.version(config) == self._files.get(config)
        if has_settings or os.path.isdir(f"{repository.common}/worktrees"):
            return False
        try:
            repository.read()
            objects = filter(_OBJECT.search, paths)
            return not (repository.existing(_ids(saved)) or any(map(folder.stat, objects)))
        except GitError:
            return False

    def _put(self, paths: set[str], replacing: bool) -> None:
        """HEAD comes last, so an interrupted repair leaves a repository that still counts as damaged."""
        for path in sorted(paths, key=lambda each: (each.endswith("/HEAD"), each)):
            version, current = self._files[path], self._writer.folder.version(path)
            if current and (not replacing or current == version or versions.is_folder(version)):
                continue
            try:
                with self._undo.contents.opened(path, version) as item:
                    self._writer.repair(item._replace(modified=time.time_ns()), current)
                self._undo.failed.pop(path, None)
            except (HeldError, OSError) as error:
                self._undo.failed[path] = versions.held(error)[1:]


_SWITCH = re.compile(r"@\{(\d+)\} checkout: moving from (\S+) to (\S+)$", re.MULTILINE)


def difference(project: str, then: Checkpoint, end: Checkpoint, journaled: Delta) -> Delta:
    """What changed between the two, apart from what is `journaled`."""
    old, new = then.versions(), end.versions()
    was_out, is_out = (set(map(os.fsdecode, each.left_out)) for each in (then, end))
    # A linked worktree is a project of its own. It only comes back if it is gone.
    was_out.update(map(os.fsdecode, end.worktrees))
    # Format 1 holds no ignored files, so none of them counts as new.
    ignored = set(map(os.fsdecode, end.ignored)) if then.format == 1 else set()
    delta = Delta(checkpoint=then, damaged=damage(project, then, end))
    for path in sorted({*old, *new}):
        before, after = old.get(path, ABSENT), new.get(path, ABSENT)
        after = rewind(journaled.files[path], after)[0] if path in journaled.files else after
        if before == "folder":  # format 1 has no mode
            before = after if versions.is_folder(after) else "folder:755"
        if before == after or (after == "folder" and versions.is_folder(before)):
            continue
        if nofollow.is_within(path, was_out) or (not before and nofollow.is_within(path, ignored)):
            continue
        if versions.in_git_dir(path):
            place = path.removesuffix("/.git")
            if not before and not versions.in_git_dir(place):  # the project's own new repository stays
                made = _git_difference(None, end.repositories.get(os.fsencode(place)), {})
                delta.git[place] = made | {REPOSITORY: [("", MADE)]}
        elif nofollow.is_within(path, is_out):
            delta.unknown.append(path)
        else:
            delta.files[path] = [(before, after)]
    for name in then.repositories.keys() & end.repositories.keys():
        place = os.fsdecode(name)
        delta.git[place] = repository_difference(project, then, place, end.repositories[name], journaled)
    return delta


def repository_difference(
    project: str, then: Checkpoint, place: str, end: SavedRepository, journaled: Delta
) -> GitChains:
    chains = _git_difference(then.repositories[os.fsencode(place)], end, journaled.git.get(place, {}))
    if any(kind == "ref" and name != HEAD for kind, name in chains):
        for branch in _used_elsewhere(project, place, then.time):
            chains.pop(("ref", branch), None)
    return chains


def _git_difference(
    then: SavedRepository | None, end: SavedRepository | None, journaled: GitChains
) -> GitChains:
    old, new = _values(then), _values(end)
    has_index = all(each.staged is not None for each in (then, end) if each)
    found = {}
    for key in {**old, **new}:
        nothing = AS_COMMITTED if key[0] == "staged" else ""
        before, after = old.get(key, nothing), rewind(journaled.get(key, []), new.get(key, nothing))[0]
        if before != after and (has_index or key[0] != "staged"):
            found[key] = [(before, after)]
    return found


def _values(saved: SavedRepository | None) -> dict[tuple[str, str], str]:
    if not saved:
        return {}
    return (
        {("ref", os.fsdecode(name)): os.fsdecode(value) for name, value in saved.refs.items()}
        | {("staged", os.fsdecode(path)): entry for path, entry in (saved.staged or {}).items()}
        | {("stash", commit): os.fsdecode(message) or "stash" for commit, message in saved.stashes.items()}
    )


def _used_elsewhere(project: str, place: str, since: float) -> set[str]:
    """The branches that another worktree has checked out, or has had since then."""
    if not (repository := open_repository(project, place)):
        return set()
    others = []
    with contextlib.suppress(OSError):
        others = [f"worktrees/{name}" for name in os.listdir(f"{repository.common}/worktrees")]
    if repository.git_dir != repository.common:
        own = nofollow.below(repository.git_dir, repository.common)
        others = ["main-worktree", *(each for each in others if each != own)]
    found = set()
    for other in others:
        done = repository.attempt("log", "-g", "--date=unix", "--format=%gd %gs", f"{other}/HEAD", "--")
        for when, *names in _SWITCH.findall(os.fsdecode(done.stdout)):
            found |= {BRANCHES + name for name in names if int(when) >= int(since)}
    with contextlib.suppress(GitError):
        found.update(repository.read().elsewhere if others else ())
    return found


class History:
    """Use it under the lock of the checkpoints."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self._store, self._project = journal, journal.checkpoints, journal.project
        self.logs = {log.turn.number: log for log in journal.logs()}
        self.infos = {each.number: each for each in self._store.infos()}
        self.numbers = sorted({*self.logs, *self.infos})
        self.undone: set[int] = set()
        for number, log in self.logs.items():  # the newest first, since an undo can itself be undone
            if log.is_finished and number not in self.undone:
                self.undone.update(log.turn.undoes)
        self._load = functools.lru_cache(2)(self._read)

    def _read(self, number: int) -> Checkpoint:
        checkpoint = self._store.load(number)
        if checkpoint.format == 1:
            add_values(self._store, checkpoint)
        return checkpoint

    @contextlib.contextmanager
    def contents(self) -> Iterator[Contents]:
        with open_folder(self._project, str(self._store.folder)) as folder:
            yield Contents(list(self.logs.values()), self._store, folder)

    def is_undo(self, number: int) -> bool:
        return (self.logs[number].turn.cause if number in self.logs else self.infos[number].before) == "undo"

    def span(self, number: int) -> tuple[float, float]:
        """When a turn of the journal began, and when the next one did that was no undo."""
        later = (log.turn.time for each, log in self.logs.items() if each > number and not self.is_undo(each))
        return self.logs[number].turn.time, min(later, default=math.inf)

    def one(self, number: int, following: bool = True) -> Delta:
        """With `following`, its paths are those of today."""
        if number in self.logs:
            return self._of_turns([number], following)
        end = min((each for each in self.infos if each > number), default=None)
        between = [each for each in self.logs if number < each < (end or self.numbers[-1] + 1)]
        return self._of_checkpoint(number, end, self._of_turns(between, following=False))

    def since(self, number: int) -> list[Delta]:
        """That one and all later ones. The newest part is first."""
        first = min((each for each in self.infos if each >= number), default=None)
        turns = [each for each in self.logs if number <= each < (first or self.numbers[-1] + 1)]
        if first is None:
            resumed = self._interrupted([each for each in self.numbers[:-1] if each >= number])
            turns = [each for each in turns if not resumed or each != resumed.turn.number]
            # An undo may have left a turn's commit, and a ref goes back in one step.
            delta = self._of_turns(self._without_undone(turns))
            delta.git = self._of_turns(turns).git
            return [delta]
        return [self._of_checkpoint(first, None, Delta()), self._of_turns(turns, following=False)]

    def _without_undone(self, turns: list[int]) -> list[int]:
        """Taking back an undo, and then its turn, can fail halfway. That would bring the turn back."""
        settled: set[int] = set()
        for number in sorted(turns, reverse=True)[:-1]:
            log = self.logs[number]
            is_whole = log.is_finished or not log.turn.undoes
            if self.is_undo(number) and is_whole and number not in settled and {*log.turn.undoes} <= {*turns}:
                settled.update([number, *log.turn.undoes])
        return [each for each in turns if each not in settled]

    def last_run(self) -> tuple[int | None, Delta]:
        """All since it began, and the number of its checkpoint or its first turn."""
        began = self.journal.last_run()
        taken = [number for number, each in self.infos.items() if each.before == "run" and each.time >= began]
        if taken:
            return max(taken), self._of_checkpoint(max(taken), None, Delta())
        recent = self._written_since(began)
        return min(recent, default=None), of_turns(self.journal, list(recent.values()), recent, began)

    def latest(self) -> tuple[list[int], list[Delta]]:
        """The last one that changed something, and is neither an undo nor undone, if there is any."""
        for number in reversed(self.numbers):
            if number not in self.undone and not self.is_undo(number) and (delta := self.one(number)).names():
                return [number], [delta]
        return [], []

    def _of_turns(self, numbers: list[int], following: bool = True) -> Delta:
        starts = (entry.time for each in numbers for entry in self.logs[each].entries[:1])
        began = min(starts, default=math.inf)
        later = self._written_since(began) if following else {}
        logs = [log for number, log in self.logs.items() if number in numbers or number in later]
        return of_turns(self.journal, logs, numbers)

    def _written_since(self, began: float) -> dict[int, Log]:
        return {n: log for n, log in self.logs.items() if log.entries and log.entries[-1].time >= began}

    def _of_checkpoint(self, number: int, end: int | None, journaled: Delta) -> Delta:
        later = self._load(end) if end else None
        then = self._load(number)
        later = later or Inventory(self._store, load_settings().files, then.hide).look(then.versions())
        return difference(self._project, then, later, journaled)

    def _interrupted(self, undoes: list[int]) -> Log | None:
        """The last turn, if it is an undo of those that did not finish."""
        log = self.logs.get(self.numbers[-1])
        return log if log and undoes and not log.is_finished and log.turn.undoes == undoes else None

    def _restored(self, numbers: list[int]) -> set[str]:
        """The files in which undos of chosen paths have taken back all that these turns did."""
        # Even an undo that did not finish may have brought the turn's change back.
        spent = {each for log in self.logs.values() for each in (*log.turn.undoes, *log.turn.undoes_paths)}
        logs = (log for log in self.logs.values() if log.turn.undoes_paths)
        partial = [log.turn for log in logs if log.is_finished and log.turn.number not in spent]
        # After a folder's move, one path may stand for two files, of which only one was taken back.
        if not partial or self.infos.keys() & numbers or self._of_turns(numbers).moves:
            return set()
        restored, left = set[str](), set[str]()
        for number in self._without_undone(numbers):
            own = self._of_turns([turn.number for turn in partial if number in turn.undoes_paths]).files
            restored.update(own)
            left |= self._of_turns([number]).files.keys() - own
        return restored - left

    def take_back(self, parts: list[Delta], numbers: list[int], is_whole: bool) -> tuple[int | None, Undo]:
        """If whole, the `numbers` then count as undone. Returns the undo's own, if it changed anything."""
        undoes, undoes_paths = (numbers, []) if is_whole else ([], numbers)
        resumed = self._interrupted(undoes) or (
            self._interrupted(undoes[:-1]) if undoes[-1:] == self.numbers[-1:] else None
        )
        turn = resumed.turn if resumed else Turn(cause="undo", undoes=undoes, undoes_paths=undoes_paths)
        done = {(each.path, each.new) for each in (resumed.entries if resumed else ()) if each.kind == "file"}
        with open_writer(self._project, turn) as writer:
            contents = Contents(list(self.logs.values()), self._store, writer.folder)
            undo = Undo(writer, contents, done, self._restored(numbers))
            for delta in parts:
                if delta.checkpoint and delta.damaged:
                    Repair(undo, delta.checkpoint).run(delta)
                git.take_back(undo, delta)
                if not delta.checkpoint:
                    git.take_back_staged(undo, delta)
                FileUndo(undo).take_back(delta)
            if (is_whole or writer.turn.number) and not undo.failed:
                writer.finish()
            number = writer.turn.number
        return number if number and Log(self.journal.path(number)).entries else None, undo
