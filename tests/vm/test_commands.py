"""One sandbox, from `run` to `rm`."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.cli import LIKE_KVM, wait_for
from tests.support.machines import (
    BASE_IMAGE,
    folder_of,
    listed,
    processes_naming,
    qemu_of,
    records,
    run_dir_of,
)

COMPOSE = """
services:
  web:
    image: greeter
    command: [httpd, -f, -h, /site]
    stop_signal: SIGKILL
  client:
    image: base
    depends_on: [web]
    command: [sh, -c, "until wget -qO- http://web/greeting; do sleep 1; done"]
"""


@pytest.fixture(scope="module")
def box(module_sbx):
    # A comma, a quote and a space must stay data in XML, in arguments and in QEMU's options.
    module_sbx.project = module_sbx.top / "it's, a shop"
    module_sbx.project.mkdir()
    module_sbx.init_repository()
    runs = [
        module_sbx.popen(
            "run",
            "--",
            "cat",
            "/etc/machine-id",
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            stdin=subprocess.DEVNULL,
        )
        for _ in range(10)
    ]
    module_sbx.first_runs = [(*run.communicate(), run.returncode) for run in runs]
    return module_sbx


NAME = "it-s-a-shop"


def test_ten_runs_at_once_make_one_sandbox(box):
    assert [status for *_, status in box.first_runs] == [0] * 10, box.first_runs
    assert len({identity for identity, *_ in box.first_runs}) == 1
    assert sum(b"is ready" in said for _, said, _ in box.first_runs) == 1
    assert [(each["name"], each["state"], each["workspace"]) for each in box.json("ls")] == [
        (NAME, "running", "sync")
    ]


def test_emulation_is_announced(box):
    announced = any(b"software emulation" in said for _, said, _ in box.first_runs)
    assert announced == (box.json("inspect")["accel"] == "tcg")


def test_the_guest_has_its_user_its_tools_and_no_network_card(box):
    tools = "git gh pip node npm gcc make rg jq curl nano"
    assert box.sh(f"id -un; id -u; sudo id -u; locale charmap; type {tools} >/dev/null").split() == [
        *("agent", "1000", "0", "UTF-8")
    ]
    assert box.sh("find /sys/class/net/*/device -maxdepth 0 2>/dev/null | wc -l") == "0"


def test_commands_start_in_the_callers_subfolder(box):
    (box.project / "src").mkdir()
    assert box("exec", "pwd", cwd=box.project / "src").stdout == f"{box.project}/src\n"
    assert box("exec", "-w", "/etc", "-e", "A=b c", "sh", "-c", 'echo "$PWD $A"').stdout == "/etc b c\n"


def test_pipes_are_exact_and_separate(box):
    data = os.urandom(3_000_000)
    done = box("exec", "--", "sh", "-c", "cat; printf '\\377' >&2", input=data, text=False)
    assert (done.stdout, done.stderr) == (data, b"\xff")


@pytest.mark.parametrize(
    ("argv", "status"),
    [
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -TERM $$"], 143),
        (["/etc/passwd"], 126),
        (["no-such-program"], 127),
        (["-u", "nobody-here", "true"], 125),
        (["-w", "/nowhere", "true"], 125),
    ],
)
def test_the_status_is_the_commands(box, argv, status):
    assert box("exec", *argv, check=False).returncode == status


def is_running(box, marker):
    return box.attempt(f"pgrep -f '^sleep {marker}'").returncode == 0


def test_a_timeout_ends_the_command_and_its_children(box):
    done = box("exec", "--timeout", "3s", "--", "sh", "-c", "setsid sleep 1001 & sleep 1001", check=False)
    assert (done.returncode, "--timeout" in done.stderr) == (124, True)
    assert not is_running(box, 1001)
    assert "timeout" in [each["reason"] for each in records(box, NAME, "command-exit")]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_interrupting_a_command_ends_it_and_its_children(box, how):
    script = "setsid sleep 1002 & echo begun; exec sleep 1002"
    with box.popen(
        "exec", "--", "sh", "-c", script, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as command:
        command.stdout.readline()
        command.send_signal(how)
        assert command.wait() in (128 + how, -how)
    wait_for(lambda: not is_running(box, 1002))


def test_endless_output_waits_for_its_reader_and_ends_with_it(box):
    def written():
        return box.sh("grep wchar /proc/$(pgrep -x yes)/io").split()[1]

    with box.popen("exec", "yes", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as command:
        command.stdout.read(10)
        wait_for(lambda: written() == written())
        assert int(written()) < 10 << 20
        command.stdout.close()
        assert command.wait() == 141
    wait_for(lambda: box.attempt("pgrep -x yes").returncode)


def test_a_detached_program_is_listed_and_can_be_returned_to(box):
    ident = box(
        "run",
        "-d",
        "--",
        "sh",
        "-c",
        "echo waiting; read word; exit $word",
        b"\xff".decode(errors="surrogateescape"),
    ).stdout.strip()
    assert [(each["id"], each["state"]) for each in box.json("ps")] == [(ident, "detached")]
    done = box("attach", input="9\n", check=False)
    assert (done.returncode, "waiting" in done.stdout) == (9, True)
    assert box.json("ps") == []


def test_docker_builds_runs_and_composes(box):
    (box.project / "Dockerfile").write_text("FROM base\nWORKDIR /site\nRUN echo hello >greeting\n")
    (box.project / "compose.yaml").write_text(COMPOSE)
    box.sh(BASE_IMAGE + "docker build -q -t greeter .")
    assert box.sh("docker run --rm greeter cat greeting") == "hello"
    assert "client-1  | hello" in box.sh("docker compose -p shop up --exit-code-from client")


def test_a_remembered_version_is_the_programs_own_until_that_is_upgraded(box):
    real = box.sh("PATH=/usr/sbin:/usr/bin command -v runc")
    assert box.sh("runc --version") == box.sh("cat /var/cache/sbx/runc") == box.sh(f"{real} --version")
    upgrade = f"mv {real} /tmp/runc; echo 'echo newer' >{real}; chmod +x {real}"
    assert box.sh(f"{upgrade}; runc --version; mv /tmp/runc {real}", user="root") == "newer"


def test_qemu_has_no_network_and_no_file_but_its_own(box):
    qemu = f"/proc/{qemu_of(box, NAME).pid}"
    with open(f"{qemu}/net/dev") as devices, open(f"{qemu}/status") as status:
        assert [line.split(":")[0].strip() for line in devices if ":" in line] == ["lo"]
        assert {"Seccomp:\t2\n", "NoNewPrivs:\t1\n", "CapEff:\t0000000000000000\n"} <= set(status)
    assert not os.path.samefile(f"{qemu}/ns/pid", "/proc/self/ns/pid")
    folder, run_dir = folder_of(box, NAME), run_dir_of(box, NAME)
    assert os.path.exists(f"{qemu}/root{folder}/disks")
    for path in (box.project, box.home, folder / "sandbox.json", run_dir / "control.sock", "/etc/passwd"):
        assert os.path.exists(path) and not os.path.exists(f"{qemu}/root{path}")


def test_a_temporary_sandbox_leaves_the_projects_sandbox_alone(box):
    box.sh("touch ~/kept")
    done = box("run", "--rm", "--", "sh", "-c", "test ! -e ~/kept && touch made && exit 3", check=False)
    assert done.returncode == 3, done.stderr
    assert (box.project / "made").exists()
    assert [each["name"] for each in box.json("ls")] == [NAME]


@pytest.fixture(scope="module")
def resized(box):
    """The same sandbox, booted once more as the machine that KVM users get."""
    box.sh(f"{BASE_IMAGE}echo still here >~/note")
    box("stop")
    assert listed(box, NAME)["state"] == "stopped"
    box.env["PYTHONPATH"] = LIKE_KVM
    # Exactly 2G is the one size at which a microvm needs help to boot.
    box("resize", "--cpus", "4", "--memory", "2G", "--disk", "50G")
    box("start")


@pytest.mark.usefixtures("resized")
def test_a_file_survives_stop_and_a_new_size_comes_with_the_start(box):
    note, cpus, memory, disk, now = box.sh(
        "cat ~/note; nproc; free -m | awk '/Mem/ {print $2}'; df --output=size -BG / | tail -1; date +%s"
    ).splitlines()
    assert (note, cpus, disk.strip()) == ("still here", "4", "50G")
    assert 1900 < int(memory) < 2048
    assert abs(int(now) - time.time()) < 30
    assert box.sh("docker images -q base")


@pytest.mark.usefixtures("resized")
def test_the_machine_that_kvm_users_get_has_all_its_cpus_and_its_clock_after_a_suspend(box):
    assert "rtc=on" in Path(f"/proc/{qemu_of(box, NAME).pid}/cmdline").read_text()
    box.sh("echo kept >/dev/shm/word; ! grep -q mitigations=off /proc/cmdline")
    box("suspend")
    script = "for cpu in 0 1 2 3; do taskset -c $cpu cat /dev/shm/word; done; date +%s"
    earliest, (*words, now), latest = time.time(), box.sh(script).split(), time.time()
    assert words == ["kept"] * 4 and earliest - 2 < int(now) < latest + 2


def test_rm_leaves_no_process_socket_or_file(sbx):
    sbx.init_repository()
    sbx("create")
    ident = listed(sbx, "shop")["id"]
    assert processes_naming(ident)
    sbx("rm", "--force")
    assert processes_naming(ident) == processes_naming(f"{sbx.data}/images") == []
    assert list((sbx.data / "sandboxes").iterdir()) == []
    assert [path.name for path in (sbx.top / "run").iterdir()] == ["empty"]
