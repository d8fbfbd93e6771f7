"""Copying a sandbox's own data onto another image.

Two temporary guests do it, with no grants: one boots a snapshot and packs, and the other unpacks. The host
only passes the stream on, and the sandbox is untouched until the copy is complete.
"""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sbx import events
from sbx.config.options import Options
from sbx.config.units import Size
from sbx.control.sessions import run_in_guest
from sbx.image import store as images
from sbx.process import Completed, failure
from sbx.provision import images as provisioned
from sbx.provision.rules import deny_everything
from sbx.provision.spec import Builder
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line, some
from sbx.vm import disks, snapshots
from sbx.vm.calls import replace_state, stop_machine, take_snapshot
from sbx.vm.records import Machine

_SCRIPT = Path(__file__).with_name("move_data.sh")
_HINT = "the sandbox is unchanged; if a disk is full, free some space or `sbx resize --disk`, and try again"


@contextlib.contextmanager
def onto(
    image: str, sandbox: SandboxRecord, source: snapshots.Snapshot, builder: Builder
) -> Iterator[tuple[SandboxRecord, Path, int]]:
    """The guest that holds the result, and the arguments of `replace_state` that make it the sandbox's."""
    generation, wanted = Machine.of(sandbox).generation, provisioned.ensure(image)
    disk = Size(max(sandbox.disk, disks.virtual_size(wanted.folder / wanted.manifest.layers[-1])))
    options = Options(workspace="none", preset=["locked"], image=image, disk=disk)
    events.notice("Copying the sandbox's data to the new image")
    with builder(options, "upgrade") as new:
        with builder(options, "upgrade") as old:
            stop_machine(old, force=True)
            for each in (old, new):  # the sandbox's containers start there, without its own deny rules
                deny_everything(each)
            images.pin_beside(images.of(sandbox), sandbox.image, old)
            folder = snapshots.folder_of(sandbox, source.id)
            replace_state(old, folder, Machine.of(old).generation)
            _copy(old, new, sandbox.guest_root)
            theirs, ours = (set(_step(each, "packages").stdout.split()) for each in (old, new))
        if lost := sorted(one_line(name.decode(errors="replace"), 60) for name in theirs - ours):
            events.warn(
                f"the new image lacks these packages, unless its set-up installs them: {some(lost, 30)}"
            )
        stop_machine(new)
        result = take_snapshot(new)
        yield new, snapshots.folder_of(new, result.id), generation


def _step(guest: SandboxRecord, *args: str, **streams: object) -> Completed:
    argv = ["bash", "-c", _SCRIPT.read_text(encoding="utf-8"), "move_data", *args]
    done = run_in_guest(guest, argv, user="root", cwd="/", helper="upgrade", **streams)  # type: ignore[arg-type]
    if done.status:
        raise failure("copying the sandbox's data", done.stderr, _HINT)
    return done


def _copy(old: SandboxRecord, new: SandboxRecord, workspace: str) -> None:
    reading, writing = os.pipe()

    def pack() -> None:
        with contextlib.suppress(BrokenPipeError), open(writing, "wb") as sink:
            _step(old, "pack", workspace, stdout=sink)

    with ThreadPoolExecutor(1) as pool:
        with open(reading, "rb") as source:
            packing = pool.submit(contextvars.copy_context().run, pack)
            _step(new, "unpack", stdin=source)
        packing.result()  # an archive that was cut short can look whole
