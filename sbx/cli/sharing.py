"""sbx mount, sbx hide and sbx include"""

from functools import partial
from typing import Annotated

import typer

from sbx import api
from sbx.cli import output
from sbx.cli.flags import Json, Name, Yes, add_group

app = typer.Typer()
mount = add_group(app, "mount", "Share more folders with a sandbox.", "sbx mount add ../data:ro")
hide = add_group(app, "hide", "Hide files from a sandbox.", "sbx hide add 'secrets/*'")
include = add_group(app, "include", "Sync files that git ignores.", "sbx include add dist/")

Globs = Annotated[list[str], typer.Argument(metavar="GLOB", help="A pattern, as in a .gitignore.")]


@mount.command("add", epilog="Example: sbx mount add ../data:/data:ro")
def add_mounts(
    mounts: Annotated[list[str], typer.Argument(metavar="HOST[:GUEST][:ro]", help="A folder or a file.")],
    name: Name = None,
    yes: Yes = False,
) -> None:
    """Mount folders. A running sandbox is restarted, and keeps its disk."""
    output.confirming(partial(api.sharing.change, name, mount=mounts), yes)


@mount.command("rm", epilog="Example: sbx mount rm /data")
def remove_mounts(
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="The host's path or the guest's.")],
    name: Name = None,
    yes: Yes = False,
) -> None:
    """Remove mounts. A running sandbox is restarted, and keeps its disk."""
    output.confirming(partial(api.sharing.change, name, unmount=paths), yes)


@mount.command("ls", epilog="Example: sbx mount ls --json")
def list_mounts(name: Name = None, as_json: Json = False) -> None:
    """List the mounts, other than the project itself."""
    found = api.sharing.mounts(name)
    if as_json:
        return output.as_json(found)
    rows = [(each.host, each.guest, "ro" if each.read_only else "rw") for each in found]
    return output.table(("HOST", "GUEST", "ACCESS"), rows)


@hide.command("add", epilog="Example: sbx hide add 'secrets/*'")
def add_globs(globs: Globs, name: Name = None, yes: Yes = False) -> None:
    """Hide matching files. A running sandbox is restarted, and keeps its disk."""
    output.confirming(partial(api.sharing.change, name, hide=globs), yes)


@hide.command("rm", epilog="Example: sbx hide rm 'secrets/*'")
def remove_globs(globs: Globs, name: Name = None, yes: Yes = False) -> None:
    """Stop hiding matching files. A running sandbox is restarted, and keeps its disk."""
    output.confirming(partial(api.sharing.change, name, unhide=globs), yes)


@hide.command("ls", epilog="Example: sbx hide ls --json")
def list_globs(name: Name = None, as_json: Json = False) -> None:
    """List the hidden globs. Files named like secrets, such as .env, are hidden too."""
    output.listing(api.sharing.hidden(name), as_json, ["GLOB"], lambda glob: [glob])


@include.command("add", epilog="Example: sbx include add dist/")
def add_included(globs: Globs, name: Name = None) -> None:
    """Sync matching files both ways, even if git ignores them. The sandbox keeps running."""
    api.sharing.change_included(name, add=globs)


@include.command("rm", epilog="Example: sbx include rm dist/")
def remove_included(globs: Globs, name: Name = None) -> None:
    """Stop syncing matching files that git ignores."""
    api.sharing.change_included(name, remove=globs)


@include.command("ls", epilog="Example: sbx include ls --json")
def list_included(name: Name = None, as_json: Json = False) -> None:
    """List the included globs."""
    output.listing(api.sharing.included(name), as_json, ["GLOB"], lambda glob: [glob])
