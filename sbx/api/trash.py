"""Removed sandboxes. They are kept within the limits of the settings under [trash]."""

import msgspec

from sbx.config.settings import load_settings
from sbx.control.routing import forwarded
from sbx.state import trash, usage


class TrashedInfo(msgspec.Struct):
    id: str
    name: str
    project: str
    removed: float
    # When the next `rm` or `prune` deletes it, at the latest.
    expires: float
    size: int


@forwarded("trash.list_all", cluster="list_trash")
def list_all() -> list[TrashedInfo]:
    """The newest first."""
    keep = load_settings().trash.keep
    return [
        TrashedInfo(
            each.id, each.name, each.project, at := each.removed / 1e9, at + keep, usage.own([each.folder])
        )
        for each in trash.entries()
    ]


@forwarded("trash.restore", cluster="restore")
def restore(name: str | None) -> str:
    """Bring back the last one of that name or project, without its grants. Returns its name."""
    from sbx.provision import trash as removed

    return removed.restore(name).name


@forwarded("trash.purge", cluster="purge")
def purge(name: str) -> None:
    """Delete those of that name or id."""
    from sbx.provision import trash as removed

    for each in removed.matching(name):
        removed.purge(each, "asked")
