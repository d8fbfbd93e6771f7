"""Building the default image on any Linux, without root.

A few of Debian's packages are unpacked as a seed, whose apt chooses the rest. Every program of Debian's runs
in a jail with no network, no privilege and no file of the host's.

The mirror is not trusted. The recipe pins the keys by fingerprint, a key signs each release file, that file
holds the digest of the index, and the index holds the digest of each package.
"""

import contextlib
import hashlib
import html
import io
import itertools
import json
import lzma
import re
import shutil
import subprocess
import tarfile
import time
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urljoin

import httpx2
import pysequoia

from sbx.base import events, files, paths, process
from sbx.base.arch import Arch, native
from sbx.base.errors import SbxError
from sbx.base.values import show_size
from sbx.config.reader import Section, read_toml
from sbx.http import transports
from sbx.http.transports import InterruptedDownloadError, Meter, Progress, without_password
from sbx.images import mirror, store

_PIP_HINT = "check the network and `pip config list`, and try again"


class Wheel(Section):
    """Holds programs for the default image that Debian lacks. The recipe pins it."""

    file: str
    sha256: str


def _get(http: httpx2.Client, url: str) -> bytes:
    with transports.download(http, url, _PIP_HINT) as chunks:
        return b"".join(chunks)


def _fetch(wheel: Wheel, index: str) -> bytes:
    page = f"{index.rstrip('/')}/{wheel.file.partition('-')[0]}/"
    with transports.download_client() as http:
        listing = _get(http, page).decode(errors="replace")
        if not (link := re.search(rf"""href=["']([^"'#]*{re.escape(wheel.file)}[^"'#]*)""", listing)):
            raise SbxError(f"{page} does not list {wheel.file}", _PIP_HINT)
        data = _get(http, urljoin(page, html.unescape(link[1])))
    if hashlib.sha256(data).hexdigest() != wheel.sha256:
        raise SbxError(f"{wheel.file} from {page} does not match its digest", _PIP_HINT)
    return data


def unpack_programs(wheel: Wheel, indexes: Sequence[str], folder: Path) -> None:
    """The first index that has it is used. A private mirror may want a login, which sbx never reads."""
    try:
        data = _fetch(wheel, indexes[0])
    except SbxError:
        if not indexes[1:]:
            raise
        unpack_programs(wheel, indexes[1:], folder)
        return
    folder.mkdir(parents=True, exist_ok=True)
    for each in (folder, folder.parent):
        each.chmod(0o755)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            if (path := PurePosixPath(member.filename)).match("*.data/scripts/*"):
                (folder / path.name).write_bytes(archive.read(member))
                (folder / path.name).chmod(0o755)


_KEYRING_PACKAGE = "debian-archive-keyring"
_KEYRING = "./usr/share/keyrings/debian-archive-keyring.pgp"
# A limit on data that must be read before it can be verified. The largest, the unpacked index, is 57 MB.
_MAX_UNVERIFIED = 256 << 20
_TRIES = 3
_MIRROR_HINT = "check the network, or name another mirror: `sbx config set debian.mirror URL`"
_SECURITY_HINT = 'check the network, or `sbx config set debian.security_mirror URL` ("" for none)'


class AptSource(NamedTuple):
    url: str
    suite: str
    hint: str
    # As Debian names it.
    arch: str = "amd64"

    @property
    def index_path(self) -> str:
        return f"main/binary-{self.arch}/Packages.xz"


class Package(NamedTuple):
    source: AptSource
    # Its paragraph of the index.
    text: str

    def field(self, name: str) -> str:
        return _field(self.text, name)

    @property
    def size(self) -> int:
        return int(self.field("Size"))


def sources(mirrors: mirror.Mirrors, suite: str, arch: Arch) -> list[AptSource]:
    found = [AptSource(mirrors.main, name, _MIRROR_HINT, arch.debian) for name in (suite, f"{suite}-updates")]
    if mirrors.security:
        found.append(AptSource(mirrors.security, f"{suite}-security", _SECURITY_HINT, arch.debian))
    return found


def _field(text: str, name: str) -> str:
    found = re.search(rf"^{name}: *(.*)$", text, re.MULTILINE)
    return found[1] if found else ""


def _untrusted(source: AptSource, cause: str) -> SbxError:
    return SbxError(f"{source.suite} at {without_password(source.url)} is refused: {cause}", source.hint)


def _unpack_xz(packed: bytes) -> bytes:
    return lzma.LZMADecompressor().decompress(packed, _MAX_UNVERIFIED)


def _files_of(deb: bytes) -> bytes:
    """A package is an ar archive, whose last member is a tar archive of its files."""
    at = len(b"!<arch>\n")
    while not deb.startswith(b"data.tar", at):
        size = abs(int(deb[at + 48 : at + 58]))
        at += 60 + size + size % 2
    return deb[at + 60 : at + 60 + int(deb[at + 48 : at + 58])]


def closure(packages: Sequence[Package], wanted: Iterable[str]) -> list[Package]:
    """The essential packages, those wanted, and what they depend on. It is enough to get apt running."""
    by_name = {each.text[len("Package: ") : each.text.index("\n")]: each for each in packages}
    waiting = [*wanted, *(name for name, each in by_name.items() if "\nEssential: yes" in each.text)]
    found: dict[str, Package] = {}
    for name in waiting:
        # A name that no package has is a virtual one, such as awk. apt starts without those.
        if name not in found and name in by_name:
            package = found[name] = by_name[name]
            needs = f"{package.field('Pre-Depends')},{package.field('Depends')}"
            waiting += re.findall(r"(?:^|,) *([a-z0-9][a-z0-9+.-]+)", needs)
    return list(found.values())


class AptRepository:
    """Debian's archive, with the packages that were fetched in `folder`, where apt can use them."""

    def __init__(
        self, http: httpx2.Client, folder: Path, sources: list[AptSource], keys: Collection[str]
    ) -> None:
        self._http, self.folder, self.sources = http, folder, sources
        releases = {each: self._get(each, f"dists/{each.suite}/InRelease") for each in sources}
        indexes = {each: self._index(each, releases[each]) for each in sources}
        try:
            texts = {each: _unpack_xz(indexes[each]).decode().strip().split("\n\n") for each in sources}
            self.packages = {each: [Package(each, text) for text in texts[each] if text] for each in sources}
            certificates = self._certificates(keys)
        except (lzma.LZMAError, ValueError, LookupError, RuntimeError, tarfile.TarError):
            raise _untrusted(sources[0], "its index or its keyring is damaged") from None
        for each in sources:
            _verify(each, releases[each], indexes[each], certificates)
        everything = [package for listed in self.packages.values() for package in listed]
        (folder / "Packages").write_text("".join(f"{each.text}\n\n" for each in everything), encoding="utf-8")
        self.by_file = {each.field("Filename"): each for each in everything}

    def _get(self, source: AptSource, path: str, limit: int = _MAX_UNVERIFIED) -> bytes:
        tries = 0
        while True:
            try:
                with transports.download(self._http, f"{source.url}/{path}", source.hint) as chunks:
                    data = bytearray()
                    for chunk in chunks:
                        data += chunk
                        if len(data) > limit:
                            raise _untrusted(source, f"{path} is too large")
                    return bytes(data)
            except InterruptedDownloadError:
                if (tries := tries + 1) == _TRIES:
                    raise
                time.sleep(tries)

    def _index(self, source: AptSource, release: bytes) -> bytes:
        """By its digest where possible: the plain name changes while a mirror updates."""
        digest = _index_digest(source, release.decode(errors="replace"))
        path = Path("dists", source.suite, source.index_path)
        try:
            return self._get(source, f"{path.parent}/by-hash/SHA256/{digest}")
        except transports.DownloadNotFoundError:
            return self._get(source, str(path))

    def _certificates(self, keys: Collection[str]) -> list[pysequoia.Cert]:
        """The mirror supplies them, and only those with a pinned fingerprint count."""
        source = self.sources[0]
        holder, *_ = (each for each in self.packages[source] if each.field("Package") == _KEYRING_PACKAGE)
        files = _unpack_xz(_files_of(self._get(source, holder.field("Filename"))))
        with tarfile.open(fileobj=io.BytesIO(files), mode="r:") as tar:
            keyring = tar.extractfile(_KEYRING)
            found = pysequoia.Cert.split_bytes(keyring.read(len(files)) if keyring else b"")
        return [each for each in found if each.fingerprint.upper() in keys]

    def path(self, package: Package) -> Path:
        return self.folder / package.field("Filename")

    def fetch(self, packages: Sequence[Package], progress: Progress) -> None:
        """Packages left by an interrupted build are verified and reused."""
        meter = Meter(sum(each.size for each in packages), progress)

        def fetch_one(package: Package) -> int:
            path, digest = self.path(package), package.field("SHA256")
            if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() != digest:
                data = self._get(package.source, package.field("Filename"), package.size)
                if hashlib.sha256(data).hexdigest() != digest:
                    raise _untrusted(package.source, f"{path.name} does not match its signed digest")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            return package.size

        with ThreadPoolExecutor(6) as pool:
            for size in pool.map(fetch_one, packages):
                meter.add(size)  # in this thread, since a worker's events reach nobody

    def unpack(self, packages: Sequence[Package], root: Path) -> None:
        """Only their files: no package script runs."""
        root.mkdir()
        root.chmod(0o755)
        tar = [process.find_program("tar"), "-x", "-p", "--no-same-owner", "--keep-directory-symlink"]
        tar += ["--exclude=./usr/share/doc/*", "--exclude=./usr/share/locale/*", "-C", str(root)]

        def decompress(package: Package) -> bytes:
            return lzma.decompress(_files_of(self.path(package).read_bytes()))

        with ThreadPoolExecutor(2) as pool:
            for content in pool.map(decompress, packages):
                process.run(tar, input=content)
        for name in ("bin", "sbin", "lib", "lib64"):
            if not (root / name).is_symlink() and (root / "usr" / name).exists():
                (root / name).symlink_to(f"usr/{name}")


def _index_digest(source: AptSource, release: str) -> str:
    if found := re.search(rf"^ ([0-9a-f]{{64}}) +\d+ {source.index_path}$", release, re.MULTILINE):
        return found[1]
    raise _untrusted(source, f"its release file lists no packages for {source.arch}")


def _verify(source: AptSource, release: bytes, index: bytes, certificates: list[pysequoia.Cert]) -> None:
    try:
        signed = (pysequoia.verify(release, lambda _: certificates).bytes or b"").decode()
    except RuntimeError:
        raise _untrusted(source, "Debian has not signed it, or this host's clock is wrong") from None
    if _field(signed, "Codename") != source.suite:
        raise _untrusted(source, "its release file belongs to another suite")
    if (until := _field(signed, "Valid-Until")) and parsedate_to_datetime(until).timestamp() < time.time():
        raise _untrusted(source, f"it expired on {until}")
    if hashlib.sha256(index).hexdigest() != _index_digest(source, signed):
        raise _untrusted(source, "its index does not match its signed digest")


# The size of the filesystem in the image, and so of the smallest disk. A guest grows it as it boots.
BASE_SIZE = 4 << 30

_BASE = ("?essential", "apt", "mawk")
_FOREIGN_HINT = "for another architecture than the host's, install qemu-user-static, or `sbx image pull` one"
_ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin",
    "HOME": "/root",
    "LC_ALL": "C.UTF-8",
    "APT_CONFIG": "/run/build/apt.conf",
}


class BaseImageSpec(Section):
    suite: str
    keys: list[str]
    packages: list[str]
    boot_modules: list[str]
    host_tools: list[str]
    clients: list[str]
    # By architecture.
    wheels: dict[str, list[Wheel]]


class _Builder:
    """Creating one verifies the package indexes and sets up a working apt."""

    def __init__(self, recipe: BaseImageSpec, arch: Arch, repository: AptRepository, work: Path) -> None:
        # For a foreign image, whose programs qemu-user runs.
        self._environment = _ENVIRONMENT | ({"QEMU_CPU": arch.emulated_cpu} if arch.emulated_cpu else {})
        self.recipe, self.repository, self.work = recipe, repository, work
        seed = closure(repository.packages[repository.sources[0]], ["apt", "fakeroot"])
        repository.fetch(seed, lambda _: None)
        repository.unpack(seed, work / "seed")
        (work / "seed/var/lib/dpkg/status").touch()
        (repository.folder / "local.list").write_text("deb [trusted=yes] file:/run/packages ./\n")
        self.run(work / "seed", ["apt-get", "update"])

    def resolve(self, wanted: Sequence[str]) -> list[Package]:
        """All that apt would install on an empty system."""
        plan = self.run(self.work / "seed", ["apt-get", "install", "--yes", "--print-uris", *wanted])
        found = filter(None, (re.match(r"'file:/run/packages/(\S+)'", line) for line in plan))
        return [self.repository.by_file[unquote(each[1])] for each in found]

    def fetch(self, step: str, packages: list[Package]) -> None:
        packages = list(dict.fromkeys(packages))
        size = show_size(sum(each.size for each in packages))
        events.notice(f"{step} Downloading {len(packages)} packages ({size})")
        self.repository.fetch(packages, events.notice)

    def write_host_files(self, tools: list[Package], clients: list[Package], target: Path) -> None:
        """registries.json stays on this host, so it can name the mirrors."""
        self.repository.unpack(tools, target / "tools")
        self.repository.unpack(clients, self.work / "clients")
        said = self.run(self.work / "clients", ["python3", "/run/build/registries.py"])
        found: dict[str, list[str]] = json.loads(said[-1])
        found["apt"] = list(dict.fromkeys(without_password(each.url) for each in self.repository.sources))
        (target / "registries.json").write_text(json.dumps(found), encoding="utf-8")

    def run(self, root: Path, argv: Sequence[str], on_line: Progress = lambda _: None) -> list[str]:
        """Returns the lines of its output."""
        jail: list[str | Path] = [process.find_program("bwrap"), "--unshare-all", "--unshare-user"]
        jail += ["--uid", "0", "--gid", "0", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
        jail += ["--hostname", "sbx", "--bind", root, "/"]
        jail += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/run"]
        jail += ["--ro-bind", root, "/run/root", "--ro-bind", self.work / "seed", "/run/seed"]
        jail += ["--ro-bind", paths.shipped("images") / "build", "/run/build"]
        jail += ["--ro-bind", self.repository.folder, "/run/packages"]
        jail += ["--bind", paths.private(self.work / "out"), "/run/out", "--"]
        log, lines = paths.log_dir() / "image-build.log", []
        with (
            log.open("w", encoding="utf-8") as written,
            subprocess.Popen(
                [*jail, *argv],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd="/",
                env=self._environment,
                umask=0o022,
                encoding="utf-8",
                errors="replace",
            ) as child,
        ):
            assert child.stdout
            try:
                for line in child.stdout:
                    written.write(line)
                    lines.append(line)
                    on_line(line)
            except BaseException:
                child.kill()
                raise
        if child.returncode:
            full = [line for line in lines if "No space left on device" in line]
            said = "".join(full[-1:] or lines[-3:])
            hint = _FOREIGN_HINT if "Exec format error" in said else f"see {log}"
            raise process.failure("building the image", said.encode(), hint)
        return lines


@contextlib.contextmanager
def _building(target: Path, arch: Arch, step: str) -> Iterator[_Builder]:
    recipe = read_toml(paths.shipped("images") / "default.toml", BaseImageSpec)
    mirrors = mirror.require()
    events.notice(f"{step} Checking Debian's signatures at {without_password(mirrors.main)}")
    if not mirrors.security:
        events.notice("      No mirror of security updates is set, so they are left out")
    # Downloads are kept after an interruption. `sbx prune` finds them by this name.
    cache = paths.private(paths.cache_dir() / "images")
    downloads, work = cache / ".packages.draft", paths.private(target / "work")
    waiting = "Waiting for another sbx to fetch Debian's packages"
    with (
        files.locked(cache / "packages.lock", lambda: events.notice(waiting)),
        transports.download_client() as http,
    ):
        paths.private(downloads).touch()
        repository = AptRepository(http, downloads, sources(mirrors, recipe.suite, arch), recipe.keys)
        yield _Builder(recipe, arch, repository, work)
        shutil.rmtree(downloads)
    shutil.rmtree(work)


def fetch_host_files(target: Path) -> None:
    """Fill `target` with what somebody else's image must not bring: the host tools and registries.json."""
    with _building(target, native(), "[1/2]") as builder:
        tools, clients = map(builder.resolve, (builder.recipe.host_tools, builder.recipe.clients))
        builder.fetch("[2/2]", [*tools, *clients])
        builder.write_host_files(tools, clients, target)


def build(target: Path, disk: str, arch: Arch, pip_mirror: str) -> None:
    """Fill `target` with the root disk, the kernel, boot.cpio, registries.json and the host tools."""
    if arch != native():
        fetch_host_files(target)
    with _building(target, arch, "[1/4]") as builder:
        recipe, repository, root = builder.recipe, builder.repository, builder.work / "root"
        wanted = ["?priority(required)", f"linux-image-cloud-{arch.debian}", *recipe.packages]
        for_host = (recipe.host_tools, recipe.clients) if arch == native() else ()
        base, *host_parts = map(builder.resolve, (_BASE, *for_host))
        builder.fetch("[2/4]", [*itertools.chain(*host_parts), *base, *builder.resolve([*_BASE, *wanted])])
        if host_parts:
            builder.write_host_files(host_parts[0], host_parts[1], target)
        registries = json.loads((target / "registries.json").read_bytes())
        indexes = list(filter(None, [pip_mirror, registries["pip"][0]]))

        events.notice("[3/4] Installing Debian, Docker and the development tools")
        repository.unpack(base, root)
        listed = "".join(f"/run/packages/{each.field('Filename')}\n" for each in base)
        (repository.folder / "base").write_text(listed)
        for wheel in recipe.wheels[arch.name]:
            unpack_programs(wheel, indexes, root / "usr/local/bin")
        raw = builder.work / "out/root.raw"
        with raw.open("wb") as file:
            file.truncate(BASE_SIZE)
        builder.run(root, ["sh", "/run/build/install.sh", *wanted], _install_progress())
        _take_boot_files(root, target, recipe.boot_modules)
        shutil.rmtree(root)
        process.run(["qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, target / disk])


def _install_progress() -> Progress:
    reported = 0

    def on_line(line: str) -> None:
        nonlocal reported
        if line == "disk:\n":
            events.notice("[4/4] Writing the disk")
        elif (found := re.match(r"pmstatus:[^:]+:(\d+)", line)) and int(found[1]) >= reported + 10:
            reported = int(found[1])
            events.notice(f"      {reported}%")

    return on_line


def _take_boot_files(root: Path, target: Path, modules: list[str]) -> None:
    def content(pattern: str) -> bytes:
        # A link could lead to a file of the host's.
        for path in root.glob(pattern):
            if path.resolve().is_relative_to(root.resolve()):
                return lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        raise SbxError(f"the new image has no file like {pattern}", "upgrade sbx: Debian has changed")

    (target / "vmlinuz").write_bytes(content("boot/vmlinuz-*"))
    early = {"bin/busybox": content("usr/bin/busybox")}
    for number, name in enumerate(modules):
        early[f"modules/{number}-{name}.ko"] = content(f"usr/lib/modules/**/{name}.ko*")
    (target / "boot.cpio").write_bytes(store.cpio_archive(early))
