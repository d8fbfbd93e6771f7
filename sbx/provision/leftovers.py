"""Finding what is on the disk and needed by nothing."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sbx.agents import install_scripts, profile, records
from sbx.errors import SbxError
from sbx.image import custom
from sbx.image import store as images
from sbx.image.initramfs import guest_archive
from sbx.project import set_ups
from sbx.provision import ownership
from sbx.state import files, paths, store, trash
from sbx.state.sandbox import SandboxRecord
from sbx.vm import host, templates
from sbx.vm.status import state_of
from sbx.workspace import checkpoints, journal, writer

# A draft that is younger may be another command's work in progress.
_DRAFT_AGE = 6 * 3600


class Leftover(NamedTuple):
    kind: str
    path: Path
    sandbox: SandboxRecord | None = None


def unused_for(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def abandoned_sandboxes() -> Iterator[Leftover]:
    for sandbox in filter(ownership.is_abandoned, store.scan()[0]):
        yield Leftover("sandbox", sandbox.folder, sandbox)
    for sandbox in map(trash.unreadable, store.without_record()):
        yield Leftover("sandbox", sandbox.folder, sandbox)


def _images(pinned: set[str]) -> Iterator[Leftover]:
    kept = {*pinned, *(each.digest for each in custom.named().values())}
    for top, needed in ((images.pinned_dir(), kept), (images.cached_dir(), {images.default_image().digest})):
        for folder in top.glob("[!.]*/"):
            if folder.name not in needed:
                yield Leftover("image", folder)


def _templates(pinned: set[str]) -> Iterator[Leftover]:
    usable = {*pinned, images.default_image().digest, *(each.digest for each in custom.named().values())}
    with contextlib.suppress(SbxError):  # without QEMU there is no telling which are stale
        software = templates.software_key(guest_archive())
        for folder in templates.templates_dir().glob("[!.]*"):
            image, _, rest = folder.name.partition("-")
            if image not in usable or not rest.startswith(software):
                yield Leftover("template", folder)
        for folder in (paths.cache_dir() / "qemu").glob("*"):
            # A running libvirt looks at its emulator again when it adopts a machine.
            if folder.name != host.qemu_identity() and not any(paths.runtime_dir().glob("*/jail.pid")):
                yield Leftover("probe", folder)


def _agent_layers() -> Iterator[Leftover]:
    """A sandbox has a link of its own to each layer that it uses."""
    try:
        current = {
            install_scripts.file_name(name, each.install, records.version_of(name, each.install))
            for name, each in profile.installable().items()
            if each.install
        }
    except SbxError:
        return  # any of them may be that profile's
    for file in (paths.cache_dir() / "layers").glob("[!.]*"):
        if file.name not in current and file.stat().st_nlink == 1:
            yield Leftover("agent", file)


def _checkpoints() -> Iterator[Leftover]:
    """With the journal. A running program keeps them, however long ago it began."""
    mounts = [each for each in store.scan()[0] if each.workspace == "mount" and each.created]
    running = {checkpoints.Store(each.project).folder for each in mounts if state_of(each) != "stopped"}
    for folder in set(checkpoints.top().glob("*")) - running:
        is_old = unused_for(folder) > checkpoints.MAX_AGE and not files.is_locked(folder / "lock")
        if is_old and not journal.is_in_use(folder, writer.is_running):
            yield Leftover("checkpoints", folder)


def _drafts() -> Iterator[Leftover]:
    sandboxes = paths.data_dir() / "sandboxes"
    for folder in (*sandboxes.glob(".*.gone"), *trash.top().glob(".*.gone")):
        yield Leftover("draft", folder)
    for folder in sandboxes.glob("[!.]*/scratch-*"):
        if unused_for(folder) > _DRAFT_AGE:
            yield Leftover("draft", folder)
    for top in (
        images.cached_dir(),
        images.pinned_dir(),
        templates.templates_dir(),
        paths.cache_dir() / "layers",
    ):
        for draft in top.glob(".*.draft"):
            if unused_for(draft) > _DRAFT_AGE:
                yield Leftover("draft", draft)


def files_unneeded() -> list[Leftover]:
    """Hold the images' pin lock until they are gone. Even a sandbox that cannot be read keeps its image."""
    with store.catalogue_lock():
        pinned = images.in_use()
    saved = [Leftover("set-up", folder) for folder in set_ups.stale()]
    return [*_images(pinned), *_templates(pinned), *_agent_layers(), *_checkpoints(), *_drafts(), *saved]
