"""Driving QEMU through libvirt's embedded driver: its jail, its disks and its saved memory.

There is one root and one domain. Everything here blocks, so call it in a thread.
"""

import contextlib
import ctypes
import errno
import json
import logging
import mmap
import os
import re
import shlex
import shutil
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote

import libvirt
import libvirt_qemu

from sbx.base import distro, files, namespaces, paths, process
from sbx.base.arch import X86_64, Arch, native
from sbx.base.errors import SbxError
from sbx.base.namespaces import checked, libc
from sbx.vm import domain, host, status
from sbx.vm.domain import Layout
from sbx.vm.lineage import DamagedError, digest, unchanged
from sbx.vm.records import SLOT_SIZE, FileDigest, Hardware
from sbx.vm.status import REPORT_IT, MachineError, ram_dir, state_dir

log = logging.getLogger(__name__)

T = TypeVar("T")

_SCHED_SETAFFINITY = {"x86-64": 203, "arm64": 122}
_SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _SKIP = 0x7FFF0000, 0x50000


@contextlib.contextmanager
def on_first_cpu() -> Iterator[None]:
    """Keep this thread on one CPU, the same each time.

    As it starts, libvirt reads the CPUID of the core that it is on, and drops its cache of QEMU's
    capabilities if that has changed. Some CPUs have two kinds of core.
    """
    allowed, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    os.sched_setaffinity(0, {min(allowed)})
    try:
        yield
    finally:
        # Threads that were started meanwhile have inherited it.
        for thread in ("0", *set(os.listdir("/proc/self/task")) - before):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), allowed)


def keeping_affinity(call: Callable[[], T]) -> T:
    """Make the call with `sched_setaffinity` doing nothing. A filter stays, so it gets its own thread.

    As it starts a machine, libvirt resets the affinity of each thread id that QEMU reports. Those ids are
    from QEMU's pid namespace, and on the host they belong to other processes.
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_skip_setaffinity).result()
        return thread.submit(call).result()


def _skip_setaffinity() -> None:
    number = _SCHED_SETAFFINITY[native().name]
    program = [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _SKIP), (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    checked(libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    checked(libc.prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER), header))


_SYSTEM = (
    "/usr",
    "/bin",
    "/lib",
    "/lib64",
    "/etc/ld.so.cache",
    "/etc/alternatives",
    "/sys/devices/system/cpu",
)
# The file is opened and mounted read-only, so not even a compromised QEMU can change what other forks run on.
_BORROW_RAM = """\
for word; do
    case $word in *'"memory-backend-file"'*)
        word=${word%%'"share":true'*}'"share":false,"readonly":true,"rom":"off"'${word#*'"share":true'} ;;
    esac
    set -- "$@" "$word"; shift
done
"""


def jailed_emulator(arch: Arch) -> Path:
    """What libvirt runs. One file serves all sandboxes, so that libvirt probes it once for each QEMU."""
    script = host.qemu_cache() / ("emulator" if arch == native() else f"emulator-{arch.name}")
    if not script.exists():
        text = (
            '#!/bin/sh\n[ -z "$SBX_JAIL" ] || exec /bin/sh "$SBX_JAIL" "$@"\n'
            f'exec {shlex.quote(distro.program(arch.qemu))} "$@"\n'
        )
        files.write_atomic(script, text.encode(), 0o700)
    return script


def write_jail_script(hardware: Hardware, layout: Layout) -> None:
    """bubblewrap gives QEMU no network, and no file but the system's and its own sandbox's.

    It is alone in its pid namespace and process group, so it can signal nobody. libvirt adds the seccomp
    filter.
    """
    run_dir = layout.run_dir
    words: list[str | Path] = [distro.program("bwrap"), "--unshare-user", "--unshare-net", "--unshare-ipc"]
    words += ["--unshare-pid", "--as-pid-1", "--new-session"]
    words += ["--unshare-uts", "--cap-drop", "ALL", "--dev", "/dev"]
    for system in _SYSTEM:
        words += ["--ro-bind-try", system, system]
    if hardware.accel == "kvm":
        words += ["--dev-bind", "/dev/kvm", "/dev/kvm"]
    for path in (state_dir(run_dir), layout.layers[-1].parent):
        words += ["--bind", path, path]
    readable = [layout.kernel, layout.initramfs, layout.blank, *layout.layers[:-1], layout.slots_dir]
    for path in (*readable, *([run_dir / "share.sock"] if hardware.share else [])):
        words += ["--ro-bind", path, path]
    # The guest's RAM is a file here: it is never written to disk, and it goes when QEMU does.
    words += ["--tmpfs", ram_dir(run_dir)]
    words += ["--remount-ro", "/"]
    # bubblewrap stays as the parent, and is the process that libvirt knows.
    inside = [distro.program("setpriv"), "--pdeathsig", "KILL", distro.program(hardware.arch.qemu)]
    borrowed = f'--ro-bind {shlex.quote(str(layout.ram))} "$ram/{hardware.arch.ram}" ' if layout.ram else ""
    script = (
        f"echo $$ >{shlex.quote(str(run_dir / 'jail.pid'))}\n"
        # libvirt has just made a folder for the RAM, named after the domain's id.
        f"for ram in {shlex.quote(str(ram_dir(run_dir)))}/*; do :; done\n"
        f"{_BORROW_RAM if layout.ram else ''}"
        f'exec {shlex.join(map(str, words))} --dir "$ram" {borrowed}{shlex.join(inside)} "$@"\n'
    )
    layout.jail.write_bytes(os.fsencode(script))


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
_TIMEOUT = 120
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
        root = status.libvirt_root(run_dir)
        paths.check_run_dir(run_dir)
        if not status.qemu_processes(run_dir):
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
        with _translated("starting libvirt"), _own_runtime_dir(root), on_first_cpu():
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

    def adopt(self) -> bool:
        """Take over the machine that an earlier process left, if there is one that libvirt can drive."""
        try:
            self._domain = self._connection.lookupByName(domain.NAME)
            if self.status() not in ("running", "paused", "finish-migrate", "postmigrate", status.IO_ERROR):
                return False
        except (libvirt.libvirtError, SbxError):
            return False
        self.abandon_save()
        return True

    def launch(self, hardware: Hardware, layout: Layout, initramfs: bytes, incoming: bool) -> None:
        """Start QEMU, paused."""
        self._domain = self._shutdown_reason = None
        self._ended.clear()
        status.qemu_log(self.run_dir).unlink(missing_ok=True)
        layout.initramfs.write_bytes(initramfs)
        with layout.blank.open("wb") as blank:
            blank.truncate(SLOT_SIZE)
        for stale in ram_dir(self.run_dir).glob("*"):
            shutil.rmtree(stale, ignore_errors=True)
        write_jail_script(hardware, layout)
        try:
            with _translated("starting QEMU"):
                emulator = jailed_emulator(hardware.arch)
                clock = host.clock_khz() if native() == X86_64 else 0
                xml = domain.domain_xml(hardware, layout, emulator, incoming, clock)
                self._domain = keeping_affinity(
                    lambda: self._connection.createXML(xml, libvirt.VIR_DOMAIN_START_PAUSED)
                )
        except SbxError as error:
            host.check_namespaces()
            raise type(error)(error.message + status.where_kept(self.run_dir), error.hint) from None
        pid = status.qemu_of(self.run_dir).pid
        for kind in ("net", "pid"):
            if os.path.samefile(f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}"):
                raise SbxError("QEMU started outside its jail", "`sbx doctor` checks this host")
        # Fit the tmpfs to the guest's RAM, before the guest runs. Until then it holds half of the host's.
        # With huge pages, the host's kernel would fill in again what the guest has given back.
        options = f"size={hardware.memory + (2 << 20)},huge=never"
        remount = namespaces.helper(namespaces.__name__, pid, ram_dir(self.run_dir), options)
        process.run(remount, what="sizing the guest's memory")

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
            if not self._ended.wait(_LAST_EVENT) and len(status.qemu_processes(self.run_dir)) > 1:
                raise
        self._ended.wait(_LAST_EVENT)
        return self._shutdown_reason or status.GONE

    def pause(self) -> None:
        with _translated("pausing the machine"):
            self._domain.suspend()

    def resume(self) -> None:
        self.command("cont")

    def await_migration(self) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while (report := self.command("query-migrate")).get("status") != "completed":
            if report.get("status") in ("failed", "cancelled") or time.monotonic() > deadline:
                said = report.get("error-desc", "QEMU did not finish")
                raise process.failure("moving the devices' state", said.encode(), "try again")
            time.sleep(0.002)

    def abandon_save(self) -> None:
        """Cancel a save that failed or that a dead supervisor began, and wait for it to end."""
        self.command("migrate_cancel")
        deadline = time.monotonic() + _TIMEOUT
        over = (None, "completed", "failed", "cancelled")
        while self.command("query-migrate").get("status") not in over and time.monotonic() < deadline:
            time.sleep(0.01)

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
        node = f"layer-{os.urandom(6).hex()}"
        options = {"node-name": node, "discard": "unmap", "read-only": False}
        file = {"driver": "file", "filename": str(layer), "auto-read-only": True, "discard": "unmap"}
        self.command("blockdev-add", driver="qcow2", file=file, backing=None, **options)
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
        status.kill_qemu(self.run_dir)
        with contextlib.suppress(libvirt.libvirtError):
            self._connection.lookupByName(domain.NAME).destroy()
        self._domain = None


_PAIR = struct.Struct("!QQ")


def _extents(handle: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        try:
            start = os.lseek(handle, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(handle, start, os.SEEK_HOLE)
        yield start, end - start


def _copy(source: int, offset: int, length: int, target: int) -> None:
    while length:
        moved = os.sendfile(target, source, offset, length)
        if not moved:
            raise OSError(errno.EIO, "saved memory ends early")
        offset, length = offset + moved, length - moved


def _prepare_migration(machine: Hypervisor) -> Path:
    machine.command(
        "migrate-set-capabilities", capabilities=[{"capability": "x-ignore-shared", "state": True}]
    )
    path = state_dir(machine.run_dir) / "state.sock"
    path.unlink(missing_ok=True)
    return path


def save_memory(machine: Hypervisor, path: Path) -> None:
    """Writes the used extents of RAM, the devices' state, a table of (offset, length), and the two counts.

    libvirt's own save reads every page of shared RAM, touched or not, and ends the machine. Here the RAM is a
    sparse file, and QEMU's migration carries just the devices.
    """
    address = _prepare_migration(machine)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(_TIMEOUT)
        listener.bind(str(address))
        listener.listen()
        machine.command("migrate", uri=f"unix:{address}")
        with listener.accept()[0] as connection, connection.makefile("rb") as incoming:
            connection.settimeout(_TIMEOUT)
            devices = incoming.read()
    machine.await_migration()
    with (
        status.ram_file(machine.run_dir).open("rb") as ram,
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file,
    ):
        extents = list(_extents(ram.fileno()))
        for offset, length in extents:
            _copy(ram.fileno(), offset, length, file.fileno())
        file.write(devices)
        file.write(b"".join(_PAIR.pack(*pair) for pair in (*extents, (len(devices), len(extents)))))


def _wait_for_ram(run_dir: Path, launching: Future[None], needed: int) -> IO[bytes]:
    while not launching.done():
        with contextlib.suppress(OSError, SbxError):
            path = status.ram_file(run_dir)
            if path.stat().st_size and host.free_space(path) > needed:
                return path.open("r+b", buffering=0)
        time.sleep(0.005)
    launching.result()
    return status.ram_file(run_dir).open("r+b", buffering=0)


def load_memory(
    machine: Hypervisor, launch: Callable[[], None], path: Path, recorded: FileDigest, borrowed: bool
) -> None:
    """Load saved memory while `launch` starts QEMU. QEMU parses nothing until the digest has matched.

    The two can overlap: libvirt's start-up continues long after the RAM exists, and an incoming QEMU does not
    touch it. `borrowed` RAM is there already, and `fork` has checked the digest once for all the copies.
    """
    checked = borrowed and unchanged(path, recorded)
    with ThreadPoolExecutor(2) as pool:
        launching = pool.submit(launch)
        intact = pool.submit(lambda: checked or digest(path) == recorded.digest)
        try:
            if borrowed:
                devices = fill(None, path)
            else:
                with _wait_for_ram(machine.run_dir, launching, path.stat().st_size) as ram:
                    devices = fill(ram, path)
        finally:
            launching.result()
            if not intact.result():
                raise DamagedError(f"{path} has been altered or cut short")
    address = _prepare_migration(machine)
    machine.command("migrate-incoming", uri=f"unix:{address}")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT)
        try:
            connection.connect(str(address))
            connection.sendall(devices)
            machine.await_migration()
        except (ConnectionError, TimeoutError, SbxError):
            raise MachineError("QEMU did not load the saved state of its devices", REPORT_IT) from None


def unpack_memory(path: Path, target: Path, size: int) -> None:
    """Make a sparse file that has each page at its address, for forks to map."""
    with files.staging(target) as draft:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o400), "wb", buffering=0) as ram:
            ram.truncate(size)
            fill(ram, path)
        files.sync(draft)


def fill(ram: IO[bytes] | None, path: Path) -> bytes:
    """Returns the devices' state."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as saved:
        device_bytes, count = _PAIR.unpack(saved[-_PAIR.size :])
        table = len(saved) - (count + 1) * _PAIR.size
        at = 0
        for offset, length in _PAIR.iter_unpack(saved[table : -_PAIR.size]):
            if ram:
                ram.seek(offset)
                _copy(file.fileno(), at, length, ram.fileno())
            at += length
        return saved[table - device_bytes : table]
