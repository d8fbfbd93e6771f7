"""A sandbox's machine under plain QEMU: no libvirt, jail, supervisor, proxy, digest or CLI."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from sbx.supervisor.vm import GuestLink
from sbx.vm import disks, hypervisor
from sbx.vm.service import Guest
from tests.support.machines import folder_of, qemu_of, run_dir_of

_SOCKETS = {
    "charmonitor": "monitor",
    "charserial0": "console",
    "charchannel0": "data",
    "charchannel1": "sync",
}


class Recording:
    """The command line of a running sandbox's QEMU, and a snapshot of that sandbox."""

    def __init__(self, sbx, name):
        self.argv = Path(f"/proc/{qemu_of(sbx, name).pid}/cmdline").read_text().split("\0")[:-1]
        self.run_dir, self.disks = run_dir_of(sbx, name), folder_of(sbx, name) / "disks"
        # A restored machine was given only the kernel's header.
        self.argv[self.argv.index("-kernel") + 1] = str(folder_of(sbx, name) / "image/vmlinuz")
        self.initramfs = (self.run_dir / "initramfs").read_bytes()
        ident = sbx.json("snapshot", "-n", name)["id"]
        self.folder = folder_of(sbx, name) / "snapshots" / ident
        self.layers = json.loads((self.folder / "snapshot.json").read_text())["layers"]

    def command(self, scratch, ram, restore):
        """The top layer that QEMU had open is now the snapshot's, so a new one goes above it."""
        disks.link_all(self.layers, [self.folder], scratch)
        top = disks.new_layer(scratch, self.layers[-1])
        (scratch / "initramfs").write_bytes(self.initramfs)
        with (scratch / "blank").open("wb") as blank:
            blank.truncate(4 << 30)
        words = [
            self.argv[0],
            "-S",
            "-blockdev",
            json.dumps(_qcow2(scratch, [*self.layers, top]) | {"node-name": "root"}),
        ]
        rest = [
            word
            for word in self.argv[1:]
            if word not in ("-S", "-no-user-config", "-nodefaults", "-no-shutdown")
        ]
        for flag, value in zip(rest[::2], rest[1::2], strict=True):
            if flag in ("-sandbox", "-incoming") or "masterKey" in value or "qcow2" in value:
                continue
            if flag == "-chardev":
                ident = re.search(r"id=(\w+)", value)[1]
                value = f"socket,id={ident},path={scratch}/{_SOCKETS[ident]}.sock,server=on,wait=off"
            value = re.sub(r'"mem-path":"[^"]*"', f'"mem-path":"{ram}"', value)
            value = re.sub(
                r'"drive":"[^"]*","id":"virtio-disk0"', '"drive":"root","id":"virtio-disk0"', value
            )
            words += [flag, value.replace(str(self.run_dir), str(scratch))]
        return [*words, "-nodefaults", *(["-incoming", "defer"] if restore else [])]


def _qcow2(folder, layers):
    if not layers:
        return None
    file = {"driver": "file", "filename": str(folder / layers[-1])}
    return {"driver": "qcow2", "file": file, "backing": _qcow2(folder, layers[:-1])}


class _Monitor:
    def __init__(self, path):
        self._socket = socket.socket(socket.AF_UNIX)
        while self._socket.connect_ex(str(path)):
            time.sleep(0.002)
        self._lines = self._socket.makefile()
        self("qmp_capabilities")

    def __call__(self, name, **arguments):
        self._socket.sendall(json.dumps({"execute": name, "arguments": arguments}).encode())
        for reply in map(json.loads, self._lines):
            assert "error" not in reply, reply
            if "return" in reply:
                return reply["return"]
        raise ConnectionResetError


def _restore(monitor, saved, ram, scratch):
    with open(ram, "r+b", buffering=0) as file:
        devices = hypervisor.fill(file, saved)
    monitor("migrate-set-capabilities", capabilities=[{"capability": "x-ignore-shared", "state": True}])
    monitor("migrate-incoming", uri=f"unix:{scratch}/state.sock")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{scratch}/state.sock")
        connection.sendall(devices)
        while monitor("query-migrate").get("status") != "completed":
            time.sleep(0.002)


@contextlib.asynccontextmanager
async def machine(recording, restore=True, extra=()):
    """Yields the guest, and the time at which QEMU was started."""
    with (
        tempfile.TemporaryDirectory(dir=recording.disks.parents[3]) as folder,
        tempfile.NamedTemporaryFile(dir="/dev/shm") as ram,
    ):
        scratch = Path(folder)
        command = [*recording.command(scratch, ram.name, restore), *extra]
        began = time.perf_counter()
        with subprocess.Popen(command) as qemu:
            link = GuestLink(lambda stream, _: stream.abort(), lambda _: None)
            try:
                monitor = _Monitor(scratch / "monitor.sock")
                if restore:
                    _restore(monitor, recording.folder / "memory", ram.name, scratch)
                await link.connect(scratch)
                monitor("cont")
                await asyncio.wait_for(link.handshake(), 600)
                guest = Guest(link.mux)
                await guest.call("thaw")
                yield guest, began
            finally:
                link.close()
                qemu.kill()
