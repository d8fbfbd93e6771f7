"""A small archive in Debian's format, on loopback, signed by a made-up key."""

import hashlib
import io
import lzma
import tarfile

import pysequoia
import pytest

from sbx.base import process
from sbx.base.errors import SbxError
from sbx.http import transports
from sbx.images import build, mirror
from sbx.images.mirror import Mirrors
from tests.support.upstream import Reply, Server

KEY, OTHER_KEY = (pysequoia.Tsk.generate(name) for name in ("Archive", "Somebody else"))
INDEX = "main/binary-amd64/Packages.xz"


def deb(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    members = {"debian-binary": b"2.0\n", "control.tar.xz": b"odd", "data.tar.xz": packed.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:<48}{len(data):<10}`\n".encode() + data + b"\n" * (len(data) % 2)
        for name, data in members.items()
    )


class Archive:
    def __init__(self, folder):
        self.folder, self.files, self.index = folder, {}, ""
        keyring = b"".join(bytes(each.extract_certificate()) for each in (KEY, OTHER_KEY))
        self.add("debian-archive-keyring", {"./usr/share/keyrings/debian-archive-keyring.pgp": keyring})
        self.add("shell", {"./usr/bin/sh": b"shell"}, "Essential: yes\nPre-Depends: libc (>= 2)\n")
        self.add("libc", {"./usr/lib/libc.so": b"libc"})
        self.add("tool", {"./usr/bin/tool": b"tool"}, "Depends: libtool | unwanted, awk, libc:any\n")
        for name in ("libtool", "unwanted"):
            self.add(name, {})
        self.publish()
        self.server = Server(self.answer, None)

    def answer(self, request):
        return Reply(body=self.files[request.path]) if request.path in self.files else Reply(404)

    def add(self, name, files, fields=""):
        data = self.files[f"/pool/{name}.deb"] = deb(files)
        self.index += f"Package: {name}\nVersion: 1\n{fields}Filename: pool/{name}.deb\nSize: {len(data)}\n"
        self.index += f"SHA256: {hashlib.sha256(data).hexdigest()}\n\n"

    def listing(self):
        index = self.files[f"/dists/one/{INDEX}"] = lzma.compress(self.index.encode())
        return f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} {INDEX}\n"

    def publish(self, key=KEY, head="Codename: one\n"):
        release = (head + self.listing()).encode()
        self.files["/dists/one/InRelease"] = pysequoia.sign(
            key.signer(), release, mode=pysequoia.SignatureMode.CLEAR
        )

    def open(self):
        source = build.AptSource(f"http://me:hunter2@127.0.0.1:{self.server.port}", "one", "a hint")
        pinned = [KEY.extract_certificate().fingerprint.upper()]
        return build.AptRepository(transports.download_client(), self.folder, [source], pinned)

    def fetch_tool(self):
        repository = self.open()
        packages = build.closure(repository.packages[repository.sources[0]], ["tool"])
        repository.fetch(packages, print)
        return repository, packages


@pytest.fixture
def archive(tmp_path):
    made = Archive(tmp_path)
    yield made
    made.server.close()


def test_signed_packages_are_fetched_with_what_they_need_and_unpacked(archive, tmp_path):
    repository, packages = archive.fetch_tool()
    assert {each.field("Package") for each in packages} == {"tool", "libtool", "libc", "shell"}
    repository.unpack(packages, tmp_path / "root")
    assert [(tmp_path / "root" / name).read_text() for name in ("bin/tool", "lib/libc.so")] == [
        "tool",
        "libc",
    ]


def test_a_second_try_fetches_only_what_is_missing_or_damaged(archive, tmp_path):
    archive.fetch_tool()
    (tmp_path / "pool/libc.deb").write_bytes(b"half")
    archive.server.requests.clear()
    archive.fetch_tool()
    fetched = {each.path for each in archive.server.requests if each.path.startswith("/pool/")}
    assert fetched == {"/pool/debian-archive-keyring.deb", "/pool/libc.deb"}


def forge_index(archive):
    archive.add("backdoor", {})
    archive.listing()


def forge_unsigned_preamble(archive):
    archive.add("backdoor", {})
    archive.files["/dists/one/InRelease"] = archive.listing().encode() + archive.files["/dists/one/InRelease"]


@pytest.mark.parametrize(
    ("tamper", "said"),
    [
        (lambda archive: archive.publish(OTHER_KEY), "has not signed it"),
        (
            lambda archive: archive.files.update({"/dists/one/InRelease": archive.listing().encode()}),
            "has not signed",
        ),
        (lambda archive: archive.publish(head="Codename: older\n"), "another suite"),
        (
            lambda archive: archive.publish(head="Codename: one\nValid-Until: 1 Jan 2020 00:00:00 UTC\n"),
            "expired",
        ),
        (forge_index, "index does not match"),
        (forge_unsigned_preamble, "index does not match|has not signed"),
        (lambda archive: archive.files.update({"/pool/tool.deb": b"!<arch>\n"}), "tool.deb does not match"),
        (lambda archive: archive.files.update({"/pool/tool.deb": bytes(1 << 20)}), "too large"),
        (lambda archive: archive.files.update({"/pool/debian-archive-keyring.deb": b"junk"}), "damaged"),
        (lambda archive: archive.files.update({f"/dists/one/{INDEX}": b"junk"}), "damaged"),
        (lambda archive: archive.files.update({"/dists/one/InRelease": b"<html>"}), "lists no packages"),
        (lambda archive: archive.files.pop("/pool/libc.deb"), "status 404"),
    ],
)
def test_a_mirror_is_not_trusted(archive, tamper, said):
    tamper(archive)
    with pytest.raises(SbxError, match=said) as refused:
        archive.fetch_tool()
    assert (refused.value.hint, "hunter2" in refused.value.message) == ("a hint", False)


@pytest.fixture
def host_without_apt(folders, tmp_path, monkeypatch):
    (tmp_path / "apt-get").symlink_to("/bin/false")
    monkeypatch.setattr(process, "SYSTEM_PATH", str(tmp_path))
    monkeypatch.setattr(mirror, "OSINFO", tmp_path)
    return folders


def test_without_apt_the_mirror_comes_from_libosinfos_database_or_the_settings(host_without_apt, tmp_path):
    with pytest.raises(SbxError, match="nothing on this host says") as refused:
        mirror.require()
    assert "osinfo-db" in refused.value.hint
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor/debian-testing.xml").write_text(
        "<url>https://images.test/testing.iso</url><url>http://archive.test/d/dists/testing/main/installer</url>"
    )
    assert mirror.require() == Mirrors("http://archive.test/d", "http://archive.test/d-security")
    host_without_apt.configure('[debian]\nmirror = "https://inside.test/debian/"\nsecurity_mirror = ""')
    assert mirror.require() == Mirrors("https://inside.test/debian", "")
    host_without_apt.configure('[debian]\nmirror = "inside.test"')
    with pytest.raises(SbxError, match="mirror is not an http"):
        mirror.require()


def test_the_installed_database_names_an_archive():
    assert mirror._from_osinfo().main.startswith("http")
