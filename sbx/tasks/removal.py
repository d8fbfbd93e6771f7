"""Removing a task. Its work stays on its branch, and its record goes last, so that this can be repeated."""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterator

from sbx.base.errors import NotFoundError, SbxError, UnsavedWorkError
from sbx.base.text import some
from sbx.lifecycle import listing
from sbx.lifecycle import operations as lifecycle
from sbx.sandbox import remotes, store
from sbx.tasks import check, work, worktrees
from sbx.tasks.record import Task
from sbx.workspace import git, scan
from sbx.workspace.clone import pull
from sbx.workspace.work import Work


def discard_unfinished(task: Task, force: bool = False) -> None:
    """Its sandbox's id was never stored, so another sandbox may have taken that name since."""
    # The user may have mended a failed set-up there. The index comes only after the files.
    if not force and task.is_synced and os.path.lexists(f"{git.git_dir_of(task.worktree)}/index"):
        with work.opened(task) as done:
            edited = list(done.uncommitted)
        if edited:
            raise UnsavedWorkError(
                f"{task.worktree} has uncommitted changes to {some(edited)}",
                f"copy what you need from there, and run `sbx task rm {task.name} --force`",
            )
    with remotes.using(task.host), contextlib.suppress(NotFoundError):
        own = store.lookup(task.sandbox) if task.host == remotes.LOCAL else listing.info(task.sandbox)
        if own and own.project in ("", task.worktree):
            lifecycle.remove(own.id, force=True)
    worktrees.remove(task.project, task.worktree)
    _delete_branch(git.Git(git.git_dir_of(task.project) or "/dev/null"), task.branch, task.base)
    _forget(task)


def remove(task: Task, force: bool) -> list[str]:
    """Returns the branches that are kept. Hold the task's lock."""
    if not task.sandbox_id:
        discard_unfinished(task, force)
        return []
    check.clean_up(task)
    # Its project may be a linked worktree that the user has since removed.
    git_dir = git.git_dir_of(task.project) or git.git_dir_of(task.worktree)
    real = git.Git(git.common_dir(git_dir) if git_dir else "/dev/null")
    has_files = task.is_synced and os.path.lexists(task.worktree)
    if has_files and not os.path.lexists(f"{git.git_dir_of(task.worktree)}/HEAD"):
        if not force:
            raise UnsavedWorkError(
                f"{task.worktree} is no longer a worktree of the project, so its files cannot be committed",
                "copy what you need from there, and pass --force",
            )
        has_files = False
    with contextlib.suppress(SbxError) if force else contextlib.nullcontext():
        work.bring(task)
    if has_files and not force and (own := list(_only_in_worktree(task))):
        raise UnsavedWorkError(
            f"{task.worktree} has {some(own)}, which its branch cannot hold", "move that out, or pass --force"
        )
    with remotes.using(task.host), contextlib.suppress(NotFoundError):
        lifecycle.remove(task.sandbox_id, force=force)
    if has_files:
        with work.opened(task) as done:
            _keep_on_branch(task, done)
    worktrees.remove(task.project, task.worktree)
    branches = branches_of(task, real)
    landed = [tip for tip in branches.values() if _has_landed(task, real, tip)]
    for branch, tip in branches.items():
        if any(real.is_ancestor(tip, each) for each in (task.base, f"refs/heads/{task.target}", *landed)):
            _delete_branch(real, branch, tip)
    _forget(task)
    return list(branches_of(task, real))


def branches_of(task: Task, real: git.Git) -> dict[str, str]:
    """The tip of its branch, and of each further one that its agent made."""
    own = f"refs/heads/{task.branch}"
    listed = real.maybe(
        "for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", own, f"{own}+*", f"{own}+*/**"
    )
    return dict(line.split(" ") for line in (listed or "").split("\n") if line)


def _has_landed(task: Task, real: git.Git, tip: str) -> bool:
    """Whether a target has rebased copies of all its commits. The last may hold what landed uncommitted."""
    made_of = real.line("rev-parse", f"{tip}^{{tree}}", f"{tip}^@").split()
    return any(
        (tip == each.head or made_of == [each.files, each.head])
        and real.is_ancestor(each.commit, f"refs/heads/{each.target}")
        for each in task.landings
    )


def _only_in_worktree(task: Task) -> Iterator[str]:
    """No ignored file comes from the guest, so those are the user's, or copies of the project's."""
    ignored = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard")
    for path in git.split(worktrees.repository_at(task.worktree)(*ignored)):
        pair = f"{task.worktree}/{path}", f"{task.project}/{path}"
        is_copy = all(map(os.path.isfile, pair)) and filecmp.cmp(*pair, shallow=False)
        if not (is_copy or scan.DEPENDENCIES.intersection(path.split("/"))):
            yield path
    yield from work.left_out(task)


def _keep_on_branch(task: Task, done: Work) -> None:
    """With the uncommitted files as one more commit. The worktree may have left the task's branch."""
    tip, ref = work.as_commit(task, done), f"refs/heads/{task.branch}"
    old = done.source.refs.get(ref)
    if old and not done.scratch.is_ancestor(old, tip):
        ref, old = f"{ref}+{tip[:10]}", None
    if not any(
        done.scratch.is_ancestor(tip, each) for each in filter(None, [done.source.refs.get(ref), task.base])
    ):
        pull.add_branch(done.source, ref, tip, "sbx task rm", old or "")


def _delete_branch(real: git.Git, branch: str, expected: str) -> None:
    """Unless it has moved, or the user has it checked out."""
    ref = f"refs/heads/{branch}"
    if f"branch {ref}" not in (real.maybe("worktree", "list", "--porcelain") or "").split("\n"):
        real.attempt("update-ref", "-d", ref, expected)


def _forget(task: Task) -> None:
    (task.folder / "task.json").unlink(missing_ok=True)
    shutil.rmtree(task.folder, ignore_errors=True)
