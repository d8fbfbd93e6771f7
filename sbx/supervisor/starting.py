"""Starting a sandbox's machine: from a template, from saved memory or by a boot, and then its admission.

A template's guest boots with no workspace, secret, CA or identity, and reaches nothing.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import itertools
import logging
import os
import re
import shutil
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from sbx.base import paths
from sbx.base.arch import ARM64
from sbx.base.errors import DiskFullError, SbxError, explain
from sbx.base.files import staging_folder
from sbx.channel.mux import Stream
from sbx.config.settings import load_settings
from sbx.images import store as images
from sbx.policy import store as policy_store
from sbx.sandbox import store
from sbx.sandbox.record import SandboxRecord
from sbx.supervisor.vm import Vm
from sbx.vm import disks, domain, host, lineage, snapshots, status
from sbx.vm.domain import Layout
from sbx.vm.lineage import DamagedError
from sbx.vm.records import SLOTS, Hardware, Machine, disks_dir, slots_dir
from sbx.vm.service import Context, Guest, Service
from sbx.vm.snapshots import Snapshot
from sbx.workspace.mount import share

log = logging.getLogger(__name__)

_TEMPLATE_SPACE = 1 << 30
_MAX_UNUSED = 14 * 86400
_RETRY_AFTER = 3600
_MAX_HOST_LENGTH = 255
DROP_MEMORY = "`sbx stop` drops the saved memory and keeps the disk"
_NO_TEMPLATE = "Booting without one."


class NoTemplateError(SbxError):
    """There is no template, but a boot may well work."""


class Template:
    """The snapshot of a guest that has only just booted. Sandboxes of one image and size share it."""

    def __init__(self, image: images.Image, hardware: Hardware, disk: int) -> None:
        self._image, self._hardware, self._disk = image, hardware, disk
        # The name holds everything that makes a template valid. Two builds of one image differ in `created`.
        shape = hashlib.sha256(msgspec.json.encode((image.manifest.created, hardware, disk))).hexdigest()[:12]
        name = f"{image.digest}-{domain.software_key(images.guest_archive())}-{shape}"
        self.folder = domain.templates_dir() / name
        self._failure_note = self.folder.with_name(f".{name}.failed")

    def note_failure(self) -> None:
        """So that on a host where templates do not work, not every new sandbox waits for one."""
        with contextlib.suppress(OSError):
            self._failure_note.touch()

    def _verified(self) -> Snapshot | None:
        with contextlib.suppress(OSError, SbxError):
            saved = Snapshot.read(self.folder)
            lineage.verify_digests(saved, self.folder, memory_too=False)
            os.utime(self.folder)  # the time of its last use
            return saved
        return None

    async def ensure(self, vm: Vm, timeout: float, notice: Callable[[str], None]) -> Snapshot:
        """Return it, verified. If there is none, one supervisor makes it while the others wait."""
        if saved := await asyncio.to_thread(self._verified):
            return saved
        with self.folder.with_name(f".{self.folder.name}.lock").open("w") as lock:
            # Polled, since a thread that blocks on it could not be cancelled, and would hold up the exit.
            for attempt in itertools.count():
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if attempt == 0:
                    notice("Waiting for another sbx to make the template")
                await asyncio.sleep(0.2)
            if saved := await asyncio.to_thread(self._verified):
                return saved
            with contextlib.suppress(FileNotFoundError):
                if abs(time.time() - self._failure_note.stat().st_mtime) < _RETRY_AFTER:
                    raise NoTemplateError("the last one failed, and the next is tried an hour after that")
            notice("Booting once to make a template. Later sandboxes of this size start from it.")
            shutil.rmtree(self.folder, ignore_errors=True)
            for each in domain.templates_dir().glob("[!.]*"):
                if each.is_dir() and time.time() - each.stat().st_mtime > _MAX_UNUSED:
                    shutil.rmtree(each, ignore_errors=True)
            return await self._make(vm, timeout)

    async def _make(self, vm: Vm, timeout: float) -> Snapshot:
        guest = None
        try:
            host.check_space(self.folder.parent, _TEMPLATE_SPACE)
            with staging_folder(self.folder) as draft:
                try:
                    async with vm.explaining():
                        layers = await self._prepare(vm, draft)
                        guest = await vm.run(timeout)
                        await save_template(vm, guest, timeout, draft)
                finally:
                    await vm.power_off()
                    await asyncio.to_thread(status.end_share_server, vm.run_dir)
                saved = lineage.describe(Machine(layers=layers, disk=self._disk), None, self._hardware)
                await asyncio.to_thread(lineage.record_digests, saved, draft, {})
        except (SbxError, OSError) as error:
            cause = explain(error) or error
            is_full = isinstance(cause, DiskFullError)  # the sandbox's disk may be another
            if vm.was_cut or not (guest or is_full):
                raise  # a second boot would fail as this one did
            if not is_full:
                self.note_failure()
            raise NoTemplateError(str(cause)) from None
        return saved

    async def _prepare(self, vm: Vm, draft: Path) -> list[str]:
        """Start QEMU, paused. Returns its layers."""
        image, below = self._image, self._image.manifest.layers
        await asyncio.to_thread(disks.link_all, below, [image.cached.folder], draft)
        layers = [*below, await asyncio.to_thread(disks.new_layer, draft, below[-1], self._disk)]
        if self._hardware.share:
            await asyncio.to_thread(share.serve, image.tools, vm.run_dir)
        layout = Layout(
            vm.run_dir, image.folder / "vmlinuz", [draft / name for name in layers], paths.empty_dir(), []
        )
        await vm.prepare_boot(self._hardware, layout, image)
        return layers


async def save_template(vm: Vm, guest: Guest, timeout: float, draft: Path) -> None:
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


async def _each(services: Iterable[Service], step: Callable[[Service], Awaitable[None]]) -> list[Exception]:
    errors = []
    for service in services:
        try:
            await step(service)
        except Exception as error:
            log.error("%s: %s", type(service).__name__, error, exc_info=not explain(error))
            errors.append(error)
    return errors


class Admission:
    """Applies the current rules and grants to a frozen guest, then lets it run and connect.

    Every boot, resume and adoption has one. The time from an admission to its release is a generation.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        # The current grants are applied, so services can take requests.
        self.bound = False
        self._binding = False
        self._egress = asyncio.Event()
        self._outdated = False
        self._reloading = asyncio.Lock()

    def reread(self) -> None:
        self.context.sandbox = store.by_id(self.context.sandbox.id)
        self.context.settings = load_settings()

    async def prepare(self, adopting: bool) -> None:
        self._outdated = False
        for service in self.context.services:
            await service.prepare(adopting)

    async def bind(self, guest: Guest, generation: int, machine_id: str) -> None:
        """Give the frozen guest its identity and the current grants."""
        context = self.context
        context.guest = guest
        context.generation = context.audit.generation = generation
        self._binding = True
        hostname = re.sub(r"[^A-Za-z0-9]+", "-", context.sandbox.name).strip("-")
        seed = os.urandom(64).hex()
        await guest.call("admit", now=time.time(), seed=seed, hostname=hostname, machine_id=machine_id)
        for service in context.services:
            await service.bind()

    async def open(self) -> None:
        while self._outdated:
            self._outdated = False
            await self._reload()
        self.bound = True
        await self.context.guest.call("thaw")
        self._egress.set()

    async def reload(self) -> None:
        """Apply the stored changes. During an admission, that happens just before the guest is thawed."""
        if self.bound:
            await self._reload()
        else:
            self._outdated = True

    async def _reload(self) -> None:
        async with self._reloading:
            errors: list[Exception] = []
            try:
                self.reread()
            except SbxError as error:
                errors.append(error)  # carry on, so that a revocation still takes effect
            errors += await _each(self.context.services, lambda service: service.reload())
        if errors:
            raise errors[0]

    async def release(self) -> None:
        self.bound = self._binding = False
        self._egress.clear()
        await self.context.cancel_tasks()
        await _each(reversed(self.context.services), lambda service: service.release())

    async def stopped(self) -> None:
        await _each(reversed(self.context.services), lambda service: service.stopped())

    def accept(self, stream: Stream, header: dict[str, Any]) -> None:
        """A connection from the guest. A name and a port are all that it can ask for."""
        host, port = header.get("host"), header.get("port")
        named = isinstance(host, str) and 0 < len(host) <= _MAX_HOST_LENGTH
        if self._binding and named and type(port) is int and 0 < port < 65536:
            self.context.spawn(self._connect(stream, str(host), port))
        else:
            stream.abort()

    async def _connect(self, stream: Stream, host: str, port: int) -> None:
        try:
            await self._egress.wait()
            for service in self.context.services:
                if service.claims(host, port):
                    await service.connect(stream, host, port)
                    stream.close()
                    break
        except (ConnectionError, EOFError):
            pass
        finally:
            stream.abort()


class StartResult(NamedTuple):
    how: Literal["boot", "template", "resume", "fork", "adopt"]
    # The saved state that was loaded.
    snapshot: Snapshot | None = None
    # It came from a template or a saved set-up, so it holds nothing of the user's.
    cached: bool = False


@contextlib.contextmanager
def refusing_damage(remedy: str = DROP_MEMORY) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise SbxError(f"the saved state is refused: {error.message}", remedy) from None


def read_saved(sandbox: SandboxRecord, snapshot_id: str) -> tuple[Snapshot, Path]:
    folder = snapshots.folder_of(sandbox, snapshot_id)
    try:
        return Snapshot.read(folder), folder
    except FileNotFoundError:
        raise DamagedError(f"{folder} is missing") from None


class Starter:
    """Changes `machine`. The VM is not considered running until the caller stores it as started."""

    def __init__(self, vm: Vm, admission: Admission, machine: Machine) -> None:
        self._vm = vm
        self._admission = admission
        self._context = admission.context
        self._sandbox = admission.context.sandbox
        self._machine = machine
        if name := images.follow(self._sandbox, machine.layers):
            with store.editing(self._sandbox) as record:
                record.image = self._sandbox.image = name
        self._image = images.of(self._sandbox)
        self._began = time.time()
        # What is being restored, if it can be made again.
        self._template: tuple[Template, Snapshot] | None = None
        self._is_set_up = False

    def drop_cached(self, error: status.MachineError) -> bool:
        """After a failed start from a template or a saved set-up, store a machine that boots instead."""
        machine = Machine.of(self._sandbox)
        if self._template:
            template, saved = self._template
            shutil.rmtree(template.folder, ignore_errors=True)
            if saved.created > self._began:  # then the next one is unlikely to be better
                template.note_failure()
            self._context.notice(
                f"The template does not work, and is dropped: {error.message}. {_NO_TEMPLATE}"
            )
            machine = Machine(generation=machine.generation)
        elif self._is_set_up:
            self._context.notice(
                f"The memory of the project's saved set-up does not work: {error.message}. "
                "Booting from its disk alone; --no-cache sets it up anew."
            )
            machine.resume_from = None
        else:
            return False
        machine.store(self._sandbox)
        return True

    async def start(self, use_template: bool) -> StartResult:
        sandbox, machine = self._sandbox, self._machine
        arch = self._image.arch
        host.check_programs(arch)
        accel = host.choose_accel(self._context.settings.accel, arch)
        if accel == "tcg":
            self._context.notice(host.TCG_NOTICE)
        host.check_space(sandbox.folder, self._context.settings.limits.host_reserve)
        hardware = machine.hardware = Hardware(
            accel=accel,
            cpu=host.cpu_identity(accel),
            qemu=host.qemu_version(),
            cpus=sandbox.cpus,
            memory=sandbox.memory,
            share=sandbox.shares_folders,
            arm64=arch == ARM64 or msgspec.UNSET,
            reshared=sandbox.reshared or msgspec.UNSET,
            nested=True if accel == "kvm" and self._context.settings.nested else msgspec.UNSET,
        )
        start = None
        if machine.resume_from:
            with refusing_damage():
                start = await self._resume(hardware, machine.resume_from)
        elif not machine.layers:
            start = await self._first_start(hardware, use_template and not hardware.cannot_save())
        return start or await self._boot(hardware)

    def _layout(self, ram: Path | None = None) -> Layout:
        sandbox, machine = self._sandbox, self._machine
        layers = [disks_dir(sandbox) / name for name in machine.layers]
        filled = [slot.file for slot in machine.slots]
        kernel = self._image.folder / "vmlinuz"
        return Layout(sandbox.run_dir, kernel, layers, paths.private(slots_dir(sandbox)), filled, ram)

    async def _boot(self, hardware: Hardware) -> StartResult:
        self._machine.slots = disks.missing_slots(self._sandbox, [])
        await self._admission.prepare(adopting=False)
        await self._vm.prepare_boot(hardware, self._layout(), self._image)
        return StartResult("boot")

    async def _restore(self, snapshot: Snapshot, folder: Path, ram: Path | None = None) -> None:
        self._machine.slots = [*snapshot.slots, *disks.missing_slots(self._sandbox, snapshot.slots)][:SLOTS]
        await self._admission.prepare(adopting=False)
        try:
            async with self._vm.explaining():
                await self._vm.prepare_restore(self._layout(ram), snapshot, folder)
        except BaseException:
            await self._vm.power_off()
            raise

    async def _build_on(self, layers: list[str], source: Path) -> None:
        sandbox, machine = self._sandbox, self._machine
        sources = [self._image.folder, source]
        machine.layers = await asyncio.to_thread(lineage.build_on, sandbox, layers, sources, sandbox.disk)
        machine.disk = sandbox.disk

    async def _first_start(self, hardware: Hardware, use_template: bool) -> StartResult | None:
        self._machine.store(self._sandbox)  # it has no layers yet, so those of a failed start are removed
        timeout, notice = self._context.settings.limits.boot_timeout, self._context.notice
        template = Template(self._image, hardware, self._sandbox.disk)
        for _ in range(2 if use_template else 0):
            try:
                saved = await template.ensure(self._vm, timeout, notice)
            except NoTemplateError as error:
                notice(f"No template could be saved: {error.message}. {_NO_TEMPLATE}")
                break
            self._template = template, saved
            try:
                await self._build_on(saved.layers, template.folder)
                await self._restore(saved, template.folder)
                self._machine.digests = dict(saved.digests)
                return StartResult("template", saved, cached=True)
            except (DamagedError, FileNotFoundError) as error:
                self._template = None
                notice(f"The template is of no use, and is dropped: {error}")
                shutil.rmtree(template.folder, ignore_errors=True)
        await self._build_on(self._image.manifest.layers, self._image.folder)
        return None

    async def _resume(self, hardware: Hardware, snapshot_id: str) -> StartResult | None:
        saved, folder = read_saved(self._sandbox, snapshot_id)
        await asyncio.to_thread(lineage.verify_digests, saved, folder, False)
        if saved.sensitive:
            policy_store.mark_sensitive(self._sandbox, saved.sensitive)
        assert saved.hardware
        if why := saved.hardware.incompatibility(hardware):
            self._context.notice(
                f"The saved memory cannot be used: {why}. Booting from the saved disk alone."
            )
            return None
        ram = self._sandbox.folder / saved.ram_name
        borrows = ram.exists()
        self._is_set_up = not (self._machine.machine_id or self._sandbox.parent)
        try:
            await self._restore(saved, folder, ram if borrows else None)
        finally:
            ram.unlink(missing_ok=True)  # QEMU has it open, and it serves only the first start
        self._machine.hardware = msgspec.structs.replace(saved.hardware, borrowed=borrows or msgspec.UNSET)
        return StartResult("resume" if self._machine.machine_id else "fork", saved, self._is_set_up)
