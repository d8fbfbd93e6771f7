"""What a program in QEMU's place can do to the user's processes, under the real bubblewrap."""

import os
import subprocess
import sys

import pytest

from sbx.base import distro
from sbx.vm import hypervisor, status
from sbx.vm.domain import Layout
from sbx.vm.records import Hardware


@pytest.fixture
def bystander():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as process:
        yield process


def test_qemu_can_signal_no_process_of_the_users(tmp_path, monkeypatch, bystander):
    hardware = Hardware(accel="tcg", cpu="any", qemu="10.0", cpus=1, memory=1 << 30, share=False)
    layout = Layout(tmp_path, tmp_path / "kernel", [tmp_path / "disks/top"], tmp_path / "slots", [])
    for folder in (status.ram_dir(tmp_path) / "1-sbx", tmp_path / "disks", layout.slots_dir):
        folder.mkdir(parents=True)
    for file in (layout.kernel, layout.initramfs, layout.blank):
        file.touch()
    installed = distro.program
    monkeypatch.setattr(distro, "program", lambda name: installed("sh" if "qemu" in name else name))
    hypervisor.write_jail_script(hardware, layout)

    # By its id, and as a member of the group that the jail was started in.
    script = f"trap '' TERM; echo ran; kill {bystander.pid}; kill 0"
    done = subprocess.run(["sh", layout.jail, "-c", script], capture_output=True, process_group=bystander.pid)
    assert done.stdout == b"ran\n", done.stderr
    assert bystander.communicate(b"alive")[0] == b"alive"


def test_libvirt_cannot_move_the_process_that_has_a_qemu_threads_id(bystander):
    before = os.sched_getaffinity(bystander.pid)
    # No such CPU exists, so the kernel would refuse this if it saw it.
    hypervisor.keeping_affinity(lambda: os.sched_setaffinity(bystander.pid, {100_000}))
    assert os.sched_getaffinity(bystander.pid) == before
    with pytest.raises(OSError):
        os.sched_setaffinity(bystander.pid, {100_000})


def test_libvirt_starts_on_one_cpu_and_no_thread_stays_there(sbx):
    script = """
import os, pathlib, sys, threading, libvirt
from sbx.vm.hypervisor import Hypervisor
def watched(uri, real=libvirt.open):
    print(os.sched_getaffinity(0) == {min(allowed)})
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    return real(uri)
allowed, libvirt.open = os.sched_getaffinity(0), watched
Hypervisor(pathlib.Path(sys.argv[1]))
print(all(os.sched_getaffinity(int(each)) == allowed for each in os.listdir("/proc/self/task")), flush=True)
os._exit(0)
"""
    said = subprocess.check_output([sys.executable, "-c", script, sbx.top / "one"], env=sbx.env, text=True)
    assert said.split() == ["True", "True"]
