"""The read-only layers requested for a sandbox, such as its agents. Its supervisor attaches them to slots."""

from pathlib import Path
from typing import ClassVar

from sbx.errors import SbxError
from sbx.state import files, paths
from sbx.state.sandbox import SandboxRecord, checked_name
from sbx.vm import disks
from sbx.vm.records import SLOT_SIZE, SLOTS, Slot, slots_dir


class RequestedLayers(files.SandboxDocument, kw_only=True):
    NAME: ClassVar[str] = "layers.json"

    # By name, a file in `slots_dir`.
    layers: dict[str, str] = {}


def _lock(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "layers.lock"


def wanted(sandbox: SandboxRecord) -> dict[str, str]:
    return RequestedLayers.of(sandbox).layers


def want(sandbox: SandboxRecord, name: str, file: Path) -> None:
    """`file` is an ext4 image that never changes. It replaces an earlier layer of that name."""
    if file.stat().st_size > SLOT_SIZE:
        raise SbxError(f"the layer {name} is larger than {SLOT_SIZE >> 30}G", "install less")
    with files.locked(_lock(sandbox)):
        layers = wanted(sandbox) | {checked_name(name, "layer"): file.name}
        if len(layers) > SLOTS:
            raise SbxError(f"a sandbox holds at most {SLOTS} agents", "make another with -n NAME")
        files.share(file, paths.private(slots_dir(sandbox)) / file.name)
        RequestedLayers(layers=layers).store(sandbox)


def missing(sandbox: SandboxRecord, filled: list[Slot]) -> list[Slot]:
    active = {slot.name: slot.file for slot in filled}
    return [Slot(name, file) for name, file in wanted(sandbox).items() if active.get(name) != file]


def sweep(sandbox: SandboxRecord, filled: list[Slot]) -> None:
    with files.locked(_lock(sandbox)):
        disks.sweep(slots_dir(sandbox), {*wanted(sandbox).values(), *(slot.file for slot in filled)})
