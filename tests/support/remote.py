"""A second installation of sbx behind a real sshd on loopback, and a client that is as bare as a Mac."""

import contextlib
import getpass
import os
import shlex
import socket
import subprocess
import sys
import threading
from pathlib import Path

from tests.support.cli import wait_for

HOST = "ssh://box"

_LIKE_A_MAC = """
import os, select, signal, socket, sys

for name in ("libvirt", "libvirt_qemu", "uvloop", "jeepney", "secretstorage", "pysequoia"):
    sys.modules[name] = None
for module, names in {
    os: "O_PATH O_TMPFILE O_NOATIME pidfd_open sched_getaffinity fdatasync pipe2 memfd_create",
    signal: "pidfd_send_signal",
    socket: "SO_PEERCRED MSG_NOSIGNAL",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
os.process_cpu_count = os.cpu_count
"""


def without_linux(sbx):
    """Its commands then lack libvirt, and what of Python's own library only Linux has."""
    (folder := sbx.top / "bare").mkdir()
    (folder / "sitecustomize.py").write_text(_LIKE_A_MAC)
    sbx.env["PYTHONPATH"] += f":{folder}"


def python(sbx, script, **env):
    argv = [sys.executable, "-c", script]
    return subprocess.check_output(argv, cwd=sbx.project, env=sbx.env | env, text=True).strip()


class Wire:
    """A TCP relay on loopback whose connections can be cut."""

    def __init__(self, target):
        self._listener, self._target, self._open = socket.create_server(("127.0.0.1", 0)), target, []
        self.port, self.is_up = self._listener.getsockname()[1], True
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if not self.is_up:
                    near.close()
                    continue
                self._open += [near, far := socket.create_connection(("127.0.0.1", self._target))]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        """It stays down until `is_up` is set."""
        self.is_up = False
        while self._open:
            with self._open.pop() as each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def write_login(box):
    """Later connections get the variables that `box` has now."""
    folder = box.top / "sshd"
    variables = box.env | {"PATH": f"{folder}/bin:{box.env['PATH']}"}
    login = shlex.join(["env", "-i", *map("=".join, variables.items()), "sh", "-c"])
    (folder / "login").write_text(f'echo Welcome to the box\nexec {login} "$SSH_ORIGINAL_COMMAND"\n')


@contextlib.contextmanager
def serving(box, client):
    """Make `box` what `client` reaches as ssh://box. Yields the wire between them."""
    folder = box.top / "sshd"
    (folder / "bin").mkdir(parents=True)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "bin/sbx").write_text(f'#!/bin/sh\nexec {shlex.join(box.command)} "$@"\n')
    (folder / "bin/sbx").chmod(0o755)
    write_login(box)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"StrictModes no\nPidFile none\nUsePAM no\nForceCommand sh {folder}/login\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(["/usr/sbin/sshd", "-D", "-e", "-f", folder / "config"], stderr=log) as sshd,
        contextlib.closing(Wire(port)) as wire,
    ):
        try:
            wait_for(lambda: "listening" in (folder / "log").read_text())
            _configure(client, folder, wire.port)
            yield wire
        finally:
            sshd.terminate()


def _configure(client, folder, port):
    """ssh finds ~/.ssh by the account, not by HOME, so the client gets an ssh that is told its settings."""
    (folder / "known").write_text(f"box {(folder / 'host.pub').read_text()}")
    (folder / "client").write_text(
        f"Host box\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nHostKeyAlias box\n"
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known\n"
    )
    (own := client.top / "bin").mkdir()
    (own / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F {folder}/client "$@"\n')
    (own / "ssh").chmod(0o755)
    client.env |= {"PATH": f"{own}:{client.env['PATH']}", "SBX_HOST": HOST}
