"""Everything that differs between x86-64 and arm64."""

import os
from typing import Literal, NamedTuple

from sbx.base.errors import SbxError

Name = Literal["x86-64", "arm64"]


class Arch(NamedTuple):
    name: Name
    # What uname and QEMU, Debian and npm call it.
    machine: str
    debian: str
    npm: str
    # The ending of the npm packages that need no recent CPU.
    npm_baseline: str
    board: str
    # The board's name for its RAM, which libvirt gives to the file.
    ram: str
    serial_port: str
    kernel_args: str
    # How much of a kernel's start QEMU needs in order to accept it. None for all of it.
    kernel_header: int | None
    # None for all that QEMU can emulate.
    emulated_cpu: str | None
    # Whether the guest finds the devices in the reverse of QEMU's order.
    reverses_devices: bool
    seccomp: int
    # By system call, which of its arguments is a file's mode.
    mode_arguments: dict[int, int]

    @property
    def qemu(self) -> str:
        return f"qemu-system-{self.machine}"

    def fill(self, text: str) -> str:
        """For the names of packages in a profile."""
        for key, value in (("arch", self.npm), ("baseline", self.npm_baseline), ("machine", self.machine)):
            text = text.replace(f"{{{key}}}", value)
        return text


X86_64 = Arch(
    name="x86-64",
    machine="x86_64",
    debian="amd64",
    npm="x64",
    npm_baseline="x64-baseline",
    board="microvm",
    ram="microvm.ram",
    serial_port="isa-serial",
    kernel_args="console=ttyS0 reboot=t tsc=reliable no_timer_check no5lvl",
    kernel_header=256 * 512,  # the most sectors that its set-up code can have
    emulated_cpu=None,
    reverses_devices=False,
    seccomp=0xC000003E,
    # open, creat, chmod, fchmod, mknod, openat, mknodat, fchmodat and fchmodat2
    mode_arguments={2: 2, 85: 1, 90: 1, 91: 1, 133: 1, 257: 3, 259: 2, 268: 2, 452: 2},
)
ARM64 = Arch(
    name="arm64",
    machine="aarch64",
    debian="arm64",
    npm="arm64",
    npm_baseline="arm64",
    board="virt",
    ram="mach-virt.ram",
    serial_port="system-serial",
    kernel_args="console=ttyAMA0",
    kernel_header=None,
    # It lacks pointer authentication, which Debian's programs use in every call and which is slow to emulate.
    emulated_cpu="neoverse-n1",
    reverses_devices=True,
    seccomp=0xC00000B7,
    # mknodat, fchmod, fchmodat, openat and fchmodat2
    mode_arguments={33: 2, 52: 1, 53: 2, 56: 3, 452: 2},
)
BY_NAME: dict[Name, Arch] = {each.name: each for each in (X86_64, ARM64)}


def native() -> Arch:
    machine = os.uname().machine
    for each in BY_NAME.values():
        if machine in (each.machine, each.name):
            return each
    raise SbxError(f"sbx cannot run on {machine}", "use an x86-64 or arm64 Linux host")
