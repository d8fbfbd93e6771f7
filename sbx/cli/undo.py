"""sbx undo"""

from typing import TYPE_CHECKING, Annotated

import typer

from sbx import api
from sbx.api import counted, one_line, some
from sbx.cli import flags, output, records
from sbx.cli.flags import Json, Name

if TYPE_CHECKING:
    from sbx.api.undo import Changes, TurnInfo

app = typer.Typer()

_JSON_KEYS = ("project", "checkpoint", "files", "moves", "git", "merged", "kept", "kept_as")
_MOST_KEPT = 20


@app.command(epilog="Example: sbx undo src/app.py")
def undo(
    paths: Annotated[
        flags.Many, typer.Argument(metavar="PATH", help="Only these files, folders or globs.")
    ] = None,
    turn: Annotated[
        int | None, typer.Option(metavar="NUMBER", help="Undo this turn, and keep later ones.")
    ] = None,
    to: Annotated[
        int | None, typer.Option(metavar="NUMBER", help="Undo this turn and all later ones.")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the turns.")] = False,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Undo the agent's last changes to your files and git branches.

    It takes back one turn; --list shows them. Repeat it to go further back. Your own edits stay, except in
    mount mode. An undo can itself be undone.
    """
    if listing:
        headings = ("NUMBER", "TIME", "PROGRAM", "SANDBOX", "FILES")
        return output.listing(api.undo.list_all(name), as_json, headings, _row)
    chosen = api.work.within(api.undo.project_of(name), paths or ())
    try:
        done = api.undo.undo(name, to, chosen, turn=turn)
    except api.ConflictError as error:
        if not as_json and error.result.kept_as:
            _show(error.result)
        raise
    return output.as_json(output.fields(done, *_JSON_KEYS)) if as_json else _show(done)


def _row(turn: "TurnInfo") -> tuple[object, ...]:
    program = one_line(turn.program or turn.before, 40)
    if turn.prompt:
        program += f", prompt {turn.prompt}"
    if turn.undoes:
        program += f" of {some(list(map(str, turn.undoes)), 3)}"
    if turn.undone:
        program += " (undone)"
    return turn.number, records.moment(turn.time), program, turn.sandbox, some(turn.files, 3)


def _show(done: "Changes") -> None:
    for verb, kinds in (("Restored", ("modified", "deleted")), ("Removed", ("added",))):
        if names := [each.path for each in done.files if each.change in kinds]:
            output.result(
                f"{verb} {counted(len(names), 'file')} in {one_line(done.project)}: {some(names, 20)}"
            )
    if done.moves:
        output.result(f"Moved back: {some([f'{each.new} to {each.old}' for each in done.moves], 10)}")
    if merged := [path for path in done.merged if path not in done.kept]:
        output.result(f"Merged with later edits: {some(merged, 20)}")
    if done.git:
        output.result(f"Put back in git: {some([each.path for each in done.git], 10)}")
    for path, why in list(done.kept.items())[:_MOST_KEPT]:
        how = "is taken back only in part" if path in done.merged else "stays as it is"
        output.warn(f"{one_line(path)} {how}: {one_line(why)}")
    if len(done.kept) > _MOST_KEPT:
        output.warn(f"{len(done.kept) - _MOST_KEPT} more stay as they are")
    if done.kept_as:
        output.notice(f"`sbx undo --turn {done.kept_as}` takes this back.")
    elif done.checkpoint:
        output.notice(f"Nothing is left to take back of turn {done.checkpoint}.")
    else:
        output.notice("Nothing to undo.")
