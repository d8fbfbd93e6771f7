"""Looking at a sandbox from the host, and giving its guest something to remember."""

import contextlib
import json
import mmap
import os
from pathlib import Path

from sbx.base.process import Process
from sbx.vm import status

# It holds a word only in its memory, and a counter that goes on. Ask it with `recall`.
_KEEPER = r"""
mkfifo /run/lock/ask /run/lock/answer
word=first count=0
while read -r new </run/lock/ask; do
    word=${new:-$word} count=$((count + 1))
    echo "$word $count" >/run/lock/answer
done
"""
# Builds a base image from the guest's own static busybox.
BASE_IMAGE = """
mkdir -p /tmp/base/bin && cp /usr/bin/busybox /tmp/base/bin/
for tool in sh cat sleep httpd wget; do ln -sf busybox /tmp/base/bin/$tool; done
tar -C /tmp/base -c . | docker import - base >/dev/null
"""


def start_keeper(sbx, name):
    sbx("run", "-n", name, "-d", "--", "bash", "-c", _KEEPER)
    sbx.sh("until [ -p /run/lock/answer ]; do sleep 0.1; done; echo first >~/word", name)


def recall(sbx, name, new=""):
    """The words in memory and on the disk, and how often it has been asked. `new` replaces both."""
    script = (
        f"echo {new} >/run/lock/ask; cat /run/lock/answer; [ -z '{new}' ] || echo {new} >~/word; cat ~/word"
    )
    in_memory, count, on_disk = sbx.sh(script, name).split()
    return in_memory, on_disk, int(count)


def listed(sbx, name):
    return next((each for each in sbx.json("ls") if each["name"] == name), None)


def folder_of(sbx, name):
    return sbx.data / "sandboxes" / listed(sbx, name)["id"]


def run_dir_of(sbx, name):
    return sbx.top / "run" / listed(sbx, name)["id"]


def supervisor_of(sbx, name):
    return Process.noted(run_dir_of(sbx, name) / "supervisor.pid")


def qemu_of(sbx, name):
    return status.qemu_processes(run_dir_of(sbx, name))[1]


def peak_memory(pid):
    """In bytes. A process that has ended and is not yet reaped has none."""
    status = Path(f"/proc/{pid}/status").read_text()
    return next((int(line.split()[1]) << 10 for line in status.splitlines() if line.startswith("VmHWM")), 0)


def records(sbx, name, kind):
    found = map(json.loads, sbx("log", "-n", name, "--json").stdout.splitlines())
    return [each for each in found if each["kind"] == kind]


def processes_naming(text):
    """Those that have it in their arguments."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if os.fsencode(text) in (words := path.read_bytes()):
                found.append(words)
    return found


def holds(path, text):
    """Whether a large file, such as a snapshot's memory, has the text anywhere."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        return contents.find(text.encode()) >= 0
