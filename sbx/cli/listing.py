"""`ls` and `inspect`. Neither asks a supervisor, so neither can hang, and neither wakes a sandbox."""

from typing import Annotated, Any

import typer

from sbx.cli import output
from sbx.cli.common import Json, Name, sandbox_names
from sbx.config.units import show_size
from sbx.control import status
from sbx.errors import SbxError
from sbx.state import store, usage
from sbx.state.sandbox import Sandbox
from sbx.vm.records import Machine

app = typer.Typer()

_RECORDED = ("project", "workspace", "agent", "image", "cpus", "memory", "disk", "created", "parent")


def summary(sandbox: Sandbox) -> dict[str, Any]:
    state: str
    try:
        machine = Machine.of(sandbox)
        state = known = status.state_of(sandbox, machine)
        reason = status.reason_for(sandbox, machine, known)
    except SbxError as error:
        state, reason = "damaged", error.message
    return {
        "id": sandbox.id,
        "name": sandbox.name,
        "state": state,
        "reason": reason,
        **{key: getattr(sandbox, key) for key in _RECORDED},
        "memory_used": status.memory_used(sandbox) if state in ("running", "paused") else 0,
        "disk_used": usage.own([sandbox.folder]),
    }


def _of(used: int, size: int) -> str:
    return f"{show_size(used) if used else '-'} / {show_size(size)}"


@app.command(epilog="Example: sbx ls --json")
def ls(as_json: Json = False) -> None:
    """List all sandboxes."""
    known, unreadable = store.scan()
    found = [summary(each) for each in sorted(known, key=lambda each: each.name) if each.created is not None]
    for error in unreadable.values():
        output.warn(f"{error.message}; {error.hint}")
    if as_json:
        output.as_json(found)
    elif not found:
        output.notice("There are no sandboxes. `sbx run claude` makes one.")
    else:
        rows = (
            (
                *(each[key] for key in ("name", "state", "agent", "workspace")),
                _of(each["memory_used"], each["memory"]),
                _of(each["disk_used"], each["disk"]),
                each["project"],
            )
            for each in found
        )
        output.table(("NAME", "STATE", "AGENT", "WORKSPACE", "MEMORY", "DISK", "PROJECT"), rows)
        for each in found:
            if each["reason"] and each["state"] != "suspended":
                output.notice(f"{each['name']} is {each['state']}: {each['reason']}")


def _details(sandbox: Sandbox) -> dict[str, Any]:
    from sbx.cli.setup.steps import STEPS
    from sbx.vm import snapshots

    found = summary(sandbox) | {
        key: getattr(sandbox, key) for key in ("mounts", "hide", "git", "auth", "max_lifetime")
    }
    found |= {"env": sorted(sandbox.env), "folder": str(sandbox.folder)}
    if found["state"] != "damaged":
        machine = Machine.of(sandbox)
        found |= {"generation": machine.generation, "accel": machine.hardware and machine.hardware.accel}
    found["snapshots"] = [each.label for each in snapshots.scan(sandbox)[0] if each.label]
    for step in STEPS:
        try:
            found |= step.describe(sandbox)
        except SbxError as error:
            output.warn(f"{error.message}; {error.hint}")
    return found


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(
            f"{key}={_in_words(each)}" for key, each in value.items() if each not in (None, [], {})
        )
    return ", ".join(map(_in_words, value)) if isinstance(value, list) else str(value)


@app.command(epilog="Example: sbx inspect shop --json")
def inspect(
    which: Annotated[str | None, typer.Argument(metavar="[NAME]", autocompletion=sandbox_names)] = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Show all about a sandbox: its state and size, and what it can see, reach and use."""
    import time

    import msgspec

    from sbx.text import one_line

    found = msgspec.to_builtins(_details(store.require(which or name)), enc_hook=str)
    if as_json:
        return output.as_json(found)
    for key in ("memory", "disk"):
        found[key] = _of(found.pop(f"{key}_used"), found[key])
    found["created"] = time.strftime("%Y-%m-%d %H:%M", time.localtime(found["created"]))
    for key, value in found.items():
        listed = isinstance(value, list) and any(isinstance(each, dict) for each in value)
        for line in map(_in_words, value if listed else [value] if value not in (None, [], {}) else []):
            output.result(f"{key.replace('_', ' '):<14} {one_line(line)}")
            key = ""
    return None
