"""Making a task. Each step can be repeated, so `task new` completes one that was interrupted."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from sbx.base import events, paths
from sbx.base.errors import AlreadyExistsError, CannotSyncError, SbxError, UsageError
from sbx.base.values import Mode
from sbx.config.options import Options
from sbx.config.settings import Defaults, layered, load_settings
from sbx.lifecycle import listing
from sbx.lifecycle import operations as lifecycle
from sbx.programs import operations as programs
from sbx.project import file, trust
from sbx.sandbox import remotes, store
from sbx.sandbox.record import TaskRef
from sbx.tasks import record, removal, worktrees
from sbx.tasks.record import Task
from sbx.workspace.git import Git

_MAX_PROMPT = 100_000
# What the machine is made of, and what its set-up may see and reach.
_FOR_CHECKS = ("image", "devcontainer", "from_", "hide", "allow", "preset", "env")


def check_prompt(prompt: str) -> None:
    if not prompt.strip() or re.search("[\0\ud800-\udfff]", prompt) or len(prompt.encode()) > _MAX_PROMPT:
        raise UsageError(
            "the prompt must be UTF-8 text of up to 100,000 bytes", "name a file in the project for more"
        )


def defaults_of(project: str) -> Defaults:
    return layered(Defaults, load_settings().defaults(), trust.contents_for(store.planned_for(project)))


def _usual_workspace(project: str) -> Mode | None:
    """An untrusted sbx.toml can restrict it. With read-only git, only a clone's commits can come back."""
    planned, trusted = store.planned_for(project), defaults_of(project)
    is_undecided = not (trust.text_for(planned) or trusted.workspace)
    unreviewed = trust.unreviewed_if_readable(trust.roots_of(planned), decides_workspace=is_undecided)
    found = layered(Defaults, trusted, file.restrictions_of(unreviewed or file.ProjectFile(), trusted))
    return "clone" if found.git == "ro" and found.workspace != "none" else found.workspace


def usual_agent(project: str) -> str | None:
    own = next((each for each in store.sandboxes() if each.primary and each.project == project), None)
    return defaults_of(project).agent or (own.agent if own else None)


def create(
    project: str,
    name: str,
    options: Options,
    base: str | None = None,
    prompt: str | None = None,
    needs_agent: bool = True,
) -> Task:
    """All but its agent's start. Hold the task's lock."""
    if prompt is not None:
        check_prompt(prompt)
    task = record.lookup(project, name)
    if task and task.ready:
        raise AlreadyExistsError(
            f'there is a task "{name}" already',
            f"`sbx task attach {name}` returns to it; or choose another name",
        )
    if task and not task.sandbox_id:  # no agent has run in it
        removal.discard_unfinished(task)
        task = None
    if task:
        return task
    if not (agent := options.agent or usual_agent(project)) and needs_agent:
        raise UsageError("no agent is named, and the project has no default agent", "pass --agent claude")
    options = replace(options, agent=agent)
    return _make(_planned(project, name, prompt, options, base), options)


def start_agent(task: Task, prompt: str | None, arguments: Sequence[str]) -> None:
    """An interrupted command may have started it already, and the prompt must not be sent twice."""
    with remotes.using(task.host):
        if not any(each.label == task.agent for each in programs.list_all(task.sandbox_id)):
            programs.prompt(task.sandbox_id, task.named_agent(), prompt or task.prompt, arguments)
    task.ready = True
    task.store()


def _planned(project: str, name: str, prompt: str | None, options: Options, base: str | None) -> Task:
    real, host = worktrees.repository_at(project), remotes.current() or remotes.LOCAL
    commit, target = _start(real, base)
    wanted = options.workspace or _usual_workspace(project)
    if options.workspace in ("mount", "none") or wanted == "none":
        raise UsageError(f"a task cannot have the workspace {wanted}", "pass --workspace sync, or --clone")
    task = Task(
        name=name,
        project=project,
        created=time.time(),
        host=host,
        worktree=str(record.worktrees_of(project) / name),
        base=commit,
        target=target,
        prompt=prompt,
        sandbox=store.name_apart(f"{record.stem_of(project)}-{name}", listing.names()),
        agent=options.agent,
        is_synced=host == remotes.LOCAL and wanted != "clone",
        options={key: getattr(options, key) for key in _FOR_CHECKS},
    )
    # A task may move and delete all of these, so none can be left from an earlier one.
    if taken := ["sbx"] if real.resolve("refs/heads/sbx") else list(removal.branches_of(task, real)):
        raise AlreadyExistsError(
            f"the branch {taken[0]} exists already, and the task needs that name for itself",
            "choose another name, or rename that branch with `git branch -m`",
        )
    if os.path.lexists(task.worktree):
        raise AlreadyExistsError(f"{task.worktree} is in the way", "move it away, or choose another name")
    for old in (each for each in store.sandboxes() if each.project == task.worktree):
        raise AlreadyExistsError(
            f'the sandbox "{old.name}" of an earlier task would share its worktree',
            f"`sbx rm {old.name}`, or choose another name",
        )
    return task


def _start(real: Git, base: str | None) -> tuple[str, str | None]:
    """The commit, and the branch to land on: the one that `base` names, or else the current one."""
    commit = None if (base or "").startswith("-") else real.resolve(f"{base or 'HEAD'}^{{commit}}")
    if not commit and base is None:
        raise SbxError("a task starts from a commit, and this project has none", "commit its files first")
    if not commit:
        raise UsageError(
            f"{base!r} is no branch or commit of this project", "`git branch` lists the branches"
        )
    named = (real.maybe("rev-parse", "--symbolic-full-name", each) or "" for each in (base or "HEAD", "HEAD"))
    target = next((each for each in named if each.startswith("refs/heads/")), None)
    return commit, target and target.removeprefix("refs/heads/")


def _is_foreign(task: Task) -> bool:
    main = worktrees.repository_at(store.checkout_for(task.project) or task.project)
    return (task.target or "").startswith("sbx/") or not main.is_ancestor(task.base, "HEAD")


def _make(task: Task, options: Options) -> Task:
    paths.private(task.folder)
    task.store()
    try:
        real = worktrees.repository_at(task.project)
        real(
            "update-ref", "--create-reflog", "-m", "sbx task new", f"refs/heads/{task.branch}", task.base, ""
        )
        worktrees.add(task.project, task.worktree, task.base, task.branch if task.is_synced else None)
        wanted = replace(options, workspace="sync" if task.is_synced else "clone")
        made = lifecycle.create(
            task.sandbox,
            wanted,
            project=Path(task.worktree),
            task=TaskRef(task.name, task.project, is_foreign=_is_foreign(task)),
        )
    except BaseException as error:
        if isinstance(error, CannotSyncError):
            error.hint = "pass --clone, for a task that works in a private clone"
        if task.sandbox in listing.names():  # its set-up failed, and the user may want to look into that
            events.notice(f"Repeat `sbx task new {task.name}` to try again, or `sbx task rm {task.name}`.")
        else:
            removal.discard_unfinished(task, force=True)
        raise
    task.sandbox_id = made.id
    task.store()
    return task
