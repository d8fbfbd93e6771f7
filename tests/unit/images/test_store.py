import shutil
import threading
import time

import pytest

from sbx.base import events, paths
from sbx.images import store
from sbx.images.store import guest_archive
from tests.support.inline import cli, stopped_sandbox


def fill(draft, disk):
    (draft / "tools/usr/libexec").mkdir(parents=True)
    for name in (disk, "vmlinuz", "boot.cpio", "tools/usr/libexec/virtiofsd"):
        (draft / name).write_text(name)


def custom_image(name, base):
    with store.scratch_folder() as scratch:
        (scratch / "top").write_text(name)
        layers = [*base.manifest.layers, f"{name}.qcow2"]
        return store.assemble(name, base, {layers[-1]: scratch / "top"}, layers, "", base.manifest.built)


def test_an_interrupted_build_leaves_nothing(folders):
    def interrupted(*args):
        fill(*args)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.ensure_default(interrupted)
    assert [each.name for each in store.cached_dir().iterdir()] == ["build.lock"]


@pytest.mark.parametrize("anew", [False, True])
def test_two_at_once_build_once(folders, anew):
    builds, waiting = [], threading.Event()

    def slow(*args):
        builds.append(waiting.wait(30))
        fill(*args)

    def ensure():
        with events.listening(lambda event: "Waiting" in event.text and waiting.set()):
            store.ensure_default(slow, anew)

    other = threading.Thread(target=ensure)
    other.start()
    ensure()
    other.join()
    assert builds == [True]


def test_a_wiped_cache_loses_no_custom_image_and_none_of_a_sandbox(folders):
    sandbox = stopped_sandbox()
    store.pin(default := store.ensure_default(fill), sandbox)
    custom_image("rust", default)
    shutil.rmtree(paths.cache_dir())
    cli("prune")
    assert store.of(sandbox).is_complete
    assert store.require("rust").is_complete


def test_a_custom_image_that_an_earlier_release_kept_in_the_cache_moves_out(folders):
    with store.installing(store.cached_dir() / "abc") as draft:
        fill(draft, "base.qcow2")
        store.Manifest(layers=["base.qcow2"], created=time.time()).save(draft / "image.json")
    (paths.private(paths.cache_dir() / "image-names") / "rust").symlink_to("../images/abc")
    assert [each["name"] for each in cli("image", "ls", "--json").json] == ["rust"]
    shutil.rmtree(paths.cache_dir())
    assert store.require("rust").is_complete


def test_a_removed_image_stays_for_the_sandbox_that_uses_it(folders):
    image = custom_image("rust", store.ensure_default(fill))
    store.pin(image, stopped_sandbox())
    cli("image", "rm", "rust")
    cli("prune")
    assert image.is_complete and store.named() == {}


def test_new_sandboxes_get_an_updated_image_while_an_old_one_is_pinned(folders):
    old, new = stopped_sandbox("old"), stopped_sandbox("new")
    store.pin(store.ensure_default(fill), old)
    updated = store.ensure_default(fill, anew=True)
    store.pin(store.ensure_default(pytest.fail), new)
    assert store.of(new).digest == updated.digest != store.of(old).digest
    assert store.of(new).manifest.layers != store.of(old).manifest.layers


def test_ls_says_when_a_kernel_is_old_even_in_a_new_custom_image(folders, monkeypatch):
    then = time.time() - 45.5 * 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: then)
        default = store.ensure_default(fill)
    store.pin(default, stopped_sandbox("plain"))
    store.pin(custom_image("rust", default), stopped_sandbox("custom", image="rust"))
    said = cli("ls").err
    assert '"plain" are 45 days old: `sbx image update`, then `sbx upgrade plain`' in said
    assert '"custom" are 45 days old: `sbx image update`, then `sbx image build rust`, then' in said
    store.pin(store.ensure_default(fill, anew=True), stopped_sandbox("fresh"))
    outdated = {each["name"]: each["outdated"] for each in cli("ls", "--json").json}
    assert outdated["plain"].endswith("old: `sbx upgrade plain`") and outdated["fresh"] is None


def test_a_disk_gets_the_kernel_of_the_image_that_it_is_built_on(folders):
    sandbox, default = stopped_sandbox(), store.ensure_default(fill)
    rust = custom_image("rust", default)
    store.pin(default, sandbox)
    store.pin_beside(default, "default", sandbox)
    store.pin_beside(rust, "rust", sandbox)
    for image, name in ((default, None), (rust, "rust"), (rust, None), (default, "default")):
        assert store.follow(sandbox, [*image.manifest.layers, "own.qcow2"]) == name
        assert store.of(sandbox).digest == image.digest
    cli("image", "rm", "rust")
    cli("prune")
    assert rust.is_complete


def test_guest_code_changes_the_initramfs_and_not_the_image(tmp_path, monkeypatch):
    before = store.recipe_digest(), guest_archive()
    shutil.copytree(paths.shipped("images"), tmp_path / "images")
    monkeypatch.setattr(paths, "shipped", lambda name: tmp_path / name)
    (tmp_path / "images/guest/etc/motd").write_text("new")
    assert store.recipe_digest() == before[0]
    assert guest_archive() != before[1]
    (tmp_path / "images/build/customize.sh").write_text("true")
    assert store.recipe_digest() != before[0]
