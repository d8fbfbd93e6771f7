"""Bringing the working files of both sides into step, a round at a time.

`treatment` says whether a path may cross, and `merge` which way it goes. Nothing that the guest says is taken
on trust, and each write on the host goes through the journal's writer.
"""

import contextlib
import errno
import functools
import io
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator

from sbx.tree import nofollow, versions
from sbx.tree.reading import CHANGED, Reader
from sbx.tree.replica import Replica
from sbx.tree.versions import ABSENT, IGNORED, IGNORED_FOLDER, OWN, HeldError, Item, is_folder
from sbx.workspace import git
from sbx.workspace.sync.merge import DELETIONS, OVER_FOLDERS, Step, Waiting, merge
from sbx.workspace.sync.project_paths import ProjectPaths, exposed_by, holds_back
from sbx.workspace.sync.record import HeldChanges
from sbx.workspace.sync.remote import RemoteReplica
from sbx.workspace.treatment import Treatment
from sbx.workspace.writer import Writer

_HEAD = re.compile(rb"ref:|[0-9a-fA-F]{40}")


def makes_a_repository(item: Item) -> bool:
    is_head = item.path.rpartition("/")[2] == "HEAD"
    return is_head and (versions.is_link(item.version) or bool(_HEAD.match(item.data(100))))


def bare_repository_test(folder: Reader) -> Callable[[str], bool]:
    """For whether a path is in a bare repository. Git obeys the settings of any folder that looks like one.

    They are all the user's, since the guest can make none. The answers are good for one round.
    """

    @functools.cache
    def is_one(top: str) -> bool:
        head = folder.read(f"{top}/HEAD".lstrip("/"))
        with head.content or contextlib.nullcontext():
            return makes_a_repository(head)

    return lambda path: any(map(is_one, ("", *nofollow.parents(path))))


class ConflictCopies:
    """Keeps the losing version of a conflict. The copy is made on the host, and crosses like any new file."""

    def __init__(self, folder: Reader, write: Callable[[Item, str], None]) -> None:
        """`write` takes an item, and the version that it replaces."""
        self._folder, self._write = folder, write
        # Takes the path, and that of the copy.
        self.on_new: Callable[[str, str], None] = lambda path, copy: None
        # By path, the copy and its version, until the guest has taken the host's version.
        self._copies: dict[str, tuple[str, str]] = {}

    def keep(self, item: Item, doubted: bool) -> bool:
        """Returns whether it wrote. While the guest's file stays open, its versions go to the same copy."""
        if doubted and item.size() and not any(chunk.strip(b"\0") for chunk in item.chunks()):
            return False  # as a crash leaves a file
        copy, expected = self._copies.get(item.path) or self._earlier(item)
        if self._folder.version(copy) != expected:
            copy, expected = versions.conflict_name(item.path), ABSENT
        if expected != item.version:
            self._write(item._replace(path=copy), expected)
        self._copies[item.path] = copy, item.version
        if expected == ABSENT:
            self.on_new(item.path, copy)
        return expected != item.version

    def forget(self, path: str) -> None:
        self._copies.pop(path, None)

    def _earlier(self, item: Item) -> tuple[str, str]:
        """A sync may have ended between making a copy and replacing the guest's file."""
        folder = item.path.rpartition("/")[0]
        with contextlib.suppress(OSError, HeldError):
            for name, _ in self._folder.entries(folder):
                copy = os.path.join(folder, name)
                if versions.conflict_origin(copy) == item.path and self._folder.version(copy) == item.version:
                    return copy, item.version
        return versions.conflict_name(item.path), ABSENT


_NOT_EMPTY = f"?{os.strerror(errno.ENOTEMPTY)}"
_WITHHELD = "it was ignored or hidden before; `git add` or `sbx include add` sends it"
_UNSTAGED = "it was ignored or secret until the sandbox or an undo had git track it; `git add` sends it"
_GITS_NAME, _NO_FILE = "git refuses that name", "on the host, something that is no file has that name"
# Why the guest's version of a path stays there.
_REASONS = {
    Treatment.READ_ONLY: "it is in a read-only mount",
    Treatment.STORED: "git filters it or skips its edits, so the sandbox has what git stores",
    Treatment.IGNORED: "your git ignores it; `sbx include add` brings it",
    Treatment.SECRET: "it is named like a secret, and git does not track it",
    Treatment.HIDDEN: "it is hidden",
    Treatment.WORKTREE: "on the host, it is in a worktree of its own",
    Treatment.WITHHELD: f"each side has its own, as {_WITHHELD}",
}
_UNREAD = (IGNORED, IGNORED_FOLDER)
_ONE_WAY = (Treatment.READ_ONLY, Treatment.INSTRUCTIONS, Treatment.STORED)


class FileSync:
    def __init__(
        self, host: Replica, guest: RemoteReplica, paths: ProjectPaths, writer: Writer, held: HeldChanges
    ) -> None:
        self.host, self.guest, self.paths, self.writer, self._held = host, guest, paths, writer, held
        self.copies = ConflictCopies(host.folder, self._write)
        self.waiting: dict[str, Waiting] = {}
        # The paths at which the guest may have lost a write in a crash.
        self.doubted: set[str] = set()
        # Whether anything was agreed, and whether another round has work because of this one.
        self.moved = self.has_more = False
        # What the guest is to report in the next round, whatever its rules say.
        self.wanted: set[str] = set()
        # Whether the guest's files are another folder's, so that it must keep none that does not cross.
        self.is_inherited = False
        self._kept_folders: set[str] = set()
        # For each file with a git filter, the index's entry and the version of its content.
        self._stored: dict[str, tuple[git.Entry | None, str]] = {}
        self._is_in_bare = bare_repository_test(host.folder)

    def _base(self, path: str) -> str:
        return self.host.base.get(path, ABSENT)

    def _agree(self, agreed: dict[str, str]) -> None:
        self.moved |= bool(agreed)
        self.host.agree(agreed)
        self.guest.agree(agreed)

    def agree_again(self, agreed: dict[str, str]) -> None:
        """The guest has lost these agreements. The host may have something else by now."""
        now = {path: self.host.reported.get(path, self._base(path)) for path in agreed}
        self._agree(agreed)
        self.host.reported.update({path: each for path, each in now.items() if each != agreed[path]})

    def _wait(self, path: str, why: str, passing: bool = False) -> None:
        guest = self.guest.version(path)
        is_news = guest not in (self._base(path), ABSENT) and not versions.is_own(guest)
        is_covered = self.waiting.get(path.rpartition("/")[0], Waiting("?")).why == why
        said = "" if is_covered and not passing else why
        self.waiting[path] = Waiting(said, is_news and not is_folder(guest), passing)

    def run(self, paths: Collection[str]) -> None:
        """Deal with these paths, as both replicas last reported them."""
        self._is_in_bare = bare_repository_test(self.host.folder)
        asked = {*paths, *(up for path in paths for up in nofollow.parents(path) if up in self.waiting)}
        steps, agreed, forgotten = dict[str, Step](), dict[str, str](), list[str]()
        for path in sorted(asked):
            self.waiting.pop(path, None)
            if found := self._decide(path, agreed, forgotten):
                steps[path] = found
        self._keep_needed_folders(steps)
        self._agree(agreed)
        self.host.forget(forgotten)
        self.guest.forget(forgotten)
        self.has_more |= bool(forgotten)
        self.moved |= bool(forgotten)
        self.paths.save()
        self._move_files(steps)
        for phase in range(OVER_FOLDERS + 1):
            chosen = [(path, step) for path, step in steps.items() if step.phase == phase]
            self._transfer(dict(reversed(chosen) if phase == DELETIONS else chosen))
        for path in asked - self.waiting.keys():
            self.doubted.discard(path)
            self._kept_folders.discard(path)
            self.copies.forget(path)
            self._held.drop(path)
        self.host.folder.leave()

    def _decide(self, path: str, agreed: dict[str, str], forgotten: list[str]) -> Step | None:
        base, guest = self._base(path), self.guest.version(path)
        host = self.host.reported.get(path, base)
        if OWN in (host, guest) or versions.in_git_dir(path):
            if base:
                forgotten.append(path)
            elif guest != ABSENT and not versions.is_own(guest):
                self._wait(path, _GITS_NAME if versions.in_git_dir(path) else _NO_FILE)
            return None
        kind = next(
            (each for each in (host, guest, base) if each and (each[0] != "?" or each == IGNORED_FOLDER)), ""
        )
        folder = host != IGNORED and (is_folder(kind) or kind == IGNORED_FOLDER)
        how = self.paths.treatment(path, folder, is_link=versions.is_link(guest))
        if how == Treatment.STORED:
            host = self._stored_version(path)
        else:
            self._stored.pop(path, None)
        if not how.reaches_guest and how != Treatment.STORED:
            return self._leave_alone(path, how, host, agreed, forgotten)
        if versions.is_own(host):  # its treatment has changed since it was looked at
            self.host.look_again(trees=[path])
            self.has_more = True
        elif versions.is_own(guest):
            if host != ABSENT:
                self.wanted.add(path)
                self.has_more = True
        elif versions.is_held(guest):
            why = self._unless_covered(path, f"in the sandbox, {guest[1:]}")
            self.waiting[path] = Waiting(why, unsaved=True, passing=True)
        elif versions.is_held(host):
            self._wait(path, self._unless_covered(path, f"on the host, {host[1:]}"), passing=True)
        elif host != guest:
            return self._step(path, how, base, host, guest)
        elif host != base:
            agreed[path] = host
        return None

    def _stored_version(self, path: str) -> str:
        found = self.paths.stored_form(path)
        entry = found[1] if found else None
        if path not in self._stored or self._stored[path][0] != entry:
            self._stored[path] = entry, self._stored_item(path).version
        return self._stored[path][1]

    def _stored_item(self, path: str) -> Item:
        """What the guest gets of a file with a git filter: the form in the index, such as ciphertext."""
        if not (found := self.paths.stored_form(path)):
            return Item(path, ABSENT)
        content = found[0].git("cat-file", "blob", found[1].blob)
        kind = "755" if found[1].mode == git.EXECUTABLE else "644"
        return Item(path, versions.of(kind, [content]), io.BytesIO(content))

    def _unless_covered(self, path: str, why: str) -> str:
        """A folder stands for all that is in it."""
        return "" if self.waiting.get(path.rpartition("/")[0], Waiting("")).passing else why

    def _leave_alone(
        self, path: str, how: Treatment, host: str, agreed: dict[str, str], forgotten: list[str]
    ) -> Step | None:
        base, guest = self._base(path), self.guest.version(path)
        is_wanted = guest != ABSENT and not versions.is_own(guest)
        must_go = host == ABSENT or how in (Treatment.HIDDEN, Treatment.WORKTREE) or self.is_inherited
        if base and guest == base and must_go:
            return Step(ABSENT, guest, host_wins=True)
        if base:
            forgotten.append(path)
        elif how == Treatment.WITHHELD and host == IGNORED_FOLDER and is_folder(guest):
            agreed[path] = guest  # each file in it is then judged by itself
            self.host.look_again(trees=[path])
            self.has_more = True
        elif is_wanted:
            self._wait(path, _REASONS[how])
        elif how == Treatment.WITHHELD:
            self._wait(path, _WITHHELD)
        return None

    def _step(self, path: str, how: Treatment, base: str, host: str, guest: str) -> Step | None:
        step = merge(base, host, guest, path in self.doubted, path in self._kept_folders)
        if step.host_wins and not step.keeps_both:
            return step
        if how in _ONE_WAY:
            if guest == ABSENT or path in self.doubted:
                return Step(host, guest, host_wins=True)
            if how != Treatment.INSTRUCTIONS:
                self._wait(path, _REASONS[how])
            return None
        if self._is_in_bare(path):
            self._wait(path, "it is in a bare repository")
            return None
        is_plain = all(is_folder(each) or each == ABSENT for each in (host, guest))
        why = "your machine would run or obey it" if how == Treatment.GUARDED and not is_plain else None
        if not (why or step.host_wins) and os.path.basename(path) == ".gitignore":
            why = self._exposure(path, guest)
        if why and (path in self.doubted or self._held.is_denied(path, host, guest)):
            return Step(host, guest, host_wins=True)
        if why:
            self._offer(path, host, guest, why)
            return None
        return step

    def _exposure(self, path: str, guest: str) -> str | None:
        own = {k: v == IGNORED_FOLDER for k, v in self.host.reported.items() if v in _UNREAD}
        why = None
        for item in self.guest.read([path] if own else []):
            if item.version != guest:
                why = CHANGED
            elif exposed := exposed_by(self.paths, item, own):
                why = f"your git would no longer ignore your {exposed}"
        return why

    def _offer(self, path: str, host: str, guest: str, why: str) -> None:
        passing = why == CHANGED
        for item in () if passing or self._held.has(path, host, guest) else self.guest.read([path]):
            try:
                if item.version != guest:
                    raise HeldError(CHANGED)
                self._held.hold(item, host, why)
            except (HeldError, OSError) as error:
                why, passing = versions.held(error)[1:], item.version != guest
        self._wait(path, why, passing)

    def _keep_needed_folders(self, steps: dict[str, Step]) -> None:
        staying = {path.rpartition("/")[0] for path, step in steps.items() if step.winner != ABSENT}
        needed = {each for folder in staying for each in (folder, *nofollow.parents(folder))}
        for path in needed & steps.keys():
            step = steps[path]
            if not is_folder(step.winner) and (is_folder(step.host) or is_folder(step.guest)):
                steps[path] = merge(self._base(path), step.host, step.guest, False, True)

    def _move_files(self, steps: dict[str, Step]) -> None:
        """A deletion and a new file of the same content are a move."""
        gone: dict[tuple[bool, str], list[str]] = {}
        for path, step in steps.items():
            version = step.guest if step.host_wins else step.host
            if step.winner == ABSENT and versions.is_file(version):
                gone.setdefault((step.host_wins, version), []).append(path)
        for new, step in list(steps.items()) if gone else ():
            sources = gone.get((step.host_wins, step.winner), [])
            is_move = len(sources) == 1 and ABSENT in (step.host, step.guest)
            if is_move and self._is_plain(new, sources[0]) and self._move_file(sources[0], new, step):
                del steps[sources.pop()], steps[new]

    def _is_plain(self, new: str, old: str) -> bool:
        """Whether a move needs no look at the content, and no folder that is yet to be made."""
        folder = new.rpartition("/")[0]
        return (
            (not folder or (is_folder(self._base(folder)) and folder not in self.host.reported))
            and not self.paths.secrets.secret_unless_tracked(new)
            and os.path.basename(new) != "HEAD"
            and all(self.paths.treatment(each, False) == Treatment.SHARED for each in (old, new))
        )

    def _move_file(self, old: str, new: str, step: Step) -> bool:
        if not step.host_wins:
            try:
                self.writer.move_file(old, new, step.winner)
            except (HeldError, OSError):
                return False
        elif not self.guest.move(old, new, step.winner):
            return False
        self._agree({old: ABSENT, new: step.winner})
        return True

    def _transfer(self, steps: dict[str, Step]) -> None:
        conflicts = [path for path, step in steps.items() if step.keeps_both and step.host_wins]
        for item in self.guest.read(conflicts):
            self._keep_copy(item, steps[item.path].guest, self._objection(item))
        for path, step in steps.items():
            if step.keeps_both and not step.host_wins:
                for item in self.host.read([path]):
                    self._keep_copy(item, step.host, None)
        ready = {path: step for path, step in steps.items() if path not in self.waiting}
        self._take({path: step for path, step in ready.items() if not step.host_wins})
        self._send({path: step for path, step in ready.items() if step.host_wins})

    def _keep_copy(self, item: Item, listed: str, objection: str | None) -> None:
        if objection or not _is_current(item, listed):
            self._wait(item.path, objection or CHANGED, passing=not objection)
            return
        try:
            self.has_more |= self.copies.keep(item, item.path in self.doubted)
        except (HeldError, OSError) as error:
            self._wait(item.path, f"on the host, {versions.held(error)[1:]}", passing=True)

    def _objection(self, item: Item) -> str | None:
        """What only the guest's content can show."""
        if makes_a_repository(item):
            return "it would make a bare repository"
        if item.content and self.paths.secrets.secret_unless_tracked(item.path):
            how = self.paths.treatment(item.path, is_folder(item.version), item)
            return _REASONS[how] if how == Treatment.SECRET and item.version != ABSENT else None
        return None

    def _write(self, item: Item, expected: str) -> None:
        if item.version != ABSENT:
            self.writer.require_room(item.stored_size())
        self.writer.write(item, expected)

    def _take(self, steps: dict[str, Step]) -> None:
        unkept = self.writer.announce({path: (step.host, step.guest) for path, step in steps.items()})
        for path, why in unkept.items():
            self._wait(path, f"on the host, {why}", passing=True)
        taken = {}
        try:
            for item in self.guest.read([path for path in steps if path not in unkept]):
                path, step = item.path, steps[item.path]
                if not _is_current(item, step.guest):
                    self._wait(path, CHANGED, passing=True)
                elif objection := self._objection(item):
                    self._wait(path, objection)
                elif failed := self.host.write([(item, step.host)], self._write):
                    self._failed("on the host", path, step, failed[path])
                else:
                    taken[path] = item.version
        finally:
            self.writer.withdraw()
        if unpinned := self.paths.own.pinned.intersection(taken):
            self.paths.remember(lambda own: own.pinned.difference_update(unpinned))
        self.moved |= bool(taken)
        self.guest.agree(taken)

    def _send(self, steps: dict[str, Step]) -> None:
        sent = {}

        def items() -> Iterator[tuple[Item, str]]:
            for item in self._host_items(steps):
                if why := self._reason_to_keep(item, steps[item.path].host):
                    self._wait(item.path, why, passing=why == CHANGED)
                else:
                    sent[item.path] = item.version
                    yield item, steps[item.path].guest

        for path, why in self.guest.write(items()).items() if steps else ():
            del sent[path]
            self._failed("in the sandbox", path, steps[path], why)
        self.moved |= bool(sent)
        self.host.agree(sent)
        # What the host has there is not what was sent.
        self.host.look_again(path for path, version in sent.items() if not version or path in self._stored)

    def _host_items(self, steps: dict[str, Step]) -> Iterable[Item]:
        for path, step in steps.items():
            if step.host == ABSENT:
                yield Item(path, ABSENT)
            elif path in self._stored:
                yield self._stored_item(path)
            else:
                yield from self.host.read([path])

    def _reason_to_keep(self, item: Item, listed: str) -> str | None:
        """Asked about the very copy that would go, since the file may have changed since it was judged."""
        path = item.path
        if not _is_current(item, listed):
            return CHANGED
        if item.version == ABSENT or path in self._stored:
            return None
        if item.version != listed or self.paths.secrets.secret_unless_tracked(path):
            self.paths.refresh()
            if not self.paths.treatment(path, is_folder(item.version), item).reaches_guest:
                return CHANGED
        return _UNSTAGED if holds_back(self.paths, item) else None

    def _failed(self, side: str, path: str, step: Step, why: str) -> None:
        if why != _NOT_EMPTY:
            self.has_more |= why[1:] == CHANGED
            self._wait(path, f"{side}, {why[1:]}", passing=True)
            if not step.host_wins or step.keeps_both:
                self.waiting[path] = self.waiting[path]._replace(unsaved=step.guest != ABSENT)
            elif step.guest == self._base(path):
                self.waiting[path] = self.waiting[path]._replace(unsaved=False)
            return
        # A deleted folder stays on the side that has files of its own in it.
        self.waiting[path] = Waiting("")
        side_of = self.guest if step.host_wins else self.host
        side_of.reported[path] = step.guest if step.host_wins else step.host
        if step.winner != ABSENT:
            self._kept_folders.add(path)
            self.wanted.add(path)
            self.has_more = True


def _is_current(item: Item, listed: str) -> bool:
    """A file that has changed again goes as it is now, or a busy log would never go."""
    are_files = versions.is_file(item.version) and versions.is_file(listed)
    return item.version == listed or (are_files and os.path.basename(item.path) != ".gitignore")
