"""libvirt's embedded QEMU driver: one root, one domain. Every method blocks, so call them in a thread."""

import contextlib
import json
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import libvirt
import libvirt_qemu

from sbx import distro, process
from sbx.arch import X86_64, Arch, native
from sbx.errors import SbxError
from sbx.process import Process
from sbx.state import paths
from sbx.vm import affinity, domain, faults, host, jail, kvm, running
from sbx.vm.domain import Layout
from sbx.vm.records import SLOT_SIZE, Hardware

log = logging.getLogger(__name__)

_CONFIG = """\
stdio_handler = "file"
security_driver = "none"
seccomp_sandbox = 1
namespaces = []
cgroup_controllers = []
dump_guest_core = 0
max_core = 0
"""
# Seconds that libvirt may take to report a QEMU that has ended.
_LAST_EVENT = 3
_LAYER = re.compile(r"[\w.-]+\.qcow2")
_AS_ROOT = 'user = "+0"\ngroup = "+0"\ndynamic_ownership = 0\nremember_owner = 0\n'


@contextlib.contextmanager
def _translated(doing: str) -> Iterator[None]:
    try:
        yield
    except libvirt.libvirtError as error:
        log.error("%s: %s", doing, error)
        if "no connection driver" in str(error) or "Failed to find module" in str(error):
            raise distro.missing("libvirt's QEMU driver") from None
        if "missing storage backend" in str(error):  # before libvirt 11, Debian packages it apart
            raise distro.missing("libvirt's file storage") from None
        raise process.failure(doing, str(error).encode(), "`sbx doctor` checks this host") from None


@contextlib.contextmanager
def _own_runtime_dir(root: Path) -> Iterator[None]:
    """libvirt makes folders in XDG_RUNTIME_DIR, which after `su` or a logout is another user's, or gone.

    It reads the variable once, as it starts.
    """
    before = os.environ.get("XDG_RUNTIME_DIR")
    os.environ["XDG_RUNTIME_DIR"] = str(root)
    try:
        yield
    finally:
        if before is None:
            del os.environ["XDG_RUNTIME_DIR"]
        else:
            os.environ["XDG_RUNTIME_DIR"] = before


def _pump_events() -> None:
    while True:
        libvirt.virEventRunDefaultImpl()


def probe() -> str:
    """libvirt's version, once its QEMU driver has been seen to load."""
    with tempfile.TemporaryDirectory(dir=paths.runtime_dir()) as run_dir:
        Hypervisor(Path(run_dir))
    version = libvirt.getVersion()
    return f"{version // 1_000_000}.{version // 1000 % 1000}"


class Hypervisor:
    """A process can open only one of these.

    `on_stop` is called, in libvirt's thread, whenever the CPUs stop or QEMU ends, also at sbx's own request.
    """

    def __init__(self, run_dir: Path, on_stop: Callable[[], object] = lambda: None) -> None:
        self.run_dir = run_dir
        self._on_stop = on_stop
        self._domain: Any = None
        self._shutdown_reason: str | None = None
        self._ended = threading.Event()
        root = running.libvirt_root(run_dir)
        paths.check_run_dir(run_dir)
        if not running.processes(run_dir):
            # libvirt would act on the process ids of a machine that is long gone.
            shutil.rmtree(root, ignore_errors=True)
        paths.private(root / "etc")
        (root / "etc" / "qemu.conf").write_text(_CONFIG + (_AS_ROOT if os.geteuid() == 0 else ""))
        probes = paths.private(host.qemu_cache() / "probes")
        if not (root / "cache").is_symlink():
            (root / "cache").symlink_to(probes)
        libvirt.registerErrorHandler(lambda *_: None, None)
        libvirt.virEventRegisterDefaultImpl()
        threading.Thread(target=_pump_events, daemon=True).start()
        with _translated("starting libvirt"), _own_runtime_dir(root), affinity.on_first_cpu():
            self._connection = libvirt.open(f"qemu:///embed?root={quote(str(root))}")
        with _translated("watching QEMU"):
            libvirt_qemu.qemuMonitorEventRegister(self._connection, None, None, self._on_qemu_event, None)
            lifecycle = libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE
            self._connection.domainEventRegisterAny(None, lifecycle, self._on_libvirt_event, None)

    def _is_current(self, machine: Any) -> bool:
        """An event can arrive after the next QEMU has started."""
        current = self._domain
        return current is not None and bool(machine.ID() == current.ID())

    def _on_qemu_event(self, _: Any, machine: Any, event: str, *rest: Any) -> None:
        if event in ("SHUTDOWN", "GUEST_PANICKED") and self._is_current(machine):
            *_time, details, _opaque = rest
            reason = json.loads(details).get("reason") if event == "SHUTDOWN" else "guest-panic"
            # The first is the cause. libvirt then ends QEMU with a signal.
            self._shutdown_reason = self._shutdown_reason or reason
        elif event == "STOP":
            self._on_stop()

    def _on_libvirt_event(self, _: Any, machine: Any, event: int, *_rest: Any) -> None:
        if event == libvirt.VIR_DOMAIN_EVENT_STOPPED and self._is_current(machine):
            self._ended.set()
            self._on_stop()

    @property
    def launched(self) -> bool:
        return self._domain is not None

    @property
    def qemu(self) -> Process:
        found = running.processes(self.run_dir)
        if len(found) < 2:
            raise SbxError("QEMU is not running", "sbx start")
        return found[1]

    def adopt(self) -> bool:
        """Take over the machine that an earlier process left, if there is one that libvirt can drive."""
        try:
            self._domain = self._connection.lookupByName(domain.NAME)
            return self.status() in ("running", "paused", "finish-migrate", "postmigrate", faults.IO_ERROR)
        except (libvirt.libvirtError, SbxError):
            return False

    def launch(self, hardware: Hardware, layout: Layout, initramfs: bytes, incoming: bool) -> None:
        """Start QEMU, paused."""
        self._domain = self._shutdown_reason = None
        self._ended.clear()
        running.qemu_log(self.run_dir).unlink(missing_ok=True)
        layout.initramfs.write_bytes(initramfs)
        with layout.blank.open("wb") as blank:
            blank.truncate(SLOT_SIZE)
        for stale in running.ram_dir(self.run_dir).glob("*"):
            shutil.rmtree(stale, ignore_errors=True)
        jail.write_script(hardware, layout)
        try:
            with _translated("starting QEMU"):
                emulator = jail.emulator(hardware.arch)
                clock = kvm.clock_khz() if native() == X86_64 else 0
                xml = domain.domain_xml(hardware, layout, emulator, incoming, clock)
                self._domain = affinity.unchanged_by(
                    lambda: self._connection.createXML(xml, libvirt.VIR_DOMAIN_START_PAUSED)
                )
        except SbxError as error:
            host.check_namespaces()
            raise type(error)(error.message + faults.where_kept(self.run_dir), error.hint) from None
        for kind in ("net", "pid"):
            if os.path.samefile(f"/proc/{self.qemu.pid}/ns/{kind}", f"/proc/self/ns/{kind}"):
                raise SbxError("QEMU started outside its jail", "`sbx doctor` checks this host")
        jail.size_ram(hardware, self.run_dir, self.qemu)

    def command(self, name: str, /, **arguments: Any) -> Any:
        """Send a QMP command, for what libvirt has no call for."""
        with _translated(f"QEMU's {name}"):
            request = json.dumps({"execute": name, "arguments": arguments})
            reply = json.loads(libvirt_qemu.qemuMonitorCommand(self._domain, request, 0))
        if "error" in reply:
            raise process.failure(f"QEMU's {name}", reply["error"]["desc"].encode(), "try again")
        return reply["return"]

    def status(self) -> str:
        return str(self.command("query-status")["status"])

    def condition(self) -> str:
        """Like `status`, and for a QEMU that has ended, why it did."""
        try:
            if (state := self.status()) != "shutdown":
                return state
        except SbxError:
            if not self._ended.wait(_LAST_EVENT) and len(running.processes(self.run_dir)) > 1:
                raise
        self._ended.wait(_LAST_EVENT)
        return self._shutdown_reason or faults.GONE

    def pause(self) -> None:
        with _translated("pausing the machine"):
            self._domain.suspend()

    def resume(self) -> None:
        self.command("cont")

    def _disk(self) -> dict[str, Any]:
        attached = (disk["inserted"] for disk in self.command("query-block"))
        return dict(next(disk for disk in attached if not disk["ro"]))

    def layers(self) -> list[str]:
        """The chain that QEMU really has open, the base first."""
        image, chain = self._disk()["image"], []
        while image:
            chain += _LAYER.findall(image["filename"])[-1:]
            image = image.get("backing-image")
        return chain[::-1]

    # The chain is changed by QMP, not by libvirt's calls. libvirt keeps its own record of the chain and of
    # the next node's name, and a supervisor that is killed midway leaves that record wrong for good.

    def write_to(self, layer: Path) -> None:
        """Make the top layer read-only, and send further writes to `layer`."""
        node, options = f"layer-{os.urandom(6).hex()}", {"discard": "unmap", "read-only": False}
        file = {"driver": "file", "filename": str(layer), "auto-read-only": True, "discard": "unmap"}
        self.command(
            "blockdev-add", driver="qcow2", file=file, backing=None, **options, **{"node-name": node}
        )
        self.command("blockdev-snapshot", node=self._disk()["node-name"], overlay=node)

    def flatten(self, base: Path) -> None:
        """Copy what lies between `base` and the top layer into the top, which then needs only `base`."""
        self._finish_jobs()
        if base.name not in self.layers()[-2:]:
            kept = next(
                node for node, layer, driver in self._nodes() if (layer, driver) == (base.name, "qcow2")
            )
            options = {"job-id": "merge", "base-node": kept, "backing-file": base.name, "auto-dismiss": False}
            self.command("block-stream", device=self._disk()["node-name"], **options)
            if error := self._finish_jobs():
                raise process.failure("merging the disk's layers", error.encode(), "try again")

    def _finish_jobs(self) -> str | None:
        """Returns the last one's error."""
        error = None
        while jobs := self.command("query-jobs"):
            if jobs[0]["status"] == "concluded":
                error = jobs[0].get("error")
                self.command("job-dismiss", id=jobs[0]["id"])
            time.sleep(0.02)
        return error

    def _nodes(self) -> Iterator[tuple[str, str, str]]:
        """The name, layer and driver of each node that has a layer open."""
        for node in self.command("query-named-block-nodes", flat=True):
            for layer in _LAYER.findall(node["file"])[-1:]:
                yield node["node-name"], layer, node["drv"]

    def close_unused_layers(self) -> None:
        """Or their space would stay in use. QEMU refuses to close a node until those above it are closed."""
        chain, before = self.layers(), None
        while (unused := [node for node, layer, _ in self._nodes() if layer not in chain]) != before:
            before = unused
            for node in unused:
                with contextlib.suppress(SbxError):
                    self.command("blockdev-del", **{"node-name": node})

    def fill_slot(self, arch: Arch, number: int, file: Path) -> None:
        """A microvm has no hotplug, but the file behind one of its disks can be swapped."""
        node = f"slot-{os.urandom(6).hex()}"
        backing = {"driver": "file", "filename": str(file), "node-name": node, "read-only": True}
        self.command("blockdev-add", **backing)
        device = f"/machine/peripheral/virtio-disk{domain.disk_order(arch).index(number)}"
        self.command("qom-set", path=device, property="drive", value=node)

    def grow(self, size: int) -> None:
        self.command("block_resize", size=size, **{"node-name": self._disk()["node-name"]})

    def destroy(self) -> None:
        """Power off. QEMU is killed first, so that a hung one cannot block libvirt."""
        running.kill(self.run_dir)
        with contextlib.suppress(libvirt.libvirtError):
            self._connection.lookupByName(domain.NAME).destroy()
        self._domain = None
