"""One QEMU and the channel to its guest, as coroutines. It knows nothing of sandboxes or their grants."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sbx.channel.mux import Stream
from sbx.config.units import show_duration
from sbx.errors import SbxError
from sbx.image.initramfs import guest_archive
from sbx.image.store import Image
from sbx.supervisor.guest import Guest
from sbx.supervisor.link import GuestLink
from sbx.vm import memory, running, snapshots
from sbx.vm.domain import Layout
from sbx.vm.hypervisor import Hypervisor
from sbx.vm.records import Hardware
from sbx.vm.snapshots import Snapshot


class Vm:
    # The owner sets these before calling `run`.
    accept: Callable[[Stream, dict[str, Any]], None]
    on_fault: Callable[[GuestLink, str], None]

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.link: GuestLink | None = None

    @functools.cached_property
    def hypervisor(self) -> Hypervisor:
        return Hypervisor(self.run_dir)

    @property
    def alive(self) -> bool:
        return bool(running.processes(self.run_dir))

    async def adopt(self) -> bool:
        """Take over a machine that a dead supervisor left, perhaps in the middle of a save."""

        def take_over() -> bool:
            if not self.hypervisor.adopt():
                return False
            memory.abandon_save(self.hypervisor)
            return True

        return await asyncio.to_thread(take_over)

    async def prepare_boot(self, hardware: Hardware, layout: Layout, image: Image) -> None:
        """Start QEMU, paused before the kernel's first instruction."""
        early = (image.folder / "boot.cpio").read_bytes()
        initramfs = early + bytes(-len(early) % 4) + guest_archive()
        await asyncio.to_thread(lambda: self.hypervisor.launch(hardware, layout, initramfs, incoming=False))

    async def prepare_restore(self, layout: Layout, snapshot: Snapshot, folder: Path) -> None:
        """Start QEMU, paused where the snapshot was taken."""
        assert snapshot.hardware
        # QEMU wants a kernel and an initramfs even now, and keeps them in memory. The guest has its own.
        if size := snapshot.hardware.arch.kernel_header:
            with layout.kernel.open("rb") as kernel:
                layout = layout._replace(kernel=layout.run_dir / "kernel-header")
                layout.kernel.write_bytes(kernel.read(size))
        launch = functools.partial(self.hypervisor.launch, snapshot.hardware, layout, b"\0", incoming=True)
        recorded = snapshot.digests[snapshots.MEMORY]
        await asyncio.to_thread(
            memory.load, self.hypervisor, launch, folder / snapshots.MEMORY, recorded, bool(layout.ram)
        )

    async def run(self, timeout: float) -> Guest:
        """Let the CPUs run, and wait until the guest agent answers."""
        self.disconnect()
        link = self.link = GuestLink(self.accept, lambda why: self.on_fault(link, why))
        try:
            await link.connect(self.run_dir)
            await self.resume()
            async with asyncio.timeout(timeout):
                await link.handshake()
        except TimeoutError:
            raise SbxError(
                f"the guest did not come up within {show_duration(timeout)}{_console(link)}",
                "on a slow or busy host allow more, as with `sbx config set limits.boot_timeout 10m`",
            ) from None
        except (ConnectionError, FileNotFoundError):
            raise SbxError(
                f"the guest ended as it started{_console(link)}", "`sbx doctor` checks this host"
            ) from None
        return Guest(link.mux)

    async def pause(self) -> None:
        await asyncio.to_thread(self.hypervisor.pause)

    async def resume(self) -> None:
        await asyncio.to_thread(self.hypervisor.resume)

    def memory_used(self) -> int:
        return memory.used(self.hypervisor)

    async def save_memory(self, path: Path) -> None:
        await asyncio.to_thread(memory.save, self.hypervisor, path)

    async def abandon_save(self) -> None:
        await asyncio.to_thread(memory.abandon_save, self.hypervisor)

    def disconnect(self) -> None:
        if self.link:
            self.link.close()
        self.link = None

    async def shut_down_guest(self, grace: float) -> bool:
        """Ask the guest to end its programs and flush its disk. Returns whether it did."""
        if self.link and not self.link.mux.closed:
            with contextlib.suppress(SbxError):
                await Guest(self.link.mux).call("shut_down", grace=grace, timeout=grace + 20)
                return True
        return False

    async def power_off(self) -> None:
        self.disconnect()
        await asyncio.to_thread(running.kill, self.run_dir)
        if "hypervisor" in vars(self):
            await asyncio.to_thread(self.hypervisor.destroy)


def _console(link: GuestLink) -> str:
    return f"; its console said: {words}" if (words := link.last_output()) else ""
