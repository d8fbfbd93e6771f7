"""`df` and `prune`."""

from typing import Annotated

import typer

from sbx import api
from sbx.api.storage import Space
from sbx.cli import flags, output
from sbx.cli.flags import Json, Only

app = typer.Typer()


def _table(found: list[Space]) -> None:
    output.table(
        ("KIND", "NAME", "SIZE"), [(each.kind, each.name, api.show_size(each.size)) for each in found]
    )


@app.command(epilog="Example: sbx df")
def df(name: Only = None, as_json: Json = False) -> None:
    """Show the disk space that sbx uses. Data that sandboxes share is counted once, for the oldest."""
    found = api.storage.used()
    if name:
        name = api.sandboxes.info(name).name
        found = [each for each in found if each.name == name and each.kind in ("sandbox", "snapshots")]
    if as_json:
        return output.as_json(found)
    return _table([*found, Space("total", "", sum(each.size for each in found))])


@app.command(epilog="Example: sbx prune --older-than 7d")
def prune(
    older_than: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only remove what has not been used for this long.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be removed, and remove nothing.")
    ] = False,
    purge: Annotated[bool, typer.Option("--purge", help="Also empty the trash.")] = False,
    as_json: Json = False,
) -> None:
    """Free disk space: remove unused images, templates and agents, and abandoned sandboxes.

    A sandbox is abandoned if its fork was interrupted, or if it was temporary and its command has died.
    Its snapshots go with it. Other sandboxes are not touched.
    """
    removed = api.storage.prune(flags.duration(older_than) or 0, dry_run=dry_run, purge=purge)
    if as_json:
        return output.as_json(removed)
    if removed:
        _table(removed)
    if not purge and any(each.kind == "sandbox" for each in removed):
        output.notice("Sandboxes that may hold work go to the trash. With --purge they are deleted.")
    freed = api.show_size(sum(each.size for each in removed if purge or each.kind != "sandbox"))
    return output.notice(f"{'Would free' if dry_run else 'Freed'} {freed}.")
