"""One QEMU and the channel to its guest, as coroutines. It knows nothing of sandboxes or their grants."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from sbx.base.errors import SbxError, disk_full
from sbx.base.text import one_line
from sbx.base.values import show_duration
from sbx.channel import packets
from sbx.channel.frames import ProtocolError
from sbx.channel.mux import Mux, Stream, in_background
from sbx.images.store import Image, guest_archive
from sbx.vm import hypervisor, snapshots, status
from sbx.vm.domain import Layout, socket_path
from sbx.vm.hypervisor import Hypervisor
from sbx.vm.records import Hardware
from sbx.vm.service import Guest
from sbx.vm.status import MachineError

_HIGH_WATER = 64 * 1024
_CONSOLE_KEPT = 64 * 1024
# Seconds. A QEMU that does not answer is hung, which is no reason to hold back another error.
_STATUS_TIMEOUT = 10


class GuestLink(asyncio.Protocol):
    """One connection to the guest agent. `on_fault` is called if it breaks, but not after `close`."""

    def __init__(
        self, accept: Callable[[Stream, dict[str, Any]], None], on_fault: Callable[[str], None]
    ) -> None:
        self._token = os.urandom(packets.TOKEN_LENGTH // 2).hex().encode()
        self._on_fault = on_fault
        self._transports: list[asyncio.Transport] = []
        self._handshake_done = asyncio.Event()
        self.console = bytearray()
        self.hung_up = False
        self.mux = Mux(self._write, accept, is_host=True, marker=packets.marker(self._token))

    async def connect(self, run_dir: Path) -> None:
        """Connect to QEMU's sockets. The guest need not be running yet."""
        loop = asyncio.get_running_loop()
        ends = {
            packets.DATA_PORT: self,
            packets.SYNC_PORT: _Listener(self._on_token_request),
            "console": _Listener(self._on_console),
        }
        for name, protocol in ends.items():
            path = str(socket_path(run_dir, name))
            transport, _ = await loop.create_unix_connection(lambda chosen=protocol: chosen, path)  # type: ignore[misc]
            self._transports.append(transport)
        self._transports[0].set_write_buffer_limits(_HIGH_WATER)

    async def handshake(self) -> None:
        """Synchronise with the running guest. Raises ConnectionResetError if the machine ends first."""
        if not self.mux.closed:
            self._transports[1].write(b"\n" + self._token + b"\n")
        await self._handshake_done.wait()
        if self.mux.closed:
            raise ConnectionResetError

    def close(self) -> None:
        self.mux.close()
        self._handshake_done.set()
        for transport in self._transports:
            transport.abort()

    def fail(self, why: str) -> None:
        if not self.mux.closed:
            self._on_fault(why)
            self.close()

    def _write(self, data: bytes) -> None:
        if not self._transports[0].is_closing():
            self._transports[0].write(data)

    def _on_token_request(self, _: bytes) -> None:
        if self.mux.synchronized:
            self.fail("the guest agent restarted")

    def _on_console(self, data: bytes) -> None:
        self.console += data
        del self.console[:-_CONSOLE_KEPT]

    def data_received(self, data: bytes) -> None:
        try:
            self.mux.feed(data)
            if self.mux.synchronized and not self._handshake_done.is_set():
                self._write(packets.marker(self._token))
                self._handshake_done.set()
        except ProtocolError as error:
            self.fail(f"the guest broke the protocol: {one_line(str(error), 200)}")

    def connection_lost(self, exc: Exception | None) -> None:
        self.hung_up = self.hung_up or not self.mux.closed
        self.fail("the machine closed its channel")

    def pause_writing(self) -> None:
        self.mux.pause()

    def resume_writing(self) -> None:
        self.mux.resume()


class _Listener(asyncio.Protocol):
    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self._on_data = on_data

    def data_received(self, data: bytes) -> None:
        self._on_data(data)


class Vm:
    # The owner sets these before calling `run`.
    accept: Callable[[Stream, dict[str, Any]], None]
    on_fault: Callable[[GuestLink, str], None]

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.link: GuestLink | None = None
        # The user cut the power, so the machine's end is no fault.
        self.was_cut = False
        # With this set, a write that the host's disk refuses is no fault either, but sets `write_refused`.
        self.waits_for_space = self.write_refused = False
        # sbx has paused the CPUs.
        self.held = False
        self._watching = False
        self._fault: SbxError | None = None
        self._pausing = asyncio.Lock()

    @functools.cached_property
    def hypervisor(self) -> Hypervisor:
        return Hypervisor(self.run_dir, lambda: self._loop.call_soon_threadsafe(self._on_stop))

    def _watch(self) -> None:
        """Call it before each new QEMU."""
        self._loop = asyncio.get_running_loop()
        self._watching, self._fault = True, None
        self.was_cut = self.write_refused = False

    def _on_stop(self) -> None:
        async def check(link: GuestLink) -> None:
            if fault := await self.fault():
                link.fail(fault.message)  # which ends every wait for the guest

        if self.link:
            in_background(check(self.link))

    async def fault(self) -> SbxError | None:
        """Why the machine has stopped by itself, if it has. Ask before `power_off`."""
        if not (self._watching and "hypervisor" in vars(self) and self.hypervisor.launched):
            return None
        link = self.link
        try:
            async with asyncio.timeout(_STATUS_TIMEOUT):
                condition = await asyncio.to_thread(self.hypervisor.condition)
        except (SbxError, TimeoutError):
            return self._fault
        if not self._watching or link is not self.link:
            return None
        if condition == status.IO_ERROR and self.waits_for_space:
            self.write_refused = True
        elif condition == status.IO_ERROR:
            self._fault = disk_full(": it refused a write of the guest's")
        elif condition not in status.EXPECTED and not self._fault:
            self._fault = status.error_for(condition, self.run_dir, bytes(link.console) if link else b"")
        return self._fault

    @contextlib.asynccontextmanager
    async def explaining(self) -> AsyncIterator[None]:
        """A fault of the machine replaces the error that it caused."""
        try:
            yield
        except Exception:
            if fault := await self.fault():
                raise fault from None
            raise

    @property
    def alive(self) -> bool:
        return bool(status.qemu_processes(self.run_dir))

    async def adopt(self) -> bool:
        """Take over a machine that a dead supervisor left, perhaps in the middle of a save."""
        self._watch()
        return await asyncio.to_thread(lambda: self.hypervisor.adopt())

    async def prepare_boot(self, hardware: Hardware, layout: Layout, image: Image) -> None:
        """Start QEMU, paused before the kernel's first instruction."""
        early = (image.folder / "boot.cpio").read_bytes()
        initramfs = early + bytes(-len(early) % 4) + guest_archive()
        self._watch()
        await asyncio.to_thread(lambda: self.hypervisor.launch(hardware, layout, initramfs, incoming=False))

    async def prepare_restore(self, layout: Layout, snapshot: snapshots.Snapshot, folder: Path) -> None:
        """Start QEMU, paused where the snapshot was taken."""
        assert snapshot.hardware
        # QEMU wants a kernel and an initramfs even now, and keeps them in memory. The guest has its own.
        if size := snapshot.hardware.arch.kernel_header:
            with layout.kernel.open("rb") as kernel:
                layout = layout._replace(kernel=layout.run_dir / "kernel-header")
                layout.kernel.write_bytes(kernel.read(size))
        self._watch()
        launch = functools.partial(self.hypervisor.launch, snapshot.hardware, layout, b"\0", incoming=True)
        memory, recorded = folder / snapshots.MEMORY, snapshot.digests[snapshots.MEMORY]
        await asyncio.to_thread(
            hypervisor.load_memory, self.hypervisor, launch, memory, recorded, bool(layout.ram)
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
            console = bytes(link.console)
            raise MachineError(
                f"the guest did not come up within {show_duration(timeout)}"
                f"{status.last_lines(console)}{status.where_kept(self.run_dir, console)}",
                "on a slow or busy host allow more, as with `sbx config set limits.boot_timeout 10m`",
            ) from None
        except (ConnectionError, FileNotFoundError):
            raise MachineError("the guest ended as it started", status.REPORT_IT) from None
        return Guest(link.mux)

    async def pause(self) -> None:
        async with self._pausing:
            self.held = True
            await asyncio.to_thread(self.hypervisor.pause)

    async def resume(self) -> None:
        async with self._pausing:
            self.held = self.write_refused = False
            await asyncio.to_thread(self.hypervisor.resume)

    def memory_used(self) -> int:
        return status.ram_file(self.run_dir).stat().st_blocks * 512

    async def save_memory(self, path: Path) -> None:
        if fault := await self.fault():  # it came just before the pause, and would be saved too
            raise fault
        await asyncio.to_thread(hypervisor.save_memory, self.hypervisor, path)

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

    async def cut_power(self) -> None:
        self._watching, self.was_cut = False, True
        await asyncio.to_thread(status.kill_qemu, self.run_dir)
        self.disconnect()

    async def power_off(self) -> None:
        self._watching = False
        self.disconnect()
        await asyncio.to_thread(status.kill_qemu, self.run_dir)
        if "hypervisor" in vars(self):
            await asyncio.to_thread(self.hypervisor.destroy)
