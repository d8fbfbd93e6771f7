"""sbx diff, pull and push"""

import sys
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from sbx import api
from sbx.api import counted, one_line, some
from sbx.cli import naming, output
from sbx.cli.flags import Json, Name, Yes

if TYPE_CHECKING:
    from sbx.api.work import Flag, PullResult, RepositoryChanges, Synced

app = typer.Typer()

_MOST_COMMITS = 50
_COLOURS = {"+": "32", "-": "31", "@": "36", "d": "1"}
_JSON_KEYS = ("path", "head", "files", "other_branches", "other_repositories")
_SYNCED = {"fetched": "sent as host/{}", "current": "has host/{} already", "merged": "merged host/{}"}


@app.command(cls=naming.WithPaths, epilog="Example: sbx diff --stat -- src")
def diff(
    context: typer.Context,
    stat: Annotated[
        bool, typer.Option("--stat", help="List the changed files instead of the patch.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(metavar="COMMIT", help="Compare with this commit on the host.")
    ] = None,
    run: Annotated[
        bool,
        typer.Option("--run", help="Show what the sandbox has changed since the last run began."),
    ] = False,
    turn: Annotated[
        int | None,
        typer.Option(metavar="NUMBER", help="Show what it changed in this turn of `sbx undo --list`."),
    ] = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Show the sandbox's commits and uncommitted changes.

    Changed files that the host may run later, such as build scripts, are flagged. Except in clone mode, the
    diff has every change since the sandbox was created, including your own edits.
    """
    if run or turn is not None:
        if base is not None:
            raise api.UsageError(f"{'--run' if run else '--turn'} contradicts --base", "keep one of the two")
        _show_run(name, turn, context.meta["tail"], stat, as_json)
        return
    paths = api.work.from_here(name, context.meta["tail"])
    with api.work.diff_with_patches(name, base, paths) as (found, patch):
        if as_json:
            repositories = [
                output.fields(each, *_JSON_KEYS) | {"commits": [commit._asdict() for commit in each.commits]}
                for each in found.repositories
            ]
            flagged = [flag._asdict() for flag in found.flags]
            output.as_json(
                {"repositories": repositories, "flags": flagged} | output.fields(found, "disarmed", "id")
            )
            return
        changed = [
            each
            for each in found.repositories
            if each.commits or each.files or each.uncommitted or each.unmerged_branches
        ]
        for each in changed:
            _show_summary(each)
            show_patch(patch(each, stat), stat)
        if not changed and not found.flags:
            output.notice("No changes.")
        show_flags(found.flags)
        if changed and found.id:
            sys.stdout.flush()
            output.notice(f"To bring exactly this: sbx pull --expect {found.id}")


def _show_run(name: str | None, turn: int | None, paths: list[str], stat: bool, as_json: bool) -> None:
    with api.undo.changes(name, turn, api.work.within(api.undo.project_of(name), paths)) as (found, patch):
        if as_json:
            flagged = [flag._asdict() for flag in found.flags]
            output.as_json(
                output.fields(found, "project", "checkpoint", "files", "moves", "git") | {"flags": flagged}
            )
            return
        for move in found.moves:
            output.result(f"moved    {one_line(move.old)} to {one_line(move.new)}")
        for each in [*found.git, *(found.files if stat else ())]:
            output.result(f"{each.change:<8} {one_line(each.path)}")
        show_patch(() if stat else patch())
        if not (found.files or found.moves or found.git):
            output.notice("No changes.")
        show_flags(found.flags)


def _show_summary(changes: "RepositoryChanges") -> None:
    if changes.path:
        output.result(f"Submodule {one_line(changes.path)}")
    for commit in changes.commits[:_MOST_COMMITS]:
        output.result(f"{commit.id[:10]} {one_line(commit.subject, 200)} ({one_line(commit.author, 60)})")
    if len(changes.commits) > _MOST_COMMITS:
        output.result(f"and {counted(len(changes.commits) - _MOST_COMMITS, 'earlier commit')}")
    if changes.uncommitted:
        output.result(f"Uncommitted: {some(changes.uncommitted, 10)}")
    if changes.unmerged_branches:
        output.result(f"Not shown here, but `sbx pull` brings them too: {some(changes.unmerged_branches)}")
    output.result("")


def show_patch(patch: Iterable[bytes], stat: bool = False) -> None:
    coloured = output.has_colour(sys.stdout) and not stat
    for piece in patch:
        text = api.visible(piece.decode(errors="backslashreplace"))
        code = _COLOURS.get(text[0]) if coloured and text.endswith("\n") else None
        sys.stdout.write(f"\x1b[{code}m{text[:-1]}\x1b[0m\n" if code else text)


def show_flags(flags: "list[Flag]") -> None:
    if lines := api.work.flag_lines(flags):
        output.result("\n".join(["", *lines]))


@app.command(cls=naming.WithPaths, epilog="Example: sbx pull --apply")
def pull(
    context: typer.Context,
    apply: Annotated[bool, typer.Option("--apply", help="Also merge the changes into your files.")] = False,
    sign: Annotated[
        bool, typer.Option("--sign", help="Also put signed copies of the commits on sbx/NAME+signed.")
    ] = False,
    expect: Annotated[
        str | None, typer.Option(metavar="ID", help="Pull only if the work is still what `sbx diff` showed.")
    ] = None,
    name: Name = None,
    yes: Yes = False,
) -> None:
    """Bring a cloned sandbox's work to the host, on the branch sbx/NAME.

    It brings commits and uncommitted changes. Your files, index and HEAD stay as they are. --apply also
    changes your files, unless there is a conflict. With paths, it brings only their changes, as one commit
    on sbx/NAME+paths.
    """
    paths = api.work.from_here(name, context.meta["tail"])
    try:
        _show_pulled(
            output.confirming(
                partial(api.work.pull, name, apply=apply, paths=paths, sign=sign, expect=expect), yes
            )
        )
    except api.ConflictError as error:
        _show_pulled(error.result)
        raise


def _show_pulled(result: "PullResult") -> None:
    for branch in result.branches:
        parts = [counted(branch.commits, "commit")] if branch.commits else []
        if branch.uncommitted:
            parts.append(f"{counted(branch.uncommitted, 'uncommitted file')} in a last commit")
        where = f" in {one_line(branch.repository)}" if branch.repository else ""
        output.result(f"{branch.name}{where}: {', and '.join(parts)}")
        if branch.replaced:
            output.notice(f"{branch.name} was at {branch.replaced[:10]}, which its reflog keeps.")
    if result.applied is not None:
        output.result(f"Changed {counted(result.applied, 'file')} in {one_line(result.project)}")
        if result.changed:
            output.result(f"  {some(result.changed, 50)}")
    show_flags(result.flags)


@app.command(epilog="Example: sbx push")
def push(
    merge: Annotated[bool, typer.Option(help="Merge your HEAD into the sandbox's branch.")] = True,
    name: Name = None,
) -> None:
    """Send your new commits to a cloned sandbox.

    There, your branches are called host/BRANCH. The sandbox keeps its uncommitted work.
    On a conflict nothing is merged.
    """
    try:
        _show_synced(api.work.sync(name, merge=merge))
    except api.ConflictError as error:
        _show_synced(error.result)
        raise


def _show_synced(done: "list[Synced]") -> None:
    for each in done:
        output.result(one_line(f"{each.place}: {_SYNCED[each.outcome].format(each.branch)}"))
