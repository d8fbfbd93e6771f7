"""A sandbox's size, image and variables."""

import os
from pathlib import Path

from msgspec.structs import replace

from sbx.base import events
from sbx.base.errors import SbxError, UsageError
from sbx.base.values import show_size
from sbx.config.options import Options
from sbx.config.settings import guest_arch, load_settings
from sbx.images import store as images
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Change, Step
from sbx.vm import disks, host

_MAX_CPUS = 128
_MIN_MEMORY = 512 << 20
_MIN_DISK, _MAX_DISK = 4 << 30, 8 << 40
HOST_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def set_defaults(sandbox: SandboxRecord) -> None:
    """Half the host, up to 4 CPUs and 4G."""
    sandbox.cpus = min(4, max(1, len(os.sched_getaffinity(0)) // 2))
    sandbox.memory = min(4 << 30, max(1, HOST_MEMORY >> 31) << 30)


def set_limits(sandbox: SandboxRecord, options: Options) -> None:
    """Check and apply the limits that `options` name."""
    if options.cpus is not None:
        if not 1 <= options.cpus <= _MAX_CPUS:
            raise UsageError(f"a sandbox cannot have {options.cpus} CPUs", f"give it from 1 to {_MAX_CPUS}")
        sandbox.cpus = options.cpus
    if options.memory is not None:
        sandbox.memory = _within("memory", options.memory, _MIN_MEMORY, HOST_MEMORY)
    if options.disk is not None:
        sandbox.disk = _within("disk", options.disk, _MIN_DISK, _MAX_DISK)
    if options.max_lifetime is not None:
        sandbox.max_lifetime = float(options.max_lifetime) or None


def _within(what: str, size: int, least: int, most: int) -> int:
    if not least <= size <= most:
        raise UsageError(
            f"a sandbox cannot have {show_size(size)} of {what}",
            f"give it from {show_size(least)} to {show_size(most)}",
        )
    return size >> 21 << 21  # whole huge pages


def build_default_image(target: Path, disk: str) -> None:
    from sbx.images.build import build
    from sbx.policy import package_hosts

    host.check_builder()
    events.notice("Building the guest image. This takes a few minutes, and sandboxes then share it.")
    build(target, disk, guest_arch(), package_hosts.of_host(store.project_root()).pip_index)


def ensure_image(name: str) -> images.Image:
    """Only the default one is built if it is missing."""
    host.check_programs(guest_arch())
    host.choose_accel(load_settings().accel, guest_arch())
    if name == images.DEFAULT:
        image = images.ensure_default(build_default_image)
    else:
        image = images.Image(images.name_link(name).resolve())
        if not image.is_complete:
            raise SbxError(f'there is no image "{name}"', "`sbx image ls` lists them")
    check_arch(image, f'the image "{name}"')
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
            set_defaults(sandbox)
            set_limits(sandbox, spec)
            sandbox.image, sandbox.auth = spec.image or images.DEFAULT, spec.auth or "key"
            sandbox.env, sandbox.agent = spec.env, spec.agent
        else:
            _refuse_other_machine(sandbox, spec)

    def apply(self, change: Change) -> None:
        sandbox, spec = change.sandbox, change.spec
        if change.new:
            pin_image(sandbox, spec)
        elif spec.env or (spec.agent and not sandbox.agent) or spec.max_lifetime is not None:
            with store.editing(sandbox) as change.sandbox:
                change.sandbox.env |= spec.env
                change.sandbox.agent = change.sandbox.agent or spec.agent
                set_limits(change.sandbox, Options(max_lifetime=spec.max_lifetime))

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        images.pin(images.of(parent), child)
        for image, name in images.pinned_beside(parent):
            images.pin_beside(image, name, child)


def pin_image(sandbox: SandboxRecord, wanted: Options) -> None:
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
    set_limits(resized := replace(sandbox), wanted)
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
