"""`ls` and `inspect`."""

import time
from typing import Annotated, Any

import typer

from sbx import api
from sbx.cli import output
from sbx.cli.flags import Json, Name

app = typer.Typer()


def _of(used: int, size: int) -> str:
    return f"{api.show_size(used) if used else '-'} / {api.show_size(size)}"


@app.command(epilog="Example: sbx ls --json")
def ls(
    trash: Annotated[bool, typer.Option("--trash", help="List the removed ones that can come back.")] = False,
    as_json: Json = False,
) -> None:
    """List all sandboxes."""
    if trash:
        _list_trash(as_json)
        return
    found = api.sandboxes.list_all()
    if as_json:
        output.as_json(found)
    elif not found:
        output.notice("There are no sandboxes. `sbx run claude` makes one.")
    else:
        rows = (
            (
                each.name,
                each.state,
                each.agent,
                each.workspace,
                _of(each.memory_used, each.memory),
                _of(each.disk_used, each.disk),
                each.project,
            )
            for each in found
        )
        output.table(("NAME", "STATE", "AGENT", "WORKSPACE", "MEMORY", "DISK", "PROJECT"), rows)
        for each in found:
            if each.reason and each.state != "suspended":
                output.notice(f"{each.name} is {each.state}: {each.reason}")
            for line in filter(None, [*each.pending, each.outdated]):
                output.warn(line)


def _list_trash(as_json: bool) -> None:
    found = api.trash.list_all()
    if as_json:
        output.as_json(found)
    elif not found:
        output.notice("The trash is empty.")
    else:
        rows = (
            (each.name, each.id, output.age(each.removed), api.show_size(each.size), each.project)
            for each in found
        )
        output.table(("NAME", "ID", "AGE", "SIZE", "PROJECT"), rows)


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(
            f"{key}={_in_words(each)}" for key, each in value.items() if each not in (None, [], {})
        )
    return ", ".join(map(_in_words, value)) if isinstance(value, list) else str(value)


@app.command(epilog="Example: sbx inspect shop --json")
def inspect(
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Show all about a sandbox: its state and size, and what it can see, reach and use."""
    found = api.sandboxes.inspect(name)
    if as_json:
        output.as_json(found)
        return
    for key in ("memory", "disk"):
        found[key] = _of(found.pop(f"{key}_used"), found[key])
    found["created"] = time.strftime("%Y-%m-%d %H:%M", time.localtime(found["created"]))
    for key, value in found.items():
        listed = isinstance(value, list) and any(isinstance(each, dict) for each in value)
        for line in map(_in_words, value if listed else [value] if value not in (None, [], {}) else []):
            output.result(f"{key.replace('_', ' '):<14} {api.one_line(line)}")
            key = ""
