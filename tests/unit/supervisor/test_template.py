import asyncio
import contextlib
import shutil

import pytest

from sbx.base.files import is_locked, locked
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


def test_one_that_waited_for_another_to_make_the_template_does_not_repeat_its_failure(folders):
    template = starting.Template(build(store.cached_dir(), 1.0), HARDWARE, 1 << 30)

    def give_up(notice):
        template.note_failure()
        other.close()

    with (
        contextlib.ExitStack() as other,
        pytest.raises(starting.NoTemplateError, match="the last one failed"),
    ):
        other.enter_context(locked(template.folder.with_name(f".{template.folder.name}.lock")))
        asyncio.run(template.ensure(None, 1, give_up))


def test_a_cancelled_wait_for_the_template_neither_holds_up_the_exit_nor_takes_the_lock(folders):
    template = starting.Template(build(store.cached_dir(), 1.0), HARDWARE, 1 << 30)
    lock = template.folder.with_name(f".{template.folder.name}.lock")

    async def start():
        task = asyncio.current_task()
        await template.ensure(None, 1, lambda notice: task.cancel())

    with locked(lock), pytest.raises(asyncio.CancelledError):
        asyncio.run(start())
    assert not is_locked(lock)
