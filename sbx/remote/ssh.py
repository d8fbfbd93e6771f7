"""Reaching `sbx serve` with the user's own ssh, and so with their settings, keys and known hosts."""

import contextlib
import re
import shutil
import signal
import socket
import subprocess
import tempfile

from sbx.errors import SbxError, UnreachableError
from sbx.remote.calling import Server, lost
from sbx.remote.connection import Connection, in_background
from sbx.secrets.store import trusted_path
from sbx.state import paths, remotes
from sbx.text import one_line

_OPTIONS = {
    # The other machine gets nothing of this one's, whatever ~/.ssh/config gives to a login.
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
    "RemoteCommand": "none",
    # One login serves the commands that follow it, and the background process that cannot ask for one.
    "ControlMaster": "auto",
    "ControlPersist": "60",
    "ServerAliveInterval": "10",
    "ConnectTimeout": "20",
}


def _command(address: str) -> list[str]:
    parts = re.fullmatch(remotes.SSH, address, re.ASCII)
    assert parts
    # The one that the user's shell runs, which may be newer than the system's or a company's own.
    if not (ssh := shutil.which("ssh", path=trusted_path())):
        raise SbxError("ssh is not installed", "install OpenSSH's client")
    words = [ssh, "-T", "-e", "none"]
    control = str(paths.runtime_dir()).replace("%", "%%")
    for key, value in (_OPTIONS | {"ControlPath": f'"{control}/ssh-%C"'}).items():
        words += ["-o", f"{key}={value}"]
    words += ["-l", parts["user"]] if parts["user"] else []
    words += ["-p", parts["port"]] if parts["port"] else []
    program = re.sub("^/~/", "./", parts["program"] or "sbx")
    # pipx and uv install into a folder that only a login shell has on its PATH.
    script = f"""sh -c 'PATH="$PATH:$HOME/.local/bin" exec {program} serve --stdio'"""
    return [*words, "--", parts["host"].strip("[]"), script]


def connect(address: str) -> Server:
    ours, theirs = socket.socketpair()
    said = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the connection)
    # ssh stays in the terminal's process group to ask its questions, but Ctrl-C must leave time to clean up.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with theirs:
            pipe = theirs.fileno()
            child = subprocess.Popen(_command(address), stdin=pipe, stdout=pipe, stderr=said, cwd="/")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    connection = Connection(ours)

    def end_with_connection() -> None:
        connection.ended.wait()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(1)
        child.terminate()
        child.wait()

    def explain() -> UnreachableError:
        if connection.was_answered:
            return lost(address)
        ending.join(3)
        said.seek(0)
        words = one_line(" ".join(said.read()[-2000:].decode(errors="replace").splitlines()[-3:]))
        if child.returncode == 255:
            return UnreachableError(f"{address} cannot be reached: {words}", "check that `ssh` gets there")
        return UnreachableError(
            f"`sbx serve` did not start on {address}: {words or 'no message'}",
            "install this version of sbx there, or give its path, as in ssh://HOST/~/sbx/scripts/sbx",
        )

    ending = in_background(end_with_connection)
    server = Server(address, connection, explain)
    try:
        server.check_version()
    except BaseException:
        child.terminate()
        raise
    return server
