"""The client's side of the control socket. Every command imports this, so it stays light: no asyncio."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Self

from sbx import events
from sbx.channel import packets
from sbx.control import messages
from sbx.control.messages import ControlRequest, Reload, Reply
from sbx.errors import NotRunningError, SbxError
from sbx.state import paths, store
from sbx.state.sandbox import SandboxRecord

_CONNECT_TIMEOUT = 120


def socket_path(sandbox: SandboxRecord) -> Path:
    return sandbox.run_dir / "control.sock"


def lock_path(sandbox: SandboxRecord) -> Path:
    """A supervisor holds this for as long as it lives."""
    return sandbox.folder / "supervisor.lock"


def log_path(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "supervisor.log"


def not_running(sandbox: SandboxRecord) -> NotRunningError:
    return NotRunningError(f'sandbox "{sandbox.name}" is not running', "sbx start")


class Connection:
    """Carries one request and its reply. After `Exec` and `Attach` it goes on to carry the session."""

    def __init__(self, sandbox: SandboxRecord, timeout: float | None = None) -> None:
        self.sandbox = sandbox
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.settimeout(timeout)
            self.socket.connect(str(socket_path(sandbox)))
        except BaseException as error:
            self.socket.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise not_running(sandbox) from None
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def disconnect(self) -> None:
        """Safe from any thread. Unlike closing the socket, it wakes a thread that is waiting on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.disconnect()
        self.socket.close()

    def send(self, kind: int, payload: bytes = b"") -> None:
        # The next `receive` reports a failure, with the supervisor's own error if it sent one.
        with contextlib.suppress(OSError):
            self.socket.sendall(packets.encode(kind, payload), getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> tuple[int, bytes]:
        """The next packet. An error is raised, and a notice is also reported as an event."""
        kind, length = packets.parse_header(self._read_exactly(packets.HEADER.size))
        payload = self._read_exactly(length)
        if kind == packets.ERROR:
            raise messages.decode_error(payload)
        if kind == packets.NOTICE:
            events.notice(payload.decode(errors="replace"))
        return kind, payload

    def _read_exactly(self, count: int) -> bytes:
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
                    f"try again, unless `sbx ps` shows the program running; see {log_path(self.sandbox)}",
                )
            data += part
        return data

    def request(self, request: ControlRequest[Reply]) -> Reply:
        encoded = messages.encode_request(request)
        if len(encoded) > packets.MAX_LENGTH:
            raise messages.packet_too_large(request.op)
        self.send(packets.REQUEST, encoded)
        while True:
            kind, payload = self.receive()
            if kind == packets.RESULT:
                reply: Reply = messages.decode(payload, request.reply_type())
                return reply


def send(sandbox: SandboxRecord, request: ControlRequest[Reply], *, timeout: float | None = None) -> Reply:
    """Send a request to a running supervisor. Raises NotRunningError if there is none."""
    with Connection(sandbox, timeout) as connection:
        return connection.request(request)


def reload(sandbox: SandboxRecord) -> None:
    """Make stored changes take effect before returning. A sandbox that is down reads them as it starts."""
    with contextlib.suppress(NotRunningError):
        send(sandbox, Reload(), timeout=60)


def reload_all() -> None:
    """Reload every sandbox, even if one fails."""
    errors = []
    for sandbox in store.sandboxes() + store.stubs():
        try:
            reload(sandbox)
        except SbxError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def start_and_send(
    sandbox: SandboxRecord, request: ControlRequest[Reply], *, timeout: float | None = None
) -> Reply:
    """Like `send`, but starts a supervisor if there is none."""
    connection, reply = connect(sandbox, request, timeout=timeout)
    connection.close()
    return reply


def connect(
    sandbox: SandboxRecord, request: ControlRequest[Reply], *, timeout: float | None = None
) -> tuple[Connection, Reply]:
    """Like `start_and_send`, but leaves the connection open. The caller closes it."""
    deadline = time.monotonic() + (timeout or _CONNECT_TIMEOUT)
    while True:
        try:
            connection = Connection(sandbox, timeout)
            try:
                return connection, connection.request(request)
            except BaseException:
                connection.close()
                raise
        except NotRunningError:
            if time.monotonic() > deadline:
                raise SbxError(
                    f'the supervisor of "{sandbox.name}" holds its lock but cannot be reached',
                    "`sbx stop --force` ends it",
                ) from None
            if not _spawn(sandbox):
                time.sleep(0.02)


def warm_up(sandbox: SandboxRecord) -> None:
    """Start the supervisor ahead of its first call, so that its imports overlap the caller's work."""
    _spawn(sandbox)


def _spawn(sandbox: SandboxRecord) -> bool:
    """Take the lock, listen, and hand both to a new supervisor: callers queue while it starts."""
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
            listener.listen(socket.SOMAXCONN)
            handles = (lock, listener.fileno())
            program = "sbx.remote.link" if sandbox.host else "sbx.supervisor"
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", program, sandbox.id, *map(str, handles)],
                cwd=paths.empty_dir(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=handles,
                start_new_session=True,
            )
        threading.Thread(target=_reap, args=(supervisor,), name="sbx-reaper", daemon=True).start()
        return True
    finally:
        os.close(lock)


def _reap(supervisor: subprocess.Popen[bytes]) -> None:
    # A signal that is delivered to this thread would not interrupt the main one.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    supervisor.wait()
