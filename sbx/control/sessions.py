"""The client's side of a program in the guest: its input, output and exit."""

import contextlib
import functools
import io
import os
import select
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple, Self

from sbx.channel import packets
from sbx.control import client, messages
from sbx.control.messages import Attach, Exec, Exit
from sbx.errors import SbxError
from sbx.process import Completed
from sbx.state.sandbox import SandboxRecord

_CHUNK = 60 * 1024
_MAX_STDOUT, _MAX_STDERR = 64 << 20, 1 << 20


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


class AttachedSession:
    """Starts a program or attaches to one, waking the sandbox if need be.

    One thread reads the output and then leaves the `with` block. Any thread or signal handler may call the
    other methods meanwhile. Leaving early kills a program that `Exec` started without a terminal, and its
    children.
    """

    def __init__(self, sandbox: SandboxRecord, request: Exec | Attach) -> None:
        self._connection, reply = client.connect(sandbox, request)
        self.id, self.sandbox_name = reply.id, sandbox.name
        self.exit: Exit | None = None
        self._outgoing: deque[tuple[int, bytes]] = deque()
        self._sending = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
                    self.exit = messages.decode(payload, Exit)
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

    request = Exec(
        list(argv), cwd or sandbox.guest_root, user, dict(env or {}), timeout=timeout, inside=inside
    )
    request.label = helper and messages.HELPER + helper
    with AttachedSession(sandbox, request) as session:
        status = session.relay(Input.of(stdin), write).status
    return Completed(status, *map(bytes, kept.values()))
