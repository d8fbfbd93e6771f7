"""Bringing one repository of the host's and its counterpart in the guest into step.

Objects cross first, then the host changes, then the guest. What is agreed is stored last, so a sync that is
cut short anywhere only has work left.
"""

import contextlib
import hashlib
import io
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Collection, Container, Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from sbx.base.errors import SbxError
from sbx.base.files import scratch_folder
from sbx.tree import ignoring, nofollow
from sbx.tree.git_values import (
    BRANCHES,
    HEAD,
    REMOTES,
    SHARED,
    STASH,
    Checkout,
    Entries,
    GitError,
    State,
    Update,
    blobs_in,
    branch_of,
    commit_of,
    ids_in,
    lines,
)
from sbx.tree.versions import HeldError, Item, conflict_origin
from sbx.tree.wire import WireError, checked_path
from sbx.workspace import git, identity, objects, quarantine
from sbx.workspace.sync.merge import Plan, Waiting
from sbx.workspace.sync.project_paths import ProjectPaths, in_the_way, own_among
from sbx.workspace.sync.project_repository import MADE_IN_SANDBOX, ProjectRepository
from sbx.workspace.sync.remote import RemoteReplica
from sbx.workspace.sync.scope import Scope, renamed, tasks_in
from sbx.workspace.treatment import Treatment
from sbx.workspace.writer import Writer

Settings = dict[str, list[str]]

_ADDRESS = re.compile(r"(remote|submodule)\..+\.(push)?url")
# These describe the host's own copy, or need its keys.
_LOCAL = re.compile(
    r"extensions\..*|core\.(bare|worktree|repositoryformatversion|filemode|symlinks|ignorecase|precomposeunicode)"
    rf"|.*\.gpgsign|index\.sparse|{re.escape(MADE_IN_SANDBOX)}"
)


def carried_settings(repository: ProjectRepository) -> Settings:
    """What a guest's repository gets of the host's settings. Only keys that are known to be harmless go."""
    found: Settings = {}
    for key, value in repository.settings:
        if _ADDRESS.fullmatch(key):
            # A push address that is unusable was often made so on purpose.
            unusable = "disabled" if key.endswith("pushurl") else None
            if url := identity.without_credentials(value) or unusable:
                found.setdefault(key, []).append(url)
        elif not _LOCAL.fullmatch(key) and quarantine.is_harmless(key, value, "", ""):
            found.setdefault(key, []).append(value)
    if git.is_partial(repository.common) and not any(key.endswith(".promisor") for key in found):
        found[f"remote.{identity.HOST_REMOTE}.promisor"] = ["true"]
    return found


def settings_changes(before: Settings, now: Settings) -> dict[str, tuple[list[str], str]]:
    """As `GuestGit.configure` takes them.

    What the guest has set itself stays until the user changes that key.
    """
    changed = {key: now.get(key, []) for key in before.keys() | now.keys() if before.get(key) != now.get(key)}
    return {key: (new, git.render_settings((key, each) for each in new)) for key, new in changed.items()}


def settings_text(path: str) -> str:
    return os.fsdecode(nofollow.read(os.path.realpath(path), 16 << 20) or b"")


def adopt_upstream(repository: ProjectRepository, branch: str, remote: str) -> None:
    """The one setting that comes back: a branch follows its namesake, in one of the user's remotes."""
    settings, section = dict(repository.settings), f"branch.{branch.removeprefix('refs/heads/')}"
    if f"remote.{remote}.url" in settings and not {f"{section}.merge", f"{section}.remote"} & settings.keys():
        repository.values.git("config", "--local", "--", f"{section}.merge", branch)
        repository.values.git("config", "--local", "--", f"{section}.remote", remote)


_NAME = r"refs/(?!.*(?:\.\.|//|@\{))[^\x00-\x20\x7f~^:?*\[\\]{1,1000}"
_MAX_REFS = 200_000


class Agreed(msgspec.Struct):
    """What both sides last had. The guest stores it, and gains nothing by changing it."""

    refs: dict[str, str] = {}
    staged: Entries = {}
    # The guest's stashes, each with whether sbx put it among the host's.
    stashes: dict[str, bool] = {}
    # The branches that the guest made, while they have no upstream.
    made: list[str] = []
    # The identities of both repositories. The guest's is empty while it is in doubt.
    host: str = ""
    guest: str = ""
    # What the guest was last given.
    settings: Settings = {}
    files: str = ""
    left_out: list[str] = []
    sparse: str = ""
    shallow: list[str] = []

    def encoded(self) -> str:
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def decoded(cls, text: str, length: int) -> "Agreed":
        with contextlib.suppress(ValueError, RecursionError, WireError):
            found = msgspec.convert(json.loads(text), cls)
            refs = {HEAD: "ref: refs/heads/none", **found.refs}
            check(State(refs, found.staged, stashes=dict.fromkeys(found.stashes, "")), length)
            return found
        return cls()


class GuestRepository(msgspec.Struct):
    state: State
    identity: str
    format: str


def check(state: State, length: int) -> None:
    """Check what a guest reports or stores about a repository, before any use.

    Its names and ids go into git's commands. `length` is that of an id.
    """
    one_id = f"[0-9a-f]{{{length}}}"
    name, value = re.compile(f"HEAD|{_NAME}"), re.compile(f"{one_id}|ref: {_NAME}")
    entry = re.compile(f"|(?:100644|100755|120000|160000) {one_id}")
    is_sound = (
        HEAD in state.refs
        and len(state.refs) <= _MAX_REFS
        and all(name.fullmatch(key) and value.fullmatch(each) for key, each in state.refs.items())
        and all(checked_path(path) and entry.fullmatch(each) for path, each in state.staged.items())
        and all(re.fullmatch(one_id, each) for each in (*state.stashes, *state.shallow))
    )
    if not is_sound:
        raise WireError("its description of a repository cannot be read")


# With no more, each value is tried by itself after a failure, so that one bad branch holds up no other.
_MAX_SINGLE = 20
# Seconds until objects that git refused are asked for again.
_REFUSAL = 60
# For a pack with so many objects the host makes the index, which it does faster.
_LARGE = 1000
# How a reason begins that is not about the objects themselves.
_PASSING = ("in the sandbox, ", "on the host, ")


class Objects:
    """Carries git's objects between the two sides, as packs, with the LFS files that they name."""

    def __init__(self, guest: RemoteReplica, writer: Writer, spool: Path) -> None:
        self._guest, self._writer, self._spool = guest, writer, spool
        self._refused: dict[str, tuple[float, str]] = {}

    def fetch(
        self, repository: ProjectRepository, wanted: dict[str, str], host: State, hints: Iterable[str]
    ) -> dict[str, str]:
        """`wanted` has the kind that each object must be, if any. Returns why some cannot be had.

        `hints` are objects that the guest is likely to have.
        """
        values, tips = repository.values, ids_in(host.refs.values())
        self._refused = {key: each for key, each in self._refused.items() if each[0] > time.monotonic()}
        refused = {each: self._refused[each][1] for each in wanted if each in self._refused}
        missing = sorted(wanted.keys() - tips - refused.keys())
        if missing and not values.is_whole(missing, tips):
            known = sorted(tips.intersection(hints) | ids_in([commit_of(host.refs)]))
            # These are on no ref of the host's now, so their history may have gaps.
            likely = values.existing(set(hints) - tips - wanted.keys())
            if why := self._fetch(repository, missing, [*known, *likely], host):
                is_retried = len(missing) <= _MAX_SINGLE and bool(likely or missing[1:])
                for each in missing:
                    if reason := self._fetch(repository, [each], known, host) if is_retried else why:
                        refused[each] = reason
                        if not reason.startswith(_PASSING):
                            self._refused[each] = time.monotonic() + _REFUSAL, reason
        for kind in set(wanted.values()) - {""}:
            named = {each for each in wanted if wanted[each] == kind} - refused.keys()
            refused |= dict.fromkeys(named - values.existing(named, kind), f"it names no {kind}")
        return refused

    def _fetch(
        self, repository: ProjectRepository, wanted: list[str], known: list[str], host: State
    ) -> str | None:
        with tempfile.TemporaryFile(dir=self._spool) as pack:
            try:
                self._guest.git(
                    "pack", got=pack, path=repository.path, wanted=wanted, known=known, shallow=host.shallow
                )
            except GitError as error:
                return f"in the sandbox, {error}"
            try:
                with git.scratch(repository.git, self._spool) as scratch:
                    tips = ids_in(host.refs.values())
                    objects.check(scratch, pack, wanted, tips, git.is_partial(repository.common))
                    self._fetch_large(repository, scratch, git.revision_range(wanted, tips))
                self._writer.require_room(pack.seek(0, os.SEEK_END), repository.common)
                repository.values.unpack(pack)
            except (SbxError, GitError, HeldError, OSError) as error:
                return error.message if isinstance(error, SbxError) else f"on the host, {error}"
        is_whole = repository.values.is_whole(wanted, tips)
        return None if is_whole else "on the host, git has dropped its new objects"

    def _fetch_large(self, repository: ProjectRepository, scratch: git.Git, revisions: bytes) -> None:
        for name in objects.lfs_objects_named_in(scratch, revisions):
            if not objects.find_lfs_object(name, [repository.common]):
                # The guest may have only the pointer, too.
                with tempfile.TemporaryFile(dir=self._spool) as file, contextlib.suppress(GitError):
                    self._guest.git("read_file", got=file, path=repository.path, name=name)
                    self._writer.require_room(file.tell(), repository.common)
                    objects.add_large_file(scratch, repository.common, name, Item(name, "", file).chunks())

    def send(
        self,
        repository: ProjectRepository,
        wanted: Collection[str],
        has: Collection[str],
        guest: State,
        shallow: list[str],
    ) -> None:
        """The guest `has` these objects with their history. `shallow` is for its file of that name."""
        values, path = repository.values, repository.path
        if not (wanted := set(wanted).difference(has)):
            return
        known, is_partial = values.existing(has), git.is_partial(repository.common)
        with contextlib.ExitStack() as held:
            folder = held.enter_context(scratch_folder(self._spool.resolve()))
            pack: IO[bytes]
            if known or guest.shallow or is_partial:
                name, pack = "", held.enter_context(open(f"{folder}/new.pack", "w+b"))
                values.pack(wanted, known, values.existing(guest.shallow), pack)
            else:
                name = self._pack_history(repository, wanted, f"{folder}/new")
                pack = held.enter_context(open(f"{folder}/new-{name}.pack", "rb"))
            if shallow:
                self._guest.git("add_shallow", path=path, commits=shallow)
            if os.path.isdir(f"{repository.common}/lfs/objects"):
                self._send_large(repository, git.revision_range(wanted, known), with_history=bool(known))
            if int.from_bytes(os.pread(pack.fileno(), 4, 8), "big") < _LARGE:
                self._guest.git("unpack", sent=pack, path=path, promised=is_partial)
                return
            stem = f"objects/pack/pack-{name or values.git('index-pack', pack.name).strip()}"
            self._guest.git("write_file", sent=pack, path=path, name=f"{stem}.pack")
            if is_partial:
                self._guest.git("write_file", path=path, name=f"{stem}.promisor")
            with Path(pack.name).with_suffix(".idx").open("rb") as index:  # git uses a pack once this exists
                self._guest.git("write_file", sent=index, path=path, name=f"{stem}.idx")

    def _pack_history(self, repository: ProjectRepository, wanted: Collection[str], base: str) -> str:
        """Writes the index with the pack, and returns their name. To index it later takes far longer."""
        with git.scratch(repository.git, self._spool) as scratch:
            how = ("-q", "--revs", "--delta-base-offset")
            return scratch("pack-objects", *how, base, input=lines(wanted)).decode().strip()

    def _send_large(self, repository: ProjectRepository, revisions: bytes, with_history: bool) -> None:
        how = [] if with_history else ["--no-walk"]
        named = objects.lfs_objects_named_in(repository.git, revisions, *how)
        present = sorted(name for name in named if objects.find_lfs_object(name, [repository.common]))
        if not present:
            return
        lacking = self._guest.git("lacking", list[str], path=repository.path, names=present)
        for name in named.intersection(lacking):
            with nofollow.opened(os.path.realpath(f"{repository.common}/{name}")) as file:
                self._guest.git("write_file", sent=file, path=repository.path, name=name)


_MAX_STASHES, _MAX_SKIPPED = 500, 2000
# How git says that it lacks what it was taken to have.
_MISSING = re.compile("nonexistent object|bad object|unable to read tree")
_IN_THE_WAY = "git would track your own {}; move that away, or untrack it in the sandbox"


class Tools(NamedTuple):
    guest: RemoteReplica
    objects: Objects
    paths: ProjectPaths
    writer: Writer
    # For the guest's info/exclude, around the host's.
    ignore: str
    read_only: bool
    # Takes a ref, the ref that has the guest's value, and the repository's folder.
    on_conflict: Callable[[str, str, str], None]
    # The name of the task that the sandbox serves.
    task: str | None


def _scope(tools: Tools, repository: ProjectRepository) -> Scope:
    """A repository that a task has made in its own worktree is shared with nobody."""
    is_its_own = repository.is_made_in_sandbox and repository.common == f"{repository.work_tree}/.git"
    if tools.task and not is_its_own:
        return Scope(tools.task)
    return Scope(others=tasks_in(repository.common))


class GitPair:
    """One round for one repository. It changes `agreed` as it goes."""

    def __init__(
        self, tools: Tools, repository: ProjectRepository, agreed: Agreed, host: State, guest: GuestRepository
    ) -> None:
        self._tools, self._repository, self._agreed = tools, repository, agreed
        self._identity, self._trusted = guest.identity, agreed.guest == guest.identity
        self._scope = _scope(tools, repository)
        state, self._guest_names = self._scope.seen_from_host(guest.state, host.refs | agreed.refs)
        staged = state.staged
        unwelcome = {path: staged[path] for path in own_among(tools.paths, repository, staged)}
        # Each side as it is, and the staged entries that stay there.
        self._whole_host = host, self._hidden(host.staged)
        self._whole_guest = state, self._hidden(staged) | unwelcome
        self._host, self._guest = (
            side._replace(staged={path: entry for path, entry in side.staged.items() if path not in own})
            for side, own in (self._whole_host, self._whole_guest)
        )
        # By ref, why it differs between the two sides.
        self.waiting: dict[str, Waiting] = {}
        # Whether a change failed that may succeed soon, and whether the guest's git failed altogether.
        self.is_passing = self.is_damaged = False
        self._in_the_way: str | None = None

    def _hidden(self, staged: Entries) -> Entries:
        secrets, prefix = self._tools.paths.secrets, self._repository.prefix
        return {path: entry for path, entry in staged.items() if secrets.hidden_by_glob(prefix + path)}

    @property
    def can_wait(self) -> bool:
        """Whether all that is new could be half of something: staging before a commit, or deleting `.git`."""
        base = self._agreed.refs
        return self._trusted and not any(
            base.get(name) != value and name.startswith((HEAD, *SHARED))
            for side in (self._host, self._guest)
            for name, value in side.refs.items()
        )

    @property
    def takes_back(self) -> bool:
        """Whether the guest has deleted a ref, or reset one to an earlier commit."""
        theirs, is_ancestor = self._guest.refs, self._repository.values.is_ancestor
        return self._trusted and any(
            name not in theirs or is_ancestor(theirs[name], value)
            for name, value in self._agreed.refs.items()
            if name.startswith(SHARED) and theirs.get(name) not in (value, self._host.refs.get(name))
        )

    @property
    def is_in_step(self) -> bool:
        agreed, host, guest = self._agreed, self._host, self._guest
        shared = {name: value for name, value in agreed.refs.items() if not name.startswith(REMOTES)}
        return (
            agreed.refs == host.refs
            and shared == {name: value for name, value in guest.refs.items() if not name.startswith(REMOTES)}
            and agreed.staged == host.staged == guest.staged
            and (bool(self._scope.task) or agreed.stashes.keys() == guest.stashes.keys())
        )

    def run(self) -> None:
        tools, host, guest, agreed = self._tools, self._host, self._guest, self._agreed
        self._configure()
        refused = {} if tools.read_only else self._fetch()
        self.is_passing = bool(refused)
        base = State(agreed.refs, agreed.staged)
        asks = self._repository.values.is_ancestor, self._repository.changed, self._repository.is_on_disk
        plan = Plan(base, host, guest, self._trusted, *asks, refused, tools.read_only, self._scope)
        self.waiting = dict(plan.waiting)
        failed = self._change_host(plan)
        for name, copy in plan.diverted.items():
            if copy in failed:
                failed[name] = failed[copy]
            elif copy not in host.refs and conflict_origin(copy):
                tools.on_conflict(name, copy, self._repository.path)
        for name, why in failed.items():
            is_news = guest.refs.get(name, "") not in ("", agreed.refs.get(name), host.refs.get(name))
            self.waiting[name] = Waiting(f"on the host, {why}", is_news and not self._in_the_way)
        current = branch_of(guest.refs[HEAD])
        if HEAD in failed or not plan.checkout or branch_of(plan.checkout.head) in failed:
            plan.checkout = None
            if current and plan.refs.get(current, "") != guest.refs.get(current, ""):
                failed.setdefault(current, "")
        plan.refs = {name: value for name, value in plan.refs.items() if name not in failed}
        # The host has what the guest had, whatever becomes of the rest.
        agreed.made += [name for name, value in plan.refs.items() if value and name not in host.refs]
        self._note(guest, plan)
        self._change_guest(plan)
        if self._scope.task:
            agreed.made = []
            if guest.stashes.keys() - host.stashes.keys():
                self.waiting[STASH] = Waiting("a task's stashes stay in its sandbox", True)
        elif not tools.read_only:
            self._carry_stashes(refused)
            self._carry_upstreams()
        self.is_passing |= (bool(failed) and not self._in_the_way) or self.is_damaged

    def _configure(self) -> None:
        tools, repository, agreed = self._tools, self._repository, self._agreed
        settings, globs = carried_settings(repository), tools.paths.secrets.globs
        exclude = f"{tools.ignore}\n{settings_text(f'{repository.common}/info/exclude')}"
        sparse = settings_text(f"{repository.git.git_dir}/info/sparse-checkout")
        files = {"info/sparse-checkout": sparse} if repository.is_sparse else {}
        digest = hashlib.sha256(ascii([exclude, files]).encode()).hexdigest()
        changes = settings_changes(agreed.settings if self._trusted else {}, settings)
        if changes or digest != agreed.files or not self._trusted:
            tools.guest.git("configure", path=repository.path, settings=changes, files=files, exclude=exclude)
            agreed.settings, agreed.files = settings, digest
        # In format 1 the guest had the plaintext of these, and an index that says so.
        if not self._trusted and (filtered := tools.paths.own.filtered & repository.tracked):
            names = [each.removeprefix(repository.prefix) for each in filtered]
            tools.guest.git("forget_sizes", path=repository.path, names=names)
        # The guest has the user's edits to these, and must not commit them.
        skipped = [each for each in sorted(repository.private) if tools.paths.included.covers(each, False)]
        exact = skipped[:_MAX_SKIPPED] + tools.paths.unsent[:_MAX_SKIPPED]
        left_out = [*globs, *map(ignoring.literal, exact)]
        if left_out != agreed.left_out or (left_out and not self._trusted):
            where: dict[str, Any] = {"path": repository.path, "prefix": repository.prefix}
            tools.guest.git("leave_out", rules=left_out, earlier=agreed.left_out, **where)
            agreed.left_out = left_out
        lacking = repository.skipped_digest if repository.is_sparse else ""
        if lacking != agreed.sparse or (lacking and not self._trusted):
            names = [each.removeprefix(repository.prefix) for each in repository.skipped if lacking]
            where = {"path": repository.path, "prefix": repository.prefix, "left_out": left_out}
            tools.guest.git("skip", sent=io.BytesIO(lines(names, "\0")), **where)
            agreed.sparse = lacking

    def _fetch(self) -> dict[str, str]:
        host, guest, agreed = self._host, self._guest, self._agreed
        wanted = {
            value: "" if name.startswith("refs/tags/") else "commit"
            for name, value in guest.refs.items()
            if (name.startswith(SHARED) or (name == HEAD and not guest.busy))
            and value not in (agreed.refs.get(name), host.refs.get(name))
            and not branch_of(value)
        }
        stashes = [] if self._scope.task else list(guest.stashes.keys() - agreed.stashes.keys())
        wanted |= dict.fromkeys(stashes[:_MAX_STASHES], "commit")
        if self._trusted:
            wanted |= dict.fromkeys(blobs_in(guest.staged.values()) - blobs_in(host.staged.values()), "blob")
        if not wanted:
            return {}
        is_its_own = self._repository.is_made_in_sandbox and not self._scope.task
        if is_its_own and not set(guest.shallow) <= set(host.shallow):
            # Where the history of a repository that the guest cloned ends.
            ends = sorted({*guest.shallow, *host.shallow})
            nofollow.write(f"{self._repository.common}/shallow", lines(ends))
        hints = ids_in([*agreed.refs.values(), *guest.refs.values()])
        return self._tools.objects.fetch(self._repository, wanted, host, hints)

    def _change_host(self, plan: Plan) -> dict[str, str]:
        if self._tools.read_only:
            return {}
        update, values = plan.update_for(*self._whole_host), self._repository.values
        values.check_entries = self._check_entries
        failed = self._refuse_branches(update)
        allowed = {name: pair for name, pair in update.refs.items() if name not in failed}
        failed |= self._update_host(update._replace(refs=allowed), plan)
        # One that HEAD was to follow has failed with the checkout. It must still keep the commits.
        for copy in failed.keys() & plan.diverted.values() if self._in_the_way else ():
            del failed[copy]
            if copy in update.refs:
                failed |= self._update_host(Update({copy: update.refs[copy]}), plan)
        for name in list(failed) if self._in_the_way else ():
            value = self._guest.refs.get(name, "")
            is_news = value not in ("", self._host.refs.get(name), self._agreed.refs.get(name))
            if is_news and not branch_of(value) and name not in (*plan.diverted, *plan.diverted.values()):
                copy = plan.divert(name, value)
                if (old := self._host.refs.get(copy, "")) != value:
                    failed |= self._update_host(Update({copy: (old, value)}), plan)
        return failed

    def _refuse_branches(self, update: Update) -> dict[str, str]:
        """`git switch` overwrites an ignored file without a word. The current branch has `_check_entries`."""
        paths, repository, refused = self._tools.paths, self._repository, {}
        current = branch_of(update.checkout[1].head if update.checkout else self._host.refs[HEAD])
        for name, (old, new) in update.refs.items():
            start = old or commit_of(self._host.refs)
            if new and start and name.startswith(BRANCHES) and name != current and not conflict_origin(name):
                changed = repository.changed(start, new)
                for own in own_among(paths, repository, changed).values():
                    self._in_the_way, refused[name] = own, _IN_THE_WAY.format(own)
        return refused

    def _update_host(self, update: Update, plan: Plan) -> dict[str, str]:
        head = {HEAD: update.checkout[1].head} if update.checkout else {}
        try:
            self._require_in_scope(update)
            staying = (self._host.refs | plan.refs | head).values()
            return self._tools.writer.update(self._repository.values, update, staying)
        except (HeldError, OSError, GitError) as error:
            return dict.fromkeys([*update.refs, *([HEAD] if update.checkout else [])], str(error))

    def _require_in_scope(self, update: Update) -> None:
        """No plan should fail this. It is the one check that the user's branches depend on."""
        old, new = (each.head for each in update.checkout) if update.checkout else ("", "")
        for name in (*update.refs, branch_of(new) if new != old else None):
            if name and not self._scope.may_change(name):
                raise GitError(f"this sandbox may not change {name}")

    def _check_entries(self, added: Entries) -> list[str]:
        """If git tracked a file of the host's own, `commit -a` would leak it and `reset` destroy it."""
        paths, prefix, planted = self._tools.paths, self._repository.prefix, set[str]()
        for inside, entry in added.items():
            if own := in_the_way(paths, prefix + inside, entry[7:], self._repository):
                self._in_the_way = own
                raise GitError(_IN_THE_WAY.format(own))
            if paths.if_untracked(prefix + inside) in (Treatment.IGNORED, Treatment.SECRET):
                planted.add(prefix + inside)
        if planted - paths.own.planted:
            paths.remember(lambda own: own.planted.update(planted))
            paths.save()
        return [inside for inside in added if prefix + inside in paths.own.skipped]

    def _note(self, side: State, plan: Plan, failed: Container[str] = ()) -> None:
        """Agree on what that side has, for all that the plan covers."""
        agreed = self._agreed
        refs = agreed.refs | {name: side.refs.get(name, "") for name in plan.refs if name not in failed}
        if plan.checkout and HEAD not in failed:
            refs[HEAD], agreed.guest = side.refs[HEAD], self._identity
            agreed.staged = self._host.staged if self._tools.read_only else side.staged
        agreed.refs = {name: value for name, value in refs.items() if value}

    def _change_guest(self, plan: Plan) -> None:
        host, guest, agreed = self._host, self._guest, self._agreed
        for name in guest.elsewhere:
            if name in plan.refs and plan.refs[name] != guest.refs.get(name, ""):
                del plan.refs[name]
                self.waiting[name] = Waiting("in the sandbox, a worktree or a rebase is using it", False)
        for name in {name for each in (agreed.refs, host.refs) for name in each if name.startswith(REMOTES)}:
            value = host.refs.get(name, "")
            if value != agreed.refs.get(name, "") or (not self._trusted and name not in guest.refs):
                plan.refs[name] = value
        update, failed = plan.update_for(*self._whole_guest), dict[str, str]()
        if update.refs or update.checkout:
            try:
                failed = self._apply(update)
                self.is_damaged = any(map(_MISSING.search, failed.values()))
            except GitError as error:
                failed = dict.fromkeys([*update.refs, HEAD], str(error))
                self.is_damaged = True
        checkout = plan.checkout or Checkout("", "", {})
        self._note(State(plan.refs | {HEAD: checkout.head}, checkout.staged), plan, failed)
        self.waiting |= {name: Waiting(f"in the sandbox, {why}", False) for name, why in failed.items()}
        self.is_passing |= bool(failed)

    def _apply(self, update: Update) -> dict[str, str]:
        tools, repository, agreed, guest = self._tools, self._repository, self._agreed, self._guest
        wanted = ids_in(new for _, new in update.refs.values())
        if update.checkout:
            old, new = update.checkout
            wanted |= ids_in([new.commit]) | (blobs_in(new.staged.values()) - blobs_in(old.staged.values()))
        has = ids_in(guest.refs.values())
        if self._trusted:  # what the guest has built on, if the host lacks the rest
            has |= ids_in(agreed.refs.get(name, "") for name in self.waiting if name in guest.refs)
        shallow = self._host.shallow if self._host.shallow != agreed.shallow or not self._trusted else []
        tools.objects.send(repository, wanted, has, guest, shallow)
        agreed.shallow = self._host.shallow
        names = self._guest_names
        how: dict[str, Any] = {
            "refs": {names.get(name, name): values for name, values in update.refs.items()},
            "checkout": update.checkout
            and [each._replace(head=renamed(each.head, names)) for each in update.checkout],
        }
        how |= {"left_out": agreed.left_out, "is_sparse": repository.is_sparse}
        failed: dict[str, str] = tools.guest.git("apply", dict[str, str], path=repository.path, **how)
        ours = {theirs: name for name, theirs in names.items()}
        return {ours.get(name, name): why for name, why in failed.items()}

    def _carry_stashes(self, refused: dict[str, str]) -> None:
        """The host's list gets the guest's stashes, and loses those again that the guest drops."""
        host, guest, known = self._host, self._guest, self._agreed.stashes
        values, writer = self._repository.values, self._tools.writer
        try:
            for commit in [each for each in known if each not in guest.stashes]:
                if known[commit] and self._trusted and commit in host.stashes:
                    writer.drop_stash(values, commit, host.stashes[commit], host.refs.values())
                del known[commit]
            for commit in [each for each in guest.stashes if each not in known]:
                if commit in refused or len(known) >= _MAX_STASHES:
                    raise GitError(refused.get(commit, "the sandbox has too many stashes"))
                if is_new := commit not in host.stashes:
                    message = re.sub(r"[\0-\x1f\x7f-\x9f]", " ", guest.stashes[commit])
                    writer.push_stash(values, commit, message[:200])
                known[commit] = is_new
        except (GitError, HeldError, OSError) as error:
            self.waiting[STASH] = Waiting(str(error), True)

    def _carry_upstreams(self) -> None:
        agreed, upstreams = self._agreed, self._guest.upstreams
        for name in upstreams.keys() & agreed.made:
            with contextlib.suppress(GitError):
                adopt_upstream(self._repository, name, upstreams[name])
        waiting = (name for name in agreed.made if name in agreed.refs and name not in upstreams)
        agreed.made = sorted({name for name in waiting if name.startswith(BRANCHES)})
