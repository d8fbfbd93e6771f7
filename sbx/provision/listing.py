"""How a sandbox stands, from its files alone."""

from typing import Literal

import msgspec

from sbx.errors import SbxError
from sbx.provision import images, pending
from sbx.state import origin, usage
from sbx.state.sandbox import Mode, SandboxRecord
from sbx.vm import status
from sbx.vm.records import Machine


class SandboxInfo(msgspec.Struct, kw_only=True):
    id: str
    name: str
    state: status.State | Literal["damaged"]
    # Why it is not running, unless the user asked for that.
    reason: str | None
    project: str
    workspace: Mode
    agent: str | None
    image: str
    cpus: int
    memory: int
    disk: int
    created: float
    parent: str | None
    memory_used: int
    disk_used: int
    # What was asked of it and is not in force yet, in sentences.
    pending: list[str]
    # A sentence with the remedy, if its image is old.
    outdated: str | None


def info(sandbox: SandboxRecord) -> SandboxInfo:
    state: status.State | Literal["damaged"]
    try:
        machine = Machine.of(sandbox)
        state = known = status.state_of(sandbox, machine)
        reason = status.reason_for(sandbox, machine, known)
    except SbxError as error:
        state, reason = "damaged", error.message
    try:
        waiting = [] if state == "damaged" else pending.of(sandbox, state)
        outdated = images.advice(sandbox)
    except SbxError as error:
        waiting, outdated = [error.message], None
    shared = {key: getattr(sandbox, key) for key in SandboxInfo.__struct_fields__ if hasattr(sandbox, key)}
    if origin.project.get() and (source := origin.of(sandbox.project)):
        shared["project"] = source.path
    return SandboxInfo(
        outdated=outdated,
        pending=waiting,
        state=state,
        reason=reason,
        memory_used=status.memory_used(sandbox) if state in ("running", "paused") else 0,
        disk_used=usage.own([sandbox.folder]),
        **shared,
    )
