"""A host that is reached by ssh, and a call that is bound for it. A cluster is a subclass."""

import atexit
import contextlib
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sbx.base import paths
from sbx.base.errors import SbxError, UnreachableError
from sbx.base.process import in_background
from sbx.base.text import one_line
from sbx.config.options import Options
from sbx.policy import store as rules
from sbx.remote import inheritance, loans, served
from sbx.remote.connection import Connection, Server
from sbx.sandbox import remotes
from sbx.sandbox.routing import route_of
from sbx.secrets.store import trusted_path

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


def connect_by_ssh(address: str) -> Server:
    """With the user's own ssh, and so with their settings, keys and known hosts."""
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


# Takes a server, the options, the agents that it needs, and perhaps the one part of a trial to run.
Start = Callable[[Server, Options, list[str], tuple[str, int] | None], Any]


class Host:
    """One machine, reached by ssh."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._servers: dict[str, Server] = {}
        self._locks: dict[str, threading.Lock] = {}
        atexit.register(self.close)

    def close(self) -> None:
        for each in list(self._servers.values()):
            each.connection.close()

    def _connected(self, key: str, connect: Callable[[], Server]) -> Server:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._servers or self._servers[key].connection.closed:
                send_rules(server := connect())
                self._servers[key] = server
            return self._servers[key]

    def server(self, name: str | None, wake: bool = True) -> Server:
        """The one that has this sandbox. Without `wake`, NotRunningError is raised if none runs."""
        return self._connected("", lambda: connect_by_ssh(self.address))

    def servers(self) -> list[Server]:
        """All that run."""
        return [self.server(None)]

    def forward(self, call: "Call") -> Any:
        server = call.server()
        # It may start an attempt's machine, which then needs the trial's secrets.
        if route_of(call.function).via == "with_loans":
            server = loans.for_trial(server, call.target)
        return call.on(server)

    def attempt(self, trial: str | None, number: int) -> tuple[Server, str | None]:
        """The server that has it, and the trial's id there."""
        return self.server(None), trial

    def start_trial(self, wanted: "Wanted", agents: list[str], start: Start) -> Any:
        """`agents` has one name for each attempt."""
        return start(self.server(None), wanted.options, agents, None)

    @contextlib.contextmanager
    def placing(self, wanted: "Wanted") -> Iterator[tuple[Server, "Wanted"]]:
        """Where to make a sandbox, or where it is, and the name and options that it has there.

        A temporary one lives as long as the block.
        """
        yield self.server(wanted.name), wanted

    def placed(self, server: Server, name: str | None) -> None:
        """The sandbox exists now."""


def send_rules(server: Server) -> None:
    server.using(project=paths.empty_dir()).call(served.set_global_rules, rules.read(None))
    inheritance.send(server)


class Wanted(NamedTuple):
    name: str | None
    options: Options
    # The options with the user's settings and the project's.
    merged: Options
    project: Path
    # The handler's name: "ensure", "create" or "temporary".
    kind: str


class Call(NamedTuple):
    host: Host
    function: Callable[..., Any]
    # Only those that were given.
    arguments: dict[str, Any]

    @property
    def target(self) -> str | None:
        """The sandbox that it is about, by its first argument."""
        first = next(iter(self.arguments.values()), None)
        return first if isinstance(first, str) else getattr(first, "sandbox_id", getattr(first, "id", None))

    def server(self, wake: bool = True) -> Server:
        return self.host.server(self.target, wake)

    def changed(self, **arguments: Any) -> "Call":
        return self._replace(arguments=self.arguments | arguments)

    def on(self, server: Server) -> Any:
        return server.call(self.function, **self.arguments)

    def there(self) -> Any:
        return self.host.forward(self)

    def here(self) -> Any:
        return self.function(**self.arguments)
