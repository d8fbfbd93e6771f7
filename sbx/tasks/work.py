"""What a task has changed, committed or not, measured from its last landing or its start."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from sbx.base.errors import NotFoundError, SbxError
from sbx.base.text import one_line
from sbx.sandbox import remotes, store
from sbx.sandbox.record import SandboxRecord
from sbx.tasks import history
from sbx.tasks.record import Task
from sbx.tasks.worktrees import repository_at
from sbx.workspace import access, discovery, operations, trees
from sbx.workspace.clone import pull
from sbx.workspace.record import Repository
from sbx.workspace.work import Work, capture


def _as_sandbox(task: Task) -> SandboxRecord:
    """For its worktree alone, so that this works after the sandbox is gone."""
    own = store.lookup(task.sandbox_id or "")
    own = own or next((each for each in store.in_trash() if each.id == task.sandbox_id), None)
    hide = own.hide if own else task.options.get("hide") or []
    return SandboxRecord(id="planned", name=task.sandbox, project=task.worktree, hide=hide)


def bring(task: Task) -> None:
    """Have the host catch up with the guest. A clone's machine is started for that."""
    if task.is_synced and (sandbox := store.lookup(task.sandbox_id or "")):
        access.flush(sandbox)
    elif task.sandbox_id and not task.is_synced:
        with remotes.using(task.host), contextlib.suppress(NotFoundError):
            operations.pull(task.sandbox_id)


@contextlib.contextmanager
def opened(task: Task) -> Iterator[Work]:
    """As the host has it now. This needs no sandbox."""
    place = task.worktree if task.is_synced else task.project
    if not Path(place, ".git").exists():
        raise SbxError(
            f'the worktree of the task "{task.name}" is gone: {place}',
            f"its commits are on the branch {task.branch}; `sbx task rm {task.name}` keeps that",
        )
    repository = Repository("", repository_at(place).git_dir, start=task.base)
    with trees.open_repository(trees.Standalone(place, task.folder), repository) as source:
        head = source.head if task.is_synced else source.refs.get(f"refs/heads/{task.branch}", task.base)
        if task.is_synced:
            files = capture(_as_sandbox(task), source).files
        else:
            files = trees.tree_of(source.scratch, head)
        found = Work(source, head, files, {}, [])
        onto = source.refs.get(f"refs/heads/{task.target}")
        ours = source.existing([onto, task.base])
        if head and ours and (fork := source.scratch.maybe("merge-base", head, *ours)):
            found.measure_from(fork)
        if head and onto and (earlier := history.landings_in(source.scratch, task, onto, head)):
            last, has = earlier[-1], source.scratch.is_ancestor
            if has(last.head, head) and not has(last.commit, head):  # only what is new since would land
                found.since, found.baseline = last.head, last.files
        yield found


def as_commit(task: Task, done: Work) -> str:
    """Its HEAD, with the uncommitted files as one more commit. While those stay the same, so does its id."""
    if done.head and done.files == trees.tree_of(done.scratch, done.head):
        return done.head
    subject = one_line((task.prompt or "").strip().partition("\n")[0].strip(), 200) or f"Work on {task.name}"
    return pull.commit_as_user(done, done.files, done.head, subject, task.created)


def has_landed(task: Task, done: Work) -> bool:
    """Whether its files are as a landing took them, or as its target has had them since."""
    tips = done.source.refs
    return any(
        (each.files == done.files or not done.changes)
        and history.landed_as(done.scratch, task, each, tips.get(f"refs/heads/{each.target}", each.onto))
        for each in task.landings
    )


def left_out(task: Task) -> Iterator[str]:
    """The paths in a synced task's worktree whose changes no commit of `as_commit` holds."""
    sandbox = _as_sandbox(task)
    for repository in discovery.discover(sandbox).repositories:
        with trees.open_repository(trees.Standalone(task.worktree, task.folder), repository) as source:
            found = capture(sandbox, source)
            yield from map(source.inside, found.left_out)
            if repository.path and (
                found.files != trees.tree_of(source.scratch, source.head) or _has_own_commits(task, source)
            ):
                yield repository.path


def _has_own_commits(task: Task, submodule: trees.HostRepository) -> bool:
    """Those are reached only from its HEAD, which goes with the worktree."""
    if submodule.real.maybe("for-each-ref", "--count=1", "--contains", str(submodule.head)):
        return False
    # The commit that it began at can be on no branch too, as in a shallow clone.
    return submodule.head != repository_at(task.worktree).resolve(f"{task.base}:{submodule.record.path}")
