"""Images on disk.

An image is a read-only folder named by its digest: image.json, qcow2 layers, vmlinuz, boot.cpio,
registries.json and tools/. They are made in the cache. A sandbox uses a pinned copy in the data folder, made
of hard links where possible, so wiping the cache harms none.
"""

import contextlib
import hashlib
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from sbx.errors import SbxError
from sbx.state import files, paths
from sbx.state.sandbox import SandboxRecord, checked_name

DEFAULT = "default"

# Raise it when a change to the builder's code should rebuild everyone's image.
_BUILDER = b"2"


class Manifest(files.Document, kw_only=True):
    # File names, the base first. Each is qcow2, and backing files named in headers are never followed.
    layers: list[str]
    created: float
    description: str = ""


class Image(NamedTuple):
    folder: Path

    @property
    def digest(self) -> str:
        return self.folder.name

    @property
    def manifest(self) -> Manifest:
        return Manifest.load(self.folder / "image.json")

    @property
    def cached(self) -> "Image":
        """Its copy in the cache, or else itself. A rebuilt copy has the same digest, but other bytes."""
        copy = Image(cached_dir() / self.digest)
        return copy if copy.is_complete and copy.manifest.created == self.manifest.created else self

    @property
    def tools(self) -> Path:
        return self.folder / "tools"

    def link_into(self, target: Path, without: Collection[str] = ()) -> None:
        def ignore(folder: str, _: object) -> Collection[str]:
            return without if Path(folder) == self.folder else ()

        shutil.copytree(
            self.folder, target, symlinks=True, ignore=ignore, copy_function=files.share, dirs_exist_ok=True
        )

    @property
    def is_complete(self) -> bool:
        try:
            needed = [*self.manifest.layers, "vmlinuz", "boot.cpio", "tools/usr/libexec/virtiofsd"]
        except FileNotFoundError:
            return False
        return all((self.folder / name).is_file() for name in needed)


def cached_dir() -> Path:
    return paths.private(paths.cache_dir() / "images")


def pinned_dir() -> Path:
    return paths.private(paths.data_dir() / "images")


def name_link(name: str) -> Path:
    """A custom image's name is a symbolic link to `../images/DIGEST`."""
    return paths.private(paths.cache_dir() / "image-names") / checked_name(name, "image")


@contextlib.contextmanager
def installing(folder: Path) -> Iterator[Path]:
    """A temporary folder to fill. Its files are made read-only, and it replaces `folder`. Hold a lock."""
    with files.staging_folder(folder) as temporary:
        yield temporary
        for file in filter(Path.is_file, temporary.iterdir()):
            file.chmod(0o400)
            files.sync(file)
        shutil.rmtree(folder, ignore_errors=True)


def recipe_digest() -> str:
    top = paths.shipped("images")
    recipe = [top / "default.toml", *sorted(filter(Path.is_file, (top / "build").iterdir()))]
    return hashlib.sha256(b"\0".join([_BUILDER, *map(Path.read_bytes, recipe)])).hexdigest()[:24]


def default_image() -> Image:
    """The image pulled as the default, or else this version's own, which may not be built yet."""
    pulled = Image(name_link(DEFAULT).resolve())
    return pulled if pulled.is_complete else Image(cached_dir() / recipe_digest())


def ensure(
    name: str, progress: Callable[[str], None], before_build: Callable[[], None] = lambda: None
) -> Image:
    """The image of that name. The default one is built if it is missing, by one process at a time."""
    if name != DEFAULT:
        image = Image(name_link(name).resolve())
        if not image.is_complete:
            raise SbxError(f'there is no image "{name}"', "`sbx image ls` lists them")
        return image
    image = default_image()
    if image.is_complete:
        return image
    with files.locked(
        cached_dir() / "build.lock", lambda: progress("Waiting for another sbx to build the image")
    ):
        if not image.is_complete:
            from sbx.image.build import build

            before_build()
            progress("Building the guest image. This happens once, and takes a few minutes.")
            with installing(image.folder) as target:
                layer = f"image-{image.digest}.qcow2"
                build(target, layer, progress)
                manifest = Manifest(layers=[layer], created=time.time(), description="Debian 13 with Docker")
                manifest.save(target / "image.json")
    return image


def pin_lock() -> contextlib.AbstractContextManager[None]:
    return files.locked(pinned_dir() / "pin.lock")


def pin(image: Image, sandbox: SandboxRecord) -> None:
    """Keep the image for as long as the sandbox lives."""
    pinned = pinned_dir() / image.digest
    with pin_lock():
        if not Image(pinned).is_complete:
            with installing(pinned) as target:
                image.link_into(target)
        link = sandbox.folder / "image"
        link.unlink(missing_ok=True)
        link.symlink_to(f"../../images/{image.digest}")


def of(sandbox: SandboxRecord) -> Image:
    return Image((sandbox.folder / "image").resolve())
