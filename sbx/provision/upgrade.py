"""Moving a sandbox to a newer image, newer agents or a new container, with a snapshot to go back to."""

from sbx import events
from sbx.agents import profile, records
from sbx.audit.log import note
from sbx.config.options import Options
from sbx.errors import ConfirmationNeededError
from sbx.image import store as images
from sbx.provision import moving, power
from sbx.provision.agent_install import attach_layer
from sbx.provision.reconcile import builder, finish, update
from sbx.provision.spec import Spec
from sbx.provision.steps import container
from sbx.provision.steps.base import Change
from sbx.provision.steps.machine import check_arch, ensure_image
from sbx.state import store
from sbx.state.container import Container
from sbx.state.guest_hooks import GuestHooks
from sbx.state.sandbox import SandboxRecord
from sbx.vm import snapshots
from sbx.vm.calls import replace_state, stop_machine, take_snapshot


def _new_versions(sandbox: SandboxRecord) -> dict[str, str]:
    return {
        name: version
        for name, prepared in records.prepared(sandbox).items()
        if (install := profile.load(name).install)
        and (version := records.version_of(name, install)) != prepared.version
    }


def upgrade(sandbox: SandboxRecord, options: Options, rebuild: bool, confirmed: bool) -> None:
    with store.changing(sandbox) as sandbox:
        change = Change(sandbox=sandbox, spec=Spec(may_interrupt=confirmed), new=False, builder=builder)
        update(change)  # first, so that what sbx.toml hides and denies holds if the sandbox is woken below
        source = container.wanted_source(change.sandbox, options)
        has = Container.of(sandbox).source
        rebuild = source != has or bool(has and (rebuild or container.is_outdated(sandbox)))
        _renew(change.sandbox, options.image or sandbox.image, rebuild, confirmed)
        change.sandbox = store.by_id(sandbox.id)
        container.choose(change.sandbox, source, builder)
    finish(change)


def _renew(sandbox: SandboxRecord, image_name: str, rebuild: bool, confirmed: bool) -> None:
    if (old := images.of(sandbox)).is_complete:
        check_arch(old, f'sandbox "{sandbox.name}"')
    image, versions = ensure_image(image_name), _new_versions(sandbox)
    if image.digest != old.digest or rebuild:
        if not confirmed and power.has_programs(sandbox):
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
    with moving.onto(name, sandbox, before, builder) as (moved, folder, generation):
        images.pin_beside(images.of(sandbox), sandbox.image, sandbox)
        images.pin_beside(images.of(moved), name, sandbox)
        if not Container.of(sandbox).source:
            _forget_set_up(sandbox)
        if moved.disk > sandbox.disk:
            with store.editing(sandbox) as record:
                record.disk = moved.disk
        replace_state(sandbox, folder, generation)
        # If this is cut short, the next start finds the image from the disk's layers.
        images.pin(images.of(moved), sandbox)
        with store.editing(sandbox) as record:
            record.image = name
    note(sandbox, "lifecycle", event="upgrade", image=image.digest, snapshot=before.id)
    events.notice(f'"{sandbox.name}" is on the new image, with its home, workspace and Docker data.')
