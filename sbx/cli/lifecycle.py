"""`start`, `stop`, `rm`, `resize` and `fork`."""

from collections.abc import Callable
from typing import Annotated

import typer

from sbx import api
from sbx.cli import flags, names, output
from sbx.cli.flags import Name, Yes

app = typer.Typer()

Sandboxes = Annotated[
    flags.Many,
    typer.Argument(metavar="NAME", help="The default is this project's.", autocompletion=names.sandboxes),
]


def _each(sandboxes: flags.Many, name: str | None, act: Callable[[str | None], None]) -> int:
    """One that fails does not stop the others."""
    failed = False
    for each in dict.fromkeys(sandboxes) if sandboxes else [name]:
        try:
            act(each)
        except api.SbxError as error:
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
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Cut the power, without asking the guest.")
    ] = False,
) -> int:
    """Shut sandboxes down. Their disks are kept, and their programs end."""
    return _each(sandboxes, name, lambda each: api.lifecycle.stop(each, force=force))


@app.command(epilog="Example: sbx rm --force shop")
def rm(
    sandboxes: Sandboxes = None,
    name: Name = None,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Do not ask, even if work would be lost.")
    ] = False,
    yes: Yes = False,
) -> int:
    """Remove sandboxes, with their disks, snapshots, rules and grants. Their audit trails stay."""

    def remove(which: str | None) -> None:
        sandbox_id, known_as = api.lifecycle.identify(which)
        if not (force or yes):
            if output.can_prompt() and (work := api.lifecycle.unsaved_work(sandbox_id)):
                output.warn(f"this would be lost: {work}")
            output.confirm(
                f'Remove sandbox "{known_as}", with its disk and snapshots?', answered=False, flag="--force"
            )
        api.lifecycle.remove(sandbox_id, force=force or not yes)

    return _each(sandboxes, name, remove)


@app.command(epilog="Example: sbx resize --memory 8G --disk 100G")
def resize(
    name: Name = None,
    cpus: flags.Cpus = None,
    memory: flags.Memory = None,
    disk: flags.Disk = None,
    yes: Yes = False,
) -> None:
    """Change a sandbox's size. The disk grows as it runs; CPUs and memory take a restart."""
    if (cpus, memory, disk) == (None, None, None):
        raise api.UsageError("nothing to change", "give --cpus, --memory or --disk")

    def change(confirmed: bool) -> None:
        api.lifecycle.resize(
            name, cpus=cpus, memory=flags.size(memory), disk=flags.size(disk), confirmed=confirmed
        )

    try:
        change(yes)
    except api.ConfirmationNeededError as question:
        output.confirm(question.message, answered=False)
        change(True)


@app.command(epilog="Example: sbx fork try-a try-b --from before-upgrade")
def fork(
    copies: Annotated[list[str], typer.Argument(metavar="NEWNAME", help="A name for each copy.")],
    name: Name = None,
    label: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="LABEL",
            help="Copy a snapshot, not the present state.",
            autocompletion=names.snapshots,
        ),
    ] = None,
    inherit_grants: Annotated[
        bool, typer.Option("--inherit-grants", help="Pass on all rules, secrets and MCP grants.")
    ] = False,
) -> int:
    """Make running copies of a sandbox. They get the agent's model secret, and no other grant."""
    made = api.lifecycle.fork(name, copies, snapshot=label, inherit_grants=inherit_grants)
    for each in made:
        if each.error:
            output.error(each.error)
        else:
            output.result(each.name)
    return int(any(each.error for each in made))
