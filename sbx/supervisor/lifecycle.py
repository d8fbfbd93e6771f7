"""Starting and stopping a sandbox. One change of state happens at a time, within a `transition`."""

import asyncio
import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec

from sbx.base.errors import SbxError, explain
from sbx.channel.mux import in_background
from sbx.images import store as images
from sbx.supervisor.starting import DROP_MEMORY, Admission, Starter, StartResult
from sbx.supervisor.vm import GuestLink, Vm
from sbx.vm import disks, lineage, status
from sbx.vm.domain import slot_serial
from sbx.vm.records import SLOTS, Machine, slots_dir
from sbx.vm.service import Context

log = logging.getLogger(__name__)

_GRACE = 10
# A restored guest has nothing to boot, and giving up on a cached one costs only a boot.
_CACHED_IS_QUICKER = 5
_FAULTS_ALLOWED, _FAULT_PERIOD = 5, 600


class Lifecycle:
    def __init__(self, context: Context, vm: Vm) -> None:
        self.context = context
        self.admission = Admission(context)
        self.vm = vm
        vm.accept, vm.on_fault = self.admission.accept, self._on_fault
        self.machine = Machine()
        # Also true while the workload is paused briefly, or for lack of disk space.
        self.running = False
        # The supervisor is exiting, and refuses to start the machine.
        self.closed = False
        self.after_transition: Callable[[], None] = lambda: None
        self._lock = asyncio.Lock()
        self._faults: deque[float] = deque(maxlen=_FAULTS_ALLOWED)

    @property
    def changing(self) -> bool:
        return self._lock.locked()

    async def wait_for_transition(self) -> None:
        async with self._lock:
            pass

    @contextlib.asynccontextmanager
    async def transition(
        self, notice: Callable[[str], None] = log.info, adopt: bool = True
    ) -> AsyncIterator[None]:
        """Hold the lock for a change of state. Inside it, `running` and `machine` are up to date."""
        try:
            async with self._lock:
                self.context.notice = notice
                try:
                    if not self.running:
                        await self._recover(adopt)
                    yield
                except Exception:
                    if self.running and (fault := await self.vm.fault()):
                        await self.end("lost", fault.message)
                        raise fault from None
                    raise
                finally:
                    self.context.notice = log.info
                    with contextlib.suppress(OSError, SbxError):
                        # Reload it: a failed step may have changed only the copy in memory.
                        self.machine = Machine.of(self.context.sandbox)
                        await asyncio.to_thread(lineage.tidy, self.context.sandbox, self.machine)
        finally:
            self.after_transition()

    async def _recover(self, adopt: bool) -> None:
        """Adopt or clean up the machine that an earlier supervisor left."""
        self.machine = Machine.of(self.context.sandbox)
        if self.machine.current and self.vm.alive and adopt:
            self.admission.reread()
            try:
                if await self.vm.adopt():
                    await self.read_layers_from_qemu()
                    await (self._finish_stopping() if self.machine.stopping else self._readmit())
                    return
            except SbxError as error:
                self.context.notice(f"The running machine could not be taken over: {error.message}")
                if not self.machine.current:
                    return
        if self.machine.current and adopt:
            await self.end("lost", await self._why_lost())
        elif self.machine.current:
            await self.end("stop", None)
        elif self.vm.alive:
            await self.vm.power_off()

    async def read_layers_from_qemu(self) -> None:
        """Only QEMU knows whether an interrupted merge or snapshot changed the layers."""
        layers = await asyncio.to_thread(self.vm.hypervisor.layers)
        if not set(layers) <= set(self.machine.layers):
            raise SbxError("QEMU has a disk open that is not this sandbox's", "`sbx stop --force` ends it")
        if layers != self.machine.layers:
            self.machine.layers = layers
            self.machine.store(self.context.sandbox)
        await asyncio.to_thread(self.vm.hypervisor.close_unused_layers)

    async def _why_lost(self) -> str:
        if fault := await self.vm.fault():
            return fault.message
        return status.LOST + status.quote_log(self.vm.run_dir) + status.where_kept(self.vm.run_dir)

    async def _finish_stopping(self) -> None:
        await self.admission.prepare(adopting=True)  # the workspace is guarded while programs end
        await self.vm.run(self.context.settings.limits.boot_timeout)
        await self.vm.shut_down_guest(_GRACE)
        await self.end("stop", self.machine.stop_reason)

    def record(self, kind: str, /, **fields: Any) -> None:
        """Write an audit record for a step that must proceed even if the write fails."""
        try:
            self.context.audit.record(kind, **fields)
        except SbxError as error:
            log.error("%s", error.message)

    async def start(self) -> None:
        if self.running:
            return
        name = self.context.sandbox.name
        if self.closed:
            raise SbxError(f'sandbox "{name}" is being shut down', "try again in a moment")
        self.admission.reread()
        if reason := self.machine.stop_reason:
            self.context.notice(f'Sandbox "{self.context.sandbox.name}" was not running: {reason}.')
        await self._start(use_template=True)

    async def _start(self, use_template: bool) -> None:
        sandbox, before = self.context.sandbox, msgspec.structs.replace(self.machine)
        starter, start = Starter(self.vm, self.admission, self.machine), None
        try:
            async with self.vm.explaining():
                start = await starter.start(use_template)
                self.machine.started, self.machine.stopping = time.time(), False
                self.machine.resume_from = self.machine.stop_reason = None
                await self._admit(start)
        except Exception as error:
            thawed = self.admission.bound
            await self._power_off()
            if start and start.how in ("resume", "fork") and not thawed:
                assert start.snapshot  # the workload has not run, so nothing is lost by going back
                before.generation = self.machine.generation
                await asyncio.to_thread(lineage.point_at, sandbox, before, start.snapshot)
            elif start:
                self.machine.started = None
                self.machine.store(sandbox)
            if thawed or self.vm.was_cut or not isinstance(error, status.MachineError):
                raise
            dropped = starter.drop_cached(error)
            self.machine = Machine.of(sandbox)
            if dropped:
                await self._start(use_template=False)
            elif self.machine.resume_from:
                raise status.MachineError(
                    error.message, f"it stays suspended: try again, or {DROP_MEMORY}"
                ) from None
            else:
                raise

    async def _readmit(self) -> None:
        try:
            async with self.vm.explaining():
                await self.admission.prepare(adopting=True)
                await self._admit(StartResult("adopt"))
        except Exception as error:
            await self.end("stop", f"it could not be admitted: {explain(error) or error}")
            raise

    async def _admit(self, start: StartResult) -> None:
        context, machine = self.context, self.machine
        machine.generation += 1
        machine.machine_id = machine.machine_id or os.urandom(16).hex()
        machine.store(context.sandbox)
        for marker in context.sandbox.folder.glob("stopped-*"):
            marker.unlink()
        (context.sandbox.run_dir / status.PAUSED).unlink(missing_ok=True)
        context.fresh_boot = start.how in ("boot", "template")
        timeout = context.settings.limits.boot_timeout
        guest = await self.vm.run(timeout / _CACHED_IS_QUICKER if start.cached else timeout)
        await self.admission.bind(guest, machine.generation, machine.machine_id)
        await self._mount_layers()
        context.audit.record(
            "admission",
            how=start.how,
            image=images.of(context.sandbox).digest,
            snapshot=start.snapshot and start.snapshot.id,
            snapshot_digest=start.snapshot and start.snapshot.checksum,
            accel=machine.hardware and machine.hardware.accel,
        )
        await self.admission.open()
        await self._grow()
        if start.how == "boot":
            try:
                await guest.call("await_docker", timeout=timeout)
            except SbxError:
                if guest.mux.closed:
                    raise
                context.notice("warning: Docker has not come up; its log is the guest's /var/log/docker.log")
        for service in context.services:
            await service.opened()
        if guest.mux.closed:
            raise status.MachineError("the guest ended as it started", status.REPORT_IT)
        self.running = True

    async def _mount_layers(self) -> None:
        if layers := {slot.name: slot_serial(number) for number, slot in enumerate(self.machine.slots)}:
            await self.context.guest.call("mount_layers", layers=layers)

    async def _grow(self) -> None:
        sandbox = self.context.sandbox
        if self.machine.disk < sandbox.disk:
            await asyncio.to_thread(self.vm.hypervisor.grow, sandbox.disk)
            await self.context.guest.call("grow", size=sandbox.disk)
            self.machine.disk = sandbox.disk
            self.machine.store(sandbox)

    async def apply_disk_changes(self) -> None:
        """Give a running machine the disk size and the layers that were stored since it started."""
        await self._grow()
        sandbox, machine = self.context.sandbox, self.machine
        for slot in disks.missing_slots(sandbox, machine.slots):
            if len(machine.slots) == SLOTS:
                raise SbxError(
                    f"there is no room for {slot.name} until the next boot", "sbx stop, and try again"
                )
            file = slots_dir(sandbox) / slot.file
            arch = images.of(sandbox).arch
            await asyncio.to_thread(self.vm.hypervisor.fill_slot, arch, len(machine.slots), file)
            machine.slots = [*machine.slots, slot]
            machine.store(sandbox)
            await self._mount_layers()

    async def stop(self, reason: str | None = None, force: bool = False) -> None:
        """Saved memory is dropped too, so that the next start is a boot."""
        if self.running:
            if not force:
                self._store_stopping(reason)
                if reason:
                    self.context.emit("stopping", message=f"the sandbox is stopping: {reason}")
                if (self.context.sandbox.run_dir / status.PAUSED).exists():
                    await self.vm.resume()
                await self._last_sync()
                if await self.vm.shut_down_guest(_GRACE):
                    self.context.emit("shut-down")
            await self.end("stop", reason)
        elif self.machine.resume_from or self.machine.stop_reason:
            if self.machine.resume_from:
                self.record("lifecycle", event="stop")
            self.machine.resume_from = self.machine.stop_reason = None
            self.machine.store(self.context.sandbox)

    async def _last_sync(self) -> None:
        """Programs write as they end, and only then is a database whole."""
        if self.context.sandbox.workspace == "sync":
            with contextlib.suppress(SbxError):
                await self.context.guest.call("end_programs", grace=_GRACE, timeout=_GRACE + 20)
                await self.context.flush(at_rest=True)

    def _store_stopping(self, reason: str | None) -> None:
        """Stored first, so that clients see the reason, and a new supervisor can finish the stop."""
        self.machine.stopping, self.machine.stop_reason = True, reason
        with contextlib.suppress(OSError):
            self.machine.store(self.context.sandbox)

    async def end(self, event: str, reason: str | None) -> None:
        """Power off, and record the reason."""
        self._store_stopping(reason)
        self.record("lifecycle", event=event, **({"reason": reason} if reason else {}))
        await self._power_off(flush=False)
        self.machine.started = None
        try:
            self.machine.store(self.context.sandbox)
        except OSError:
            try:
                self.machine.stop_marker(self.context.sandbox).touch()
            except OSError as error:
                why = explain(error) or error
                self.context.notice(f"warning: it has stopped, but `sbx ls` will report a crash: {why}")

    async def _power_off(self, flush: bool = True) -> None:
        self.running = False
        await self.admission.release()
        if flush and self.vm.link and self.vm.link.mux.synchronized:
            with contextlib.suppress(SbxError, AttributeError):
                await self.context.guest.call("freeze", timeout=20)
        await self.vm.power_off()
        await self.admission.stopped()
        await asyncio.to_thread(status.end_share_server, self.vm.run_dir)

    async def unattended(self, step: Callable[[], Awaitable[None]], even_if_stopped: bool = False) -> None:
        """Run `step` in a transition that no caller waits for, unless the machine has stopped by then."""
        try:
            async with self.transition():
                if self.running or even_if_stopped:
                    await step()
        except Exception as error:
            log.error("%s", error, exc_info=not explain(error))

    def _on_fault(self, link: GuestLink, why: str) -> None:
        log.warning("%s", why)
        in_background(self.unattended(lambda: self._handle_fault(link, why)))

    async def _handle_fault(self, link: GuestLink, why: str) -> None:
        if link is not self.vm.link:
            return
        now = time.monotonic()
        fault = await self.vm.fault()
        if self.vm.was_cut:
            await self.end("stop", None)
        elif fault or link.hung_up:
            await self.end("lost", await self._why_lost())
        elif len(self._faults) == _FAULTS_ALLOWED and now - self._faults[0] < _FAULT_PERIOD:
            await self.end("stop", f"{why}, repeatedly")
        else:
            self._faults.append(now)
            self.record("lifecycle", event="fault", reason=why)
            self.running = False
            await self.admission.release()
            await self._readmit()
