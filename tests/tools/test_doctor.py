"""`sbx doctor --full`, which boots two templates each time."""

import getpass
import json
import os
import signal
import subprocess

import pytest

from sbx.vm import status
from tests.support.cli import wait_for
from tests.support.machines import listed, processes_naming

STEPS = ["create", "warm start", "suspend", "resume", "fork", "verify"]


@pytest.fixture
def user(sbx):
    """With a sandbox under a name that the doctor uses too, and a proxy's password."""
    sbx("create", "-n", "first", "--workspace", "none", "--preset", "locked")
    sbx("suspend", "-n", "first")
    wait_for(lambda: [path.name for path in (sbx.top / "run").iterdir()] == ["empty"])
    sbx.configure(
        '[limits]\nboot_timeout = "10m"\n[network]\nupstream_proxy = "http://ann:hunter2@127.0.0.1:9"'
    )
    return sbx


def stored(sbx):
    found = (
        path for top in ("config", "data", "state", "run", "shop") for path in (sbx.top / top).rglob("*")
    )
    return {(path, path.is_file() and path.stat().st_mtime_ns) for path in found}


def doctors_qemu(sbx):
    return next(
        (each for run in sbx.top.glob("run/doctor/*") for each in status.qemu_processes(run)[1:]), None
    )


def report_of(sbx):
    text = (path := sbx.top / "state/sbx/doctor-report.txt").read_text()
    path.unlink()
    private = ("hunter2", "shop", sbx.top.name, f"/{getpass.getuser()}/", f" {os.uname().nodename}\n")
    assert [word for word in private if word in text] == []
    return text


@pytest.mark.timeout(3600)
def test_every_step_passes_and_only_the_report_is_left(user):
    before = stored(user)
    done = user("doctor", "--full", "--json", timeout=None)
    assert [(each["check"], each["status"]) for each in json.loads(done.stdout)[-6:]] == [
        (step, "ok") for step in STEPS
    ]
    text = report_of(user)
    assert all(f"\nok       {step} " in text for step in STEPS) and "QEMU emulator version" in text
    assert (stored(user), processes_naming(str(user.top))) == (before, [])
    assert listed(user, "first")["state"] == "suspended"


def test_a_failure_comes_with_qemus_log_and_an_interruption_leaves_nothing(user):
    before = stored(user)
    with user.popen("doctor", "--full", stdout=subprocess.DEVNULL) as doctor:
        pid = wait_for(lambda: doctors_qemu(user), timeout=300).pid
        wait_for(lambda: status.cpu_seconds(doctors_qemu(user)) > 2)
        os.kill(pid, signal.SIGKILL)
    text = report_of(user)
    assert doctor.returncode == 1
    assert "failed   create        its machine ended: QEMU was killed" in text
    assert "skipped  verify" in text and "-machine microvm" in text
    assert stored(user) == before

    with user.popen("doctor", "--full") as doctor:
        wait_for(lambda: doctors_qemu(user), timeout=300)
        doctor.send_signal(signal.SIGINT)
    assert (doctor.returncode, stored(user), processes_naming(str(user.top))) == (130, before, [])
