"""Moving a sandbox to a newer image, newer agents or a new container, with a snapshot to go back to."""

from sbx import events
from sbx.agents import profile, records
from sbx.audit.log import note
from sbx.control import client, messages
from sbx.errors import ConfirmationNeededError
from sbx.image import store as images
from sbx.provision import power
from sbx.provision.agent_install import attach_layer
from sbx.provision.steps import container
from sbx.provision.steps.base import Change, Step
from sbx.provision.steps.machine import ensure_image
from sbx.state import store
from sbx.state.container import Container
from sbx.state.guest_hooks import GuestHooks
from sbx.state.sandbox import SandboxRecord
from sbx.vm import snapshots


def _new_image(change: Change) -> images.Image | None:
    image = ensure_image(change.spec.image or change.sandbox.image)
    return None if image.digest == images.of(change.sandbox).digest else image


def _new_container(change: Change) -> bool:
    has = Container.of(change.sandbox).source
    is_stale = has and (change.spec.rebuild or container.is_outdated(change.sandbox))
    return bool(is_stale) or container.wanted_source(change) != has


def _new_versions(sandbox: SandboxRecord) -> dict[str, str]:
    return {
        name: version
        for name, prepared in records.prepared(sandbox).items()
        if (install := profile.load(name).install)
        and (version := records.version_of(name, install)) != prepared.version
    }


class UpgradeStep(Step):
    def check(self, change: Change) -> None:
        restarts = change.spec.upgrade and (_new_image(change) or _new_container(change))
        if (
            restarts
            and not change.spec.may_interrupt
            and any(not each.exit for each in power.programs(change.sandbox))
        ):
            raise ConfirmationNeededError(f'Upgrade "{change.sandbox.name}"? Its running programs will end.')

    def apply(self, change: Change) -> None:
        if not change.spec.upgrade:
            return
        sandbox = change.sandbox
        image, rebuild, versions = _new_image(change), _new_container(change), _new_versions(sandbox)
        if not (image or rebuild or versions):
            events.notice(f'"{sandbox.name}" is up to date. `sbx image update` builds a newer default image.')
            return
        if image or rebuild:
            client.start_and_send(sandbox, messages.Stop())
        label = snapshots.free_label(sandbox, None, "before-upgrade")
        before = client.start_and_send(sandbox, messages.TakeSnapshot(label))
        events.notice(f"To go back afterwards: sbx resume -n {sandbox.name} {label}")
        if image:
            _change_image(change, image, before)
        if rebuild:
            _forget_set_up(sandbox)
            with Container.editing(sandbox) as stored:
                stored.built = None
        for name, version in versions.items():
            agent = profile.load(name)
            attach_layer(sandbox, name, agent, version, change.builder)
            with records.SandboxAgents.editing(sandbox) as roster:
                roster.agents[name].version, roster.agents[name].programs = version, agent.programs
            events.notice(f'"{sandbox.name}" has {name} {version} now.')


def _forget_set_up(sandbox: SandboxRecord) -> None:
    """What it installed is gone with the system, so it runs again."""
    if GuestHooks.path(sandbox).exists():
        with GuestHooks.edit(GuestHooks.path(sandbox)) as hooks:
            hooks.installed, hooks.done, hooks.ready = [], [], False


def _change_image(change: Change, image: images.Image, before: snapshots.Snapshot) -> None:
    from sbx.provision import moving

    sandbox, name = change.sandbox, change.spec.image or change.sandbox.image
    with moving.onto(name, sandbox, before, change.builder) as (moved, request):
        images.pin_beside(images.of(sandbox), sandbox.image, sandbox)
        images.pin_beside(images.of(moved), name, sandbox)
        if not Container.of(sandbox).source:
            _forget_set_up(sandbox)
        if moved.disk > sandbox.disk:
            with store.editing(sandbox) as change.sandbox:
                change.sandbox.disk = moved.disk
        client.start_and_send(sandbox, request)
        # If this is cut short, the next start finds the image from the disk's layers.
        images.pin(images.of(moved), sandbox)
        with store.editing(sandbox) as change.sandbox:
            change.sandbox.image = name
    note(sandbox, "lifecycle", event="upgrade", image=image.digest, snapshot=before.id)
    events.notice(f'"{sandbox.name}" is on the new image, with its home, workspace and Docker data.')
