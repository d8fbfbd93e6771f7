"""Programs in the guest: the calls about them, and the client's side of their input, output and exit."""

import contextlib
import functools
import io
import os
import select
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Annotated, Literal, NamedTuple, Self

import msgspec

from sbx.base.errors import SbxError
from sbx.base.process import Completed
from sbx.channel import packets
from sbx.sandbox import wire
from sbx.sandbox.client import Closing, Connection, on_supervisor
from sbx.sandbox.record import SandboxRecord

# The exit status of a program that reached its timeout, as with timeout(1).
TIMED_OUT = 124
# Begins the label of a program that sbx runs for its own work. No agent's name can hold a colon.
HELPER = "sbx:"

_CHUNK = 60 * 1024
_MAX_STDOUT, _MAX_STDERR = 64 << 20, 1 << 20


class Exit(msgspec.Struct):
    """How a program ended, as reported by the guest."""

    status: Annotated[int, msgspec.Meta(ge=0, le=255)]
    reason: Literal["exit", "signal", "interrupted", "timeout", "out-of-memory"] = "exit"
    peak_memory: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)] = 0
    cpu_seconds: Annotated[float, msgspec.Meta(ge=0, lt=1e12)] = 0


class SessionInfo(msgspec.Struct):
    """A program that was started with `exec_program`, as reported by the guest."""

    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{8}\Z")]
    label: str
    argv: list[str]
    user: str
    started: float
    terminal: bool
    attached: bool
    exit: Exit | None


class OutputPiece(msgspec.Struct):
    """Part of what a program printed, as reported by the guest."""

    data: bytes
    # How much the program had printed up to the end of `data`.
    end: int
    ended: bool


class ExecSpec(msgspec.Struct, forbid_unknown_fields=True):
    argv: Annotated[list[str], msgspec.Meta(min_length=1)]
    cwd: str
    user: str = "agent"
    env: dict[str, str] = {}
    fallback_cwd: str | None = None  # used if `cwd` does not exist
    timeout: float | None = None
    counts_sleep: bool = True  # whether the timeout runs on while the host sleeps
    size: tuple[int, int] | None = None  # rows and columns of a terminal; None for pipes
    detach: bool = False
    label: str = ""
    is_run: bool = False  # started by `sbx run`
    inside: bool = False  # in the project's container, if there is one


@on_supervisor("exec", "machine")
def exec_program(sandbox: SandboxRecord, spec: ExecSpec) -> str:
    """Returns the program's id. The connection then carries its input and output."""


@on_supervisor("attach", "machine")
def attach_program(sandbox: SandboxRecord, ident: str, size: tuple[int, int] | None) -> str:
    """Like `exec_program`, for one that is running."""


@on_supervisor("sessions", "machine")
def list_programs(sandbox: SandboxRecord) -> list[SessionInfo]: ...


@on_supervisor("signal")
def signal_program(sandbox: SandboxRecord, ident: str, number: int, grace: float | None) -> bool:
    """Returns whether it has ended. With `grace`, all that it started is killed by that many seconds."""


@on_supervisor("output")
def read_output(sandbox: SandboxRecord, ident: str, start: int, wait: bool) -> OutputPiece:
    """What the guest has kept after the first `start` bytes. It may `wait` a few seconds for more."""


@on_supervisor("paste", "machine")
def paste_prompt(sandbox: SandboxRecord, ident: str, text: str, wait: bool) -> None:
    """Paste text that has no control character into an agent's terminal, and press Enter.

    With `wait`, that is done only once the agent has turned on bracketed paste.
    """


@on_supervisor("keep", timeout=30)
def keep_program(sandbox: SandboxRecord, ident: str) -> None:
    """Let a program run on without its client on another machine, whose connection is lost."""


class Input(NamedTuple):
    """A program's input. `read` is called when the guest has room and `fd`, if given, is readable."""

    fd: int | None
    # Returns up to that many bytes, b"" at the end, or None if there is nothing yet.
    read: Callable[[int], bytes | None]

    @classmethod
    def of(cls, data: bytes | IO[bytes]) -> Self:
        source = io.BytesIO(data) if isinstance(data, bytes) else data
        # A pipe must not be read before it has something, or the program's output would wait for it.
        with contextlib.suppress(OSError, AttributeError):
            if not source.seekable():
                return cls(source.fileno(), functools.partial(os.read, source.fileno()))
        return cls(None, source.read)


class AttachedSession(Closing):
    """The open connection of `exec_program` or `attach_program`.

    One thread reads the output and then leaves the `with` block. Any thread or signal handler may call the
    other methods meanwhile. Leaving early kills a program that was started without a terminal, and its
    children.
    """

    def __init__(self, connection: Connection, ident: str) -> None:
        self._connection, self.id, self.sandbox_name = connection, ident, connection.sandbox.name
        self.exit: Exit | None = None
        self._outgoing: deque[tuple[int, bytes]] = deque()
        self._sending = threading.Lock()

    def close(self) -> None:
        self._connection.close()

    def disconnect(self) -> None:
        """Leave the session now. `relay` then raises SbxError."""
        self._connection.disconnect()

    def signal(self, number: int) -> None:
        """Signal the program's process group. SIGKILL also reaches children that have left the group."""
        self.send(packets.SIGNAL, bytes([number]))

    def resize(self, rows: int, columns: int) -> None:
        self.send(packets.RESIZE, struct.pack("!HH", rows, columns))

    def send(self, kind: int, payload: bytes) -> None:
        # A signal handler cannot wait for the send that it interrupted, so the lock's holder sends for all.
        self._outgoing.append((kind, payload))
        while self._outgoing and self._sending.acquire(blocking=False):
            try:
                while self._outgoing:
                    self._connection.send(*self._outgoing.popleft())
            finally:
                self._sending.release()

    def relay(self, source: Input, write: Callable[[int, bytes], None]) -> Exit:
        """Carry input and output until the program exits. `write` gets what `output` yields."""
        for kind, data in self.output(source):
            write(kind, data)
        assert self.exit
        return self.exit

    def output(self, source: Input) -> Iterator[tuple[int, bytes]]:
        """Each piece of output with its kind: packets.STDOUT, STDERR or REPLAY. Sets `exit` at the end."""
        input_fd, read = source
        room, ended, control = packets.INPUT_WINDOW, False, self._connection.socket.fileno()
        while True:
            wanted = room > 0 and not ended
            poller = select.poll()
            poller.register(control, select.POLLIN)
            if wanted and input_fd is not None:
                poller.register(input_fd, select.POLLIN)
            ready = dict(poller.poll(0 if wanted and input_fd is None else None))
            readable = input_fd is None or input_fd in ready
            if wanted and readable and (data := read(min(room, _CHUNK))) is not None:
                self.send(packets.STDIN, data)
                room, ended = room - len(data), not data
            if control in ready:
                kind, payload = self._connection.receive()
                if kind == packets.EXIT:
                    self.exit = wire.decode(payload, Exit)
                    return
                if kind in (packets.STDOUT, packets.STDERR, packets.REPLAY):
                    yield kind, payload
                elif kind == packets.TAKEN and len(payload) == 4:
                    room = min(room + struct.unpack("!I", payload)[0], packets.INPUT_WINDOW)


def run_in_guest(
    sandbox: SandboxRecord,
    argv: Sequence[str],
    *,
    user: str = "agent",
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes | IO[bytes] = b"",
    stdout: IO[bytes] | None = None,
    timeout: float | None = None,
    helper: str = "",
    inside: bool = False,
    stderr: IO[bytes] | None = None,
) -> Completed:
    """Run a program to its end. Output that goes to no file is returned, up to a limit.

    `helper` names the job of a program that is sbx's own, and not the user's. With `inside`, it runs in
    the project's container, if there is one. `stderr` gets a copy of its errors.
    """
    kept = {packets.STDOUT: bytearray(), packets.STDERR: bytearray()}

    def write(kind: int, data: bytes) -> None:
        if kind == packets.STDERR and stderr is not None:
            stderr.write(data)
        if kind == packets.STDOUT and stdout is not None:
            stdout.write(data)
            stdout.flush()
        elif kind == packets.STDOUT and len(kept[kind]) > _MAX_STDOUT:
            raise SbxError(f"`{argv[0]}` printed more than sbx can hold", "make it print less")
        elif kind in kept:
            kept[kind] += data
            del kept[packets.STDERR][:-_MAX_STDERR]

    folder, label = cwd or sandbox.guest_root, helper and HELPER + helper
    spec = ExecSpec(list(argv), folder, user, dict(env or {}), timeout=timeout, label=label, inside=inside)
    spec.counts_sleep = not helper
    with AttachedSession(*exec_program.open(sandbox, spec)) as session:
        status = session.relay(Input.of(stdin), write).status
    return Completed(status, *map(bytes, kept.values()))
