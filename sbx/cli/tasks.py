"""`task`: several tasks at once, each on its own branch and in its own machine."""

import os
import shlex
import subprocess
from typing import Annotated

import typer
from msgspec.structs import replace

from sbx import api
from sbx.base.errors import ConflictError, SbxError, UsageError
from sbx.base.text import counted, one_line, some
from sbx.base.values import Duration, Flag, parse_duration
from sbx.cli import flags, output, run, terminal
from sbx.cli.flags import Json, Many, Word, add_group
from sbx.cli.programs import show_summary
from sbx.cli.work import show_flags, show_patch
from sbx.config.options import Options
from sbx.sandbox import remotes

app = typer.Typer()
group = add_group(
    app,
    "task",
    "Work on several tasks at once, each on its own branch and in its own machine.",
    "sbx task new login 'Add a login page'",
)

TaskName = Annotated[str, Word("TASK", "The task, from `sbx task ls`.")]
_NOT_FOR_TASKS = ("agent", "git", "publish")
_HEADINGS = ("TASK", "AGENT", "STATE", "MACHINE", "COMMITS", "LINES", "TOKENS", "DENIED", "AGE", "PAGES")


@group.command(cls=flags.WithTail, epilog="Example: sbx task new login 'Add a login page'")
def new(
    context: typer.Context,
    *,
    task: Annotated[str, Word("TASK", "A name for the task. Its branch is sbx/TASK.", "NEW")],
    prompt: Annotated[str | None, Word("PROMPT", "What the agent is asked to do.")] = None,
    agent: Annotated[str | None, Flag("The agent. Default: the project's.", "AGENT")] = None,
    base: Annotated[str | None, Flag("Start from this branch or commit. Default: HEAD.", "COMMIT")] = None,
    options: Annotated[Options, run.option_flags(but=_NOT_FOR_TASKS)],
    as_json: Json = False,
) -> None:
    """Start a task: a branch and a machine, with the agent at work. Words after `--` go to the agent."""
    options = run.ask_about_project(None, replace(options, agent=agent), always_new=True)
    made = api.tasks.new(task, prompt, options, base=base, arguments=context.meta["tail"])
    if as_json:
        output.as_json(made)
        return
    output.notice(
        f"{made.agent} has started on the branch {made.branch}. To talk to it: sbx task attach {task}"
    )
    if made.page_url:
        output.notice(f"Its web servers will be at {made.page_url}, where PORT is a server's port.")
    output.result(made.name)


def _row(task: "api.tasks.TaskInfo") -> tuple[object, ...]:
    lines = None if task.added is None else f"+{task.added} -{task.removed}"
    age, pages = output.age(task.created), " ".join(page.url for page in task.pages) or None
    totals = f"{task.tokens:,}", task.denials
    return task.name, task.agent, task.state, task.machine, task.commits, lines, *totals, age, pages


def _show(found: "list[api.tasks.TaskInfo]", as_json: bool) -> None:
    output.listing(
        found, as_json, _HEADINGS, _row, "There is no task. `sbx task new NAME PROMPT` starts one."
    )
    for each in () if as_json else found:
        if each.state in ("waiting", "failed") and (why := each.reason or each.last_output):
            output.notice(f"{each.name}: {one_line(' '.join(why.splitlines()[-1:]), 200)}")
        if each.problem:
            output.warn(f"{each.name}: {each.problem}")


@group.command("ls", epilog="Example: sbx task ls --json")
def list_tasks(
    everywhere: Annotated[bool, Flag("List the tasks of all projects.", name="--all")] = False,
    as_json: Json = False,
) -> None:
    """List this project's tasks, and which of them need you."""
    _show(api.tasks.list_all(everywhere=everywhere), as_json)


@group.command(epilog="Example: sbx task wait login billing")
def wait(
    tasks: Annotated[Many, Word("TASK", "By default, all of this project's.")] = None,
    first: Annotated[bool, Flag("Return as soon as one of them is not at work.", name="--any")] = False,
    timeout: Annotated[Duration | None, Flag("Give up after this long, with status 124.", "TIME")] = None,
    as_json: Json = False,
) -> int:
    """Wait until the agents have finished or need you. The exit status is 1 if one has failed or stopped."""
    found = api.tasks.wait(tasks or (), first=first, timeout=float(timeout or 0) or None)
    _show(found, as_json)
    at_work = [each.state in ("starting", "working") for each in found]
    if any(at_work) and (not first or all(at_work)):
        return 124
    return int(any(each.state in ("failed", "interrupted", "stopped") for each in found))


@group.command(epilog="Example: sbx task attach login")
def attach(task: TaskName) -> int:
    """Talk to a task's agent. If it has ended, it is started again, and continues its conversation."""
    found = api.tasks.find(task)
    with remotes.using(found.host):
        program = api.programs.running_agent(found.sandbox_id, found.named_agent())
        outcome = terminal.attach(found.sandbox_id, program)
        show_summary(found.sandbox_id, outcome, program.started)
    return outcome.status


@group.command(epilog="Example: sbx task diff login --stat")
def diff(
    task: TaskName,
    stat: Annotated[bool, Flag("List the changed files instead of the patch.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a task has changed, committed or not."""
    with api.tasks.changes(task, stat=stat) as (found, patch):
        if as_json:
            output.as_json(output.fields(found) | {"flags": [each._asdict() for each in found.flags]})
            return
        if not (found.commits or found.files):
            output.notice("No changes.")
            return
        summary = found.commits[:20]
        if found.commits[20:]:
            summary.append(f"and {counted(len(found.commits) - 20, 'earlier commit')}")
        if found.uncommitted:
            summary.append(f"Uncommitted: {one_line(some(found.uncommitted, 10))}")
        output.result("\n".join([*summary, ""]))
        show_patch(patch, stat)
        show_flags(found.flags)


@group.command(epilog="Example: sbx task land login --check 'pytest -q'")
def land(
    task: TaskName,
    *,
    check: Annotated[
        str | None, Flag("The command that must pass. Default: the project's.", "COMMAND")
    ] = None,
    no_check: Annotated[bool, Flag("Land it unchecked.", name="--no-check")] = False,
    check_network: Annotated[
        bool, Flag("Let the check read from the network.", name="--check-network")
    ] = False,
    check_timeout: Annotated[str, Flag("The time limit for the check.", "TIME")] = "10m",
    onto: Annotated[str | None, Flag("Land on this branch. Default: where it started.", "BRANCH")] = None,
    send_back: Annotated[bool, Flag("Give a conflict or a failed check to its agent.")] = False,
    pr: Annotated[bool, Flag("Push the checked work, and open a pull request instead.")] = False,
    as_json: Json = False,
) -> None:
    """Rebase a task's work, check it in a clean machine, and only then advance your branch and files."""
    if no_check and check is not None:
        raise UsageError("--no-check contradicts --check", "keep one of the two")
    try:
        done = api.tasks.land(
            task,
            check=False if no_check else check,
            check_network=check_network,
            check_timeout=parse_duration(check_timeout),
            onto=onto,
            send_back=send_back,
            pr=pr,
        )
    except ConflictError as error:
        question = f"Send it back to the agent of {task}?"
        if as_json:
            _show_landed(error.result, as_json)
        elif not send_back and output.can_prompt() and output.agrees(f"{_why(error.result)}. {question}"):
            api.tasks.tell_agent(error.result)
            error.hint = f"its agent is told; land it again after `sbx task wait {task}`"
        raise
    _show_landed(done, as_json)


def _why(refused: "api.tasks.Landed") -> str:
    if refused.check:
        return f"The check {refused.check.failure}"
    return f"It conflicts with {refused.target} in {some(refused.conflicts)}"


def _show_landed(done: "api.tasks.Landed", as_json: bool) -> None:
    if as_json:
        output.as_json(output.fields(done) | {"flags": [each._asdict() for each in done.flags]})
        return
    if done.outcome == "unchanged":
        output.notice(f"Nothing new to land: {done.url or done.target} has all of the task's work.")
        return
    where = f"Pushed for {done.url}" if done.url else f"Landed on {done.target}"
    earlier = [f"and {counted(len(done.commits) - 20, 'earlier commit')}"] if done.commits[20:] else []
    output.result("\n  ".join([where, *done.commits[:20], *earlier]))
    show_flags([] if done.url else done.flags)


@group.command("open", epilog="Example: sbx task open login --with code")
def open_task(
    task: TaskName,
    editor: Annotated[str | None, Flag("Open it with this command.", "COMMAND", name="--with")] = None,
) -> int:
    """Print the folder of a task's worktree, which is synced with its machine both ways."""
    folder = api.tasks.worktree(task)
    if editor is None:
        output.result(str(folder))
        return 0
    try:
        return subprocess.run([*shlex.split(editor), os.fspath(folder)], check=False).returncode
    except (OSError, ValueError) as error:
        raise SbxError(f"cannot run {editor!r}: {error}", "name your editor's command, like code") from None


@group.command("rm", epilog="Example: sbx task rm login")
def remove(
    tasks: Annotated[list[str], Word("TASK", "The tasks, from `sbx task ls`.")],
    force: Annotated[bool, Flag("Also if it has work that its branch cannot hold.", short="-f")] = False,
) -> None:
    """Remove a task's machine and worktree. Work that has not landed stays on its branch."""
    for name in dict.fromkeys(tasks):
        kept = api.tasks.remove(name, force=force)
        output.notice(
            f'The task "{name}" is removed.' + (f" Its work is kept on {some(kept, 10)}." if kept else "")
        )
