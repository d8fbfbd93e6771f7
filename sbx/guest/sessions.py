"""The programs that the host has started, and the operations on them."""

import asyncio
import base64
import contextlib
import fcntl
import os
import re
import signal
import struct
import termios
import time
from typing import Any

from sbx.channel import frames, packets
from sbx.channel.mux import Stream, in_background
from sbx.guest import spawn
from sbx.guest.link import answer, operation
from sbx.guest.spawn import ControlGroup, Launch

# Programs set these once, at their start, so they must outlive the output that set them.
_MODE_SET = re.compile(rb"\x1b(?:\[\?([0-9;]{1,40})([hl])|\[([<>=])([0-9;]{0,8})u|\[>4(?:;[0-3]?)?m|[=>])")
_ALTERNATE_SCREENS = (b"47", b"1047", b"1049")
_MAX_MODES = 64
_CHUNK = 60 * 1024
# How long children that inherited the pipes may keep a finished command's output open in silence.
_LINGER = 1.0
_KEPT_ENDED = 20
_CLEAN_UP_TIMEOUT = 20
# Of a command line, in characters. The list of all programs has to fit in one packet.
_MAX_LISTED = 64 << 10
_TIOCGPTPEER = 0x5441
# Seconds without output after which a program counts as having drawn its screen, and the longest wait.
_QUIET, _MAX_DRAWING = 1.0, 5


class Replay:
    """A terminal's recent output, kept to redraw the screen for a client that attaches."""

    def __init__(self, size: int = 256 * 1024) -> None:
        self._size = size
        self._output = bytearray()
        self.total = 0
        # The modes that discarded output left set, in order.
        self._modes: dict[bytes, bytes] = {}
        self._keyboard: dict[bool, list[bytes]] = {False: [], True: []}

    def add(self, data: bytes) -> None:
        self._output += data
        self.total += len(data)
        if len(self._output) < 2 * self._size:
            return
        cut = len(self._output) - self._size
        # Never in the middle of a sequence: cut before a line feed or an escape if one is near.
        boundary = re.compile(rb"[\n\x1b]").search(self._output, cut, cut + self._size // 2)
        cut = boundary.start() if boundary else cut
        for match in _MODE_SET.finditer(bytes(self._output[:cut])):
            self._remember(match)
        del self._output[:cut]

    def since(self, start: int) -> bytes:
        return bytes(self._output[max(len(self._output) - (self.total - start), 0) :])

    def contents(self) -> bytes:
        modes = [*self._keyboard[False], *self._modes.values()]
        return b"".join(modes + (self._keyboard[True] if b"screen" in self._modes else [])) + self._output

    @property
    def wants_bracketed_paste(self) -> bool:
        modes = _MODE_SET.findall(self.contents())
        return [each[1] for each in modes if b"2004" in each[0].split(b";")][-1:] == [b"h"]

    def _remember(self, match: re.Match[bytes]) -> None:
        if match[1]:
            for number in match[1].split(b";"):
                key = b"screen" if number in _ALTERNATE_SCREENS else number
                self._modes.pop(key, None)
                if len(self._modes) < _MAX_MODES and (key != b"screen" or match[2] == b"h"):
                    self._modes[key] = b"\x1b[?" + number + match[2]
        elif match[3]:
            stack = self._keyboard[b"screen" in self._modes]
            if match[3] == b"<":
                del stack[-max(int(match[4].split(b";")[0] or 1), 1) :]
            else:
                stack.append(match[0])
                del stack[:-_MAX_MODES]
        else:
            self._modes[b"keypad" if len(match[0]) == 2 else b"other keys"] = match[0]


async def _ready(handle: int, writing: bool = False) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    (loop.add_writer if writing else loop.add_reader)(handle, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(handle)


class Program:
    """One running program and its client. Unless it is persistent, it is killed when its client leaves."""

    def __init__(
        self, ident: str, argv: list[str], user: str, label: str, launch: Launch, size: list[int] | None
    ) -> None:
        self.id = ident
        self.argv = argv
        self.user = user
        self.started = time.time()
        self.is_terminal = size is not None
        self.size = size
        self.persistent = self.is_terminal
        self.label = label
        self.client: Stream | None = None
        self.outcome: dict[str, Any] | None = None
        self.ended = asyncio.Event()
        self.group = ControlGroup(ident)
        self._reason = "exit"
        self.scrollback = Replay()
        self._moved = 0
        self._sending = 0
        self._writing = asyncio.Lock()
        self._input: int | None
        if size is not None:
            terminal, other_end, path = spawn.open_terminal(launch)
            self._input, self._outputs, theirs = os.dup(terminal), {terminal: packets.STDOUT}, [other_end]
            self.resize(*size)
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            self._input, self._outputs = stdin[1], {stdout[0]: packets.STDOUT, stderr[0]: packets.STDERR}
            theirs = [stdin[0], stdout[1], stderr[1]]
        try:
            self.pid = spawn.spawn(launch, self.group, path if size else theirs)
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
        self.group.release()
        unseen = [each for each in _sessions.values() if each.outcome and not each.client]
        for each in unseen[:-_KEPT_ENDED]:
            del _sessions[each.id]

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
            try:
                await self._write(data)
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

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            while data and self._input is not None:
                try:
                    data = data[os.write(self._input, data) :]
                except BlockingIOError:
                    await _ready(self._input, writing=True)

    async def await_drawn(self) -> None:
        seen, deadline = -1, time.monotonic() + _MAX_DRAWING
        while seen != self.scrollback.total and time.monotonic() < deadline:
            seen = self.scrollback.total
            await asyncio.sleep(_QUIET)

    def _has_unread_input(self) -> bool:
        if self._input is None:
            return False
        with open(fcntl.ioctl(self._input, _TIOCGPTPEER, os.O_NOCTTY | os.O_CLOEXEC), "rb", 0) as theirs:
            return any(fcntl.ioctl(theirs, termios.FIONREAD, bytes(4)))

    async def paste(self, text: str) -> None:
        """Agents take an Enter that follows closely on a paste for a part of it."""
        is_bracketed = self.scrollback.wants_bracketed_paste
        await self._write((f"\x1b[200~{text}\x1b[201~" if is_bracketed else " ".join(text.split())).encode())
        while self._has_unread_input() and not self.outcome:
            await asyncio.sleep(0.1)
        await self.await_drawn()
        if self.outcome:
            raise LookupError("the agent ended before it got the prompt")
        await self._write(b"\r")

    def close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None

    def resize(self, rows: int, columns: int) -> None:
        self.size = [rows, columns]
        if self._input is not None:
            fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def progress(self) -> dict[str, Any]:
        """Signs of work that its output does not give."""
        if self.outcome:
            return {}
        keys = self.is_terminal and self._input is not None and termios.tcgetattr(self._input)
        return {
            "reads_keys": not (keys and keys[3] & termios.ICANON),
            "cpu_seconds": self.group.usage()["cpu_seconds"],
            "uptime": time.clock_gettime(time.CLOCK_BOOTTIME),
            "latest_job": self._latest_job(),
        }

    def _latest_job(self) -> float:
        """When it began. A process group is one job, so a server's later children are no new ones."""
        began: dict[int, int] = {}
        for pid in map(int, (self.group.folder / "cgroup.procs").read_text().split()):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                group, start = int(fields[2]), int(fields[19])
                job = pid if group == self.pid else group
                began[job] = min(start, began.get(job, start))
        return max(began.values(), default=0) / os.sysconf("SC_CLK_TCK")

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


_sessions: dict[str, Program] = {}


async def _serve_client(session: Program, stream: Stream, replay: bool) -> None:
    try:
        await answer(stream, _describe(session))
        await session.serve_client(stream, replay)
    finally:
        if session.outcome:
            _sessions.pop(session.id, None)
            if session.outcome["reason"] == "interrupted" and not session.is_terminal:
                session.kill("interrupted")
        elif not session.persistent and stream.lost:
            session.persistent = True  # the channel went, not the user: a crash or a resume
        elif not session.persistent:
            _sessions.pop(session.id, None)
            if session.label.startswith("sbx:"):  # sbx's scripts remove their temporary files on SIGTERM
                in_background(session.end(signal.SIGTERM, _CLEAN_UP_TIMEOUT))
            else:
                session.kill("interrupted")


@operation("exec", streaming=True)
async def execute(
    stream: Stream,
    argv: list[str],
    user: str,
    cwd: str,
    env: dict[str, str],
    fallback_cwd: str | None = None,
    size: list[int] | None = None,
    detach: bool = False,
    label: str = "",
    id: str = "",
    inside: dict[str, Any] | None = None,
) -> None:
    """`inside` is what `container.prepare` wants, for a program in the project's container."""
    if fallback_cwd and not os.path.isdir(cwd):
        cwd = fallback_cwd if os.path.isdir(fallback_cwd) else "/"
    if inside:
        launch = await asyncio.to_thread(spawn.in_container, argv, user, cwd, env, inside)
    else:
        launch = spawn.in_guest(argv, user, cwd, env, label)
    session = Program(id or os.urandom(4).hex(), argv, user, label, launch, size)
    _sessions[session.id] = session
    in_background(session.run())
    if not detach:
        await _serve_client(session, stream, replay=False)
        return
    session.persistent = True
    if not session.is_terminal:
        session.close_input()
    await answer(stream, _describe(session))


def _find(ident: str) -> Program:
    if ident not in _sessions:
        raise LookupError(f"there is no program {ident}")
    return _sessions[ident]


@operation("keep")
async def keep(id: str) -> None:
    _find(id).persistent = True


@operation("await-input")
async def await_input(id: str, seconds: float) -> bool:
    """Whether it has turned on bracketed paste within that time."""
    session, deadline = _find(id), time.monotonic() + seconds
    while time.monotonic() < deadline and not session.outcome:
        if session.scrollback.wants_bracketed_paste:
            await session.await_drawn()
            return not session.outcome
        await asyncio.sleep(0.5)
    return False


@operation("paste")
async def paste(id: str, text: str) -> None:
    await _find(id).paste(text)


async def _redraw(session: Program, rows: int, columns: int) -> None:
    """Programs repaint when their size changes, and many ignore a signal that changes nothing."""
    session.resize(rows, columns - 1)
    await asyncio.sleep(0.2)
    session.resize(rows, columns)


@operation("attach", streaming=True)
async def attach(stream: Stream, id: str, size: list[int] | None = None) -> None:
    session = _find(id)
    if size and session.is_terminal:
        in_background(_redraw(session, *size))
    await _serve_client(session, stream, replay=True)


def _describe(session: Program) -> dict[str, Any]:
    return {
        "id": session.id,
        "label": session.label,
        "argv": session.argv if sum(map(len, session.argv)) <= _MAX_LISTED else [session.argv[0], "..."],
        "user": session.user,
        "started": session.started,
        "terminal": session.is_terminal,
        "attached": session.client is not None,
        "exit": session.outcome,
    }


@operation("sessions")
async def sessions() -> list[dict[str, Any]]:
    return [_describe(session) for session in _sessions.values()]


@operation("wait")
async def wait(id: str) -> dict[str, Any] | None:
    session = _find(id)
    await session.ended.wait()
    return session.outcome


@operation("kill")
async def kill(id: str, reason: str) -> None:
    if session := _sessions.get(id):
        session.kill(reason)


@operation("signal")
async def send_signal(id: str, number: int, grace: float | None) -> bool:
    session = _find(id)
    if grace is None:
        session.signal(number)
    else:
        await session.end(number, grace)
    return session.ended.is_set()


@operation("output")
async def output(id: str, start: int, wait: bool) -> dict[str, Any]:
    session = _find(id)
    kept = session.scrollback
    for _ in range(25 if wait else 0):
        if kept.total > start or session.outcome:
            break
        await asyncio.sleep(0.2)
    data = base64.b64encode(kept.since(start)).decode()
    return {"data": data, "end": kept.total, "ended": session.ended.is_set()}


@operation("glance")
async def glance(id: str, start: int, most: int) -> dict[str, Any]:
    session = _find(id)
    piece = await output(id, max(start, session.scrollback.total - most), wait=False)
    return piece | {"size": session.size} | session.progress()
