"""sbx undo"""

from typing import Annotated

import typer

from sbx import api
from sbx.api import counted, one_line, some
from sbx.cli import flags, output, records
from sbx.cli.flags import Json, Name

app = typer.Typer()


@app.command(epilog="Example: sbx undo src/app.py")
def undo(
    paths: Annotated[
        flags.Many, typer.Argument(metavar="PATH", help="Only these files, folders or globs.")
    ] = None,
    number: Annotated[
        int | None, typer.Option("--to", metavar="NUMBER", help="Go back to this checkpoint instead.")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the checkpoints.")] = False,
    name: Name = None,
    yes: flags.NeedlessYes = False,
    as_json: Json = False,
) -> None:
    """Put the project's files and git's refs back to how they were before the last run.

    That includes your own edits since. The present state becomes a checkpoint first, so nothing is lost.
    """
    if listing:
        found = api.undo.list_all(name)
        rows = [(each.number, records.moment(each.time), each.before, each.sandbox) for each in found]
        return (
            output.as_json(found) if as_json else output.table(("NUMBER", "TIME", "BEFORE", "SANDBOX"), rows)
        )
    done = api.undo.undo(name, number, api.work.within(api.undo.project_of(name), paths or ()))
    if as_json:
        return output.as_json(output.fields(done, "project", "checkpoint", "files", "git", "kept_as"))
    if done.kept_as is None:
        return output.notice("Nothing has changed since.")
    for verb, kinds in (("Restored", ("modified", "deleted")), ("Removed", ("added",))):
        if names := [each.path for each in done.files if each.change in kinds]:
            output.result(
                f"{verb} {counted(len(names), 'file')} in {one_line(done.project)}: {some(names, 20)}"
            )
    if done.git:
        output.result(f"Put back in git: {some([each.path for each in done.git], 10)}")
    return output.notice(f"`sbx undo --to {done.kept_as}` takes this back.")
