"""The test host, running. It can stay up between commands, since a boot takes minutes."""

import os
import shlex
import socket
import subprocess

from sbx.process import Process
from tests.host import disk
from tests.host.conditions import CONDITIONS
from tests.host.disk import FOLDER, KEY, USER
from tests.support.cli import wait_for

_PID, _PORT, _CONSOLE = FOLDER / "qemu.pid", FOLDER / "port", FOLDER / "console.log"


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


def start(kind, kvm):
    """Boot a new copy of the `stock` or the `ready` disk."""
    stop()
    base, copy = disk.ensure(kind), FOLDER / "copy.qcow2"
    subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", base, copy], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    _PORT.write_text(str(port))
    # The emulated CPU has AMD's virtualisation extensions, so the host has a /dev/kvm of its own. It gets one
    # CPU: with two, it has reset itself while it ran a guest. The log has the registers of any such reset.
    words = ["qemu-system-x86_64", "-machine", "q35", "-m", "8G"]
    words += ["-accel", "tcg,tb-size=1024", "-d", "cpu_reset"]
    words += ["-cpu", "max,erms=off,fsrm=off,la57=off" + ("" if kvm else ",svm=off")]
    words += ["-nodefaults", "-display", "none"]
    words += ["-kernel", FOLDER / "vmlinuz", "-initrd", FOLDER / "initrd.img", "-serial", f"file:{_CONSOLE}"]
    words += ["-append", "root=/dev/vda rw console=ttyS0 mitigations=off", "-device", "virtio-rng-pci"]
    words += ["-drive", f"file={copy},format=qcow2,if=virtio,cache=unsafe,discard=unmap"]
    words += ["-nic", f"user,model=virtio,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:22"]
    with (FOLDER / "qemu.log").open("w") as log:
        qemu = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    Process.of(qemu.pid).note(_PID)
    wait_for(_boot_id, timeout=900, every=3)


def is_running():
    return Process.noted(_PID) is not None


def stop():
    if qemu := Process.noted(_PID):
        qemu.end()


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
    """pytest, on one worker, since there is one CPU."""
    pytest = f"cd sbx; SBX_SETUP_YES=1 scripts/test -n 0 {shlex.join(arguments)}"
    return subprocess.run(command(pytest, terminal=os.isatty(0))).returncode
