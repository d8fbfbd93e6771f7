"""QEMU's confinement: bubblewrap gives it no network, and no file but the system's and its own sandbox's.

It is alone in its pid namespace and process group, so it can signal nobody. libvirt adds the seccomp filter.
"""

import os
import shlex
from pathlib import Path

from sbx import namespaces, process
from sbx.arch import Arch, native
from sbx.process import Process
from sbx.state import files
from sbx.vm import host
from sbx.vm.domain import Layout
from sbx.vm.records import Hardware
from sbx.vm.running import ram_dir, state_dir

_SYSTEM = (
    "/usr",
    "/bin",
    "/lib",
    "/lib64",
    "/etc/ld.so.cache",
    "/etc/alternatives",
    "/sys/devices/system/cpu",
)
# The file is opened and mounted read-only, so not even a compromised QEMU can change what other forks run on.
_BORROW_RAM = """\
for word; do
    case $word in *'"memory-backend-file"'*)
        word=${word%%'"share":true'*}'"share":false,"readonly":true,"rom":"off"'${word#*'"share":true'} ;;
    esac
    set -- "$@" "$word"; shift
done
"""


def emulator(arch: Arch) -> Path:
    """What libvirt runs. One file serves all sandboxes, so that libvirt probes it once for each QEMU."""
    script = host.qemu_cache() / ("emulator" if arch == native() else f"emulator-{arch.name}")
    if not script.exists():
        text = (
            '#!/bin/sh\n[ -z "$SBX_JAIL" ] || exec /bin/sh "$SBX_JAIL" "$@"\n'
            f'exec {shlex.quote(host.program(arch.qemu))} "$@"\n'
        )
        files.write_atomic(script, text.encode(), 0o700)
    return script


def write_script(hardware: Hardware, layout: Layout) -> None:
    run_dir = layout.run_dir
    words: list[str | Path] = [host.program("bwrap"), "--unshare-user", "--unshare-net", "--unshare-ipc"]
    words += ["--unshare-pid", "--as-pid-1", "--new-session"]
    words += ["--unshare-uts", "--cap-drop", "ALL", "--dev", "/dev"]
    for system in _SYSTEM:
        words += ["--ro-bind-try", system, system]
    if hardware.accel == "kvm":
        words += ["--dev-bind", "/dev/kvm", "/dev/kvm"]
    for path in (state_dir(run_dir), layout.layers[-1].parent):
        words += ["--bind", path, path]
    readable = [layout.kernel, layout.initramfs, layout.blank, *layout.layers[:-1], layout.slots_dir]
    for path in (*readable, *([run_dir / "share.sock"] if hardware.share else [])):
        words += ["--ro-bind", path, path]
    # The guest's RAM is a file here: it is never written to disk, and it goes when QEMU does.
    words += ["--tmpfs", ram_dir(run_dir)]
    words += ["--remount-ro", "/"]
    # bubblewrap stays as the parent, and is the process that libvirt knows.
    inside = [host.program("setpriv"), "--pdeathsig", "KILL", host.program(hardware.arch.qemu)]
    borrowed = f'--ro-bind {shlex.quote(str(layout.ram))} "$ram/{hardware.arch.ram}" ' if layout.ram else ""
    script = (
        f"echo $$ >{shlex.quote(str(run_dir / 'jail.pid'))}\n"
        # libvirt has just made a folder for the RAM, named after the domain's id.
        f"for ram in {shlex.quote(str(ram_dir(run_dir)))}/*; do :; done\n"
        f"{_BORROW_RAM if layout.ram else ''}"
        f'exec {shlex.join(map(str, words))} --dir "$ram" {borrowed}{shlex.join(inside)} "$@"\n'
    )
    layout.jail.write_bytes(os.fsencode(script))


def size_ram(hardware: Hardware, run_dir: Path, qemu: Process) -> None:
    """Fit the tmpfs to the guest's RAM, before the guest runs. Until then it holds half of the host's."""
    # With huge pages, the host's kernel would fill in again what the guest has given back.
    options = f"size={hardware.memory + (2 << 20)},huge=never"
    done = process.run(namespaces.helper("sbx.vm.remount", qemu.pid, ram_dir(run_dir), options), check=False)
    if done.returncode:
        raise process.failure("sizing the guest's memory", done.stderr, "`sbx doctor` checks this host")
