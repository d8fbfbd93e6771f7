"""Things that die, hang or run wild."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from sbx.base.process import Process
from sbx.supervisor import unit
from sbx.vm import status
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
from tests.support.upstream import Internet, Reply

# Takes the agent's place on the channel for a moment.
BABBLE = """
port=/dev/$(basename $(dirname $(grep -l sbx.data /sys/class/virtio-ports/*/name)))
pkill -KILL -f '^python3 .* sbx[.]guest'
until head -c 100000 /dev/urandom >$port; do :; done
"""


def with_keeper(sbx):
    sbx("create", "--workspace", "none", "--preset", "locked")
    start_keeper(sbx, "shop")
    return sbx


@pytest.fixture(scope="module")
def box(module_sbx):
    return with_keeper(module_sbx)


def state(box, name="shop"):
    return listed(box, name)["state"]


def test_without_its_supervisor_a_machine_reaches_nothing_and_is_then_adopted(box):
    arrivals = []
    with Internet(box.top / "internet") as internet:
        internet.serve("api.example.test", lambda _: arrivals.append(time.monotonic()) or Reply())
        box.configure(internet.config())
        box("policy", "allow", "api.example.test")
        box(
            "run",
            "-d",
            "--timeout",
            "1h",
            "--",
            "sh",
            "-c",
            "while :; do curl -sm 20 https://api.example.test; sleep 0.2; done",
        )
        wait_for(lambda: arrivals)
        qemu, (*_, asked) = qemu_of(box, "shop"), recall(box, "shop")
        Process.noted(run_dir_of(box, "shop") / "watchdog.pid").end()
        supervisor_of(box, "shop").end()
        time.sleep(1)
        before = len(arrivals)
        time.sleep(4)
        assert (len(arrivals), state(box)) == (before, "running")
        assert recall(box, "shop") == ("first", "first", asked + 1)
        wait_for(lambda: len(arrivals) > before)
        box.sh("pkill -f '^sh -c while'")
    box.configure("")
    assert qemu_of(box, "shop") == qemu
    assert records(box, "shop", "admission")[-1]["how"] == "adopt"


def test_a_dead_supervisor_is_replaced_without_any_command(box):
    qemu, run_dir = qemu_of(box, "shop"), run_dir_of(box, "shop")
    for _ in range(2):
        admissions = len(records(box, "shop", "admission"))
        Process.noted(run_dir / "supervisor.pid").end()
        wait_for(lambda before=admissions: len(records(box, "shop", "admission")) > before)
    assert records(box, "shop", "admission")[-1]["how"] == "adopt"
    assert (qemu_of(box, "shop"), recall(box, "shop")[0]) == (qemu, "first")


def test_a_machine_that_no_supervisor_can_take_over_is_ended(box):
    box("fork", "orphan")
    run_dir = run_dir_of(box, "orphan")
    supervisor = supervisor_of(box, "orphan")
    # No supervisor can listen where a folder is in the way.
    (run_dir / "control.sock").unlink()
    (run_dir / "control.sock").mkdir()
    supervisor.end()
    wait_for(lambda: not status.qemu_processes(run_dir))
    wait_for(lambda: "no other could be started" in listed(box, "orphan")["reason"])
    box("rm", "--force", "orphan")


@pytest.mark.parametrize("number", [signal.SIGTERM, unit.STOP_SIGNAL])
def test_a_supervisor_that_is_told_to_end_suspends_its_sandbox(box, number):
    *_, asked = recall(box, "shop")
    assert supervisor_of(box, "shop").end(number, timeout=300)
    assert state(box) == "suspended"
    assert recall(box, "shop") == ("first", "first", asked + 1)


def test_a_timeout_outlasts_the_supervisor(box):
    ident = box("run", "-d", "--timeout", "8s", "--", "sleep", "1000").stdout.strip()
    supervisor_of(box, "shop").end()
    ended = wait_for(lambda: next(each["exit"] for each in box.json("ps") if each["id"] == ident))
    assert ended["reason"] == "timeout"


@pytest.mark.slow
def test_the_clock_is_put_right(box):
    box.sh("date -s '-3 hours'", user="root")
    wait_for(lambda: time.time() - 2 < float(box.sh("date +%s.%N")) + 30, every=2)
    earliest, in_guest, latest = time.time(), float(box.sh("date +%s.%N")), time.time()
    assert earliest - 2 < in_guest < latest + 2


@pytest.mark.slow
def test_the_host_gets_back_the_disk_space_and_the_memory_that_the_guest_frees(box):
    def used():
        return listed(box, "shop")["disk_used"] >> 20, status.machine_memory(run_dir_of(box, "shop")) >> 20

    disk, memory = used()
    box.sh("yes | head -c 1M >/tmp/part; cat $(yes /tmp/part | head -1024) >/tmp/large; sync")
    assert used()[0] > disk + 1000 and used()[1] > memory + 900
    box.sh("rm /tmp/large; sync")
    wait_for(lambda: used()[0] < disk + 50 and used()[1] < memory + 200, every=1)


def test_a_machine_pauses_before_the_hosts_disk_is_full_and_then_goes_on(box):
    found = os.statvfs(box.top)
    box.configure(f'[limits]\nhost_reserve = "{2 * found.f_blocks * found.f_frsize >> 20}M"')
    box("start", check=False)
    wait_for(lambda: state(box) == "paused")
    done = box("exec", "true", check=False)
    assert (done.returncode, "free some space" in done.stderr) == (125, True)
    box.configure("")
    box("policy", "allow", "example.test")  # has the settings read again
    wait_for(lambda: state(box) == "running")
    assert recall(box, "shop")[0] == "first"


@pytest.mark.slow
def test_a_frozen_machine_holds_up_nothing_else(box):
    box("fork", "frozen")
    ident = listed(box, "frozen")["id"]
    os.kill(qemu_of(box, "frozen").pid, signal.SIGSTOP)
    with box.popen("snapshot", "-n", "frozen", stderr=subprocess.DEVNULL) as stuck:
        assert [each["name"] for each in box.json("ls", timeout=60)] == ["frozen", "shop"]
        assert recall(box, "shop")[0] == "first"
        box("rm", "--force", "frozen", timeout=120)
        assert stuck.wait(60) == 1
    assert processes_naming(ident) == []


def test_a_fork_that_shares_memory_reports_no_free_pages_and_its_forced_stop_is_no_crash(box):
    box("fork", "--share-memory", "forced")
    wait_for(lambda: box.attempt("test -e /sys/module/virtio_balloon", "forced").returncode == 1)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with box.popen("exec", "-n", "forced", "--", "sh", "-c", "echo up; sleep 1000", **pipes) as command:
        assert command.stdout.readline() == "up\n"
        box("stop", "--force", "forced")
        assert 'error: sandbox "forced" stopped\n' in command.stderr.read()
    assert records(box, "forced", "lifecycle")[-1]["event"] == "stop"
    box("rm", "--force", "forced")


@pytest.mark.slow
def test_a_fork_bomb_and_a_memory_hog_leave_the_sandbox_in_hand(box):
    box("fork", "wild")
    # The guest's limits are lowered, since under emulation it takes minutes to reach the real ones.
    box.sh(
        "cd /sys/fs/cgroup/work; [ $(cat pids.max) != max ]; [ $(cat memory.max) != max ]; "
        "echo 300 >pids.max; echo 400M >memory.max",
        "wild",
        "root",
    )
    hog = box("exec", "-n", "wild", "tail", "/dev/zero", check=False)
    assert (hog.returncode, "ran out of memory" in hog.stderr) == (137, True)
    assert records(box, "wild", "command-exit")[-1]["reason"] == "out-of-memory"
    box("run", "-n", "wild", "-d", "--", "bash", "-c", "bomb() { bomb | bomb & }; bomb; sleep 1000")
    time.sleep(5)
    box("stop", "wild")
    assert state(box, "wild") == "stopped"
    box("rm", "--force", "wild")


@pytest.mark.slow
def test_a_guest_that_babbles_on_the_channel_is_admitted_anew(box):
    box("fork", "babbler")
    supervisor = supervisor_of(box, "babbler")
    box("run", "-n", "babbler", "-d", "--", "sudo", "setsid", "-w", "nohup", "sh", "-c", "sleep 1;" + BABBLE)
    wait_for(lambda: len(records(box, "babbler", "admission")) > 1, timeout=300, every=1)
    assert "fault" in [each["event"] for each in records(box, "babbler", "lifecycle")]
    wait_for(lambda: box.attempt("true", "babbler").returncode == 0)
    assert supervisor_of(box, "babbler") == supervisor
    box("rm", "--force", "babbler")


def test_an_idle_sandbox_suspends_itself_and_a_command_wakes_it(sbx):
    sbx.configure('[limits]\nidle_suspend = "3s"')
    sbx(
        "run",
        "--workspace",
        "none",
        "--preset",
        "locked",
        "-d",
        "--",
        "sh",
        "-c",
        "sleep 15; echo awake >/dev/shm/word",
    )
    wait_for(lambda: state(sbx) == "suspended", timeout=300, every=1)
    assert "idle" in listed(sbx, "shop")["reason"]
    assert sbx.sh("cat /dev/shm/word") == "awake"


def test_the_host_holds_the_maximum_lifetime(sbx):
    done = sbx(
        "run",
        "--workspace",
        "none",
        "--preset",
        "locked",
        "--max-lifetime",
        "15s",
        "--",
        "sleep",
        "1000",
        check=False,
    )
    assert done.returncode in (125, 128 + signal.SIGTERM) and "maximum lifetime" in done.stderr, done.stderr
    wait_for(lambda: state(sbx) == "stopped")


@pytest.mark.slow
def test_the_death_of_the_file_server_stops_the_sandbox_and_is_told(sbx):
    sbx("create", "--workspace", "mount", "--preset", "locked")
    Process.noted(run_dir_of(sbx, "shop") / "share.pid").end()
    wait_for(lambda: state(sbx) == "stopped", timeout=200)
    assert "file server" in wait_for(lambda: listed(sbx, "shop")["reason"])


def test_a_temporary_sandboxs_machine_ends_with_its_command(sbx):
    flags = ["--rm", "-n", "passing", "--workspace", "none", "--preset", "locked"]
    with sbx.popen(
        "run", *flags, "--", "sh", "-c", "echo; sleep 1000", stdout=subprocess.PIPE, stdin=subprocess.DEVNULL
    ) as run:
        run.stdout.readline()
        run.kill()
    wait_for(lambda: state(sbx, "passing") == "stopped")


@pytest.mark.slow
def test_after_the_death_of_qemu_the_state_is_told_and_the_disk_is_whole(sbx):
    box = with_keeper(sbx)
    recall(box, "shop", "synced")
    box.sh("sync")
    qemu_of(box, "shop").end()
    assert state(box) == "stopped"
    wait_for(lambda: "its machine ended: QEMU was killed" in listed(box, "shop")["reason"])

    box.configure('[limits]\nboot_timeout = "0.2s"')
    done = box("start", check=False)
    assert (done.returncode, "did not come up" in done.stderr, "boot_timeout" in done.stderr) == (
        1,
        True,
        True,
    )
    assert state(box) == "stopped"

    box.configure("")
    assert box.sh("cat ~/word; cat /sys/fs/ext4/vda/errors_count").split() == ["synced", "0"]

    said = box.attempt("echo c >/proc/sysrq-trigger", user="root").stderr
    assert "the guest's kernel panicked: sysrq triggered crash" in said
    assert "Call Trace" in Path(re.search(r"kept as (\S+)", said)[1]).read_text()
