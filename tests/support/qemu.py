"""Bringing faults on QEMU from outside: a wrapper in the place of sbx's own, and a second monitor."""

import contextlib
import json
import shutil
import socket
from pathlib import Path

from sbx.base import distro, files
from sbx.vm import host, status
from tests.support.cli import CACHE, using

# It adds a monitor and a watchdog that stops the CPUs, and has any refused write stop them as ENOSPC does.
_WRAPPER = r"""#!/bin/bash
[ -n "$SBX_JAIL" ] || exec %(qemu)s "$@"
set -- "${@//'"werror":"enospc"'/'"werror":"stop"'}" -device ib700 -action watchdog=pause \
    -qmp "unix:$(dirname "$SBX_JAIL")/v/lib/qemu/test.sock,server=on,wait=off"
. "$0.plan"
exec /bin/sh "$SBX_JAIL" "$@"
"""
# Plans. With this one, a restored guest runs, but is cut off from its channel.
DEAF_WHEN_RESTORED = """[[ $* != *-incoming* ]] ||
set -- -chardev null,id=deaf "${@//'"chardev":"charchannel1"'/'"chardev":"deaf"'}"
"""
# QEMU refuses to migrate a machine that has this kind of disk.
UNSAVABLE = """disk=$(dirname "$SBX_JAIL")/v/lib/qemu/unsavable
qemu-img create -q -f vdi "$disk" 1M
set -- "$@" -blockdev "driver=vdi,node-name=unsavable,file.driver=file,file.filename=$disk"
"""
# QEMU lacks a device that the saved state has.
REFUSING = """set -- "${@/#ib700/pvpanic}" """


class WrappedQemu:
    """Gives `sbx` a cache of its own, with the shared images and links to the shared templates' files."""

    def __init__(self, sbx):
        self._sbx = sbx
        cache = sbx.top / "cache" / "sbx"
        self.templates = cache / "templates"
        self.templates.mkdir(parents=True)
        (CACHE / "sbx/images").mkdir(parents=True, exist_ok=True)
        (cache / "images").symlink_to(CACHE / "sbx/images")
        for template in CACHE.glob("sbx/templates/[!.]*"):
            shutil.copytree(template, self.templates / template.name, copy_function=files.share)
        sbx.env["XDG_CACHE_HOME"] = str(cache.parent)
        with using(sbx):
            wrapper = host.qemu_cache() / "emulator"
            wrapper.write_text(_WRAPPER % {"qemu": distro.program("qemu-system-x86_64")})
        wrapper.chmod(0o700)
        self._plan = Path(f"{wrapper}.plan")
        self.plan("")

    def plan(self, script):
        """Shell code that changes the arguments of each QEMU from now on."""
        self._plan.write_text(script)

    def running(self):
        """The run folder of a machine whose CPUs run, if there is one."""
        for run_dir in (self._sbx.top / "run").glob("*"):
            with contextlib.suppress(OSError, StopIteration):
                if ask(run_dir, "query-status")["running"]:
                    return run_dir
        return None


def ask(run_dir, command, **arguments):
    with socket.socket(socket.AF_UNIX) as monitor:
        monitor.settimeout(60)
        monitor.connect(str(status.state_dir(run_dir) / "test.sock"))
        for request in ({"execute": "qmp_capabilities"}, {"execute": command, "arguments": arguments}):
            monitor.sendall(json.dumps(request).encode())
        with monitor.makefile() as lines:
            replies = (each for each in map(json.loads, lines) if each.keys() & {"return", "error"})
            next(replies)
            return next(replies)["return"]


KVM_REPORT = """\
KVM internal error. Suberror: 1
extra data[0]: 0x0000000000000001
emulation failure
RAX=0000000000000000 RBX=ffffffff82a1a940 RCX=0000000000000001 RDX=0000000000000000
R8 =0000000000000000 R9 =0000000000000000 R10=0000000000000000 R11=0000000000000000
GDT=     fffffe0000001000 0000007f
Code=90 90 <0f> 0b
"""


def stop_as_kvm_does(run_dir):
    """QEMU's log gets a report, and its CPUs stop while it lives on. Under TCG only a watchdog does that."""
    with status.qemu_log(run_dir).open("a") as log:
        log.write(KVM_REPORT)
    with contextlib.suppress(StopIteration, ConnectionError):  # sbx may end QEMU before it has answered
        ask(run_dir, "human-monitor-command", **{"command-line": "o /b 0x443 15"})
