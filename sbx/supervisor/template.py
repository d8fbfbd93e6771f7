"""Making templates. The guest boots with no workspace, secret, CA or identity, and reaches nothing."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from sbx.errors import DiskFullError, SbxError, explain
from sbx.image.initramfs import guest_archive
from sbx.image.store import Image
from sbx.state import paths
from sbx.state.files import staging_folder
from sbx.supervisor.guest import Guest
from sbx.supervisor.vm import Vm
from sbx.vm import disks, host, integrity, snapshots, status, templates
from sbx.vm.domain import Layout
from sbx.vm.records import Hardware
from sbx.vm.snapshots import Snapshot

_SPACE_NEEDED = 1 << 30


class UnsavedError(SbxError):
    """There is no template, but a boot may well work."""


def _checked(folder: Path) -> Snapshot | None:
    try:
        template = Snapshot.read(folder)
        integrity.verify(template, folder, memory_too=False)
        os.utime(folder)
    except (OSError, SbxError):
        return None
    return template


@contextlib.asynccontextmanager
async def _locked(folder: Path, on_wait: Callable[[], None]) -> AsyncIterator[None]:
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        waiting = False
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not waiting:
                    on_wait()
                waiting = True
                await asyncio.sleep(0.2)
        yield


async def ensure(
    vm: Vm, image: Image, hardware: Hardware, disk: int, timeout: float, notice: Callable[[str], None]
) -> tuple[Snapshot, Path]:
    """Return a verified template. If there is none, one supervisor makes it while the others wait."""
    folder = templates.folder_for(image.digest, image.manifest.created, guest_archive(), hardware, disk)
    if template := await asyncio.to_thread(_checked, folder):
        return template, folder
    async with _locked(folder, lambda: notice("Waiting for another sbx to make the template")):
        if template := await asyncio.to_thread(_checked, folder):
            return template, folder
        if templates.failed_lately(folder):
            raise UnsavedError("the last one failed, and the next is tried an hour after that")
        notice("Booting once to make a template. Later sandboxes of this size start from it.")
        shutil.rmtree(folder, ignore_errors=True)
        templates.forget_unused()
        return await _make(vm, image, hardware, disk, timeout, folder), folder


async def _make(
    vm: Vm, image: Image, hardware: Hardware, disk: int, timeout: float, folder: Path
) -> Snapshot:
    guest = None
    try:
        host.check_space(folder.parent, _SPACE_NEEDED)
        with staging_folder(folder) as draft:
            try:
                async with vm.explaining():
                    layers = await _prepare(vm, image, hardware, disk, draft)
                    guest = await vm.run(timeout)
                    await _save(vm, guest, timeout, draft)
            finally:
                await vm.power_off()
                await asyncio.to_thread(status.end_share_server, vm.run_dir)
            template = Snapshot(
                id=snapshots.new_id(), created=time.time(), layers=layers, disk=disk, hardware=hardware
            )
            await asyncio.to_thread(integrity.record_digests, template, draft, {})
    except (SbxError, OSError) as error:
        cause = explain(error) or error
        is_full = isinstance(cause, DiskFullError)  # the sandbox's disk may be another
        if vm.was_cut or not (guest or is_full):
            raise  # a second boot would fail as this one did
        if not is_full:
            templates.note_failure(folder)
        raise UnsavedError(str(cause)) from None
    return template


async def _prepare(vm: Vm, image: Image, hardware: Hardware, disk: int, draft: Path) -> list[str]:
    """Start QEMU, paused. Returns its layers."""
    below = image.manifest.layers
    await asyncio.to_thread(disks.link_all, below, [image.cached.folder], draft)
    layers = [*below, await asyncio.to_thread(disks.new_layer, draft, below[-1], disk)]
    if hardware.share:
        from sbx.workspace import share

        server = await asyncio.to_thread(share.serve, image.tools, vm.run_dir / "share.sock")
        server.note(vm.run_dir / status.SHARE_SERVER)
    layout = Layout(
        vm.run_dir, image.folder / "vmlinuz", [draft / name for name in layers], paths.empty_dir(), []
    )
    await vm.prepare_boot(hardware, layout, image)
    return layers


async def _save(vm: Vm, guest: Guest, timeout: float, draft: Path) -> None:
    await guest.call("await_docker", timeout=timeout)
    await shrink_memory(vm, guest)
    await guest.call("freeze")
    await vm.pause()
    await vm.save_memory(draft / snapshots.MEMORY)


async def shrink_memory(vm: Vm, guest: Guest) -> None:
    """Keep in memory what the first commands need, and wait for the guest to hand back the rest."""
    await guest.run(["docker", "info"])  # the first reads in the client's plugins, and later ones do not
    usual = await guest.ask(int, "read_ahead", kilobytes=8)
    await guest.call("shed_memory")
    await guest.run(["docker", "info"])
    await guest.call("read_ahead", kilobytes=usual)
    before = None
    for _ in range(12):
        # The kernel reports free pages two seconds after it finds them.
        await asyncio.sleep(2.1)
        now = vm.memory_used()
        if before is not None and before - now < 4 << 20:
            return
        before = now
