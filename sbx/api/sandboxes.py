"""Looking at sandboxes. Only `end_run` asks a supervisor; the rest cannot hang or start anything."""

import json
from typing import Any, Literal

import msgspec

from sbx import events
from sbx.control import status
from sbx.errors import SbxError
from sbx.provision import images, pending
from sbx.state import store, usage
from sbx.state.sandbox import Mode, SandboxRecord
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


def names() -> list[str]:
    return [each.name for each in store.sandboxes()]


def list_all() -> list[SandboxInfo]:
    known, unreadable = store.scan()
    for error in unreadable.values():
        events.warn(error)
    for each in known:
        if store.is_interrupted_fork(each):
            events.warn(f'the fork "{each.name}" was interrupted; `sbx prune` frees its space')
    return [_info(each) for each in sorted(known, key=lambda each: each.name) if each.created is not None]


def info(name: str | None) -> SandboxInfo:
    return _info(store.require(name))


def _info(sandbox: SandboxRecord) -> SandboxInfo:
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
    return SandboxInfo(
        outdated=outdated,
        pending=waiting,
        state=state,
        reason=reason,
        memory_used=status.memory_used(sandbox) if state in ("running", "paused") else 0,
        disk_used=usage.own([sandbox.folder]),
        **{key: getattr(sandbox, key) for key in SandboxInfo.__struct_fields__ if hasattr(sandbox, key)},
    )


def inspect(name: str | None) -> dict[str, Any]:
    """Everything that is stored about it, as JSON values."""
    from sbx.provision.steps import STEPS
    from sbx.vm import snapshots

    sandbox = store.require(name)
    found = msgspec.structs.asdict(_info(sandbox))
    found |= {key: getattr(sandbox, key) for key in ("mounts", "hide", "git", "auth", "max_lifetime")}
    found |= {"env": sorted(sandbox.env), "folder": str(sandbox.folder)}
    if found["state"] != "damaged":
        machine = Machine.of(sandbox)
        found |= {"generation": machine.generation, "accel": machine.hardware and machine.hardware.accel}
    found["snapshots"] = [each.label for each in snapshots.scan(sandbox)[0] if each.label]
    for step in STEPS:
        try:
            found |= step.describe(sandbox)
        except SbxError as error:
            events.warn(error)
    return dict(json.loads(json.dumps(msgspec.to_builtins(found, enc_hook=str))))  # with lists for tuples


def overview(name: str | None) -> list[str]:
    """What it can see, reach and use, in sentences."""
    from sbx.provision.steps import STEPS

    sandbox = store.require(name)
    return [line for step in STEPS for line in step.overview(sandbox)]


def end_run(name: str | None, since: float) -> list[str]:
    """The account of a run that began then, in sentences. Its changes to files are recorded."""
    from sbx.provision import account

    return account.conclude(store.require(name), since)
