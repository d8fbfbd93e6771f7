"""Building and sharing the images that sandboxes start from."""

from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from sbx import events
from sbx.config.reader import read_toml
from sbx.config.settings import guest_arch
from sbx.control.routing import forwarded, local_only
from sbx.errors import AlreadyExistsError, SbxError, UsageError
from sbx.image import custom, store
from sbx.image.custom import ImageRecipe
from sbx.image.store import DEFAULT
from sbx.provision import images as provisioned
from sbx.state.sandbox import checked_name
from sbx.state.store import sandboxes
from sbx.vm import host

if TYPE_CHECKING:
    from sbx.image.archive import Reader

__all__ = ["DEFAULT", "ImageRecipe"]


class ImageInfo(msgspec.Struct):
    name: str
    digest: str
    # Counts the disks that it shares with other images.
    size: int
    created: float
    description: str
    sandboxes: list[str]


class Imported(msgspec.Struct):
    name: str
    # Of the file, as `export` returned it.
    digest: str


@forwarded("images.names", machine_only="Managing images")
def names() -> list[str]:
    return [DEFAULT, *sorted(link.name for link in store.names_dir().glob("[!.]*"))]


@forwarded("images.list_all", machine_only="Managing images")
def list_all() -> list[ImageInfo]:
    users, found = [(each.name, store.of(each).digest) for each in sandboxes()], []
    for name, image in ({DEFAULT: store.default_image()} | custom.named()).items():
        if (image.folder / "image.json").exists():
            manifest = image.manifest
            size = sum((image.folder / layer).stat().st_size for layer in manifest.layers)
            used_by = [user for user, digest in users if digest == image.digest]
            found.append(ImageInfo(name, image.digest, size, manifest.created, manifest.description, used_by))
    return found


@forwarded("images.build_default", machine_only="Managing images")
def build_default() -> str:
    """Returns its digest. It is built only if it is missing."""
    return provisioned.ensure(DEFAULT).digest


@forwarded("images.update", machine_only="Managing images")
def update() -> str:
    """Build the default image anew, with today's packages, for new sandboxes. Returns its digest."""
    return provisioned.update_default().digest


def read_recipe(path: Path) -> ImageRecipe:
    """A guest can edit a recipe in its project, so review `allow` before building from it."""
    try:
        return read_toml(path, ImageRecipe)
    except FileNotFoundError:
        raise UsageError(f"there is no recipe {path}", "name one, or pass --package or --run") from None


def check_name(image: str) -> None:
    custom.checked_custom_name(image)


@forwarded("images.build", machine_only="Managing images")
def build(image: str, recipe: ImageRecipe) -> str:
    """Follow the recipe in a temporary guest with no workspace and no secret. Returns the image's digest."""
    from sbx.provision.image_build import build_image

    check_name(image)
    return build_image(image, recipe).digest


@forwarded("images.remove", machine_only="Managing images")
def remove(images: list[str]) -> None:
    """Sandboxes and images that were made from them keep working."""
    for image in images:
        custom.require(image)
    for image in dict.fromkeys(images):
        custom.remove(image)


@local_only("An image's file", "run it on that machine, or use `sbx image pull URL`")
def export(image: str, path: Path, *, force: bool = False) -> str:
    """Write it to a file, or into a folder. Returns the file's digest."""
    from sbx.image import archive

    found = custom.require(image)
    path = path / f"{image}.sbx-image" if path.is_dir() else path
    if not path.parent.is_dir():
        raise SbxError(f"there is no folder {path.parent}", "create it, or name another file")
    if path.exists() and not (force and path.is_file()):
        raise AlreadyExistsError(
            f"{path} already exists", "name another file, or pass --force to replace a regular one"
        )
    events.notice(f"Writing {path}")
    return archive.export(found, image, path)


@local_only("An image's file", "run it on that machine, or use `sbx image pull URL`")
def import_file(
    path: Path, image: str | None = None, *, digest: str | None = None, force: bool = False
) -> Imported:
    from sbx.image import archive

    with archive.reading(path) as reader:
        if digest is not None:
            reader.check_digest(digest)
        # Nothing vouches for the name in a file without a digest, so it cannot make itself the default.
        own_name = reader.index.name
        return _install(
            reader, image or (own_name if digest else custom.checked_custom_name(own_name)), force
        )


@forwarded("images.pull", machine_only="Managing images")
def pull(url: str, digest: str, image: str | None = None, *, force: bool = False) -> Imported:
    from sbx.image import archive

    with archive.downloading(url) as reader:
        reader.check_digest(digest)
        return _install(reader, image or reader.index.name, force)


def _install(reader: "Reader", image: str, force: bool) -> Imported:
    from sbx.image import archive

    if reader.index.arch != (wanted := guest_arch().name):
        raise SbxError(
            f"the image is for {reader.index.arch}, and guests here are {wanted}", f"get one for {wanted}"
        )
    has_default = store.default_image().is_complete
    taken = has_default if image == DEFAULT else checked_name(image, "image") in custom.named()
    if taken and not force:
        raise AlreadyExistsError(f'there is already an image "{image}"', "give another name, or pass --force")
    if not has_default:
        host.check_builder()
    events.notice(f'Reading and checking the image "{image}"')
    archive.install(reader, image, events.notice)
    return Imported(image, reader.digest)
