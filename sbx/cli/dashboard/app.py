"""The live screen: what each key does, and how the terminal is lent and given back."""

import asyncio
import contextlib
import os
import signal
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import Static

from sbx import api
from sbx.base.errors import SbxError
from sbx.base.text import counted, some, visible
from sbx.cli import output, policy
from sbx.cli.dashboard import layout
from sbx.cli.dashboard.board import AttemptRow, Board, RequestRow, Snapshot, TaskRow, in_words
from sbx.cli.dashboard.dialogs import Pager, Question, TaskForm, Wanted
from sbx.cli.dashboard.jobs import Command, Job
from sbx.cli.dashboard.keyboard import Burst, Terminal
from sbx.cli.dashboard.layout import Choice, View, plain
from sbx.policy.approvals import HELD_FILE, How
from sbx.sandbox import remotes
from sbx.tasks import creation, record
from sbx.tasks.operations import TaskInfo

T = TypeVar("T")

_FAR = 1 << 30
_MOVES = {"k": -1, "up": -1, "j": 1, "down": 1, "pageup": -10, "pagedown": 10, "home": -_FAR, "end": _FAR}
_JUMPS = {"tab": 1, "shift+tab": -1}
_ANSWERS: dict[str, How] = {"o": "once", "a": "always", "d": "deny"}
# The keys that need a choice, and what they need.
_NEEDS = dict.fromkeys("oad", "request") | dict.fromkeys("tvul", "task") | {"y": "attempt"}
_KEPT_JOBS = 10
# Seconds that an answer given just before `q` has to arrive.
_LAST_ANSWER = 5
# Seconds after a signal, at which a screen that has not closed is ended anyway.
_LAST_EXIT = 30


def _for_task(task: TaskInfo, verb: str, *more: str) -> Command:
    return Command(f"task {verb} {task.name}", ["task", verb, task.name, *more], task.host, task.project)


def _require_same(task: TaskInfo) -> None:
    """Commands take a name, which another task may have got since."""
    now = record.lookup(task.project, task.name)
    if not now or now.created != task.created:
        raise SbxError(f'the task "{task.name}" was removed meanwhile', "nothing was changed")


class Lists(Screen[None]):
    def __init__(self, board: Board, view: View) -> None:
        super().__init__()
        self._board, self._view = board, view
        # Keys act on this, which is what the user sees, and never on newer facts.
        self._shown = Snapshot()
        self._drawn: list[Text] = []
        self._unfinished = {each for each in view.jobs if each.status is None}
        self._chosen_at, self._presses = time.monotonic(), 0

    def compose(self) -> ComposeResult:
        yield Static(id="lists")

    def on_mount(self) -> None:
        self._board.hurry()
        self._tick()
        self.set_interval(0.25, self._tick)

    def on_resize(self) -> None:
        self._draw()

    def _tick(self) -> None:
        for job in [each for each in self._unfinished if each.status is not None]:
            self._unfinished.remove(job)
            self._tell(f"{job.command.title}: {job.state}. {job.outcome}", is_bad=bool(job.status))
            self._board.hurry()
        self._board.poll()
        self._shown = self._board.snapshot()
        self._draw()

    def _draw(self) -> None:
        lines = self._view.lines(self._shown, *self.app.size)
        if lines != self._drawn:
            self._drawn = lines
            self.query_one(Static).update(Text("\n").join(lines), layout=False)

    def _tell(self, text: str, is_bad: bool = False) -> None:
        self._view.message = plain(text, "bold red" if is_bad else "bold")
        self._draw()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._tell(in_words(error), is_bad=True)

    def _fetch(self, call: Callable[[], T], host: str, then: Callable[[T], object]) -> threading.Thread:
        """Make the call in a thread, and go on with its result on this screen."""

        def finish(step: Callable[[], object]) -> None:
            with self._reporting():
                step()

        def work() -> None:
            try:
                with remotes.using(host):
                    step: Callable[[], object] = partial(then, call())
            except Exception as error:
                step = partial(self._tell, in_words(error), is_bad=True)
            self.call_later(finish, step)

        (thread := threading.Thread(target=work, daemon=True)).start()
        return thread

    def _open_after(self, call: Callable[[], T], host: str, then: Callable[[T], object]) -> None:
        """For a dialog, which must not open under the fingers of a user who has gone on to something else."""
        presses = self._presses

        def go_on(found: T) -> None:
            if presses == self._presses:
                self._tell("")
                then(found)

        self._tell("One moment…")
        self._fetch(call, host, go_on)

    def _ask(self, question: Question, then: Callable[[str], object]) -> None:
        def answered(key: str | None) -> None:
            self._tell("" if key else "Nothing was changed.")
            with self._reporting():
                if key:
                    then(key)

        self.app.push_screen(question, answered)

    def on_key(self, event: events.Key) -> None:
        event.stop()
        event.prevent_default()
        if not self.is_current:
            return
        key, item = event.key, self._view.item(self._shown)
        self._presses += 1
        self._view.message = Text()
        with self._reporting():
            if key in _MOVES or key in _JUMPS:
                self._move(key)
            elif key in ("q", "ctrl+d"):
                self.app.exit()
            elif key == "escape":
                self._view.chosen = None
            elif key == "n":
                self._new_task(item)
            elif key in _NEEDS and event.time > self._chosen_at:  # or else it was typed ahead of the choice
                if not (item and (action := self._actions(item).get(key))):
                    raise SbxError(f"no {_NEEDS[key]} is chosen", "choose one with the arrow keys")
                action()
        self._draw()

    def _move(self, key: str) -> None:
        groups = [[it.id for it in group] for group in layout.groups(self._shown, self._view.jobs) if group]
        ids, chosen = [each for group in groups for each in group], self._view.chosen
        if not ids:
            return
        if key in _JUMPS:
            at = next((n + _JUMPS[key] for n, group in enumerate(groups) if chosen in group), 0)
            self._view.chosen = groups[at % len(groups)][0]
        else:
            at = ids.index(chosen) if chosen in ids else -1
            self._view.chosen = ids[min(max(at + _MOVES[key], 0), len(ids) - 1)]
        if self._view.chosen != chosen:
            self._chosen_at = time.monotonic()

    def _actions(self, item: Choice) -> dict[str, Callable[[], object]]:
        if isinstance(item, TaskRow):
            return {
                "t": partial(self.app.exit, _for_task(item.info, "attach")),
                "v": partial(self._show_diff, _for_task(item.info, "diff")),
                "u": partial(self._undo, item),
                "l": partial(self._land, item),
            }
        if isinstance(item, RequestRow):
            answers = {key: partial(self._answer, item, how) for key, how in _ANSWERS.items()}
            return {**answers, "v": partial(self._show_request, item)}
        if isinstance(item, AttemptRow):
            return {
                "t": partial(self.app.exit, self._for_attempt(item, "attach")),
                "v": partial(self._show_diff, self._for_attempt(item, "diff")),
                "y": partial(self._accept, item),
            }
        return {"v": partial(self._show_job, item)}

    def _answer(self, request: RequestRow, how: How) -> None:
        def answered(outcome: str) -> None:
            self._board.poll(0)
            self._tell(outcome)

        self._view.chosen = None
        self._tell("One moment…")
        self._view.answering = self._fetch(
            partial(policy.answer, request.pending, how), request.host, answered
        )

    def _show_request(self, request: RequestRow) -> None:
        title, lines = layout.details(request, _FAR, 1)

        def show(patch: str = "") -> None:
            shown = [*(each.plain for each in lines), "", *visible(patch).split("\n")]
            self.app.push_screen(Pager(title, shown, is_patch=True))

        if request.pending.item.kind == HELD_FILE:
            self._open_after(partial(api.policy.held_patch, request.pending), request.host, show)
        else:
            show()

    def _show_diff(self, command: Command) -> None:
        job = Job(command)
        self.app.push_screen(
            Pager(f"sbx {command.title}", job.lines, job, is_patch=True), lambda _: job.stop()
        )

    def _show_job(self, job: Job) -> None:
        self.app.push_screen(Pager(f"sbx {job.command.title}", job.lines, job))

    def _start(self, command: Command, about: object) -> Job:
        jobs = self._view.jobs
        if busy := next((each for each in jobs if each.about == about and each.status is None), None):
            raise SbxError(f"`sbx {busy.command.title}` is still running", "wait for it")
        jobs.append(job := Job(command, about))
        jobs[:-_KEPT_JOBS] = [each for each in jobs[:-_KEPT_JOBS] if each.status is None]
        self._unfinished.add(job)
        return job

    def _change(self, task: TaskInfo, command: Command) -> None:
        _require_same(task)
        self._show_job(self._start(command, (task.project, task.name)))

    def _undo(self, row: TaskRow) -> None:
        task = row.info
        if not (task.worktree and task.sandbox_id):
            raise SbxError(f'the task "{task.name}" has no synced folder, and so no turns', "ask its agent")

        def ask(turns: "list[api.undo.TurnInfo]") -> None:
            if not (turn := next((it for it in turns if not it.undone and it.before != "undo"), None)):
                self._tell(f"{task.name} has nothing to undo.")
                return
            changed = f"{counted(len(turn.files), 'file')}: {some([each[-60:] for each in turn.files], 6)}"
            notes = [f"It began {output.age(turn.time)} ago, and changed {changed}"]
            if row.state == "working":
                notes.append("The agent is still at work, and may add to this turn.")
            words = ["undo", "--turn", str(turn.number), "--name", str(task.sandbox_id)]
            command = Command(f"undo --turn {turn.number} -n {task.sandbox}", words, task.host, task.project)
            question = Question(f"Undo turn {turn.number} of {task.name}?", notes, {"y": "undo"})
            self._ask(question, lambda _: self._change(task, command))

        self._open_after(partial(api.undo.list_all, task.sandbox_id), task.host, ask)

    def _land(self, row: TaskRow) -> None:
        def look() -> tuple[TaskInfo, str | None]:
            now = api.tasks.info(row.info.name, Path(row.info.project))
            _require_same(row.info)
            return now, creation.defaults_of(now.project).check

        def ask(found: tuple[TaskInfo, str | None]) -> None:
            task, check = found
            notes = [f"Project: {task.project}", f"Check:   {check or 'none is set in sbx.toml'}"]
            if task.commits is not None:
                notes.append(
                    f"Changes: +{task.added} -{task.removed} lines, {counted(task.commits, 'commit')}"
                )
            commands = {"y": _for_task(task, "land"), "b": _for_task(task, "land", "--send-back")}
            answers = {"y": "land", "b": "land, and send a failure back to its agent"}
            question = Question(
                f"Check {task.name}, and land it on {task.target or 'its target'}?", notes, answers
            )
            self._ask(question, lambda key: self._change(task, commands[key]))

        self._open_after(look, remotes.LOCAL, ask)

    def _for_attempt(self, row: AttemptRow, verb: str, *more: str) -> Command:
        words = ["try", verb, str(row.attempt.number), "--trial", row.trial.id]
        return Command(" ".join(words), [*words, *more], self._board.host)

    def _accept(self, row: AttemptRow) -> None:
        if not (result := row.attempt.result):
            raise SbxError(f"attempt {row.attempt.number} has no result", "wait for it, or choose another")
        notes = [
            f"Trial {row.trial.id}, commit {result.commit[:10]}, +{result.added} -{result.removed} lines"
        ]
        question = Question(
            f"Accept attempt {row.attempt.number}, and end the others?", notes, {"y": "accept"}
        )
        # On the terminal, since it asks about each action.
        self._ask(
            question, lambda _: self.app.exit(self._for_attempt(row, "accept", "--expect", result.commit))
        )

    def _new_task(self, beside: Choice | None) -> None:
        """In the chosen task's project and on its host, or else in this folder's."""
        like = beside.info if isinstance(beside, TaskRow) else None
        project, host = (like.project, like.host) if like else (record.project_here(), self._board.host)
        own = [each for each in self._shown.tasks if each.info.project == project]

        def start(wanted: Wanted | None) -> None:
            if not wanted:
                return
            # A word that begins with a dash would be an option.
            prompt = f" {wanted.prompt}" if wanted.prompt.startswith("-") else wanted.prompt
            words = [
                "task",
                "new",
                wanted.name,
                *filter(None, [prompt, wanted.agent and f"--agent={wanted.agent}"]),
            ]
            with self._reporting():
                self._start(Command(f"task new {wanted.name}", words, host, project), (project, wanted.name))
                self._tell(f"Starting {wanted.name}…")

        agent = like.agent if like else own[-1].info.agent if own else None
        taken = [each.info.name for each in own if each.state != "interrupted"]
        self.app.push_screen(TaskForm(project, agent or "", taken), start)


class Top(App[Command]):
    """It ends with a command that needs the terminal, or with None."""

    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS = [Binding("ctrl+c", "quit", priority=True)]
    CSS = """
    #lists { height: 100%; text-wrap: nowrap; }
    Question, TaskForm { align: center middle; }
    .dialog { width: 76; max-width: 100%; height: auto; padding: 0 1; border: round ansi_cyan; }
    .dialog Input, .dialog TextArea { border: round ansi_bright_black; padding: 0 1; }
    .dialog Input:focus, .dialog TextArea:focus { border: heavy ansi_cyan; }
    .dialog Input, .dialog TextArea { border-title-color: ansi_default; }
    .dialog TextArea { height: 7; }
    .input--cursor, .text-area--cursor { color: ansi_default; background: ansi_default; text-style: reverse; }
    #title { text-style: bold reverse; height: 1; }
    Pager ScrollView { height: 1fr; overflow: hidden scroll; scrollbar-size-vertical: 1; }
    """

    def __init__(self, board: Board, view: View) -> None:
        # Without `ansi_color`, NO_COLOR would turn the default colours into black on black.
        super().__init__(driver_class=Terminal, ansi_color=True)
        self._lists = Lists(board, view)
        # The terminal's own colours, on a light background as on a dark one.
        self.theme = "ansi-dark"
        self.animation_level = "none"

    def get_default_screen(self) -> Screen[None]:
        return self._lists

    async def on_burst(self, burst: Burst) -> None:
        """They can move or fill in the form, but never answer."""
        if isinstance(self.screen, TaskForm):
            keys = [each for each in burst.keys if each.key not in ("enter", "escape")]
        else:
            keys = burst.keys if all(each.key in _MOVES for each in burst.keys) else []
        for key in keys:
            await self.on_event(key)


@contextlib.contextmanager
def _signals_end(app: Top, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """A signal ends the command only once the terminal is restored."""
    caught: list[int] = []

    def end(number: int, _: object) -> None:
        caught.append(number)
        signal.alarm(_LAST_EXIT)
        loop.call_soon_threadsafe(app.exit)

    ending = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
    # Textual leaves its handlers of the last two behind.
    before: dict[int, Any] = {
        each: signal.getsignal(each) for each in (*ending, signal.SIGTSTP, signal.SIGCONT)
    }
    for number in ending:
        if before[number] != signal.SIG_IGN:
            signal.signal(number, end)
    try:
        yield
    finally:
        signal.alarm(0)
        for each, handler in before.items():
            signal.signal(each, handler)
    if caught:
        sys.exit(128 + caught[0])


@contextlib.contextmanager
def _quiet_ssh() -> Iterator[None]:
    """If ssh asked for a password on this terminal, the screen would take some of its letters for keys."""
    before = {key: os.environ.get(key) for key in ("SSH_ASKPASS", "SSH_ASKPASS_REQUIRE")}
    os.environ.update(SSH_ASKPASS=before["SSH_ASKPASS"] or "false", SSH_ASKPASS_REQUIRE="force")
    try:
        yield
    finally:
        for key in before:
            del os.environ[key]
        os.environ.update({key: value for key, value in before.items() if value is not None})


def _lend_terminal(command: Command, view: View) -> None:
    try:
        if command.run() or "attach" not in command.arguments[:2]:
            termios.tcflush(0, termios.TCIFLUSH)
            print("Press Enter to go back.", end="", flush=True)
            sys.stdin.readline()
    except (SbxError, OSError) as error:
        view.message = plain(in_words(error), "bold red")
    except KeyboardInterrupt as interrupt:
        if interrupt.args:  # a signal to end, and not Ctrl-C
            sys.exit(128 + interrupt.args[0])


def watch(board: Board) -> int:
    """Returns the exit status."""
    view = View()
    if not os.environ.get("NO_COLOR"):
        os.environ.pop("NO_COLOR", None)  # Textual would heed an empty one
    try:
        while True:
            app = Top(board, view)
            with asyncio.Runner() as runner, _quiet_ssh(), _signals_end(app, runner.get_loop()):
                # Without the mouse, the terminal still selects text and opens addresses.
                command = runner.run(app.run_async(mouse=False))
            if not command:
                break
            _lend_terminal(command, view)
        if view.answering:
            view.answering.join(_LAST_ANSWER)
        for job in [each for each in view.jobs if each.status is None]:
            output.notice(f"Waiting for `sbx {job.command.title}`. Ctrl-C stops it.")
            job.wait()
            output.notice("\n".join(job.lines))
    finally:
        for job in view.jobs:
            job.stop()
        for job in view.jobs:
            job.wait()
    return app.return_code or 0
