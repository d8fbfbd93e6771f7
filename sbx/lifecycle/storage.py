"""The disk space that sbx uses."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from sbx.agents import install, profile, records
from sbx.base import files, paths
from sbx.base.errors import SbxError
from sbx.config.settings import load_settings
from sbx.environment import setups
from sbx.images import custom
from sbx.images import store as images
from sbx.images.store import guest_archive
from sbx.lifecycle import reconcile
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded
from sbx.vm import domain, host, snapshots
from sbx.vm.records import snapshots_dir
from sbx.vm.status import state_of
from sbx.workspace import checkpoints, journal, writer


class Space(msgspec.Struct):
    kind: str
    name: str | None
    size: int


@forwarded("storage.used", cluster="used")
def used() -> list[Space]:
    """A file that several share is counted once, in the first entry that has it."""
    from sbx.lifecycle import removal

    data, cache = paths.data_dir(), paths.cache_dir()
    groups: list[tuple[str, str | None, list[Path]]] = [
        ("images", None, [cache / "images", data / "images"]),
        ("templates", None, [cache / "templates"]),
        ("agents", None, [cache / "layers"]),
        ("set-ups", None, [cache / "set-ups"]),
    ]
    for sandbox in sorted(store.sandboxes(), key=lambda each: each.created or 0):
        apart = (snapshots_dir(sandbox), snapshots.trash_dir(sandbox))
        rest = [path for path in sandbox.folder.glob("*") if path not in apart]
        groups += [("sandbox", sandbox.name, rest), ("snapshots", sandbox.name, [snapshots_dir(sandbox)])]
    groups += [("trash", each.name, [each.folder]) for each in removal.trash_entries()]
    groups += [("trials", None, [data / "trials"])]
    groups += [("checkpoints", None, [checkpoints.top()])]
    groups += [("logs", None, [paths.log_dir()]), ("other", None, [data, cache])]
    counted: files.Counted = set()
    found = [Space(kind, name, files.total_size(places, counted)) for kind, name, places in groups]
    return [each for each in found if each.size or each.kind == "sandbox"]


@forwarded("storage.prune", cluster="prune")
def prune(older_than: float = 0, *, dry_run: bool = False, purge: bool = False) -> list[Space]:
    """Remove what nothing needs and nothing has used for that many seconds, and return it.

    Abandoned sandboxes go to the trash. `purge` deletes them, and empties the trash.
    """
    from sbx.images.store import pin_lock
    from sbx.lifecycle import removal

    removed = [Space("trash", *each) for each in removal.empty_trash(older_than, dry_run, everything=purge)]

    def free(item: Leftover) -> None:
        half_deleted = item.path.suffix == ".gone"
        if older_than and not half_deleted and unused_for(item.path) < older_than:
            return
        name = item.sandbox.name if item.sandbox else item.path.name
        removed.append(Space(item.kind, name, files.own_size([item.path])))
        if dry_run:
            return
        if item.sandbox:
            removal.remove(item.sandbox, purge=purge or item.sandbox.skips_trash)
        elif item.path.is_dir():
            for manifest in item.path.glob("*.json"):
                manifest.unlink()  # first, so that what is half removed is never taken for whole
            shutil.rmtree(item.path, ignore_errors=True)
        else:
            item.path.unlink()

    for item in abandoned_sandboxes():
        free(item)
    with pin_lock():
        for item in files_unneeded():
            free(item)
    return removed


# Removed sandboxes. They are kept within the limits of the settings under [trash].


class TrashedInfo(msgspec.Struct):
    id: str
    name: str
    project: str
    removed: float
    # When the next `rm` or `prune` deletes it, at the latest.
    expires: float
    size: int


@forwarded("storage.list_trash", cluster="list_trash")
def list_trash() -> list[TrashedInfo]:
    """The newest first."""
    keep = load_settings().trash.keep
    return [
        TrashedInfo(
            each.id,
            each.name,
            each.project,
            at := each.removed / 1e9,
            at + keep,
            files.own_size([each.folder]),
        )
        for each in store.in_trash()
    ]


@forwarded("storage.restore", cluster="restore")
def restore(name: str | None) -> str:
    """Bring back the last one of that name or project, without its grants. Returns its name."""
    from sbx.lifecycle import removal

    return removal.restore(name).name


@forwarded("storage.purge", cluster="purge")
def purge(name: str) -> None:
    """Delete those of that name or id."""
    from sbx.lifecycle import removal

    for each in removal.matching_in_trash(name):
        removal.purge(each, "asked")


# Finding what is on the disk and needed by nothing.

# A draft that is younger may be another command's work in progress.
_DRAFT_AGE = 6 * 3600


class Leftover(NamedTuple):
    kind: str
    path: Path
    sandbox: SandboxRecord | None = None


def unused_for(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def abandoned_sandboxes() -> Iterator[Leftover]:
    for sandbox in filter(reconcile.is_abandoned, store.scan()[0]):
        yield Leftover("sandbox", sandbox.folder, sandbox)
    for sandbox in map(store.unreadable_in_trash, store.without_record()):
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
        software = domain.software_key(guest_archive())
        for folder in domain.templates_dir().glob("[!.]*"):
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
            install.layer_file_name(name, each.install, records.version_of(name, each.install))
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
    for folder in (*sandboxes.glob(".*.gone"), *store.trash_dir().glob(".*.gone")):
        yield Leftover("draft", folder)
    for folder in sandboxes.glob("[!.]*/scratch-*"):
        if unused_for(folder) > _DRAFT_AGE:
            yield Leftover("draft", folder)
    for top in (
        images.cached_dir(),
        images.pinned_dir(),
        domain.templates_dir(),
        paths.cache_dir() / "layers",
    ):
        for draft in top.glob(".*.draft"):
            if unused_for(draft) > _DRAFT_AGE:
                yield Leftover("draft", draft)


def files_unneeded() -> list[Leftover]:
    """Hold the images' pin lock until they are gone. Even a sandbox that cannot be read keeps its image."""
    with store.catalogue_lock():
        pinned = images.in_use()
    saved = [Leftover("set-up", folder) for folder in setups.stale()]
    return [*_images(pinned), *_templates(pinned), *_agent_layers(), *_checkpoints(), *_drafts(), *saved]
