"""Getting a sandbox's QEMU ready to run: from a template, from saved memory, or for a boot."""

import asyncio
import shutil
import time
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from sbx.arch import ARM64
from sbx.errors import SbxError
from sbx.image import store as images
from sbx.policy import sensitive
from sbx.state import paths, store
from sbx.state.sandbox import SandboxRecord
from sbx.supervisor import template
from sbx.supervisor.admission import Admission
from sbx.supervisor.vm import Vm
from sbx.vm import host, integrity, kvm, lineage, slots, snapshots, templates
from sbx.vm.domain import Layout
from sbx.vm.faults import MachineError
from sbx.vm.integrity import DamagedError
from sbx.vm.records import SLOTS, Hardware, Machine, disks_dir, slots_dir
from sbx.vm.snapshots import Snapshot

How = Literal["boot", "template", "resume", "fork", "adopt"]

DROP_MEMORY = "`sbx stop` drops the saved memory and keeps the disk"
_COLD = "Booting without one."


class StartResult(NamedTuple):
    how: How
    # The saved state that was loaded.
    snapshot: Snapshot | None = None
    # It came from a template or a saved set-up, so it holds nothing of the user's.
    cached: bool = False


def damaged(error: SbxError, remedy: str) -> SbxError:
    return SbxError(f"the saved state is refused: {error.message}", remedy)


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
        self._template: tuple[Snapshot, Path] | None = None
        self._is_set_up = False

    def drop_cached(self, error: MachineError) -> bool:
        """After a failed start from a template or a saved set-up, store a machine that boots instead."""
        machine = Machine.of(self._sandbox)
        if self._template:
            saved, folder = self._template
            shutil.rmtree(folder, ignore_errors=True)
            if saved.created > self._began:  # then the next one is unlikely to be better
                templates.note_failure(folder)
            self._context.notice(f"The template does not work, and is dropped: {error.message}. {_COLD}")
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
        accel = kvm.choose_accel(self._context.settings.accel, arch)
        if accel == "tcg":
            self._context.notice(kvm.TCG_NOTICE)
        host.check_space(sandbox.folder, self._context.settings.limits.host_reserve)
        hardware = machine.hardware = Hardware(
            accel=accel,
            cpu=kvm.cpu_identity(accel),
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
            try:
                start = await self._resume(hardware, machine.resume_from)
            except DamagedError as error:
                raise damaged(error, DROP_MEMORY) from None
        elif not machine.layers:
            start = await self._first_start(hardware, use_template and not hardware.cannot_save())
        return start or await self._boot(hardware)

    def _layout(self) -> Layout:
        sandbox, machine = self._sandbox, self._machine
        layers = [disks_dir(sandbox) / name for name in machine.layers]
        filled = [slot.file for slot in machine.slots]
        kernel = self._image.folder / "vmlinuz"
        return Layout(sandbox.run_dir, kernel, layers, paths.private(slots_dir(sandbox)), filled)

    async def _boot(self, hardware: Hardware) -> StartResult:
        self._machine.slots = slots.missing(self._sandbox, [])
        await self._admission.prepare(adopting=False)
        await self._vm.prepare_boot(hardware, self._layout(), self._image)
        return StartResult("boot")

    async def _restore(self, snapshot: Snapshot, folder: Path, ram: Path | None = None) -> None:
        self._machine.slots = [*snapshot.slots, *slots.missing(self._sandbox, snapshot.slots)][:SLOTS]
        await self._admission.prepare(adopting=False)
        try:
            async with self._vm.explaining():
                await self._vm.prepare_restore(self._layout()._replace(ram=ram), snapshot, folder)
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
        for _ in range(2 if use_template else 0):
            try:
                saved, folder = self._template = await template.ensure(
                    self._vm, self._image, hardware, self._sandbox.disk, timeout, notice
                )
            except template.UnsavedError as error:
                notice(f"No template could be saved: {error.message}. {_COLD}")
                break
            try:
                await self._build_on(saved.layers, folder)
                await self._restore(saved, folder)
                self._machine.digests = dict(saved.digests)
                return StartResult("template", saved, cached=True)
            except (DamagedError, FileNotFoundError) as error:
                self._template = None
                notice(f"The template is of no use, and is dropped: {error}")
                shutil.rmtree(folder, ignore_errors=True)
        await self._build_on(self._image.manifest.layers, self._image.folder)
        return None

    async def _resume(self, hardware: Hardware, snapshot_id: str) -> StartResult | None:
        saved, folder = read_saved(self._sandbox, snapshot_id)
        await asyncio.to_thread(integrity.verify, saved, folder, False)
        if saved.sensitive:
            sensitive.mark(self._sandbox, saved.sensitive)
        assert saved.hardware
        if not (why := saved.hardware.incompatibility(hardware)):
            ram = self._sandbox.folder / saved.ram_name
            borrows = ram.exists()
            self._is_set_up = not (self._machine.machine_id or self._sandbox.parent)
            try:
                await self._restore(saved, folder, ram if borrows else None)
                self._machine.hardware = msgspec.structs.replace(
                    saved.hardware, borrowed=borrows or msgspec.UNSET
                )
                return StartResult("resume" if self._machine.machine_id else "fork", saved, self._is_set_up)
            finally:
                ram.unlink(missing_ok=True)  # QEMU has it open, and it serves only the first start
        self._context.notice(f"The saved memory cannot be used: {why}. Booting from the saved disk alone.")
        return None
