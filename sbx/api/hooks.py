"""The user's own programs, which run on the host when something happens to a sandbox."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from sbx import events
from sbx.errors import AlreadyExistsError, SbxError, UsageError
from sbx.state import files, paths
from sbx.supervisor import host_hooks


class HookInfo(msgspec.Struct):
    event: str
    state: Literal["none", "ready", "refused"]
    path: Path
    runs: str


def list_all() -> list[HookInfo]:
    found = [
        HookInfo(event, "none", host_hooks.hook_path(event), when)
        for event, when in host_hooks.EVENTS.items()
    ]
    for hook in (each for each in found if os.path.lexists(each.path)):
        try:
            host_hooks.vetted_environment(hook.path)
            hook.state = "ready"
        except SbxError as error:
            hook.state = "refused"
            events.warn(error)
    for warning in host_hooks.misnamed_hooks():
        events.warn(warning)
    return found


def add_example(event: str) -> Path:
    if event not in host_hooks.EVENTS:
        raise UsageError(f"there is no event {event!r}", f"there are: {', '.join(host_hooks.EVENTS)}")
    path = host_hooks.hook_path(event)
    if os.path.lexists(path):
        raise AlreadyExistsError(f"{path} already exists", "edit it, or move it away")
    paths.private(path.parent)
    files.write_atomic(path, (paths.shipped("hooks") / event).read_bytes(), 0o700)
    return path
