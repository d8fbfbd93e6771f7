"""Taking a snapshot. After a crash at any step, the stored machine is correct or can be repaired."""

import asyncio
import contextlib
import time
from pathlib import Path

from sbx.base.errors import SbxError
from sbx.base.files import staging_folder
from sbx.images import store as images
from sbx.policy import store
from sbx.sandbox.record import SandboxRecord
from sbx.supervisor.vm import Vm
from sbx.vm import disks, host, lineage, snapshots
from sbx.vm.records import Machine, disks_dir
from sbx.vm.service import Context
from sbx.vm.snapshots import Snapshot


def _kept_in_merge(sandbox: SandboxRecord, machine: Machine) -> int:
    sizes = [(disks_dir(sandbox) / name).stat().st_size for name in machine.layers]
    return disks.layers_to_keep(sizes, len(images.of(sandbox).manifest.layers))


def needs_merge(sandbox: SandboxRecord, machine: Machine) -> bool:
    return bool(machine.layers) and _kept_in_merge(sandbox, machine) < len(machine.layers)


async def merge(context: Context, vm: Vm, machine: Machine, kept: int) -> None:
    """The jailed QEMU merges the layers, so that the host never trusts a layer's header."""
    sandbox, folder = context.sandbox, disks_dir(context.sandbox)
    copied = sum((folder / name).stat().st_size for name in machine.layers[kept:-1])
    host.check_space(folder, copied + context.settings.limits.host_reserve)
    await asyncio.to_thread(vm.hypervisor.flatten, folder / machine.layers[kept - 1])
    await read_layers_from_qemu(sandbox, vm, machine)


async def read_layers_from_qemu(sandbox: SandboxRecord, vm: Vm, machine: Machine) -> None:
    """Only QEMU knows whether an interrupted merge or snapshot changed the layers."""
    layers = await asyncio.to_thread(vm.hypervisor.layers)
    if not set(layers) <= set(machine.layers):
        raise SbxError("QEMU has a disk open that is not this sandbox's", "`sbx stop --force` ends it")
    if layers != machine.layers:
        machine.layers = layers
        machine.store(sandbox)
    await asyncio.to_thread(vm.hypervisor.close_unused_layers)


def _begin(sandbox: SandboxRecord, machine: Machine) -> Path:
    """Store the new top layer first. If QEMU never switches to it, it stays empty and is harmless."""
    top = disks.new_layer(disks_dir(sandbox), machine.layers[-1])
    machine.layers = [*machine.layers, top]
    machine.store(sandbox)
    return disks_dir(sandbox) / top


def of_stopped(sandbox: SandboxRecord, machine: Machine, label: str | None) -> Snapshot:
    snapshot = lineage.describe(machine, label, None)
    snapshot.sensitive = list(store.sensitive_servers(sandbox))
    _begin(sandbox, machine)
    with staging_folder(snapshots.folder_of(sandbox, snapshot.id)) as draft:
        lineage.complete(sandbox, machine, snapshot, draft)
    return snapshot


async def of_running(
    context: Context,
    vm: Vm,
    machine: Machine,
    label: str | None,
    keep_running: bool,
    with_memory: bool = True,
) -> Snapshot:
    """Unless `keep_running`, success leaves the machine paused, exactly as it was saved."""
    sandbox = context.sandbox
    assert machine.hardware
    if why := with_memory and machine.hardware.cannot_save():
        context.notice(f"{why}. Only the disk is saved: running programs will not come back.")
    if needs_merge(sandbox, machine):
        context.notice("Merging the disk's layers")
        await merge(context, vm, machine, _kept_in_merge(sandbox, machine))
    host.check_space(sandbox.folder, vm.memory_used() + context.settings.limits.host_reserve)
    snapshot = lineage.describe(machine, label, machine.hardware if with_memory and not why else None)
    frozen = True
    try:
        with staging_folder(snapshots.folder_of(sandbox, snapshot.id)) as draft:
            await context.guest.call("freeze")
            await context.flush(at_rest=True)
            top = await asyncio.to_thread(_begin, sandbox, machine)
            await vm.pause()
            snapshot.sensitive = list(store.sensitive_servers(sandbox))
            await asyncio.to_thread(vm.hypervisor.write_to, top)
            if snapshot.hardware:
                await vm.save_memory(draft / snapshots.MEMORY)
            if keep_running:
                await resume_workload(context, vm)
                frozen = False
            await asyncio.to_thread(lineage.complete, sandbox, machine, snapshot, draft)
    except Exception:
        if frozen:
            with contextlib.suppress(SbxError):
                await vm.abandon_save()
                await resume_workload(context, vm)
            with contextlib.suppress(SbxError):
                await read_layers_from_qemu(sandbox, vm, machine)
        raise
    return snapshot


async def resume_workload(context: Context, vm: Vm) -> None:
    await vm.resume()
    await context.guest.call("set_clock", now=time.time())
    await context.guest.call("thaw")
