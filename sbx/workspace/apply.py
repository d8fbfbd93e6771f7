"""Merging a clone's work into the host's working files. If any file conflicts, none is changed.

The host's index and HEAD are left alone, and no link is followed.
"""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sbx.errors import ConfirmationNeededError, SbxError
from sbx.text import some
from sbx.tree import nofollow
from sbx.tree.versions import is_file, mode_of
from sbx.workspace import git, lfs, trees
from sbx.workspace.capture import enter_files, filters, foreign_filters, is_plain
from sbx.workspace.guest_scripts import TransferLimit
from sbx.workspace.incoming import Incoming, install
from sbx.workspace.trees import Change, ConflictError, Version
from sbx.workspace.work import Work
from sbx.workspace.writer import Writer

_Stamp = tuple[int, int] | None


class Edits(NamedTuple):
    work: Work
    versions: dict[str, Version | None]
    conflicts: list[str]
    # Each file's inode and change time when it was read, to detect an edit made since.
    stamps: dict[str, _Stamp]


class Applied(NamedTuple):
    changed: list[str]
    conflicts: list[str]


def apply(
    works: Sequence[Work],
    transfer_limit: TransferLimit,
    writer: Writer,
    rollbacks: int = 0,
    may_undo: bool | list[str] = False,
) -> Applied:
    """`rollbacks` is how many the sandbox has had.

    After a new one, its files may lack what was applied earlier. Taking that back needs `may_undo`, which is
    True or lists the files.
    """
    git_dirs = [each.source.common_dir for each in works]
    planned = [_plan(work, git_dirs) for work in works]
    rolled_back = (each for each in planned if each.work.source.record.rollbacks != rollbacks)
    undone = [path for each in rolled_back for path in _applied_earlier(each)]
    confirmed = may_undo is True or set(undone) <= set(may_undo or ())
    if not confirmed and not any(each.conflicts for each in planned):
        raise ConfirmationNeededError(
            f"The sandbox went back to a snapshot. Undo what you applied earlier in {some(undone, 20)}?",
            answer=undone,
        )
    staged = (
        [] if any(each.conflicts for each in planned) else [_stage(each, transfer_limit) for each in planned]
    )
    expected: dict[str, str] = {}
    for edits in planned:
        source = edits.work.source
        # Read first: if the stamp is then still the same, this is the version that was merged.
        expected |= {path: writer.folder.version(path) for path in map(source.inside, edits.versions)}
        top = source.real.work_tree
        edits.conflicts.extend(path for path, was in edits.stamps.items() if _stamp(f"{top}/{path}") != was)
    if conflicts := [each.work.source.inside(path) for each in planned for path in each.conflicts]:
        return Applied([], sorted(set(conflicts)))
    _write(writer, list(zip(planned, staged, strict=True)), expected)
    for edits in planned:
        _remember(edits.work, rollbacks)
    return Applied([each.work.source.inside(path) for each in planned for path in sorted(each.versions)], [])


def _applied_earlier(edits: Edits) -> list[str]:
    work = edits.work
    if _since_last_time(work) is None:
        return []
    assert work.source.record.applied
    earlier = trees.changes(work.scratch, work.baseline, work.source.record.applied)
    return [work.source.inside(path) for path in sorted(edits.versions) if path in earlier]


def _remember(work: Work, rollbacks: int) -> None:
    record, recent = work.source.record, _since_last_time(work)
    tree = work.changed_tree()
    if not work.is_narrowed:
        record.rollbacks = rollbacks
    elif record.applied and recent is not None:
        chosen = {path: change.new for path, change in recent.items() if work.wanted(path)}
        tree = trees.overlay(work.scratch, record.applied, chosen)
    applied = trees.commit(work.scratch, tree, work.head, "Applied")
    work.source.keep(applied)
    record.applied = applied


def _stat(path: str) -> os.stat_result | None:
    try:
        with nofollow.folder(os.path.dirname(path)) as parent:
            return os.lstat(os.path.basename(path), dir_fd=parent)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _stamp(path: str) -> _Stamp:
    return (found.st_ino, found.st_ctime_ns) if (found := _stat(path)) else None


def _since_last_time(work: Work) -> dict[str, Change] | None:
    if work.source.record.applied:
        with contextlib.suppress(SbxError):  # the host's git may since have pruned what it builds on
            return trees.changes(work.scratch, work.source.record.applied, work.files)
    return None


def _plan(work: Work, git_dirs: Sequence[str]) -> Edits:
    source, top = work.source, work.source.real.work_tree
    recent = _since_last_time(work)
    theirs = {
        path: change.new for path, change in ((recent or {}) | work.changes).items() if work.wanted(path)
    }
    # A submodule's files are applied by themselves.
    theirs = {path: new for path, new in theirs.items() if not (new and new.mode == git.GITLINK)}
    refused = [
        path
        for path in theirs
        if not is_plain(path) or any(nofollow.below(f"{top}/{path}", each) is not None for each in git_dirs)
    ]
    if refused:
        return Edits(work, {}, refused, {})
    found = {path: _stat(f"{top}/{path}") for path in theirs}
    edits = Edits(
        work, {}, [], {path: each and (each.st_ino, each.st_ctime_ns) for path, each in found.items()}
    )
    present = [
        path
        for path, each in found.items()
        if each and stat.S_IFMT(each.st_mode) in (stat.S_IFREG, stat.S_IFLNK)
    ]
    indexed = trees.with_index(work.scratch, top)
    filtered = filters(indexed, theirs)
    foreign = foreign_filters(source.real) if filtered else set()
    # Where the filesystem keeps no modes or links, git takes them from the index.
    trees.enter(indexed, {path: work.changes[path].old for path in present if path in work.changes})
    enter_files(indexed, present, [path for path in present if filtered.get(path) == "lfs"])
    on_disk = {each.path: Version(each.mode, each.blob) for each in indexed.index()}
    for path, new in theirs.items():
        bases = [work.changes[path].old if path in work.changes else new]
        if recent is not None:
            bases.insert(0, recent[path].old if path in recent else new)
        try:
            if filtered.get(path) in foreign:
                raise ConflictError
            if (merged := _merge(work, bases, on_disk.get(path), new)) != on_disk.get(path):
                edits.versions[path] = merged
        except ConflictError:
            edits.conflicts.append(path)
    going = {path for path, version in edits.versions.items() if version is None}
    edits.conflicts.extend(
        path for path in edits.versions.keys() - going if _is_blocked(f"{top}", path, going)
    )
    return edits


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
    steps = path.split("/")
    for above in ("/".join(steps[:count]) for count in range(1, len(steps))):
        found = _stat(f"{top}/{above}")
        if not found or not stat.S_ISDIR(found.st_mode):
            return bool(found) and above not in going
    if not (found := _stat(f"{top}/{path}")) or stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFLNK):
        return False
    emptied = [each for each in going if each.startswith(f"{path}/")]
    for folder, folders, files in os.walk(f"{top}/{path}"):
        for inside in (f"{folder}/{name}"[len(top) + 1 :] for name in (*folders, *files)):
            if inside not in going and not any(each.startswith(f"{inside}/") for each in emptied):
                return True
    return not emptied


def _stage(edits: Edits, transfer_limit: TransferLimit) -> str:
    """Have git write the new files to a temporary folder, with the project's line endings."""
    work = edits.work
    folder = tempfile.mkdtemp(dir=work.scratch.git_dir)
    blobs = git.joined((version.blob for version in edits.versions.values() if version), "\n")
    sizes = work.scratch("cat-file", "--batch-check=%(objectsize)", input=blobs).split()
    transfer_limit.spend(sum(max(int(size), 4096) for size in sizes if size.isdigit()))
    indexed = trees.with_index(work.scratch, work.source.real.work_tree)
    written = _kept(edits.versions)
    trees.enter(indexed, written)
    indexed("checkout-index", "--all", f"--prefix={folder}/")
    for path, name in filters(indexed, written).items():
        pointer = nofollow.read(f"{folder}/{path}", lfs.MAX_POINTER) if name == "lfs" else None
        named = pointer and lfs.object_named_by(pointer)
        if named and (content := lfs.find(named, [work.source.common_dir, work.scratch.git_dir])):
            shutil.copyfile(content, f"{folder}/{path}")
    return folder


def _write(writer: Writer, staged: Sequence[tuple[Edits, str]], expected: Mapping[str, str]) -> None:
    umask, files = nofollow.umask(), dict[str, Incoming]()
    for edits, folder in staged:
        for path, version in edits.versions.items():
            inside = edits.work.source.inside(path)
            before = expected[inside]
            mode = (mode_of(before) if is_file(before) else ~umask) & 0o666
            mode |= mode >> 2 & 0o111 if version and version.mode == git.EXECUTABLE else 0
            files[inside] = Incoming(f"{folder}/{path}" if version else None, before, mode)
    install(writer, files)


def _kept(versions: Mapping[str, Version | None]) -> dict[str, Version]:
    return {path: version for path, version in versions.items() if version}
