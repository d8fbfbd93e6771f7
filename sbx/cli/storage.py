"""`df` and `prune`."""

import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from sbx.cli import flags, output
from sbx.cli.common import Json
from sbx.config.units import parse_duration, show_size
from sbx.state import paths, store, usage
from sbx.vm.records import snapshots_dir

app = typer.Typer()


def _rows() -> list[dict[str, Any]]:
    """A file that several share is counted once, in the first row that has it."""
    data, cache = paths.data_dir(), paths.cache_dir()
    groups: list[tuple[str, str | None, list[Path]]] = [
        ("images", None, [cache / "images", data / "images"]),
        ("templates", None, [cache / "templates"]),
        ("agents", None, [cache / "layers"]),
    ]
    for sandbox in sorted(store.sandboxes(), key=lambda each: each.created or 0):
        rest = [path for path in sandbox.folder.glob("*") if path != snapshots_dir(sandbox)]
        groups += [("sandbox", sandbox.name, rest), ("snapshots", sandbox.name, [snapshots_dir(sandbox)])]
    groups += [("logs", None, [paths.log_dir()]), ("other", None, [data, cache])]
    counted: usage.Counted = set()
    rows = [
        {"kind": kind, "name": name, "size": usage.total(places, counted)} for kind, name, places in groups
    ]
    return [row for row in rows if row["size"] or row["kind"] == "sandbox"]


@app.command(epilog="Example: sbx df")
def df(as_json: Json = False) -> None:
    """Show the disk space that sbx really uses. What is shared is counted once."""
    rows = _rows()
    if as_json:
        return output.as_json(rows)
    lines = [(row["kind"], row["name"], show_size(row["size"])) for row in rows]
    total = ("total", "", show_size(sum(row["size"] for row in rows)))
    return output.table(("KIND", "NAME", "SIZE"), [*lines, total])


@app.command(epilog="Example: sbx prune --older-than 7d")
def prune(
    older_than: Annotated[
        str | None,
        typer.Option("--older-than", metavar="TIME", help="Keep what was made or used more lately."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list it.")] = False,
    yes: flags.NeedlessYes = False,
    as_json: Json = False,
) -> None:
    """Free what nothing needs: old images, templates and agents. Sandboxes and snapshots stay."""
    from sbx.cli import leftovers, removal
    from sbx.image.store import pin_lock

    age = parse_duration(older_than) if older_than is not None else 0
    removed: list[dict[str, Any]] = []

    def free(item: leftovers.Leftover) -> None:
        if age and leftovers.unused_for(item.path) < age:
            return
        name = item.sandbox.name if item.sandbox else item.path.name
        removed.append({"kind": item.kind, "name": name, "size": usage.own([item.path])})
        if dry_run:
            return
        if item.sandbox:
            removal.remove(item.sandbox)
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
    if as_json:
        return output.as_json(removed)
    if removed:
        output.table(
            ("KIND", "NAME", "SIZE"), [(row["kind"], row["name"], show_size(row["size"])) for row in removed]
        )
    freed = show_size(sum(row["size"] for row in removed))
    return output.notice(f"{'Would free' if dry_run else 'Freed'} {freed}.")
