"""Renaming, resizing and upgrading a sandbox, and following its project to another folder."""

import contextlib
import contextvars
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from sbx.agents import profile, records
from sbx.agents.install import attach_layer
from sbx.audit import log
from sbx.base import events, files
from sbx.base.errors import ConfirmationNeededError, SbxError
from sbx.base.process import Completed, failure
from sbx.base.text import one_line, some
from sbx.base.values import Size, checked_name, show_size
from sbx.config.options import Options
from sbx.environment import step as environment_step
from sbx.images import store as images
from sbx.lifecycle.inheritance import hand_down
from sbx.lifecycle.machine import check_arch, ensure_image, set_limits
from sbx.lifecycle.reconcile import builder, finish, update
from sbx.lifecycle.steps import STEPS
from sbx.policy.store import deny_everything
from sbx.project import trust
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded, local_only
from sbx.sandbox.sessions import run_in_guest
from sbx.sandbox.setup import Booted, Container, GuestHooks
from sbx.sandbox.step import Change, Spec
from sbx.vm import disks, snapshots
from sbx.vm.calls import has_programs, replace_state, start_machine, stop_machine, take_snapshot
from sbx.vm.records import Machine
from sbx.vm.status import state_of
from sbx.workspace import discovery, git, mounts, own_files
from sbx.workspace.checkpoints import Store
from sbx.workspace.record import Workspace
from sbx.workspace.sync.record import SyncState


@forwarded("changes.rename", via="rename", machine_only="`sbx rename`")
def rename(name: str | None, new_name: str) -> None:
    sandbox, new = store.require(name), checked_name(new_name)
    with store.changing(sandbox) as record:
        if (old := record.name) != new:
            with store.editing(record) as record:
                if store.lookup(new):
                    raise store.name_taken(new)
                record.name = new
            log.note(record, "lifecycle", event="rename", old=old, new=new)
            log.relabel(record)
            client.reload(record)
    for step in STEPS:
        step.listed(record)


@forwarded("changes.resize", via="waking", machine_only="`sbx resize`")
def resize(name: str | None, options: Options, *, confirmed: bool = False) -> None:
    """Raises ConfirmationNeededError if the restart that it takes would end running programs."""
    with store.changing(store.require(name)) as sandbox:
        set_limits(wanted := replace(sandbox), options)
        if wanted.disk < sandbox.disk:
            raise SbxError(
                f"a disk cannot shrink, and this one has {show_size(sandbox.disk)}",
                "it takes only the space in use",
            )
        state = state_of(sandbox)
        restart = (wanted.cpus, wanted.memory) != (sandbox.cpus, sandbox.memory) and state != "stopped"
        if restart:
            if not confirmed and has_programs(sandbox):
                raise ConfirmationNeededError(f'Restart "{sandbox.name}"? Its running programs will end.')
            events.notice(f'Restarting "{sandbox.name}" with its new size')
            stop_machine(sandbox)
        with store.editing(sandbox) as sandbox:
            set_limits(sandbox, options)
        log.note(
            sandbox, "lifecycle", event="resize", cpus=wanted.cpus, memory=wanted.memory, disk=wanted.disk
        )
    if restart or state == "running":  # that also tells a running one of its larger disk
        start_machine(sandbox)


def _is_replaced(sandbox: SandboxRecord) -> bool:
    """Whether something other than a synced or mounted project is at its path."""
    known = Workspace.of(sandbox).identity if sandbox.workspace == "mount" else SyncState.of(sandbox).identity
    return sandbox.is_live and not discovery.is_same(sandbox, known, discovery.identity_at(sandbox.project))


def _follow_with_sync(sandbox: SandboxRecord, project: str) -> None:
    """With another folder or repository, nothing counts as agreed. So neither side loses anything."""
    found = discovery.identity_at(project)
    with SyncState.editing(sandbox) as state:
        if state.identity and not discovery.is_same(sandbox, state.identity, found):
            state.starts_over = True
            fresh = discovery.discover(replace(sandbox, project=project))
            with Workspace.editing(sandbox) as workspace:
                workspace.repositories, workspace.common_dir = fresh.repositories, fresh.common_dir
            events.notice(
                "This is a different copy of the project. Where the two differ, both versions will be kept."
            )
        state.identity, state.problem = found, None
    if (old := own_files.place(sandbox.project)).exists() and not own_files.place(project).exists():
        files.share(old, own_files.place(project))


@local_only("Following a moved project", "move the project back to pull its work")
def relocate(name: str) -> None:
    """Follow a project that was moved to the current folder. Unless it is a clone, it is stopped first."""
    with store.changing(store.require(name)) as sandbox:
        _move(sandbox, str(store.project_root()))


def _move(sandbox: SandboxRecord, project: str) -> None:
    """The record changes last, so an interrupted call can be repeated."""
    old = sandbox.project
    if project == old and not _is_replaced(sandbox):
        return

    def moved(path: str) -> str:
        return project + path.removeprefix(old) if Path(path).is_relative_to(old) else path

    _check_move(sandbox, project)
    if (sandbox.is_live or sandbox.mounts) and state_of(sandbox) != "stopped":
        events.notice(f'Stopping "{sandbox.name}", which still has the old folder open')
        stop_machine(sandbox)
    with Workspace.editing(sandbox) as workspace:
        workspace.common_dir = workspace.common_dir and moved(workspace.common_dir)
        for repository in workspace.repositories:
            repository.git_dir = moved(repository.git_dir)
    if sandbox.workspace == "sync":
        _follow_with_sync(sandbox, project)
    elif sandbox.workspace == "mount":
        discovery.follow_mounted(sandbox, project)
    with Booted.editing(sandbox) as booted:
        booted.dependencies = list(map(moved, booted.dependencies))
    if (trusted := trust.load(Path(old))) and not trust.load(Path(project)):
        trust.save(Path(project), trusted)
    for worktree in (
        each for each in store.grantees() if old in (each.checkout, each.task and each.task.project)
    ):
        with store.editing(worktree) as record:
            if record.checkout == old:
                record.checkout = project
            if record.task and record.task.project == old:
                record.task = replace(record.task, project=project)
    Store(old).follow(project)
    if project != old:
        hand_down(sandbox)
    with store.editing(sandbox) as record:
        record.primary &= not any(
            each.primary and each.project == project and each.id != record.id for each in store.scan()[0]
        )
        record.guest_path, record.project = record.guest_path or old, project
        record.mounts = [replace(each, host=moved(each.host)) for each in record.mounts]
    log.note(record, "lifecycle", event="relocate", old=old, new=project)
    log.relabel(record)
    client.reload(record)
    if sandbox.primary and not record.primary:
        events.notice(f"This project has a sandbox already, so reach this one with -n {record.name}.")


def _check_move(sandbox: SandboxRecord, project: str) -> None:
    if os.path.exists(sandbox.project) and not _is_replaced(sandbox):
        raise SbxError(
            f'{sandbox.project}, the project of "{sandbox.name}", is still there',
            "a sandbox follows only a project that was moved; `sbx run` makes one for a copy",
        )
    if sandbox.workspace == "none":
        return
    mounts.check_shareable(project)
    if sandbox.is_live:
        mounts.check_case(project)
    # In the same place, the user can only mean that what is there now is the project.
    for repository in Workspace.of(sandbox).repositories[:1] if project != sandbox.project else ():
        git_dir = git.locate(project)
        start = repository.start and f"{repository.start}^{{commit}}"
        if not git_dir or (start and not git.Git(git_dir, project).resolve(start)):
            raise SbxError(
                f'{project} is not the repository that "{sandbox.name}" was made from',
                "run this in the project's new place",
            )


_SCRIPT = Path(__file__).with_name("move_data.sh")
_HINT = "the sandbox is unchanged; if a disk is full, free some space or `sbx resize --disk`, and try again"


def _step(guest: SandboxRecord, *args: str, **streams: object) -> Completed:
    argv = ["bash", "-c", _SCRIPT.read_text(encoding="utf-8"), "move_data", *args]
    done = run_in_guest(guest, argv, user="root", cwd="/", helper="upgrade", **streams)  # type: ignore[arg-type]
    if done.status:
        raise failure("copying the sandbox's data", done.stderr, _HINT)
    return done


def _copy(old: SandboxRecord, new: SandboxRecord, workspace: str) -> None:
    reading, writing = os.pipe()

    def pack() -> None:
        with contextlib.suppress(BrokenPipeError), open(writing, "wb") as sink:
            _step(old, "pack", workspace, stdout=sink)

    with ThreadPoolExecutor(1) as pool:
        with open(reading, "rb") as source:
            packing = pool.submit(contextvars.copy_context().run, pack)
            _step(new, "unpack", stdin=source)
        packing.result()  # an archive that was cut short can look whole


def _new_versions(sandbox: SandboxRecord) -> dict[str, str]:
    return {
        name: version
        for name, prepared in records.prepared(sandbox).items()
        if (install := profile.load(name).install)
        and (version := records.version_of(name, install)) != prepared.version
    }


@forwarded("changes.upgrade", via="upgrade")
def upgrade(name: str | None, options: Options, *, rebuild: bool = False, confirmed: bool = False) -> None:
    """Move it to the newest build of its image, or to `options.image`, and its agents to today's versions.

    Its container is built anew if its files have changed, if `options` name another, or with `rebuild`.
    Raises ConfirmationNeededError if running programs would end.
    """
    with store.changing(store.require(name)) as sandbox:
        # Whatever can be refused comes before `update`, which may stop the machine.
        source, image_name = environment_step.wanted_source(sandbox, options), options.image or sandbox.image
        if (old := images.of(sandbox)).is_complete:
            check_arch(old, f'sandbox "{sandbox.name}"')
        image = ensure_image(image_name)
        change = Change(sandbox=sandbox, spec=Spec(may_interrupt=confirmed), new=False, builder=builder)
        update(change)  # so that what sbx.toml hides and denies holds if the sandbox is woken below
        has = Container.of(sandbox).source
        rebuild = source != has or bool(has and (rebuild or environment_step.is_outdated(sandbox)))
        _renew(change.sandbox, image_name, image, rebuild, confirmed)
        change.sandbox = store.by_id(sandbox.id)
        environment_step.choose(change.sandbox, source, builder)
    finish(change)


def _renew(
    sandbox: SandboxRecord, image_name: str, image: images.Image, rebuild: bool, confirmed: bool
) -> None:
    old, versions = images.of(sandbox), _new_versions(sandbox)
    if image.digest != old.digest or rebuild:
        if not confirmed and has_programs(sandbox):
            raise ConfirmationNeededError(f'Upgrade "{sandbox.name}"? Its running programs will end.')
        stop_machine(sandbox)
    elif not versions:
        events.notice(f'"{sandbox.name}" is up to date. `sbx image update` builds a newer default image.')
        return
    label = snapshots.free_label(sandbox, None, "before-upgrade")
    before = take_snapshot(sandbox, label)
    events.notice(f"To go back afterwards: sbx resume -n {sandbox.name} {label}")
    if image.digest != old.digest:
        _change_image(sandbox, image_name, image, before)
    if rebuild:
        _forget_set_up(sandbox)
        with Container.editing(sandbox) as stored:
            stored.built = None
    for name, version in versions.items():
        agent = profile.load(name)
        attach_layer(sandbox, name, agent, version, builder)
        with records.SandboxAgents.editing(sandbox) as roster:
            roster.agents[name].version, roster.agents[name].programs = version, agent.programs
        events.notice(f'"{sandbox.name}" has {name} {version} now.')


def _forget_set_up(sandbox: SandboxRecord) -> None:
    """What it installed is gone with the system, so it runs again."""
    if GuestHooks.file(sandbox).exists():
        with GuestHooks.editing(sandbox) as hooks:
            hooks.installed, hooks.done, hooks.ready = [], [], False


def _change_image(sandbox: SandboxRecord, name: str, image: images.Image, before: snapshots.Snapshot) -> None:
    """Two temporary guests with no grants copy the data: one boots `before` and packs, the other unpacks.

    The host only passes the stream on, and the sandbox is untouched until the copy is complete.
    """
    generation = Machine.of(sandbox).generation
    disk = Size(max(sandbox.disk, disks.virtual_size(image.folder / image.manifest.layers[-1])))
    options = Options(workspace="none", preset=["locked"], image=name, disk=disk)
    events.notice("Copying the sandbox's data to the new image")
    with builder(options, "upgrade") as new:
        with builder(options, "upgrade") as old:
            stop_machine(old, force=True)
            for each in (old, new):  # the sandbox's containers start there, without its own deny rules
                deny_everything(each)
            images.pin_beside(images.of(sandbox), sandbox.image, old)
            folder = snapshots.folder_of(sandbox, before.id)
            replace_state(old, folder, Machine.of(old).generation)
            _copy(old, new, sandbox.guest_root)
            theirs, ours = (set(_step(each, "packages").stdout.split()) for each in (old, new))
        if lost := sorted(one_line(name.decode(errors="replace"), 60) for name in theirs - ours):
            events.warn(
                f"the new image lacks these packages, unless its set-up installs them: {some(lost, 30)}"
            )
        stop_machine(new)
        result = take_snapshot(new)
        images.pin_beside(images.of(sandbox), sandbox.image, sandbox)
        images.pin_beside(images.of(new), name, sandbox)
        if not Container.of(sandbox).source:
            _forget_set_up(sandbox)
        if new.disk > sandbox.disk:
            with store.editing(sandbox) as record:
                record.disk = new.disk
        replace_state(sandbox, snapshots.folder_of(new, result.id), generation)
        # If this is cut short, the next start finds the image from the disk's layers.
        images.pin(images.of(new), sandbox)
        with store.editing(sandbox) as record:
            record.image = name
    log.note(sandbox, "lifecycle", event="upgrade", image=image.digest, snapshot=before.id)
    events.notice(f'"{sandbox.name}" is on the new image, with its home, workspace and Docker data.')
