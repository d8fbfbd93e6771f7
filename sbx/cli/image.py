"""sbx image"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sbx.cli import names, output
from sbx.cli.common import Json, Yes
from sbx.errors import SbxError, UsageError
from sbx.image import store
from sbx.state.sandbox import checked_name

if TYPE_CHECKING:
    from sbx.image.archive import Reader
    from sbx.image.custom import ImageRecipe

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(
    group,
    name="image",
    help="Build and share the images that sandboxes start from.",
    epilog="Example: sbx image build rust --package cargo",
)

RECIPE = "sbx-image.toml"

NewName = Annotated[str | None, typer.Argument(metavar="[NAME]", help="By default the exported name.")]
Replace = Annotated[bool, typer.Option("--force", help="Replace an image of that name.")]


def _recipe(
    path: Path | None, base: str | None, allow: list[str], packages: list[str], run: list[str]
) -> "ImageRecipe":
    from sbx.config.reader import read_toml
    from sbx.image.custom import ImageRecipe

    if path is None and not (packages or run):
        path = Path(RECIPE)
    try:
        file = read_toml(path, ImageRecipe) if path else ImageRecipe()
    except FileNotFoundError:
        raise UsageError(f"there is no recipe {path}", "name one, or pass --package or --run") from None
    return ImageRecipe(
        base=base or file.base,
        description=file.description,
        allow=file.allow + allow,
        packages=file.packages + packages,
        run=file.run + run,
    )


@group.command(epilog="Example: sbx image build rust --package cargo --run 'cargo install just'")
def build(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="The new image.")] = store.DEFAULT,
    path: Annotated[
        Path | None, typer.Argument(metavar="[RECIPE]", help=f"A TOML recipe; by default {RECIPE}.")
    ] = None,
    base: Annotated[
        str | None,
        typer.Option("--from", metavar="IMAGE", help="The image to add to.", autocompletion=names.images),
    ] = None,
    packages: Annotated[
        list[str] | None, typer.Option("--package", metavar="NAME", help="A Debian package to install.")
    ] = None,
    run: Annotated[
        list[str] | None, typer.Option("--run", metavar="COMMAND", help="A shell command to run as root.")
    ] = None,
    allow: Annotated[
        list[str] | None, typer.Option("--allow", metavar="RULE", help="Let the build reach this too.")
    ] = None,
    yes: Yes = False,
) -> None:
    """Add packages and commands to another image. Without a name, build the default image.

    The build runs in a throwaway guest, which has no workspace and no secret.
    """
    from sbx.image import custom

    if name == store.DEFAULT and not (path or base or packages or run or allow):
        from sbx.vm import host

        output.result(store.ensure(name, output.notice, host.check_builder).digest)
        return
    custom.checked_custom_name(name)
    recipe = _recipe(path, base, allow or [], packages or [], run or [])
    # The agent can edit a recipe in the project, and rules are the only authority that one can ask for.
    if asked := [rule for rule in recipe.allow if rule not in (allow or [])]:
        for rule in asked:
            output.notice(f"The recipe asks to reach {rule!r}")
        output.confirm("Allow that for this build?", answered=yes)
    from sbx.cli.image_build import build_image

    image = build_image(name, recipe)
    output.result(image.digest)
    output.notice(f"Use it with `sbx run --image {name}`.")


@group.command("ls", epilog="Example: sbx image ls --json")
def list_images(as_json: Json = False) -> None:
    """List the images. A size counts the disks that an image shares with others."""
    import time

    from sbx.config.units import show_duration, show_size
    from sbx.image import custom
    from sbx.state.store import sandboxes

    images = {store.DEFAULT: store.default_image()} | custom.named()
    users = [(each.name, store.of(each).digest) for each in sandboxes()]
    records, rows = [], []
    for name, image in images.items():
        if not (image.folder / "image.json").exists():
            continue
        manifest = image.manifest
        size = sum((image.folder / layer).stat().st_size for layer in manifest.layers)
        used_by = [user for user, digest in users if digest == image.digest]
        records.append(
            {"name": name, "digest": image.digest, "size": size, "created": manifest.created}
            | {"description": manifest.description, "sandboxes": used_by}
        )
        age = show_duration(time.time() - manifest.created)
        rows.append((name, image.digest[:12], show_size(size), age, len(used_by), manifest.description))
    if as_json:
        output.as_json(records)
    else:
        output.table(("NAME", "DIGEST", "SIZE", "AGE", "SANDBOXES", "DESCRIPTION"), rows)


@group.command("rm", epilog="Example: sbx image rm rust")
def remove(
    unwanted: Annotated[
        list[str], typer.Argument(metavar="NAME...", help="The images.", autocompletion=names.images)
    ],
) -> None:
    """Remove images. Sandboxes and images that were made from them keep working."""
    from sbx.image import custom

    for name in unwanted:
        custom.require(name)
    for name in dict.fromkeys(unwanted):
        custom.remove(name)


@group.command(epilog="Example: sbx image export rust rust.sbx-image")
def export(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The image.", autocompletion=names.images)],
    path: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="By default NAME.sbx-image.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is there.")] = False,
) -> None:
    """Write an image to one file, and print its digest. Agents are not part of an image."""
    from sbx.image import archive, custom

    image = custom.require(name)
    path = path or Path()
    path = path / f"{name}.sbx-image" if path.is_dir() else path
    if not path.parent.is_dir():
        raise SbxError(f"there is no folder {path.parent}", "create it, or name another file")
    if path.exists() and not (force and path.is_file()):
        raise SbxError(
            f"{path} already exists", "name another file, or pass --force to replace a regular one"
        )
    output.notice(f"Writing {path}")
    output.result(archive.export(image, name, path))


@group.command("import", epilog="Example: sbx image import rust.sbx-image --digest sha256:...")
def import_image(
    path: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="What `sbx image export` wrote.", exists=True, dir_okay=False),
    ],
    name: NewName = None,
    digest: Annotated[
        str | None, typer.Option("--digest", metavar="DIGEST", help="Refuse any image but this one.")
    ] = None,
    force: Replace = False,
) -> None:
    """Add an image from a file, checking every part against its digest, and print the digest of the whole."""
    from sbx.image import archive, custom

    with archive.reading(path) as reader:
        if digest is not None:
            reader.check_digest(digest)
        # Nothing vouches for the name in a file without a digest, so it cannot make itself the default.
        _install(
            reader,
            name or (reader.index.name if digest else custom.checked_custom_name(reader.index.name)),
            force,
        )


@group.command(epilog="Example: sbx image pull https://example.com/default.sbx-image --digest sha256:...")
def pull(
    url: Annotated[str, typer.Argument(metavar="URL", help="Where an exported image is published.")],
    digest: Annotated[
        str, typer.Option("--digest", metavar="DIGEST", help="What `sbx image export` printed.")
    ],
    name: NewName = None,
    force: Replace = False,
) -> None:
    """Download an image, checking it against its digest. One named "default" saves building your own."""
    from sbx.image import archive

    with archive.downloading(url) as reader:
        reader.check_digest(digest)
        _install(reader, name or reader.index.name, force)


def _install(reader: "Reader", name: str, force: bool) -> None:
    from sbx.image import archive, custom
    from sbx.vm import host

    taken = (
        store.default_image().is_complete
        if name == store.DEFAULT
        else checked_name(name, "image") in custom.named()
    )
    if taken and not force:
        raise SbxError(f'there is already an image "{name}"', "give another name, or pass --force")
    if not store.default_image().is_complete:
        host.check_builder()
    output.notice(f'Reading and checking the image "{name}"')
    archive.install(reader, name, output.notice)
    output.result(reader.digest)
    output.notice(
        "New sandboxes start from it." if name == store.DEFAULT else f"Use it with `sbx run --image {name}`."
    )
