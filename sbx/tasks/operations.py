"""Several tasks at once, each on its own branch and in its own machine.

These run on the user's machine, and reach a task's sandbox wherever it is. `project` is the user's checkout,
by default that of the current folder.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from sbx.base import events, files
from sbx.base.errors import ConflictError, NotFoundError, SbxError, UsageError, explain
from sbx.base.text import one_line
from sbx.config.options import Options
from sbx.lifecycle import listing
from sbx.ports import operations as ports
from sbx.ports.pages import Page
from sbx.programs import operations as programs
from sbx.programs.activity import StoredActivity
from sbx.project import trust
from sbx.sandbox import remotes, store
from sbx.sandbox.record import folder_of
from sbx.tasks import check as checks
from sbx.tasks import creation, landing, record, removal, work
from sbx.tasks.landing import Landed as Landed
from sbx.tasks.record import Task
from sbx.workspace import review, trees
from sbx.workspace.review import Flag

# "interrupted": `task new` did not finish, and goes on if it is repeated. "stopped": no agent is running.
State = Literal["starting", "interrupted", "working", "waiting", "done", "failed", "stopped", "landed"]


class TaskInfo(msgspec.Struct, kw_only=True):
    name: str
    project: str
    branch: str
    target: str | None
    created: float
    prompt: str | None
    agent: str | None
    host: str
    sandbox: str
    sandbox_id: str | None
    # None if its sandbox has a clone.
    worktree: str | None
    state: State = "stopped"
    # These are as in `Activity`.
    since: float | None = None
    reason: str | None = None
    last_output: str = ""
    tokens: int = 0
    denials: int = 0
    # Its sandbox's state, or "gone".
    machine: str = "gone"
    # Its web servers.
    pages: list[Page] = []
    # The address of any of them, with PORT for its port.
    page_url: str | None = None
    # The rest is None where it is not known, and `problem` then says why.
    commits: int | None = None
    added: int | None = None
    removed: int | None = None
    problem: str | None = None


class Changes(msgspec.Struct):
    # The newest first, each as its short id and its subject.
    commits: list[str]
    files: list[str]
    uncommitted: list[str]
    # The changed files that will later run on the host or in CI.
    flags: list[Flag]


def new(
    name: str,
    prompt: str | None,
    options: Options,
    *,
    base: str | None = None,
    arguments: Sequence[str] = (),
    project: Path | None = None,
) -> TaskInfo:
    """Make its branch and its machine, and leave its agent at work. One that was interrupted is completed.

    `base` is the branch or commit to start from, by default HEAD. A branch is also where the task lands.
    """
    top = str(project or record.project_here())
    with record.locked(top, name):
        task = creation.create(top, name, options, base, prompt)
        creation.start_agent(task, prompt, arguments)
    return _info(task)


def ensure(name: str, options: Options, *, with_agent: bool = True) -> Task:
    """For a caller who starts the agent. A new task is made, and `options.agent` becomes its agent."""
    top = record.project_here()
    with record.locked(top, name):
        task = record.lookup(top, name)
        if not (task and task.ready):
            task = creation.create(top, name, options, needs_agent=with_agent)
        task.agent, task.ready = options.agent or task.agent, True
        task.store()
    return find(name, Path(top))


def send(name: str, prompt: str, project: Path | None = None) -> None:
    """Give its agent another prompt."""
    creation.check_prompt(prompt)
    task = find(name, project)
    with remotes.using(task.host):
        programs.prompt(task.sandbox_id, task.named_agent(), prompt)


def names() -> list[str]:
    return [each.name for each in record.everyone(record.project_here())]


def find(name: str, project: Path | None = None) -> Task:
    """One whose sandbox is ready for use."""
    task = record.require(project, name).made()
    try:
        with remotes.using(task.host):
            listing.info(task.sandbox_id)
    except NotFoundError:
        last_name = next((each.name for each in store.in_trash() if each.id == task.sandbox_id), task.sandbox)
        raise NotFoundError(
            f'the sandbox of the task "{name}" was removed',
            f"`sbx rm --undo {last_name}` brings it back; `sbx task rm {name}` keeps only its branch",
        ) from None
    return task


def info(name: str, project: Path | None = None, *, count: bool = True) -> TaskInfo:
    """Without `count`, its commits and lines are None, and git runs only to see whether it has landed."""
    return _info(record.require(project, name), count)


def glance(name: str, project: Path | None = None) -> TaskInfo:
    """For asking often. Git is not run, so nothing is counted, and the state is never "landed"."""
    return _glance(record.require(project, name))


def list_all(project: Path | None = None, *, everywhere: bool = False) -> list[TaskInfo]:
    """The oldest first. No machine is started or woken."""
    return list(map(_info, record.everyone(None if everywhere else str(project or record.project_here()))))


def _glance(task: Task) -> TaskInfo:
    shared = {key: getattr(task, key) for key in TaskInfo.__struct_fields__ if hasattr(task, key)}
    found = TaskInfo(**shared)
    found.worktree = task.worktree if task.is_synced else None
    if not task.ready:
        found.state = "starting" if _is_at_work(task) else "interrupted"
        return found
    try:
        with remotes.using(task.host), contextlib.suppress(NotFoundError):
            machine = listing.info(task.sandbox_id)
            found.sandbox, found.machine = machine.name, machine.state
            seen = listing.activity(task.sandbox_id)
            found.state, found.since, found.reason = seen.state or "stopped", seen.since, seen.reason
            found.last_output, found.tokens, found.denials = seen.last_output, seen.tokens, seen.denials
            found.pages, found.page_url = ports.pages(task.sandbox_id), ports.page_url(task.sandbox_id)
    except (SbxError, OSError) as error:
        found.problem = str(explain(error) or error)
    return found


def _info(task: Task, count: bool = True) -> TaskInfo:
    found = _glance(task)
    may_have_landed = task.landings and found.state != "working"
    if not task.ready or found.problem or not (count or may_have_landed):
        return found
    try:
        with work.opened(task) as done:
            if count:
                found.commits = len(done.commits([done.head], [done.since]))
                counts = trees.line_counts(done.scratch, done.baseline, done.files)
                found.added, found.removed = sum(each[0] for each in counts), sum(each[1] for each in counts)
            if may_have_landed and work.has_landed(task, done):
                found.state = "landed"
    except (SbxError, OSError) as error:
        found.problem = str(explain(error) or error)
    return found


def _is_at_work(task: Task) -> bool:
    """Cheap, since it asks nothing of git."""
    if not task.ready:
        return files.is_locked(record.lock_path(task.project, task.name))
    with remotes.using(task.host), contextlib.suppress(SbxError, OSError):
        return listing.activity(task.sandbox_id).state == "working"
    return False


def wait(
    names: Sequence[str] = (),
    project: Path | None = None,
    *,
    first: bool = False,
    timeout: float | None = None,
) -> list[TaskInfo]:
    """Until none of these tasks is at work, or with `first` until one is not. By default, it takes all."""
    from sbx.base.changes import changes

    def chosen() -> list[Task]:
        return [record.require(top, name) for name in names] or record.everyone(top)

    def is_over(at_work: list[bool]) -> bool:
        return not any(at_work) or (first and not all(at_work)) or time.monotonic() > deadline

    top, deadline = str(project or record.project_here()), time.monotonic() + (timeout or math.inf)
    folders = [
        folder_of(each.sandbox_id) for each in chosen() if each.sandbox_id and each.host == remotes.LOCAL
    ]
    with contextlib.closing(changes(folders, StoredActivity.NAME)) as news:
        while True:
            next(news)
            if is_over(list(map(_is_at_work, tasks := chosen()))):
                found = list(map(_info, tasks))
                if is_over([each.state in ("starting", "working") for each in found]):
                    return found


@contextlib.contextmanager
def changes(
    name: str, project: Path | None = None, *, stat: bool = False
) -> Iterator[tuple[Changes, Iterator[bytes]]]:
    """What it has changed and not yet landed, and the lines of the patch. Read them in the block."""
    work.bring(task := record.require(project, name).made())
    with work.opened(task) as done:
        commits = [
            f"{each.id[:10]} {one_line(each.subject, 200)}"
            for each in done.commits([done.head], [done.since])
        ]
        flags = review.ordered([each for each in review.of_works([done]) if each.path in done.changes])
        yield (
            Changes(commits, list(done.changes), list(done.uncommitted), flags),
            trees.patch(done.scratch, done.baseline, done.files, stat),
        )


def worktree(name: str, project: Path | None = None) -> Path:
    """Its folder on this machine. The sandbox is started, so that edits cross."""
    from sbx.lifecycle.operations import start

    task = find(name, project)
    if not task.is_synced:
        raise SbxError(
            f'the task "{name}" works in a clone, so it has no synced folder here',
            f"connect your editor with `sbx ssh-config`, or see its branch {task.branch}",
        )
    with remotes.using(task.host):
        start(task.sandbox_id)
    return Path(task.worktree)


def land(
    name: str,
    project: Path | None = None,
    *,
    check: str | Literal[False] | None = None,
    check_network: bool = False,
    check_timeout: float = 600,
    onto: str | None = None,
    send_back: bool = False,
    pr: bool = False,
) -> Landed:
    """Rebase its work on its target, check the result in a clean machine, and only then advance the target.

    `check` is by default the project's, and False lands it unchecked. Its output comes as notices.
    With `pr`, the result is pushed for a pull request instead. Raises ConflictError, whose `result` is a
    Landed, for a conflict or a failed check. `send_back` first tells the agent of that.
    """
    task = record.require(project, name).made()
    if check is None:
        trust.warn_if_untrusted(trust.roots_of(store.planned_for(task.project)))
        check = creation.defaults_of(task.project).check or ""
    if check is not False and (not check.strip() or "\0" in check):
        raise UsageError(
            "no command is named that checks the work",
            "pass --check COMMAND, set `check` in sbx.toml and run `sbx trust`, or pass --no-check",
        )
    if not 0 < check_timeout < 1e9:
        raise UsageError("the check needs a time limit", "write it like --check-timeout 10m")
    how = partial(checks.run, command=check or "", network=check_network, timeout=check_timeout)
    try:
        return landing.land(task.project, name, onto, how if check else None, pr)
    except ConflictError as error:
        if send_back and isinstance(error.result, Landed):
            try:
                tell_agent(error.result, Path(task.project))
                error.hint = f"its agent is told; land it again after `sbx task wait {name}`"
            except SbxError as problem:
                events.warn(problem)
        raise


def tell_agent(refused: Landed, project: Path | None = None) -> None:
    """Send the conflicts, or the end of the check's output, back to the agent of a task that did not land."""
    landing.send_back(find(refused.name, project), refused)


def remove(name: str, project: Path | None = None, *, force: bool = False) -> list[str]:
    """Returns the branches that are kept, for work that has not landed. The sandbox goes to the trash.

    Raises UnsavedWorkError if the sandbox has work that the branch cannot hold, unless that is forced.
    """
    task = record.require(project, name)
    with record.locked(task.project, name):
        return removal.remove(record.require(task.project, name), force)
