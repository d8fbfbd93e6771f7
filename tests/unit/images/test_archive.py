"""Export and import, with small real qcow2 files in place of a built image."""

import hashlib
import io
import json
import subprocess
import tarfile

import pytest
import zstandard

from sbx.images import build, store
from tests.support.inline import cli, stopped_sandbox
from tests.support.upstream import Reply, Server


def disk(path, *options, kind="qcow2", size="1M"):
    subprocess.run(["qemu-img", "create", "-q", "-f", kind, *options, path, size], check=True)
    return path.read_bytes()


@pytest.fixture(autouse=True)
def base(folders):
    image = store.default_image()
    with store.installing(image.folder) as draft:
        (draft / "tools/usr/libexec").mkdir(parents=True)
        for name in ("vmlinuz", "boot.cpio", "registries.json", "tools/usr/libexec/virtiofsd"):
            (draft / name).write_text(f"our {name}")
        disk(draft / "base.qcow2")
        store.Manifest(layers=["base.qcow2"], created=0).save(draft / "image.json")
    return image


@pytest.fixture
def rust(base):
    with store.scratch_folder() as workshop:
        disk(workshop / "top", size="2M")
        layer = store.layer_name(store.file_digest(workshop / "top"))
        return store.assemble(
            "rust", base, {layer: workshop / "top"}, ["base.qcow2", layer], "with cargo", None
        )


def contents(image):
    return [(image.folder / name).read_bytes() for name in ("vmlinuz", "boot.cpio", *image.manifest.layers)]


def write_archive(path, disks, extra=(), change_index=lambda index: None, change_member=lambda member: None):
    files = [("vmlinuz", b"their kernel"), ("boot.cpio", b"their initramfs")]
    files += [(f"disk-{number}.qcow2", data) for number, data in enumerate(disks)] + list(extra)
    entries = [
        {"name": name, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files
    ]
    index = {"format": 1, "name": "theirs", "files": entries}
    change_index(index)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, data in [("sbx-image.json", json.dumps(index).encode()), *files]:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            change_member(member)
            tar.addfile(member, io.BytesIO(data))
    path.write_bytes(zstandard.compress(packed.getvalue()))
    return path


def refusal(path, *args, status=1):
    def folders():
        scratch = store.pinned_dir() / ".scratch"
        return {*store.pinned_dir().glob("*/"), *scratch.glob("*/")} - {scratch}

    before = folders()
    said = cli("image", "import", path, *args, status=status).err
    assert folders() == before
    assert "unexpected" not in said
    return said


def test_an_image_survives_export_and_import_with_its_digest(rust, folders):
    expected = contents(rust)
    digest = cli("image", "export", "rust").out.strip()
    assert "already exists" in cli("image", "export", "rust", status=1).err
    assert "already an image" in refusal("rust.sbx-image")
    cli("image", "rm", "rust")
    assert not rust.folder.exists()

    assert "not the image that you expect" in refusal("rust.sbx-image", "--digest", "0" * 64)
    assert cli("image", "import", "rust.sbx-image", "--digest", digest).out.strip() == digest
    assert contents(store.require("rust")) == expected
    assert cli("image", "export", "rust", "again").out.strip() == digest
    listed = cli("image", "ls", "--json").json
    assert [(each["name"], each["description"]) for each in listed] == [
        ("default", ""),
        ("rust", "with cargo"),
    ]


@pytest.fixture
def published(rust, folders):
    """Its URL, its digest, and the server."""
    digest = cli("image", "export", "rust").out.strip()
    cli("image", "rm", "rust")
    data = (folders.project / "rust.sbx-image").read_bytes()
    replies = {
        "/rust": Reply(body=data),
        "/latest": Reply(302, headers={"Location": "/rust"}),
        "/cut": Reply(body=data[: len(data) // 2]),
        "/page": Reply(body=b"<html>Log in</html>"),
    }
    server = Server(lambda request: replies.get(request.path, Reply(404)), None)
    yield f"http://me:hunter2@127.0.0.1:{server.port}", digest
    server.close()


def test_a_published_image_is_pulled_by_its_digest(published):
    url, digest = published
    assert cli("image", "pull", f"{url}/latest", "--digest", digest).out.strip() == digest
    assert store.require("rust").manifest.description == "with cargo"
    assert "already an image" in cli("image", "pull", f"{url}/rust", "--digest", digest, status=1).err


@pytest.mark.parametrize(
    ("path", "digest", "said"),
    [
        ("/rust", "0" * 64, "not the image that you expect"),
        ("/absent", None, "status 404"),
        ("/cut", None, "is not a usable image"),
        ("/page", None, "is not a usable image"),
    ],
)
def test_a_bad_download_changes_nothing_and_shows_no_password(published, path, digest, said):
    url, right = published
    error = cli("image", "pull", url + path, "--digest", digest or right, status=1).err
    assert said in error and "hunter2" not in error
    assert (store.named(), list(store.pinned_dir().glob(".scratch/scratch-*"))) == ({}, [])


def test_a_pull_needs_a_digest_and_a_web_address(published):
    url, digest = published
    assert "--digest" in cli("image", "pull", f"{url}/rust", status=2).err
    assert "is not an http" in cli("image", "pull", "rust.sbx-image", "--digest", digest, status=1).err


def test_an_image_pulled_as_the_default_needs_no_build_and_brings_no_host_program(
    published, base, monkeypatch
):
    def fetch_host_files(folder):
        (folder / "tools/usr/libexec").mkdir(parents=True)
        (folder / "tools/usr/libexec/virtiofsd").write_text("from Debian")

    url, digest = published
    assert "pass --force" in cli("image", "pull", f"{url}/rust", "default", "--digest", digest, status=1).err
    cli("image", "rm", "default")
    monkeypatch.setattr(build, "fetch_host_files", fetch_host_files)
    cli("image", "pull", f"{url}/rust", "default", "--digest", digest)
    image = store.ensure_default(pytest.fail)
    assert image.manifest.description == "with cargo"
    assert (image.tools / "usr/libexec/virtiofsd").read_text() == "from Debian"
    cli("image", "rm", "default")
    assert (store.default_image(), image.folder.exists()) == (base, False)


def test_what_runs_on_the_host_never_comes_from_an_archive(tmp_path):
    plain = disk(tmp_path / "d")
    cli("image", "import", write_archive(tmp_path / "a", [plain]))
    image = store.require("theirs")
    assert (image.folder / "vmlinuz").read_text() == "their kernel"
    for name in ("registries.json", "tools/usr/libexec/virtiofsd", "../escape"):
        assert "and nothing else" in refusal(write_archive(tmp_path / "a", [plain], [(name, b"x")]), "other")
    assert (image.tools / "usr/libexec/virtiofsd").read_text().startswith("our ")


@pytest.mark.parametrize(
    ("options", "kind", "said"),
    [
        (["-u", "-F", "raw", "-b", "{private}"], "qcow2", "names a backing file"),
        (["-o", "data_file={private}"], "qcow2", "names an external data file"),
        (["-o", "compat=0.10"], "qcow2", "is qcow2 version 2"),
        (["-o", "subformat=monolithicFlat"], "vmdk", "is not in qcow2 format"),
        ([], "raw", "is not in qcow2 format"),
    ],
)
@pytest.mark.parametrize("on_top", [False, True])
def test_a_disk_that_could_lead_to_a_host_file_is_refused(tmp_path, options, kind, said, on_top):
    bad = disk(tmp_path / "bad", *(each.format(private=tmp_path / "private") for each in options), kind=kind)
    disks = [disk(tmp_path / "good"), bad] if on_top else [bad]
    assert said in refusal(write_archive(tmp_path / "a", disks))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda index: index.update(format=2), "written by a newer sbx"),
        (lambda index: index.update(disk_format="raw"), "qcow2 disks"),
        (lambda index: index.update(files=7), "its index is damaged"),
        (lambda index: index.update(name="../x"), "not a valid image name"),
        (lambda index: index.update(name="default"), "the image that sbx builds itself"),
        (lambda index: index["files"][2].update(sha256="0" * 64), "does not match its digest"),
        (lambda index: index["files"][2].update(size=5), "is not what the index says"),
        (lambda index: index["files"][2].update(size=1 << 60), "the disk is full"),
    ],
)
def test_an_index_is_not_taken_at_its_word(tmp_path, change, said):
    assert said in refusal(
        write_archive(tmp_path / "a", [disk(tmp_path / "d")], change_index=change), status=None
    )
    assert store.named() == {}


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_only_regular_files_are_members(tmp_path, kind):
    def change(member):
        if member.name == "vmlinuz":
            member.type, member.linkname = kind, str(tmp_path / "d")

    assert "vmlinuz is missing" in refusal(
        write_archive(tmp_path / "a", [disk(tmp_path / "d")], change_member=change)
    )


def test_a_cut_or_foreign_file_is_refused(tmp_path):
    whole = write_archive(tmp_path / "a", [disk(tmp_path / "d")]).read_bytes()
    for data in (b"", whole[:20], whole[: len(whole) // 2], b"<html>Not found</html>"):
        (tmp_path / "a").write_bytes(data)
        assert "is not a usable image" in refusal(tmp_path / "a")


def test_removing_an_image_harms_neither_its_sandboxes_nor_images_made_from_it(rust):
    expected, sandbox = contents(rust), stopped_sandbox()
    store.pin(rust, sandbox)
    child = store.assemble("child", rust, {}, rust.manifest.layers, "", None)
    assert cli("image", "ls", "--json").json[-1]["sandboxes"] == ["shop"]
    assert 'no image "absent"' in cli("image", "rm", "rust", "absent", status=1).err
    cli("image", "rm", "rust")
    assert contents(store.of(sandbox)) == contents(child) == expected


def test_what_a_killed_import_left_is_cleared_and_a_running_one_is_not():
    (stale := store.pinned_dir() / ".scratch/scratch-left").mkdir(parents=True)
    with store.scratch_folder() as running, store.scratch_folder():
        assert (stale.exists(), running.exists()) == (False, True)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["../x", "--run", "true"], "not a valid image name"),
        (["--run", "true"], "choose another name"),
        (["x"], "there is no recipe sbx-image.toml"),
        (["x", "--package", "--force-yes"], "not the name of a Debian package"),
    ],
)
def test_a_bad_build_is_refused_before_any_vm_starts(args, said):
    assert said in cli("image", "build", *args, status=None).err


def test_a_recipe_s_rules_need_the_user_s_word(folders):
    (folders.project / "sbx-image.toml").write_text('allow = "evil.test"\nrun = "true"\n')
    said = cli("image", "build", "x", status=1).err
    assert "asks to reach 'evil.test'" in said
    assert "pass --yes" in said
