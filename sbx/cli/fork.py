"""`fork`."""

import contextlib
import time
from typing import Annotated

import typer

from sbx.cli import output
from sbx.cli.common import Name
from sbx.cli.snapshot import snapshot_labels
from sbx.control import client, messages
from sbx.errors import SbxError, UsageError
from sbx.state import files, paths, store
from sbx.state.sandbox import Sandbox, checked_name

app = typer.Typer()


def _refuse_shared(parent: Sandbox) -> None:
    if parent.workspace == "mount":
        raise SbxError(
            f'"{parent.name}" mounts the project, so its copies would all write to the same files',
            "make a clone and fork that: `sbx create --clone -n base`, then `sbx fork -n base A B`",
        )
    if writable := [mount.host for mount in parent.mounts if not mount.read_only]:
        raise SbxError(
            f'"{parent.name}" can write to {writable[0]}, and so would all its copies',
            "fork a sandbox whose mounts are all :ro",
        )


def _reserve(parent: Sandbox, names: list[str], owner: contextlib.ExitStack) -> list[Sandbox]:
    import msgspec

    from sbx.cli import removal

    for name in names:
        left = store.lookup(name)
        if left and left.created is None and left.parent and not files.is_locked(client.owner_lock(left)):
            removal.remove(left)  # of a fork that was cut short
    children = []
    with store.catalogue_lock():
        if taken := next((name for name in names if store.lookup(name)), None):
            raise SbxError(f'the name "{taken}" is taken', f"choose another, or sbx rm {taken}")
        for name in names:
            child = msgspec.structs.replace(
                parent,
                id=store.new_id(),
                name=name,
                primary=False,
                created=None,
                parent=parent.name,
                throwaway=False,
            )
            paths.private(child.folder)
            owner.enter_context(files.locked(client.owner_lock(child)))
            child.store()
            children.append(child)
    return children


def _fill(parent: Sandbox, children: list[Sandbox], label: str | None, inherit_grants: bool) -> None:
    from sbx.audit.log import note
    from sbx.cli.setup.steps import STEPS
    from sbx.image import store as images

    source = client.start_and_send(parent, messages.SeedForks([each.id for each in children], label))
    for child in children:
        images.pin(images.of(parent), child)
        note(child, "lifecycle", event="create", parent=parent.name, parent_id=parent.id, snapshot=source.id)
        for step in STEPS:
            step.fork(parent, child, inherit_grants)
    for child in children:
        child.created = time.time()
        store.replace(child)


def _start(child: Sandbox) -> None:
    from sbx.cli.setup.steps import STEPS

    client.start_and_send(child, messages.Start())
    for step in STEPS:
        step.forked(child)


@app.command(epilog="Example: sbx fork try-a try-b --from before-upgrade")
def fork(
    names: Annotated[list[str], typer.Argument(metavar="NEWNAME...", show_default=False)],
    name: Name = None,
    label: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="LABEL",
            help="Copy a snapshot, not the present state.",
            autocompletion=snapshot_labels,
        ),
    ] = None,
    inherit_grants: Annotated[
        bool, typer.Option("--inherit-grants", help="Pass on all rules, secrets and MCP grants.")
    ] = False,
) -> int:
    """Make running copies of a sandbox. They get the agent's model secret, and no other grant."""
    from concurrent.futures import ThreadPoolExecutor

    from sbx.cli import removal

    if len(set(map(checked_name, names))) < len(names):
        raise UsageError("a name is given twice", "give each copy a name of its own")
    parent = store.require(name)
    _refuse_shared(parent)
    with contextlib.ExitStack() as owner:
        children = _reserve(parent, names, owner)
        try:
            _fill(parent, children, label, inherit_grants)
        except BaseException:
            for child in children:
                removal.remove(child)
            raise
        with ThreadPoolExecutor(4) as pool:
            starts = [pool.submit(_start, child) for child in children]
    failed = False
    for child, started in zip(children, starts, strict=True):
        try:
            started.result()
            output.result(child.name)
        except SbxError as error:
            output.error(SbxError(f'"{child.name}" was made, but did not start: {error.message}', error.hint))
            failed = True
    return int(failed)
