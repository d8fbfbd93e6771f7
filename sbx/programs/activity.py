"""What a sandbox's agent is doing, as its supervisor last stored it."""

from typing import ClassVar

import msgspec

from sbx.base.files import SandboxDocument
from sbx.programs.states import Ended, Run, State
from sbx.sandbox.record import SandboxRecord
from sbx.vm import status
from sbx.vm.records import Machine


class Activity(msgspec.Struct, kw_only=True):
    # None if no agent has run, or if the user has stopped it. "waiting" is for the user.
    state: State | None = None
    # When that state began. None if no supervisor saw that.
    since: float | None = None
    # Why, in sbx's own words, where the state does not say it all.
    reason: str | None = None
    agent: str | None = None
    # Up to three lines of the agent's screen. The guest wrote them. They hold no control character but "\n".
    last_output: str = ""
    # Of the sandbox's whole life.
    tokens: int = 0
    denials: int = 0


class StoredActivity(SandboxDocument, kw_only=True):
    NAME: ClassVar[str] = "activity.json"

    activity: Activity = msgspec.field(default_factory=Activity)
    # While its agent runs: that program's id, and what the next supervisor goes on from.
    session: str | None = None
    run: Run | None = None


def ending_of(machine: Machine) -> Ended:
    """For an agent whose machine has stopped under it, or is stopping."""
    is_wanted = not machine.stop_reason and (machine.stopping or not machine.current)
    return Ended(None) if is_wanted else Ended("failed", "its machine ended")


def current(sandbox: SandboxRecord) -> Activity:
    """The supervisor may have died with the machine, and then has stored nothing about that."""
    stored, machine = StoredActivity.of(sandbox), Machine.of(sandbox)
    found, state = stored.activity, status.state_of(sandbox, machine)
    if stored.run and state == "stopped":
        found.since, (found.state, found.reason) = None, ending_of(machine)
    elif found.state == "working" and state == "suspended":
        found.since, found.state, found.reason = None, "waiting", "it was suspended at work"
    return found
