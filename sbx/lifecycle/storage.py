"""The disk space that sbx uses: showing it, pruning what nothing needs, and the trash."""

import contextlib
import itertools
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from sbx.agents import install, profile, records
from sbx.audit.log import note
from sbx.base import files, paths
from sbx.base.errors import NotFoundError, SbxError
from sbx.config.settings import load_settings
from sbx.environment import setups
from sbx.images import store as images
from sbx.lifecycle import reconcile, removal
from sbx.lifecycle.steps import STEPS
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded
from sbx.vm import domain, host, snapshots
from sbx.vm.records import snapshots_dir
from sbx.vm.status import state_of
from sbx.workspace import checkpoints, journal

# A draft that is younger may be another command's work in progress.
_DRAFT_AGE = 6 * 3600

# The kind and the path of each thing that nothing needs.
Leftovers = Iterable[tuple[str, Path]]


class Space(msgspec.Struct):
    kind: str
    name: str | None
    size: int


@forwarded("storage.used", cluster="used")
def used() -> list[Space]:
    """A file that several share is counted once, in the first entry that has it."""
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
    removed = [Space("trash", *each) for each in removal.empty_trash(older_than, dry_run, everything=purge)]

    def is_due(kind: str, name: str, path: Path) -> bool:
        half_deleted = path.suffix == ".gone"
        if older_than and not half_deleted and _unused_for(path) < older_than:
            return False
        removed.append(Space(kind, name, files.own_size([path])))
        return not dry_run

    abandoned = filter(reconcile.is_abandoned, store.scan()[0])
    for sandbox in itertools.chain(abandoned, map(store.unreadable_in_trash, store.without_record())):
        if is_due("sandbox", sandbox.name, sandbox.folder):
            removal.remove(sandbox, purge=purge or sandbox.skips_trash)
    with images.pin_lock():
        for kind, path in _unneeded():
            if is_due(kind, path.name, path):
                _delete(path)
    return removed


def _delete(path: Path) -> None:
    if path.is_dir():
        for manifest in path.glob("*.json"):
            manifest.unlink()  # first, so that what is half removed is never taken for whole
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink()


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
    keep, found = load_settings().trash.keep, []
    for each in store.in_trash():
        removed, size = each.removed / 1e9, files.own_size([each.folder])
        found.append(TrashedInfo(each.id, each.name, each.project, removed, removed + keep, size))
    return found


@forwarded("storage.restore", cluster="restore")
def restore(name: str | None) -> str:
    """Bring back the last one of that name or project, with no more access than a fork. Returns its name."""
    with store.trash_lock():
        if not (found := removal.matching_in_trash(name)):
            what = "no sandbox of this project" if name is None else f'no sandbox "{name}"'
            raise NotFoundError(f"the trash holds {what}", "`sbx ls --trash` lists it")
        entry = found[0]
        try:
            record = SandboxRecord.load(entry.folder / "sandbox.json")
        except FileNotFoundError:
            raise SbxError(f"{entry.folder} has no sandbox.json", "put it back, and try again") from None
        # While it is still in the trash, so that an interruption cannot leave it with its grants.
        for step in STEPS:
            step.withdraw(entry)
        with store.catalogue_lock():
            others = store.scan()[0]
            if store.lookup(record.name):
                record.name = store.free_name(record.name)
            record.primary &= not any(each.primary and each.project == record.project for each in others)
            record.temporary, record.skips_trash, record.include = False, False, []
            record.is_cut_off |= bool(record.task)
            record.save(entry.folder / "sandbox.json")
            note(record, "lifecycle", event="undo-remove")
            entry.folder.rename(record.folder)
    for step in STEPS:
        step.listed(record)
    return record.name


@forwarded("storage.purge", cluster="purge")
def purge(name: str) -> None:
    """Delete those of that name or id."""
    for each in removal.matching_in_trash(name):
        removal.purge(each, "asked")


def _unused_for(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def _images(kept: set[str]) -> Leftovers:
    for top, needed in ((images.pinned_dir(), kept), (images.cached_dir(), {images.default_image().digest})):
        for folder in top.glob("[!.]*/"):
            if folder.name not in needed:
                yield "image", folder


def _templates(kept: set[str]) -> Leftovers:
    usable = {*kept, images.default_image().digest}
    with contextlib.suppress(SbxError):  # without QEMU there is no telling which are stale
        software = domain.software_key(images.guest_archive())
        for folder in domain.templates_dir().glob("[!.]*"):
            image, _, rest = folder.name.partition("-")
            if image not in usable or not rest.startswith(software):
                yield "template", folder
        for folder in (paths.cache_dir() / "qemu").glob("*"):
            # A running libvirt looks at its emulator again when it adopts a machine.
            if folder.name != host.qemu_identity() and not any(paths.runtime_dir().glob("*/jail.pid")):
                yield "probe", folder


def _agent_layers() -> Leftovers:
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
            yield "agent", file


def _checkpoints() -> Leftovers:
    """With the journal. A running program keeps them, however long ago it began."""
    mounts = [each for each in store.scan()[0] if each.workspace == "mount" and each.created]
    running = {checkpoints.Store(each.project).folder for each in mounts if state_of(each) != "stopped"}
    for folder in set(checkpoints.top().glob("*")) - running:
        is_old = _unused_for(folder) > checkpoints.MAX_AGE and not files.is_locked(folder / "lock")
        if is_old and not journal.is_in_use(folder):
            yield "checkpoints", folder


def _drafts() -> Leftovers:
    sandboxes, pinned = paths.data_dir() / "sandboxes", images.pinned_dir()
    for folder in (*sandboxes.glob(".*.gone"), *store.trash_dir().glob(".*.gone")):
        yield "draft", folder
    drafts = list(sandboxes.glob("[!.]*/scratch-*"))
    # Older releases left these.
    drafts += [each for each in pinned.glob(".work-*") if not files.is_locked(each / ".lock")]
    for top in (images.cached_dir(), pinned, domain.templates_dir(), paths.cache_dir() / "layers"):
        drafts += top.glob(".*.draft")
    yield from (("draft", each) for each in drafts if _unused_for(each) > _DRAFT_AGE)


def _unneeded() -> Leftovers:
    """Hold the images' pin lock until they are gone. Even a sandbox that cannot be read keeps its image."""
    with store.catalogue_lock():
        kept = images.in_use()
    kept |= {each.digest for each in images.named().values()}
    saved = [("set-up", folder) for folder in setups.stale()]
    return [*_images(kept), *_templates(kept), *_agent_layers(), *_checkpoints(), *_drafts(), *saved]
