"""Taking a task's work for a landing, which must be all of it, and not a state half way to something."""

import contextlib
from collections.abc import Iterator

from sbx.base import events
from sbx.base.errors import NotFoundError, SbxError, UnsavedWorkError
from sbx.base.text import some
from sbx.lifecycle import listing
from sbx.programs import operations as programs
from sbx.sandbox import remotes, store
from sbx.sandbox.sessions import Input
from sbx.tasks import work
from sbx.tasks.record import Task
from sbx.tree import git_values, versions
from sbx.workspace import git, operations, step, trees
from sbx.workspace.clone.pull import PulledBranch
from sbx.workspace.sync.record import SyncState
from sbx.workspace.work import Work
from sbx.workspace.writer import TAG

_BUSY = 3
_IS_IDLE = f"""
for sign; do test -e "$(git rev-parse --git-path "$sign")" && exit {_BUSY}; done
test -z "$(git ls-files --unmerged | head -n 1)" || exit {_BUSY}"""


@contextlib.contextmanager
def finished_work(task: Task) -> Iterator[Work]:
    with remotes.using(task.host):
        if has_sandbox := _has_sandbox(task):
            _require_idle(task)
        if has_sandbox and task.is_synced:
            _require_synced(task)
        is_pulled = has_sandbox and not task.is_synced
        own = _pull(task) if is_pulled else None
    with work.opened(task) as done:
        if is_pulled and not own:  # the branch may still have work that the agent has since dropped
            done.head, done.files = task.base, trees.tree_of(done.scratch, task.base)
        elif own and own.uncommitted and own.tip == done.head:  # the pull made a commit of those files
            done.head = done.scratch.resolve(f"{done.head}^")
        if task.is_synced:
            if busy := git.by_value(task.worktree, done.source.real.git_dir, TAG).read().busy:
                raise SbxError(f"in {task.worktree}, {busy}", "finish or abort that first")
            if left := list(work.left_out(task)):
                raise UnsavedWorkError(
                    f"no commit can hold the task's changes to {some(left)}",
                    f"commit, ignore or remove them in {task.worktree}",
                )
        if copies := [
            path for path, each in done.changes.items() if each.new and versions.conflict_origin(path)
        ]:
            raise UnsavedWorkError(
                f"the task has conflict copies: {some(copies)}", "keep what you need of them, and remove them"
            )
        if not done.head:
            raise SbxError(f'the task "{task.name}" is on a branch with no commit', "commit its work first")
        yield done


def _has_sandbox(task: Task) -> bool:
    with contextlib.suppress(NotFoundError):
        return bool(listing.info(task.sandbox_id))
    return False


def _require_idle(task: Task) -> None:
    if listing.activity(task.sandbox_id).state == "working":
        raise SbxError(f'the agent of "{task.name}" is still working', f"sbx task wait {task.name}")
    command = programs.Command(["sh", "-c", _IS_IDLE, "sh", *git_values.OPERATIONS], timeout=120, vm=True)
    with programs.start(task.sandbox_id, command) as session:
        status = session.relay(Input.of(b""), lambda kind, data: None).status
    if status:
        why = "is in the middle of a merge, rebase or bisect" if status == _BUSY else "does not answer"
        raise SbxError(
            f'git in the task "{task.name}" {why}', f"have its agent finish: sbx task attach {task.name}"
        )


def _require_synced(task: Task) -> None:
    sandbox = store.require(task.sandbox_id)
    unsaved, state = step.unsynced(sandbox, stashes=False), SyncState.of(sandbox)
    if git_values.STASH in state.unsaved:
        events.notice("The task's stashes do not land. They stay in its sandbox.")
    if held := [str(each) for each in state.held if not each.is_answered(sandbox)]:
        raise UnsavedWorkError(
            f"changes of the task wait for your approval: {some(held)}", "`sbx approve` lists them"
        )
    if unsaved:
        raise UnsavedWorkError(
            f"the task's worktree lacks some of its work: {unsaved}", f"sbx inspect {sandbox.name}"
        )
    for conflict in (each for each in state.conflicts if each.is_open(task.worktree)):
        raise UnsavedWorkError(f"in {task.worktree}, {conflict}", "keep what you need of it, and remove it")


def _pull(task: Task) -> PulledBranch | None:
    """None if its clone has no work."""
    pulled = operations.pull(task.sandbox_id).branches
    if inner := sorted({each.repository for each in pulled if each.repository}):
        raise UnsavedWorkError(
            f"the task has work in the submodule {some(inner)}", f"merge the branches {task.branch} by hand"
        )
    own = next((each for each in pulled if "+" not in each.name), None)
    if own and own.name != task.branch:
        raise UnsavedWorkError(
            f"{task.branch} is checked out or has commits of yours, so the task's work is on {own.name}",
            f"rename {task.branch} with `git branch -m`, or merge the two by hand",
        )
    return own
