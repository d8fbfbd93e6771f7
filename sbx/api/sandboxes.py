"""Looking at sandboxes. Only `end_run` asks a supervisor; the rest cannot hang or start anything."""

import json
from typing import Any

import msgspec

from sbx import events
from sbx.control.routing import forwarded
from sbx.errors import SbxError
from sbx.provision import listing
from sbx.provision.listing import SandboxInfo
from sbx.state import store
from sbx.vm.records import Machine

__all__ = ["SandboxInfo"]


@forwarded("sandboxes.names", cluster="names")
def names() -> list[str]:
    return [each.name for each in store.sandboxes()]


@forwarded("sandboxes.list_all", via="list_sandboxes", cluster="list")
def list_all() -> list[SandboxInfo]:
    known, unreadable = store.scan()
    for error in unreadable.values():
        events.warn(error)
    for each in known:
        if store.is_interrupted_fork(each):
            events.warn(f'the fork "{each.name}" was interrupted; `sbx prune` frees its space')
    return [
        listing.info(each) for each in sorted(known, key=lambda each: each.name) if each.created is not None
    ]


@forwarded("sandboxes.info")
def info(name: str | None) -> SandboxInfo:
    return listing.info(store.require(name))


@forwarded("sandboxes.inspect", via="inspect_sandbox")
def inspect(name: str | None) -> dict[str, Any]:
    """Everything that is stored about it, as JSON values."""
    from sbx.provision.steps import STEPS
    from sbx.vm import snapshots

    sandbox = store.require(name)
    found = msgspec.structs.asdict(listing.info(sandbox))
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


@forwarded("sandboxes.overview", via="overview")
def overview(name: str | None) -> list[str]:
    """What it can see, reach and use, in sentences."""
    from sbx.provision.steps import STEPS

    sandbox = store.require(name)
    return [line for step in STEPS for line in step.overview(sandbox)]


@forwarded("sandboxes.end_run", via="with_records")
def end_run(name: str | None, since: float) -> list[str]:
    """The account of a run that began then, in sentences. Its changes to files are recorded."""
    from sbx.provision import account

    return account.conclude(store.require(name), since)
