"""Images on disk, and the initramfs that they boot with.

An image is a read-only folder named by its digest: image.json, qcow2 layers, vmlinuz, boot.cpio,
registries.json and tools/. The default one is built in the cache, and a sandbox uses a pinned copy in the
data folder, made of hard links where possible. Custom images are in the data folder alone. So wiping the
cache loses nothing.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sbx.base import events, files, paths
from sbx.base.arch import BY_NAME, Arch, Name
from sbx.base.errors import SbxError
from sbx.base.values import checked_name
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord

DEFAULT = "default"

# Raise it when a change to the builder's code should rebuild everyone's image.
_BUILDER = b"3"
# Debian has usually published a kernel with security fixes by then.
_OLD_AFTER_DAYS = 30


class Manifest(files.Document, kw_only=True):
    # File names, the base first. Each is qcow2, and backing files named in headers are never followed.
    layers: list[str]
    created: float
    description: str = ""
    # When its kernel and base system were installed, if that was before `created`.
    base_built: float | None = None
    arch: Name = "x86-64"

    @property
    def built(self) -> float:
        return self.base_built or self.created

    @property
    def days_if_old(self) -> int | None:
        days = int((time.time() - self.built) / 86400)
        return days if days > _OLD_AFTER_DAYS else None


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
        """Its copy in the cache, or else itself. Earlier releases rebuilt images under the same digest."""
        copy = Image(cached_dir() / self.digest)
        return copy if copy.is_complete and copy.manifest.created == self.manifest.created else self

    @property
    def arch(self) -> Arch:
        return BY_NAME[self.manifest.arch]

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


def names_dir() -> Path:
    """A custom image's name is a symbolic link to `../images/DIGEST`."""
    folder, earlier = paths.private(paths.data_dir() / "image-names"), paths.cache_dir() / "image-names"
    if earlier.exists():
        with files.locked(folder / ".lock"):
            _move_out_of_cache(earlier, folder)
    return folder


def _move_out_of_cache(earlier: Path, folder: Path) -> None:
    """That is where earlier releases kept custom images."""
    for link in earlier.glob("[!.]*"):
        if (image := Image(link.resolve())).is_complete:
            _copy_to(pinned_dir(), image)
            _link(folder / link.name, f"../images/{image.digest}")
        link.unlink()
    shutil.rmtree(earlier, ignore_errors=True)


def name_link(name: str) -> Path:
    return names_dir() / checked_name(name, "image")


def _link(link: Path, target: str) -> None:
    with files.staging(link, unique=True) as temporary:
        temporary.symlink_to(target)


@contextlib.contextmanager
def installing(folder: Path) -> Iterator[Path]:
    """A temporary folder to fill. Its files are made read-only, and it replaces `folder`. Hold a lock."""
    with files.staging_folder(folder) as temporary:
        yield temporary
        for file in filter(Path.is_file, temporary.iterdir()):
            file.chmod(0o400)
            files.sync(file)
        shutil.rmtree(folder, ignore_errors=True)


def _wanted_arch() -> Arch:
    from sbx.config.settings import guest_arch  # slow to import, and listing sandboxes does without

    return guest_arch()


def recipe_digest() -> str:
    top = paths.shipped("images")
    recipe = [top / "default.toml", *sorted(filter(Path.is_file, (top / "build").iterdir()))]
    parts = [_BUILDER, _wanted_arch().name.encode(), *map(Path.read_bytes, recipe)]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def _latest_build() -> Path:
    """Holds the digest of the newest image that was built from this version's recipe."""
    return cached_dir() / f"default-{recipe_digest()}"


def default_image() -> Image:
    """The image pulled as the default, or else this version's own, which may not be built yet."""
    pulled = Image(name_link(DEFAULT).resolve())
    if pulled.is_complete:
        return pulled
    try:
        return Image(cached_dir() / _latest_build().read_text())
    except FileNotFoundError:
        return Image(cached_dir() / recipe_digest())


def ensure_default(build: Callable[[Path, str], None], anew: bool = False) -> Image:
    """`build` fills a folder, given its disk's name. One process at a time does that."""
    image = default_image()
    if image.is_complete and not anew:
        return image
    waiting = "Waiting for another sbx to build the image"
    with files.locked(cached_dir() / "build.lock", lambda: events.notice(waiting)):
        if (latest := default_image()).is_complete and (latest != image or not anew):
            return latest
        for left in cached_dir().glob(f".{'?' * 24}.draft"):
            shutil.rmtree(left, ignore_errors=True)
        # Every build has other bytes, and so a digest of its own.
        image = Image(cached_dir() / os.urandom(12).hex())
        with installing(image.folder) as target:
            layer = f"image-{image.digest}.qcow2"
            build(target, layer)
            manifest = Manifest(layers=[layer], created=time.time(), description="Debian 13 with Docker")
            manifest.arch = _wanted_arch().name
            manifest.save(target / "image.json")
        files.write_atomic(_latest_build(), image.digest.encode())
    return image


def adopt_default(image: Image) -> None:
    """Take one that this version of sbx has built elsewhere."""
    _copy_to(cached_dir(), image)
    files.write_atomic(_latest_build(), image.digest.encode())


def pin_lock() -> contextlib.AbstractContextManager[None]:
    return files.locked(pinned_dir() / "pin.lock")


def _copy_to(top: Path, image: Image) -> None:
    if not Image(folder := top / image.digest).is_complete:
        with installing(folder) as target:
            image.link_into(target)


def pin(image: Image, sandbox: SandboxRecord) -> None:
    """Keep the image for as long as the sandbox lives."""
    with pin_lock():
        _copy_to(pinned_dir(), image)
        _link(sandbox.folder / "image", f"../../images/{image.digest}")


def of(sandbox: SandboxRecord) -> Image:
    return Image((sandbox.folder / "image").resolve())


def pin_beside(image: Image, name: str, sandbox: SandboxRecord) -> None:
    """For an upgraded sandbox, whose disk and snapshots are built on different images."""
    with pin_lock():
        _copy_to(pinned_dir(), image)
        link = paths.private(sandbox.folder / "images") / f"{image.digest}.{name}"
        _link(link, f"../../../images/{image.digest}")


def pinned_beside(sandbox: SandboxRecord) -> list[tuple[Image, str]]:
    """Each with its name."""
    links = sorted(sandbox.folder.glob("images/[!.]*"))
    return [(Image(link.resolve()), link.name.partition(".")[2]) for link in links]


def follow(sandbox: SandboxRecord, layers: list[str]) -> str | None:
    """A disk runs only with the kernel of the image below it, so pin that. Returns its name if it is new."""
    fitting = [
        (len(below), image == of(sandbox), image, name)
        for image, name in pinned_beside(sandbox)
        if layers[: len(below := image.manifest.layers)] == below
    ]
    if not fitting or (best := max(fitting))[1]:
        return None
    pin(best[2], sandbox)
    return best[3]


def in_use() -> set[str]:
    """Their digests. Hold the catalogue lock, or a sandbox on its way to the trash could be missed."""
    tops = (paths.data_dir() / "sandboxes", store.trash_dir())
    patterns = ("[!.]*/image", "[!.]*/images/[!.]*")
    return {link.readlink().name for top in tops for each in patterns for link in top.glob(each)}


def named() -> dict[str, Image]:
    links = sorted(names_dir().iterdir())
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
    """Beside the images, so that its files can be renamed into one."""
    with files.scratch_folder(paths.private(pinned_dir() / ".scratch")) as folder:
        yield Path(folder)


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
    image = Image(pinned_dir() / hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24])
    left_out = {"image.json", *new_files, *(set(base.manifest.layers) - set(layers))}
    with pin_lock():
        if not image.is_complete:
            with installing(image.folder) as target:
                base.link_into(target, left_out)
                for key, path in new_files.items():
                    path.rename(target / key)
                manifest = Manifest(layers=layers, created=time.time(), description=description)
                manifest.base_built, manifest.arch = built, arch or base.manifest.arch
                manifest.save(target / "image.json")
        replaced = named().get(name)
        _link(name_link(name), f"../images/{image.digest}")
        if replaced:
            _remove_if_unused(replaced)
    return image


def require(name: str) -> Image:
    """An image that is there now. This never builds one."""
    image = default_image() if name == DEFAULT else named().get(name)
    if image is None or not image.folder.exists():
        raise SbxError(f'there is no image "{name}"', "`sbx image ls` lists them")
    return image


def remove(name: str) -> None:
    """It stays on the disk while a sandbox uses it. Images built on it hold links to its disks."""
    with pin_lock():
        image = require(name)
        name_link(name).unlink(missing_ok=True)
        _remove_if_unused(image)


def _remove_if_unused(image: Image) -> None:
    with store.catalogue_lock():
        is_pinned = image.folder.parent == pinned_dir().resolve() and image.digest in in_use()
    if not is_pinned and image not in named().values():
        (image.folder / "image.json").unlink(missing_ok=True)
        shutil.rmtree(image.folder)


def _cpio_entry(name: str, mode: int, data: bytes) -> bytes:
    encoded = name.encode() + b"\0"
    # Inode, mode, owner, group, links, time, size, four device numbers, name length, checksum.
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(encoded), 0)
    head = b"070701" + b"".join(b"%08X" % field for field in fields) + encoded
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)


def cpio_archive(files: Mapping[str, bytes]) -> bytes:
    """In the kernel's "newc" format, which the standard library lacks. The same files give the same bytes.

    Executables are recognised by their first bytes, since wheels and some checkouts lose file modes.
    """
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
    parts = [_cpio_entry(folder, stat.S_IFDIR | 0o755, b"") for folder in sorted(folders)]
    for name, data in sorted(files.items()):
        mode = 0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644
        parts.append(_cpio_entry(name, stat.S_IFREG | mode, data))
    return b"".join(parts) + _cpio_entry("TRAILER!!!", 0, b"")


def guest_archive() -> bytes:
    """The part of the initramfs that comes from this version of sbx: its guest code and boot files."""
    package = paths.PACKAGE
    recipe = paths.shipped("images")
    files = {"init": (recipe / "init").read_bytes(), "sbx/lib/sbx/__init__.py": b""}
    for source in (*package.glob("guest/**/*.py"), *package.glob("channel/*.py"), *package.glob("tree/*.py")):
        files[f"sbx/lib/sbx/{source.relative_to(package)}"] = source.read_bytes()
    for source in (recipe / "guest").rglob("*"):
        if source.is_file() and "__pycache__" not in source.parts:
            files[f"overlay/{source.relative_to(recipe / 'guest')}"] = source.read_bytes()
    return cpio_archive(files)
