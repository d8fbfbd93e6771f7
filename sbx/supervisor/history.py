"""Taking and restoring snapshots, suspending and forking.

Call every method within a transition. After a crash at any step, the stored machine is correct or can be
repaired.
"""

import asyncio
import contextlib
import time
from pathlib import Path

from sbx.base import files
from sbx.base.errors import NotFoundError, SbxError, disk_full, explain
from sbx.base.process import failure
from sbx.images import store as images
from sbx.policy import store as policy_store
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.server import answers
from sbx.sandbox.setup import Container
from sbx.supervisor import starting
from sbx.supervisor.lifecycle import Lifecycle
from sbx.vm import calls, disks, host, hypervisor, lineage, snapshots, status
from sbx.vm.records import Machine, disks_dir, slots_dir
from sbx.vm.snapshots import Snapshot

# An image is shared, so it keeps nothing of the sandbox that it was made in.
_FORGET_IDENTITY = """
for file in /etc/apt/sources.list /etc/xdg/pip/pip.conf /etc/uv/uv.toml /etc/npmrc /.cargo/config.toml; do
    ! grep -qs '^# sbx writes this file' $file || shred -n 0 -zu $file
done
rm -f /etc/apt/apt.conf.d/sbx-build
rm -rf /etc/machine-id /etc/hostname /var/lib/docker/engine-id /etc/sbx/trust
rm -f /usr/local/share/ca-certificates/sbx.crt
find /etc/ssl/certs -xtype l -delete
update-ca-certificates
"""


def _add_top_layer(sandbox: SandboxRecord, machine: Machine) -> Path:
    """It is stored first. If QEMU never switches to it, it stays empty and is harmless."""
    top = disks.new_layer(disks_dir(sandbox), machine.layers[-1])
    machine.layers = [*machine.layers, top]
    machine.store(sandbox)
    return disks_dir(sandbox) / top


def snapshot_stopped(sandbox: SandboxRecord, machine: Machine, label: str | None) -> Snapshot:
    snapshot = lineage.describe(machine, label, None)
    snapshot.sensitive = list(policy_store.sensitive_servers(sandbox))
    _add_top_layer(sandbox, machine)
    with files.staging_folder(snapshots.folder_of(sandbox, snapshot.id)) as draft:
        lineage.complete(sandbox, machine, snapshot, draft)
    return snapshot


class History:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._context = lifecycle.context

    @property
    def _sandbox(self) -> SandboxRecord:
        return self._context.sandbox

    @property
    def _machine(self) -> Machine:
        return self._lifecycle.machine

    def _layers_to_keep(self) -> int:
        sizes = [(disks_dir(self._sandbox) / name).stat().st_size for name in self._machine.layers]
        return disks.layers_to_keep(sizes, len(images.of(self._sandbox).manifest.layers))

    async def _merge_layers(self, kept: int) -> None:
        """The jailed QEMU merges them, so that the host never trusts a layer's header."""
        folder, layers = disks_dir(self._sandbox), self._machine.layers
        copied = sum((folder / name).stat().st_size for name in layers[kept:-1])
        host.check_space(folder, copied + self._context.settings.limits.host_reserve)
        await asyncio.to_thread(self._lifecycle.vm.hypervisor.flatten, folder / layers[kept - 1])
        await self._lifecycle.read_layers_from_qemu()

    async def _snapshot_running(
        self, label: str | None, keep_running: bool, with_memory: bool = True
    ) -> Snapshot:
        """Unless `keep_running`, success leaves the machine paused, exactly as it was saved."""
        context, sandbox, machine, vm = self._context, self._sandbox, self._machine, self._lifecycle.vm
        assert machine.hardware
        if why := with_memory and machine.hardware.cannot_save():
            context.notice(f"{why}. Only the disk is saved: running programs will not come back.")
        if (kept := self._layers_to_keep()) < len(machine.layers):
            context.notice("Merging the disk's layers")
            await self._merge_layers(kept)
        host.check_space(sandbox.folder, vm.memory_used() + context.settings.limits.host_reserve)
        snapshot = lineage.describe(machine, label, machine.hardware if with_memory and not why else None)
        frozen = True
        try:
            with files.staging_folder(snapshots.folder_of(sandbox, snapshot.id)) as draft:
                await context.guest.call("freeze")
                await context.flush(at_rest=True)
                top = await asyncio.to_thread(_add_top_layer, sandbox, machine)
                await vm.pause()
                snapshot.sensitive = list(policy_store.sensitive_servers(sandbox))
                await asyncio.to_thread(vm.hypervisor.write_to, top)
                if snapshot.hardware:
                    await vm.save_memory(draft / snapshots.MEMORY)
                if keep_running:
                    await self._thaw()
                    frozen = False
                await asyncio.to_thread(lineage.complete, sandbox, machine, snapshot, draft)
        except Exception:
            if frozen:
                with contextlib.suppress(SbxError):
                    await asyncio.to_thread(vm.hypervisor.abandon_save)
                    await self._thaw()
                with contextlib.suppress(SbxError):
                    await self._lifecycle.read_layers_from_qemu()
            raise
        return snapshot

    async def _thaw(self) -> None:
        await self._lifecycle.vm.resume()
        await self._context.guest.call("set_clock", now=time.time())
        await self._context.guest.call("thaw")

    async def _take(self, label: str | None, keep_running: bool) -> Snapshot:
        lifecycle, sandbox = self._lifecycle, self._sandbox
        suspended, layers = self._machine.resume_from, self._machine.layers
        if not layers or (not suspended and self._layers_to_keep() < len(layers)):
            await lifecycle.start()
        machine = self._machine
        if lifecycle.running:
            snapshot = await self._snapshot_running(label, keep_running)
        elif suspended:
            with starting.refusing_damage():
                saved, folder = starting.read_saved(sandbox, suspended)
                snapshot = await asyncio.to_thread(
                    lineage.duplicate, saved, folder, sandbox, label, machine.head
                )
        else:
            snapshot = await asyncio.to_thread(snapshot_stopped, sandbox, machine, label)
        if label:
            lifecycle.record(
                "snapshot", id=snapshot.id, label=label, scope=snapshot.scope, digest=snapshot.checksum
            )
            machine.head = snapshot.id
        return snapshot

    @answers(calls.take_snapshot)
    async def snapshot(self, label: str | None) -> Snapshot:
        snapshot = await self._take(snapshots.free_label(self._sandbox, label), keep_running=True)
        self._machine.store(self._sandbox)
        return snapshot

    async def _save_and_stop(self, label: str | None, reason: str | None) -> Snapshot:
        """Save the machine and end its VM. The next start continues from what was saved."""
        lifecycle = self._lifecycle
        snapshot = await self._take(label, keep_running=False)
        machine = self._machine
        machine.resume_from, machine.started = snapshot.id if snapshot.hardware else None, None
        machine.stop_reason = reason
        try:
            machine.store(self._sandbox)
        except OSError:
            if lifecycle.running:
                await self._thaw()
            raise
        if lifecycle.running:
            await lifecycle.end("suspend", reason)
        return snapshot

    @answers(calls.suspend_machine)
    async def suspend(self, reason: str | None = None) -> None:
        hardware = self._machine.hardware
        if not self._lifecycle.running:
            return
        if why := hardware and hardware.cannot_save():
            self._context.notice(
                f"{why}. The sandbox is stopped instead: its disk is kept, and its programs end."
            )
            await self._lifecycle.stop()
        else:
            await self._save_and_stop(None, reason)

    async def shut_down(self) -> None:
        """Suspend, and refuse further starts. If that fails, stop cleanly so that the disk is intact."""
        lifecycle, sandbox = self._lifecycle, self._sandbox
        lifecycle.closed = True
        reason = "the host shut down, you logged out, or its supervisor was told to end"
        try:
            if (sandbox.run_dir / status.PAUSED).exists():
                raise disk_full()
            if not sandbox.temporary:
                await self.suspend(reason)
        except (SbxError, OSError) as error:
            reason += f", and it could not be suspended: {explain(error) or error}"
        if lifecycle.running:
            await lifecycle.stop(reason)

    async def _checked(self, label: str) -> Snapshot:
        snapshot = snapshots.find(self._sandbox, label)
        folder = snapshots.folder_of(self._sandbox, snapshot.id)
        with starting.refusing_damage(f"nothing was changed; `sbx snapshot rm {label}` removes it"):
            await asyncio.to_thread(lineage.verify_digests, snapshot, folder, memory_too=True)
        return snapshot

    @answers(calls.restore_snapshot)
    async def restore(self, label: str) -> tuple[Snapshot, Snapshot]:
        sandbox, lifecycle = self._sandbox, self._lifecycle
        target = await self._checked(label)
        kept = await self._save_and_stop(snapshots.free_label(sandbox, None, "before-resume"), None)
        if target.sensitive:
            policy_store.mark_sensitive(sandbox, target.sensitive)
        self._context.audit.record("rollback", snapshot=target.id, label=target.label, kept=kept.label)
        self._machine.rollbacks += 1
        await asyncio.to_thread(lineage.point_at, sandbox, self._machine, target)
        # It describes what is on that disk. Snapshots of earlier releases have none.
        with contextlib.suppress(FileNotFoundError):
            Container.load(snapshots.folder_of(sandbox, target.id) / Container.NAME).store(sandbox)
        self._context.notice(f'The state that you are leaving is kept as snapshot "{kept.label}".')
        if not target.hardware:
            self._context.notice(
                f'Snapshot "{target.label}" holds only the disk, so the sandbox boots from it.'
            )
        await lifecycle.start()
        return target, kept

    @answers(calls.seed_forks)
    async def seed(self, ids: list[str], label: str | None, share_memory: bool) -> Snapshot:
        """Leave each child as if it had been suspended in this sandbox's state."""
        children = [store.by_id(each) for each in ids]
        source = await self._checked(label) if label else await self._take(None, keep_running=True)
        ram = await asyncio.to_thread(self._unpacked, source) if share_memory else None
        for child in children:
            await asyncio.to_thread(self._seed, child, source, ram)
            self._lifecycle.record("lifecycle", event="fork", child=child.name, snapshot=source.id)
        return source

    def _unpacked(self, source: Snapshot) -> Path | None:
        if not (source.hardware and source.hardware.can_borrow):
            self._context.notice(
                "The copies share no memory: that needs QEMU 8.2, saved memory and no mount."
            )
            return None
        folder = snapshots.folder_of(self._sandbox, source.id)
        ram = folder / source.ram_name
        if not ram.exists():
            needed = source.digests[snapshots.MEMORY].size + self._context.settings.limits.host_reserve
            host.check_space(folder, needed)
            lineage.verify_digests(source, folder, memory_too=True)
            hypervisor.unpack_memory(folder / snapshots.MEMORY, ram, source.hardware.memory)
        return ram

    def _seed(self, child: SandboxRecord, source: Snapshot, ram: Path | None) -> None:
        """An interrupted `fork` removes its copies. The lock keeps this from making their folders again."""
        sandbox = self._sandbox
        try:
            with files.locked(client.lock_path(child)):
                if source.sensitive:
                    policy_store.mark_sensitive(child, source.sensitive)
                for name, file in disks.wanted_slots(sandbox).items():
                    disks.want_slots(child, name, slots_dir(sandbox) / file)
                copy = lineage.duplicate(source, snapshots.folder_of(sandbox, source.id), child, None, None)
                lineage.point_at(child, Machine(), copy)
                if ram:
                    files.share(ram, child.folder / ram.name)
        except FileNotFoundError:
            if child.folder.exists():
                raise
            raise store.removed(child) from None

    @answers(calls.save_set_up)
    async def save_set_up(self, folder: Path) -> None:
        """Memory is left out where folders are shared, since it refers to one file server's open files."""
        await self._lifecycle.start()
        if with_memory := not self._sandbox.shares_folders:
            await starting.shrink_memory(self._lifecycle.vm, self._context.guest)
        saved = await self._snapshot_running(None, keep_running=True, with_memory=with_memory)
        source = snapshots.folder_of(self._sandbox, saved.id)
        await asyncio.to_thread(disks.link_all, saved.digests, [source], folder)
        saved.write(folder)
        self._machine.store(self._sandbox)

    @answers(calls.seal_disk)
    async def seal_disk(self) -> str:
        await self._lifecycle.start()
        done = await self._context.guest.run(["sh", "-ec", _FORGET_IDENTITY], user="root")
        if done.status:
            raise failure("clearing the guest's identity", done.stderr, "check the recipe's commands")
        await self._context.guest.call("freeze")
        await self._merge_layers(len(images.of(self._sandbox).manifest.layers))
        await self._lifecycle.stop()
        return self._machine.layers[-1]

    @answers(calls.replace_state)
    def replace_state(self, folder: Path, generation: int) -> None:
        sandbox, machine = self._sandbox, self._machine
        if self._lifecycle.running or machine.generation != generation:
            raise SbxError(f'another command has started "{sandbox.name}" meanwhile', "try again")
        saved = Snapshot.read(folder)
        lineage.verify_digests(saved, folder, memory_too=True)
        lineage.point_at(sandbox, machine, lineage.duplicate(saved, folder, sandbox, None, machine.head))

    @answers(calls.remove_snapshot)
    def remove(self, label: str, purge: bool) -> None:
        sandbox, snapshot_id = self._sandbox, label
        if label in snapshots.scan(sandbox)[1]:
            lineage.remove_folder(sandbox, label, purge)
        else:
            snapshot = snapshots.find(sandbox, label)
            lineage.remove(sandbox, self._machine, snapshot, purge)
            snapshot_id = snapshot.id
        self._lifecycle.record("snapshot-removed", id=snapshot_id, label=label, purged=purge)

    @answers(calls.undo_snapshot_removal)
    def undo_removal(self, label: str) -> str:
        if not (found := snapshots.matching_in_trash(self._sandbox, label)):
            raise NotFoundError(
                f'the trash holds no snapshot "{label}"', "`sbx snapshot ls --trash` lists it"
            )
        label = lineage.undo_removal(self._sandbox, self._machine, found[0])
        self._lifecycle.record("lifecycle", event="undo-remove-snapshot", id=found[0].id, label=label)
        return label
