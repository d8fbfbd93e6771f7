import shutil

from sbx.images import store
from sbx.supervisor import starting
from sbx.vm.records import Hardware

HARDWARE = Hardware(accel="tcg", cpu="max", qemu="10.0", cpus=1, memory=4 << 30, share=False)


def build(parent, created):
    image = store.Image(parent / "abc")
    shutil.rmtree(image.folder, ignore_errors=True)
    (image.tools / "usr/libexec").mkdir(parents=True)
    for name in ("base.qcow2", "vmlinuz", "boot.cpio", "tools/usr/libexec/virtiofsd"):
        (image.folder / name).touch()
    store.Manifest(layers=["base.qcow2"], created=created).save(image.folder / "image.json")
    return image


def test_an_image_that_the_cache_built_anew_shares_no_disk_or_template_with_the_pinned(folders):
    def template_of(image):
        return starting.Template(image, HARDWARE, 1 << 30).folder

    pinned = build(store.pinned_dir(), 1.0)
    assert pinned.cached == pinned
    same = build(store.cached_dir(), 1.0)
    assert (pinned.cached, template_of(pinned)) == (same, template_of(same))
    rebuilt = build(store.cached_dir(), 2.0)
    assert pinned.cached == pinned
    assert template_of(pinned) != template_of(rebuilt)
