"""`try`: several attempts at one task."""

import shlex
import sys
import time
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sbx import api
from sbx.base.text import one_line, some
from sbx.base.values import Flag, parse_duration, show_duration
from sbx.cli import output, run
from sbx.cli.flags import Json, Many, WithTail, Word, Yes
from sbx.cli.programs import plain_lines, shell
from sbx.cli.work import show_flags, show_patch
from sbx.config.options import Options
from sbx.trials.record import ActionInfo, Attempt, Log, Plan, TrialInfo


class _StartByDefault(TyperGroup):
    DEFAULT = "start"

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_named = not args or args[0] in (*self.commands, "-h", "--help")
        return super().parse_args(ctx, args if is_named else [self.DEFAULT, *args])


app = typer.Typer()
group = typer.Typer(cls=_StartByDefault, no_args_is_help=True)
app.add_typer(
    group,
    name="try",
    help="Give one task to several agents, and keep one result.\n\n"
    "`sbx try TASK` is short for `sbx try start TASK`. Each agent's run is an attempt, and together they "
    "are a trial.",
    epilog="Example: sbx try start -n 2 --check 'pytest -q' 'Fix the date tests'",
)

Which = Annotated[str | None, Flag("The trial. Default: this project's latest.", "ID", name="--trial")]
Number = Annotated[int, Word("ATTEMPT", "Its number, from `sbx try ls`.")]
CheckNetwork = Annotated[bool, Flag("Let the check read from the network.", name="--check-network")]
_NOT_FOR_TRIALS = ("include", "agent", "workspace", "clone", "git", "publish", "auth", "max_lifetime")
_LOGS: dict[Log, str] = {
    "agent": "the agent's output",
    "check": "the check's output",
    "own_check": "the check's output with the attempt's own tests",
}
_EDITS = {
    "left-out": "It leaves out the edits that you had not committed. The agent and the check had them.",
    "own-commit": "It builds on the edits that you had not committed, so they have a commit of their own.",
}
_STATES = {"done": "sent", "failed": "sent, and failed", "unknown": "OUTCOME UNKNOWN", "proposed": "not sent"}
HEADINGS = ("#", "AGENT", "STATE", "TIME", "LINES", "CHECK", "DENIED", "TOKENS", "COMMIT", "NOTE")
_ENDINGS = {"timeout": "timed out", "interrupted": "interrupted", "cancelled": "cancelled"}


def _state(trial: TrialInfo, attempt: Attempt) -> str:
    if trial.accepted == attempt.number:
        return "accepted"
    if attempt.state != "finished":
        return attempt.state
    if not attempt.result and attempt.ending != "cancelled":
        return "no result"
    return _ENDINGS.get(attempt.ending or "", f"exit {attempt.status}" if attempt.status else "done")


def _note(attempt: Attempt) -> str:
    notes = []
    if attempt.result and attempt.result.protected:
        notes.append(f"changed protected {some(attempt.result.protected, 2)}")
    if attempt.result and not attempt.result.files:
        notes.append("no changes")
    return "; ".join(filter(None, [*notes, attempt.note]))


def cells(trial: TrialInfo, attempt: Attempt) -> tuple[str, ...]:
    result, own = attempt.result, f", own tests {attempt.own_check}" if attempt.own_check else ""
    return (
        *(str(attempt.number), attempt.agent, _state(trial, attempt)),
        show_duration(int((attempt.ended or time.time()) - attempt.started)) if attempt.started else "-",
        f"+{result.added} -{result.removed}" if result else "-",
        f"{attempt.check or '-'}{own}",
        *(str(attempt.denials), f"{attempt.tokens:,}" if attempt.tokens else "-"),
        *(result.commit[:10] if result else "-", _note(attempt)),
    )


def _rows(trial: TrialInfo) -> list[tuple[str, ...]]:
    return [cells(trial, each) for each in trial.attempts]


@group.command(cls=WithTail, epilog="Example: sbx try start -n 3 --check 'npm test' 'Fix the date tests'")
def start(
    context: typer.Context,
    *,
    task: Annotated[str, Word("TASK", "What each agent is asked to do.", "NEW")],
    agents: Annotated[Many, Flag("An agent to try.", "AGENT", name="--agent")] = None,
    count: Annotated[int, Flag("Attempts for each agent.", "N", "-n")] = 1,
    check: Annotated[str | None, Flag("The command that tests each result.", "COMMAND")] = None,
    check_network: CheckNetwork = False,
    no_baseline: Annotated[bool, Flag("Do not run the check before the attempts.")] = False,
    protect: Annotated[Many, Flag("Run the check with the original version of these files.", "GLOB")] = None,
    timeout: Annotated[str, Flag("The time limit for each agent.", "TIME")] = "30m",
    check_timeout: Annotated[str, Flag("The time limit for each check.", "TIME")] = "10m",
    jobs: Annotated[int, Flag("How many attempts run at once.", "N", "-j")] = 4,
    options: Annotated[Options, run.option_flags(but=_NOT_FOR_TRIALS)],
    detach: Annotated[bool, Flag("Print the trial's id, and do not wait.", short="-d")] = False,
    as_json: Json = False,
) -> int:
    """Start attempts at a task, each in a private clone. Words after `--` go to the agents."""
    plan = Plan(task=task, agents=agents or [], count=count, arguments=context.meta["tail"], jobs=jobs)
    plan.check, plan.check_network, plan.protect = check, check_network, protect or []
    plan.baseline = not no_baseline
    plan.timeout, plan.check_timeout = parse_duration(timeout), parse_duration(check_timeout)
    trial = api.attempts.start(plan, run.ask_about_project(None, options, always_new=True))
    if not detach:
        return wait(trial.id, as_json)
    output.as_json(trial) if as_json else output.result(trial.id)
    return 0


def _watch(trial: str | None) -> TrialInfo:
    updates = api.attempts.watch(trial)
    if not output.has_colour(sys.stderr):
        states: dict[int, str] = {}
        for now in updates:
            for each in (each for each in now.attempts if states.get(each.number) != each.state):
                states[each.number] = each.state
                output.notice(f"Attempt {each.number} ({each.agent}) is {each.state}")
        return now
    from rich.console import Console
    from rich.live import Live

    with Live(console=Console(stderr=True, highlight=False), auto_refresh=False, transient=True) as live:
        for now in updates:
            live.update(output.rich_table(HEADINGS, _rows(now)), refresh=True)
    return now


@group.command(epilog="Example: sbx try wait")
def wait(trial: Which = None, as_json: Json = False) -> int:
    """Wait until all attempts have finished. Interrupted ones are continued.

    The exit status is 0 if an attempt passed the check, also with its own tests, or, with no check, changed a
    file. Otherwise it is 1.
    """
    try:
        found = _watch(trial)
    except KeyboardInterrupt:
        output.notice("The attempts go on. `sbx try wait` returns to them, and `sbx try discard` ends them.")
        raise
    _show_trial(found, as_json)
    good = [each.number for each in found.attempts if each.has_succeeded(bool(found.check))]
    if found.accepted is None and good:
        output.notice(f"Next: `sbx try diff {good[0]}`, then `sbx try accept {good[0]}`.")
    elif found.accepted is None:
        output.notice("No attempt succeeded. `sbx try show 1` shows the first.")
    return int(not good)


@group.command("check", epilog="Example: sbx try check 'npm run lint && npm test'")
def check_again(
    command: Annotated[str, Word("COMMAND", "The command that tests each result.")],
    check_network: CheckNetwork = False,
    trial: Which = None,
    as_json: Json = False,
) -> int:
    """Test the same results again, with another command."""
    ident = api.attempts.info(trial).id
    api.attempts.check_again(ident, command, network=check_network)
    return wait(ident, as_json)


def _show_trial(trial: TrialInfo, as_json: bool) -> None:
    if as_json:
        output.as_json(trial)
        return
    output.table(HEADINGS, _rows(trial))
    if trial.baseline:
        output.notice(f"Baseline: the check {trial.baseline} before any attempt.")
    if trial.state == "interrupted":
        output.warn("these attempts were interrupted; `sbx try wait` continues them")


@group.command("ls", epilog="Example: sbx try ls --json")
def list_attempts(
    every: Annotated[bool, Flag("List the trials of all projects instead.", name="--all")] = False,
    trial: Which = None,
    as_json: Json = False,
) -> None:
    """List a trial's attempts."""
    if not every:
        _show_trial(api.attempts.info(trial), as_json)
    elif as_json:
        output.as_json(api.attempts.list_all())
    else:
        rows = (
            (each.id, each.state, output.age(each.created), len(each.attempts), each.project, each.task[:60])
            for each in api.attempts.list_all()
        )
        output.table(("TRIAL", "STATE", "AGE", "ATTEMPTS", "PROJECT", "TASK"), rows)


def _show_actions(actions: list[ActionInfo]) -> None:
    for each in actions:
        output.result(
            f"{each.digest[:12]}  {_STATES[each.state]}: {one_line(each.summary, len(each.summary))}"
        )
        unknown = "It may have arrived, so sbx will not send it again. Check on the server whether it did."
        if detail := unknown if each.state == "unknown" else each.detail:
            output.result(f"{'':14}{one_line(detail)}")


@group.command(epilog="Example: sbx try show 2")
def show(number: Number, trial: Which = None, as_json: Json = False) -> None:
    """Show an attempt's result, its proposed actions, and the end of the agent's and the check's output."""
    found, review = api.attempts.info(trial), api.attempts.review(trial, number)
    said = {of: list(plain_lines(api.attempts.output(found.id, number, of))) for of in _LOGS}
    if as_json:
        printed = {f"{of}_output": "\n".join(each) for of, each in said.items()}
        output.as_json(output.fields(review) | {"flags": [each._asdict() for each in review.flags]} | printed)
        return
    output.table(HEADINGS, [cells(found, review.attempt)])
    sections = {
        "Sandbox": [review.attempt.sandbox],
        "Commits": review.commits[:20],
        "Files": review.files[:50],
    }
    if result := review.attempt.result:
        sections |= {"Result": [result.commit], "Taken from the original for the check": result.protected}
    sections |= {f"The end of {_LOGS[of]}": lines[-20:] for of, lines in said.items()}
    for heading, lines in sections.items():
        if lines:
            output.result("\n".join([f"\n{heading}:", *(f"  {one_line(line)}" for line in lines)]))
    if review.actions:
        output.result("\nProposed actions:")
        _show_actions(review.actions)
    show_flags(review.flags)


@group.command(epilog="Example: sbx try diff 1 2")
def diff(
    number: Number,
    other: Annotated[int | None, Word("OTHER", "Compare with this attempt.")] = None,
    stat: Annotated[bool, Flag("List the changed files instead.")] = False,
    trial: Which = None,
) -> None:
    """Show what an attempt changed, or compare two attempts."""
    found = api.attempts.info(trial)
    show_patch(api.attempts.patch(found.id, number, other, stat=stat), stat)
    review = api.attempts.review(found.id, other or number)
    show_flags(review.flags)
    assert review.attempt.result
    output.notice(f"Attempt {review.attempt.number} is commit {review.attempt.result.commit}.")


@group.command(epilog="Example: sbx try attach 2")
def attach(number: Number, trial: Which = None) -> int:
    """Follow a running attempt's output, or open a shell in a finished one. Neither changes its result."""
    found = api.attempts.info(trial)
    attempt = api.attempts.review(found.id, number).attempt
    if attempt.state == "finished" and attempt.sandbox_id and output.can_prompt():
        return shell(attempt.sandbox_id)
    output.notice(f"Following attempt {number}. Ctrl-C leaves it running.")
    for line in plain_lines(api.attempts.output(found.id, number, "agent", follow=True)):
        print(line, flush=True)
    return 0


@group.command(epilog="Example: sbx try accept 2 --branch fix-dates")
def accept(
    number: Number,
    branch: Annotated[str | None, Flag("The new branch. Default: sbx-try/TRIAL.", "NAME")] = None,
    expect: Annotated[str | None, Flag("Refuse any other commit.", "ID")] = None,
    send: Annotated[Many, Flag("Send this proposed action.", "DIGEST")] = None,
    force: Annotated[bool, Flag("Accept it even if it failed the check.")] = False,
    trial: Which = None,
    as_json: Json = False,
) -> int:
    """Put an attempt's commit on a new branch, and end the other attempts.

    Your files, index and HEAD stay as they are. sbx then offers to send the attempt's actions: the requests,
    such as a push, that were held back while it ran. No action is sent twice.
    """
    from sbx.workspace.review import flag_lines

    ident = api.attempts.info(trial).id
    name = api.attempts.accept(ident, number, branch=branch, expect=expect, force=force)
    review = api.attempts.review(ident, number)
    assert review.attempt.result
    commit, chosen = review.attempt.result.commit, list(send or ())
    if not as_json:
        output.result(f"{name} is at {commit}.")
        for line in flag_lines(review.flags):
            output.result(line)
    if edits := review.attempt.result.edits:
        output.notice(_EDITS[edits])
    elif review.has_your_edits:
        output.notice("It includes the edits that you had not committed when the trial began.")
    if review.dropped_start:
        move = shlex.join(["git", "rebase", "--onto", "HEAD", review.dropped_start[:12], name])
        output.notice(f"It builds on a commit that your branches no longer have. To move it: {move}")
    for each in review.actions if not (send or as_json) and output.can_prompt() else ():
        if each.state == "proposed":
            _show_actions([each])
            if output.agrees("Send it?"):
                chosen.append(each.digest)
    actions = api.attempts.send(ident, chosen)
    if as_json:
        output.as_json({"branch": name, "commit": commit, "actions": actions})
    else:
        _show_actions(actions)
    if any(each.state == "proposed" for each in actions):
        output.notice(f"To send one later: sbx try accept {number} --send DIGEST")
    output.notice("`sbx try discard` removes the attempts.")
    asked = tuple(each.strip().lower() for each in chosen)
    return int(any(each.state != "done" and each.digest.startswith(asked) for each in actions))


@group.command(epilog="Example: sbx try discard")
def discard(trial: Which = None, yes: Yes = False) -> None:
    """End a trial and delete its results. Its sandboxes go to the trash. An accepted branch stays."""
    found = api.attempts.info(trial)
    if found.accepted is None and found.state != "unprepared":
        output.confirm(f"No attempt was accepted. Discard trial {found.id}?", answered=yes)
    api.attempts.discard(found.id)
