"""A command that a program runs in a sandbox: its output, as it comes or all at once."""

import signal
import threading
from collections.abc import Iterator
from typing import IO, Literal, Self

import msgspec

from sbx.channel import packets
from sbx.config.units import show_size
from sbx.control.sessions import AttachedSession, Input
from sbx.errors import OutputLimitError, UsageError

# Of each of stdout and stderr.
OUTPUT_LIMIT = 16 << 20

Stdin = bytes | str | IO[bytes]


class Output(msgspec.Struct):
    stream: Literal["stdout", "stderr"]
    data: bytes


class ExecResult(msgspec.Struct):
    # 128+N after signal N, and 124 after a timeout.
    status: int
    stdout: bytes
    stderr: bytes
    reason: Literal["exit", "signal", "interrupted", "timeout", "out-of-memory"]

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def timed_out(self) -> bool:
        return self.reason == "timeout"

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")


class RunningCommand:
    """Iterate over it for the output. Closing it before its end kills it, and all that it started."""

    def __init__(self, session: AttachedSession, stdin: Stdin) -> None:
        self._session = session
        self._output = session.output(Input.of(stdin.encode() if isinstance(stdin, str) else stdin))
        self._reading = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Output]:
        return iter(self.read, None)

    def read(self) -> Output | None:
        """Wait for the next piece of output. None once the command has ended."""
        with self._reading:
            if (piece := next(self._output, None)) is None:
                self._session.close()
                return None
        return Output("stderr" if piece[0] == packets.STDERR else "stdout", piece[1])

    def wait(self, limit: int = OUTPUT_LIMIT) -> ExecResult:
        """The result, with the output that was not read yet. More than `limit` bytes kill the command."""
        kept = {"stdout": bytearray(), "stderr": bytearray()}
        for piece in self:
            kept[piece.stream] += piece.data
            if len(kept[piece.stream]) > limit:
                self.close()
                raise OutputLimitError(
                    f"the command wrote more than {show_size(limit)} to {piece.stream}, and was killed",
                    "raise `limit`, or read the output with `stream`",
                    bytes(kept[piece.stream][:limit]),
                )
        if (ended := self._session.exit) is None:
            raise UsageError("the command was closed before it ended", "call `wait` inside the `with` block")
        return ExecResult(ended.status, bytes(kept["stdout"]), bytes(kept["stderr"]), ended.reason)

    def send_signal(self, number: int = signal.SIGTERM) -> None:
        """To its process group. Any thread may call this."""
        self._session.signal(number)

    def close(self) -> None:
        """Any thread may call this."""
        self._session.disconnect()  # wakes a thread that is reading
        with self._reading:
            self._output = iter(())
            self._session.close()
