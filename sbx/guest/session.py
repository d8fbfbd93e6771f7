"""One running program, with pipes or a terminal, and whoever is attached to it."""

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
import termios
import time
from typing import Any

from sbx.channel import frames, packets
from sbx.channel.mux import Stream
from sbx.guest.replay import Replay
from sbx.guest.spawn import ControlGroup, Launch, open_terminal, spawn

_CHUNK = 60 * 1024
# How long children that inherited the pipes may keep a finished command's output open in silence.
_LINGER = 1.0


async def _ready(handle: int, writing: bool = False) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    (loop.add_writer if writing else loop.add_reader)(handle, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(handle)


class Program:
    """A persistent program keeps running with no client attached.

    Any other is killed when its client leaves.
    """

    def __init__(
        self, ident: str, argv: list[str], user: str, launch: Launch, size: list[int] | None
    ) -> None:
        self.id = ident
        self.argv = argv
        self.user = user
        self.started = time.time()
        self.is_terminal = size is not None
        self.persistent = self.is_terminal
        self.label = ""
        self.client: Stream | None = None
        self.outcome: dict[str, Any] | None = None
        self.ended = asyncio.Event()
        self.group = ControlGroup(ident)
        self._reason = "exit"
        self.scrollback = Replay()
        self._moved = 0
        self._sending = 0
        self._input: int | None
        if size is not None:
            terminal, other_end, path = open_terminal(launch)
            self._input, self._outputs, theirs = os.dup(terminal), {terminal: packets.STDOUT}, [other_end]
            self.resize(*size)
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            self._input, self._outputs = stdin[1], {stdout[0]: packets.STDOUT, stderr[0]: packets.STDERR}
            theirs = [stdin[0], stdout[1], stderr[1]]
        try:
            self.pid = spawn(launch, self.group, path if size else theirs)
        except BaseException:
            for handle in (self._input, *self._outputs):
                os.close(handle)
            self.group.release()
            raise
        finally:
            for handle in theirs:
                os.close(handle)
        os.setpriority(os.PRIO_PROCESS, self.pid, 0)
        for handle in (self._input, *self._outputs):
            os.set_blocking(handle, False)

    async def run(self) -> None:
        """Forward the output until the program has ended and all of it is delivered."""
        pumps = [asyncio.create_task(self._pump(*output)) for output in self._outputs.items()]
        process = os.pidfd_open(self.pid)
        await _ready(process)
        os.close(process)
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        moved = -1
        while (moved != self._moved or self._sending) and not all(pump.done() for pump in pumps):
            moved = self._moved
            await asyncio.wait(pumps, timeout=_LINGER)
            if self.is_terminal and not self._sending:
                break
        status = 128 - code if code < 0 else code
        if self._reason == "exit" and status == 128 + signal.SIGKILL and self.group.ran_out_of_memory():
            self._reason = "out-of-memory"
        elif self._reason == "exit" and code < 0:
            self._reason = "signal"
        self.outcome = {"status": status, "reason": self._reason, **self.group.usage()}
        self.ended.set()
        if self.client is None:
            self.close_input()
        await asyncio.wait(pumps)  # what it left running may write on, unheard, rather than die of SIGPIPE

    async def _pump(self, handle: int, kind: int) -> None:
        try:
            while True:
                await _ready(handle)
                try:
                    data = os.read(handle, _CHUNK)
                except BlockingIOError:
                    continue
                except OSError:  # a terminal's way to say that it has ended
                    return
                if not data:
                    return
                self._moved += 1
                if self.persistent:
                    self.scrollback.add(data)
                if self.client and not self.outcome:
                    self._sending += 1
                    with contextlib.suppress(ConnectionError):
                        await self.client.write(packets.encode(kind, data))
                    self._sending -= 1
        finally:
            os.close(handle)

    async def serve_client(self, client: Stream, replay: bool) -> None:
        """Serve a client until the program ends, the client goes, or another client takes over."""
        if self.client:
            self.client.close()
        self.client = client
        listening = asyncio.create_task(self._listen(client))
        ending = asyncio.create_task(self.ended.wait())
        try:
            if replay:
                await client.write(packets.encode(packets.REPLAY, self.scrollback.contents()))
            await asyncio.wait((listening, ending), return_when=asyncio.FIRST_COMPLETED)
            if self.outcome:
                await client.write(packets.encode(packets.EXIT, frames.dump(self.outcome)))
        finally:
            listening.cancel()
            ending.cancel()
            await asyncio.wait((listening,))
            if self.client is client:
                self.client = None
                if not self.persistent or self.outcome:
                    self.close_input()

    async def _listen(self, client: Stream) -> None:
        pending: asyncio.Queue[bytes] = asyncio.Queue()
        feeding = asyncio.create_task(self._feed(pending, client))
        try:
            while True:
                kind, payload = await packets.read(client.read_exactly)
                if kind == packets.STDIN:
                    pending.put_nowait(payload)
                elif kind == packets.RESIZE and self.is_terminal:
                    self.resize(*struct.unpack("!HH", payload))
                elif kind == packets.SIGNAL:
                    self.signal(payload[0])
        except (EOFError, ConnectionError):
            pass
        finally:
            feeding.cancel()
            await asyncio.wait((feeding,))

    async def _feed(self, pending: asyncio.Queue[bytes], client: Stream) -> None:
        taken = 0
        while data := await pending.get():
            taken += len(data)
            while data and self._input is not None:
                try:
                    data = data[os.write(self._input, data) :]
                except BlockingIOError:
                    await _ready(self._input, writing=True)
                except OSError:
                    return  # the program closed its input; the client's window stays shut
            if taken >= packets.INPUT_WINDOW // 4:
                with contextlib.suppress(ConnectionError):
                    await client.write(packets.encode(packets.TAKEN, struct.pack("!I", taken)))
                taken = 0
        if not self.is_terminal:
            self.close_input()
        elif self._input is not None:
            with contextlib.suppress(OSError):
                os.write(self._input, b"\x04")

    def close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None

    def resize(self, rows: int, columns: int) -> None:
        if self._input is not None:
            fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            self.kill("interrupted")
        elif not self.outcome:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)
            self._reason = "interrupted"

    async def end(self, number: int, grace: float) -> None:
        """Give it that long to obey the signal, then kill it and all that it started."""
        self.signal(number)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ended.wait(), grace)
        self.kill("interrupted")
        await self.ended.wait()

    def kill(self, reason: str) -> None:
        self._reason = reason
        self.group.kill()
