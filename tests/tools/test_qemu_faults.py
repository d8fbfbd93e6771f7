"""Each way in which QEMU stops by itself, at each stage. They take too many boots for CI."""

import contextlib
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from sbx.base.process import Process
from sbx.vm import lineage, status
from sbx.vm.snapshots import Snapshot
from tests.support import qemu
from tests.support.cli import wait_for
from tests.support.machines import (
    listed,
    processes_naming,
    qemu_of,
    recall,
    records,
    run_dir_of,
    start_keeper,
    supervisor_of,
)

BARE = ("--workspace", "none", "--preset", "locked")
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
# Far longer than a test may take, so a fault that is only noticed by a timeout fails it.
PATIENT = '[limits]\nboot_timeout = "10h"'
KVM_QUOTE = (
    "QEMU said: KVM internal error. Suberror: 1 | extra data[0]: 0x0000000000000001 | emulation failure"
)


@pytest.fixture(scope="module")
def wrapped(module_sbx):
    return qemu.WrappedQemu(module_sbx)


@pytest.fixture(scope="module")
def parent(module_sbx, wrapped):
    module_sbx("create", *BARE)
    start_keeper(module_sbx, "shop")
    module_sbx("suspend")
    return module_sbx


@pytest.fixture
def box(parent, wrapped):
    """With "shop" suspended. Tests work on a sandbox "victim"."""
    parent.configure(PATIENT)
    yield parent
    wrapped.plan("")
    parent("rm", "--force", "--purge", "victim", check=False)


def kept_log(said):
    return Path(re.search(r"QEMU's log is kept as (\S+\.log)", said)[1]).read_text()


def in_guest(script):
    return lambda box: box.attempt(script, "victim", "root")


def signalled(number):
    return lambda box: os.kill(qemu_of(box, "victim").pid, number)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda box: qemu.stop_as_kvm_does(run_dir_of(box, "victim")), f'state "watchdog"; {KVM_QUOTE};'),
        (signalled(signal.SIGKILL), "QEMU was killed, or failed; QEMU's log"),
        (signalled(signal.SIGTERM), "QEMU was told to end by a signal"),
        (in_guest("echo c >/proc/sysrq-trigger"), "kernel panicked: sysrq triggered crash;"),
        (in_guest("echo o >/proc/sysrq-trigger; sleep 100"), "the guest powered off;"),
        (in_guest("echo b >/proc/sysrq-trigger"), "the guest rebooted"),
    ],
    ids=["stopped", "killed", "terminated", "panic", "poweroff", "reboot"],
)
def test_the_end_of_a_running_machine_reaches_its_command_and_the_list(box, fault, told):
    box("fork", "-n", "shop", "victim")
    ident = listed(box, "victim")["id"]
    box.sh("echo unrelated >/dev/console", "victim", "root")
    with box.popen("exec", "-n", "victim", "--", "sh", "-c", "echo up; sleep 9000", **PIPES) as command:
        assert command.stdout.readline() == "up\n"
        fault(box)
        said = command.stderr.read()
    after = listed(box, "victim")
    assert (command.returncode, after["state"]) == (125, "stopped")
    assert told in said and told in after["reason"] and "unrelated" not in said
    assert records(box, "victim", "lifecycle")[-1]["event"] == "lost"
    wait_for(lambda: not processes_naming(ident))
    assert "-machine" in kept_log(said)


@pytest.mark.parametrize("killed", [False, True])
def test_a_fault_while_no_supervisor_lives_is_told_by_the_next(box, killed):
    box("fork", "-n", "shop", "victim")
    run_dir = run_dir_of(box, "victim")
    Process.noted(run_dir / "watchdog.pid").end()
    supervisor_of(box, "victim").end()
    qemu.stop_as_kvm_does(run_dir)
    wait_for(lambda: not qemu.ask(run_dir, "query-status")["running"])
    if killed:
        status.kill_qemu(run_dir)
    box("snapshot", "-n", "victim")
    reason = listed(box, "victim")["reason"]
    assert KVM_QUOTE in reason and "RAX=" in kept_log(reason)


def test_a_fault_ends_a_snapshot_that_waits_for_the_guest(box):
    box("fork", "-n", "shop", "victim")
    run_dir = run_dir_of(box, "victim")
    qemu.ask(run_dir, "stop")
    with box.popen("suspend", "-n", "victim", **PIPES) as command:
        wait_for(lambda: list(box.data.glob(f"sandboxes/{run_dir.name}/snapshots/.*.draft")))
        status.qemu_processes(run_dir)[1].end()
        assert "QEMU was killed" in command.stderr.read()
    assert (command.returncode, listed(box, "victim")["state"]) == (1, "stopped")


@contextlib.contextmanager
def refusing_writes(run_dir):
    machine = status.qemu_processes(run_dir)[1]
    resource.prlimit(machine.pid, resource.RLIMIT_FSIZE, (64 << 10, resource.RLIM_INFINITY))
    yield
    if machine.alive():
        resource.prlimit(machine.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def test_a_refused_write_pauses_the_sandbox_and_is_not_lost(box):
    box("fork", "-n", "shop", "victim")
    script = "echo up; read go; echo kept >~/new; sync; cat ~/new"
    pipes = PIPES | {"stdin": subprocess.PIPE}
    with box.popen("exec", "-n", "victim", "--", "sh", "-c", script, **pipes) as command:
        assert command.stdout.readline() == "up\n"
        with refusing_writes(run_dir_of(box, "victim")):
            command.stdin.close()
            wait_for(lambda: listed(box, "victim")["state"] == "paused")
            assert "refused a write" in listed(box, "victim")["reason"]
        assert command.stdout.read() == "kept\n"
    wait_for(lambda: listed(box, "victim")["state"] == "running")
    assert box.sh("cat /sys/fs/ext4/vda/errors_count", "victim") == "0"


def test_a_fault_or_a_refused_write_ends_a_boot_at_once(box, wrapped):
    box("fork", "-n", "shop", "victim")
    box("stop", "--force", "victim")
    with box.popen("start", "victim", **PIPES) as command:
        qemu.stop_as_kvm_does(wait_for(wrapped.running))
        said = command.stderr.read()
    assert (command.returncode, listed(box, "victim")["state"]) == (1, "stopped")
    assert KVM_QUOTE in said and "boot_timeout" not in said and "RAX=" in kept_log(said)

    with box.popen("start", "victim", **PIPES) as command, refusing_writes(wait_for(wrapped.running)):
        assert "the disk is full" in command.stderr.read()
    assert (command.returncode, listed(box, "victim")["state"]) == (1, "stopped")


def test_a_fault_while_a_template_boots_is_told_and_its_log_outlives_the_sandbox(box, wrapped):
    with box.popen("run", "--rm", *BARE, "--memory", "600M", "--", "true", **PIPES) as command:
        qemu.stop_as_kvm_does(wait_for(wrapped.running))
        said = command.stderr.read()
    assert (command.returncode, [each["name"] for each in box.json("ls")]) == (125, ["shop"])
    assert KVM_QUOTE in said and "RAX=" in kept_log(said)


def test_saved_memory_outlasts_a_fault_a_refusal_and_silence_on_resume_and_fork(box, wrapped):
    wrapped.plan(qemu.DEAF_WHEN_RESTORED)
    with box.popen("fork", "-n", "shop", "victim", **PIPES) as command:
        qemu.stop_as_kvm_does(wait_for(wrapped.running))
        assert KVM_QUOTE in command.stderr.read()
    with box.popen("resume", "-n", "victim", **PIPES) as command:
        status.qemu_processes(wait_for(wrapped.running))[1].end()
        assert "QEMU was killed" in command.stderr.read()
    box.configure('[limits]\nboot_timeout = "2s"')
    assert "it stays suspended" in box("resume", "-n", "victim", check=False).stderr
    box.configure(PATIENT)
    wrapped.plan(qemu.REFUSING)
    assert "load of migration failed" in box("resume", "-n", "victim", check=False).stderr
    assert listed(box, "victim")["state"] == "suspended"
    wrapped.plan("")
    assert recall(box, "victim")[:2] == ("first", "first")


def test_forks_that_share_memory_report_no_free_pages(box):
    box("fork", "-n", "shop", "--share-memory", "victim")
    wait_for(lambda: box.attempt("test -e /sys/module/virtio_balloon", "victim").returncode == 1)
    log = status.qemu_log(run_dir_of(box, "victim"))
    before = log.read_text()
    box.sh("head -c 200M /dev/zero >/dev/shm/large; rm /dev/shm/large; sleep 5", "victim")
    assert log.read_text() == before
    assert recall(box, "victim")[0] == "first"


@contextlib.contextmanager
def with_template(box, wrapped):
    """The one that "shop" started from. It is put back afterwards."""
    used = records(box, "shop", "admission")[0]["snapshot"]
    (folder,) = (each for each in wrapped.templates.glob("[!.]*") if Snapshot.read(each).id == used)
    shutil.copytree(folder, box.top / "spare", copy_function=os.link)
    yield folder
    (box.top / "spare").rename(folder)


def boots_cold(box, *flags):
    said = box("create", "-n", "victim", *BARE, *flags).stderr
    assert "Booting without one" in said
    assert [each["how"] for each in records(box, "victim", "admission")] == ["boot"]
    assert box.sh("hostname", "victim") == "victim"
    return said


def test_a_template_that_loads_into_an_internal_error_is_dropped(box, wrapped):
    with with_template(box, wrapped) as folder:
        # QEMU takes its run state from what was saved.
        data = (folder / "memory").read_bytes()
        at = data.index(b"\0\0\0\7paused\0", data.rindex(b"\x0bglobalstate"))
        state = b"\0\0\0\x0finternal-error\0"
        (folder / "memory").unlink()
        (folder / "memory").write_bytes(data[:at] + state + data[at + len(state) :])
        lineage.record_digests(saved := Snapshot.read(folder), folder, dict(saved.digests))
        assert "is dropped: its machine ended: QEMU stopped with an internal error" in boots_cold(box)
        assert not folder.exists()


def test_a_template_that_never_answers_is_dropped(box, wrapped):
    box.configure("")
    wrapped.plan(qemu.DEAF_WHEN_RESTORED)
    with with_template(box, wrapped) as folder:
        assert "is dropped: the guest did not come up" in boots_cold(box)
        assert not folder.exists()


def test_a_template_that_cannot_be_saved_gives_way_to_a_boot(box, wrapped):
    wrapped.plan(qemu.UNSAVABLE)
    said = boots_cold(box, "--memory", "700M")
    assert "No template could be saved" in said and "migration" in said
    assert not list(wrapped.templates.glob(".*.draft"))
