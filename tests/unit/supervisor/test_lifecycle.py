"""The lifecycle and snapshots, with real files and a stand-in for the machine. Its memory is one word."""

import asyncio
import contextlib
import errno
import subprocess
from types import SimpleNamespace

import pytest

from sbx.audit.log import AuditLog
from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.config.settings import Settings
from sbx.images import store as images
from sbx.sandbox import store
from sbx.supervisor import starting
from sbx.supervisor.history import History
from sbx.supervisor.lifecycle import Lifecycle
from sbx.vm import domain, host, lineage, snapshots, status
from sbx.vm.records import Machine
from sbx.vm.service import Context, Service
from sbx.vm.status import MachineError
from tests.support.inline import stopped_sandbox


class StandInVm:
    link = None
    was_cut = False
    explaining = staticmethod(contextlib.nullcontext)

    def __init__(self, run_dir):
        self.run_dir = paths.private(run_dir)
        self.alive = self.disk_is_full = self.shut_down_cleanly = False
        self.word, self.layers = None, []
        self.hypervisor = SimpleNamespace(
            abandon_save=lambda: None,
            close_unused_layers=lambda: None,
            write_to=lambda top: self.layers.append(top.name),
            layers=lambda: self.layers,
        )

    async def prepare_boot(self, hardware, layout, image):
        self.alive, self.word, self.layers = True, "booted", [each.name for each in layout.layers]

    async def prepare_restore(self, layout, snapshot, folder):
        await self.prepare_boot(snapshot.hardware, layout, None)
        self.word = (folder / snapshots.MEMORY).read_text()

    async def run(self, timeout):
        return SimpleNamespace(call=self.do_nothing, mux=SimpleNamespace(closed=False))

    async def save_memory(self, path):
        if self.disk_is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_text(self.word)

    async def shut_down_guest(self, grace):
        self.shut_down_cleanly = True

    async def power_off(self):
        self.alive, self.word = False, None

    def memory_used(self):
        return 0

    async def do_nothing(self, *_, **__):
        pass

    pause = resume = fault = do_nothing


@pytest.fixture
def box(folders):
    sandbox, image = stopped_sandbox(), images.default_image()
    with images.installing(image.folder) as draft:
        subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", draft / "base.qcow2", "1M"], check=True)
        images.Manifest(layers=["base.qcow2"], created=0).save(draft / "image.json")
    images.pin(image, sandbox)
    layers = lineage.build_on(sandbox, ["base.qcow2"], [image.folder], sandbox.disk)
    Machine(layers=layers, disk=sandbox.disk).store(sandbox)
    folders.configure('accel = "tcg"')
    with AuditLog(sandbox.id, sandbox.name) as audit:
        context, vm = Context(sandbox, Settings(), audit), StandInVm(sandbox.run_dir)
        lifecycle, notices = Lifecycle(context, vm), []

        def do(step, *args):
            async def in_transition():
                async with lifecycle.transition(notices.append):
                    return await step(*args)

            return asyncio.run(in_transition())

        do(lifecycle.start)
        yield SimpleNamespace(
            do=do, vm=vm, lifecycle=lifecycle, history=History(lifecycle), context=context, notices=notices
        )


def stored(box):
    return Machine.of(box.context.sandbox)


def test_going_back_restores_the_memory_and_keeps_the_state_that_is_left(box):
    box.vm.word = "early"
    box.do(box.history.snapshot, "then")
    box.vm.word = "late"
    _, kept = box.do(box.history.restore, "then")
    assert box.vm.word == "early"
    box.do(box.history.restore, kept.label)
    assert box.vm.word == "late"


def test_a_failed_admission_leaves_a_suspended_sandbox_suspended(box):
    class Refusing(Service):
        async def bind(self):
            raise SbxError("refused")

    box.vm.word = "kept"
    box.do(box.history.suspend)
    box.context.services = [Refusing(box.context)]
    with pytest.raises(SbxError, match="refused"):
        box.do(box.lifecycle.start)
    assert not box.vm.alive
    box.context.services = []
    box.do(box.lifecycle.start)
    assert box.vm.word == "kept"


def test_memory_from_another_cpu_is_refused_with_the_reason_and_the_disk_boots(box, monkeypatch):
    box.vm.word = "kept"
    box.do(box.history.suspend)
    monkeypatch.setattr(host, "cpu_identity", lambda _: "another")
    box.do(box.lifecycle.start)
    assert box.vm.word == "booted"
    assert "the host's CPU has changed" in box.notices[-1]


def test_a_shutdown_suspends_and_then_starts_nothing(box):
    box.do(box.history.shut_down)
    with pytest.raises(SbxError, match="being shut down"):
        box.do(box.lifecycle.start)
    assert stored(box).resume_from and not box.vm.alive


@pytest.mark.parametrize("paused", [False, True])
def test_a_shutdown_on_a_full_disk_stops_cleanly_and_says_why(box, paused):
    box.vm.disk_is_full = not paused
    if paused:
        (box.vm.run_dir / "paused").touch()
    box.do(box.history.shut_down)
    assert (box.vm.shut_down_cleanly, box.vm.alive, stored(box).resume_from) == (True, False, None)
    assert "could not be suspended: the disk is full" in stored(box).stop_reason


def test_a_stop_on_a_full_disk_is_not_told_as_a_crash(box, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr(Machine, "store", full)
        box.do(box.lifecycle.stop)
    assert status.reason_for(box.context.sandbox, stored(box), "stopped") is None
    box.do(box.lifecycle.start)
    assert status.reason_for(box.context.sandbox, stored(box), "stopped") == status.LOST


def failing(box, monkeypatch, step, when=lambda: True):
    original = getattr(box.vm, step)

    async def fail(*args):
        if when():
            raise MachineError("it broke")
        return await original(*args)

    monkeypatch.setattr(box.vm, step, fail)


@pytest.mark.parametrize("step", ["prepare_restore", "run"])
@pytest.mark.parametrize("is_fork", [False, True])
def test_saved_memory_that_does_not_run_is_kept(box, monkeypatch, step, is_fork):
    box.vm.word = "kept"
    box.do(box.history.suspend)
    if is_fork:
        with store.editing(box.context.sandbox) as record, Machine.editing(record) as machine:
            record.parent, machine.machine_id = "parent", ""
    with monkeypatch.context() as patch:
        failing(box, patch, step)
        with pytest.raises(SbxError, match="it broke") as raised:
            box.do(box.lifecycle.start)
    assert "stays suspended" in raised.value.hint
    box.do(box.lifecycle.start)
    assert box.vm.word == "kept"


def test_a_saved_set_up_that_never_answers_gives_way_to_its_disk(box, monkeypatch):
    box.vm.word = "set up"
    box.do(box.history.suspend)
    with Machine.editing(box.context.sandbox) as machine:
        machine.machine_id = ""
    failing(box, monkeypatch, "run", lambda: box.vm.word == "set up")
    box.do(box.lifecycle.start)
    assert box.vm.word == "booted" and any("saved set-up does not work" in each for each in box.notices)


@pytest.fixture
def new(box, monkeypatch):
    """Makes `box` a sandbox that has never started."""

    async def save(vm, guest, timeout, draft):
        vm.word = "template"
        await vm.save_memory(draft / snapshots.MEMORY)

    def start():
        box.do(box.lifecycle.stop)
        Machine().store(box.context.sandbox)
        box.notices.clear()
        box.do(box.lifecycle.start)
        return "\n".join(box.notices)

    monkeypatch.setattr(starting, "save_template", save)
    return start


@pytest.mark.parametrize(
    ("step", "told"),
    [("save_memory", "No template could be saved"), ("prepare_restore", "is dropped"), ("run", "is dropped")],
)
def test_a_template_that_fails_gives_way_to_a_boot_and_holds_up_no_other_start(
    box, new, monkeypatch, step, told
):
    failing(box, monkeypatch, step, lambda: step != "run" or box.vm.word == "template")
    assert f"{told}: it broke. Booting without one" in new()
    assert (box.vm.word, list(domain.templates_dir().glob("[!.]*"))) == ("booted", [])
    assert "Booting once" not in new() and box.vm.word == "booted"


def test_an_older_template_that_fails_is_made_anew_by_the_next_start(box, new, monkeypatch):
    new()
    with monkeypatch.context() as patch:
        failing(box, patch, "prepare_restore")
        assert "is dropped" in new()
    assert "Booting once" in new() and box.vm.word == "template"


@pytest.mark.parametrize("cut", [False, True])
def test_neither_a_failed_boot_nor_a_forced_stop_is_followed_by_another_boot(box, new, monkeypatch, cut):
    box.vm.was_cut = cut
    failing(box, monkeypatch, "prepare_restore" if cut else "run")
    with pytest.raises(SbxError, match="it broke"):
        new()
    assert not box.vm.alive and not any("Booting without" in each for each in box.notices)
