"""What is stored about a sandbox's machine. Only its supervisor writes these, or whoever holds that lock."""

from pathlib import Path
from typing import ClassVar, Literal, Self

import msgspec

from sbx.base.arch import ARM64, X86_64, Arch
from sbx.base.errors import SbxError
from sbx.base.files import HasFolder, SandboxDocument

SLOTS = 8
SLOT_SIZE = 4 << 30
# The first QEMU that can save the state of a virtiofs device.
SAVES_SHARES = (8, 2)
# The first that can map a read-only file as writable RAM.
SHARES_MEMORY = (8, 2)
# Under KVM, machines of this version have the host's whole CPU and no RTC. They keep that until they boot.
RELEASED_DEVICES = 2


class Hardware(msgspec.Struct, frozen=True, kw_only=True):
    """The properties of a machine that must be the same when its saved memory is loaded."""

    accel: Literal["kvm", "tcg"]
    cpu: str
    qemu: str  # major.minor: the microvm machine type has no versions of its own
    cpus: int
    memory: int
    share: bool
    # Raise it when the devices or the CPU in the domain XML change.
    devices: int = 3
    # These are left out unless they are set, since the checksum of every snapshot covers these fields.
    nested: bool | msgspec.UnsetType = msgspec.UNSET
    reshared: int | msgspec.UnsetType = msgspec.UNSET
    arm64: bool | msgspec.UnsetType = msgspec.UNSET
    # Whether its RAM is a private mapping of a snapshot's. Never so in a snapshot.
    borrowed: bool | msgspec.UnsetType = msgspec.UNSET

    @property
    def arch(self) -> Arch:
        return ARM64 if self.arm64 is True else X86_64

    def incompatibility(self, today: "Hardware") -> str | None:
        """Why memory saved on this hardware cannot run on today's."""
        reasons = {
            "accel": f"it was saved under {self.accel} and this host now uses {today.accel}",
            "cpu": "the host's CPU has changed",
            "qemu": f"it was saved by QEMU {self.qemu} and this is QEMU {today.qemu}",
            "cpus": "the sandbox's number of CPUs has changed",
            "memory": "the sandbox's memory size has changed",
            "share": "the sandbox's shared folders have changed",
            "reshared": "the sandbox's mounts or hidden files have changed",
            "nested": "the setting `nested` has changed",
        }
        if self.devices not in (today.devices, RELEASED_DEVICES):
            return "it was saved by an sbx with other virtual devices"
        return next((why for key, why in reasons.items() if getattr(self, key) != getattr(today, key)), None)

    @property
    def _version(self) -> tuple[int, ...]:
        return tuple(map(int, self.qemu.split(".")))

    @property
    def can_borrow(self) -> bool:
        """A file server could not see the pages that the guest has changed."""
        return not self.share and self._version >= SHARES_MEMORY

    def cannot_save(self) -> str | None:
        if self.borrowed is True:
            return "The memory of a fork that shares it with others cannot be saved"
        if self.share and self._version < SAVES_SHARES:
            return f"QEMU {self.qemu} cannot save the memory of a machine with shared folders"
        return None


class Slot(msgspec.Struct, frozen=True):
    """A read-only filesystem in `slots_dir`. A later slot of the same name supersedes an earlier one."""

    name: str
    file: str


class FileDigest(msgspec.Struct, frozen=True):
    size: int
    modified: int
    digest: str


class Machine(SandboxDocument, kw_only=True):
    NAME: ClassVar[str] = "machine.json"

    # qcow2 files in `disks_dir`, the base first. Only the last is ever written.
    layers: list[str] = []
    # The size of the disk, as far as the guest's filesystem has been grown.
    disk: int = 0
    slots: list[Slot] = []
    # Digests of the read-only layers, so that each is hashed only once.
    digests: dict[str, FileDigest] = msgspec.field(default_factory=dict, name="seals")
    hardware: Hardware | None = None
    generation: int = 0
    # How often it went back to a snapshot.
    rollbacks: int = 0
    machine_id: str = ""
    # The snapshot that the present state descends from.
    head: str | None = None
    # The snapshot whose memory the next start loads.
    resume_from: str | None = None
    # When the VM last began to run. None once it has been stopped or suspended.
    started: float | None = None
    # The guest has been told to shut down, so it can no longer be adopted.
    stopping: bool = False
    stop_reason: str | None = None

    @property
    def current(self) -> bool:
        """Whether a VM that is alive holds the present state. If not, a start or a suspend was cut short."""
        return self.started is not None

    def stop_marker(self, sandbox: HasFolder) -> Path:
        """An empty file says that this generation was stopped, when a full disk cannot take the record."""
        return sandbox.folder / f"stopped-{self.generation}"

    @classmethod
    def of(cls, sandbox: HasFolder) -> Self:
        path = cls.file(sandbox)
        try:
            machine = cls.load(path)
            if machine.current and machine.stop_marker(sandbox).exists():
                machine.started = None
            return machine
        except FileNotFoundError:
            # Taken for a new machine, it would have its layers swept away.
            if any(disks_dir(sandbox).glob("*")) and not path.exists():
                raise SbxError(f"{path} is missing", "put it back; the disk is left alone") from None
            return cls()


def disks_dir(sandbox: HasFolder) -> Path:
    return sandbox.folder / "disks"


def slots_dir(sandbox: HasFolder) -> Path:
    return sandbox.folder / "layers"


def snapshots_dir(sandbox: HasFolder) -> Path:
    return sandbox.folder / "snapshots"
