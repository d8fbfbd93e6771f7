"""Landing a task: rebase its work, check that very commit, and only then advance the target.

A repository has one landing at a time. Between the check and the first write, the landing stores its intent.
The next one, of any task, first completes that intent or takes back what was written for it.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from sbx.agents import profile
from sbx.base import errors, events, files, paths
from sbx.base.errors import SbxError, UsageError
from sbx.base.text import one_line, some
from sbx.lifecycle import operations as lifecycle
from sbx.programs import operations as programs
from sbx.sandbox import remotes
from sbx.tasks import check, history, pull_request, readiness, rebase, record, removal, target, work
from sbx.tasks.check import Verdict
from sbx.tasks.record import Landing, Task
from sbx.tasks.target import Advance, MovedError
from sbx.tasks.worktrees import repository_at
from sbx.tree.git_values import BRANCHES
from sbx.workspace import git, identity, operations, review, trees
from sbx.workspace.clone import pull
from sbx.workspace.review import Flag
from sbx.workspace.work import Work

_ATTEMPTS = 3
# It gets the task and the commit to judge.
Check = Callable[[Task, str], Verdict]


class Landed(msgspec.Struct, kw_only=True):
    name: str
    target: str
    # "unchanged": there was nothing new. "conflict" and "failed" come only with a ConflictError.
    outcome: Literal["landed", "pushed", "unchanged", "conflict", "failed"] = "unchanged"
    # The rebased work, and its commits as short ids with subjects, the newest first.
    commit: str | None = None
    commits: list[str] = []
    # Those of its files that will later run on the host or in CI.
    flags: list[Flag] = []
    conflicts: list[str] = []
    check: Verdict | None = None
    # The pull request.
    url: str | None = None
    sent_back: bool = False


class _Intent(files.NamesDocument, kw_only=True):
    """A commit that has passed its check, and is about to land."""

    project: str
    name: str
    # Of the task, since another can take its name.
    created: float
    landing: Landing
    advance: Advance
    turn: int


def land(project: str, name: str, onto: str | None, judge: Check | None, as_request: bool = False) -> Landed:
    """Raises ConflictError, with the same `result`, for a conflict with the target or a failed check."""
    if not os.path.isdir(project):
        raise SbxError(
            f"the task's project, {project}, is gone",
            f"put it back; or `sbx task rm {name}` keeps the work on its branch, for you to merge",
        )
    folder = paths.private(record.folder_of(git.common_dir(repository_at(project).git_dir)))
    intent = folder / "landing.json"
    with files.locked(folder / "landing.lock", lambda: events.notice("Waiting for another landing to end")):
        completed = _recover(intent)
        for each in record.everyone(project):
            try:
                check.clean_up(each)
            except (SbxError, OSError) as error:
                events.warn(f'the check of "{each.name}" left a machine or a worktree behind: {error}')
        with record.locked(project, name):
            task = record.require(project, name).made()  # it may have been replaced during the wait
            result = _land(task, _target_of(task, onto), judge, as_request, intent)
    finished = completed and (completed.project, completed.name, completed.advance.branch)
    if completed and finished == (project, name, result.target) and result.outcome == "unchanged":
        result.outcome, result.commit = "landed", completed.advance.new
    return result


def _target_of(task: Task, onto: str | None) -> str:
    if not (branch := task.target if onto is None else onto):
        raise UsageError(f'the task "{task.name}" has no branch to land on', "name one with --onto")
    real, ref = repository_at(task.project), BRANCHES + branch
    if "\0" in ref or not real.maybe("show-ref", "--verify", ref) or real.maybe("symbolic-ref", "-q", ref):
        raise UsageError(f"there is no branch {branch!r} to land on", "name one of `git branch` with --onto")
    if branch == task.branch:
        raise UsageError(f"{branch} is the task's own branch", "name another with --onto")
    return branch


def _land(task: Task, branch: str, judge: Check | None, as_request: bool, intent: Path) -> Landed:
    remote = pull_request.Remote(task, branch) if as_request else None
    with readiness.finished_work(task) as done:
        tip = work.as_commit(task, done)
        _name_other_branches(task, done, branch)
        for _ in range(_ATTEMPTS):
            result, onto = Landed(name=task.name, target=branch), done.source.real.resolve(BRANCHES + branch)
            if not (onto and done.head):
                raise SbxError(f"the branch {branch} is gone", "name another with --onto")
            commit = _rebased(task, done, tip, onto, result)
            landing = Landing(branch, done.head, tip, done.files, onto, commit)
            if commit == onto:
                earlier = history.landings_in(done.scratch, task, onto, tip)
                if tip != task.base and all(each.work != tip for each in earlier):
                    done.source.keep(tip)
                    _remember(task, landing)
                return result
            if remote:
                return _push(task, done, landing, remote, judge, result)
            with contextlib.suppress(MovedError):
                _describe(done, landing, result)
                target.planned(task.project, branch, onto, commit)
                _require_pass(task, commit, judge, result)
                done.source.keep(tip)
                _advance(task, landing, intent)
                result.outcome = "landed"
                return result
            events.notice(f"{branch} has moved meanwhile.")
    raise SbxError(f"{branch} moved during each of {_ATTEMPTS} checks, so nothing landed", "try again")


def _name_other_branches(task: Task, done: Work, branch: str) -> None:
    real = done.source.real
    covered = [done.head or task.base, BRANCHES + branch, *(each.head for each in task.landings)]
    tips = removal.branches_of(task, real)
    if left := [name for name, tip in tips.items() if not any(real.is_ancestor(tip, it) for it in covered)]:
        events.notice(f"Only the branch that the task is on lands. It has other commits on {some(left)}.")


def _rebased(task: Task, done: Work, tip: str, onto: str, result: Landed) -> str:
    """The commit to check, signed if the user's are. It is in the user's repository, and on no branch."""
    source, scratch = done.source, done.scratch
    known = [task.base]
    if result.target != task.target:  # the commits of its usual target are not the task's own
        first = next((each.onto for each in task.landings if each.target == task.target), None)
        known += filter(None, [first or source.refs.get(f"{BRANCHES}{task.target}")])
    earlier, known = history.landings_in(scratch, task, onto, tip), source.existing(known)
    landed = [commit for each in earlier for commit in (each.head, each.commit)]
    if dropped := history.taken_in(source, task, result.target, tip, [onto, *known, *landed]):
        names = some([each[:10] for each in dropped])
        events.notice(f"Left out, since the task only got that from an earlier {result.target}: {names}")
    settings = dict(source.real.settings())
    name, email = (re.sub(r"[<>\n]", "", settings.get(f"user.{key}", "")) for key in ("name", "email"))
    committer = f"{name or 'sbx'} <{email or 'sbx@localhost'}> {int(time.time())} {time.strftime('%z')}"
    try:
        commit = rebase.rebase(scratch, tip, onto, known + dropped, earlier, os.fsencode(committer))
    except trees.ConflictError as error:
        result.outcome, result.conflicts = "conflict", list(error.args)
        message = f"the task conflicts with {result.target} in {some(result.conflicts)}"
        raise _refusal(result, message) from None
    pull.move_objects(source, [commit])
    if source.real.maybe("config", "--type=bool", "commit.gpgsign") != "true":
        return commit
    try:
        return pull.signed_copy(source, commit, [onto])
    except SbxError as error:
        raise SbxError(error.message, "nothing landed; `git commit -S` must work in this project") from None


def _refusal(result: Landed, why: str) -> errors.ConflictError:
    hint = f"have its agent mend that: `sbx task attach {result.name}`, or land it with --send-back"
    return errors.ConflictError(f"nothing landed: {why}", hint, result)


def _describe(done: Work, landing: Landing, result: Landed) -> None:
    found = Work(done.source, landing.commit, trees.tree_of(done.scratch, landing.commit), {}, [])
    found.measure_from(landing.onto)
    listed = found.commits([landing.commit], [landing.onto])
    result.commit, result.flags = landing.commit, review.ordered(review.of_works([found]))
    result.commits = [f"{each.id[:10]} {one_line(each.subject, 200)}" for each in listed]


def _require_pass(task: Task, commit: str, judge: Check | None, result: Landed) -> None:
    result.check = judge(task, commit) if judge else None
    if result.check and result.check.failure:
        result.outcome = "failed"
        raise _refusal(result, f"the check {result.check.failure}")


def _push(
    task: Task, done: Work, landing: Landing, remote: pull_request.Remote, judge: Check | None, result: Landed
) -> Landed:
    there = remote.tip()
    if msgspec.structs.replace(landing, commit=there) in task.pushes and done.source.existing([there]):
        landing.commit = there
    _describe(done, landing, result)
    if landing.commit != there:
        for line in review.flag_lines(result.flags):  # now, since CI runs them as soon as they are pushed
            events.notice(line)
        _require_pass(task, landing.commit, judge, result)
        # Stored first, or after a kill the remote's branch would pass for someone else's.
        task.pushes = [*(each for each in task.pushes if each.commit == there), landing]
        task.store()
        remote.push(landing.commit, landing.onto, there)
        result.outcome = "pushed"
    result.url = remote.open_request(landing.commit, landing.onto)
    return result


def _remember(task: Task, landing: Landing) -> None:
    if landing not in task.landings:
        task.landings = [*task.landings, landing]
        task.store()


def _advance(task: Task, landing: Landing, path: Path) -> None:
    advance = target.planned(task.project, landing.target, landing.onto, landing.commit)
    turn = target.begin_turn(advance, task.name, task.sandbox)
    intent = _Intent(
        project=task.project,
        name=task.name,
        created=task.created,
        landing=landing,
        advance=advance,
        turn=turn,
    )
    intent.save(path)
    try:
        target.carry_out(advance, turn)
    except (MovedError, SbxError, OSError):
        if not _has_landed(intent):
            _abandon(intent, path)
            raise
    _remember(task, landing)
    path.unlink()


def _has_landed(intent: _Intent) -> bool:
    real = git.Git(git.git_dir_of(intent.advance.place) or git.git_dir_of(intent.project) or "/dev/null")
    return real.is_ancestor(intent.advance.new, BRANCHES + intent.advance.branch)


def _abandon(intent: _Intent, path: Path) -> None:
    is_there = os.path.lexists(f"{intent.advance.place}/.git")
    if is_there and (left := target.take_back(intent.advance, intent.turn)):
        events.warn(f'these may keep changes of the task "{intent.name}", which did not land: {some(left)}')
    path.unlink()


def _recover(path: Path) -> _Intent | None:
    """Returns the intent of a landing that was killed, if that is now complete."""
    try:
        intent = _Intent.load(path)
    except FileNotFoundError:
        return None
    old, about = intent.advance, f'The interrupted landing of "{intent.name}"'
    with record.locked(intent.project, intent.name):
        task = record.lookup(intent.project, intent.name)
        task = task if task and task.created == intent.created else None
        with contextlib.suppress(SbxError):  # git may have pruned its commit
            target.tidy(old)
        if task and not _has_landed(intent) and not target.is_taken_back(old, intent.turn):
            with contextlib.suppress(MovedError, SbxError, OSError):
                if target.planned(task.project, old.branch, old.old, old.new) == old:
                    target.carry_out(old, intent.turn)
        if not _has_landed(intent):
            _abandon(intent, path)
            events.notice(f"{about} could not be completed, and is taken back.")
            return None
        if task:
            _remember(task, intent.landing)
        path.unlink()
    events.notice(f"{about} is complete: {old.branch} has {old.new[:10]}.")
    return intent


def send_back(task: Task, result: Landed) -> None:
    """Tell the task's agent why its work was refused. Its guest first gets the target's new commits."""
    if os.path.basename(profile.load(task.named_agent()).command[0]) in ("bash", "sh"):
        raise UsageError(
            f"nothing is sent back, since {task.agent} would run the text as commands",
            f"mend the work yourself: sbx task attach {task.name}",
        )
    branch = result.target if task.is_synced else f"{identity.HOST_REMOTE}/{result.target}"
    text = f"Your work could not land on {result.target}. Commit it, and run `git rebase {branch}`. "
    if result.check:
        text += f"After that rebase, the check `{one_line(result.check.command)}` {result.check.failure}. "
        text += "Fix the cause, and commit."
        text += f" Its output ended with:\n\n{result.check.output[-3000:]}" if result.check.output else ""
    else:
        text += f"Resolve the conflicts in {some(result.conflicts, 20)}, and finish the rebase."
    with remotes.using(task.host):
        if task.is_synced:
            lifecycle.start(task.sandbox_id)
            work.bring(task)
        else:
            operations.sync(task.sandbox_id, merge=False)
        programs.prompt(task.sandbox_id, task.named_agent(), text)
    result.sent_back = True
