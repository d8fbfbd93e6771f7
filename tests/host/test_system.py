"""What needs systemd, sudo and a kernel of its own. Run it with `scripts/test-host test -- tests/host`."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from sbx.base.process import Process
from sbx.vm import disks
from tests.support.cli import wait_for
from tests.support.machines import listed, qemu_of, recall, records, start_keeper, supervisor_of

needs_kvm = pytest.mark.skipif(not Path("/dev/kvm").exists(), reason="this host has no KVM")


def output(*words):
    return subprocess.check_output(words, text=True).strip()


@pytest.fixture(scope="module")
def box(module_sbx):
    module_sbx.init_repository()
    module_sbx.configure('[limits]\nboot_timeout = "30m"\n')
    (module_sbx.project / ".env").write_text("hidden")
    # As after `su`.
    module_sbx.env["XDG_RUNTIME_DIR"] = "/run/user/0"
    module_sbx("create", "--preset", "locked", "--workspace", "mount")
    start_keeper(module_sbx, "shop")
    return module_sbx


def unit_of(process):
    return Path(f"/proc/{process.pid}/cgroup").read_text().strip().rpartition("/")[2]


@needs_kvm
def test_the_guest_runs_under_kvm_with_a_clock_and_without_nesting_or_a_pmu(box):
    assert records(box, "shop", "admission")[-1]["accel"] == "kvm"
    assert box.sh("grep -cwE 'vmx|svm|perfctr_core' /proc/cpuinfo || ls /dev/rtc0") == "0\n/dev/rtc0"


def test_the_sandbox_is_a_unit_with_limits_that_keeps_its_machine_when_the_supervisor_dies(box):
    qemu, first = qemu_of(box, "shop"), supervisor_of(box, "shop")
    unit = unit_of(qemu)
    assert unit == unit_of(first) and unit.startswith("sbx-")
    limits = Path(f"/sys/fs/cgroup{output('systemctl', '--user', 'show', '-P', 'ControlGroup', unit)}")
    sandbox = listed(box, "shop")
    assert int((limits / "memory.max").read_text()) == sandbox["memory"] + (3 << 30)
    assert (limits / "cpu.max").read_text().split() == [str((sandbox["cpus"] + 2) * 100_000), "100000"]
    assert (limits / "pids.max").read_text() == "4096\n"
    first.end()
    wait_for(lambda: records(box, "shop", "admission")[-1]["how"] == "adopt", timeout=600, every=15)
    assert (qemu_of(box, "shop"), unit_of(supervisor_of(box, "shop"))) == (qemu, unit)


def test_stopping_the_unit_suspends_the_sandbox(box):
    recall(box, "shop", "kept")
    output("systemctl", "--user", "stop", unit_of(qemu_of(box, "shop")))
    assert listed(box, "shop")["state"] == "suspended"
    assert recall(box, "shop")[:2] == ("kept", "kept")
    assert box.sh("cat README.md; cat .env || echo refused") == "shop\nrefused"


def test_what_a_hook_left_running_does_not_keep_the_unit(box):
    hook = box.config_dir / "hooks/after-stop"
    hook.parent.mkdir()
    hook.write_text(
        f"#!/bin/sh\nsetsid sh -c 'echo $$ >{box.top}/daemon; exec sleep 900' >&- 2>&- &\nsleep 5\n"
    )
    hook.chmod(0o700)
    unit = unit_of(qemu_of(box, "shop"))
    box("stop", "--force")
    daemon = Process.of(int((box.top / "daemon").read_text()))
    wait_for(lambda: not output("systemctl", "--user", "list-units", "--no-legend", unit))
    assert daemon.alive() and unit_of(daemon).startswith("app-sbx-")
    daemon.end()


@contextlib.contextmanager
def mounted(kind, folder, *options):
    image = folder.with_suffix(".img")
    output("truncate", "-s", "200M", image)
    output("sudo", f"mkfs.{kind}", image)
    output("sudo", "mount", *options, image, folder)
    try:
        yield
    finally:
        output("sudo", "umount", folder)


def test_a_project_on_fat_cannot_be_mounted(sbx):
    with mounted("vfat", sbx.project, "-o", "uid=1000"):
        for _ in ("empty", "with a file"):
            assert "ignores the case of names" in sbx("create", "--workspace", "mount", check=False).stderr
            (sbx.project / ".env").write_text("hidden")


def test_a_layer_on_btrfs_is_not_copied_at_each_write(sbx):
    with mounted("btrfs", sbx.project):
        output("sudo", "chmod", "777", sbx.project)
        output("qemu-img", "create", "-f", "qcow2", sbx.project / "base.qcow2", "1G")
        top = sbx.project / disks.new_layer(sbx.project, "base.qcow2")
        assert "C" in output("lsattr", top).split()[0]
