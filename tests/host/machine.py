"""The test host, running. It can stay up between commands, since a boot takes minutes."""

import os
import shlex
import socket
import subprocess

from sbx.base.process import Process
from tests.host import container, disk, emulated
from tests.host.conditions import CONDITIONS
from tests.host.disk import FOLDER, KEY, USER
from tests.support.cli import wait_for

_PID, _PORT, _CONSOLE = FOLDER / "host.pid", FOLDER / "port", FOLDER / "console.log"
_WAY = FOLDER / "way"


def _ssh(*options):
    quiet = [
        "StrictHostKeyChecking=no",
        "UserKnownHostsFile=/dev/null",
        "LogLevel=ERROR",
        "IdentitiesOnly=yes",
    ]
    settings = [word for each in (*quiet, "ConnectTimeout=60") for word in ("-o", each)]
    where = ["-p", _PORT.read_text(), f"{USER}@127.0.0.1"]
    return ["ssh", "-F", "/dev/null", "-i", str(KEY), *settings, *options, *where]


def command(script, terminal=False):
    """The words that run a script in a login session of its own."""
    return [*_ssh(*(["-tt"] if terminal else [])), f"bash -lec {shlex.quote(script)}"]


def run(script, check=True, **how):
    how = how if "input" in how else {"stdin": subprocess.DEVNULL} | how
    return subprocess.run(command(script), check=check, **how)


def output(script):
    return run(script, stdout=subprocess.PIPE, text=True).stdout.strip()


def _boot_id():
    assert Process.noted(_PID), f"the test host has ended; its console is in {_CONSOLE}"
    ready = "systemctl is-system-running --wait >/dev/null || true; cat /proc/sys/kernel/random/boot_id"
    return run(ready, check=False, capture_output=True).stdout


def start(kind, kvm, as_container):
    """Boot a new copy of the `stock` or the `ready` disk."""
    stop()
    base = disk.ensure(kind)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    _PORT.write_text(str(port))
    words = (container if as_container else emulated).command(base, port, kvm)
    _WAY.write_text("container" if as_container else "emulated")
    with _CONSOLE.open("w") as log:
        host = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
    Process.of(host.pid).note(_PID)
    wait_for(_boot_id, timeout=900, every=3)


def _is_container():
    return _WAY.read_text() == "container"


def gateway():
    return (container if _is_container() else emulated).GATEWAY


def is_running():
    return Process.noted(_PID) is not None


def stop():
    if not (host := Process.noted(_PID)):
        return
    if _is_container():  # its processes are root's
        run("sudo systemctl poweroff --force", check=False, capture_output=True)
        wait_for(lambda: not host.alive())
    else:
        host.end()


def reboot():
    before = _boot_id()
    run("sudo systemctl reboot", check=False)
    wait_for(lambda: _boot_id() not in (b"", before), timeout=900, every=3)


def copy_checkout():
    keep = "! -name .venv"
    run(f"cd sbx; find . -mindepth 1 -maxdepth 1 {keep} -exec rm -rf {{}} +; tar -x", input=disk.checkout())


def impose(conditions):
    for name, script in CONDITIONS.items():
        if name in conditions:
            run(f"sudo sh -ec {shlex.quote(script)}")


def test(arguments):
    workers = [] if _is_container() else ["-n", "0"]  # the emulated host has one CPU
    pytest = f"cd sbx; SBX_SETUP_YES=1 scripts/test {shlex.join([*workers, *arguments])}"
    return subprocess.run(command(pytest, terminal=os.isatty(0))).returncode
