"""The changes made in a workspace's repositories, committed or not, as git trees.

A clone's work is fetched into a scratch repository and checked there. Only a pull moves any of it further.
"""

import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from sbx.base.errors import SbxError
from sbx.config.settings import load_settings
from sbx.sandbox.record import SandboxRecord
from sbx.tree import nofollow
from sbx.workspace import git, objects, trees
from sbx.workspace.git import Git
from sbx.workspace.guest_scripts import GuestScripts, bad_reply
from sbx.workspace.record import Workspace
from sbx.workspace.secret_files import SecretFilter, plainly_public
from sbx.workspace.treatment import Facts, Treatment, treatment
from sbx.workspace.trees import Change, HostRepository, Version

_LINE = re.compile(r"(head|files|busy|other) ([0-9a-f]{40}|[0-9a-f]{64})(?: (.+))?\n|stray (.+)\n")
_MAX_LINES = 1000


class Capture(NamedTuple):
    staged: str
    files: str
    # Why each of these paths is not in `files` as it is on disk.
    left_out: dict[str, str]


def is_plain(path: str) -> bool:
    """Whether a path from an index or a tree names a working file."""
    return not {"", ".", "..", ".git"} & set(path.lower().split("/"))


def filters(indexed: Git, paths: Iterable[str]) -> dict[str, str]:
    """The filter that .gitattributes names for each path that has one."""
    fields = git.split(indexed("check-attr", "-z", "--stdin", "filter", input=git.joined(paths)))
    named = zip(fields[::3], fields[2::3], strict=True)
    return {path: name for path, name in named if name not in ("unspecified", "unset", "set")}


def foreign_filters(real: Git) -> set[str]:
    """The filters that are set up here, and that sbx will not run."""
    keys = (key for key, _ in real.settings() if key.startswith("filter.") and not key.endswith(".required"))
    return {key.removeprefix("filter.").rpartition(".")[0] for key in keys} - {"lfs"}


def enter_files(indexed: Git, paths: Collection[str], large: Collection[str]) -> None:
    """Put working files in the index. The `large` ones go in as LFS pointers."""
    pointers: dict[str, Version | None] = {}
    for path in large:
        actual = f"{indexed.work_tree}/{path}"
        with contextlib.suppress(OSError):
            pointer = objects.lfs_clean(indexed.git_dir, actual)
            blob = indexed.line("hash-object", "-w", "--no-filters", "--stdin", input=pointer)
            pointers[path] = Version(trees.FILES[bool(os.lstat(actual).st_mode & 0o100)], blob)
    trees.enter(indexed, pointers)
    rest = git.joined(sorted(path for path in paths if path not in pointers))
    indexed("update-index", "-z", "--add", "--remove", "--replace", "--stdin", input=rest)


def capture(sandbox: SandboxRecord, source: HostRepository, touched: Collection[str] = ()) -> Capture:
    """The host's index and working files as trees. `touched` paths are hashed whatever the index says."""
    real, secret_filter = source.real, SecretFilter(sandbox.project, sandbox.hide, load_settings().files.show)
    assert real.work_tree
    indexed = trees.with_index(source.scratch, real.work_tree)
    _copy_index(real.git_dir, indexed)
    # Keep the last stage of each conflict, so that a tree can be written. The working file is added later.
    entries = git.parse_index(indexed("ls-files", "-z", "--unmerged"))
    if touched:
        entries += [each for each in indexed.index() if each.path in touched]
    reentered = {each.path: Version(each.mode, each.blob) for each in entries}
    trees.enter(indexed, dict.fromkeys(reentered))
    trees.enter(indexed, reentered)
    staged = indexed.line("write-tree", "--missing-ok")

    fields = git.split(indexed("diff-files", "-z", "--no-renames", "--ignore-submodules=dirty"))
    changed = dict(zip(fields[1::2], fields[::2], strict=True))
    deleted = {path for path, about in changed.items() if about.endswith("D")}
    untracked = git.split(real("ls-files", "-z", "--others", "--exclude-standard"))
    wanted = [path for path in (*changed, *untracked) if path not in deleted and is_plain(path.rstrip("/"))]
    filtered = filters(indexed, wanted)
    foreign = foreign_filters(real) if filtered else set()
    left_out = {}
    for path in wanted:
        actual = f"{real.work_tree}/{path}"
        is_readable = (os.path.isfile(actual) or os.path.isdir(actual)) and os.access(actual, os.R_OK)
        if reason := _why_left_out(sandbox.project, secret_filter, source.inside(path), path in changed):
            left_out[path] = reason
        elif path.endswith("/"):
            left_out[path] = "it is a repository of its own"
        elif filtered.get(path) in foreign:
            left_out[path] = f"its changes need the filter {filtered[path]}, which sbx does not run"
        elif not os.path.islink(actual) and not is_readable:
            left_out[path] = "it cannot be read"
    wanted = [path for path in wanted if path not in left_out]
    trees.enter(indexed, dict.fromkeys(deleted))
    enter_files(indexed, wanted, [path for path in wanted if filtered.get(path) == "lfs"])
    return Capture(staged, indexed.line("write-tree", "--missing-ok"), left_out)


def _why_left_out(project: str, secret_filter: SecretFilter, path: str, tracked: bool) -> str | None:
    is_secret = not tracked and secret_filter.secret_unless_tracked(path)
    content = nofollow.read(f"{project}/{path}") if is_secret else None
    is_secret &= not plainly_public(os.path.basename(path), content)
    match treatment(Facts(hidden=secret_filter.hidden_by_glob(path), secret=is_secret, tracked=tracked)):
        case Treatment.HIDDEN:
            return "it is hidden, so only what is committed of it is there" if tracked else "it is hidden"
        case Treatment.SECRET:
            return "it is named like a secret"
    return None


def _copy_index(git_dir: str, indexed: Git) -> None:
    """The index has each file's size and times, so unchanged files need not be read."""
    for name in os.listdir(git_dir):
        if name == "index" or name.startswith("sharedindex."):
            target = indexed.env["GIT_INDEX_FILE"] if name == "index" else f"{indexed.git_dir}/{name}"
            with nofollow.opened(f"{git_dir}/{name}") as source:
                with open(target, "wb") as copy:
                    shutil.copyfileobj(source, copy)
                found = os.fstat(source.fileno())
                os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))


class Commit(NamedTuple):
    id: str
    author: str
    subject: str


class Work:
    def __init__(
        self, source: HostRepository, head: str | None, files: str, others: dict[str, str], strays: list[str]
    ) -> None:
        self.source, self.scratch = source, source.scratch
        self.head = head
        # A tree of the working files.
        self.files = files
        # The tips of the guest's other branches, notes and stashes, and a commit of what is only staged.
        self.others = others
        # Other repositories and worktrees in the guest that hold work.
        self.strays = strays
        # Whether the guest's git is in the middle of a merge, a rebase or the like.
        self.is_busy = False
        self.is_narrowed = False
        # The commit that the user reviewed, if they named one.
        self.expected: str | None = None
        self.wanted: Callable[[str], bool] = lambda path: True

    def ignored_in_the_way(self) -> list[str]:
        """The host's ignored files that it has too. Git overwrites those without a word."""
        top = os.path.realpath(self.source.real.work_tree or "")
        folders = {x: os.path.dirname(f"{top}/{x}") for x in self.changes if os.path.lexists(f"{top}/{x}")}
        # `check-ignore` gives up at a path that leads through a link.
        paths = [path for path, folder in folders.items() if os.path.realpath(folder) == folder]
        ignored = self.source.real.ignored(paths, only_untracked=True) if paths else []
        return list(map(self.source.inside, ignored))

    def untracked_in_the_way(self) -> list[str]:
        top, tracked = self.source.real.work_tree, set(git.split(self.source.real("ls-files", "-z")))
        there = (path for path in self.changes.keys() - tracked if os.path.lexists(f"{top}/{path}"))
        return list(map(self.source.inside, there))

    def merge_base(self, tip: str | None) -> str | None:
        """The merge base of `tip` with the host's HEAD, as it is now or was when the clone was made."""
        ours = self.source.existing([self.source.head, self.source.record.start])
        return self.scratch.maybe("merge-base", tip, *ours) if tip and ours else None

    @functools.cached_property
    def carried(self) -> dict[str, Change]:
        """What was uncommitted on the host when the clone was made."""
        record = self.source.record
        if record.sent:
            with contextlib.suppress(SbxError):  # the host's git may since have pruned what it builds on
                return trees.changes(self.scratch, record.start, record.sent)
        return {}

    @functools.cached_property
    def since(self) -> str | None:
        """The commit after which the work begins."""
        if self.source.record.sent:
            return self.merge_base(self.head)
        return next(iter(self.source.existing([self.source.record.start])), None)

    @functools.cached_property
    def baseline(self) -> str:
        """The tree that the work is measured from. It has what was carried, unless that conflicts."""
        if not self.carried:
            return trees.tree_of(self.scratch, self.since)
        versions = trees.replayed(self.scratch, self.carried, self.source.record.start, self.since)
        return trees.overlay(self.scratch, self.since, versions)

    @functools.cached_property
    def dropped(self) -> dict[str, Version | None]:
        """The files from which the guest has taken what was carried, as a stash does, with that put back."""
        if not self.carried:
            return {}
        waiting = trees.changes(self.scratch, self.since, self.baseline)
        restored = trees.replayed(self.scratch, waiting, self.since, self.files)
        changed = trees.changes(self.scratch, self.baseline, self.files)
        # A file that it has put in a folder's place, or the reverse, is work of its own.
        made = {path for path, change in changed.items() if change.new}
        folders = {above for path in made for above in nofollow.parents(path)}
        return {
            path: new
            for path, new in restored.items()
            if path in changed and new != changed[path].new
            if path not in folders and made.isdisjoint(nofollow.parents(path))
        }

    @functools.cached_property
    def result(self) -> str:
        """A tree of its files, for the host. Tidying a clone must not delete the user's edits."""
        return trees.overlay(self.scratch, self.files, self.dropped) if self.dropped else self.files

    @functools.cached_property
    def changes(self) -> dict[str, Change]:
        return trees.changes(self.scratch, self.baseline, self.result)

    @functools.cached_property
    def uncommitted(self) -> dict[str, Change]:
        """Leaves out changes that were uncommitted on the host and that the guest did not touch."""
        found = trees.changes(self.scratch, self.head, self.files)
        came = {path: change.new for path, change in self.carried.items()}
        return {path: change for path, change in found.items() if came.get(path, change.old) != change.new}

    @functools.cached_property
    def own_files(self) -> str:
        """HEAD's tree with the guest's uncommitted work, and without the host's."""
        versions = {path: self.without_carried(path, change) for path, change in self.uncommitted.items()}
        return trees.overlay(self.scratch, self.head, versions)

    def without_carried(self, path: str, change: Change) -> Version | None:
        """Where the guest's edit builds on the host's, the two stay together."""
        if (came := self.carried.get(path)) and came.old == change.old:
            with contextlib.suppress(trees.ConflictError):
                return trees.merge_file(self.scratch, came.new, came.old, change.new)
        return change.new

    def carried_and_committed(self) -> list[str]:
        """Files that were uncommitted on the host, and that the guest's commits change."""
        if not (self.carried and self.head):
            return []
        committed = trees.changes(self.scratch, self.since, self.head)
        since_start = trees.changes(self.scratch, self.source.record.start, self.source.head)
        return [path for path in self.carried if path in committed and path not in since_start]

    def narrow(self, wanted: Callable[[str], bool]) -> None:
        """Leave out the changes to other paths. `wanted` takes a path from the top of the project."""
        self.is_narrowed, self.wanted = True, lambda path: wanted(self.source.inside(path))
        self.changes = {path: change for path, change in self.changes.items() if self.wanted(path)}
        self.uncommitted = {path: change for path, change in self.uncommitted.items() if self.wanted(path)}

    def changed_tree(self) -> str:
        """`baseline` with `changes`."""
        if not self.is_narrowed:
            return self.result
        versions = {path: each.new for path, each in self.changes.items()}
        return trees.overlay(self.scratch, self.baseline, versions)

    def measure_from(self, commit: str) -> None:
        self.since, self.baseline = commit, trees.tree_of(self.scratch, commit)

    def commits(self, tips: Sequence[str | None], known: Sequence[str | None]) -> list[Commit]:
        """The newest first."""
        if not any(tips):
            return []
        args = ("rev-list", "--no-commit-header", "--format=%H%x00%an%x00%s", "--stdin")
        listed = self.scratch.limited(*args, input=git.revision_range(tips, known))
        lines = listed.decode(errors="replace").split("\n")[:-1]
        return [Commit(*fields) for line in lines if len(fields := line.split("\0", 2)) == 3]


@contextlib.contextmanager
def fetched(sandbox: SandboxRecord, record: Workspace, scripts: GuestScripts) -> Iterator[list[Work]]:
    if record.branch is None:
        raise SbxError(f'the clone in "{sandbox.name}" was never finished', "`sbx run` finishes it")
    places = [scripts.guest_path(each.path) for each in record.repositories]
    with contextlib.ExitStack() as stack:
        opened = (stack.enter_context(trees.open_repository(sandbox, each)) for each in record.repositories)
        yield [_fetch(source, scripts, places) for source in opened]


def _fetch(source: HostRepository, scripts: GuestScripts, places: list[str]) -> Work:
    scratch, known, place = source.scratch, source.known_commits(), scripts.guest_path(source.record.path)
    with tempfile.TemporaryFile(dir=scratch.git_dir) as pack:
        with scripts.receive("export", place, *places, stdin=git.joined(known, "\n")) as stream:
            named, others, strays = _report(stream)
            scripts.limit.copy(stream, pack)
        tips = [*named.values(), *others.values()]
        objects.check(scratch, pack, tips, known, source.partial)
    kinds = scratch("cat-file", "--batch-check=%(objecttype)", input=git.joined(tips, "\n")).split()
    if "files" not in named or set(kinds) != {b"commit"}:
        raise bad_reply("something else in place of a commit")
    found = Work(source, named.get("head"), trees.tree_of(scratch, named["files"]), others, strays)
    found.is_busy = "busy" in named
    return found


def _report(stream: BinaryIO) -> tuple[dict[str, str], dict[str, str], list[str]]:
    named: dict[str, str] = {}
    others: dict[str, str] = {}
    strays: list[str] = []
    for _ in range(_MAX_LINES):
        line = os.fsdecode(stream.readline(8192))
        if line == "end\n":
            return named, others, list(dict.fromkeys(strays))
        if not line:
            raise EOFError
        if not (found := _LINE.fullmatch(line)):
            raise bad_reply("a report that cannot be read")
        kind, tip, name, stray = found.groups()
        if stray:
            strays.append(stray)
        elif kind == "other":
            others[name or tip] = tip
        else:
            named[kind] = tip
    raise SbxError(f"the sandbox has more than {_MAX_LINES} new branches", "delete those that are not needed")


@contextlib.contextmanager
def mounted(sandbox: SandboxRecord, touched: Sequence[str]) -> Iterator[list[Work]]:
    """`touched` are the files that changed since the sandbox was made, whatever git's index says."""
    with contextlib.ExitStack() as stack:
        works = []
        for record in Workspace.of(sandbox).repositories:
            if record.path and not os.path.lexists(f"{sandbox.project}/{record.path}/.git"):
                continue
            source = stack.enter_context(trees.open_repository(sandbox, record))
            own = {inside for path in touched if (inside := nofollow.below(f"/{path}", f"/{record.path}"))}
            found = capture(sandbox, source, own)
            works.append(Work(source, source.head, found.files, {}, []))
        yield works
