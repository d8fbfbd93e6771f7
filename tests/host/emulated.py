"""The test host's disk, booted in QEMU with its own kernel."""

import subprocess

from tests.host.disk import FOLDER

# Where the host finds this machine's loopback.
GATEWAY = "10.0.2.2"


def command(base, port, kvm):
    """The words that boot a new copy of the disk."""
    copy = FOLDER / "copy.qcow2"
    subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", base, copy], check=True)
    # The emulated CPU has AMD's virtualisation extensions, so the host has a /dev/kvm of its own. It gets one
    # CPU: with two, it has reset itself while it ran a guest. The log has the registers of any such reset.
    words = ["qemu-system-x86_64", "-machine", "q35", "-m", "8G"]
    words += ["-accel", "tcg,tb-size=2048", "-d", "cpu_reset"]
    words += ["-cpu", "max,erms=off,fsrm=off,la57=off" + ("" if kvm else ",svm=off")]
    if not kvm:
        # Its clock then runs as slowly as its CPU. Or a guest in it would do little but answer its timer.
        words += ["-icount", "shift=0,sleep=on"]
    words += ["-nodefaults", "-display", "none", "-serial", "stdio"]
    words += ["-kernel", FOLDER / "vmlinuz", "-initrd", FOLDER / "initrd.img"]
    words += ["-append", "root=/dev/vda rw console=ttyS0 mitigations=off", "-device", "virtio-rng-pci"]
    words += ["-drive", f"file={copy},format=qcow2,if=virtio,cache=unsafe,discard=unmap"]
    return [*words, "-nic", f"user,model=virtio,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:22"]
