"""Looking at sandboxes. Only `end_run` asks a supervisor; the rest cannot hang or start anything."""

import json
from typing import Any, Literal

import msgspec

from sbx.base import events, files
from sbx.base.errors import SbxError
from sbx.base.values import Mode
from sbx.images import store as images
from sbx.programs.activity import Activity, current
from sbx.project import applied
from sbx.sandbox import remotes, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded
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


def _outdated(sandbox: SandboxRecord) -> str | None:
    try:
        if not (days := images.Image(sandbox.folder / "image").manifest.days_if_old):
            return None
    except FileNotFoundError:
        return None
    is_default = sandbox.image == images.DEFAULT
    latest = images.default_image() if is_default else images.Image(images.name_link(sandbox.image).resolve())
    steps = []
    if not latest.is_complete or latest.manifest.days_if_old:
        steps.append("`sbx image update`")
        if not is_default:
            steps.append(f"`sbx image build {sandbox.image}`")
    steps.append(f"`sbx upgrade {sandbox.name}`")
    return f'the kernel and system of "{sandbox.name}" are {days} days old: {", then ".join(steps)}'


def info_of(sandbox: SandboxRecord) -> SandboxInfo:
    state: status.State | Literal["damaged"]
    try:
        machine = Machine.of(sandbox)
        state = known = status.state_of(sandbox, machine)
        reason = status.reason_for(sandbox, machine, known)
    except SbxError as error:
        state, reason = "damaged", error.message
    try:
        waiting = [] if state == "damaged" else applied.pending(sandbox, state)
        outdated = _outdated(sandbox)
    except SbxError as error:
        waiting, outdated = [error.message], None
    shared = {key: getattr(sandbox, key) for key in SandboxInfo.__struct_fields__ if hasattr(sandbox, key)}
    if remotes.client_project.get() and (source := remotes.origin_of(sandbox.project)):
        shared["project"] = source.path
    return SandboxInfo(
        outdated=outdated,
        pending=waiting,
        state=state,
        reason=reason,
        memory_used=status.memory_used(sandbox) if state in ("running", "paused") else 0,
        disk_used=files.own_size([sandbox.folder]),
        **shared,
    )


@forwarded("listing.names", cluster="names")
def names() -> list[str]:
    return [each.name for each in store.sandboxes()]


@forwarded("listing.list_all", via="list_sandboxes", cluster="list")
def list_all() -> list[SandboxInfo]:
    known, unreadable = store.scan()
    for error in unreadable.values():
        events.warn(error)
    for each in known:
        if store.is_interrupted_fork(each):
            events.warn(f'the fork "{each.name}" was interrupted; `sbx prune` frees its space')
    return [info_of(each) for each in sorted(known, key=lambda each: each.name) if each.created is not None]


@forwarded("listing.info")
def info(name: str | None) -> SandboxInfo:
    return info_of(store.require(name))


@forwarded("listing.activity")
def activity(name: str | None) -> Activity:
    """Whether its agent is working, waiting for the user, done or failed."""
    return current(store.require(name))


@forwarded("listing.inspect", via="inspect_sandbox")
def inspect(name: str | None) -> dict[str, Any]:
    """Everything that is stored about it, as JSON values."""
    from sbx.lifecycle.steps import STEPS
    from sbx.vm import snapshots

    sandbox = store.require(name)
    found = msgspec.structs.asdict(info_of(sandbox))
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


@forwarded("listing.overview", via="overview")
def overview(name: str | None) -> list[str]:
    """What it can see, reach and use, in sentences."""
    from sbx.lifecycle.steps import STEPS

    sandbox = store.require(name)
    return [line for step in STEPS for line in step.overview(sandbox)]


@forwarded("listing.end_run", via="with_records")
def end_run(name: str | None, since: float) -> list[str]:
    """The summary of a run that began then, in sentences. Its changes to files are recorded."""
    from sbx.programs import summary

    return summary.of_finished_run(store.require(name), since)
