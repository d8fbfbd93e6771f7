import shutil
import threading

import pytest

from sbx.image import build, store
from sbx.image.initramfs import guest_archive
from sbx.state import paths
from tests.support.inline import stopped_sandbox


def fill(draft, disk, _):
    (draft / "tools/usr/libexec").mkdir(parents=True)
    for name in (disk, "vmlinuz", "boot.cpio", "tools/usr/libexec/virtiofsd"):
        (draft / name).write_text(name)


def test_an_interrupted_build_leaves_nothing(folders, monkeypatch):
    def interrupted(*args):
        fill(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(build, "build", interrupted)
    with pytest.raises(KeyboardInterrupt):
        store.ensure("default", print)
    assert [each.name for each in store.cached_dir().iterdir()] == ["build.lock"]


def test_two_at_once_build_once(folders, monkeypatch):
    builds, waiting = [], threading.Event()

    def slow(*args):
        builds.append(waiting.wait(30))
        fill(*args)

    def ensure():
        store.ensure("default", lambda said: "Waiting" in said and waiting.set())

    monkeypatch.setattr(build, "build", slow)
    other = threading.Thread(target=ensure)
    other.start()
    ensure()
    other.join()
    assert builds == [True]


def test_a_sandbox_keeps_its_image_when_the_cache_is_wiped(folders, monkeypatch):
    monkeypatch.setattr(build, "build", fill)
    sandbox = stopped_sandbox()
    store.pin(store.ensure("default", print), sandbox)
    shutil.rmtree(paths.cache_dir())
    assert (store.of(sandbox).folder / "vmlinuz").read_text() == "vmlinuz"


def test_guest_code_changes_the_initramfs_and_not_the_image(tmp_path, monkeypatch):
    before = store.recipe_digest(), guest_archive()
    shutil.copytree(paths.shipped("images"), tmp_path / "images")
    monkeypatch.setattr(paths, "shipped", lambda name: tmp_path / name)
    (tmp_path / "images/guest/etc/motd").write_text("new")
    assert store.recipe_digest() == before[0]
    assert guest_archive() != before[1]
    (tmp_path / "images/build/customize.sh").write_text("true")
    assert store.recipe_digest() != before[0]
