"""Disk layers.

A layer that something else uses is never written again. Each user of a layer (a sandbox, a snapshot, a
template, an image) holds a hard link to it, so the filesystem does the counting, and the space comes back
when the last one goes.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import ClassVar

from sbx.base import files, paths, process
from sbx.base.errors import SbxError
from sbx.base.values import checked_name
from sbx.sandbox.record import SandboxRecord
from sbx.vm.records import SLOT_SIZE, SLOTS, Slot, slots_dir

# Layers above the image's. Past this, reads get slow and some are merged.
LONGEST_CHAIN = 12


def virtual_size(layer: Path) -> int:
    with layer.open("rb") as file:
        return int.from_bytes(file.read(32)[24:], "big")


def new_layer(folder: Path, below: str, at_least: int = 0) -> str:
    """An empty layer in `folder`."""
    name = f"{os.urandom(8).hex()}.qcow2"
    size = max(virtual_size(folder / below), at_least)
    os.close(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    # btrfs would copy at each write, on top of qcow2's own copying. Other filesystems ignore `nocow`.
    create = ["qemu-img", "create", "-q", "-f", "qcow2", "-o", "nocow=on", "-u", "-F", "qcow2", "-b", below]
    process.run([*create, folder / name, str(size)])
    return name


def link_all(names: Iterable[str], sources: Sequence[Path], target: Path) -> None:
    """Each file comes from the first of `sources` that has it."""
    for name in names:
        if not (target / name).exists():
            source = next((each for each in sources if (each / name).exists()), sources[-1])
            files.share(source / name, target / name)


def sweep(folder: Path, used: Collection[str]) -> None:
    """Remove unused layers, and files that an interrupted step left."""
    for file in folder.glob("*"):
        if file.name not in used:
            file.unlink(missing_ok=True)


def layers_to_keep(sizes: Sequence[int], image_layers: int) -> int:
    """How many of a chain's lowest layers stay when the rest are merged.

    Merging copies data, so a layer is kept if it is larger than all those above it together.
    """
    if len(sizes) <= image_layers + LONGEST_CHAIN:
        return len(sizes)
    kept = image_layers + LONGEST_CHAIN // 2
    while kept > image_layers and sizes[kept - 1] <= sum(sizes[kept:]):
        kept -= 1
    return kept


def detach(layer: Path) -> None:
    """Remove the backing file's name from a layer's header."""
    process.run(["qemu-img", "rebase", "-q", "-u", "-f", "qcow2", "-b", "", layer])


class RequestedLayers(files.SandboxDocument, kw_only=True):
    """A sandbox's read-only layers, such as its agents. Its supervisor attaches them to slots."""

    NAME: ClassVar[str] = "layers.json"

    # By name, a file in `slots_dir`.
    layers: dict[str, str] = {}


def _lock(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "layers.lock"


def wanted_slots(sandbox: SandboxRecord) -> dict[str, str]:
    return RequestedLayers.of(sandbox).layers


def want_slots(sandbox: SandboxRecord, name: str, file: Path) -> None:
    """`file` is an ext4 image that never changes. It replaces an earlier layer of that name."""
    if file.stat().st_size > SLOT_SIZE:
        raise SbxError(f"the layer {name} is larger than {SLOT_SIZE >> 30}G", "install less")
    with files.locked(_lock(sandbox)):
        layers = wanted_slots(sandbox) | {checked_name(name, "layer"): file.name}
        if len(layers) > SLOTS:
            raise SbxError(f"a sandbox holds at most {SLOTS} agents", "make another with -n NAME")
        files.share(file, paths.private(slots_dir(sandbox)) / file.name)
        RequestedLayers(layers=layers).store(sandbox)


def missing_slots(sandbox: SandboxRecord, filled: list[Slot]) -> list[Slot]:
    active = {slot.name: slot.file for slot in filled}
    return [Slot(name, file) for name, file in wanted_slots(sandbox).items() if active.get(name) != file]


def sweep_slots(sandbox: SandboxRecord, filled: list[Slot]) -> None:
    with files.locked(_lock(sandbox)):
        sweep(slots_dir(sandbox), {*wanted_slots(sandbox).values(), *(slot.file for slot in filled)})
