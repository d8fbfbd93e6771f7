"""The libvirt domain of a sandbox, and where the templates of each such machine are kept.

It has no network card, and nothing in it names the sandbox.
"""

import hashlib
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from sbx.base import paths
from sbx.base.arch import X86_64, Arch
from sbx.channel import packets
from sbx.vm import host
from sbx.vm.records import RELEASED_DEVICES, SLOTS, Hardware

NAME = "sbx"

_UUID = "5b7d3c1e-0a4f-4d62-9e57-736278766d00"
QEMU_NAMESPACE = "http://libvirt.org/schemas/domain/qemu/1.0"
KERNEL_ARGS = (
    "quiet panic=-1 cryptomgr.notests swiotlb=noforce init_on_alloc=0 "
    "page_reporting.page_reporting_order=4 transparent_hugepage=madvise"
)
# These CPU features advertise fast string instructions, which TCG runs a byte at a time.
_SLOW_WHEN_EMULATED = ("erms", "fsrm", "fsrs", "fsrc", "fzrm")
# Devices take the second IOAPIC's pins from 23 downwards. Under KVM both IOAPICs share one table of routes,
# so one more device would take over pin 9, which is ACPI's on the first.
MOST_DEVICES = 14


class Layout(NamedTuple):
    """The files of one run of a machine."""

    run_dir: Path
    kernel: Path
    layers: list[Path]
    slots_dir: Path
    slots: list[str]
    # A file to map as the guest's RAM, privately.
    ram: Path | None = None

    @property
    def initramfs(self) -> Path:
        return self.run_dir / "initramfs"

    @property
    def blank(self) -> Path:
        """Fills the slots that hold no layer."""
        return self.run_dir / "blank"

    @property
    def jail(self) -> Path:
        return self.run_dir / "jail.sh"


def socket_path(run_dir: Path, name: str) -> Path:
    return run_dir / f"{name.removeprefix('sbx.')}.sock"


def slot_serial(number: int) -> str:
    return f"slot{number}"


def _add(parent: Element, tag: str, text: object = None, /, **attributes: object) -> Element:
    child = SubElement(parent, tag, {key: str(value) for key, value in attributes.items()})
    child.text = None if text is None else str(text)
    return child


def _device(devices: Element, tag: str, /, **attributes: object) -> Element:
    assert len(devices.findall("*/address")) < MOST_DEVICES, "its interrupts would be lost under KVM"
    device = _add(devices, tag, **attributes)
    _add(device, "address", type="virtio-mmio")
    return device


def disk_order(arch: Arch) -> list[int | None]:
    """The slots' numbers, and None for the root disk, which the guest must find first."""
    return [*range(SLOTS), None] if arch.reverses_devices else [None, *range(SLOTS)]


def _disks(devices: Element, arch: Arch, layout: Layout) -> None:
    names = {slot: f"vd{chr(ord('a') + at)}" for at, slot in enumerate(disk_order(arch))}
    root = _device(devices, "disk", type="file", device="disk")
    _add(root, "driver", name="qemu", type="qcow2", discard="unmap", error_policy="enospace")
    _add(root, "source", file=layout.layers[-1])
    _add(root, "target", dev=names[None], bus="virtio")
    # List the whole chain and end it explicitly, so that libvirt never follows a qcow2 header.
    above = root
    for layer in reversed(layout.layers[:-1]):
        above = _add(above, "backingStore", type="file")
        _add(above, "format", type="qcow2")
        _add(above, "source", file=layer)
    _add(above, "backingStore")
    for number in range(SLOTS):
        slot = _device(devices, "disk", type="file", device="disk")
        _add(slot, "driver", name="qemu", type="raw", queues=1)
        filled = number < len(layout.slots)
        _add(slot, "source", file=layout.slots_dir / layout.slots[number] if filled else layout.blank)
        _add(slot, "target", dev=names[number], bus="virtio")
        _add(slot, "serial", slot_serial(number))
        _add(slot, "readonly")


def _devices(devices: Element, hardware: Hardware, layout: Layout) -> None:
    _disks(devices, hardware.arch, layout)
    _add(devices, "controller", type="usb", model="none")
    _device(devices, "controller", type="virtio-serial", ports=3)
    for port in (packets.DATA_PORT, packets.SYNC_PORT):
        channel = _add(devices, "channel", type="unix")
        _add(channel, "source", mode="bind", path=socket_path(layout.run_dir, port))
        _add(channel, "target", type="virtio", name=port)
    # A socket, not a file, so that a guest cannot fill the disk through its console.
    serial = _add(devices, "serial", type="unix")
    _add(serial, "source", mode="bind", path=socket_path(layout.run_dir, "console"))
    _add(serial, "target", type=hardware.arch.serial_port, port=0)
    _device(devices, "memballoon", model="virtio", freePageReporting="on")
    _add(_device(devices, "rng", model="virtio"), "backend", "/dev/urandom", model="random")
    if hardware.share:
        share = _device(devices, "filesystem", type="mount")
        _add(share, "driver", type="virtiofs", queue=1024)
        _add(share, "source", socket=socket_path(layout.run_dir, "share"))
        _add(share, "target", dir="share")


def _x86_cpu(domain: Element, features: Element, hardware: Hardware) -> list[str]:
    """Returns further arguments for QEMU."""
    emulated, arguments = hardware.accel == "tcg", []
    _add(features, "acpi")
    disabled: tuple[str, ...] = _SLOW_WHEN_EMULATED if emulated else ()
    if not emulated and hardware.devices != RELEASED_DEVICES:
        # Both are large parts of the host's kernel that a guest could attack.
        _add(features, "pmu", state="off")
        disabled = () if hardware.nested is True else ("vmx", "svm")
        # A microvm has this clock by default only when it is emulated.
        arguments += ["-machine", "rtc=on"]
    cpu = _add(domain, "cpu", mode="maximum" if emulated else "host-passthrough", check="none")
    for feature in disabled:
        _add(cpu, "feature", policy="disable", name=feature)
    return arguments


def _arm_cpu(domain: Element, features: Element, hardware: Hardware) -> list[str]:
    if hardware.accel == "tcg":
        _add(features, "gic", version=3)
        _add(_add(domain, "cpu", mode="custom", check="none"), "model", hardware.arch.emulated_cpu)
    else:
        _add(features, "gic", version="host")
        _add(features, "pmu", state="off")
        _add(domain, "cpu", mode="host-passthrough", check="none")
    # The board's default is the older kind of device, which virtiofs does not support.
    return ["-global", "virtio-mmio.force-legacy=false"]


def domain_xml(hardware: Hardware, layout: Layout, emulator: Path, incoming: bool, clock_khz: int) -> str:
    """`incoming`: wait for saved state instead of booting."""
    emulated, arch = hardware.accel == "tcg", hardware.arch
    domain = Element("domain", {"type": "qemu" if emulated else "kvm", "xmlns:qemu": QEMU_NAMESPACE})
    _add(domain, "name", NAME)
    _add(domain, "uuid", _UUID)
    # With exactly 2 GiB, a microvm's firmware loads the initramfs over its ACPI tables, and the kernel hangs.
    mebibytes = hardware.memory >> 20
    _add(domain, "memory", 2046 if mebibytes == 2048 else mebibytes, unit="MiB")
    _add(domain, "vcpu", hardware.cpus)
    backing = _add(domain, "memoryBacking")
    _add(backing, "source", type="file")
    _add(backing, "access", mode="shared")
    boot = _add(domain, "os")
    _add(boot, "type", "hvm", arch=arch.machine, machine=arch.board)
    _add(boot, "kernel", layout.kernel)
    _add(boot, "initrd", layout.initramfs)
    kernel_args = f"{arch.kernel_args} {KERNEL_ARGS}"
    if emulated:
        kernel_args += " mitigations=off"  # an emulated CPU does not speculate
    if emulated and clock_khz and arch == X86_64:
        # Its time-stamp counter is the host's, and the kernel can hang calibrating it on a busy host.
        kernel_args += f" tsc_early_khz={clock_khz}"
    if emulated and hardware.share:
        # TCG does not see virtiofsd's writes, and would run code translated from a page's old contents.
        # Clearing the page in the guest first discards that translation.
        kernel_args += " init_on_alloc=1"
    _add(boot, "cmdline", kernel_args)
    features = _add(domain, "features")
    arguments = ["-incoming", "defer"] if incoming else []
    arguments += (_x86_cpu if arch == X86_64 else _arm_cpu)(domain, features, hardware)
    if emulated:
        _add(_add(features, "tcg"), "tb-cache", 256, unit="MiB")
    for event in ("on_poweroff", "on_reboot", "on_crash"):
        _add(domain, event, "destroy")
    devices = _add(domain, "devices")
    _add(devices, "emulator", emulator)
    _devices(devices, hardware, layout)
    extra = _add(domain, "qemu:commandline")
    for word in arguments:
        _add(extra, "qemu:arg", value=word)
    _add(extra, "qemu:env", name="SBX_JAIL", value=layout.jail)
    # With this capability, libvirt asks for each of 450 CPU features in turn, which QEMU reads a byte at a
    # time. Once it is deleted, two requests get them all. Nothing here depends on the answer.
    _add(_add(domain, "qemu:capabilities"), "qemu:del", capability="cpu-unavailable-features")
    indent(domain)
    return tostring(domain, encoding="unicode")


def templates_dir() -> Path:
    return paths.private(paths.cache_dir() / "templates")


def software_key(guest_code: bytes) -> str:
    return hashlib.sha256(guest_code + f"{host.qemu_identity()} {KERNEL_ARGS}".encode()).hexdigest()[:12]
