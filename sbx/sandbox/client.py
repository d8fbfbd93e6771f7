"""Declaring and making calls to a supervisor. Every command imports this, so it stays light: no asyncio."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar, cast

from sbx.base import events, paths
from sbx.base.errors import NotFoundError, NotRunningError, SbxError
from sbx.base.process import in_background
from sbx.channel import packets
from sbx.sandbox import store, wire
from sbx.sandbox.record import SandboxRecord, jail_pid
from sbx.sandbox.routing import register

_CONNECT_TIMEOUT = 120

P = ParamSpec("P")
T = TypeVar("T")
# What a call starts if it is not running. One that starts "nothing" raises NotRunningError instead.
Starts = Literal["nothing", "supervisor", "machine"]


def socket_path(sandbox: SandboxRecord) -> Path:
    return sandbox.run_dir / "control.sock"


def lock_path(sandbox: SandboxRecord) -> Path:
    """A supervisor holds this for as long as it lives."""
    return sandbox.folder / "supervisor.lock"


def log_path(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "supervisor.log"


def not_running(sandbox: SandboxRecord) -> NotRunningError:
    return NotRunningError(f'sandbox "{sandbox.name}" is not running', "sbx start")


class Closing:
    """It is closed at the end of a `with` block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None: ...


class Connection(Closing):
    """Carries one request and its reply. After some calls it goes on to carry a stream."""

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
        """The next packet. An error is raised, and an event is also emitted."""
        try:
            packet = wire.receive(self.socket)
        except TimeoutError:
            raise SbxError(
                f'the supervisor of "{self.sandbox.name}" does not answer', "`sbx stop --force` ends it"
            ) from None
        except (EOFError, ConnectionResetError):
            raise SbxError(
                f'the supervisor of "{self.sandbox.name}" went away',
                f"try again, unless `sbx ps` shows the program running; see {log_path(self.sandbox)}",
            ) from None
        return wire.report(*packet)

    def request(self, request: wire.Request) -> bytes:
        if len(encoded := wire.encode(request)) > packets.MAX_LENGTH:
            raise wire.too_large(request.op)
        self.send(packets.REQUEST, encoded)
        while (packet := self.receive())[0] != packets.RESULT:
            pass
        return packet[1]


class SupervisorCall(Generic[P, T]):
    """A function that runs on the supervisor of its first argument, where a method that `answers` it does."""

    def __init__(self, name: str, function: Callable[..., T], starts: Starts, timeout: float | None) -> None:
        self.name, self.function, self.starts, self.timeout = name, function, starts, timeout

    def using(self, *, starts: Starts | None = None, timeout: float | None = None) -> Self:
        return type(self)(self.name, self.function, starts or self.starts, timeout or self.timeout)

    def request(self, *args: P.args, **options: P.kwargs) -> wire.Request:
        names = self.function.__code__.co_varnames[1 : len(args) + 1]
        return wire.Request(self.name, dict(zip(names, args, strict=True)) | options)

    def result(self, payload: bytes) -> T:
        return cast(T, wire.decode(payload, wire.types_of(self.function)["return"]))

    def open(self, sandbox: SandboxRecord, /, *args: P.args, **options: P.kwargs) -> tuple[Connection, T]:
        """Make the call, and leave its connection open. The caller closes it."""
        request = self.request(*args, **options)
        connection, payload = connect(sandbox, request, self.starts != "nothing", self.timeout)
        return connection, self.result(payload)

    def __call__(self, sandbox: SandboxRecord, /, *args: P.args, **options: P.kwargs) -> T:
        connection, result = self.open(sandbox, *args, **options)
        connection.close()
        return result


SUPERVISOR_CALLS: dict[str, SupervisorCall[Any, Any]] = {}


def on_supervisor(
    name: str, starts: Starts = "nothing", timeout: float | None = None
) -> Callable[[Callable[Concatenate[SandboxRecord, P], T]], SupervisorCall[P, T]]:
    """Declare a call by a function without a body. `name` is its name on the wire."""
    return lambda function: register(SUPERVISOR_CALLS, name, SupervisorCall(name, function, starts, timeout))


@on_supervisor("reload", "supervisor")
def apply_changes(sandbox: SandboxRecord) -> None:
    """Apply the stored rules, grants and settings."""


def reload(sandbox: SandboxRecord, timeout: float = 60) -> None:
    """Make stored changes take effect before returning, also in the tasks that inherit from it.

    A sandbox that is down reads them as it starts.
    """
    try:
        reload_each([sandbox], timeout)
    finally:
        reload_tasks(sandbox, timeout)


def reload_tasks(sandbox: SandboxRecord, timeout: float = 60, *, warn: bool = False) -> None:
    """Those that inherit from it."""
    from sbx.sandbox.following import followers, remote_followers

    for stub in (stubs := remote_followers(sandbox)):
        with contextlib.suppress(NotFoundError):
            warm_up(stub)  # its link delivers the change, even if that machine can be reached only later
    reload_each(followers(sandbox) + stubs, timeout, warn=warn)


def reload_all() -> None:
    reload_each(store.sandboxes() + store.stubs())


def reload_each(sandboxes: list[SandboxRecord], timeout: float = 60, *, warn: bool = False) -> None:
    """Reaches them all even if one fails. With `warn`, a failure is only a warning."""
    errors = []
    for sandbox in sandboxes:
        try:
            with contextlib.suppress(NotRunningError):
                apply_changes.using(starts="nothing", timeout=timeout)(sandbox)
        except SbxError as error:
            errors.append(error)
    for each in errors:
        if not warn:
            raise each
        events.warn(each)


def connect(
    sandbox: SandboxRecord, request: wire.Request, may_start: bool, timeout: float | None = None
) -> tuple[Connection, bytes]:
    """Send a request, if need be to a new supervisor. The caller closes the connection.

    A supervisor of another protocol leaves when it gets the request. Its machine must not stay unsupervised,
    so a new one is then started even without `may_start`.
    """
    deadline, has_left = time.monotonic() + (timeout or _CONNECT_TIMEOUT), False
    while True:
        connection = None
        try:
            connection = Connection(sandbox, timeout)
            try:
                return connection, connection.request(request)
            except BaseException:
                connection.close()
                raise
        except NotRunningError:
            if connection and not has_left and not socket_path(sandbox).exists():
                # It may hold its lock for longer than the call is allowed to take.
                deadline, has_left = time.monotonic() + _CONNECT_TIMEOUT, True
            if not (may_start or (has_left and jail_pid(sandbox.run_dir))):
                raise
            if time.monotonic() > deadline:
                raise SbxError(
                    f'the supervisor of "{sandbox.name}" holds its lock but cannot be reached',
                    "`sbx stop --force` ends it",
                ) from None
            if not warm_up(sandbox):
                time.sleep(0.02)


def warm_up(sandbox: SandboxRecord) -> bool:
    """Start the supervisor, unless one holds the lock. Returns whether it did.

    It is handed the lock and the listening socket, so callers queue, or work on, while it starts.
    """
    try:
        lock = os.fdopen(os.open(lock_path(sandbox), os.O_RDWR | os.O_CREAT, 0o600), "rb")
    except FileNotFoundError:
        raise store.removed(sandbox) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if not (sandbox.folder / "sandbox.json").exists():
            raise store.removed(sandbox)
        if len(os.fsencode(socket_path(sandbox))) > 107:
            paths.check_run_dir(sandbox.run_dir)
        paths.private(sandbox.run_dir)
        socket_path(sandbox).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, log_path(sandbox).open("ab") as log:
            listener.bind(str(socket_path(sandbox)))
            socket_path(sandbox).chmod(0o600)
            listener.listen(socket.SOMAXCONN)
            handles = (lock.fileno(), listener.fileno())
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
        in_background(supervisor.wait)
        return True
