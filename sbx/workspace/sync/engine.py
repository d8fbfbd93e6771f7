"""One round of a sync: folders that were moved, then the working files, then git."""

import os
import time

from sbx.tree import nofollow, versions
from sbx.tree.replica import Replica, rebase
from sbx.tree.versions import IGNORED, IGNORED_FOLDER, HeldError
from sbx.tree.wire import MAX_PATHS, WireError
from sbx.workspace import exposure
from sbx.workspace.project_paths import ProjectPaths
from sbx.workspace.sync.bare import BareRepositories
from sbx.workspace.sync.files import FileSync
from sbx.workspace.sync.recent import RecentAgreements
from sbx.workspace.sync.repositories import Repositories
from sbx.workspace.treatment import Treatment
from sbx.workspace.writer import Writer

# Seconds between tries of what could not cross. The pause doubles while the same paths wait.
_RETRY, _MAX_PAUSE = 1, 16
# The guest's git does not see these unless it tracks them.
_UNSEEN = (Treatment.IGNORED, Treatment.SECRET, Treatment.INSTRUCTIONS)
# What a move of the guest's may do to a synced path. Anything else is judged file by file.
_MOVABLE = (Treatment.SHARED, *_UNSEEN)


class Engine:
    def __init__(
        self,
        files: FileSync,
        repositories: Repositories,
        paths: ProjectPaths,
        writer: Writer,
        recent: RecentAgreements,
        after_crash: bool,
    ) -> None:
        """After a crash of the guest, what looks like its edit or deletion may be a write that it lost."""
        self.files, self.repositories, self.paths, self._writer = files, repositories, paths, writer
        self.host: Replica = files.host
        self.guest, self._doubting = files.guest, after_crash
        self._recent, self.host.on_agreed = recent, recent.note
        # Whether something has been agreed that the guest has yet to store.
        self.unsaved = False
        # Paths that were known to differ before the crash, such as a database that was in use.
        self.undoubted: set[str] = set()
        # When each of the guest's ignored files and folders was first reported.
        self.ignored: dict[str, float] = {}
        self._retried, self._pause, self._passing = 0.0, _RETRY, set[str]()
        self._has_new_rules = False
        # The tracked paths that the guest has been told of.
        self._told: set[str] = set()
        self.host.on_new_rules = lambda: setattr(self, "_has_new_rules", True)

    @property
    def next_due(self) -> float | None:
        """When there is work even without news, by the monotonic clock."""
        if self.files.has_more or self.repositories.has_more:
            return 0
        times = (self.repositories.next_due, self._retried + self._pause if self._passing else None)
        return min((each for each in times if each is not None), default=None)

    @property
    def is_dirty(self) -> bool:
        due = self.next_due
        return self.host.is_dirty or self.guest.is_dirty or (due is not None and due <= time.monotonic())

    def step(self, flush: bool = False) -> bool:
        """With `flush`, nothing is put off. Returns whether this round has made work for another."""
        files, repositories, paths = self.files, self.repositories, self.paths
        files.moved = files.has_more = repositories.moved = repositories.has_more = False
        self._writer.notice_undo()
        paths.refresh()
        readings = repositories.read(flush)
        moves = self.host.moves(), self.guest.moves()
        for new, old in moves[0].items():
            self._follow_host(old, new)
        for new, old in () if self._doubting else moves[1].items():
            self._follow_guest(old, new)
        if any(moves):  # a repository may be somewhere else now
            self.host.changed_repositories.update(readings)
            readings = {path: each for path, each in readings.items() if not path}
        again, reconsidered = self._to_retry(flush), self._apply_new_facts()
        ours = self.host.changes(again)
        wanted, files.wanted = files.wanted, set()
        theirs = self.guest.changes(
            wanted | {path for path in again if _is_unclear(self.guest.version(path))}
        )
        self._note_reports(theirs)
        paths.refresh()
        paths.find_filtered([*ours, *theirs])
        paths.is_first = False
        touched = {*ours, *theirs, *again, *reconsidered, *filter(paths.is_filtered, paths.changed)}
        touched |= paths.withheld
        paths.withheld = set()
        files.run(touched)
        if (passing := {path for path, each in files.waiting.items() if each.passing}) - self._passing:
            self._pause = _RETRY
        self._passing = passing
        self._note_unsent()
        repositories.run(readings, flush)
        paths.refresh()
        paths.save()
        self._recent.write()
        self._tell_tracked(touched | paths.changed)
        if len(self.host.base) + len(files.waiting) > MAX_PATHS:
            raise WireError(f"it has more than {MAX_PATHS:,} files and folders")
        self.unsaved |= files.moved or repositories.moved
        has_rules = any(os.path.basename(path) == ".gitignore" for path in touched)
        files.has_more |= bool(paths.changed or paths.changed_trees) or (has_rules and files.moved)
        return files.has_more or repositories.has_more

    def _to_retry(self, flush: bool) -> set[str]:
        is_due = flush or time.monotonic() >= self._retried + self._pause
        is_everything, self._has_new_rules = flush or self._has_new_rules, False
        if is_due:
            self._retried, self._pause = time.monotonic(), min(self._pause * (1 if flush else 2), _MAX_PAUSE)
        waiting = self.files.waiting.items()
        return {
            path
            for path, each in waiting
            if (is_due and each.passing) or (is_everything and (each.why or each.unsaved))
        }

    def _apply_new_facts(self) -> set[str]:
        """Returns the paths to decide on again, though neither side may report them."""
        paths, host = self.paths, self.host
        changed, trees, paths.changed, paths.changed_trees = paths.changed, paths.changed_trees, set(), set()
        closed = (path for path in changed if host.reported.get(path) == IGNORED_FOLDER)
        host.look_again(
            (path for path in changed if path not in host.base or path not in paths or path in host.reported),
            [*trees, *closed],
        )
        if changed:
            host.places.forget()
        known = (self.files.waiting, self.guest.reported)
        return {path for path in changed if paths.is_filtered(path) or any(path in each for each in known)}

    def _note_reports(self, theirs: dict[str, str]) -> None:
        if self._doubting:
            self._doubting, self.files.doubted = False, set(theirs) - self.undoubted
            had = {path: each for path, each in theirs.items() if self._recent.had(path, each)}
            self.files.agree_again(had)
        for path, version in theirs.items():
            if version in (IGNORED, IGNORED_FOLDER):
                self.ignored.setdefault(path, time.time())
            else:
                self.ignored.pop(path, None)

    def _note_unsent(self) -> None:
        host, paths = self.host, self.paths
        new = (path for path in self.files.waiting if path not in host.base and path in paths)
        if (
            unsent := sorted(path for path in new if _is_unclear(host.reported.get(path, "")))
        ) != paths.unsent:
            paths.unsent, self.files.has_more = unsent, True
            host.changed_repositories.update(host.places.repositories)

    def _tell_tracked(self, candidates: set[str]) -> None:
        """The guest passes over what its rules ignore. It learns the exceptions here, not from its index."""
        paths, changes = self.paths, {}
        for path in candidates:
            if path in self._told and path not in paths:
                changes[path] = False
            elif path not in self._told and path not in self.host.base and path in paths:
                changes |= {path: True} if paths.if_untracked(path) in _UNSEEN else {}
        self._told ^= changes.keys()
        self.guest.track(changes)
        self.files.has_more |= bool(changes)

    def _is_move(self, old: str, new: str) -> bool:
        base = self.host.base
        is_nested = nofollow.is_within(new, [old]) or nofollow.is_within(old, [new])
        return versions.is_folder(base.get(old, "")) and not (
            new in base or is_nested or versions.in_git_dir(new)
        )

    def _follow_host(self, old: str, new: str) -> None:
        if self._is_move(old, new):
            exposure.pin_moved(self.paths, old, new, now_at=new)
            if versions.is_folder(version := self.guest.version(old)) and self.guest.move(old, new, version):
                self._moved(old, new)

    def _follow_guest(self, old: str, new: str) -> None:
        if not (self._is_move(old, new) and self._may_move(old, new)):
            return
        missing = [each for each in nofollow.parents(new) if not self.host.folder.stat(each)]
        try:
            exposure.pin_moved(self.paths, old, new, now_at=old)
            self._writer.move_folder(old, new)
        except (HeldError, OSError):
            return
        self.guest.move(old, new, None)
        # The move made these. As agreed, they take the guest's permissions in this round.
        made = {each: self.host.version(each) for each in missing}
        for side in (self.host, self.guest):
            side.agree({each: version for each, version in made.items() if versions.is_folder(version)})
        self._moved(old, new)

    def _may_move(self, old: str, new: str) -> bool:
        paths, bare, prefix = self.paths, BareRepositories(self.host.folder), f"{old}/"
        if any(
            paths.treatment(each, True) != Treatment.SHARED or paths.is_fixed(each) or bare.hold(each)
            for each in (old, new)
        ):
            return False
        # A repository's settings mean the same wherever it is.
        repositories = {each for each in paths.places.repositories if nofollow.is_within(each, [old])}
        inner = [(path, version) for path, version in self.host.base.items() if path.startswith(prefix)]
        paths.find_filtered([new + path[len(old) :] for path, _ in inner])
        for path, version in inner:
            is_folder, is_link = versions.is_folder(version), versions.is_link(version)
            how = {
                paths.treatment(each, is_folder, is_link=is_link) for each in (path, new + path[len(old) :])
            }
            how -= {Treatment.GUARDED} if nofollow.is_within(path, repositories) else set()
            if not how.issubset(_MOVABLE) or (path.endswith("/HEAD") and bare.hold(path)):
                return False
        return not (
            exposure.move_exposes(paths, old, new)
            or any(path.startswith(prefix) for path in self.files.doubted)
        )

    def _moved(self, old: str, new: str) -> None:
        self.host.moved(old, new)
        self.repositories.moved_folder(old, new)
        rebase(self.files.waiting, old, new)
        rebase(self.ignored, old, new)
        self.files.moved = True


def _is_unclear(version: str) -> bool:
    return versions.is_held(version) and not versions.is_own(version)
