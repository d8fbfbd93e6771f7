"""`start`, `stop`, `rm` and `resize`."""

from collections.abc import Callable
from typing import Annotated

import typer

from sbx.cli import flags, output
from sbx.cli.common import Name, Yes, sandbox_names
from sbx.control import client, messages
from sbx.errors import SbxError, UsageError
from sbx.state import store
from sbx.state.sandbox import Sandbox

app = typer.Typer()

Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME]...", help="The default is this project's.", autocompletion=sandbox_names),
]


def _each(
    names: list[str] | None,
    name: str | None,
    act: Callable[[Sandbox], None],
    find: Callable[[str | None], Sandbox] = store.require,
) -> int:
    """One that fails does not keep the others from their turn."""
    failed = False
    for each in dict.fromkeys(names) if names else [name]:
        try:
            act(find(each))
        except SbxError as error:
            output.error(error)
            failed = True
    return int(failed)


@app.command(epilog="Example: sbx start shop")
def start(names: Names = None, name: Name = None) -> int:
    """Start stopped or suspended sandboxes."""
    return _each(names, name, lambda sandbox: client.start_and_send(sandbox, messages.Start()))


@app.command(epilog="Example: sbx stop")
def stop(
    names: Names = None,
    name: Name = None,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Cut the power, without asking the guest.")
    ] = False,
) -> int:
    """Shut sandboxes down. Their disks are kept, and their programs end."""

    def shut_down(sandbox: Sandbox) -> None:
        if force:
            from sbx.cli import removal

            removal.cut_power(sandbox)
        client.start_and_send(sandbox, messages.Stop())

    return _each(names, name, shut_down)


def _to_remove(name: str | None) -> Sandbox:
    """Also one that is only reserved, and by its id one whose record is damaged."""
    if name is not None and name in store.scan()[1]:
        return Sandbox(id=name, name=name, project="", workspace="none")
    return store.lookup(name) or store.require(name)


@app.command(epilog="Example: sbx rm --force shop")
def rm(
    names: Names = None,
    name: Name = None,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Do not ask, even if work would be lost.")
    ] = False,
    yes: Yes = False,
) -> int:
    """Remove sandboxes, with their disks, snapshots, rules and grants. Their audit trails stay."""
    from sbx.cli import removal

    def remove(sandbox: Sandbox) -> None:
        if not force:
            question = f'Remove sandbox "{sandbox.name}", with its disk and snapshots?'
            if not yes and not output.can_prompt():
                output.confirm(question, answered=False, flag="--force")
            work = removal.unsaved_work(sandbox) if sandbox.created else None
            if work and yes:
                raise SbxError(
                    f'"{sandbox.name}" holds work that would be lost: {work}', "`sbx pull`, or pass --force"
                )
            if work:
                output.warn(f"this would be lost: {work}")
            output.confirm(question, answered=yes, flag="--force")
        removal.remove(sandbox)

    return _each(names, name, remove, _to_remove)


@app.command(epilog="Example: sbx resize --memory 8G --disk 100G")
def resize(
    name: Name = None,
    cpus: flags.Cpus = None,
    memory: flags.Memory = None,
    disk: flags.Disk = None,
    yes: Yes = False,
) -> None:
    """Change a sandbox's size. The disk grows as it runs; CPUs and memory take a restart."""
    import msgspec

    from sbx.audit.log import note
    from sbx.cli import programs, sizing
    from sbx.config.options import Options
    from sbx.config.units import parse_size, show_size
    from sbx.control.status import state_of

    if (cpus, memory, disk) == (None, None, None):
        raise UsageError("nothing to change", "give --cpus, --memory or --disk")
    before = store.require(name)
    sandbox = msgspec.structs.replace(before)
    sizes = (None if text is None else parse_size(text) for text in (memory, disk))
    wanted = Options(cpus=cpus, memory=next(sizes), disk=next(sizes))
    sizing.resize(sandbox, wanted)
    if sandbox.disk < before.disk:
        raise SbxError(
            f"a disk cannot shrink, and this one has {show_size(before.disk)}",
            "it takes only the space in use",
        )
    state = state_of(sandbox)
    restart = state != "stopped" and (sandbox.cpus, sandbox.memory) != (before.cpus, before.memory)
    if restart:
        if any(not each["exit"] for each in programs.programs_of(sandbox)):
            output.confirm(f'Restart "{sandbox.name}"? Its running programs will end.', answered=yes)
        output.notice(f'Restarting "{sandbox.name}" with its new size')
        client.start_and_send(sandbox, messages.Stop())
    with store.editing(before) as sandbox:
        sizing.resize(sandbox, wanted)
    note(sandbox, "lifecycle", event="resize", cpus=sandbox.cpus, memory=sandbox.memory, disk=sandbox.disk)
    if restart or state == "running":
        client.start_and_send(sandbox, messages.Start())
