"""Preventing a guest from making the host's git run its programs.

The hooks and config of a shared folder's own repository are read-only in the share. Paths that do not exist
yet, and nested repositories, cannot be made read-only. Those are compared with their state before the guest
ran, and anything new is quarantined. Host and guest write as the same user, so a change is accepted as the
user's only if the guest cannot have made it.
"""

import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from sbx.errors import SbxError
from sbx.workspace import git, nofollow, plants, protection, scan
from sbx.workspace.covers import Covers
from sbx.workspace.plants import Suspect
from sbx.workspace.record import Ledger
from sbx.workspace.watch import Event

# Seconds to wait for the event of any write that raced with a replacement.
_SETTLING = 0.25
_GITLINK = re.compile(rb"(?:^|(?<=\0))160000 \w+ \d\t([^\0]*)")


class GitGuard:
    def __init__(
        self,
        covers: Covers,
        writable: Sequence[str],
        own: dict[str, str],
        whole: dict[str, bool],
        ledger: Ledger,
        report: Callable[[str, str], None],
    ) -> None:
        """`own` maps each shared work tree to its git folder, and `whole` to whether all of that is
        read-only.
        """
        self._covers, self._writable, self._own, self._whole = covers, writable, own, whole
        self._ledger, self._report = ledger, report
        # Folders that have a `.git`, or are one.
        self.places: set[str] = set(own)
        self.folders: set[str] = set()
        self.read_only: set[str] = set()
        self.unsettled = False
        self._vacant: dict[str, str] = {}
        self._versions: dict[str, object] = {}
        self._turn = threading.Lock()
        self._vouched: dict[str, tuple[float, bytes | None]] = {}
        self._doubted: set[str] = set()
        self._recovered: set[str] = set()

    def protect(self, guest_ran: bool = False) -> None:
        for work_tree, git_dir in self._own.items():
            found = protection.of_repository(work_tree, git_dir, self._writable, self._whole[work_tree])
            self._vacant = self._vacant | dict.fromkeys(found.vacant, git_dir)
            with self._turn:
                uncovered = self._covers.protect(found.read_only - self.read_only)
                self.read_only |= found.read_only
                if guest_ran:
                    self._ledger.exposed |= set(map(plants.digest, uncovered))
            self._covers.pin(found.pinned)

    def concerns(self, path: str) -> bool:
        return path in self.read_only or path in self._vacant or path.endswith("/.git")

    def hear(self, events: Sequence[Event]) -> bool:
        """Protect again the files that the host replaced. Returns whether there were any.

        Only the host can rename over a protected file. Any further event on it may be the guest's.
        """
        with self._turn:
            if any(event.overflowed for event in events):
                self._doubted |= self.read_only
            mine = sorted(event for event in events if event.path in self.read_only)
            uncovered = self._covers.protect({event.path for event in mine})
            for path, group in itertools.groupby(mine, lambda event: event.path):
                heard = list(group)
                was_open = path in uncovered or path in self._recovered
                self._recovered.discard(path)
                if was_open or any(event.vanished for event in heard):
                    self._ledger.exposed.add(plants.digest(path))
                if was_open and len(heard) == 1 and heard[0].moved_in:
                    self._vouched[path] = time.monotonic(), nofollow.read(path)
                else:
                    self._doubted.add(path)
        return bool(uncovered)

    def audit(self, *, trusting: bool = False, at_rest: bool = False) -> None:
        """Quarantine new hooks and settings. With `trusting`, accept them all as the user's instead."""
        self.unsettled = False
        self.places = {place for place in self.places if os.path.isdir(place)}
        waiting, seen, folders = list(self.places), set(), set()
        for place in waiting:
            if place in seen or (root := self._root_of(place)) is None:
                continue
            seen.add(place)
            if not os.path.lexists(entry := f"{place}/.git"):
                git_dir = None
            elif git_dir := git.named_git_dir(place):
                if self._root_of(git_dir) is not None:
                    waiting.append(git_dir)
                elif not git.links_back(git_dir, place):
                    self._judge(place, [plants.whole(entry)], trusting)
            if plants.is_git_dir(
                [name for name in plants.GIT_DIR_NAMES if os.path.lexists(f"{place}/{name}")]
            ):
                found = plants.survey(place, root, at_rest)
                self._judge(place, found.suspects, trusting)
                waiting += [*found.inner, git.common_dir(place)]
                folders.update(found.folders)
            if git_dir:
                linked = self._gitlinks(place, git_dir)
                self.places.update(linked)
                waiting += linked
        self.folders = folders
        for path, git_dir in self._vacant.items():
            if os.path.lexists(path) and path not in self.read_only:
                self._judge(git_dir, [plants.whole(path)], trusting)
        with self._turn:
            self._doubted = {path for path in self._doubted if not os.path.lexists(path)}
        settings = [f"{git.common_dir(git_dir)}/config" for git_dir in self._own.values()]
        if not self.unsettled and [path for path in settings if self._changed(path)] and not trusting:
            self.protect(guest_ran=True)

    def _root_of(self, path: str) -> str | None:
        return next((root for root in self._writable if nofollow.below(path, root) is not None), None)

    def _changed(self, path: str) -> bool:
        if (version := scan.version(path)) is None:
            return False
        before, self._versions[path] = self._versions.get(path), version
        return before != version

    def _gitlinks(self, place: str, git_dir: str) -> list[str]:
        """The submodule paths in the index. `git status` enters each of them, wherever it is."""
        if not self._changed(f"{git_dir}/index"):
            return []
        try:
            listing = git.Git(git_dir, place).attempt("ls-files", "-s", "-z", timeout=20).stdout
        except (SbxError, OSError):
            self._report(f"{git_dir}/index", "could not be checked for nested repositories")
            return []
        return [
            os.path.realpath(os.path.join(place, os.fsdecode(path))) for path in _GITLINK.findall(listing)
        ]

    def blobs(self, paths: Iterable[str]) -> dict[str, str]:
        """What the nearest repository's index has for each path."""
        work_trees = sorted((place for place in self.places if os.path.lexists(f"{place}/.git")), key=len)
        asked: dict[str, list[str]] = {}
        for path in paths:
            for place in [place for place in work_trees if nofollow.below(path, place)][-1:]:
                asked.setdefault(place, []).append(path)
        found: dict[str, str] = {}
        for place, wanted in asked.items():
            repository = git.Git(git.named_git_dir(place) or "/dev/null", place, GIT_LITERAL_PATHSPECS="1")
            for start in range(0, len(wanted), 200):
                try:
                    done = repository.attempt("ls-files", "-s", "-z", "--", *wanted[start:][:200], timeout=20)
                except (SbxError, OSError):
                    break
                found |= {f"{place}/{each.path}": each.blob for each in git.parse_index(done.stdout)}
        return found

    def _judge(self, top: str, suspects: list[Suspect], trusting: bool) -> None:
        known = self._ledger.known
        for path, group in itertools.groupby(suspects, lambda each: each.path):
            if not (new := [each for each in group if each.mark not in known]):
                continue
            verdict = trusting or self._is_the_users(path)
            if verdict is None:
                self.unsettled = True
            elif verdict:
                known.update(mark for each in new for mark in (each.mark, each.subject))
            # A new remote does nothing until the user names it, but a changed one receives their next push.
            elif new := [each for each in new if not each.is_plain_address or each.subject in known]:
                self._disarm(top, new)

    def _is_the_users(self, path: str) -> bool | None:
        """Whether the user made this change. None if events about it may still arrive."""
        with self._turn:
            covering = {each for each in self.read_only if nofollow.below(path, each) is not None}
            if uncovered := self._covers.protect(covering):
                self._ledger.exposed |= set(map(plants.digest, uncovered))
                self._recovered |= uncovered
                return None
            if self._covers.live and any(
                plants.digest(each) not in self._ledger.exposed for each in covering
            ):
                return True
            if path in self._doubted or path not in self._vouched:
                return False
            when, content = self._vouched[path]
            if time.monotonic() < when + _SETTLING:
                return None
            del self._vouched[path]
            return content is not None and content == nofollow.read(path)

    def _disarm(self, top: str, suspects: list[Suspect]) -> None:
        path, parts = suspects[0].path, sorted({each.part for each in suspects})
        what = {"": "was moved aside", "line": "had lines taken out"}.get(parts[0])
        what = what or f"had {', '.join(parts[:8])}{' and more' * (len(parts) > 8)} taken out"
        try:
            self._report(path, f"{what}; the original is {plants.disarm(top, suspects)}")
        except FileNotFoundError:
            return
        except OSError as error:
            self._report(path, f"COULD NOT BE DISARMED ({error.strerror}): look at it before you run git")
