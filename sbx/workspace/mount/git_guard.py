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
from collections.abc import Callable, Iterator, Sequence

from sbx.base.errors import SbxError
from sbx.tree import nofollow
from sbx.tree.inotify import FileEvent
from sbx.workspace import git, quarantine, scan
from sbx.workspace.mount.share import PathMasks
from sbx.workspace.quarantine import Suspect
from sbx.workspace.record import GuardState

_FILES = (
    "hooks",
    "config",
    "config.worktree",
    "commondir",
    "gitdir",
    "info/attributes",
    "objects/info/alternates",
)


def named_by_settings(work_tree: str, git_dir: str) -> Iterator[str]:
    for origin, key, value in git.Git(git_dir).labelled_settings("origin"):
        if key == "core.hookspath" and value:
            yield os.path.join(work_tree, os.path.expanduser(value))
        elif key.startswith(("include.", "includeif.")) and key.endswith(".path") and value:
            yield os.path.join(os.path.dirname(origin.removeprefix("file:")), os.path.expanduser(value))


# Seconds to wait for the event of any write that raced with a replacement.
_RACE_TIME = 0.25
_GITLINK = re.compile(rb"(?:^|(?<=\0))160000 \w+ \d\t([^\0]*)")


class GitGuard:
    def __init__(
        self,
        masks: PathMasks,
        writable: Sequence[str],
        own: dict[str, str],
        whole: str | None,
        state: GuardState,
        report: Callable[[str, str], None],
    ) -> None:
        """`own` has each work tree's git folder. Of the work tree `whole`, nothing of git's may change."""
        self._masks, self._writable, self._own, self._whole = masks, writable, own, whole
        self._state, self._report = state, report
        # Folders that have a `.git`, or are one.
        self.places: set[str] = set(own)
        self.folders: set[str] = set()
        self.read_only: set[str] = set()
        self.undecided = False
        # Paths of hooks and included config that do not exist yet, but that git would use.
        self._absent: dict[str, str] = {}
        self._versions: dict[str, object] = {}
        self._lock = threading.Lock()
        self._replaced_by_host: dict[str, tuple[float, bytes | None]] = {}
        self._maybe_guest_written: set[str] = set()
        self._protected_again: set[str] = set()

    def protect(self, guest_ran: bool = False) -> None:
        for work_tree, git_dir in self._own.items():
            wanted, pinned = self._to_protect(work_tree, git_dir)
            read_only, absent = set[str](), set[str]()
            for path in (*wanted, *named_by_settings(work_tree, git_dir)):
                actual = os.path.realpath(path)
                pinned.add(os.path.normpath(path))
                if self._root_of(actual) and actual != work_tree:
                    (read_only if os.path.exists(actual) else absent).add(actual)
            self._absent = self._absent | dict.fromkeys(absent, git_dir)
            with self._lock:
                unmasked = self._masks.protect(read_only - self.read_only)
                self.read_only |= read_only
                if guest_ran:
                    self._state.exposed |= set(map(quarantine.digest, unmasked))
            self._masks.pin(pinned)

    def _to_protect(self, work_tree: str, git_dir: str) -> tuple[list[str], set[str]]:
        """Git's paths that a guest must not write, and those that it only must not rename or remove."""
        wanted = [f"{work_tree}/.git"] if not os.path.isdir(f"{work_tree}/.git") else []
        pinned = {f"{work_tree}/.git"}
        waiting = [common] if self._root_of(common := git.common_dir(git_dir)) else []
        if work_tree == self._whole:
            return wanted + waiting, pinned
        for folder in waiting:
            waiting += quarantine.inspect(folder, work_tree, [work_tree]).inner
            pinned.add(folder)
            if not os.path.lexists(f"{folder}/commondir"):
                nofollow.make_folder(f"{folder}/hooks")
            elif folder != git_dir and not self._root_of(
                git.follow(folder, nofollow.read(f"{folder}/gitdir") or b"/")
            ):
                # The guest cannot see this worktree, so its `git gc` would prune it as deleted.
                wanted.append(folder)
            wanted += [path for name in _FILES if os.path.lexists(path := f"{folder}/{name}")]
            if os.path.isdir(hooks := f"{folder}/hooks"):
                wanted += [path for name in os.listdir(hooks) if os.path.islink(path := f"{hooks}/{name}")]
        return wanted, pinned

    def concerns(self, path: str) -> bool:
        return path in self.read_only or path in self._absent or path.endswith("/.git")

    def handle_events(self, events: Sequence[FileEvent]) -> bool:
        """Protect again the files that the host replaced. Returns whether there were any.

        Only the host can rename over a protected file. Any further event on it may be the guest's.
        """
        with self._lock:
            if any(event.overflowed for event in events):
                self._maybe_guest_written |= self.read_only
            mine = sorted(event for event in events if event.path in self.read_only)
            unmasked = self._masks.protect({event.path for event in mine})
            for path, group in itertools.groupby(mine, lambda event: event.path):
                its_events = list(group)
                was_open = path in unmasked or path in self._protected_again
                self._protected_again.discard(path)
                if was_open or any(event.vanished for event in its_events):
                    self._state.exposed.add(quarantine.digest(path))
                if was_open and len(its_events) == 1 and its_events[0].moved_in:
                    self._replaced_by_host[path] = time.monotonic(), nofollow.read(path)
                else:
                    self._maybe_guest_written.add(path)
        return bool(unmasked)

    def audit(self, *, trusting: bool, at_rest: bool) -> None:
        """Quarantine new hooks and settings. With `trusting`, accept them all as the user's instead."""
        self.undecided = False
        self.places = {place for place in self.places if os.path.isdir(place)}
        waiting, seen, folders = list(self.places), set(), set()
        for place in waiting:
            if place in seen or (root := self._root_of(place)) is None:
                continue
            seen.add(place)
            if not os.path.lexists(entry := f"{place}/.git"):
                git_dir = None
            elif git_dir := git.git_dir_of(place):
                if self._root_of(git_dir) is not None:
                    waiting.append(git_dir)
                elif not git.links_back(git_dir, place):
                    self._judge(place, [quarantine.whole_file(entry)], trusting)
            if quarantine.is_git_dir(
                [name for name in quarantine.GIT_DIR_NAMES if os.path.lexists(f"{place}/{name}")]
            ):
                found = quarantine.inspect(place, root, self._own, at_rest)
                self._judge(place, found.suspects, trusting)
                waiting += [*found.inner, git.common_dir(place)]
                folders.update(found.folders)
            if git_dir:
                linked = self._gitlinks(place, git_dir)
                self.places.update(linked)
                waiting += linked
        self.folders = folders
        for path, git_dir in self._absent.items():
            if os.path.lexists(path) and path not in self.read_only:
                self._judge(git_dir, [quarantine.whole_file(path)], trusting)
        with self._lock:
            self._maybe_guest_written = {
                path for path in self._maybe_guest_written if not os.path.lexists(path)
            }
        settings = [f"{git.common_dir(git_dir)}/config" for git_dir in self._own.values()]
        if not self.undecided and [path for path in settings if self._changed(path)] and not trusting:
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

    def _judge(self, top: str, suspects: list[Suspect], trusting: bool) -> None:
        known = self._state.known
        for path, group in itertools.groupby(suspects, lambda each: each.path):
            if not (new := [each for each in group if each.fingerprint not in known]):
                continue
            verdict = trusting or self._is_the_users(path)
            if verdict is None:
                self.undecided = True
            elif verdict:
                known.update(fingerprint for each in new for fingerprint in (each.fingerprint, each.subject))
            # A new remote does nothing until the user names it, but a changed one receives their next push.
            elif new := [each for each in new if not each.is_plain_address or each.subject in known]:
                self._quarantine(top, new)

    def _is_the_users(self, path: str) -> bool | None:
        """Whether the user made this change. None if events about it may still arrive."""
        with self._lock:
            protecting = {each for each in self.read_only if nofollow.below(path, each) is not None}
            if unmasked := self._masks.protect(protecting):
                self._state.exposed |= set(map(quarantine.digest, unmasked))
                self._protected_again |= unmasked
                return None
            if self._masks.live and any(
                quarantine.digest(each) not in self._state.exposed for each in protecting
            ):
                return True
            if path in self._maybe_guest_written or path not in self._replaced_by_host:
                return False
            when, content = self._replaced_by_host[path]
            if time.monotonic() < when + _RACE_TIME:
                return None
            del self._replaced_by_host[path]
            return content is not None and content == nofollow.read(path)

    def _quarantine(self, top: str, suspects: list[Suspect]) -> None:
        path, parts = suspects[0].path, sorted({each.part for each in suspects})
        what = {"": "was moved aside", "line": "had lines taken out"}.get(parts[0])
        what = what or f"had {', '.join(parts[:8])}{' and more' if len(parts) > 8 else ''} taken out"
        try:
            self._report(path, f"{what}; the original is {quarantine.move_aside(top, suspects)}")
        except FileNotFoundError:
            return
        except OSError as error:
            self._report(path, f"COULD NOT BE QUARANTINED ({error.strerror}): look at it before you run git")
