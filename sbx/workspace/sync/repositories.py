"""Keeping every repository of a project in step: the top one, submodules, and others inside it.

Each side has a repository of its own. One of the guest's that is gone, made anew or damaged means nothing for
the host's: it is repaired or seeded again. Only one that the guest made can be removed by it.
"""

import os
import time
from collections.abc import Collection
from typing import NamedTuple

from sbx.base.errors import SbxError
from sbx.tree import nofollow, versions
from sbx.tree.git_values import HEAD, REMOTES, SHARED, GitError, State, ids_in
from sbx.tree.replica import Replica
from sbx.tree.repository import CHANGED, LOCKED
from sbx.tree.wire import WireError
from sbx.workspace.sync.git_pair import Agreed, GitPair, GuestRepository, Tools, check
from sbx.workspace.sync.merge import Waiting
from sbx.workspace.sync.project_repository import MADE_IN_SANDBOX, ProjectRepository
from sbx.workspace.sync.record import RecentAgreements
from sbx.workspace.treatment import Treatment

# Seconds. Staging waits for the commit that usually follows, and a broken repository for its git to finish.
_STAGING, _REPAIR = 0.7, 3
_RETRY, _MAX_PAUSE = 0.1, 30
# Seconds in which a program that deletes the refs of a repository leaves none that git can open.
_DELETING = 0.25
_MAX_MADE = 200
_ID_LENGTHS = {"sha1": 40, "sha256": 64}


class Reading(NamedTuple):
    """Each side's repository, an error, or None if it has none."""

    host: State | GitError | None
    guest: GuestRepository | GitError | None


class Repositories:
    def __init__(self, host: Replica, tools: Tools, recent: RecentAgreements, after_crash: bool) -> None:
        self._recent = recent
        self._host, self._guest, self._tools = host, tools.guest, tools
        # By folder, the encoded `Agreed` of each repository.
        self.stored = dict(self._guest.agreed_repositories)
        self._after_crash = after_crash
        # By folder: what waits in each repository, and the refs that the host has.
        self.waiting: dict[str, dict[str, Waiting]] = {}
        self.host_refs: dict[str, Collection[str]] = {}
        self.moved = self.has_more = False
        self._seen: set[tuple[str, bool, bool]] = set()
        self._due: dict[str, float] = {}
        self._pauses: dict[str, float] = {}
        # Since when each has been given time, and those that were repaired since they were last in step.
        self._since: dict[str, float] = {}
        self._repaired: set[str] = set()
        self._doubted = set(self.stored) if after_crash else set()
        self._checked: set[str] = set()

    @property
    def next_due(self) -> float | None:
        return min(self._due.values(), default=None)

    def read(self, flush: bool) -> dict[str, Reading]:
        """Call it before the files are listed, so that no commit crosses ahead of its files."""
        now, host, guest = time.monotonic(), self._host, self._guest
        wanted = {path for path, due in self._due.items() if flush or due <= now}
        host.drain()
        wanted |= host.changed_repositories | guest.begin() | set(self.waiting if flush else ())
        host.changed_repositories.clear()
        return {path: self._read(path) for path in sorted(wanted & self._known())}

    def _known(self) -> set[str]:
        return {*self._host.places.repositories, *self._guest.repositories, *self.stored, *self.waiting}

    def _repository(self, path: str) -> ProjectRepository | None:
        self._host.places.of(path)
        return self._tools.paths.repository(path)

    def _read(self, path: str) -> Reading:
        host: State | GitError | None = None
        if repository := self._repository(path):
            self._host.watch(path, repository.values)
            try:
                host = repository.values.read()
            except GitError as error:
                host = error
        if self._after_crash and path not in self._checked:
            self._checked.add(path)
            self._repair(path, after_crash=True)
        try:
            guest = self._guest.git("read", GuestRepository | None, path=path)
            if guest:
                check(guest.state, _ID_LENGTHS.get(guest.format, 0))
        except (GitError, WireError) as error:
            return Reading(host, GitError(str(error)))
        return Reading(host, guest)

    def _agreed(self, path: str, format: str) -> Agreed:
        return Agreed.decoded(self.stored.get(path, "{}"), _ID_LENGTHS.get(format, 0))

    def _store(self, path: str, agreed: Agreed | None) -> None:
        if (text := agreed.encoded() if agreed else "") != self.stored.get(path, ""):
            self.stored = {key: each for key, each in (self.stored | {path: text}).items() if each}
            self._guest.tell("agree-repository", path, text)
            self.moved = True

    def _repair(self, path: str, after_crash: bool) -> bool:
        repository = self._repository(path)
        agreed = self._agreed(path, repository.values.format if repository else "sha1")
        self._doubted.add(path)
        try:
            sound = {agreed.guest: sorted(ids_in(agreed.refs.values()))}
            self._guest.git("repair", path=path, sound=sound, after_crash=after_crash)
        except GitError:
            return False
        return True

    def run(self, readings: dict[str, Reading], flush: bool) -> None:
        # One that has come or gone on a side, or whose folder has got its files, is looked at too.
        present = {(path, path in self._guest.repositories, self._has_files(path)) for path in self._known()}
        appeared, self._seen = {each[0] for each in present ^ self._seen}, present
        for path in sorted({*readings, *appeared}):
            self._due.pop(path, None)
            self.waiting.pop(path, None)
            try:
                self._run(path, readings.get(path) or self._read(path), flush)
            except (GitError, versions.HeldError, SbxError, OSError) as error:
                if isinstance(error, ConnectionError | BlockingIOError):
                    raise
                self.waiting[path] = {HEAD: Waiting(str(error), True)}
                self._due[path] = time.monotonic() + _REPAIR
        self._after_crash = False

    def _has_files(self, path: str) -> bool:
        """Whether the guest has the folder, with something in it that is synced."""
        if not path or not versions.is_folder(self._guest.version(path)):
            return not path
        try:
            return any(f"{path}/{name}" in self._host.base for name, _ in self._host.folder.entries(path))
        except (OSError, versions.HeldError):
            return False

    def _gives_time(self, path: str, seconds: float, flush: bool) -> bool:
        due = self._since.setdefault(path, time.monotonic()) + seconds
        if not flush and time.monotonic() < due:
            self._due[path] = due
            return True
        del self._since[path]
        return False

    def _run(self, path: str, reading: Reading, flush: bool) -> None:
        repository, (host, guest) = self._repository(path), reading
        if isinstance(host, GitError):
            raise GitError(f"on the host, {host}")
        if not (repository and host):
            self._without_host(path, guest, flush)
            return
        self.host_refs[path] = host.refs.keys()
        if not repository.is_its_own:
            raise GitError("on the host, its repository does not name this folder as its work tree")
        format = repository.values.format
        agreed = self._agreed(path, format)
        if agreed.host != repository.identity:
            agreed = Agreed(host=repository.identity)
        broken = guest.state.broken if isinstance(guest, GuestRepository) else ()
        is_broken = any(name.startswith(SHARED) for name in broken)
        if isinstance(guest, GuestRepository) and guest.format == format and not is_broken:
            self._carry(repository, agreed, host, guest, flush)
        elif path in self.stored and self._gives_time(path, _REPAIR, flush):
            self.waiting[path] = {HEAD: Waiting("", guest is not None)}
        elif guest is None and self._can_go(repository, agreed, host):
            self._tools.writer.remove_repository(path)
            self._store(path, None)
            self.has_more = True
        elif (
            guest is not None
            or self._has_files(path)
            or (path not in self.stored and path in self._host.base and self._guest.version(path))
        ):
            is_mended = guest is not None and path not in self._repaired and self._repair(path, False)
            if not is_mended:
                self._guest.git("create", path=path, format=format)
            self._repaired.add(path)
            self._doubted.add(path)
            if isinstance(again := self._read(path).guest, GuestRepository) and again.format == format:
                self._carry(repository, agreed, host, again, flush)
            else:
                self._due[path], self.has_more = time.monotonic() + _REPAIR, is_mended
                self.waiting[path] = {HEAD: Waiting(f"in the sandbox, {again}", True)}
        elif path in self.stored:
            self.waiting[path] = {HEAD: Waiting("the sandbox deleted its files; your repository stays")}

    def _can_go(self, repository: ProjectRepository, agreed: Agreed, host: State) -> bool:
        """The guest made it, and the user has added nothing to it."""
        is_embedded = repository.git.git_dir == f"{repository.work_tree}/.git"
        return (
            repository.is_made_in_sandbox
            and bool(repository.path and is_embedded and not self._tools.read_only)
            and repository.path not in self._doubted
            and (host.refs, host.staged, host.busy, host.elsewhere) == (agreed.refs, agreed.staged, "", [])
            and host.stashes.keys() <= agreed.stashes.keys()
        )

    def _carry(
        self, repository: ProjectRepository, agreed: Agreed, host: State, guest: GuestRepository, flush: bool
    ) -> None:
        path = repository.path
        if path in self._doubted:
            agreed.guest, had = "", self._recent.had
            agreed.refs |= {k: v for k, v in guest.state.refs.items() if had(f"{path}/.git/{k}", v)}
        pair = GitPair(self._tools, repository, agreed, host, guest)
        if pair.can_wait and not pair.is_in_step and self._gives_time(path, _STAGING, flush):
            return
        self._since.pop(path, None)
        if pair.takes_back and not self._lasts(path, guest):
            self._due[path], self.has_more = 0, True
            return
        self._doubted.discard(path)
        before = agreed.refs
        try:
            pair.run()
        finally:
            news = (each for each in agreed.refs.items() - before.items() if each[0].startswith(SHARED))
            self._recent.note({f"{path}/.git/{name}": value for name, value in news})
            self._store(path, agreed)
        if pair.waiting:
            self.waiting[path] = pair.waiting
        if pair.is_damaged and path not in self._repaired:
            self._repaired.add(path)
            self._guest.git("repair", path=path, sound={}, after_crash=False)
            self.has_more = True
        elif not pair.is_damaged:
            self._repaired.discard(path)
        pause = self._pauses.pop(path, 0)
        if LOCKED in (host.busy, guest.state.busy) or pair.is_passing:
            self._pauses[path] = min(2 * pause or _RETRY, _MAX_PAUSE)
            self._due[path] = time.monotonic() + self._pauses[path]
            reasons = {each.why.partition(", ")[2] for each in pair.waiting.values()}
            self.has_more |= flush and CHANGED in reasons

    def _lasts(self, path: str, guest: GuestRepository) -> bool:
        """Halfway through `rm -rf .git`, branches look deleted, or reset to their packed values."""
        time.sleep(_DELETING)
        again = self._read(path).guest
        return isinstance(again, GuestRepository) and again.identity == guest.identity

    def _without_host(self, path: str, guest: GuestRepository | GitError | None, flush: bool) -> None:
        self.host_refs[path] = ()
        if guest is None:
            self._store(path, None)
        elif isinstance(guest, GitError):
            raise GitError(f"in the sandbox, {guest}")
        elif (agreed := self._agreed(path, guest.format)).guest == guest.identity:
            own = {name: value for name, value in guest.state.refs.items() if not name.startswith(REMOTES)}
            has_new_stashes = guest.state.stashes.keys() - agreed.stashes.keys()
            if own.items() - agreed.refs.items() or has_new_stashes:
                raise GitError("the host's repository is gone, and the sandbox has new commits in it")
            if not self._gives_time(path, _REPAIR, flush):
                self._guest.git("remove", path=path)
                self._store(path, None)
        elif why := self._reason_not_to_make(path):
            self.waiting[path] = {HEAD: Waiting(why, True)}
        else:
            self._tools.writer.make_repository(
                path, {MADE_IN_SANDBOX: "true"}, f"--object-format={guest.format}"
            )
            self._host.places.forget()
            if repository := self._repository(path):
                # Not its branches: the user may have committed already, and the guest has not deleted that.
                head = {HEAD: repository.values.read().refs[HEAD]}
                agreed = Agreed(refs=head, host=repository.identity, guest=guest.identity)
                self._doubted.discard(path)
                self._store(path, agreed)
                self._due[path], self.has_more = 0, True

    def _reason_not_to_make(self, path: str) -> str | None:
        paths, host = self._tools.paths, self._host
        if self._tools.read_only:
            return "git is read-only"
        if len(host.places.repositories) >= _MAX_MADE:
            return f"the project has {_MAX_MADE} repositories already"
        if path and (path not in host.base or paths.treatment(path, True, is_link=True) != Treatment.SHARED):
            return "it is a repository in a folder that is not synced both ways"
        # A repository has rules of its own, so those above it would no longer cover the host's files in it.
        is_own = (each for each, version in host.reported.items() if versions.is_own(version))
        if path and any(nofollow.is_within(each, [path]) for each in is_own):
            return "it is a new repository in a folder where the host has ignored files"
        if host.folder.stat(os.path.join(path, ".git")):
            return "on the host, something else has its name"
        return None
