"""A project's turns and checkpoints as one sequence, and taking some of them back.

A checkpoint stands for all that changed between it and the next one, or now, and is not in the journal.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sbx.config.settings import load_settings
from sbx.tree.reading import Reader
from sbx.workspace import delta as deltas
from sbx.workspace import git_repair, restoring, undo_git, undo_staged
from sbx.workspace.checkpoints import Checkpoint
from sbx.workspace.contents import Contents
from sbx.workspace.delta import Delta
from sbx.workspace.inventory import Inventory, read_repository
from sbx.workspace.journal import Journal, Log, Turn
from sbx.workspace.plain_folder import open_folder
from sbx.workspace.undo_files import FileUndo, Outcome
from sbx.workspace.writer import TAG, open_writer

Wanted = Callable[[str], bool] | None


class Part(NamedTuple):
    delta: Delta
    # The one that it leads back to, if it is not from the journal.
    checkpoint: Checkpoint | None = None
    # The checkpoint's files whose later state is not known.
    unknown: tuple[str, ...] = ()

    def narrowed(self, wanted: Wanted) -> "Part":
        if not wanted:
            return self
        return Part(self.delta.narrowed(wanted), self.checkpoint, tuple(filter(wanted, self.unknown)))


class History:
    """Use it under the lock of the checkpoints."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self._store, self._project = journal, journal.checkpoints, journal.project
        self.logs = {log.turn.number: log for log in journal.logs()}
        self.headings = {each.number: each for each in self._store.headings()}
        self.numbers = sorted({*self.logs, *self.headings})
        self.undone: set[int] = set()
        for number, log in self.logs.items():  # the newest first, since an undo can itself be undone
            if log.is_finished and number not in self.undone:
                self.undone.update(log.turn.undoes)
        self._load = functools.lru_cache(2)(self._read)

    def _read(self, number: int) -> Checkpoint:
        checkpoint = self._store.load(number)
        if checkpoint.format == 1:
            git_repair.add_values(self._store, checkpoint)
        return checkpoint

    @contextlib.contextmanager
    def contents(self) -> Iterator[Contents]:
        with contextlib.closing(open_folder(self._project, str(self._store.folder), TAG)) as folder:
            yield self._contents(folder)

    def _contents(self, folder: Reader) -> Contents:
        return Contents(list(self.logs.values()), self._store, folder)

    def is_undo(self, number: int) -> bool:
        return (
            self.logs[number].turn.cause if number in self.logs else self.headings[number].before
        ) == "undo"

    def span(self, number: int) -> tuple[float, float]:
        """When a turn of the journal began, and when the next one did that was no undo."""
        later = (log.turn.time for each, log in self.logs.items() if each > number and not self.is_undo(each))
        return self.logs[number].turn.time, min(later, default=math.inf)

    def one(self, number: int, following: bool = True) -> Part:
        """With `following`, its paths are those of today."""
        if number in self.logs:
            return Part(self._of_turns([number], following))
        end = min((each for each in self.headings if each > number), default=None)
        between = [each for each in self.logs if number < each < (end or self.numbers[-1] + 1)]
        return self._of_checkpoint(number, end, self._of_turns(between, following=False))

    def since(self, number: int) -> list[Part]:
        """That one and all later ones. The newest part is first."""
        first = min((each for each in self.headings if each >= number), default=None)
        turns = [each for each in self.logs if number <= each < (first or self.numbers[-1] + 1)]
        if first is None:
            resumed = self._interrupted([each for each in self.numbers[:-1] if each >= number])
            turns = [each for each in turns if not resumed or each != resumed.turn.number]
            # An undo may have left a turn's commit, and a ref goes back in one step.
            delta = self._of_turns(self._without_undone(turns))
            delta.git = self._of_turns(turns).git
            return [Part(delta)]
        return [self._of_checkpoint(first, None, Delta()), Part(self._of_turns(turns, following=False))]

    def _without_undone(self, turns: list[int]) -> list[int]:
        """Taking back an undo, and then its turn, can fail halfway. That would bring the turn back."""
        settled: set[int] = set()
        for number in sorted(turns, reverse=True)[:-1]:
            log = self.logs[number]
            is_whole = log.is_finished or not log.turn.undoes
            if self.is_undo(number) and is_whole and number not in settled and {*log.turn.undoes} <= {*turns}:
                settled.update([number, *log.turn.undoes])
        return [each for each in turns if each not in settled]

    def last_run(self) -> tuple[int | None, Part]:
        """All since it began, and the number of its checkpoint or its first turn."""
        began = self.journal.last_run()
        taken = [
            number for number, each in self.headings.items() if each.before == "run" and each.time >= began
        ]
        if taken:
            return max(taken), self._of_checkpoint(max(taken), None, Delta())
        recent = {n: log for n, log in self.logs.items() if log.entries and log.entries[-1].time >= began}
        return min(recent, default=None), Part(
            deltas.of_turns(self.journal, list(recent.values()), recent, began)
        )

    def latest(self) -> tuple[int, Part] | None:
        """The last one that changed something, and is neither an undo nor undone."""
        for number in reversed(self.numbers):
            if number in self.undone or self.is_undo(number):
                continue
            if not (part := self.one(number)).delta.is_empty():
                return number, part
        return None

    def _of_turns(self, numbers: list[int], following: bool = True) -> Delta:
        began = min(
            (self.logs[each].entries[0].time for each in numbers if self.logs[each].entries), default=None
        )
        if began is None:
            return Delta()
        logs = [
            log
            for number, log in self.logs.items()
            if number in numbers or (following and log.entries and log.entries[-1].time >= began)
        ]
        return deltas.of_turns(self.journal, logs, numbers)

    def _of_checkpoint(self, number: int, end: int | None, journaled: Delta) -> Part:
        later = self._load(end) if end else None
        then = self._load(number)
        later = later or Inventory(self._store, load_settings().files, then.hide).look(then.versions())
        delta, unknown = restoring.difference(self._project, then, later, journaled)
        return Part(delta, then, tuple(unknown))

    def _interrupted(self, undoes: list[int]) -> Log | None:
        """The last turn, if it is an undo of those that did not finish."""
        log = self.logs.get(self.numbers[-1])
        return log if log and undoes and not log.is_finished and log.turn.undoes == undoes else None

    def take_back(self, parts: list[Part], undoes: list[int]) -> tuple[int | None, Outcome]:
        """The numbers `undoes` then count as undone. Returns the undo's own, if it changed anything."""
        resumed = self._interrupted(undoes) or (
            self._interrupted(undoes[:-1]) if undoes[-1:] == self.numbers[-1:] else None
        )
        done = (
            {(each.path, each.new) for each in resumed.entries if each.kind == "file"} if resumed else set()
        )
        outcome = Outcome()
        with open_writer(
            self._project, resumed.turn if resumed else Turn(cause="undo", undoes=undoes)
        ) as writer:
            contents = self._contents(writer.folder)
            for delta, checkpoint, _ in parts:
                if checkpoint and delta.damaged:
                    repair = git_repair.Repair(writer, contents, checkpoint)
                    repair.run(delta.damaged)
                    outcome.failed |= repair.failed
                    self._compare_repaired(delta, checkpoint)
                undo_git.take_back(writer, contents, outcome, delta)
                if not checkpoint:
                    undo_staged.take_back(writer, contents, outcome, delta)
                FileUndo(writer, contents, outcome, done).take_back(delta)
            if undoes and not outcome.failed:
                writer.finish()
            number = writer.turn.number
        return number if number and Log(self.journal.path(number)).entries else None, outcome

    def _compare_repaired(self, delta: Delta, then: Checkpoint) -> None:
        """Git could not tell what had changed in a damaged repository."""
        for place in map(os.fsdecode, then.repositories):
            is_repaired = {os.path.join(place, ".git"), os.path.join(place, ".git/objects")} & set(
                delta.damaged
            )
            if is_repaired and (now := read_repository(self._project, place)):
                delta.git[place] = restoring.of_repository(self._project, then, place, now, Delta())
