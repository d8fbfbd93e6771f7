"""Fetching Debian's packages with none of Debian's tools.

The mirror is not trusted. The recipe pins the keys by fingerprint, a key signs each release file, that file
holds the digest of the index, and the index holds the digest of each package.
"""

import hashlib
import io
import lzma
import re
import tarfile
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import NamedTuple

import httpx2
import pysequoia

from sbx import process
from sbx.arch import Arch
from sbx.errors import SbxError
from sbx.image import download
from sbx.image.download import InterruptedDownloadError, Meter, Progress, without_password
from sbx.image.mirror import Mirrors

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


def sources(mirrors: Mirrors, suite: str, arch: Arch) -> list[AptSource]:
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


def _packages(source: AptSource, packed: bytes) -> list[Package]:
    return [Package(source, text) for text in _unpack_xz(packed).decode().strip().split("\n\n") if text]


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
            self.packages = {each: _packages(each, indexes[each]) for each in sources}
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
                with download.chunks(self._http, f"{source.url}/{path}", source.hint) as chunks:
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
        except download.NotFoundError:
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

        def fetch_one(package: Package) -> None:
            path, digest = self.path(package), package.field("SHA256")
            if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() != digest:
                data = self._get(package.source, package.field("Filename"), package.size)
                if hashlib.sha256(data).hexdigest() != digest:
                    raise _untrusted(package.source, f"{path.name} does not match its signed digest")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            meter.add(package.size)

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(fetch_one, packages))

    def unpack(self, packages: Sequence[Package], root: Path) -> None:
        """Only their files: no package script runs."""
        root.mkdir()
        root.chmod(0o755)
        tar = [process.find_program("tar"), "-x", "-p", "--no-same-owner", "--keep-directory-symlink"]
        tar += ["--exclude=./usr/share/doc/*", "--exclude=./usr/share/locale/*", "-C", str(root)]

        def decompress(package: Package) -> bytes:
            return lzma.decompress(_files_of(self.path(package).read_bytes()))

        with ThreadPoolExecutor(2) as pool:
            for files in pool.map(decompress, packages):
                process.run(tar, input=files)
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
