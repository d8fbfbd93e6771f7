"""A sandbox's size, image and variables."""

from sbx.config.options import Options
from sbx.config.settings import guest_arch, load_settings
from sbx.config.units import show_size
from sbx.control import client
from sbx.errors import SbxError
from sbx.image import store as images
from sbx.provision import sizing
from sbx.provision.images import ensure
from sbx.provision.steps.base import Change, Step
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.vm import disks, host, kvm


def ensure_image(name: str) -> images.Image:
    host.check_programs(guest_arch())
    kvm.choose_accel(load_settings().accel, guest_arch())
    check_arch(image := ensure(name), f'the image "{name}"')
    return image


def check_arch(image: images.Image, what: str) -> None:
    """Agents are installed for the architecture in the settings."""
    if image.arch != guest_arch():
        raise SbxError(
            f"{what} is for {image.arch.name}, and guests here are {guest_arch().name}",
            f"sbx config set arch {image.arch.name}",
        )


class MachineStep(Step):
    def check(self, change: Change) -> None:
        sandbox, spec = change.sandbox, change.spec
        if not change.new and change.agent and images.of(sandbox).is_complete:
            check_arch(images.of(sandbox), f'sandbox "{sandbox.name}"')
        if change.new:
            sizing.set_defaults(sandbox)
            sizing.set_limits(sandbox, spec)
            sandbox.image, sandbox.auth = spec.image or images.DEFAULT, spec.auth or "key"
            sandbox.env, sandbox.agent = spec.env, spec.agent
        else:
            _refuse_other_machine(sandbox, spec)

    def apply(self, change: Change) -> None:
        sandbox, spec = change.sandbox, change.spec
        if change.new:
            _pin_image(sandbox, spec)
        elif spec.env or (spec.agent and not sandbox.agent) or spec.max_lifetime is not None:
            with store.editing(sandbox) as change.sandbox:
                change.sandbox.env |= spec.env
                change.sandbox.agent = change.sandbox.agent or spec.agent
                sizing.set_limits(change.sandbox, Options(max_lifetime=spec.max_lifetime))

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        images.pin(images.of(parent), child)
        for image, name in images.pinned_beside(parent):
            images.pin_beside(image, name, child)


def _pin_image(sandbox: SandboxRecord, wanted: Options) -> None:
    image = ensure_image(sandbox.image)
    least = disks.virtual_size(image.folder / image.manifest.layers[-1])
    if wanted.disk is not None and sandbox.disk < least:
        raise SbxError(
            f'the image "{sandbox.image}" needs a larger disk', f"pass --disk {show_size(least)} or more"
        )
    sandbox.disk = max(sandbox.disk, least)
    store.replace(sandbox)
    client.warm_up(sandbox)
    images.pin(image, sandbox)


def _refuse_other_machine(sandbox: SandboxRecord, wanted: Options) -> None:
    resized = sizing.resized(sandbox, wanted)
    for flag in ("cpus", "memory", "disk"):
        has, asked = getattr(sandbox, flag), getattr(resized, flag)
        if has != asked:
            show = str if flag == "cpus" else show_size
            raise SbxError(
                f'sandbox "{sandbox.name}" exists, with --{flag} {show(has)}',
                f"sbx resize -n {sandbox.name} --{flag} {show(asked)}",
            )
    if wanted.image not in (None, sandbox.image):
        raise SbxError(
            f'sandbox "{sandbox.name}" has the image {sandbox.image}',
            f"sbx upgrade {sandbox.name} --image {wanted.image}",
        )
