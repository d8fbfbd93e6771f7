"""Making a sandbox, or bringing an existing one in line with a command."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from sbx.audit.log import note
from sbx.cli import output, removal, sizing
from sbx.cli.setup.project import with_defaults
from sbx.cli.setup.step import Plan
from sbx.cli.setup.steps import STEPS
from sbx.config.options import Options
from sbx.config.settings import load_settings
from sbx.config.units import show_size
from sbx.control import client, messages
from sbx.errors import SbxError
from sbx.image import store as images
from sbx.state import files, paths, store
from sbx.state.sandbox import Sandbox, checked_name
from sbx.vm import disks, host, kvm, slots
from sbx.vm.records import disks_dir


def wake(sandbox: Sandbox) -> None:
    client.start_and_send(sandbox, messages.Start())


def add_layer(sandbox: Sandbox, name: str, file: Path) -> None:
    """An ext4 image, to be at /opt/sbx/layers/NAME, read-only, after the next `wake`."""
    slots.want(sandbox, name, file)


def layers_of(sandbox: Sandbox) -> dict[str, str]:
    return slots.wanted(sandbox)


def capture_disk(sandbox: Sandbox, destination: Path) -> None:
    """Stop a throwaway sandbox, and take all that differs from its image as one qcow2 layer."""
    top = client.start_and_send(sandbox, messages.SealDisk())
    files.share(disks_dir(sandbox) / top, destination)
    disks.detach(destination)


def ensure_image(name: str) -> images.Image:
    host.check_programs()
    kvm.choose_accel(load_settings().accel)
    return images.ensure(name, output.notice, host.check_builder)


def _claim(name: str | None, owner: contextlib.ExitStack) -> tuple[Sandbox, bool]:
    """The sandbox's record, with its owner lock held, and whether this call had to make the record."""
    while True:
        unknown = store.lookup(name) is None
        if unknown:
            for error in store.scan()[1].values():
                output.warn(f"a sandbox cannot be read, and is left alone: {error.message}")
        sandbox = store.reserve(name)
        if sandbox.throwaway and sandbox.created:
            return sandbox, False
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as held:
            held.enter_context(files.locked(client.owner_lock(sandbox)))
            sandbox = store.by_id(sandbox.id)
            if sandbox.created is None and (sandbox.parent or sandbox.throwaway):
                removal.remove(sandbox)  # a fork that was cut short
                continue
            owner.push(held.pop_all())
            return sandbox, unknown


def ensure(name: str | None, flags: Options, default_agent: bool, yes: bool) -> Plan:
    """The running sandbox, made if need be. Of many commands at once, one makes it and the others wait."""
    with contextlib.ExitStack() as owner:
        sandbox, unknown = _claim(None if name is None else checked_name(name), owner)
        if sandbox.created is None:
            earlier = [] if unknown else [(file.name, file.read_bytes()) for file in _stored_files(sandbox)]
            try:
                root = store.project_root()
                sandbox.project = sandbox.project if sandbox.primary else str(root)
                return _create(sandbox, with_defaults(flags, Path(sandbox.project)), default_agent, yes)
            except BaseException:
                removal.remove(sandbox, back_to=earlier)
                raise
        agent = flags.agent or (sandbox.agent if default_agent else None)
        return _update(Plan(sandbox=sandbox, options=flags, new=False, agent=agent, yes=yes))


def _stored_files(sandbox: Sandbox) -> list[Path]:
    return [file for file in sandbox.folder.iterdir() if file.is_file() and file.suffix != ".lock"]


def _create(sandbox: Sandbox, options: Options, default_agent: bool, yes: bool) -> Plan:
    sizing.set_defaults(sandbox)
    sizing.resize(sandbox, options)
    sandbox.image, sandbox.auth = options.image or images.DEFAULT, options.auth or "key"
    sandbox.env, sandbox.agent = options.env, options.agent
    plan = Plan(
        sandbox=sandbox, options=options, new=True, agent=options.agent if default_agent else None, yes=yes
    )
    for step in STEPS:
        step.check(plan)
    image = ensure_image(sandbox.image)
    least = disks.virtual_size(image.folder / image.manifest.layers[-1])
    if options.disk is not None and sandbox.disk < least:
        raise SbxError(
            f'the image "{sandbox.image}" needs a larger disk', f"pass --disk {show_size(least)} or more"
        )
    sandbox.disk = max(sandbox.disk, least)
    store.replace(sandbox)
    client.warm_up(sandbox)
    images.pin(image, sandbox)
    for step in STEPS:
        step.apply(plan)
    sandbox.created = time.time()
    store.replace(sandbox)
    note(sandbox, "lifecycle", event="create", workspace=sandbox.workspace, image=image.digest)
    return _started(plan)


def _started(plan: Plan) -> Plan:
    wake(plan.sandbox)
    for step in STEPS:
        step.started(plan)
    return plan


def _refuse_fixed(sandbox: Sandbox, flags: Options) -> None:
    wanted = msgspec.structs.replace(sandbox)
    sizing.resize(wanted, flags)
    for flag in ("cpus", "memory", "disk"):
        has, asked = getattr(sandbox, flag), getattr(wanted, flag)
        if has != asked:
            show = str if flag == "cpus" else show_size
            raise SbxError(
                f'sandbox "{sandbox.name}" exists, with --{flag} {show(has)}',
                f"sbx resize -n {sandbox.name} --{flag} {show(asked)}",
            )
    for flag in ("image", "auth"):
        if getattr(flags, flag) not in (None, has := getattr(sandbox, flag)):
            raise SbxError(
                f'sandbox "{sandbox.name}" was made with --{flag} {has}, which cannot change',
                "make another with -n NAME, or `sbx rm` this one first",
            )


def _update(plan: Plan) -> Plan:
    sandbox, flags = plan.sandbox, plan.options
    _refuse_fixed(sandbox, flags)
    for step in STEPS:
        step.check(plan)
    for step in STEPS:
        step.apply(plan)
    if flags.env or (flags.agent and not sandbox.agent) or flags.max_lifetime is not None:
        with store.editing(sandbox) as plan.sandbox:
            plan.sandbox.env |= flags.env
            plan.sandbox.agent = plan.sandbox.agent or flags.agent
            sizing.resize(plan.sandbox, Options(max_lifetime=flags.max_lifetime))
    return _started(plan)


@contextlib.contextmanager
def passing(options: Options, name: str, exact: bool, default_agent: bool, yes: bool) -> Iterator[Plan]:
    """A running sandbox that is removed afterwards, unless it is kept. Its VM ends with this process."""
    with store.catalogue_lock():
        if exact and store.lookup(checked_name(name)):
            raise SbxError(f'the name "{name}" is taken, and --rm makes a new sandbox', "choose another name")
        root = str(store.project_root())
        sandbox = Sandbox(
            id=store.new_id(), name=name if exact else store.free_name(name), project=root, throwaway=True
        )
        owner = contextlib.ExitStack()
        paths.private(sandbox.folder)
        owner.enter_context(files.locked(client.owner_lock(sandbox)))
        sandbox.store()
    with owner:
        try:
            yield _create(sandbox, options, default_agent, yes)
        finally:
            if sandbox.throwaway:
                removal.remove(sandbox)


def keep(sandbox: Sandbox) -> None:
    """Turn a passing sandbox into an ordinary one."""
    with store.editing(sandbox) as record:
        record.throwaway = sandbox.throwaway = False
    client.reload(sandbox)


@contextlib.contextmanager
def throwaway(options: Options, name: str = "build") -> Iterator[Sandbox]:
    """For sbx's own work. It has only what `options` say, and nothing from any settings file."""
    with passing(options, name, exact=False, default_agent=True, yes=True) as plan:
        yield plan.sandbox
