"""sbx diff, pull and sync"""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from sbx.cli import output
from sbx.cli.common import Json, Name
from sbx.errors import SbxError, UsageError
from sbx.state import store
from sbx.state.sandbox import Sandbox
from sbx.text import one_line, visible
from sbx.workspace.wording import counted, some

if TYPE_CHECKING:
    from sbx.workspace.guest_scripts import GuestScripts, TransferLimit
    from sbx.workspace.review import Flag
    from sbx.workspace.work import Work

app = typer.Typer()

_MOST_COMMITS = 50
_COLOURS = {"+": "32", "-": "31", "@": "36", "d": "1"}


@contextlib.contextmanager
def _reviewed(sandbox: Sandbox) -> "Iterator[tuple[list[Work], list[Flag]]]":
    """The work, and the flags that git knows nothing of."""
    from sbx.cli import workspace_access as access
    from sbx.config.settings import load_settings
    from sbx.workspace import review, work

    access.require_project(sandbox)
    access.check_share(sandbox)
    if sandbox.workspace == "clone":
        with access.cloned_work(sandbox) as works:
            yield works, []
        return
    touched = access.touched(sandbox, sandbox.created or 0)
    with work.mounted(sandbox, load_settings().files, list(touched)) as works:
        if not works:
            output.notice(
                f"The project was not in git when the sandbox was made. Changed: {some([*touched], 20)}"
            )
        yield works, review.of_files(sandbox, touched)


@app.command(epilog="Example: sbx diff --stat")
def diff(
    stat: Annotated[
        bool, typer.Option("--stat", help="List the changed files instead of the patch.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(metavar="COMMIT", help="Compare with this commit of the host's instead.")
    ] = None,
    name: Name = None,
    json: Json = False,
) -> None:
    """Show the sandbox's commits and uncommitted work, and flag what will run on the host.

    In mount mode that is all that changed since the sandbox was made, your own edits included.
    """
    from sbx.cli import workspace_access as access
    from sbx.workspace import review

    sandbox = store.require(name)
    with _reviewed(sandbox) as (works, flags):
        if base is not None:
            commit = works[0].source.real.resolve(f"{base}^{{commit}}") if works and base[:1] != "-" else None
            if not commit:
                raise UsageError(f"{base!r} is no commit of this project", "`git log` lists them")
            works[0].measure_from(commit)
        flags += access.flags_of(works)
        if json:
            described = {"repositories": [_described(each) for each in works]}
            flagged = [flag._asdict() for flag in review.ordered(flags)]
            output.as_json(described | {"flags": flagged, "disarmed": access.findings(sandbox)})
            return
        if not [each for each in works if _show(each, stat)] and not flags:
            output.notice("No changes.")
        _conclude(sandbox, works, flags)


def _described(work: "Work") -> dict[str, object]:
    kinds = {
        path: "deleted" if not new else "modified" if old else "added"
        for path, (old, new) in work.changes.items()
    }
    return {
        "path": work.source.record.path,
        "head": work.head,
        "commits": [each._asdict() for each in work.commits([work.head], [work.since])],
        "files": [
            {"path": work.source.inside(path), "change": kind, "uncommitted": path in work.uncommitted}
            for path, kind in kinds.items()
        ],
        "other_branches": work.others,
        "other_repositories": work.strays,
    }


def _show(work: "Work", stat: bool) -> bool:
    """Returns whether there was anything to show."""
    commits = work.commits([work.head], [work.since])
    others = [
        name for name, tip in work.others.items() if work.commits([tip], [work.head, *work.source.tips])
    ]
    if not (commits or work.changes or work.uncommitted or others):
        return False
    if path := work.source.record.path:
        output.result(f"Submodule {one_line(path)}")
    for commit in commits[:_MOST_COMMITS]:
        output.result(f"{commit.id[:10]} {one_line(commit.subject, 200)} ({one_line(commit.author, 60)})")
    if len(commits) > _MOST_COMMITS:
        output.result(f"and {counted(len(commits) - _MOST_COMMITS, 'earlier commit')}")
    if work.uncommitted:
        output.result(f"Uncommitted: {some([*work.uncommitted], 10)}")
    if others:
        output.result(f"Not shown here, but `sbx pull` brings them too: {some(others)}")
    output.result("")
    prefix = work.source.inside("")
    shape = ["--stat=100"] if stat else ["--patch", f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}"]
    coloured = (
        sys.stdout.isatty()
        and not stat
        and not os.environ.get("NO_COLOR")
        and os.environ.get("TERM") != "dumb"
    )
    with work.scratch.running("diff-tree", "-r", "-M", *shape, work.baseline, work.files) as patch:
        while piece := patch.readline(1 << 20):
            text = visible(piece.decode(errors="backslashreplace"))
            code = _COLOURS.get(text[0]) if coloured and text.endswith("\n") else None
            sys.stdout.write(f"\x1b[{code}m{text[:-1]}\x1b[0m\n" if code else text)
    return True


def _conclude(sandbox: Sandbox, works: "Sequence[Work]", flags: "Sequence[Flag]") -> None:
    from sbx.cli import workspace_access as access

    if lines := access.flag_lines(flags):
        output.result("\n".join(["", *lines]))
    sys.stdout.flush()
    for finding in access.findings(sandbox)[-10:]:
        output.warn(finding)
    for stray in (stray for each in works for stray in each.strays[:10]):
        output.warn(f"{stray} is a repository or worktree with work of its own; `sbx cp` can copy it out")


@app.command(epilog="Example: sbx pull --apply")
def pull(
    apply: Annotated[bool, typer.Option("--apply", help="Also merge the changes into your files.")] = False,
    name: Name = None,
) -> None:
    """Bring a clone's commits and uncommitted work to the host's branch sbx/NAME.

    Your files, index and HEAD stay as they are. --apply changes the files: all, or on a conflict none.
    """
    from sbx.audit.log import note
    from sbx.cli import workspace_access as access
    from sbx.workspace import apply as applying
    from sbx.workspace import work
    from sbx.workspace.record import Workspace, branch_of

    sandbox = store.require(name)
    if sandbox.workspace != "clone":
        with _reviewed(sandbox) as (works, flags):
            output.notice("Nothing to pull: the project is mounted, so the work is here already.")
            _conclude(sandbox, works, flags + access.flags_of(works))
        return
    remote, allowance, conflicts = access.remote_of(sandbox), access.allowance(), list[str]()
    with Workspace.editing(sandbox) as record, work.fetched(sandbox, record, remote, allowance) as works:
        flags = access.flags_of(works)
        branches: list[str] = []
        for each in works:
            branches += _pull(each, sandbox, remote, allowance)
            record.store(sandbox)
        if not branches:
            output.notice("Nothing to pull.")
        if apply:
            count, conflicts = applying.apply(works, access.allowance())
            if not conflicts:
                output.result(f"Changed {counted(count, 'file')} in {one_line(sandbox.project)}")
        note(sandbox, "pull", branches=branches, applied=apply and not conflicts, flagged=len(set(flags)))
        _conclude(sandbox, works, flags)
    if conflicts:
        raise SbxError(
            f"no file was changed, because of a conflict with yours in {some(conflicts)}",
            f"the work is safe: commit or stash yours, then `git merge {[*branches, branch_of(sandbox)][0]}`",
        )


def _pull(work: "Work", sandbox: Sandbox, remote: "GuestScripts", allowance: "TransferLimit") -> list[str]:
    from sbx.workspace import pull as pulling
    from sbx.workspace.record import branch_of

    branches, missing = pulling.pull(work, branch_of(sandbox), remote, allowance)
    where = f" in {one_line(work.source.record.path)}" if work.source.record.path else ""
    for branch in branches:
        parts = [counted(branch.commits, "commit")] if branch.commits else []
        parts += [f"{counted(branch.uncommitted, 'uncommitted file')} in a last commit"] * bool(
            branch.uncommitted
        )
        output.result(f"{branch.name}{where}: {', and '.join(parts)}")
        if branch.replaced:
            output.notice(f"{branch.name} was at {branch.replaced[:10]}, which its reflog keeps.")
    if missing:
        output.warn(f"the sandbox lacks the content of {counted(missing, 'LFS file')}{where}")
    return [branch.name for branch in branches]


@app.command(epilog="Example: sbx sync")
def sync(
    merge: Annotated[bool, typer.Option(help="Merge your HEAD into the sandbox's branch.")] = True,
    name: Name = None,
) -> None:
    """Send the host's new commits into a clone, where its branches are called host/BRANCH.

    The sandbox keeps its uncommitted work. On a conflict nothing is merged.
    """
    from sbx.audit.log import note
    from sbx.cli import workspace_access as access
    from sbx.workspace import clone

    sandbox = store.require(name)
    access.require_project(sandbox)
    if sandbox.workspace == "mount":
        output.notice("Nothing to send: the project is mounted, so the sandbox sees your commits already.")
        return
    results = clone.sync(sandbox, access.remote_of(sandbox), merge)
    note(sandbox, "sync", outcomes=[each.outcome for each in results])
    said = {"fetched": "sent as host/{}", "current": "has host/{} already", "merged": "merged host/{}"}
    for each in results:
        if each.outcome in said and (each.outcome == "merged" or not each.path):
            output.result(one_line(f"{each.path or sandbox.name}: {said[each.outcome].format(each.label)}"))
    if added := clone.new_submodules(sandbox):
        output.warn(f"not carried: {some(added)} (the submodule is newer than the clone)")
    for each in results:
        if each.outcome not in said:
            why = (
                "they conflict with its work"
                if each.outcome == "conflict"
                else "it is amid a merge or rebase"
            )
            raise SbxError(
                f"the commits are in {each.path or 'the sandbox'}, but not merged: {why}",
                f"in the sandbox, commit and then `git merge host/{each.label}`",
            )
