"""Whether an agent is working, waiting, done or failed: a pure function of what is seen of it.

The model's answers say most: after one that asks for a tool the agent goes on, and after a final one it
waits. Its screen and its processes decide the rest. Time passes only from one look at those to the next, so
a sleeping host or a paused machine never passes for a silent agent.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

if TYPE_CHECKING:
    from sbx.proxy.model_calls import Outcome

State = Literal["working", "waiting", "done", "failed"]

# Seconds without a sign of work until it is waiting: after a final answer, and otherwise.
_SETTLED, _PATIENCE = 3, 15
# For this long after a final answer, a changing screen or a busy core is work, and not a clock or a server.
_WINDING_DOWN = 20
# The same for a busy core after a tool was asked for. On a slow machine an agent freezes while it starts one.
_PREPARING = 90
# It has failed once its model has refused this many calls in a row, over this many seconds.
_REFUSALS, _REFUSED_FOR = 3, 60
_LONGEST_STEP = 5
_BUSY_CPU = 0.3
# Looks in a row with new words. A redraw after a resize gives fewer.
_STEADY = 4


class Prompted(NamedTuple):
    """The user has sent a prompt."""


class Typed(NamedTuple):
    """Any other key."""


class Interrupted(NamedTuple):
    """The machine is being saved, or has a new supervisor."""

    # Whether its connections are gone.
    is_cut: bool


class Asked(NamedTuple):
    has_results: bool


class Answered(NamedTuple):
    outcome: "Outcome"
    status: int | None = None


class Looked(NamedTuple):
    # Seconds since the last look.
    elapsed: float
    is_blank: bool = False
    # Whether the screen differs from the last few: at all, and in its letters and digits.
    has_moved: bool = False
    has_new_words: bool = False
    # Whether its terminal passes on single keys, as it does to a prompt or a menu.
    reads_keys: bool = True
    # The share of a core that it and its children use.
    cpu: float = 0
    # The guest's uptime: now, and when the agent's latest job that still runs began.
    uptime: float = 0
    latest_job: float = 0
    # Whether a request waits for approval, and whether a tool runs for it on the host.
    is_held: bool = False
    uses_host: bool = False


class Ended(NamedTuple):
    state: State | None
    reason: str | None = None


Event = Prompted | Typed | Interrupted | Asked | Answered | Looked | Ended


class Run(msgspec.Struct, frozen=True, kw_only=True):
    # Apart from approvals: see `shown`.
    state: State | None = "working"
    reason: str | None = None
    is_over: bool = False
    # Whether it can get a prompt. If not, it works until it ends.
    converses: bool = True
    is_held: bool = False
    # Calls of the model that are open, and answers whose tools have not reported back.
    calls: int = 0
    tools: int = 0
    # Seconds since the last sign of work, and since the model's last answer to this prompt.
    quiet: float = 0
    since_answer: float | None = None
    # The calls refused in a row, the seconds since the first of them, and the last one's status.
    refusals: int = 0
    refused_for: float = 0
    status: int | None = None
    # Whether the user has typed since the last look, and since it last worked.
    is_echoing: bool = False
    was_addressed: bool = False
    new_screens: int = 0
    # The guest's uptime at the last look. A job that is older than `jobs_from` runs in the background.
    uptime: float = 0
    jobs_from: float = 0

    @property
    def shown(self) -> tuple[State | None, str | None]:
        """The state for the user, with its reason."""
        return ("waiting", "a request needs your approval") if self.is_held else (self.state, self.reason)

    @property
    def is_answered(self) -> bool:
        return self.since_answer is not None and not (self.tools or self.refusals)


def advance(run: Run, event: Event) -> Run:
    if run.is_over:
        return run
    match event:
        case Ended(state, reason):
            return Run(state=state, reason=reason, is_over=True)
        case Prompted():
            return _working(replace(run, converses=True, tools=0, since_answer=None, refusals=0))
        case Typed():
            return replace(run, is_echoing=True, was_addressed=True)
        case Interrupted(is_cut):
            return replace(run, quiet=0, calls=0 if is_cut else run.calls)
        case Asked(has_results):
            return _asked(run, has_results)
        case Answered():
            return _answered(replace(run, calls=max(run.calls - 1, 0)), event)
        case Looked():
            return _looked(run, event)


def _working(run: Run) -> Run:
    return replace(run, state="working", reason=None, quiet=0, was_addressed=False)


def _refused(run: Run) -> Run:
    status = f" with status {run.status}" if run.status else ""
    return replace(run, state="failed", reason=f"its calls of the model fail{status}")


def _asked(run: Run, has_results: bool) -> Run:
    """A call that follows neither a key nor a tool is in the background, as for a title or a summary."""
    goes_on = has_results and run.tools > 0
    run = replace(run, calls=run.calls + 1)
    if goes_on:
        run = replace(run, tools=run.tools - 1, jobs_from=run.uptime)
    return _working(run) if run.state == "waiting" and (goes_on or run.was_addressed) else run


def _answered(run: Run, answer: Answered) -> Run:
    if run.state == "waiting" and answer.outcome != "tool":
        return run
    if answer.outcome == "refused":
        refused_for = run.refused_for if run.refusals else 0
        run = replace(run, refusals=run.refusals + 1, refused_for=refused_for, status=answer.status, quiet=0)
        return _refused(run) if run.refusals >= _REFUSALS and refused_for >= _REFUSED_FOR else run
    if answer.outcome == "text":  # a title may come long before the work begins
        return _working(replace(run, refusals=0))
    if answer.outcome != "final":
        run = replace(run, tools=run.tools + 1, jobs_from=run.uptime)
    return _working(replace(run, since_answer=0, refusals=0))


def _looked(before: Run, look: Looked) -> Run:
    step = min(look.elapsed, _LONGEST_STEP)
    run = replace(
        before,
        is_held=look.is_held,
        is_echoing=False,
        uptime=look.uptime,
        quiet=before.quiet + step,
        refused_for=before.refused_for + step,
        since_answer=None if before.since_answer is None else before.since_answer + step,
        new_screens=before.new_screens + 1 if look.has_new_words and not before.is_echoing else 0,
    )
    runs_tool = run.tools > 0 and (look.uses_host or look.latest_job > run.jobs_from)
    if run.state == "waiting":
        return _working(run) if runs_tool or (run.new_screens >= _STEADY and not run.is_answered) else run
    if run.state == "failed":
        return run
    if run.calls or runs_tool or look.is_held or _shows_work(run, look, before.is_echoing):
        return replace(run, quiet=0)
    if run.quiet < (_SETTLED if run.is_answered and look.reads_keys else _PATIENCE):
        return run
    return _refused(run) if run.refusals else replace(run, state="waiting", was_addressed=False)


def _shows_work(run: Run, look: Looked, is_echoing: bool) -> bool:
    if look.is_blank or not run.converses:  # it has not asked the user for anything
        return True
    if run.tools:
        is_preparing = look.cpu > _BUSY_CPU and (run.since_answer or 0) < _PREPARING
        return is_preparing or (look.has_moved and not is_echoing)
    if run.is_answered and (run.since_answer or 0) > _WINDING_DOWN:
        return False
    return run.new_screens > 0 or look.cpu > _BUSY_CPU
