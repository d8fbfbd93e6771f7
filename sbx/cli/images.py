"""`image`, `df` and `prune`: images, and the disk space that sbx uses."""

from pathlib import Path
from typing import Annotated

import typer

from sbx import api
from sbx.base.values import Duration, Flag, show_size
from sbx.cli import output
from sbx.cli.flags import Json, Many, Only, Word, Yes, add_group
from sbx.images.operations import ImageRecipe, Imported
from sbx.images.store import DEFAULT

app = typer.Typer()
group = add_group(
    app,
    "image",
    "Build and share the images that sandboxes start from.",
    "sbx image build rust --package cargo",
)

RECIPE = "sbx-image.toml"

NewName = Annotated[str | None, Word("NAME", "Its name here. Default: the name it was exported with.")]
Replace = Annotated[bool, Flag("Replace an image of that name.", name="--force")]


@group.command(epilog="Example: sbx image build rust --package cargo --run 'cargo install just'")
def build(
    name: Annotated[str, Word("NAME", "The new image.")] = DEFAULT,
    path: Annotated[Path | None, Word("RECIPE", f"A TOML recipe; by default {RECIPE}.")] = None,
    base: Annotated[str | None, Flag("The base image.", "IMAGE", name="--from")] = None,
    packages: Annotated[Many, Flag("A Debian package to install.", "NAME", name="--package")] = None,
    run: Annotated[Many, Flag("A shell command to run as root.", "COMMAND")] = None,
    allow: Annotated[Many, Flag("Let the build reach this host too.", "RULE")] = None,
    yes: Yes = False,
) -> None:
    """Build an image with extra packages or commands. Without a name, build the default image.

    The build runs in a temporary guest, which has no workspace and no secret.
    """
    if name == DEFAULT and not (path or base or packages or run or allow):
        output.result(api.images.build_default())
        return
    api.images.check_name(name)
    file = api.images.read_recipe(path or Path(RECIPE)) if path or not (packages or run) else ImageRecipe()
    recipe = ImageRecipe(
        base=base or file.base,
        description=file.description,
        allow=file.allow + (allow or []),
        packages=file.packages + (packages or []),
        run=file.run + (run or []),
    )
    # The agent can edit a recipe in the project, and rules are the only authority that one can ask for.
    if asked := [rule for rule in recipe.allow if rule not in (allow or [])]:
        for rule in asked:
            output.notice(f"The recipe asks to reach {rule!r}")
        output.confirm("Allow that for this build?", answered=yes)
    output.result(api.images.build(name, recipe))
    output.notice(f"Use it with `sbx run --image {name}`.")


@group.command(epilog="Example: sbx image update")
def update() -> None:
    """Rebuild the default image, with the latest kernel and security updates."""
    output.result(api.images.update())
    output.notice("New sandboxes start from it. `sbx upgrade` moves an existing one to it.")


@group.command("ls", epilog="Example: sbx image ls --json")
def list_images(as_json: Json = False) -> None:
    """List the images. Each size includes the data shared with other images."""
    headings = ("NAME", "DIGEST", "SIZE", "AGE", "SANDBOXES", "DESCRIPTION")
    output.listing(api.images.list_all(), as_json, headings, _row)


def _row(image: "api.images.ImageInfo") -> tuple[object, ...]:
    size, age = show_size(image.size), output.age(image.created)
    return image.name, image.digest[:12], size, age, len(image.sandboxes), image.description


@group.command("rm", epilog="Example: sbx image rm rust")
def remove(
    unwanted: Annotated[list[str], Word("NAME", "The images.", "IMAGE")],
) -> None:
    """Remove images. Sandboxes and images that were made from them keep working."""
    api.images.remove(unwanted)


@group.command(epilog="Example: sbx image export rust rust.sbx-image")
def export(
    name: Annotated[str, Word("NAME", "The image.", "IMAGE")],
    path: Annotated[Path | None, Word("FILE", "By default NAME.sbx-image.")] = None,
    force: Annotated[bool, Flag("Overwrite FILE if it exists.")] = False,
) -> None:
    """Write an image to one file, and print its digest. Agents are not part of an image."""
    output.result(api.images.export(name, path or Path(), force=force))


@group.command("import", epilog="Example: sbx image import rust.sbx-image --digest sha256:...")
def import_image(
    path: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="What `sbx image export` wrote.", exists=True, dir_okay=False),
    ],
    name: NewName = None,
    digest: Annotated[str | None, Flag("Refuse any image but this one.", "DIGEST")] = None,
    force: Replace = False,
) -> None:
    """Add an image from a file, verify it, and print its digest."""
    _report(api.images.import_file(path, name, digest=digest, force=force))


@group.command(epilog="Example: sbx image pull https://example.com/default.sbx-image --digest sha256:...")
def pull(
    url: Annotated[str, Word("URL", "Where an exported image is published.")],
    digest: Annotated[str, Flag("The digest that `sbx image export` printed.", "DIGEST")],
    name: NewName = None,
    force: Replace = False,
) -> None:
    """Download an image and verify its digest. If you name it "default", you need not build one."""
    _report(api.images.pull(url, digest, name, force=force))


def _report(image: Imported) -> None:
    output.result(image.digest)
    if image.name == DEFAULT:
        output.notice("New sandboxes start from it.")
    else:
        output.notice(f"Use it with `sbx run --image {image.name}`.")


def _table(found: "list[api.storage.Space]") -> None:
    output.table(("KIND", "NAME", "SIZE"), [(each.kind, each.name, show_size(each.size)) for each in found])


@app.command(epilog="Example: sbx df")
def df(name: Only = None, as_json: Json = False) -> None:
    """Show the disk space that sbx uses. Data that sandboxes share is counted once, for the oldest."""
    found = api.storage.used()
    if name:
        name = api.listing.info(name).name
        found = [each for each in found if each.name == name and each.kind in ("sandbox", "snapshots")]
    if as_json:
        return output.as_json(found)
    return _table([*found, api.storage.Space("total", "", sum(each.size for each in found))])


@app.command(epilog="Example: sbx prune --older-than 7d")
def prune(
    older_than: Annotated[
        Duration | None, Flag("Only remove what has not been used for this long.", "TIME")
    ] = None,
    dry_run: Annotated[bool, Flag("List what would be removed, and remove nothing.")] = False,
    purge: Annotated[bool, Flag("Also empty the trash.")] = False,
    as_json: Json = False,
) -> None:
    """Free disk space: remove unused images, templates and agents, and abandoned sandboxes.

    A sandbox is abandoned if its fork was interrupted, or if it was temporary and its command has died.
    Its snapshots go with it. Other sandboxes are not touched.
    """
    removed = api.storage.prune(older_than or 0, dry_run=dry_run, purge=purge)
    if as_json:
        return output.as_json(removed)
    if removed:
        _table(removed)
    if not purge and any(each.kind == "sandbox" for each in removed):
        output.notice("Sandboxes that may hold work go to the trash. With --purge they are deleted.")
    freed = show_size(sum(each.size for each in removed if purge or each.kind != "sandbox"))
    return output.notice(f"{'Would free' if dry_run else 'Freed'} {freed}.")
