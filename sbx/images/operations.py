"""Building and sharing the images that sandboxes start from."""

from pathlib import Path
from typing import ClassVar

import msgspec

from sbx.base import events, files
from sbx.base.errors import AlreadyExistsError, SbxError, UsageError
from sbx.base.values import checked_name
from sbx.config.options import Options
from sbx.config.reader import Section, read_toml
from sbx.config.settings import check_packages, guest_arch
from sbx.images import store
from sbx.images.store import DEFAULT
from sbx.lifecycle import machine
from sbx.lifecycle.reconcile import builder
from sbx.sandbox.routing import forwarded, local_only
from sbx.sandbox.sessions import run_in_guest
from sbx.sandbox.store import sandboxes
from sbx.vm import disks, host
from sbx.vm.calls import seal_disk
from sbx.vm.records import disks_dir
from sbx.workspace.guest_commands import install_packages, run_shown

# These caches name the builder's mirrors, and a deleted file could still be read from the disk.
_FORGET_MIRRORS = """
for cache in /var/lib/apt/lists /root/.npm /root/.cache/pip /root/.cache/uv; do
    mkdir -p $cache && mount -t tmpfs -o mode=755 tmpfs $cache
done
echo 'Dir::Cache { pkgcache ""; srcpkgcache ""; };' >/etc/apt/apt.conf.d/sbx-build
"""


class ImageRecipe(Section):
    ONE_OR_MANY: ClassVar[bool] = True

    base: str = msgspec.field(default=DEFAULT, name="from")
    description: str = ""
    allow: list[str] = []
    packages: list[str] = []
    run: list[str] = []

    def __post_init__(self) -> None:
        check_packages(self.packages)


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
    for name, image in ({DEFAULT: store.default_image()} | store.named()).items():
        if (image.folder / "image.json").exists():
            manifest = image.manifest
            size = sum((image.folder / layer).stat().st_size for layer in manifest.layers)
            used_by = [user for user, digest in users if digest == image.digest]
            found.append(ImageInfo(name, image.digest, size, manifest.created, manifest.description, used_by))
    return found


@forwarded("images.build_default", machine_only="Managing images")
def build_default() -> str:
    """Returns its digest. It is built only if it is missing."""
    return store.ensure_default(machine.build_default_image).digest


@forwarded("images.update", machine_only="Managing images")
def update() -> str:
    """Build the default image anew, with today's packages, for new sandboxes. Returns its digest."""
    if store.name_link(DEFAULT).exists():
        raise SbxError(
            "the default image was pulled, so sbx does not build it",
            "pull a newer one with --force, or `sbx image rm default` to build your own",
        )
    return store.ensure_default(machine.build_default_image, anew=True).digest


def read_recipe(path: Path) -> ImageRecipe:
    """A guest can edit a recipe in its project, so review `allow` before building from it."""
    try:
        return read_toml(path, ImageRecipe)
    except FileNotFoundError:
        raise UsageError(f"there is no recipe {path}", "name one, or pass --package or --run") from None


def check_name(image: str) -> str:
    if image == DEFAULT:
        raise UsageError(f'"{image}" is the image that sbx builds itself', "choose another name")
    return checked_name(image, "image")


@forwarded("images.build", machine_only="Managing images")
def build(image: str, recipe: ImageRecipe) -> str:
    """Follow the recipe in a temporary guest with no workspace and no secret. Returns the image's digest."""
    check_name(image)
    options = Options(workspace="none", image=recipe.base, preset=["packages"], allow=recipe.allow)
    with store.scratch_folder() as scratch, builder(options, "build") as sandbox:
        try:
            run_in_guest(sandbox, ["sh", "-ec", _FORGET_MIRRORS], user="root", cwd="/", helper="build")
            if recipe.packages:
                install_packages(sandbox, recipe.packages, None)
            for command in recipe.run:
                run_shown(sandbox, command, user="root", cwd="/", timeout=None)
        except SbxError as error:
            raise SbxError(
                f"the build failed: {error.message}", error.hint or "see its output above"
            ) from None
        events.notice("Saving the image")
        disk = scratch / "disk.qcow2"
        files.share(disks_dir(sandbox) / seal_disk(sandbox), disk)
        disks.detach(disk)
        below, layer = store.of(sandbox), store.layer_name(store.file_digest(disk))
        description = recipe.description or f"{recipe.base} with {' '.join(recipe.packages) or 'commands'}"
        layers = [*below.manifest.layers, layer]
        return store.assemble(image, below, {layer: disk}, layers, description, below.manifest.built).digest


@forwarded("images.remove", machine_only="Managing images")
def remove(images: list[str]) -> None:
    """Sandboxes and images that were made from them keep working."""
    for image in images:
        store.require(image)
    for image in dict.fromkeys(images):
        store.remove(image)


@local_only("An image's file", "run it on that machine, or use `sbx image pull URL`")
def export(image: str, path: Path, *, force: bool = False) -> str:
    """Write it to a file, or into a folder. Returns the file's digest."""
    from sbx.images import archive

    found = store.require(image)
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
    return _install(Path(path), image, digest, force)


@forwarded("images.pull", machine_only="Managing images")
def pull(url: str, digest: str, image: str | None = None, *, force: bool = False) -> Imported:
    return _install(url, image, digest or "", force)


def _install(source: Path | str, image: str | None, digest: str | None, force: bool) -> Imported:
    """From a file or a URL. Only a digest of None goes unchecked."""
    from sbx.images import archive

    with archive.reading(source) if isinstance(source, Path) else archive.downloading(source) as reader:
        if digest is not None:
            reader.check_digest(digest)
        # Nothing vouches for the name in a file without a digest, so it cannot make itself the default.
        image = image or (reader.index.name if digest else check_name(reader.index.name))
        if reader.index.arch != (wanted := guest_arch().name):
            raise SbxError(
                f"the image is for {reader.index.arch}, and guests here are {wanted}", f"get one for {wanted}"
            )
        has_default = store.default_image().is_complete
        taken = has_default if image == DEFAULT else checked_name(image, "image") in store.named()
        if taken and not force:
            raise AlreadyExistsError(
                f'there is already an image "{image}"', "give another name, or pass --force"
            )
        if not has_default:
            host.check_builder()
        events.notice(f'Reading and checking the image "{image}"')
        archive.install(reader, image)
    return Imported(image, reader.digest)
