"""Images that users build or import: each is a named chain of disks."""

import contextlib
import hashlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import msgspec

from sbx.base import files
from sbx.base.arch import Name
from sbx.base.errors import SbxError, UsageError
from sbx.base.units import checked_name
from sbx.config.reader import Section
from sbx.config.settings import check_packages
from sbx.images import store
from sbx.images.store import Image, Manifest
from sbx.sandbox.store import catalogue_lock


class ImageRecipe(Section):
    ONE_OR_MANY: ClassVar[bool] = True

    base: str = msgspec.field(default=store.DEFAULT, name="from")
    description: str = ""
    allow: list[str] = []
    packages: list[str] = []
    run: list[str] = []

    def __post_init__(self) -> None:
        check_packages(self.packages)


def checked_custom_name(name: str) -> str:
    if name == store.DEFAULT:
        raise UsageError(f'"{name}" is the image that sbx builds itself', "choose another name")
    return checked_name(name, "image")


def named() -> dict[str, Image]:
    links = sorted(store.names_dir().iterdir())
    found = {link.name: Image(link.resolve()) for link in links if not link.name.startswith(".")}
    return {name: image for name, image in found.items() if (image.folder / "image.json").exists()}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def layer_name(digest: str) -> str:
    """Sandboxes share layers by file name, so the name must follow from the content."""
    return f"layer-{digest[:32]}.qcow2"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A scratch folder beside the images. One that a killed sbx left is cleared by the next."""
    with store.pin_lock():
        for stale in store.pinned_dir().glob(".work-*"):
            with (
                contextlib.suppress(BlockingIOError, FileNotFoundError),
                files.locked(stale / ".lock", _busy),
            ):
                shutil.rmtree(stale)
        folder = Path(tempfile.mkdtemp(prefix=".work-", dir=store.pinned_dir()))
        held = contextlib.ExitStack()
        held.enter_context(files.locked(folder / ".lock"))
    with held:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _busy() -> None:
    raise BlockingIOError


def assemble(
    name: str,
    base: Image,
    new_files: dict[str, Path],
    layers: list[str],
    description: str,
    built: float | None,
    arch: Name | None = None,
) -> Image:
    """Make an image from `base` and `new_files`, and point `name` at it.

    `new_files` are named by content, apart from the kernel's two. `built` is when the kernel was installed.
    """
    parts = [base.digest, description, *layers]
    parts += [file_digest(path) for key, path in sorted(new_files.items()) if key not in layers]
    image = Image(store.pinned_dir() / hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24])
    left_out = {"image.json", *new_files, *(set(base.manifest.layers) - set(layers))}
    with store.pin_lock():
        if not image.is_complete:
            with store.installing(image.folder) as target:
                base.link_into(target, left_out)
                for key, path in new_files.items():
                    path.rename(target / key)
                manifest = Manifest(layers=layers, created=time.time(), description=description)
                manifest.base_built, manifest.arch = built, arch or base.manifest.arch
                manifest.save(target / "image.json")
        replaced = named().get(name)
        store.give_name(image, name)
        if replaced:
            _remove_if_unused(replaced)
    return image


def require(name: str) -> Image:
    """An image that is there now. This never builds one."""
    image = store.default_image() if name == store.DEFAULT else named().get(name)
    if image is None or not image.folder.exists():
        raise SbxError(f'there is no image "{name}"', "`sbx image ls` lists them")
    return image


def remove(name: str) -> None:
    """It stays on the disk while a sandbox uses it. Images built on it hold links to its disks."""
    with store.pin_lock():
        image = require(name)
        store.name_link(name).unlink(missing_ok=True)
        _remove_if_unused(image)


def _remove_if_unused(image: Image) -> None:
    with catalogue_lock():
        is_pinned = image.folder.parent == store.pinned_dir().resolve() and image.digest in store.in_use()
    if not is_pinned and image not in named().values():
        (image.folder / "image.json").unlink(missing_ok=True)
        shutil.rmtree(image.folder)
