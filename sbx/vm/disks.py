"""Disk layers.

A layer that something else uses is never written again. Each user of a layer (a sandbox, a snapshot, a
template, an image) holds a hard link to it, so the filesystem does the counting, and the space comes back
when the last one goes.
"""

import os
from pathlib import Path

from sbx import process
from sbx.state import files
from sbx.vm.records import Machine


def new_layer(folder: Path, below: str, size: int) -> str:
    """An empty layer in `folder`."""
    name = f"{os.urandom(8).hex()}.qcow2"
    os.close(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    create = ["qemu-img", "create", "-q", "-f", "qcow2", "-u", "-F", "qcow2", "-b", below]
    process.run([*create, folder / name, str(size)])
    return name


def link_all(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        if not (target / name).exists():
            files.share(source / name, target / name)


def sweep(folder: Path, machine: Machine) -> None:
    """Let go of the layers that the machine no longer uses, and of what an interrupted step left."""
    used = {*machine.layers, *(slot.file for slot in machine.slots)}
    for file in folder.glob("*"):
        if file.name not in used:
            file.unlink(missing_ok=True)


def detach(layer: Path) -> None:
    """Clear a layer's note of what lies below it."""
    process.run(["qemu-img", "rebase", "-q", "-u", "-f", "qcow2", "-b", "", layer])
