"""The libvirt domain of a sandbox. It has no network card, and nothing in it names the sandbox."""

from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from sbx.channel import sync
from sbx.vm.records import RELEASED_DEVICES, SLOTS, Hardware

NAME = "sbx"

_UUID = "5b7d3c1e-0a4f-4d62-9e57-736278766d00"
_QEMU_NAMESPACE = "http://libvirt.org/schemas/domain/qemu/1.0"
KERNEL_ARGS = (
    "console=ttyS0 quiet reboot=t panic=-1 tsc=reliable no_timer_check cryptomgr.notests "
    "swiotlb=noforce init_on_alloc=0 page_reporting.page_reporting_order=4 "
    "no5lvl transparent_hugepage=madvise"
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


def _disks(devices: Element, layout: Layout) -> None:
    root = _device(devices, "disk", type="file", device="disk")
    _add(root, "driver", name="qemu", type="qcow2", discard="unmap", error_policy="enospace")
    _add(root, "source", file=layout.layers[-1])
    _add(root, "target", dev="vda", bus="virtio")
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
        _add(slot, "target", dev=f"vd{chr(ord('b') + number)}", bus="virtio")
        _add(slot, "serial", slot_serial(number))
        _add(slot, "readonly")


def _devices(devices: Element, hardware: Hardware, layout: Layout) -> None:
    _disks(devices, layout)
    _add(devices, "controller", type="usb", model="none")
    _device(devices, "controller", type="virtio-serial", ports=3)
    for port in (sync.DATA_PORT, sync.SYNC_PORT):
        channel = _add(devices, "channel", type="unix")
        _add(channel, "source", mode="bind", path=socket_path(layout.run_dir, port))
        _add(channel, "target", type="virtio", name=port)
    # A socket, not a file, so that a guest cannot fill the disk through its console.
    serial = _add(devices, "serial", type="unix")
    _add(serial, "source", mode="bind", path=socket_path(layout.run_dir, "console"))
    _add(serial, "target", type="isa-serial", port=0)
    _device(devices, "memballoon", model="virtio", freePageReporting="on")
    _add(_device(devices, "rng", model="virtio"), "backend", "/dev/urandom", model="random")
    if hardware.share:
        share = _device(devices, "filesystem", type="mount")
        _add(share, "driver", type="virtiofs", queue=1024)
        _add(share, "source", socket=socket_path(layout.run_dir, "share"))
        _add(share, "target", dir="share")


def domain_xml(hardware: Hardware, layout: Layout, emulator: Path, incoming: bool, clock_khz: int) -> str:
    """`incoming`: wait for saved state instead of booting."""
    emulated = hardware.accel == "tcg"
    domain = Element("domain", {"type": "qemu" if emulated else "kvm", "xmlns:qemu": _QEMU_NAMESPACE})
    _add(domain, "name", NAME)
    _add(domain, "uuid", _UUID)
    # With exactly 2 GiB, the firmware loads the initramfs over its ACPI tables, and the kernel hangs.
    mebibytes = hardware.memory >> 20
    _add(domain, "memory", 2046 if mebibytes == 2048 else mebibytes, unit="MiB")
    _add(domain, "vcpu", hardware.cpus)
    backing = _add(domain, "memoryBacking")
    _add(backing, "source", type="file")
    _add(backing, "access", mode="shared")
    boot = _add(domain, "os")
    _add(boot, "type", "hvm", arch="x86_64", machine="microvm")
    _add(boot, "kernel", layout.kernel)
    _add(boot, "initrd", layout.initramfs)
    kernel_args = KERNEL_ARGS
    if emulated:
        # An emulated CPU does not speculate, so it needs no mitigations. Its time-stamp counter is the
        # host's, and the kernel can hang calibrating it on a busy host.
        kernel_args += " mitigations=off" + (f" tsc_early_khz={clock_khz}" if clock_khz else "")
    if emulated and hardware.share:
        # TCG does not see virtiofsd's writes, and would run code translated from a page's old contents.
        # Clearing the page in the guest first discards that translation.
        kernel_args += " init_on_alloc=1"
    _add(boot, "cmdline", kernel_args)
    features = _add(domain, "features")
    _add(features, "acpi")
    if emulated:
        _add(_add(features, "tcg"), "tb-cache", 256, unit="MiB")
    disabled: tuple[str, ...] = _SLOW_WHEN_EMULATED if emulated else ()
    arguments = ["-incoming", "defer"] if incoming else []
    if not emulated and hardware.devices != RELEASED_DEVICES:
        # Both are large parts of the host's kernel that a guest could attack.
        _add(features, "pmu", state="off")
        disabled = () if hardware.nested is True else ("vmx", "svm")
        # A microvm has this clock by default only when it is emulated.
        arguments += ["-machine", "rtc=on"]
    cpu = _add(domain, "cpu", mode="maximum" if emulated else "host-passthrough", check="none")
    for feature in disabled:
        _add(cpu, "feature", policy="disable", name=feature)
    for event in ("on_poweroff", "on_reboot", "on_crash"):
        _add(domain, event, "destroy")
    devices = _add(domain, "devices")
    _add(devices, "emulator", emulator)
    _devices(devices, hardware, layout)
    extra = _add(domain, "qemu:commandline")
    for word in arguments:
        _add(extra, "qemu:arg", value=word)
    _add(extra, "qemu:env", name="SBX_JAIL", value=layout.jail)
    indent(domain)
    return tostring(domain, encoding="unicode")
