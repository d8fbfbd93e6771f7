"""Having an image ready for a sandbox, and saying when one is old."""

from pathlib import Path

from sbx.base import events
from sbx.base.errors import SbxError
from sbx.images import store
from sbx.images.store import DEFAULT, Image
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.store import project_root


def ensure(name: str) -> Image:
    """The default one is built if it is missing."""
    if name == DEFAULT:
        return store.ensure_default(events.notice, _build)
    image = Image(store.name_link(name).resolve())
    if not image.is_complete:
        raise SbxError(f'there is no image "{name}"', "`sbx image ls` lists them")
    return image


def update_default() -> Image:
    if store.name_link(DEFAULT).exists():
        raise SbxError(
            "the default image was pulled, so sbx does not build it",
            "pull a newer one with --force, or `sbx image rm default` to build your own",
        )
    return store.ensure_default(events.notice, _build, anew=True)


def _build(target: Path, disk: str) -> None:
    from sbx.config.settings import guest_arch
    from sbx.images.build import build
    from sbx.policy import package_hosts
    from sbx.vm import host

    host.check_builder()
    events.notice("Building the guest image. This takes a few minutes, and sandboxes then share it.")
    build(target, disk, guest_arch(), events.notice, package_hosts.of_host(project_root()).pip_index)


def advice(sandbox: SandboxRecord) -> str | None:
    """A sentence, if its image is old."""
    try:
        if not (days := Image(sandbox.folder / "image").manifest.days_if_old):
            return None
    except FileNotFoundError:
        return None
    is_default = sandbox.image == DEFAULT
    latest = store.default_image() if is_default else Image(store.name_link(sandbox.image).resolve())
    steps = [f"`sbx upgrade {sandbox.name}`"]
    if not latest.is_complete or latest.manifest.days_if_old:
        steps = ["`sbx image update`", *[f"`sbx image build {sandbox.image}`"] * (not is_default), *steps]
    return f'the kernel and system of "{sandbox.name}" are {days} days old: {", then ".join(steps)}'
