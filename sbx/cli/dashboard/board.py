"""What `sbx top` shows. Each fact is fetched in a thread of its own, so one that hangs holds up no other."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from sbx import api
from sbx.base import events
from sbx.base.errors import explain
from sbx.base.files import report_bug
from sbx.base.values import show_duration
from sbx.policy.approvals import Pending, Traffic
from sbx.programs.activity import Activity
from sbx.sandbox import remotes
from sbx.tasks import record
from sbx.tasks.operations import TaskInfo
from sbx.trials.record import Attempt, TrialInfo

# Seconds, after which an answer that has not come is reported.
_LATE = 5
# A machine that is down is looked at once in so many intervals.
_SELDOM = 5
# Seconds between attempts to reach a host, which may lock out a user whose logins keep failing.
_RECONNECT = 60
# Seconds between counts of a task's lines: while its agent is active, and otherwise.
_RECOUNT, _RECOUNT_IDLE = 5, 60


class TaskRow(NamedTuple):
    info: TaskInfo
    # That of `info`, or "unknown".
    state: str
    # How many of its requests wait for approval.
    held: int

    @property
    def id(self) -> Hashable:
        """A task that is made again under the same name is another."""
        return self.info.project, self.info.name, self.info.created


class SandboxRow(NamedTuple):
    traffic: Traffic
    agent: Activity | None
    # Bytes a second.
    rate: float


class RequestRow(NamedTuple):
    pending: Pending
    host: str

    @property
    def id(self) -> Hashable:
        return self.host, self.pending.sandbox_id, self.pending.item.id


class AttemptRow(NamedTuple):
    trial: TrialInfo
    attempt: Attempt

    @property
    def id(self) -> Hashable:
        return self.trial.id, self.attempt.number


@dataclass
class Snapshot:
    tasks: list[TaskRow] = field(default_factory=list)
    # With those of the tasks.
    sandboxes: list[SandboxRow] = field(default_factory=list)
    requests: list[RequestRow] = field(default_factory=list)
    trials: list[TrialInfo] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    is_loading: bool = False

    @property
    def attempts(self) -> list[AttemptRow]:
        """Of the trials that still need a choice, the newest first."""
        return [AttemptRow(it, each) for it in self.trials[::-1] if not it.accepted for each in it.attempts]


def in_words(error: Exception) -> str:
    known = explain(error) or report_bug(error)
    return "; ".join(filter(None, (known.message, known.hint)))


class _Fact:
    """The last answer to a question that is asked again and again."""

    def __init__(self) -> None:
        self.value: Any = None
        self.error = ""
        self.failure: Exception | None = None
        self.warnings: list[str] = []
        self.asked = self.answered = -math.inf
        self.thread: threading.Thread | None = None

    @property
    def is_pending(self) -> bool:
        return bool(self.thread and self.thread.is_alive())

    @property
    def trouble(self) -> str:
        waited = time.monotonic() - self.asked
        return f"no answer for {show_duration(waited)}" if self.is_pending and waited > _LATE else self.error

    def ask(self, question: Callable[[], object], host: str, every: float) -> None:
        if not self.is_pending and time.monotonic() - self.asked >= every:
            self.asked = time.monotonic()
            # Textual's workers are waited for at exit, which a hung call would prevent.
            self.thread = threading.Thread(target=self._fetch, args=(question, host), daemon=True)
            self.thread.start()

    def _fetch(self, question: Callable[[], object], host: str) -> None:
        heard: list[events.Event] = []
        try:
            with remotes.using(host), events.listening(heard.append):
                self.value, self.error, self.failure = question(), "", None
        except Exception as error:
            self.value, self.error, self.failure = None, in_words(error), error
        self.warnings = [each.text for each in heard if each.kind == "warning"]
        self.answered = time.monotonic()


class Board:
    """`name` limits it to one sandbox."""

    def __init__(self, name: str | None = None, interval: float = 1) -> None:
        self.host = remotes.current() or remotes.LOCAL
        self._name, self._interval = name, interval
        self._facts: dict[tuple[Hashable, ...], _Fact] = {}
        # For each task, what its agent had done when its lines were last counted.
        self._counted_at: dict[Hashable, object] = {}
        # For each sandbox: when its bytes were read, their number, and their rate.
        self._bytes: dict[str, tuple[float, int, float]] = {}

    def _fact(self, *key: Hashable) -> _Fact:
        return self._facts.setdefault(key, _Fact())

    def _tasks(self) -> dict[Hashable, record.Task]:
        found = self._fact("tasks").value or ()
        wanted = (each for each in found if not self._name or self._name in (each.sandbox, each.sandbox_id))
        return {(each.project, each.name, each.created): each for each in wanted}

    def _hosts(self) -> list[str]:
        return list(dict.fromkeys([self.host, *(each.host for each in self._tasks().values())]))

    def _is_reached(self, host: str) -> bool:
        return host == remotes.LOCAL or self._fact("traffic", host).value is not None

    def poll(self, every: float | None = None) -> None:
        """Ask what is due. This never waits."""
        every = self._interval if every is None else every
        self._fact("tasks").ask(record.everyone, remotes.LOCAL, every)
        for host in self._hosts():
            question = partial(api.policy.activity, self._name, timeout=1)
            self._fact("traffic", host).ask(
                question, host, every if self._is_reached(host) else max(every, _RECONNECT)
            )
        if self._is_reached(self.host):
            self._fact("trials").ask(api.attempts.list_all, self.host, every)
        tasks = self._tasks()
        machines = {each.id: each.state for host in self._hosts() for each in self._traffic(host)}
        for key, task in tasks.items():
            if self._is_reached(task.host):
                fact = self._fact("task", key)
                is_down = (
                    fact.value and fact.value.machine == machines.get(task.sandbox_id or "") != "running"
                )
                describe = partial(api.tasks.glance, task.name, Path(task.project))
                fact.ask(describe, remotes.LOCAL, _SELDOM * every if is_down else every)
        of_tasks = {each.sandbox_id for each in tasks.values()}
        for each in self._traffic(self.host):
            if each.id not in of_tasks:
                seldom = every if each.state == "running" else _SELDOM * every
                self._fact("agent", each.id).ask(partial(api.listing.activity, each.id), self.host, seldom)
        self._count_lines(tasks, again=not math.isinf(every))

    def _count_lines(self, tasks: dict[Hashable, record.Task], again: bool) -> None:
        """Git runs for one task of a project at a time, and the less often the longer it takes."""
        facts = {key: self._fact("lines", key) for key, task in tasks.items() if task.ready}
        busy = {tasks[key].project for key, fact in facts.items() if fact.is_pending and not fact.trouble}
        for key, fact in sorted(facts.items(), key=lambda each: each[1].asked):
            task, now = tasks[key], self._fact("task", key).value
            if task.project in busy or fact.is_pending or not now or (fact.thread and not again):
                continue
            progress = now.state, now.since, now.tokens, now.last_output
            pause: float = _RECOUNT_IDLE if progress == self._counted_at.get(key) else _RECOUNT
            pause = max(pause, 10 * (fact.answered - fact.asked)) if key in self._counted_at else 0
            if time.monotonic() - fact.asked >= pause:
                fact.ask(partial(api.tasks.info, task.name, Path(task.project)), remotes.LOCAL, 0)
                self._counted_at[key] = progress
                busy.add(task.project)

    def hurry(self) -> None:
        """After the user has changed something."""
        self._counted_at.clear()
        self.poll(0)

    def fetch_all(self) -> Snapshot:
        """Ask each question once, and wait. Some follow from the answers to others."""
        asked = -1
        while asked < (asked := sum(bool(each.thread) for each in self._facts.values())):
            self.poll(math.inf)
            for thread in filter(None, [each.thread for each in self._facts.values()]):
                thread.join()
        if failure := self._fact("traffic", self.host).failure:
            raise failure
        return self.snapshot()

    def _traffic(self, host: str) -> list[Traffic]:
        found = self._fact("traffic", host).value
        return list(found.sandboxes) if found else []

    def _rate(self, traffic: Traffic) -> float:
        now, total = self._fact("traffic", self.host).answered, traffic.sent + traffic.received
        then, before, rate = self._bytes.get(traffic.id, (now, total, 0.0))
        rate = max(total - before, 0) / (now - then) if now > then else rate
        self._bytes[traffic.id] = now, total, rate
        return rate

    def _task_row(self, key: Hashable, task: record.Task, requests: list[RequestRow]) -> TaskRow:
        fact, lines = self._fact("task", key), self._fact("lines", key)
        found, counted = fact.value, lines.value
        trouble = fact.trouble if self._is_reached(task.host) else self._fact("traffic", task.host).trouble
        shared = {name: getattr(task, name) for name in TaskInfo.__struct_fields__ if hasattr(task, name)}
        info = found or TaskInfo(**shared)
        state = (
            info.state if found and not (trouble or (info.problem and info.state == "stopped")) else "unknown"
        )
        if counted:
            info = replace(info, commits=counted.commits, added=counted.added, removed=counted.removed)
            if counted.state == "landed" and state not in ("working", "unknown"):  # only git can tell
                state = "landed"
        problem = trouble or info.problem or lines.error or (counted.problem if counted else None)
        own = (each.pending for each in requests if each.pending.sandbox_id == task.sandbox_id)
        return TaskRow(replace(info, problem=problem), state, sum(each.item.state == "held" for each in own))

    def snapshot(self) -> Snapshot:
        tasks, made = self._tasks(), Snapshot()
        of_tasks = {each.sandbox_id for each in tasks.values()}
        general = {"the tasks": self._fact("tasks"), "the attempts": self._fact("trials")}
        for host in self._hosts():
            fact = general["the sandboxes" if host == remotes.LOCAL else host] = self._fact("traffic", host)
            found, is_chosen = fact.value, host == self.host
            requests = found.requests if found else ()
            made.requests += [
                RequestRow(it, host) for it in requests if is_chosen or it.sandbox_id in of_tasks
            ]
            failing = (it for it in self._traffic(host) if it.problem and (is_chosen or it.id in of_tasks))
            made.problems += [f"{each.name}: {each.problem}" for each in failing]
        for what, fact in general.items():
            made.problems += [f"{what}: {fact.trouble}"] if fact.trouble else fact.warnings
        made.is_loading = math.isinf(self._fact("tasks").answered + self._fact("traffic", self.host).answered)
        made.requests.sort(key=lambda each: each.pending.item.state != "held")
        made.tasks = [self._task_row(key, task, made.requests) for key, task in tasks.items()]
        made.sandboxes = [
            SandboxRow(each, self._fact("agent", each.id).value, self._rate(each))
            for each in self._traffic(self.host)
        ]
        made.trials = [
            trial
            for trial in self._fact("trials").value or ()
            if not self._name or any(self._name in (each.sandbox, each.sandbox_id) for each in trial.attempts)
        ]
        return made
