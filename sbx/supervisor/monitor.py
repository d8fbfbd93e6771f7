"""Background tasks of a running sandbox: enforce its limits, set its clock, and suspend it when idle."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import stat
import time
from pathlib import Path
from typing import Any

from sbx.base import files
from sbx.base.errors import SbxError
from sbx.base.process import Process
from sbx.base.values import show_duration, show_size
from sbx.channel.mux import in_background
from sbx.sandbox import client
from sbx.sandbox.sessions import HELPER
from sbx.supervisor import unit
from sbx.supervisor.history import History
from sbx.supervisor.lifecycle import Lifecycle
from sbx.vm import host, status
from sbx.vm.service import Service
from sbx.workspace.record import shared_folders

log = logging.getLogger(__name__)

# More than any guest writes in a second. Free space is checked more often as it runs low.
_FASTEST_WRITES = 2 << 30
_CLOCK_PERIOD = 30
_BUSY_CPU = 0.15
_CPU_WINDOW = 5
# The bytes in such a window that a task's waiting agent may use, to keep a WebSocket to its model open.
_KEEP_ALIVE = 128
_MAX_LOG_SIZE = 4 << 20
# How long the network has to come back after a sleep, in seconds.
_RECONNECT = 20


class Monitor(Service):
    def __init__(self, lifecycle: Lifecycle, history: History) -> None:
        super().__init__(lifecycle.context)
        self._lifecycle = lifecycle
        self._history = history
        self._active = time.monotonic()
        self._traffic = 0
        self.paused: SbxError | None = None

    def touch(self) -> None:
        self._active = time.monotonic()

    def on_event(self, event: str, details: dict[str, Any]) -> None:
        if event == "fatal":
            self.stop(details["message"])

    def stop(self, reason: str, force: bool = True) -> None:
        generation = self.context.generation

        async def unless_outdated() -> None:
            if self.context.generation == generation:
                await self._lifecycle.stop(reason, force)

        in_background(self._lifecycle.unattended(unless_outdated))

    async def bind(self) -> None:
        self.paused = None
        await self._limit_unit()
        self.context.spawn(self._pause_on_low_disk())
        self.context.spawn(self._enforce_lifetime())
        self._lifecycle.vm.waits_for_space = True

    async def release(self) -> None:
        self._lifecycle.vm.waits_for_space = False

    async def _limit_unit(self) -> None:
        context, hardware = self.context, self._lifecycle.machine.hardware
        assert hardware
        if unit.available() and not unit.name_of(context.sandbox):
            context.notice(
                "warning: systemd made no unit for this sandbox, so it has no limits on the host and may end "
                f"with this terminal; see {client.log_path(context.sandbox)}"
            )
        memory = hardware.memory + context.settings.limits.helper_memory
        try:
            await asyncio.to_thread(unit.limit, context.sandbox, hardware.cpus, memory)
        except SbxError as error:
            context.notice(f"warning: this sandbox has no limits on the host: {error.message}")

    async def opened(self) -> None:
        self.touch()
        self.context.spawn(self._sync_clock())
        self.context.spawn(self._watch_for_idle())
        if (hardware := self._lifecycle.machine.hardware) and hardware.borrowed is True:
            self.context.spawn(self._stop_reporting_free_pages())

    async def _stop_reporting_free_pages(self) -> None:
        """QEMU cannot free RAM that forks share, and logs an error for each report.

        The device must stay as it was saved, so the guest unloads its driver. The next boot loads it again.
        """
        unload = ["/usr/sbin/modprobe", "-r", "virtio_balloon"]
        done = await self.context.guest.run(unload, user="root", label=f"{HELPER}balloon")
        if done.status:
            log.warning("the guest still reports free pages: %r", done.stderr[-200:])

    def _written_folders(self) -> list[Path]:
        """A synced project is not among them, since sbx itself writes there and stops in time."""
        sandbox = self.context.sandbox
        return [sandbox.folder, *(Path(each.host) for each in shared_folders(sandbox) if not each.read_only)]

    def _announce_pause(self, reason: str) -> None:
        if self.paused:
            return
        self.paused = SbxError(
            f'sandbox "{self.context.sandbox.name}" is paused: {reason}',
            "free some space and it goes on by itself; `sbx df` and `sbx prune` help",
        )
        with contextlib.suppress(OSError):
            (self.context.sandbox.run_dir / status.PAUSED).write_text(reason)
        self._lifecycle.record("lifecycle", event="pause", reason=reason)
        self.context.emit("paused", message=(message := f"{self.paused.message}; {self.paused.hint}"))
        self.context.notice(message)  # a snapshot may be waiting for the guest

    async def _pause_on_low_disk(self) -> None:
        folders, vm = self._written_folders(), self._lifecycle.vm
        while True:
            reserve = self.context.settings.limits.host_reserve
            free, tightest = min((_free(folder), folder) for folder in folders)
            if free < reserve:
                # Again after a snapshot, since one that was under way has resumed it.
                if not (self.paused and self._lifecycle.changing):
                    await vm.pause()
                self._announce_pause(f"the host's disk at {tightest} has less than {show_size(reserve)} left")
            elif vm.write_refused and not vm.held:
                self._announce_pause("the host's disk refused a write, since it is full or over a quota")
                await vm.resume()  # QEMU tries the write again, and stops again if it must
            elif self.paused and free >= reserve * 1.1 and not self._lifecycle.changing:
                await vm.resume()
                self.paused = None
                (self.context.sandbox.run_dir / status.PAUSED).unlink(missing_ok=True)
                self._lifecycle.record("lifecycle", event="unpause")
                self.context.spawn(self._set_clock())
            await asyncio.sleep(1 if self.paused else min(max((free - reserve) / _FASTEST_WRITES, 0.05), 1))

    async def _enforce_lifetime(self) -> None:
        """Also stops the sandbox if its file server, or the owner of a temporary one, is gone."""
        reason = None
        while not reason:
            await asyncio.sleep(1)
            sandbox, started = self.context.sandbox, self._lifecycle.machine.started
            if sandbox.max_lifetime and started and time.time() > started + sandbox.max_lifetime:
                reason = f"it reached its maximum lifetime of {show_duration(sandbox.max_lifetime)}"
            elif sandbox.shares_folders and not Process.noted(sandbox.run_dir / status.SHARE_SERVER):
                reason = "the file server of its shared folders ended"
            elif sandbox.temporary and not files.is_locked(sandbox.owner_lock):
                reason = "the command that made it is gone"
        self.stop(reason, force=False)

    async def _set_clock(self) -> None:
        with contextlib.suppress(SbxError):
            await self.context.guest.call("set_clock", now=time.time(), timeout=20, quiet=True)

    async def _sync_clock(self) -> None:
        """The wall clock and the monotonic one diverge when the host sleeps or its time is set."""
        offset, last = time.time() - time.monotonic(), time.monotonic()
        while True:
            await asyncio.sleep(0.5)
            now = time.monotonic()
            if abs(time.time() - now - offset) > 0.5:
                offset, last = time.time() - now, -math.inf
                self.context.spawn(end_dead_connections())
            if now - last > _CLOCK_PERIOD and not self.paused and not self._lifecycle.changing:
                last = now
                await self._set_clock()
                self._trim_logs()

    def _trim_logs(self) -> None:
        sandbox = self.context.sandbox
        for path in (client.log_path(sandbox), status.qemu_log(sandbox.run_dir)):
            with contextlib.suppress(OSError):
                if path.stat().st_size > _MAX_LOG_SIZE:
                    os.truncate(path, 0)

    @property
    def _idle_limit(self) -> float:
        limits, task = self.context.settings.limits, self.context.sandbox.task
        return limits.task_idle_suspend if task else limits.idle_suspend

    def _idle(self) -> bool:
        before, self._traffic = self._traffic, self.context.guest.mux.traffic
        has_traffic = abs(self._traffic - before) > (_KEEP_ALIVE if self.context.sandbox.task else 0)
        if has_traffic or self.paused or any(each.busy() for each in self.context.services):
            self.touch()
        return 0 < self._idle_limit < time.monotonic() - self._active

    async def _watch_for_idle(self) -> None:
        hardware, qemu = self._lifecycle.machine.hardware, status.qemu_of(self._lifecycle.vm.run_dir)
        used = status.cpu_seconds(qemu)
        while hardware and not hardware.cannot_save():
            await asyncio.sleep(_CPU_WINDOW)
            before, used = used, status.cpu_seconds(qemu)
            if used - before > _BUSY_CPU * _CPU_WINDOW:
                self.touch()
            if self._idle() and not (self._lifecycle.changing or self.context.sandbox.temporary):
                in_background(self._lifecycle.unattended(self._suspend_if_idle))

    async def _suspend_if_idle(self) -> None:
        if self._idle():
            self.touch()  # if it fails, wait a whole idle period before trying again
            await self._history.suspend(f"it was idle for {show_duration(self._idle_limit)}")


def _free(folder: Path) -> float:
    try:
        return host.free_space(folder)
    except OSError:
        return float("inf")  # nothing can be written to a folder that is gone


def _probe_connections(idle: int, interval: int, give_up: int) -> None:
    """Applies to all of this process's TCP sockets: the proxy's, and those of remote MCP servers."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(number).st_mode):
                continue
            with socket.socket(fileno=os.dup(number)) as copy:
                if copy.proto == socket.IPPROTO_TCP and copy.getpeername():
                    copy.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
                    copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, give_up * 1000)
                    copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)


async def end_dead_connections(within: int = _RECONNECT) -> None:
    """After a sleep, the other end has often forgotten a connection, or the host has a new address.

    The kernel would take up to a quarter of an hour to notice. For a while it asks every second instead, so
    that connections which still work go on, and the rest fail.
    """
    _probe_connections(idle=1, interval=1, give_up=within)
    await asyncio.sleep(2 * within)
    _probe_connections(idle=60, interval=75, give_up=0)
