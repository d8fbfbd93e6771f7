"""`snapshot`, `suspend` and `resume`."""

import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sbx.cli import flags, output
from sbx.cli.common import Json, Name
from sbx.config.units import show_duration, show_size
from sbx.control import client, messages
from sbx.control.status import state_of
from sbx.errors import SbxError
from sbx.state import store, usage
from sbx.state.sandbox import Sandbox
from sbx.vm import snapshots
from sbx.vm.records import Machine
from sbx.vm.snapshots import Snapshot


class _CreateByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lead = 2 if args[:1] in (["-n"], ["--name"]) else int(bool(args) and args[0].startswith("--name="))
        if args[lead : lead + 1] and args[lead] in self.commands:
            args = [args[lead], *args[:lead], *args[lead + 1 :]]
        elif args[:1] not in (["-h"], ["--help"]):
            args = ["create", *args]
        return super().parse_args(ctx, args)


app = typer.Typer()
group = typer.Typer(
    cls=_CreateByDefault,
    help="Save memory and disk, and keep running. `sbx snapshot LABEL` is short for `snapshot create LABEL`.",
    epilog="Example: sbx snapshot before-upgrade",
)
app.add_typer(group, name="snapshot")


def snapshot_labels(context: typer.Context, incomplete: str) -> list[str]:
    sandbox = store.lookup(context.params.get("name"))
    found = snapshots.scan(sandbox)[0] if sandbox else []
    return [each.label for each in found if each.label and each.label.startswith(incomplete)]


def _say_scope(sandbox: Sandbox, verb: str) -> None:
    if sandbox.shares_folders:
        shared = sandbox.project if sandbox.workspace == "mount" else "the shared folders"
        output.notice(f"The host's files in {shared} are outside the snapshot, and {verb}.")


def _described(sandbox: Sandbox) -> list[dict[str, Any]]:
    found, unreadable = snapshots.scan(sandbox)
    for error in unreadable.values():
        output.warn(f"{error.message}; {error.hint}")
    labels, head = {each.id: each.label for each in found}, Machine.of(sandbox).head
    return [
        {
            "id": each.id,
            "label": each.label,
            "parent": labels.get(each.parent or ""),
            "scope": each.scope,
            "size": _size(sandbox, each),
            "created": each.created,
            "current": each.id == head,
        }
        for each in found
        if each.label
    ]


def _size(sandbox: Sandbox, snapshot: Snapshot) -> int:
    """Its memory, and what was written to the disk since the snapshot before."""
    folder = snapshots.folder_of(sandbox, snapshot.id)
    return usage.total([folder / snapshots.MEMORY, folder / snapshot.layers[-1]])


@group.command(epilog="Example: sbx snapshot create before-upgrade")
def create(
    label: Annotated[str | None, typer.Argument(metavar="[LABEL]", help="The default is snap-N.")] = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Save memory and disk, and keep running. Of a stopped sandbox, save the disk."""
    sandbox = store.require(name)
    label = None if label is None else snapshots.checked_label(label)
    made = client.start_and_send(sandbox, messages.TakeSnapshot(label))
    saved = next(each for each in _described(sandbox) if each["id"] == made.id)
    output.notice(f"Saved {saved['scope'].replace('+', ' and ')} ({show_size(saved['size'])}).")
    _say_scope(sandbox, "going back will not change them")
    return output.as_json(saved) if as_json else output.result(saved["label"])


def _tree(
    found: list[dict[str, Any]], parent: str | None, lead: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A line of descent stays in one column, and only branches are indented."""
    waiting = [each for each in found if each["parent"] == parent]
    while waiting:
        *branches, trunk = waiting
        for branch in branches:
            yield f"{lead}├─{branch['label']}", branch
            yield from _tree(found, branch["label"], f"{lead}│ ")
        yield f"{lead}{trunk['label']}", trunk
        waiting = [each for each in found if each["parent"] == trunk["label"] and each is not trunk]


@group.command("ls", epilog="Example: sbx snapshot ls")
def ls(name: Name = None, as_json: Json = False) -> None:
    """Draw the tree of snapshots. A star marks the one that the present state descends from."""
    found = _described(store.require(name))
    if as_json:
        return output.as_json(found)
    if not found:
        return output.notice("There are no snapshots. `sbx snapshot` takes one.")
    rows = (
        (
            drawn + " *" * each["current"],
            each["scope"],
            show_size(each["size"]),
            each["parent"],
            show_duration(time.time() - each["created"]),
        )
        for drawn, each in _tree(found, None)
    )
    return output.table(("LABEL", "SCOPE", "SIZE", "PARENT", "AGE"), rows)


@group.command("rm", epilog="Example: sbx snapshot rm snap-1 snap-2")
def rm(
    labels: Annotated[list[str], typer.Argument(metavar="LABEL...", autocompletion=snapshot_labels)],
    name: Name = None,
) -> None:
    """Remove snapshots. Later ones, and forks, are not harmed."""
    sandbox = store.require(name)
    for label in labels:
        client.start_and_send(sandbox, messages.RemoveSnapshot(label))


@app.command(epilog="Example: sbx suspend")
def suspend(name: Name = None) -> None:
    """Save the running sandbox and free its memory. Any command wakes it."""
    sandbox = store.require(name)
    if state_of(sandbox) == "stopped":
        raise SbxError(f'sandbox "{sandbox.name}" is stopped, so there is nothing to suspend', "sbx start")
    client.start_and_send(sandbox, messages.Suspend())


@app.command(epilog="Example: sbx resume before-upgrade")
def resume(
    label: Annotated[str | None, typer.Argument(metavar="[LABEL]", autocompletion=snapshot_labels)] = None,
    name: Name = None,
    yes: flags.NeedlessYes = False,
) -> None:
    """Continue a suspended sandbox, or go back to a snapshot. The present state is kept as one first."""
    sandbox = store.require(name)
    if label is None:
        if state_of(sandbox) == "stopped":
            output.notice(f'Sandbox "{sandbox.name}" has no saved memory, so it boots.')
        client.start_and_send(sandbox, messages.Start())
        return
    from sbx.cli.records import not_undone_lines

    target, _ = client.start_and_send(sandbox, messages.RestoreSnapshot(label))
    _say_scope(sandbox, "are as you left them")
    for line in not_undone_lines(sandbox.id, target.id):
        output.notice(line)
