"""Running a landing's check on one commit, in a new machine in which no agent has run."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from sbx.base import events
from sbx.base.errors import NotFoundError, SbxError, SetupError
from sbx.base.text import one_line, visible
from sbx.base.values import Size, show_duration
from sbx.config.options import Options
from sbx.lifecycle import listing
from sbx.lifecycle import operations as lifecycle
from sbx.programs import operations as programs
from sbx.sandbox import remotes, store
from sbx.sandbox.record import TaskRef
from sbx.sandbox.sessions import Exit, Input
from sbx.sandbox.setup import RUN_COMMAND
from sbx.tasks import worktrees
from sbx.tasks.record import Task
from sbx.workspace.guest_commands import COLOUR, shown_output

# In bytes: the end of the output that is kept, and all that is shown.
_KEPT, _SHOWN = 8000, 8 << 20
# Seconds past the time limit after which the guest is no longer waited for.
_OVERTIME = 60


class Verdict(msgspec.Struct):
    command: str
    # Such as "failed with status 1". None if it passed.
    failure: str | None
    # The end of what it printed.
    output: str = ""
    exit: Exit | None = None


def _worktree(task: Task) -> str:
    """No task's name has an underscore."""
    return f"{task.worktree}_check"


def clean_up(task: Task) -> None:
    """What a killed landing left. The worktree goes last, as the sign that there is something."""
    if os.path.lexists(folder := _worktree(task)):
        with remotes.using(task.host):
            for each in listing.list_all() if task.host != remotes.LOCAL else store.sandboxes():
                if each.project == folder:
                    with contextlib.suppress(NotFoundError):
                        lifecycle.remove(each.id, force=True, purge=True)
        worktrees.remove(task.project, folder)


def _options(task: Task) -> Options:
    options = lifecycle.options_from(task.options)
    options.workspace, options.git = ("sync", "ro") if task.is_synced else ("clone", None)
    with contextlib.suppress(NotFoundError):
        own = listing.inspect(task.sandbox_id)
        options.cpus, options.memory, options.disk = own["cpus"], Size(own["memory"]), Size(own["disk"])
        options.hide = own["hide"]
    return options


def run(task: Task, commit: str, *, command: str, network: bool, timeout: float) -> Verdict:
    folder = _worktree(task)
    events.notice(f"Checking {commit[:10]} in a clean machine: {one_line(command)}")
    try:
        worktrees.add(task.project, folder, commit)
        with (
            remotes.using(task.host),
            lifecycle.temporary(
                store.name_apart(f"{task.sandbox}-check", listing.names()),
                _options(task),
                project=Path(folder),
                with_agent=False,
                purge=True,
                task=TaskRef(task.name, task.project, is_check=True),
            ) as machine,
        ):
            lifecycle.cut_off(machine.id, network=network)
            return _judge_aloud(machine.id, command, timeout)
    except SetupError as error:
        return Verdict(command, f"could not start, since the {one_line(error.message, 500)}")
    finally:
        try:
            clean_up(task)
        except (SbxError, OSError) as error:
            events.warn(f"the next landing removes what is left of this check: {error}")


def _judge_aloud(sandbox: str, command: str, timeout: float) -> Verdict:
    size = 0

    def show(data: bytes) -> None:
        nonlocal size
        if (size := size + len(data)) <= _SHOWN:
            shown.write(data)

    with shown_output() as shown:
        verdict = judge(sandbox, command, timeout, show)
        if size > _SHOWN:
            shown.write(f"\n(some is left out)\n{verdict.output}".encode())
    return verdict


def judge(sandbox: str, command: str, timeout: float, write: Callable[[bytes], None]) -> Verdict:
    """`write` gets all that it prints."""
    argv, end = ["sh", "-c", f"exec {RUN_COMMAND} 2>&1", "check", command], b""
    with programs.start(sandbox, programs.Command(argv, timeout=timeout, counts_sleep=False)) as session:
        watchdog = threading.Timer(timeout + _OVERTIME, session.disconnect)
        watchdog.start()
        try:
            for _, data in session.output(Input.of(b"")):
                end = (end + data)[-_KEPT:]
                write(data)
        finally:
            watchdog.cancel()
    assert session.exit
    failure = f"failed with status {session.exit.status}" if session.exit.status else None
    if session.exit.reason == "timeout":
        failure = f"did not end within {show_duration(timeout)}"
    elif failure and session.exit.reason == "out-of-memory":
        failure = "ran out of memory"
    output = visible(COLOUR.sub("", "\n".join(end.decode(errors="replace").splitlines())))
    return Verdict(command, failure, output, session.exit)
