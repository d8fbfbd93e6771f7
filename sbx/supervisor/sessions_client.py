"""The CLI's side of a program in the guest: its input, output and end."""

import io
import json
import os
import select
import struct
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from sbx.channel import packets
from sbx.errors import SbxError
from sbx.process import Completed
from sbx.state.sandbox import Sandbox
from sbx.supervisor import client
from sbx.supervisor.client import Connection

_CHUNK = 60 * 1024
_MOST_KEPT = 64 << 20


class Conversation:
    def __init__(self, connection: Connection, notice: client.Notice | None) -> None:
        self._notice = notice or (lambda _: None)
        self._connection = connection
        self._outgoing: deque[tuple[int, bytes]] = deque()
        self._sending = False

    def send(self, kind: int, payload: bytes = b"") -> None:
        """Safe in a signal handler, which may have interrupted another send."""
        self._outgoing.append((kind, payload))
        while self._outgoing and not self._sending:
            self._sending = True
            try:
                self._connection.send(*self._outgoing.popleft())
            finally:
                self._sending = False

    def carry(
        self, handle: int | None, take: Callable[[int], bytes | None], show: Callable[[int, bytes], None]
    ) -> dict[str, Any]:
        """Until the program ends.

        `take` gives up to so many bytes of input, b"" at its end, or None for nothing yet. It is called when
        `handle` is readable, or whenever there is room if there is no handle.
        """
        room, ended, control = packets.INPUT_WINDOW, False, self._connection.socket.fileno()
        while True:
            wanted = room > 0 and not ended
            watched = select.poll()
            for each in (control, *([handle] if wanted and handle is not None else [])):
                watched.register(each, select.POLLIN)
            ready = dict(watched.poll(0 if wanted and handle is None else None))
            if (
                wanted
                and (handle is None or handle in ready)
                and (data := take(min(room, _CHUNK))) is not None
            ):
                self.send(packets.STDIN, data)
                room, ended = room - len(data), not data
            if control in ready:
                kind, payload = self._connection.receive()
                if kind == packets.EXIT:
                    return dict(json.loads(payload))
                if kind == packets.NOTICE:
                    self._notice(payload.decode(errors="replace"))
                elif kind != packets.TAKEN:
                    show(kind, payload)
                elif len(payload) == 4:
                    room = min(room + struct.unpack("!I", payload)[0], packets.INPUT_WINDOW)


def run_in_guest(
    sandbox: Sandbox,
    argv: Sequence[str],
    *,
    user: str = "agent",
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes | IO[bytes] = b"",
    stdout: IO[bytes] | None = None,
    timeout: float | None = None,
    notice: client.Notice | None = None,
) -> Completed:
    """Wakes the sandbox. Output that goes to no file is kept, up to a limit."""
    source = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
    kept = {packets.STDOUT: bytearray(), packets.STDERR: bytearray()}
    try:
        # A pipe must not be read before it has something, or the program's output would wait for it.
        handle = None if source.seekable() else source.fileno()
    except (OSError, AttributeError):
        handle = None

    def take(most: int) -> bytes:
        return source.read(most) if handle is None else os.read(handle, most)

    def show(kind: int, data: bytes) -> None:
        if kind == packets.STDOUT and stdout is not None:
            stdout.write(data)
            stdout.flush()
        elif kind == packets.STDOUT and len(kept[kind]) > _MOST_KEPT:
            raise SbxError(f"`{argv[0]}` printed more than sbx can hold", "make it print less")
        elif kind in kept:
            kept[kind] += data
            del kept[packets.STDERR][: -(1 << 20)]

    request = {"argv": list(argv), "user": user, "cwd": cwd or sandbox.guest_root, "env": dict(env or {})}
    connection, _ = client.engage(sandbox, "exec", request | {"timeout": timeout}, notice)
    with connection:
        ending = Conversation(connection, notice).carry(handle, take, show)
    return Completed(ending["status"], *map(bytes, kept.values()))
