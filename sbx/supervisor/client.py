"""The CLI's side of the control socket. Every command imports this, so it stays light: no asyncio."""

import contextlib
import fcntl
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sbx.channel import packets
from sbx.errors import SbxError
from sbx.state import paths, store
from sbx.state.sandbox import Sandbox

# Raised when an operation changes so that an older supervisor would get it wrong.
PROTOCOL = 2

Notice = Callable[[str], None]


class NotRunningError(SbxError):
    pass


def socket_path(sandbox: Sandbox) -> Path:
    return sandbox.run_dir / "control.sock"


def lock_path(sandbox: Sandbox) -> Path:
    """A supervisor holds this for as long as it lives."""
    return sandbox.folder / "supervisor.lock"


def owner_lock(sandbox: Sandbox) -> Path:
    """A command holds this while it sets a sandbox up, and for the whole life of a throwaway one."""
    return sandbox.folder / "owner.lock"


def log_path(sandbox: Sandbox) -> Path:
    return sandbox.folder / "supervisor.log"


class Connection:
    """One request. After its answer, some operations go on to use the socket as a stream."""

    def __init__(self, sandbox: Sandbox, timeout: float | None = None) -> None:
        self.sandbox = sandbox
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(timeout)
        try:
            self.socket.connect(str(socket_path(sandbox)))
        except (FileNotFoundError, ConnectionRefusedError):
            self.socket.close()
            raise NotRunningError(f'sandbox "{sandbox.name}" is not running', "sbx start") from None

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def send(self, kind: int, payload: bytes = b"") -> None:
        # What the supervisor said before it closed, or that it is gone, shows at the next `receive`.
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(packets.encode(kind, payload))

    def receive(self) -> tuple[int, bytes]:
        kind, length = packets.parse_header(self._exactly(packets.HEADER.size))
        payload = self._exactly(length)
        if kind == packets.ERROR:
            said = json.loads(payload)
            raise (NotRunningError if said.get("leaving") else SbxError)(said["message"], said["hint"])
        return kind, payload

    def _exactly(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            try:
                part = self.socket.recv(count - len(data))
            except ConnectionResetError:
                part = b""
            except TimeoutError:
                raise SbxError(
                    f'the supervisor of "{self.sandbox.name}" does not answer', "`sbx stop --force` ends it"
                ) from None
            if not part:
                raise SbxError(
                    f'the supervisor of "{self.sandbox.name}" went away',
                    f"try again; its log is {log_path(self.sandbox)}",
                )
            data += part
        return data

    def request(self, op: str, args: dict[str, Any], notice: Notice | None = None) -> Any:
        # Unlike msgspec, json carries file names that are not UTF-8.
        self.send(packets.REQUEST, json.dumps({"protocol": PROTOCOL, "op": op, "args": args}).encode())
        while True:
            kind, payload = self.receive()
            if kind == packets.RESULT:
                return json.loads(payload)
            if notice:
                notice(payload.decode(errors="replace"))


def call(
    sandbox: Sandbox, op: str, /, *, notice: Notice | None = None, timeout: float | None = None, **args: Any
) -> Any:
    """Call a supervisor that is already there. Raises NotRunningError otherwise."""
    with Connection(sandbox, timeout) as connection:
        return connection.request(op, args, notice)


def reload(sandbox: Sandbox) -> None:
    """Make stored changes take effect before returning. A sandbox that is down reads them as it starts."""
    try:
        call(sandbox, "reload", timeout=60)
    except NotRunningError:
        return


def reload_all() -> None:
    """Reach every sandbox, even if one fails."""
    errors = []
    for sandbox in store.sandboxes():
        try:
            reload(sandbox)
        except SbxError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def summon(sandbox: Sandbox, op: str, /, *, notice: Notice | None = None, **args: Any) -> Any:
    """Call the supervisor, starting one if there is none."""
    connection, answer = engage(sandbox, op, args, notice)
    with connection:
        return answer


def engage(
    sandbox: Sandbox,
    op: str,
    args: dict[str, Any],
    notice: Notice | None = None,
    timeout: float | None = None,
) -> tuple[Connection, Any]:
    """Like `summon`, for an operation that goes on using the connection."""
    deadline = time.monotonic() + (timeout or 120)
    while True:
        try:
            connection = Connection(sandbox, timeout)
            try:
                return connection, connection.request(op, args, notice)
            except BaseException:
                connection.socket.close()
                raise
        except NotRunningError:
            if time.monotonic() > deadline:
                raise SbxError(
                    f'the supervisor of "{sandbox.name}" holds its lock but cannot be reached',
                    "`sbx stop --force` ends it",
                ) from None
            if not _spawn(sandbox):
                time.sleep(0.02)


def warm_up(sandbox: Sandbox) -> None:
    """Start the supervisor ahead of its first call, so that its imports overlap the caller's work."""
    _spawn(sandbox)


def _spawn(sandbox: Sandbox) -> bool:
    """Take the lock, listen, and hand both to a new supervisor: callers queue while it starts."""
    import subprocess

    try:
        lock = os.open(lock_path(sandbox), os.O_RDWR | os.O_CREAT, 0o600)
    except FileNotFoundError:
        raise store.removed(sandbox) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if not (sandbox.folder / "sandbox.json").exists():
            raise store.removed(sandbox)
        if len(os.fsencode(socket_path(sandbox))) > 107:
            from sbx.vm.host import check_run_dir

            check_run_dir(sandbox.run_dir)
        paths.private(sandbox.run_dir)
        socket_path(sandbox).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, log_path(sandbox).open("ab") as log:
            listener.bind(str(socket_path(sandbox)))
            socket_path(sandbox).chmod(0o600)
            listener.listen(128)
            handles = (lock, listener.fileno())
            subprocess.Popen(
                [sys.executable, "-P", "-m", "sbx.supervisor", sandbox.id, *map(str, handles)],
                cwd=paths.empty_dir(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=handles,
                start_new_session=True,
            )
        return True
    finally:
        os.close(lock)
