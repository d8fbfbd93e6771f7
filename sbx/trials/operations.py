"""Trying one task several ways at once. `trial` is a trial's id, or None for this project's latest."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from sbx.agents import model_access, profile
from sbx.audit.actions import Ledger
from sbx.audit.log import note
from sbx.base import events, files, paths
from sbx.base.errors import AlreadyExistsError, NotFoundError, SbxError, UsageError
from sbx.base.text import one_line
from sbx.config.options import Options
from sbx.config.settings import layered
from sbx.lifecycle import reconcile, removal
from sbx.policy.approvals import send_action
from sbx.ports import step as ports_step
from sbx.ports.record import published
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded
from sbx.sandbox.step import Spec
from sbx.tasks.creation import check_prompt, usual_agent
from sbx.trials import judge, record, results, runner
from sbx.trials.record import PREPARED, ActionInfo, Attempt, Log, Plan, Result, Trial, TrialInfo, info_of
from sbx.vm.calls import force_stop, start_machine, stop_machine, take_snapshot
from sbx.vm.status import state_of
from sbx.workspace import trees
from sbx.workspace.clone import pull
from sbx.workspace.guest_commands import scripts_in
from sbx.workspace.record import Workspace
from sbx.workspace.review import Flag, of_works, ordered
from sbx.workspace.work import Work


class Review(msgspec.Struct, kw_only=True):
    attempt: Attempt
    # The newest first, each as its short id and its subject.
    commits: list[str] = []
    files: list[str] = []
    # The changed files that will later run on the host or in CI.
    flags: list[Flag] = []
    actions: list[ActionInfo]
    # Whether the commit also has edits that were uncommitted in the project.
    has_your_edits: bool = False
    # The commit that the trial began with, if no branch but an accepted one has it any more.
    dropped_start: str | None = None


@forwarded("attempts.info", cluster="trial_info")
def info(trial: str | None) -> TrialInfo:
    return info_of(record.find(trial))


@forwarded("attempts.list_all", cluster="list_trials")
def list_all() -> list[TrialInfo]:
    found = []
    for trial in record.everyone():
        with contextlib.suppress(NotFoundError):
            found.append(info_of(trial))
    return found


def _check_command(check: str | None) -> None:
    if check is not None and not check.strip():
        raise UsageError("the check is empty, so everything would pass", "give a command, like 'npm test'")


def _checked(plan: Plan, project: Path) -> list[str]:
    """The agent of each attempt."""
    check_prompt(plan.task)
    _check_command(plan.check)
    if min(plan.count, plan.jobs) < 1 or min(plan.timeout, plan.check_timeout) <= 0:
        raise UsageError("counts and time limits must be above zero", "raise them, or leave them out")
    return record.in_turns(plan.agents or list(filter(None, [usual_agent(str(project))])), plan.count)


@forwarded("attempts.start", via="start_trial")
def start(
    plan: Plan, options: Options, project: Path | None = None, part: tuple[str, int] | None = None
) -> TrialInfo:
    """Prepare the machine, and return once the attempts are under way. They go on if this process ends.

    `part` is the id of a trial that is spread over machines, and the number of this one's attempt.
    """
    project = project or store.project_root()
    ident, only = part or (record.new_id(), None)
    base, settings = record.base_name(str(project), ident), asdict(plan)
    del settings["agents"], settings["count"], settings["baseline"]
    settings |= {"timeout": float(plan.timeout), "check_timeout": float(plan.check_timeout)}
    trial = Trial(id=ident, project=str(project), created=time.time(), base=base, **settings)
    trial.attempts = [
        Attempt(number=number, agent=agent, sandbox=f"{base}-{number}")
        for number, agent in enumerate(_checked(plan, project), 1)
        if only in (None, number)
    ]
    _check_plan(trial, options)
    paths.private(trial.folder)
    try:
        with files.locked(trial.runner_lock):
            trial.store()
            _prepare(trial, options)
            if trial.check and plan.baseline:
                trial.baseline = judge.baseline(trial)
            trial.store()  # only now can it be continued
    except BaseException:
        _remove(trial)
        raise
    runner.start(trial)
    return info_of(trial)


@forwarded("attempts.watch", via="with_loans", cluster="watch_trial")
def watch(trial: str | None) -> Iterator[TrialInfo]:
    """Its state at each change, and each second, until it has finished. An interrupted one is continued."""
    from sbx.base.changes import changes

    found, restarts = record.find(trial), 0
    for _ in changes(found.folder, "trial.json"):
        if (now := info_of(found)).state == "unprepared":
            raise SbxError(f"trial {now.id} was interrupted before it began", "`sbx try discard` removes it")
        if now.state == "interrupted":
            if (restarts := restarts + 1) > 3:
                raise SbxError(
                    "the process that runs the attempts keeps crashing", f"see {found.folder}/runner.log"
                )
            runner.start(record.by_id(found.id))
            continue
        yield now
        if now.state == "finished":
            return


@forwarded("attempts.check_again", via="with_loans", cluster="check_again")
def check_again(trial: str | None, check: str, *, network: bool = False) -> None:
    """Judge the results by another command, also those that are still to come. `watch` waits for that."""
    found = record.find(trial)
    if found.accepted or not found.snapshot:
        raise SbxError(f"trial {found.id} has no results left to check", "start another with `sbx try TASK`")
    _check_command(check)
    results.protection(msgspec.structs.replace(found, check=check))
    with runner.stopped(found), record.editing(found.id) as stored:
        stored.check, stored.check_network, stored.baseline = check, network, None
        for attempt in (each for each in stored.attempts if each.result):
            attempt.state, attempt.check, attempt.own_check, attempt.note = "checking", None, None, ""
            found.log(attempt.number, "own_check").unlink(missing_ok=True)
    runner.start(stored)


def _with_result(trial: Trial, number: int) -> tuple[Attempt, Result]:
    attempt = trial.attempt(number)
    if attempt.result is None:
        why = attempt.note or attempt.ending if attempt.state == "finished" else f"it is {attempt.state}"
        raise SbxError(f"attempt {number} has no result: {why}", "`sbx try ls` shows the others")
    return attempt, attempt.result


def _actions(attempt: Attempt, commits: Sequence[str] = ()) -> list[ActionInfo]:
    if not (sandbox := store.lookup(attempt.sandbox_id or "")) or sandbox.id != attempt.sandbox_id:
        return []
    ledger, found = Ledger(sandbox), []
    for action in ledger.all():
        if outcome := ledger.outcome(action.digest):
            found.append(ActionInfo(action.digest, action.summary, outcome.state, outcome.detail))
            continue
        pushed = {tip for tip in action.refs.values() if tip.strip("0")}
        warning = "it pushes other commits than the result's" if pushed - set(commits) else ""
        if pushed and not warning and pushed != set(commits[:1]):
            warning = "it pushes a commit from before the result, which was not checked"
        found.append(ActionInfo(action.digest, action.summary, "proposed", warning))
    return found


@forwarded("attempts.review", cluster="attempt")
def review(trial: str | None, number: int) -> Review:
    found = record.find(trial)
    attempt = found.attempt(number)
    if attempt.result is None:
        return Review(attempt=attempt, actions=_actions(attempt))
    result = attempt.result
    with results.opened(found) as source:
        start = source.record.start
        work = Work(source, result.commit, trees.tree_of(source.scratch, result.checked), {}, [])
        work.baseline, work.since = results.original(found), start
        commits = work.commits([result.commit], [start])
        tips = [tip for name, tip in source.refs.items() if name != f"refs/heads/{found.branch}"]
        is_dropped = work.commits([start], [*tips, source.head])
        return Review(
            attempt=attempt,
            commits=[f"{each.id[:10]} {one_line(each.subject, 200)}" for each in commits],
            files=list(work.changes),
            flags=ordered([each for each in of_works([work]) if each.path in work.changes]),
            actions=_actions(attempt, [each.id for each in commits]),
            has_your_edits=bool(work.carried) and result.edits != "left-out",
            dropped_start=start if is_dropped else None,
        )


@forwarded("attempts.patch", cluster="attempt")
def patch(trial: str | None, number: int, other: int | None = None, *, stat: bool = False) -> Iterator[bytes]:
    """Line by line: what an attempt changed, or with `other` what leads from its result to that one's."""
    found = record.find(trial)
    commits = [_with_result(found, each)[1].checked for each in (number, other) if each is not None]
    old, new = [results.original(found), *commits][-2:]
    with results.opened(found) as source:
        yield from trees.patch(source.scratch, old, new, stat)


@forwarded("attempts.output", cluster="attempt")
def output(trial: str | None, number: int, of: Log, *, follow: bool = False) -> Iterator[bytes]:
    """What it printed, escape sequences included. With `follow`, until the agent ends."""
    found, read = record.find(trial), 0
    rounds: Iterable[None] = [None]
    if follow:
        from sbx.base.changes import changes

        rounds = changes(found.folder)
    for _ in rounds:
        is_over = info_of(found).state != "running" or record.by_id(found.id).attempt(number).ended
        with contextlib.suppress(FileNotFoundError), found.log(number, of).open("rb") as file:
            file.seek(read if read <= os.fstat(file.fileno()).st_size else 0)
            yield file.read()
            read = file.tell()
        if is_over:
            return


@forwarded("attempts.accept", via="accept_attempt", cluster="accept")
def accept(
    trial: str | None,
    number: int,
    *,
    branch: str | None = None,
    expect: str | None = None,
    force: bool = False,
) -> str:
    """Put its commit on a new branch, whose name is returned, and end the other attempts.

    No action is sent. Repeating it changes nothing.
    """
    from sbx.workspace.operations import checked_id

    found = record.find(trial)
    attempt, result = _with_result(found, number)
    if expect is not None and not result.commit.startswith(checked_id(expect)):
        raise SbxError(
            f"attempt {number} is {result.commit[:10]}, not {expect[:10]}", "`sbx try ls` lists them"
        )
    if not (force or found.accepted == number or attempt.has_succeeded(bool(found.check))):
        why = "has not passed the check" if result.files else "changed nothing"
        why += " with its own tests" if attempt.check == "passed" else ""
        raise SbxError(f"attempt {number} {why}", f"see `sbx try show {number}`, or pass --force")
    with record.editing(found.id) as stored, results.opened(found) as source:
        if stored.accepted not in (None, number):
            raise SbxError(
                f"attempt {stored.accepted} was accepted already",
                "only one attempt of a trial can be accepted",
            )
        name = branch or stored.branch or f"sbx-try/{found.id}"
        ref = f"refs/heads/{name}"
        if name.startswith("-") or name == "HEAD" or source.real.maybe("check-ref-format", ref) is None:
            raise UsageError(f"{name!r} is not a valid branch name", "write it like fix-dates")
        if (tip := source.refs.get(ref)) is None:
            if source.real.maybe("symbolic-ref", "-q", "HEAD") == ref:
                raise AlreadyExistsError(f"{name} is checked out", "name another with --branch")
            pull.add_branch(source, ref, result.commit, "sbx try accept")
        elif tip != result.commit and name != stored.branch:
            raise AlreadyExistsError(f"there is a branch {name} already", "name another with --branch")
        if stored.accepted is None and (sandbox := store.lookup(attempt.sandbox_id or "")):
            note(sandbox, "pull", branches=[name], applied=False, commit=result.commit)
        stored.accepted, stored.branch = number, name
    runner.cancel(found)
    return name


@forwarded("attempts.send", via="with_loans", cluster="send_actions")
def send(trial: str | None, digests: Sequence[str]) -> list[ActionInfo]:
    """Send those of the accepted attempt's actions, each at most once. Returns how all its actions stand."""
    found = record.find(trial)
    if found.accepted is None:
        raise SbxError("only an accepted attempt's actions are sent", "accept one first")
    attempt, chosen = found.attempt(found.accepted), set()
    known = [each.digest for each in _actions(attempt)]
    for digest in (each.strip().lower() for each in digests):
        if len(matches := [each for each in known if each.startswith(digest)]) != 1 or len(digest) < 12:
            raise NotFoundError(
                f"attempt {attempt.number} has no action {digest!r}",
                "give the 12 characters that `sbx try show` prints",
            )
        chosen.add(matches[0])
    if chosen:
        _send_actions(attempt, [each for each in known if each in chosen])
    return review(found.id, attempt.number).actions


@forwarded("attempts.discard", cluster="discard_trial")
def discard(trial: str | None) -> None:
    """End it, and delete its results. The attempts' sandboxes go to the trash. An accepted branch stays."""
    _remove(record.find(trial))


def _remove(found: Trial) -> None:
    with runner.stopped(found):
        names = {each.sandbox: each.sandbox_id for each in found.attempts} | {found.base: found.base_id}
        for name, ident in (dict.fromkeys(map(judge.name_for, names)) | names).items():
            # One that the user has renamed is theirs.
            if (sandbox := store.lookup(name)) and ident in (None, sandbox.id):
                removal.remove(sandbox, purge=ident is None or name == found.base)
        (found.folder / "trial.json").unlink(missing_ok=True)
    shutil.rmtree(found.folder, ignore_errors=True)
    removal.expire_trash()


def _send_actions(attempt: Attempt, digests: list[str]) -> None:
    """In order, up to the first that does not succeed: later ones may build on it."""
    sandbox = store.require(attempt.sandbox_id)
    ledger, was_stopped = Ledger(sandbox), state_of(sandbox) == "stopped"
    try:
        for digest in (each for each in digests if not ledger.outcome(each)):
            start_machine(sandbox)
            model_access.offer_environment(sandbox)
            try:
                send_action(sandbox, digest)
            except SbxError as error:
                if ledger.outcome(digest):
                    return
                raise SbxError(f"action {digest[:12]} was not sent: {error.message}", error.hint) from None
            if (outcome := ledger.outcome(digest)) is None or outcome.state != "done":
                return
    except KeyboardInterrupt:
        was_stopped = False  # so that an answer that is on its way still gets recorded
        raise
    finally:
        if was_stopped:
            force_stop(sandbox, flush=True)


def _for_agent(name: str, options: Options) -> Spec:
    """Nobody is there to sign in, and copies of one login would log each other out."""
    takes_login = options.auth != "key"
    return Spec(agent=name, default_agent=True, secret=options.secret, auth="key", takes_login=takes_login)


def _check_plan(trial: Trial, options: Options) -> None:
    """Before anything slow is done."""
    planned = SandboxRecord(id=store.new_id(), name=trial.base, project=trial.project)
    for name in dict.fromkeys(each.agent for each in trial.attempts):
        if "{task}" not in (agent := profile.load(name)).task_args:
            raise UsageError(f"the profile of {name} does not say how it takes a task", "give it `task_args`")
        model_access.choose(planned, name, agent, _for_agent(name, options))
    results.protection(trial)


def _prepare(trial: Trial, options: Options) -> None:
    """Make the machine that attempts and checks are forked from. No agent runs in it.

    Whatever is left after an interruption goes with the trial.
    """
    first, *others = dict.fromkeys(each.agent for each in trial.attempts)
    wanted = asdict(layered(Options, options, Options(workspace="clone", agent=first, auth="key")))
    spec = Spec(**wanted, project=Path(trial.project), default_agent=True, takes_login=options.auth != "key")
    events.notice("Preparing the machine that every attempt starts from")
    base = reconcile.create(spec, trial.base, exact=True).sandbox
    reconcile.refuse_shared(base)
    if opened := published(base):
        ports_step.unpublish(base, *opened)
    for name in others:
        reconcile.reconcile(base, _for_agent(name, options))
    scripts = scripts_in(base)
    scripts.call("make_durable", scripts.guest_path(""))
    snapshot = take_snapshot(base, PREPARED)
    stop_machine(base)
    trial.base_id, trial.snapshot, trial.repository = base.id, snapshot.id, Workspace.of(base).repositories[0]
    with trees.open_repository(base, trial.repository) as source:
        results.keep(base, source, [results.original(trial)], [])
    shutil.copytree(trees.kept_dir(base), trees.kept_dir(trial), copy_function=files.share)
