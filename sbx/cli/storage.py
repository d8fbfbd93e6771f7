"""`df` and `prune`."""

from typing import Annotated

import typer

from sbx import api
from sbx.api.storage import Space
from sbx.cli import flags, output
from sbx.cli.flags import Json

app = typer.Typer()


def _table(found: list[Space]) -> None:
    output.table(
        ("KIND", "NAME", "SIZE"), [(each.kind, each.name, api.show_size(each.size)) for each in found]
    )


@app.command(epilog="Example: sbx df")
def df(as_json: Json = False) -> None:
    """Show the disk space that sbx really uses. What is shared is counted once."""
    found = api.storage.used()
    if as_json:
        return output.as_json(found)
    return _table([*found, Space("total", "", sum(each.size for each in found))])


@app.command(epilog="Example: sbx prune --older-than 7d")
def prune(
    older_than: Annotated[
        str | None,
        typer.Option("--older-than", metavar="TIME", help="Keep what was made or used more lately."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list it.")] = False,
    purge: Annotated[bool, typer.Option("--purge", help="Also empty the trash.")] = False,
    yes: flags.NeedlessYes = False,
    as_json: Json = False,
) -> None:
    """Free what nothing needs: old images, templates and agents. Sandboxes and snapshots stay."""
    removed = api.storage.prune(flags.duration(older_than) or 0, dry_run=dry_run, purge=purge)
    if as_json:
        return output.as_json(removed)
    if removed:
        _table(removed)
    if not purge and any(each.kind == "sandbox" for each in removed):
        output.notice("A sandbox that could hold work goes to the trash first; --purge deletes it.")
    freed = api.show_size(sum(each.size for each in removed if purge or each.kind != "sandbox"))
    return output.notice(f"{'Would free' if dry_run else 'Freed'} {freed}.")
