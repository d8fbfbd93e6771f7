"""The commands for a sandbox's files: reviewing and undoing changes, copying, and choosing what is shared."""

import re
import sys
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sbx import api
from sbx.base.errors import ConflictError, UsageError
from sbx.base.text import counted, one_line, some, visible
from sbx.base.values import Flag, Size
from sbx.cli import flags, output
from sbx.cli.flags import Json, Name, Word, Yes, add_group

if TYPE_CHECKING:
    from sbx.workspace import review

app = typer.Typer()

_MOST_COMMITS = 50
_COLOURS = {"+": "32", "-": "31", "@": "36", "d": "1"}
_JSON_KEYS = ("path", "head", "files", "other_branches", "other_repositories")
_RUN_JSON_KEYS = ("project", "checkpoint", "files", "moves", "git")
_SYNCED = {"fetched": "sent as host/{}", "current": "has host/{} already", "merged": "merged host/{}"}


@app.command(cls=flags.WithPaths, epilog="Example: sbx diff --stat -- src")
def diff(
    context: typer.Context,
    stat: Annotated[bool, Flag("List the changed files instead of the patch.")] = False,
    base: Annotated[str | None, Flag("Compare with this commit on the host.", "COMMIT")] = None,
    run: Annotated[bool, Flag("Show what the sandbox has changed since the last run began.")] = False,
    turn: Annotated[
        int | None, Flag("Show what it changed in this turn of `sbx undo --list`.", "NUMBER")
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
            raise UsageError(f"{'--run' if run else '--turn'} contradicts --base", "keep one of the two")
        _show_run(name, turn, context.meta["tail"], stat, as_json)
        return
    paths = api.workspace.from_here(name, context.meta["tail"])
    with api.workspace.diff_with_patches(name, base, paths) as (found, patch):
        if as_json:
            repositories = [
                output.fields(each, *_JSON_KEYS) | {"commits": [commit._asdict() for commit in each.commits]}
                for each in found.repositories
            ]
            listed = {"repositories": repositories, "flags": [flag._asdict() for flag in found.flags]}
            output.as_json(listed | output.fields(found, "disarmed", "id"))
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
            output.notice(f"To pull exactly these changes: sbx pull --expect {found.id}")


def _show_run(name: str | None, turn: int | None, paths: list[str], stat: bool, as_json: bool) -> None:
    chosen = api.workspace.within(api.undo.project_of(name), paths)
    with api.undo.changes(name, turn, chosen) as (found, patch):
        if as_json:
            flagged = [flag._asdict() for flag in found.flags]
            output.as_json(output.fields(found, *_RUN_JSON_KEYS) | {"flags": flagged})
            return
        for move in found.moves:
            output.result(f"moved    {one_line(move.old)} to {one_line(move.new)}")
        for each in [*found.git, *(found.files if stat else ())]:
            output.result(f"{each.change:<8} {one_line(each.path)}")
        show_patch(() if stat else patch())
        if not (found.files or found.moves or found.git):
            output.notice("No changes.")
        show_flags(found.flags)


def _show_summary(changes: "api.workspace.RepositoryChanges") -> None:
    if changes.path:
        output.result(f"Submodule {one_line(changes.path)}")
    for commit in changes.commits[:_MOST_COMMITS]:
        output.result(f"{commit.id[:10]} {one_line(commit.subject, 200)} ({one_line(commit.author, 60)})")
    if len(changes.commits) > _MOST_COMMITS:
        output.result(f"and {counted(len(changes.commits) - _MOST_COMMITS, 'earlier commit')}")
    if changes.uncommitted:
        output.result(f"Uncommitted: {some(changes.uncommitted, 10)}")
    if changes.unmerged_branches:
        output.result(f"Other branches, which `sbx pull` also fetches: {some(changes.unmerged_branches)}")
    output.result("")


def show_patch(patch: Iterable[bytes], stat: bool = False) -> None:
    coloured = output.has_colour(sys.stdout) and not stat
    for piece in patch:
        text = visible(piece.decode(errors="backslashreplace"))
        code = _COLOURS.get(text[0]) if coloured and text.endswith("\n") else None
        sys.stdout.write(f"\x1b[{code}m{text[:-1]}\x1b[0m\n" if code else text)


def show_flags(flags: "list[review.Flag]") -> None:
    from sbx.workspace.review import flag_lines

    if lines := flag_lines(flags):
        output.result("\n".join(["", *lines]))


@app.command(cls=flags.WithPaths, epilog="Example: sbx pull --apply")
def pull(
    context: typer.Context,
    apply: Annotated[bool, Flag("Also merge the changes into your files.")] = False,
    sign: Annotated[bool, Flag("Also put signed copies of the commits on sbx/NAME+signed.")] = False,
    expect: Annotated[
        str | None, Flag("Pull only if the work is still what `sbx diff` showed.", "ID")
    ] = None,
    name: Name = None,
    yes: Yes = False,
) -> None:
    """Bring a cloned sandbox's work to the host, on the branch sbx/NAME.

    It brings commits and uncommitted changes. Your files, index and HEAD stay as they are. --apply also
    changes your files, unless there is a conflict. With paths, it brings only their changes, as one commit
    on sbx/NAME+paths.
    """
    paths = api.workspace.from_here(name, context.meta["tail"])
    pulling = partial(api.workspace.pull, name, apply=apply, paths=paths, sign=sign, expect=expect)
    try:
        _show_pulled(output.confirming(pulling, yes))
    except ConflictError as error:
        _show_pulled(error.result)
        raise


def _show_pulled(result: "api.workspace.PullResult") -> None:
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
    merge: Annotated[
        bool, Flag("Merge your HEAD into the sandbox's branch.", name="--merge/--no-merge")
    ] = True,
    name: Name = None,
) -> None:
    """Send your new commits to a cloned sandbox.

    There, your branches are called host/BRANCH. The sandbox keeps its uncommitted work.
    On a conflict nothing is merged.
    """
    try:
        _show_synced(api.workspace.sync(name, merge=merge))
    except ConflictError as error:
        _show_synced(error.result)
        raise


def _show_synced(done: "list[api.workspace.Synced]") -> None:
    for each in done:
        output.result(one_line(f"{each.place}: {_SYNCED[each.outcome].format(each.branch)}"))


_IN_SANDBOX = re.compile(r"([A-Za-z0-9][\w.-]*)?:(.*)", re.DOTALL)


@app.command(epilog="Example: sbx cp :dist/report.html .")
def cp(
    source: Annotated[str, Word("SRC", "A file or a folder. FOLDER/. copies only its contents.")],
    target: Annotated[str, Word("DST", "Its new name, or a folder to put it in.")],
    user: Annotated[str, Flag("Read or write as this user of the sandbox.", "USER", "-u")] = "agent",
    max_size: Annotated[
        Size | None, Flag("The size limit for a copy out of the sandbox. Default: 10G.", "SIZE")
    ] = None,
    name: Name = None,
) -> None:
    """Copy a file or a folder into or out of a sandbox.

    Write a path in the sandbox as :PATH or NAME:PATH. If a host path has a colon, start it with ./
    """
    outward, inward = _IN_SANDBOX.fullmatch(source), _IN_SANDBOX.fullmatch(target)
    if not (inside := outward or inward) or (outward and inward) or not source or not target:
        raise UsageError(
            "one of the two paths must be in the sandbox, and one on the host",
            "write the sandbox's as :PATH or NAME:PATH, like `sbx cp notes.txt :/tmp/`",
        )
    name = inside[1] or name
    if outward:
        copied = api.workspace.copy_out(name, inside[2], target, user=user, limit=max_size, from_here=True)
    else:
        copied = api.workspace.copy_in(name, source, inside[2], user=user, from_here=True)
    output.notice(f"Copied {copied}.")


mount = add_group(app, "mount", "Share more folders with a sandbox.", "sbx mount add ../data:ro")
hide = add_group(app, "hide", "Hide files from a sandbox.", "sbx hide add 'secrets/*'")
include = add_group(app, "include", "Sync files that git ignores.", "sbx include add dist/")

_MOUNT = Word("HOST[:GUEST][:ro]", "A folder or a file.")
_MOUNTED = Word("PATH", "The host's path or the guest's.")
_GLOB = Word("GLOB", "A pattern, as in a .gitignore.")
Globs = Annotated[list[str], _GLOB]


def _share_command(group: typer.Typer, verb: str, argument: str, word: Word, does: str, example: str) -> None:
    """Add a command that gives its words to `change_shares` as that argument."""
    explained = f"{does} A running sandbox is restarted, and keeps its disk."

    @group.command(verb, help=explained, epilog=f"Example: sbx {example}")
    def change(words: Annotated[list[str], word], name: Name = None, yes: Yes = False) -> None:
        given: dict[str, Any] = {argument: words}
        output.confirming(partial(api.workspace.change_shares, name, **given), yes)


_share_command(mount, "add", "mount", _MOUNT, "Mount folders.", "mount add ../data:/data:ro")
_share_command(mount, "rm", "unmount", _MOUNTED, "Remove mounts.", "mount rm /data")
_share_command(hide, "add", "hide", _GLOB, "Hide matching files.", "hide add 'secrets/*'")
_share_command(hide, "rm", "unhide", _GLOB, "Stop hiding matching files.", "hide rm 'secrets/*'")


@mount.command("ls", epilog="Example: sbx mount ls --json")
def list_mounts(name: Name = None, as_json: Json = False) -> None:
    """List the mounts, other than the project itself."""
    found, headings = api.workspace.mounts(name), ("HOST", "GUEST", "ACCESS")
    output.listing(found, as_json, headings, lambda it: (it.host, it.guest, "ro" if it.read_only else "rw"))


@hide.command("ls", epilog="Example: sbx hide ls --json")
def list_globs(name: Name = None, as_json: Json = False) -> None:
    """List the hidden globs. Files named like secrets, such as .env, are hidden too."""
    output.listing(api.workspace.hidden(name), as_json, ["GLOB"], lambda glob: [glob])


@include.command("add", epilog="Example: sbx include add dist/")
def add_included(globs: Globs, name: Name = None) -> None:
    """Sync matching files both ways, even if git ignores them. The sandbox keeps running."""
    api.workspace.change_included(name, add=globs)


@include.command("rm", epilog="Example: sbx include rm dist/")
def remove_included(globs: Globs, name: Name = None) -> None:
    """Stop syncing matching files that git ignores."""
    included = api.workspace.included(name)

    def as_included(glob: str) -> str:
        """A shell's completion adds a slash to a folder, and a user often does not."""
        line = glob[1:] if glob.startswith("./") else glob
        return next((each for each in (line, f"{line}/", line.rstrip("/")) if each in included), glob)

    api.workspace.change_included(name, remove=list(map(as_included, globs)))


@include.command("ls", epilog="Example: sbx include ls --json")
def list_included(name: Name = None, as_json: Json = False) -> None:
    """List the included globs."""
    output.listing(api.workspace.included(name), as_json, ["GLOB"], lambda glob: [glob])


_UNDO_JSON_KEYS = (*_RUN_JSON_KEYS, "merged", "kept", "kept_as")
_MOST_KEPT = 20
_REF_FOLDER = re.compile(r"^\.git/(refs/(heads/)?)?")


@app.command(epilog="Example: sbx undo src/app.py")
def undo(
    paths: Annotated[flags.Many, Word("PATH", "Only these files, folders or globs.")] = None,
    turn: Annotated[int | None, Flag("Undo this turn, and keep later ones.", "NUMBER")] = None,
    to: Annotated[int | None, Flag("Undo this turn and all later ones.", "NUMBER")] = None,
    listing: Annotated[bool, Flag("List the turns.", name="--list")] = False,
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
    chosen = api.workspace.within(api.undo.project_of(name), paths or ())
    try:
        done = api.undo.undo(name, to, chosen, turn=turn)
    except ConflictError as error:
        if not as_json and error.result.kept_as:
            _show(error.result, name)
        raise
    return output.as_json(output.fields(done, *_UNDO_JSON_KEYS)) if as_json else _show(done, name)


def _row(turn: "api.undo.TurnInfo") -> tuple[object, ...]:
    program = one_line(turn.program or turn.before, 40)
    if turn.prompt:
        program += f", prompt {turn.prompt}"
    if turn.undoes:
        program += f" of {some(list(map(str, turn.undoes)), 3)}"
    if turn.undone:
        program += " (undone)"
    return turn.number, output.moment(turn.time), program, turn.sandbox, some(turn.files, 3)


def _show(done: "api.undo.Changes", name: str | None) -> None:
    for verb, kinds in (("Restored", ("modified", "deleted")), ("Removed", ("added",))):
        if names := [each.path for each in done.files if each.change in kinds]:
            output.result(
                f"{verb} {counted(len(names), 'file')} in {one_line(done.project)}: {some(names, 20)}"
            )
        if names := [each.path for each in done.git if each.change in kinds]:
            output.result(f"{verb} in git: {some([_REF_FOLDER.sub('', each) for each in names], 10)}")
    if done.moves:
        output.result(f"Moved back: {some([f'{each.new} to {each.old}' for each in done.moves], 10)}")
    if merged := [path for path in done.merged if path not in done.kept]:
        output.result(f"Merged with later edits: {some(merged, 20)}")
    for path, why in list(done.kept.items())[:_MOST_KEPT]:
        how = "is taken back only in part" if path in done.merged else "stays as it is"
        output.warn(f"{one_line(path)} {how}: {one_line(why)}")
    if len(done.kept) > _MOST_KEPT:
        output.warn(f"{len(done.kept) - _MOST_KEPT} more stay as they are")
    if done.kept_as:
        # Without the name, that number would be a turn of the current folder's project.
        output.notice(f"`sbx undo --turn {done.kept_as}{f' -n {name}' if name else ''}` takes this back.")
    elif done.checkpoint:
        output.notice(f"Turn {done.checkpoint} has nothing left to undo.")
    else:
        output.notice("Nothing to undo.")
