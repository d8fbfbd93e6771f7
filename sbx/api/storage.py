"""The disk space that sbx uses."""

import shutil
from pathlib import Path

import msgspec

from sbx.control.routing import forwarded
from sbx.state import paths, store, usage
from sbx.vm import snapshot_trash
from sbx.vm.records import snapshots_dir
from sbx.workspace import checkpoints


class Space(msgspec.Struct):
    kind: str
    name: str | None
    size: int


@forwarded("storage.used", cluster="used")
def used() -> list[Space]:
    """A file that several share is counted once, in the first entry that has it."""
    from sbx.provision import trash as emptying

    data, cache = paths.data_dir(), paths.cache_dir()
    groups: list[tuple[str, str | None, list[Path]]] = [
        ("images", None, [cache / "images", data / "images"]),
        ("templates", None, [cache / "templates"]),
        ("agents", None, [cache / "layers"]),
        ("set-ups", None, [cache / "set-ups"]),
    ]
    for sandbox in sorted(store.sandboxes(), key=lambda each: each.created or 0):
        apart = (snapshots_dir(sandbox), snapshot_trash.top(sandbox))
        rest = [path for path in sandbox.folder.glob("*") if path not in apart]
        groups += [("sandbox", sandbox.name, rest), ("snapshots", sandbox.name, [snapshots_dir(sandbox)])]
    groups += [("trash", each.name, [each.folder]) for each in emptying.entries()]
    groups += [("trials", None, [data / "trials"])]
    groups += [("checkpoints", None, [checkpoints.top()])]
    groups += [("logs", None, [paths.log_dir()]), ("other", None, [data, cache])]
    counted: usage.Counted = set()
    found = [Space(kind, name, usage.total(places, counted)) for kind, name, places in groups]
    return [each for each in found if each.size or each.kind == "sandbox"]


@forwarded("storage.prune", cluster="prune")
def prune(older_than: float = 0, *, dry_run: bool = False, purge: bool = False) -> list[Space]:
    """Remove what nothing needs and nothing has used for that many seconds, and return it.

    Abandoned sandboxes go to the trash. `purge` deletes them, and empties the trash.
    """
    from sbx.image.store import pin_lock
    from sbx.provision import leftovers, removal
    from sbx.provision import trash as emptying

    removed = [Space("trash", *each) for each in emptying.empty(older_than, dry_run, everything=purge)]

    def free(item: leftovers.Leftover) -> None:
        half_deleted = item.path.suffix == ".gone"
        if older_than and not half_deleted and leftovers.unused_for(item.path) < older_than:
            return
        name = item.sandbox.name if item.sandbox else item.path.name
        removed.append(Space(item.kind, name, usage.own([item.path])))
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

    for item in leftovers.abandoned_sandboxes():
        free(item)
    with pin_lock():
        for item in leftovers.files_unneeded():
            free(item)
    return removed
