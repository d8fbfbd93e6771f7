"""The commands that start, stop, change, copy, snapshot and remove sandboxes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sbx import api
from sbx.base.errors import NotFoundError, SbxError, UsageError
from sbx.base.text import one_line
from sbx.base.values import Flag, show_size
from sbx.cli import flags, log, output, run
from sbx.cli.flags import Json, Name, Word, Yes
from sbx.config.options import OPTION_FLAGS, Options
from sbx.vm.operations import SnapshotInfo

app = typer.Typer()

Sandboxes = Annotated[flags.Many, Word("NAME", "The sandboxes. Default: this project's.", "SANDBOX")]
_SIZE = flags.Fields({key: OPTION_FLAGS[key] for key in ("cpus", "memory", "disk")}, Options)
_SYSTEM = flags.Fields({key: OPTION_FLAGS[key] for key in ("image", "devcontainer", "from_")}, run.options_of)


def _each(sandboxes: flags.Many, name: str | None, act: Callable[[str | None], None]) -> int:
    """One that fails does not stop the others."""
    failed = False
    for each in dict.fromkeys(sandboxes) if sandboxes else [name]:
        try:
            act(each)
        except SbxError as error:
            output.error(error)
            failed = True
    return int(failed)


@app.command(epilog="Example: sbx start shop")
def start(sandboxes: Sandboxes = None, name: Name = None) -> int:
    """Start stopped or suspended sandboxes."""
    return _each(sandboxes, name, api.lifecycle.start)


@app.command(epilog="Example: sbx stop")
def stop(
    sandboxes: Sandboxes = None,
    name: Name = None,
    force: Annotated[bool, Flag("Cut the power, without asking the guest.", short="-f")] = False,
) -> int:
    """Shut sandboxes down. Their disks are kept, and their programs end."""
    return _each(sandboxes, name, lambda each: api.lifecycle.stop(each, force=force))


@app.command(epilog="Example: sbx restart")
def restart(sandboxes: Sandboxes = None, name: Name = None) -> int:
    """Shut sandboxes down and boot them again. Changed settings take effect."""
    return _each(sandboxes, name, api.lifecycle.restart)


@app.command(epilog="Example: sbx rm --force shop")
def rm(
    sandboxes: Sandboxes = None,
    name: Name = None,
    force: Annotated[bool, Flag("Do not ask, even if work would be lost.", short="-f")] = False,
    purge: Annotated[bool, Flag("Delete for good, also if it is already in the trash.")] = False,
    undo: Annotated[bool, Flag("Restore it from the trash, without its permissions.")] = False,
    yes: Yes = False,
) -> int:
    """Move sandboxes to the trash, with their disks and snapshots. Their audit trails stay."""
    if undo and purge:
        raise UsageError("--undo cannot be combined with --purge", "give one of them")

    def remove(which: str | None) -> None:
        try:
            sandbox_id, known_as = api.lifecycle.identify(which)
        except NotFoundError:
            trash = api.storage.list_trash() if purge else []
            if not (which and any(which in (each.name, each.id) for each in trash)):
                raise
            output.confirm(f'Delete "{which}" from the trash?', answered=force or yes)
            api.storage.purge(which)
            return
        if not (force or yes):
            if output.can_prompt() and (work := api.lifecycle.unsaved_work(sandbox_id)):
                output.warn(f"this would be lost: {work}")
            verb = "Delete" if purge else "Remove"
            output.confirm(f'{verb} sandbox "{known_as}", with its disk and snapshots?', answered=False)
        if api.lifecycle.remove(sandbox_id, force=force or not yes, purge=purge):
            output.notice(f'"{known_as}" is in the trash. `sbx rm --undo {known_as}` brings it back.')

    return _each(sandboxes, name, _undo if undo else remove)


def _undo(name: str | None) -> None:
    output.result(restored := api.storage.restore(name))
    output.notice(
        f'"{restored}" is back, without its secrets, MCP servers, ports, allow rules and included globs. '
        "`sbx trust` grants what sbx.toml asks for again, and `sbx run` grants the agent's key."
    )


@app.command(epilog="Example: sbx rename shop shop-old")
def rename(
    words: Annotated[list[str], Word("[NAME] NEWNAME", "The sandbox, and its new name.", "SANDBOX")],
    name: Name = None,
) -> None:
    """Give a sandbox another name. It keeps running."""
    if len(words) > 2:
        raise UsageError("there are more than two names", "sbx rename NAME NEWNAME")
    api.changes.rename(words[0] if words[1:] else name, words[-1])


@app.command(epilog="Example: cd ~/code/shop && sbx relocate shop")
def relocate(name: Name = None) -> None:
    """Tell a sandbox that its project was moved to the current folder."""
    if not name:
        raise UsageError("say which sandbox belongs here", "`sbx ls` lists them")
    api.changes.relocate(name)
    found = api.listing.info(name)
    output.notice(f'The project of "{found.name}" is now {one_line(found.project)}.')


@app.command(epilog="Example: sbx resize --memory 8G --disk 100G")
def resize(*, name: Name = None, size: Annotated[Options, _SIZE], yes: Yes = False) -> None:
    """Change a sandbox's size. The disk can grow while it runs. CPUs and memory need a restart."""
    if size == Options():
        raise UsageError("nothing to change", "give --cpus, --memory or --disk")
    output.confirming(partial(api.changes.resize, name, size), yes)


@app.command(epilog="Example: sbx image update && sbx upgrade")
def upgrade(
    *,
    name: Name = None,
    options: Annotated[Options, _SYSTEM],
    rebuild: Annotated[bool, Flag("Rebuild its container even if nothing changed.")] = False,
    yes: Yes = False,
) -> None:
    """Update a sandbox's image, agents and container.

    A snapshot is taken first. The sandbox keeps its home folder, workspace, Docker data and grants.
    """
    output.confirming(partial(api.changes.upgrade, name, options, rebuild=rebuild), yes)


@app.command(epilog="Example: sbx fork try-a try-b --from before-upgrade")
def fork(
    copies: Annotated[list[str], Word("NEWNAME", "A name for each copy.")],
    name: Name = None,
    label: Annotated[
        str | None, Flag("Copy a snapshot, not the present state.", "LABEL", name="--from")
    ] = None,
    inherit_grants: Annotated[bool, Flag("Give the copies all its rules, secrets and MCP grants.")] = False,
    share_memory: Annotated[
        bool, Flag("Share unchanged memory. Such copies cannot save their memory.")
    ] = False,
) -> int:
    """Make running copies of a sandbox. They get the key for the agent's model, and no other grant."""
    made = api.lifecycle.fork(
        name, copies, snapshot=label, inherit_grants=inherit_grants, share_memory=share_memory
    )
    for each in made:
        if each.error:
            output.error(each.error)
        else:
            output.result(each.name)
    return int(any(each.error for each in made))


class _CreateByDefault(TyperGroup):
    DEFAULT = "create"

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lead = 2 if args[:1] in (["-n"], ["--name"]) else int(bool(args) and args[0].startswith("--name="))
        if args[lead : lead + 1] and args[lead] in self.commands:
            args = [args[lead], *args[:lead], *args[lead + 1 :]]
        elif args[:1] not in (["-h"], ["--help"]):
            args = [self.DEFAULT, *args]
        return super().parse_args(ctx, args)


group = typer.Typer(
    cls=_CreateByDefault,
    help="Save a sandbox's state, to go back to later. `sbx snapshot LABEL` takes a snapshot.",
    epilog="Example: sbx snapshot before-upgrade",
)
app.add_typer(group, name="snapshot")


@group.command(epilog="Example: sbx snapshot create before-upgrade")
def create(
    label: Annotated[str | None, Word("LABEL", "A name for the snapshot. Default: snap-N.", "NEW")] = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Save a sandbox's memory and disk while it keeps running. A stopped one has only its disk saved."""
    saved = api.snapshots.take(name, label)
    output.notice(f"Saved {saved.scope.replace('+', ' and ')} ({show_size(saved.size)}).")
    return output.as_json(saved) if as_json else output.result(saved.label)


def _row(each: SnapshotInfo, lead: str) -> tuple[object, ...]:
    label = lead + each.label + (" *" if each.current else "")
    return label, each.scope, show_size(each.size), each.parent, output.age(each.created)


def _tree(found: list[SnapshotInfo], parent: str | None, lead: str = "") -> Iterator[tuple[object, ...]]:
    """A line of descent stays in one column, and only branches are indented."""
    waiting = [each for each in found if each.parent == parent]
    while waiting:
        *branches, trunk = waiting
        for branch in branches:
            yield _row(branch, f"{lead}├─")
            yield from _tree(found, branch.label, f"{lead}│ ")
        yield _row(trunk, lead)
        waiting = [each for each in found if each.parent == trunk.label and each is not trunk]


@group.command("ls", epilog="Example: sbx snapshot ls")
def ls(
    name: Name = None,
    trash: Annotated[bool, Flag("List the snapshots in the trash.")] = False,
    as_json: Json = False,
) -> None:
    """List the snapshots as a tree. A star marks the one that the current state comes from."""
    if trash:
        output.listing(
            api.snapshots.list_removed(name),
            as_json,
            ("LABEL", "ID", "AGE", "SIZE"),
            lambda each: (each.label, each.id, output.age(each.removed), show_size(each.size)),
            "The trash holds no snapshot of this sandbox.",
        )
    elif as_json:
        output.as_json(api.snapshots.list_all(name))
    elif found := api.snapshots.list_all(name):
        output.table(("LABEL", "SCOPE", "SIZE", "PARENT", "AGE"), _tree(found, None))
    else:
        output.notice("There are no snapshots. `sbx snapshot` takes one.")


@group.command("rm", epilog="Example: sbx snapshot rm snap-1 snap-2")
def remove_snapshot(
    labels: Annotated[list[str], Word("LABEL", "The snapshots.")],
    name: Name = None,
    purge: Annotated[bool, Flag("Delete for good, also if already in the trash.")] = False,
    undo: Annotated[bool, Flag("Bring them back from the trash.")] = False,
) -> None:
    """Move snapshots to the trash. Later snapshots and forks keep working."""
    if undo and purge:
        raise UsageError("--undo cannot be combined with --purge", "give one of them")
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
        Word("[NAME] [LABEL]", "The sandbox, and the snapshot to go back to.", "LABEL"),
    ] = None,
    name: Name = None,
) -> None:
    """Continue a suspended sandbox, or go back to a snapshot.

    Before going back, sbx saves the current state as a snapshot.
    """
    name, label = flags.split(words, name, lambda word: word in api.snapshots.labels(name))
    if label is None:
        api.lifecycle.resume(name)
    elif effects := api.snapshots.restore(name, label):
        output.notice("The sandbox sent these after the snapshot, and they are not undone:")
        for line in log.effect_lines(effects):
            output.notice(f"  {one_line(line)}")
