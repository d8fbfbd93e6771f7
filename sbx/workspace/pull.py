"""Pulling a clone's work into branches of the host's repository, and finding what is not pulled yet."""

import itertools
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sbx.state.sandbox import SandboxRecord
from sbx.text import counted
from sbx.workspace import git, lfs, objects, signing, tars, trees
from sbx.workspace.guest_scripts import GuestScripts, TransferLimit, bad_reply
from sbx.workspace.record import Workspace, branch_of
from sbx.workspace.sources import HostRepository
from sbx.workspace.work import Work


class Branch(NamedTuple):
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
    commits = sum(
        len(each.commits([each.head, *each.others.values()], each.source.known_commits())) for each in works
    )
    files = sum(len(each.uncommitted) for each in works if each.uncommitted and not _earlier_pull(each))
    parts = [counted(commits, "commit")] if commits else []
    parts += [counted(files, "uncommitted file")] if files else []
    parts += [f"the work in {stray}" for each in works for stray in each.strays[:3]]
    return ", ".join(parts) or None


def pull(
    work: Work,
    branch: str,
    scripts: GuestScripts,
    transfer_limit: TransferLimit,
    save: Callable[[], None],
    sign: bool = False,
) -> tuple[list[Branch], int]:
    """Returns the branches that hold the work, and how many LFS files came without their content.

    `save` stores the workspace's record.
    """
    source = work.source
    wanted = _chosen_paths(work, branch) if work.is_narrowed else _whole(work, branch)
    if not wanted:
        return [], 0
    tips = [each.tip for each in wanted]
    missing = fetch_large_files(source, tips, scripts, transfer_limit)
    _move_objects(source, tips)
    placed: list[Branch] = []
    for each in wanted:
        placed.append(_place(work, each, {done.name for done in placed}, save))
    for each in wanted if sign else ():
        own = {f"refs/heads/{name}" for name in source.record.pulled}
        known = [work.since, *(tip for name, tip in source.refs.items() if name not in own)]
        if (tip := signing.signed_copy(source, each.tip, known)) != each.tip:
            copy = each._replace(name=f"{each.name}+signed", tip=tip)
            placed.append(_place(work, copy, {done.name for done in placed}, save))
    return placed, missing


def _commit(work: Work, tree: str, parent: str | None, message: str, when: float | None = None) -> str:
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
    return _commit(top, top.files, top.head, "\n".join([subject, "", *inner]).strip(), sandbox.created)


def _chosen_paths(work: Work, branch: str) -> list[Branch]:
    if not work.changes:
        return []
    base = trees.tree_of(work.scratch, work.since)
    changed = trees.changes(work.scratch, base, work.files)
    versions = {path: work.without_carried(path, changed[path]) for path in work.changes if path in changed}
    tip = _commit(work, trees.overlay(work.scratch, base, versions), work.since, f"Chosen files of {branch}")
    return [Branch(f"{branch}+paths", tip, 1)]


def _whole(work: Work, branch: str) -> list[Branch]:
    source, tip = work.source, work.head
    if work.uncommitted and work.expected and work.own_files == work.files:
        tip = work.expected
    elif work.uncommitted:
        tip = _earlier_pull(work) or _commit(work, work.own_files, work.head, f"Uncommitted work on {branch}")
    # Compare with the user's own branches only, so that a second pull gives the same result.
    ours = {f"refs/heads/{name}" for name in source.record.pulled}
    theirs = [*(at for name, at in source.refs.items() if name not in ours), work.merge_base(work.head)]
    wanted = []
    if tip and (work.uncommitted or work.commits([tip], [work.since])):
        wanted.append(
            Branch(branch, tip, len(work.commits([work.head], [work.since])), len(work.uncommitted))
        )
    for name, other in work.others.items():
        if count := len(work.commits([other], [*theirs, tip])):
            wanted.append(Branch(f"{branch}+{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:80]}", other, count))
    return wanted


def add_branch(source: HostRepository, ref: str, commit: str, reason: str) -> None:
    """At a commit of the scratch repository. It fails if the branch exists."""
    _move_objects(source, [commit])
    source.real("update-ref", "--no-deref", "--create-reflog", "-m", reason, ref, commit, "")


def _move_objects(source: HostRepository, tips: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=source.scratch.git_dir) as folder:
        source.pack(f"{folder}/new", tips, source.tips)
        for name in (name for name in os.listdir(folder) if name.endswith(".pack")):
            with open(f"{folder}/{name}", "rb") as pack:
                source.real.index_pack(pack)


def fetch_large_files(
    source: HostRepository, tips: list[str], scripts: GuestScripts, transfer_limit: TransferLimit
) -> int:
    named = lfs.objects_named_in(source.scratch, git.revision_range(tips, source.tips))
    if not (wanted := {name for name in named if not lfs.find(name, [source.common_dir])}):
        return 0
    place = scripts.guest_path(source.record.path)
    with scripts.receive("large_files", place, stdin=git.joined(wanted, "\n")) as stream:
        for entry, pieces in tars.entries(stream, transfer_limit):
            if entry.name not in wanted:
                raise bad_reply("an LFS object that does not match its digest")
            objects.add_large_file(source.scratch, source.common_dir, entry.name, pieces)
            wanted.remove(entry.name)
    return len(wanted)


def _place(work: Work, branch: Branch, taken: set[str], save: Callable[[], None]) -> Branch:
    """Create or move a branch.

    If that would lose the user's commits or move a checked-out branch, use another name.
    """
    source, real = work.source, work.source.real
    listed = os.fsdecode(real("worktree", "list", "--porcelain")).split("\n")
    # No `sbx/NAME` can exist beside a branch called `sbx`.
    stem = branch.name.replace("/", "-") if "refs/heads/sbx" in source.refs else branch.name
    for name in (stem if number == 1 else f"{stem}.{number}" for number in itertools.count(1)):
        ref = f"refs/heads/{name}"
        old = source.refs.get(ref)
        if name in taken or any(each.startswith(f"{ref}/") for each in source.refs):
            continue
        if old and source.record.pulled.get(name) == branch.tip and work.scratch.is_ancestor(branch.tip, old):
            return branch._replace(name=name)
        follows = old is None or work.scratch.is_ancestor(old, branch.tip)
        if old != branch.tip:
            if f"branch {ref}" in listed or not (follows or source.record.pulled.get(name) == old):
                continue
            source.record.pulling = {name: branch.tip}
            save()
            real("update-ref", "--no-deref", "--create-reflog", "-m", "sbx pull", ref, branch.tip, old or "")
        source.record.pulled[name] = branch.tip
        return branch._replace(name=name, replaced=None if follows else old)
    raise AssertionError
