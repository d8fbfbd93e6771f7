"""`snapshot`, `suspend` and `resume`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sbx import api
from sbx.api.snapshots import SnapshotInfo
from sbx.cli import flags, names, naming, output, records
from sbx.cli.flags import Json, Name


class _CreateByDefault(TyperGroup):
    DEFAULT = "create"

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lead = 2 if args[:1] in (["-n"], ["--name"]) else int(bool(args) and args[0].startswith("--name="))
        if args[lead : lead + 1] and args[lead] in self.commands:
            args = [args[lead], *args[:lead], *args[lead + 1 :]]
        elif args[:1] not in (["-h"], ["--help"]):
            args = [self.DEFAULT, *args]
        return super().parse_args(ctx, args)


app = typer.Typer()
group = typer.Typer(
    cls=_CreateByDefault,
    help="Save a sandbox's state, to go back to later. `sbx snapshot LABEL` takes a snapshot.",
    epilog="Example: sbx snapshot before-upgrade",
)
app.add_typer(group, name="snapshot")


@group.command(epilog="Example: sbx snapshot create before-upgrade")
def create(
    label: Annotated[
        str | None, typer.Argument(metavar="LABEL", help="A name for the snapshot. Default: snap-N.")
    ] = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Save a sandbox's memory and disk while it keeps running. A stopped one has only its disk saved."""
    saved = api.snapshots.take(name, label)
    output.notice(f"Saved {saved.scope.replace('+', ' and ')} ({api.show_size(saved.size)}).")
    return output.as_json(saved) if as_json else output.result(saved.label)


def _tree(
    found: list[SnapshotInfo], parent: str | None, lead: str = ""
) -> Iterator[tuple[str, SnapshotInfo]]:
    """A line of descent stays in one column, and only branches are indented."""
    waiting = [each for each in found if each.parent == parent]
    while waiting:
        *branches, trunk = waiting
        for branch in branches:
            yield f"{lead}├─{branch.label}", branch
            yield from _tree(found, branch.label, f"{lead}│ ")
        yield f"{lead}{trunk.label}", trunk
        waiting = [each for each in found if each.parent == trunk.label and each is not trunk]


@group.command("ls", epilog="Example: sbx snapshot ls")
def ls(
    name: Name = None,
    trash: Annotated[bool, typer.Option("--trash", help="List the snapshots in the trash.")] = False,
    as_json: Json = False,
) -> None:
    """List the snapshots as a tree. A star marks the one that the current state comes from."""
    if trash:
        return _list_trash(name, as_json)
    found = api.snapshots.list_all(name)
    if as_json:
        return output.as_json(found)
    if not found:
        return output.notice("There are no snapshots. `sbx snapshot` takes one.")
    rows = (
        (
            drawn + " *" * each.current,
            each.scope,
            api.show_size(each.size),
            each.parent,
            output.age(each.created),
        )
        for drawn, each in _tree(found, None)
    )
    return output.table(("LABEL", "SCOPE", "SIZE", "PARENT", "AGE"), rows)


def _list_trash(name: str | None, as_json: bool) -> None:
    found = api.snapshots.list_removed(name)
    if as_json:
        return output.as_json(found)
    if not found:
        return output.notice("The trash holds no snapshot of this sandbox.")
    rows = ((each.label, each.id, output.age(each.removed), api.show_size(each.size)) for each in found)
    return output.table(("LABEL", "ID", "AGE", "SIZE"), rows)


@group.command("rm", epilog="Example: sbx snapshot rm snap-1 snap-2")
def rm(
    labels: Annotated[
        list[str], typer.Argument(metavar="LABEL", help="The snapshots.", autocompletion=names.snapshots)
    ],
    name: Name = None,
    purge: Annotated[
        bool, typer.Option("--purge", help="Delete for good, also if already in the trash.")
    ] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Bring them back from the trash.")] = False,
) -> None:
    """Move snapshots to the trash. Later snapshots and forks keep working."""
    if undo and purge:
        raise api.UsageError("--undo cannot be combined with --purge", "give one of them")
    for label in dict.fromkeys(labels):
        if undo:
            output.result(api.snapshots.undo_removal(name, label))
        elif api.snapshots.remove(name, label, purge=purge):
            which = f" -n {name}" if name else ""
            output.notice(
                f'"{label}" is in the trash. `sbx snapshot rm --undo {label}{which}` brings it back.'
            )


@app.command(epilog="Example: sbx suspend")
def suspend(name: Name = None) -> None:
    """Pause a sandbox to disk, and free its memory. The next command that needs it resumes it."""
    api.lifecycle.suspend(name)


@app.command(epilog="Example: sbx resume before-upgrade")
def resume(
    words: Annotated[
        flags.Many,
        typer.Argument(
            metavar="[NAME] [LABEL]",
            help="The sandbox, and the snapshot to go back to.",
            autocompletion=names.snapshots,
        ),
    ] = None,
    name: Name = None,
) -> None:
    """Continue a suspended sandbox, or go back to a snapshot.

    Before going back, sbx saves the current state as a snapshot.
    """
    name, label = naming.split(words, name, lambda word: word in api.snapshots.labels(name))
    if label is None:
        api.lifecycle.resume(name)
    elif effects := api.snapshots.restore(name, label):
        output.notice("Going back did not undo what the sandbox had sent out since:")
        for line in records.effect_lines(effects):
            output.notice(f"  {api.one_line(line)}")
