"""`ls` and `inspect`."""

from typing import Annotated, Any

import typer

from sbx import api
from sbx.base.text import one_line
from sbx.base.values import Flag, show_duration, show_size
from sbx.cli import output
from sbx.cli.flags import Json, Name, Only

app = typer.Typer()

_LABELS = {
    "id": "ID",
    "cpus": "CPUs",
    "hide": "Hidden files",
    "include": "Also synced",
    "auth": "Sign-in",
    "env": "Variables",
    "folder": "Stored in",
    "accel": "Accelerator",
    "shared": "Shared folders",
    "mcp": "MCP servers",
    "setup": "Set-up commands",
    "start": "Start commands",
}
_GRANT_LABELS = {"ask_tools": "tools that need approval", "pins": "accepted tools"}


@app.command(epilog="Example: sbx ls --json")
def ls(
    name: Only = None,
    trash: Annotated[bool, Flag("List the sandboxes in the trash.")] = False,
    as_json: Json = False,
) -> None:
    """List sandboxes."""
    if trash:
        output.listing(
            [each for each in api.storage.list_trash() if name in (None, each.name, each.id)],
            as_json,
            ("NAME", "ID", "AGE", "SIZE", "PROJECT"),
            lambda each: (each.name, each.id, output.age(each.removed), show_size(each.size), each.project),
            f'The trash has no sandbox "{name}".' if name else "The trash is empty.",
        )
        return
    found = [api.listing.info(name)] if name else api.listing.list_all()
    headings = ("NAME", "STATE", "AGENT", "WORKSPACE", "MEMORY", "DISK", "PROJECT")
    output.listing(found, as_json, headings, _row, "There are no sandboxes. `sbx run claude` makes one.")
    for each in () if as_json else found:
        if each.reason and each.state != "suspended":
            output.notice(f"{each.name} is {each.state}: {each.reason}")
        for line in filter(None, [*each.pending, each.outdated]):
            output.warn(line)


def _row(each: "api.listing.SandboxInfo") -> tuple[object, ...]:
    amounts = (each.memory_used, each.memory), (each.disk_used, each.disk)
    memory, disk = (f"{show_size(used) if used else '-'} / {show_size(size)}" for used, size in amounts)
    return each.name, each.state, each.agent, each.workspace, memory, disk, each.project


def _outline(value: Any) -> list[str]:
    """A line for each item, with the parts of an item indented below it. What is empty or off is left out."""
    if isinstance(value, list):
        return [line for each in value for line in _outline(each)]
    if not isinstance(value, dict):
        return [] if value is None or value is False else ["yes" if value is True else str(value)]
    lines = []
    for key, each in value.items():
        label, parts = key.replace("_", " "), _outline(each)
        if sum(map(len, parts)) > 50:
            lines += [f"{label}:", *(f"  {part}" for part in parts)]
        elif parts:
            lines.append(f"{label}: {', '.join(parts)}")
    return lines


def _titled(title: str, parts: dict[str, Any]) -> list[str]:
    return [title, *(f"  {line}" for line in _outline(parts))]


def _for_people(found: dict[str, Any]) -> dict[str, Any]:
    for key in ("memory", "disk"):
        used, size = found.pop(f"{key}_used"), show_size(found[key])
        found[key] = f"{size}, of which {show_size(used)} is used" if used else size
    found["created"] = output.moment(found["created"])
    found["max_lifetime"] = found["max_lifetime"] and show_duration(found["max_lifetime"])
    found["mounts"] = [
        f"{each['host']} at {each['guest']}" + (", read-only" if each.get("read_only") else "")
        for each in found["mounts"]
    ]
    found["agents"] = [_titled(each.pop("name"), each) for each in found.get("agents", [])]
    found["mcp"] = [
        _titled(server, {_GRANT_LABELS.get(key, key): value for key, value in grant.items()})
        for server, grant in found.get("mcp", {}).items()
    ]
    return found


@app.command(epilog="Example: sbx inspect shop --json")
def inspect(
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Show a sandbox's state, size, files and permissions."""
    found = api.listing.inspect(name)
    if as_json:
        output.as_json(found)
        return
    for key, value in _for_people(found).items():
        label = _LABELS.get(key, key.replace("_", " ").capitalize())
        for line in _outline(value):
            indent = line[: len(line) - len(line.lstrip(" "))]
            output.result(f"{label:<15} {indent}{one_line(line.lstrip(' '))}")
            label = ""
