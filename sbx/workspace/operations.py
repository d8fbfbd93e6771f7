"""Reviewing a sandbox's work, moving commits and files in and out, and changing what it shares."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import msgspec

from sbx.audit.log import note
from sbx.base import events
from sbx.base.errors import ConflictError, NotFoundError, UsageError
from sbx.base.text import counted, one_line, some
from sbx.base.values import show_size
from sbx.programs.operations import USER, guest_folder
from sbx.sandbox import store
from sbx.sandbox.record import Mount, SandboxRecord
from sbx.sandbox.routing import forwarded, local_only, on_client, on_stub
from sbx.sandbox.step import Spec
from sbx.tree.nofollow import below
from sbx.vm.records import Machine
from sbx.workspace import access, copying, discovery, review, trees, work
from sbx.workspace.clone import pull as clone_pull
from sbx.workspace.clone import seed
from sbx.workspace.clone.pull import PulledBranch
from sbx.workspace.copying import CopyStats
from sbx.workspace.guest_scripts import TransferLimit
from sbx.workspace.record import Workspace, branch_of, writable_folders
from sbx.workspace.review import Flag
from sbx.workspace.step import require_sync
from sbx.workspace.sync.record import SyncState
from sbx.workspace.work import Commit, Work

_PROGRESS_INTERVAL = 0.1
_BUSY = "git in the sandbox is in the middle of a merge, rebase or bisect"


class FileChange(msgspec.Struct):
    path: str
    change: Literal["added", "modified", "deleted"]
    uncommitted: bool


class RepositoryChanges(msgspec.Struct):
    # Relative to the project; empty for the top repository.
    path: str
    head: str | None
    commits: list[Commit]
    files: list[FileChange]
    # Their tips, by name.
    other_branches: dict[str, str]
    # Repositories and worktrees in the guest that hold work and are not part of the project.
    other_repositories: list[str]
    # Also those that only undo a commit, and so are not in `files`.
    uncommitted: list[str]
    # Those of `other_branches` that have commits of their own.
    unmerged_branches: list[str]


class Diff(msgspec.Struct):
    repositories: list[RepositoryChanges]
    # The changed files that will later run on the host or in CI.
    flags: list[Flag]
    # The git hooks and settings that the guest wrote and sbx disabled.
    disarmed: list[str]
    # For a clone, a commit of all its work. `pull` can insist on it.
    id: str | None = None


class PullResult(msgspec.Struct):
    project: str
    branches: list[PulledBranch]
    flags: list[Flag]
    # How many of the host's files were changed, or None if that was not asked for or not possible.
    applied: int | None = None
    changed: list[str] = []


class Synced(msgspec.Struct):
    # The sandbox's name, or a submodule's path.
    place: str
    branch: str
    outcome: Literal["fetched", "current", "merged"]


class Copied(msgspec.Struct):
    files: int
    size: int

    def __str__(self) -> str:
        return f"{counted(self.files, 'file')}, {show_size(self.size)}"


# Yields a repository's patch line by line, or with True its diffstat.
PatchReader = Callable[[RepositoryChanges, bool], Iterator[bytes]]


@on_client("review_work")
def diff(name: str | None, base: str | None = None, paths: Sequence[str] = ()) -> Diff:
    with diff_with_patches(name, base, paths) as (found, _):
        return found


@on_client("review_work")
@contextlib.contextmanager
def diff_with_patches(
    name: str | None, base: str | None = None, paths: Sequence[str] = ()
) -> Iterator[tuple[Diff, PatchReader]]:
    """Patches can be large, so they are read inside the block. `base` is a commit of the host's.

    `paths` are the files, folders or globs to look at, from the top of the project.
    """
    sandbox = store.require(name)
    with _reviewed(sandbox) as (works, flags):
        named = clone_pull.as_commit(works, sandbox) if sandbox.workspace == "clone" else None
        if base is not None:
            commit = works[0].source.real.resolve(f"{base}^{{commit}}") if works and base[:1] != "-" else None
            if not commit:
                raise UsageError(f"{base!r} is no commit of this project", "`git log` lists them")
            works[0].measure_from(commit)
        flags = _narrow(works, flags + review.of_works(works), paths)

        def patch(repository: RepositoryChanges, stat: bool) -> Iterator[bytes]:
            found = next(each for each in works if each.source.record.path == repository.path)
            prefix = found.source.inside("")
            yield from trees.patch(found.scratch, found.baseline, found.changed_tree(), stat, prefix)

        yield Diff(list(map(_changes, works)), flags, access.findings(sandbox), named), patch
        _warn(sandbox, works)


@on_client("review_work")
def from_here(name: str | None, paths: Sequence[str]) -> list[str]:
    return within(store.require(name).project, paths)


def within(project: str, paths: Sequence[str]) -> list[str]:
    """Paths as typed in the current folder, made relative to the project. Outside it they already are."""
    if "" in paths:
        raise UsageError("one of the paths is empty", "write . for the whole folder")
    start = os.getcwd() if paths and below(os.getcwd(), project) is not None else project
    found = [below(os.path.normpath(os.path.join(start, path)), project) for path in paths]
    if None in found:
        raise UsageError(f"{paths[found.index(None)]} is outside the project", f"name a path in {project}")
    return [path or "." for path in found]


def _narrow(works: Sequence[Work], flags: list[Flag], paths: Sequence[str]) -> list[Flag]:
    """Returns the flags that are left."""

    def wanted(path: str) -> bool:
        return any(review.covers(each, path) for each in paths)

    for each in works if paths else ():
        each.narrow(wanted)
    return review.ordered([flag for flag in flags if not paths or wanted(flag.path)])


@contextlib.contextmanager
def _reviewed(sandbox: SandboxRecord) -> Iterator[tuple[list[Work], list[Flag]]]:
    """The work, and the flags that git knows nothing of."""
    access.require_project(sandbox)
    access.flush(sandbox)
    if sandbox.workspace == "clone":
        with access.cloned_work(sandbox) as works:
            yield works, []
        return
    touched = review.touched_since(sandbox.project, sandbox.created or 0)
    with work.mounted(sandbox, list(touched)) as works:
        if not works:
            events.notice(
                f"The project was not in git when the sandbox was made. Changed: {some([*touched], 20)}"
            )
        yield works, review.of_files(sandbox, touched)


def _changes(found: Work) -> RepositoryChanges:
    source = found.source
    files = [
        FileChange(source.inside(path), review.kind_of(*change), path in found.uncommitted)
        for path, change in found.changes.items()
    ]
    return RepositoryChanges(
        path=source.record.path,
        head=found.head,
        commits=found.commits([found.head], [found.since]),
        files=files,
        other_branches=found.others,
        other_repositories=found.strays,
        uncommitted=list(found.uncommitted),
        unmerged_branches=[
            name for name, tip in found.others.items() if found.commits([tip], [found.head, *source.tips])
        ],
    )


def _warn(sandbox: SandboxRecord, works: Sequence[Work]) -> None:
    for finding in access.findings(sandbox)[-10:] + SyncState.of(sandbox).lines(sandbox.project)[:10]:
        events.warn(finding)
    for stray in (stray for each in works for stray in each.strays[:10]):
        events.warn(f"{stray} is a repository or worktree with work of its own; `sbx cp` can copy it out")
    if any(each.is_busy for each in works):
        events.warn(f"{_BUSY}, so its files may be incomplete or hold conflict markers")
    if dropped := [each.source.inside(path) for each in works for path in each.dropped]:
        events.warn(
            f"the sandbox has dropped your uncommitted edits to {some(dropped)}. Your files keep them"
        )
    if mixed := [each.source.inside(path) for each in works for path in each.carried_and_committed()]:
        events.warn(
            f"the sandbox's commits include your own uncommitted edits to {some(mixed)}. "
            "Use `sbx pull --apply`, or `git stash -u` before you merge"
        )


@on_client("exchange_work")
def pull(
    name: str | None,
    *,
    apply: bool = False,
    paths: Sequence[str] = (),
    confirmed: bool | list[str] = False,
    sign: bool = False,
    expect: str | None = None,
) -> PullResult:
    """Bring a clone's work to branches of the host. `apply` also changes the host's files: all or none.

    Raises ConflictError, whose `result` is a PullResult, if it conflicts with the host's changes. Raises
    ConfirmationNeededError if, after a rollback, it would undo what an earlier call applied.
    With `expect`, the work must still have the id that `diff` gave, and its other branches are left out.
    """
    sandbox = store.require(name)
    expect = None if expect is None else checked_id(expect)
    if sandbox.workspace != "clone":
        if expect:
            raise UsageError("only the work in a clone has an id", "leave out --expect")
        flags = diff(sandbox.id).flags
        events.notice("Nothing to pull: the project is shared, so the work is here already.")
        return PullResult(sandbox.project, [], flags)
    scripts, conflicts = access.scripts_of(sandbox), list[str]()
    with Workspace.editing(sandbox) as record, work.fetched(sandbox, record, scripts) as works:
        if expect:
            _insist_on(expect, works, sandbox)
        result = PullResult(sandbox.project, [], _narrow(works, review.of_works(works), paths))
        changed = [each.source.inside(path) for each in works for path in each.changes] if paths else []
        for chosen in paths:
            if not any(review.covers(chosen, path) for path in changed):
                raise UsageError(
                    f"the sandbox changed nothing in {chosen}", "`sbx diff --stat` lists the changes"
                )
        for each in works:
            branches, missing = clone_pull.pull(
                each, branch_of(sandbox), scripts, lambda: record.store(sandbox), sign
            )
            result.branches += branches
            record.store(sandbox)
            if missing:
                where = f" in {one_line(each.source.record.path)}" if each.source.record.path else ""
                events.warn(f"the sandbox lacks the content of {counted(missing, 'LFS file')}{where}")
        if not (names := [branch.name for branch in result.branches]):
            events.notice("Nothing to pull.")
        is_busy = any(each.is_busy for each in works)
        if apply and not is_busy:
            rollbacks = Machine.of(sandbox).rollbacks
            with copying.incoming_turn(sandbox, "pull") as writer:
                result.changed, conflicts = clone_pull.apply(works, writer, rollbacks, confirmed)
            result.applied = None if conflicts else len(result.changed)
        note(sandbox, "pull", branches=names, applied=result.applied is not None, flagged=len(result.flags))
        _warn(sandbox, works)
        ignored = [path for each in works for path in each.ignored_in_the_way() if path not in result.changed]
        # `git stash pop` cannot bring back an untracked file once a merge has put another in its place.
        own = {path for each in works if conflicts for path in each.untracked_in_the_way()} & {*conflicts}
    if ignored:
        events.warn(
            f"the sandbox's work has {some(ignored)}, which git ignores here. "
            "Move yours out of the project before you merge or check out the branch, or git overwrites it"
        )
    if apply and is_busy:
        raise ConflictError(f"no file was changed, because {_BUSY}", "apply again once that is over", result)
    if conflicts:
        to_move = sorted({*own, *ignored})
        first = f"move {some(to_move)} out of the project, and " if to_move else ""
        raise ConflictError(
            f"no file was changed, because of a conflict with yours in {some(conflicts)}",
            f"the work is safe: {first}set your changes aside with `git stash -u`, "
            f"then `git merge {[*names, branch_of(sandbox)][0]}`",
            result,
        )
    return result


def checked_id(text: str) -> str:
    """Short ones could be forged."""
    if not re.fullmatch(r"[0-9a-f]{20,64}", text := text.strip().lower()):
        raise UsageError(f"{text!r} is not an id", "give the whole id, or at least its first 20 characters")
    return text


def _insist_on(expect: str, works: Sequence[Work], sandbox: SandboxRecord) -> None:
    if not (found := clone_pull.as_commit(works, sandbox)).startswith(expect):
        raise ConflictError(
            f"the work is now {found[:10]}, not {expect[:10]}, so nothing was pulled",
            "review it again with `sbx diff`",
            PullResult(sandbox.project, [], []),
        )
    works[0].expected = found
    for each in works:
        each.others = {}


@on_client("exchange_work")
def sync(name: str | None, *, merge: bool = True) -> list[Synced]:
    """Send the host's new commits into a clone.

    Raises ConflictError, whose `result` lists the repositories that are done, if one cannot be merged.
    """
    sandbox = store.require(name)
    access.require_project(sandbox)
    if sandbox.is_live:
        access.flush(sandbox)
        events.notice("Nothing to send: the project is shared, so the sandbox sees your commits already.")
        return []
    scripts, results = access.scripts_of(sandbox), []
    with Workspace.editing(sandbox) as record:
        # Submodules go first, so that each is where its parent's new commits expect it.
        for repository in reversed(record.repositories):
            with trees.open_repository(sandbox, repository) as source:
                results.append((repository.path, *seed.push(source, scripts, merge)))
    note(sandbox, "sync", outcomes=[outcome for _, _, outcome in results])
    done = [
        Synced(path or sandbox.name, branch, outcome)
        for path, branch, outcome in results
        if outcome == "merged" or (not path and outcome in ("fetched", "current"))
    ]
    known = {each.path for each in record.repositories}
    if added := [each.path for each in discovery.discover(sandbox).repositories if each.path not in known]:
        events.warn(f"not carried: {some(added)} (the submodule is newer than the clone)")
    for path, branch, outcome in results:
        if outcome in ("conflict", "busy"):
            why = "they conflict with its work" if outcome == "conflict" else "it is in a merge or rebase"
            raise ConflictError(
                f"the commits are in {path or 'the sandbox'}, but not merged: {why}",
                f"in the sandbox, commit and then `git merge host/{branch}`",
                done,
            )
    return done


@on_stub
def copy_in(
    name: str | None, source: str, target: str, *, user: str = USER, from_here: bool = False
) -> Copied:
    """A relative `target` starts at the workspace, or at the caller's folder in it if `from_here`."""
    sandbox = store.require(name)
    actual = copying.resolve(source, writable_folders())
    if not os.path.isfile(actual) and not os.path.isdir(actual):
        raise NotFoundError(f"there is no file or folder {source}", "check the path")
    start = guest_folder(sandbox) if from_here else sandbox.guest_root
    args = (start, target or ".", _name_of(source), "folder" if os.path.isdir(actual) else "file")
    scripts = access.scripts_of(sandbox, user)
    scripts.hint = "check the path; with -u root any place can be written"
    with _counting(sandbox, source, f":{target}") as stats:
        scripts.send("copy_in", *args, write=lambda stream: copying.pack(actual, stream, stats))
    return Copied(stats.files, stats.size)


@on_stub
def copy_out(
    name: str | None,
    source: str,
    target: str,
    *,
    user: str = USER,
    limit: int | None = None,
    from_here: bool = False,
) -> Copied:
    """`limit` is the most bytes to accept, if not the setting `files.max_transfer`."""
    sandbox = store.require(name)
    actual = copying.resolve(target, writable_folders())
    if os.path.isdir(actual) or target.endswith("/"):
        actual = os.path.normpath(f"{actual}/{_name_of(source)}")
    start = guest_folder(sandbox) if from_here else sandbox.guest_root
    bound = TransferLimit(limit, "pass a larger --max-size")
    scripts = access.scripts_of(sandbox, user)
    scripts.hint = "check the path; with -u root any file can be read"
    with (
        _counting(sandbox, f":{source}", target) as stats,
        scripts.receive("copy_out", start, source or ".") as stream,
    ):
        if below(actual, sandbox.project) is None or not os.path.isdir(sandbox.project):
            copying.unpack(stream, actual, bound, stats)
        else:
            copying.unpack_in_project(sandbox, stream, actual, bound, stats)
    return Copied(stats.files, stats.size)


def _name_of(path: str) -> str:
    """What a source is called in a folder that it is copied to. A dot stands for the folder itself."""
    last = os.path.basename(path.rstrip("/"))
    return "." if last in ("", "..") or path.rstrip("/") == "~" else last


@contextlib.contextmanager
def _counting(sandbox: SandboxRecord, source: str, target: str) -> Iterator[CopyStats]:
    due = time.monotonic()

    def report(stats: CopyStats) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_INTERVAL
            events.emit(events.Event("progress", f"Copying: {Copied(stats.files, stats.size)}"))

    stats = CopyStats(report)
    note(sandbox, "copy-start", source=source, target=target)  # the only record, if this process is killed
    try:
        yield stats
    finally:
        events.emit(events.Event("progress", ""))
    note(sandbox, "copy", source=source, target=target, files=stats.files, bytes=stats.size)
    for why, paths in stats.skipped.items():
        events.warn(f"not copied: {some(paths)} ({why})")
    if stats.repositories:
        events.warn(
            f"git runs the hooks and settings in {some(sorted(stats.repositories))}: look at them first"
        )


@forwarded("workspace.mounts")
def mounts(name: str | None) -> list[Mount]:
    return store.require(name).mounts


@forwarded("workspace.hidden")
def hidden(name: str | None) -> list[str]:
    """The globs. Files that are named like secrets are hidden besides."""
    return store.require(name).hide


@local_only("Changing mounts or hidden files", "make a new sandbox with --hide, or use `sbx cp`")
def change_shares(
    name: str | None,
    *,
    mount: Sequence[str] = (),
    unmount: Sequence[str] = (),
    hide: Sequence[str] = (),
    unhide: Sequence[str] = (),
    confirmed: bool = False,
) -> None:
    """A running sandbox is restarted. Raises ConfirmationNeededError if that would end programs."""
    from sbx.lifecycle.reconcile import reconcile

    spec = Spec(
        mount=[*mount],
        unmount=[*unmount],
        hide=[*hide],
        unhide=[*unhide],
        reshare=True,
        may_interrupt=confirmed,
        start=False,
    )
    reconcile(store.require(name), spec)


@forwarded("workspace.included")
def included(name: str | None) -> list[str]:
    """The globs of the git-ignored paths that are synced."""
    require_sync(sandbox := store.require(name))
    return sandbox.include


@local_only("Including ignored files", "the workspace there is a clone; use `sbx cp`")
def change_included(name: str | None, *, add: Sequence[str] = (), remove: Sequence[str] = ()) -> None:
    """In a running sandbox the files have crossed when this returns, and in others at the next start."""
    from sbx.lifecycle.reconcile import reconcile

    reconcile(store.require(name), Spec(include=[*add], uninclude=[*remove], start=False))
