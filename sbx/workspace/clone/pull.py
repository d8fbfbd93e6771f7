"""Bringing a clone's work to the host: into branches, and on request into the working files too."""

import contextlib
import functools
import itertools
import os
import re
import stat
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from sbx.base import process
from sbx.base.errors import ConfirmationNeededError, SbxError
from sbx.base.text import counted, some
from sbx.sandbox.record import SandboxRecord
from sbx.tree import nofollow
from sbx.tree.versions import CHUNK, is_file, mode_of
from sbx.workspace import git, guest_scripts, objects, trees
from sbx.workspace.copying import Incoming, install
from sbx.workspace.guest_scripts import GuestScripts, TransferLimit, bad_reply
from sbx.workspace.journal import Journal
from sbx.workspace.record import Workspace, branch_of, writable_folders
from sbx.workspace.trees import Change, ConflictError, HostRepository, Version
from sbx.workspace.work import Work, enter_files, filters, foreign_filters, is_plain
from sbx.workspace.writer import Writer

_PERSON = re.compile(rb"(?m)^(author|committer) (.*?) ?<(.*)> ([0-9]+ [+-][0-9]{4})$")
_HINT = "the work is pulled, unsigned; `git commit -S` must work in this repository"


def signed_copy(source: HostRepository, tip: str, known: Sequence[str | None]) -> str:
    """Of `tip` and its history since `known`, made by the user's own git with the user's own settings.

    Authors and times stay, and the user is the committer.
    """
    real, copies = source.real, source.record.signed
    kept = set(source.existing(copies.values()))
    revisions = git.revision_range([tip], known)
    listed = real("rev-list", "--reverse", "--topo-order", "--parents", "--stdin", input=revisions)
    env = os.environ | {"GIT_DIR": real.git_dir, "PATH": process.clean_path(writable_folders())}
    made: dict[str, str] = {}
    for commit, *parents in map(str.split, listed.decode().splitlines()):
        if copies.get(commit) not in kept:
            head, _, message = real("cat-file", "commit", commit).partition(b"\n\n")
            people = {role: list(map(os.fsdecode, rest)) for role, *rest in _PERSON.findall(head)}
            if len(people) < 2:
                raise SbxError(f"commit {commit} names no valid author", "the work is pulled, unsigned")
            names = ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE")
            who = dict(zip(names, [*people[b"author"], people[b"committer"][2]], strict=True))
            words = [word for each in parents for word in ("-p", made.get(each, each))]
            argv = ["git", "commit-tree", "-S", *words, f"{commit}^{{tree}}"]
            done = process.run(argv, hint=_HINT, env=env | who, input=message)
            copies[commit] = done.stdout.decode().strip()
        made[commit] = copies[commit]
    return made.get(tip, tip)


class PulledBranch(msgspec.Struct):
    repository: str
    name: str
    tip: str
    commits: int
    # How many files its last commit holds that were uncommitted.
    uncommitted: int = 0
    # Its previous tip, if that is no longer in its history.
    replaced: str | None = None


def _earlier_pull(work: Work) -> str | None:
    """The commit that an earlier pull made of these very files."""
    for tip in work.source.existing(work.source.record.pulled.values()):
        tree, *parents = work.scratch.line("rev-parse", f"{tip}^{{tree}}", f"{tip}^@").split()
        if tree in (work.own_files, work.files) and parents == ([work.head] if work.head else []):
            return tip
    return None


def unsaved(works: Sequence[Work]) -> str | None:
    new = (each.commits([each.head, *each.others.values()], each.source.known_commits()) for each in works)
    commits = sum(map(len, new))
    files = sum(len(each.uncommitted) for each in works if each.uncommitted and not _earlier_pull(each))
    parts = [counted(commits, "commit")] if commits else []
    parts += [counted(files, "uncommitted file")] if files else []
    parts += [f"the work in {stray}" for each in works for stray in each.strays[:3]]
    return ", ".join(parts) or None


def pull(
    work: Work, branch: str, scripts: GuestScripts, save: Callable[[], None], sign: bool
) -> tuple[list[PulledBranch], int]:
    """Returns the branches that hold the work, and how many LFS files came without their content.

    `save` stores the workspace's record.
    """
    source = work.source
    wanted = _chosen_paths(work, branch) if work.is_narrowed else _whole(work, branch)
    if not wanted:
        return [], 0
    tips = [each.tip for each in wanted]
    missing = fetch_large_files(source, tips, scripts)
    move_objects(source, tips)
    placed: list[PulledBranch] = []
    for each in wanted:
        placed.append(_place(work, each, placed, save))
    for each in wanted if sign else ():
        if (tip := signed_copy(source, each.tip, [work.since, *_users_tips(source)])) != each.tip:
            copy = replace(each, name=f"{each.name}+signed", tip=tip)
            placed.append(_place(work, copy, placed, save))
    return placed, missing


def _users_tips(source: HostRepository) -> list[str]:
    """Without the branches that pulls have made, so that a second pull gives the same result."""
    pulled = {f"refs/heads/{name}" for name in source.record.pulled}
    return [tip for name, tip in source.refs.items() if name not in pulled]


def commit_as_user(work: Work, tree: str, parent: str | None, message: str, when: float | None = None) -> str:
    settings = dict(work.source.real.settings())
    who = [settings.get("user.name") or "sbx", settings.get("user.email") or "sbx@localhost"]
    return trees.commit(work.scratch, tree, parent, message, who, when)


def as_commit(works: Sequence[Work], sandbox: SandboxRecord) -> str:
    """One commit of a clone's HEAD and all its files. While they stay the same, so does its id."""
    top, *below = works
    inner = [
        f"Submodule: {each.source.record.path} {each.head} {each.files}" for each in below if each.changes
    ]
    if top.head and top.files == trees.tree_of(top.scratch, top.head) and not inner:
        return top.head
    subject = Workspace.of(sandbox).subject or f"Uncommitted work on {branch_of(sandbox)}"
    return commit_as_user(top, top.files, top.head, "\n".join([subject, "", *inner]).strip(), sandbox.created)


def _chosen_paths(work: Work, branch: str) -> list[PulledBranch]:
    if not work.changes:
        return []
    base = work.since
    changed = trees.changes(work.scratch, base, work.files)
    versions = {path: work.without_carried(path, changed[path]) for path in work.changes if path in changed}
    tip = commit_as_user(work, trees.overlay(work.scratch, base, versions), base, f"Chosen files of {branch}")
    return [PulledBranch(work.source.record.path, f"{branch}+paths", tip, 1)]


def _whole(work: Work, branch: str) -> list[PulledBranch]:
    source, tip = work.source, work.head
    if work.uncommitted and work.expected and work.own_files == work.files:
        tip = work.expected
    elif work.uncommitted:
        tip = _earlier_pull(work) or commit_as_user(
            work, work.own_files, work.head, f"Uncommitted work on {branch}"
        )
    theirs = [*_users_tips(source), work.merge_base(work.head)]
    wanted = []
    if tip and (work.uncommitted or work.commits([tip], [work.since])):
        count = len(work.commits([work.head], [work.since]))
        wanted.append(PulledBranch(source.record.path, branch, tip, count, len(work.uncommitted)))
    for name, other in work.others.items():
        if count := len(work.commits([other], [*theirs, tip])):
            suffix = re.sub(r"[^A-Za-z0-9_-]+", "-", name)[:80]
            wanted.append(PulledBranch(source.record.path, f"{branch}+{suffix}", other, count))
    return wanted


def add_branch(source: HostRepository, ref: str, commit: str, reason: str, old: str = "") -> None:
    """At a commit of the scratch repository. It fails unless the branch is at `old`, by default absent."""
    move_objects(source, [commit])
    source.real("update-ref", "--no-deref", "--create-reflog", "-m", reason, ref, commit, old)


def move_objects(source: HostRepository, tips: list[str]) -> None:
    """From the scratch repository to the user's, with the LFS objects that only the scratch one has."""
    if os.path.isdir(f"{source.scratch.git_dir}/lfs"):
        for name in objects.lfs_objects_named_in(source.scratch, git.revision_range(tips, source.tips)):
            if path := objects.find_lfs_object(name, [source.scratch.git_dir]):
                with open(path, "rb") as content:
                    pieces = iter(functools.partial(content.read, CHUNK), b"")
                    objects.add_large_file(source.scratch, source.common_dir, name, pieces)
    with tempfile.TemporaryDirectory(dir=source.scratch.git_dir) as folder:
        source.pack(f"{folder}/new", tips, source.tips)
        for name in (name for name in os.listdir(folder) if name.endswith(".pack")):
            with open(f"{folder}/{name}", "rb") as pack:
                source.real.index_pack(pack)


def fetch_large_files(source: HostRepository, tips: list[str], scripts: GuestScripts) -> int:
    named = objects.lfs_objects_named_in(source.scratch, git.revision_range(tips, source.tips))
    if not (wanted := {name for name in named if not objects.find_lfs_object(name, [source.common_dir])}):
        return 0
    place = scripts.guest_path(source.record.path)
    with scripts.receive("large_files", place, stdin=git.joined(wanted, "\n")) as stream:
        for entry, pieces in guest_scripts.tar_entries(stream, scripts.limit):
            if entry.name not in wanted:
                raise bad_reply("an LFS object that does not match its digest")
            objects.add_large_file(source.scratch, source.common_dir, entry.name, pieces)
            wanted.remove(entry.name)
    return len(wanted)


def _place(
    work: Work, branch: PulledBranch, placed: list[PulledBranch], save: Callable[[], None]
) -> PulledBranch:
    """Create or move a branch.

    If that would lose the user's commits or move a checked-out branch, use another name.
    """
    source, real, taken = work.source, work.source.real, {each.name for each in placed}
    listed = os.fsdecode(real("worktree", "list", "--porcelain")).split("\n")
    # No `sbx/NAME` can exist beside a branch called `sbx`.
    stem = branch.name.replace("/", "-") if "refs/heads/sbx" in source.refs else branch.name
    for name in (stem if number == 1 else f"{stem}.{number}" for number in itertools.count(1)):
        ref = f"refs/heads/{name}"
        old = source.refs.get(ref)
        if name in taken or any(each.startswith(f"{ref}/") for each in source.refs):
            continue
        if old and source.record.pulled.get(name) == branch.tip and work.scratch.is_ancestor(branch.tip, old):
            return replace(branch, name=name)
        follows = old is None or work.scratch.is_ancestor(old, branch.tip)
        if old != branch.tip:
            if f"branch {ref}" in listed or not (follows or source.record.pulled.get(name) == old):
                continue
            source.record.pulling = {name: branch.tip}
            save()
            real("update-ref", "--no-deref", "--create-reflog", "-m", "sbx pull", ref, branch.tip, old or "")
        source.record.pulled[name] = branch.tip
        return replace(branch, name=name, replaced=None if follows else old)
    raise AssertionError


def apply(
    works: Sequence[Work], writer: Writer, rollbacks: int, may_undo: bool | list[str]
) -> tuple[list[str], list[str]]:
    """Merge the work into the host's files. Returns those that changed, and those that conflict.

    If any conflicts, none is changed. The host's index and HEAD are left alone, and no link is followed.
    `rollbacks` is how many the sandbox has had. After a new one, its files may lack what was applied earlier.
    Taking that back needs `may_undo`, which is True or lists the files.
    """
    git_dirs = [each.source.common_dir for each in works]
    for work in works:
        follow_undos(work.source, writer.journal, writer.turn.sandbox_id)
    planned = [_Edits(work, git_dirs) for work in works]
    undone = [path for each in planned for path in each.undone(rollbacks)]
    staged = []
    if not any(each.conflicts for each in planned):
        if not (may_undo is True or set(undone) <= set(may_undo or ())):
            raise ConfirmationNeededError(
                f"The sandbox went back to a snapshot. Undo what you applied earlier in {some(undone, 20)}?",
                answer=undone,
            )
        limit = TransferLimit()
        staged = [_stage(each.work, each.versions, limit) for each in planned]
    expected: dict[str, str] = {}
    for edits in planned:
        # Read first: if the stamp is then still the same, this is the version that was merged.
        expected |= {path: writer.folder.version(path) for path in map(edits.inside, edits.versions)}
        edits.conflicts += edits.edited_since()
    if conflicts := [each.inside(path) for each in planned for path in each.conflicts]:
        return [], sorted(set(conflicts))
    umask, files = nofollow.umask(), dict[str, Incoming]()
    for edits, folder in zip(planned, staged, strict=True):
        for path, version in edits.versions.items():
            before = expected[edits.inside(path)]
            mode = (mode_of(before) if is_file(before) else ~umask) & 0o666
            mode |= mode >> 2 & 0o111 if version and version.mode == git.EXECUTABLE else 0
            files[edits.inside(path)] = Incoming(f"{folder}/{path}" if version else None, before, mode)
    install(writer, files)
    for edits in planned:
        edits.remember(rollbacks, writer.turn.time)
    return [each.inside(path) for each in planned for path in sorted(each.versions)], []


def conflicts(work: Work) -> list[str]:
    """The paths for which `apply` would refuse."""
    return _Edits(work, [work.source.common_dir]).conflicts


def follow_undos(source: HostRepository, journal: Journal, sandbox_id: str) -> None:
    """What an undo took out of the host's files no longer counts as applied."""
    record, logs = source.record, {log.turn.number: log for log in journal.logs()}
    pulls = [log for log in logs.values() if (log.turn.cause, log.turn.sandbox_id) == ("pull", sandbox_id)]
    if record.applied and not record.turns:  # earlier releases stored only the last state
        record.turns = {log.turn.time: (record.sent, record.applied) for log in pulls}
    for number, log in reversed(logs.items()):
        taken = [logs[each].turn.time for each in log.turn.undoes + log.turn.undoes_paths if each in logs]
        if log.turn.time in record.turns or record.turns.keys().isdisjoint(taken):
            continue
        restored = {entry.path for entry in log.entries}
        restored -= {entry.path for later in pulls if later.turn.number > number for entry in later.entries}
        scratch, tree = source.scratch, record.applied
        try:
            for before, after in filter(None, map(record.turns.get, reversed(taken))):
                back = trees.changes(scratch, after, before)
                back = {path: change for path, change in back.items() if source.inside(path) in restored}
                earlier = {path: change.new for path, change in back.items()}
                tree = trees.overlay(scratch, tree, earlier | trees.replayed(scratch, back, after, tree))
            _set_applied(source, trees.tree_of(scratch, tree), record.applied, log.turn.time)
        except SbxError:  # the host's git may since have pruned what they build on
            record.applied, record.turns = None, {}


def _set_applied(source: HostRepository, tree: str, parent: str | None, turn_time: float) -> None:
    record, applied = source.record, trees.commit(source.scratch, tree, parent, "Applied")
    source.keep(applied)
    record.turns[turn_time] = record.applied or record.sent, applied
    record.applied = applied


class _Edits:
    """What one repository's work would change in the host's files."""

    def __init__(self, work: Work, git_dirs: Sequence[str]) -> None:
        self.work, self.inside, self._top = work, work.source.inside, f"{work.source.real.work_tree}"
        self.versions: dict[str, Version | None] = {}
        # Each file as it was when it was read.
        self._found: dict[str, os.stat_result | None] = {}
        # The commit of the guest's files as they were last applied, and their changes since.
        self._applied, self._recent = None, dict[str, Change]()
        if applied := work.source.record.applied:
            with contextlib.suppress(SbxError):  # the host's git may since have pruned what it builds on
                self._applied, self._recent = applied, trees.changes(work.scratch, applied, work.result)
        # A submodule's files are applied by themselves.
        theirs = {
            path: new
            for path, (_, new) in (self._recent | work.changes).items()
            if work.wanted(path) and not (new and new.mode == git.GITLINK)
        }
        self.conflicts = [
            path
            for path in theirs
            if not is_plain(path)
            or any(nofollow.below(f"{self._top}/{path}", each) is not None for each in git_dirs)
        ]
        if not self.conflicts:
            self._plan(theirs)

    def _plan(self, theirs: Mapping[str, Version | None]) -> None:
        work, top = self.work, self._top
        self._found = {path: _stat(f"{top}/{path}") for path in theirs}
        present = [path for path, each in self._found.items() if each and _is_file_or_link(each)]
        indexed = trees.with_index(work.scratch, top)
        filtered = filters(indexed, theirs)
        foreign = foreign_filters(work.source.real) if filtered else set()
        # Where the filesystem keeps no modes or links, git takes them from the index.
        trees.enter(indexed, {path: work.changes[path].old for path in present if path in work.changes})
        enter_files(indexed, present, [path for path in present if filtered.get(path) == "lfs"])
        on_disk = {each.path: Version(each.mode, each.blob) for each in indexed.index()}
        earlier = [self._recent, work.changes] if self._applied else [work.changes]
        for path, new in theirs.items():
            bases = [changes[path].old if path in changes else new for changes in earlier]
            try:
                if filtered.get(path) in foreign:
                    raise ConflictError
                if (merged := _merge(work, bases, on_disk.get(path), new)) != on_disk.get(path):
                    self.versions[path] = merged
            except ConflictError:
                self.conflicts.append(path)
        going = {path for path, version in self.versions.items() if version is None}
        self.conflicts += [path for path in self.versions.keys() - going if _is_blocked(top, path, going)]

    def edited_since(self) -> list[str]:
        now = {path: _stat(f"{self._top}/{path}") for path in self._found}
        return [path for path, was in self._found.items() if _stamp(now[path]) != _stamp(was)]

    def undone(self, rollbacks: int) -> list[str]:
        """The files that were applied before a rollback, and would change again."""
        if not self._applied or self.work.source.record.rollbacks == rollbacks:
            return []
        earlier = trees.changes(self.work.scratch, self.work.baseline, self._applied)
        return [self.inside(path) for path in sorted(self.versions) if path in earlier]

    def remember(self, rollbacks: int, turn_time: float) -> None:
        work, tree = self.work, self.work.changed_tree()
        if not work.is_narrowed:
            work.source.record.rollbacks = rollbacks
        elif self._applied:
            chosen = {path: change.new for path, change in self._recent.items() if work.wanted(path)}
            tree = trees.overlay(work.scratch, self._applied, chosen)
        _set_applied(work.source, tree, work.head, turn_time)


def _stat(path: str) -> os.stat_result | None:
    try:
        with nofollow.folder(os.path.dirname(path)) as parent:
            return os.lstat(os.path.basename(path), dir_fd=parent)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _stamp(found: os.stat_result | None) -> tuple[int, int] | None:
    return (found.st_ino, found.st_ctime_ns) if found else None


def _is_file_or_link(found: os.stat_result) -> bool:
    return stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFLNK)


def _merge(
    work: Work, bases: Sequence[Version | None], ours: Version | None, theirs: Version | None
) -> Version | None:
    """`bases` holds the file as it was last applied, if it ever was, and as it was first cloned."""
    if ours in bases or (ours is None and any(each and each.mode == git.GITLINK for each in bases)):
        return theirs
    for base in bases[:-1]:
        with contextlib.suppress(ConflictError):
            return trees.merge_file(work.scratch, base, ours, theirs)
    return trees.merge_file(work.scratch, bases[-1], ours, theirs)


def _is_blocked(top: str, path: str, going: Collection[str]) -> bool:
    """Whether a file or folder that is not being deleted is in the way of this path."""
    for above in reversed(list(nofollow.parents(path))):
        found = _stat(f"{top}/{above}")
        if not found or not stat.S_ISDIR(found.st_mode):
            return bool(found) and above not in going
    if not (found := _stat(f"{top}/{path}")) or _is_file_or_link(found):
        return False
    emptied = [each for each in going if each.startswith(f"{path}/")]
    for folder, folders, files in os.walk(f"{top}/{path}"):
        for inside in (f"{folder}/{name}"[len(top) + 1 :] for name in (*folders, *files)):
            if inside not in going and not any(each.startswith(f"{inside}/") for each in emptied):
                return True
    return not emptied


def _stage(work: Work, versions: Mapping[str, Version | None], transfer_limit: TransferLimit) -> str:
    """Have git write the new files to a temporary folder, with the project's line endings."""
    folder = tempfile.mkdtemp(dir=work.scratch.git_dir)
    written = {path: version for path, version in versions.items() if version}
    blobs = git.joined((version.blob for version in written.values()), "\n")
    sizes = work.scratch("cat-file", "--batch-check=%(objectsize)", input=blobs).split()
    transfer_limit.spend(sum(max(int(size), 4096) for size in sizes if size.isdigit()))
    indexed = trees.with_index(work.scratch, work.source.real.work_tree)
    trees.enter(indexed, written)
    indexed("checkout-index", "--all", f"--prefix={folder}/")
    objects.fill_large_files(
        folder, filters(indexed, written), [work.source.common_dir, work.scratch.git_dir]
    )
    return folder
