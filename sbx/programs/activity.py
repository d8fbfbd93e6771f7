"""What a sandbox's agent is doing, as its supervisor last stored it."""

from typing import ClassVar, Literal

import msgspec

from sbx.base.files import SandboxDocument
from sbx.sandbox.record import SandboxRecord
from sbx.vm import status
from sbx.vm.records import Machine

State = Literal["working", "waiting", "done", "failed"]


class Activity(msgspec.Struct, kw_only=True):
    # None if no agent has run, or if the user has stopped it. "waiting" is for the user.
    state: State | None = None
    # When that state began.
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
    # Whether its agent was still running.
    is_running: bool = False


def current(sandbox: SandboxRecord) -> Activity:
    """The supervisor may have died with the machine, and then has stored nothing about that."""
    stored, machine = StoredActivity.of(sandbox), Machine.of(sandbox)
    if stored.is_running and status.state_of(sandbox, machine) == "stopped":
        return msgspec.structs.replace(stored.activity, state="failed", reason="its machine ended")
    return stored.activity
