"""Joining this process's streams or terminal to a program in the guest."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from sbx import api
from sbx.base.events import listening
from sbx.channel.packets import REPLAY, STDERR, STDIN
from sbx.cli import output
from sbx.programs.operations import Command, Size
from sbx.sandbox.sessions import AttachedSession, Exit, Input, SessionInfo

if TYPE_CHECKING:
    from sbx.cli.screen import Terminal

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# How long an interrupted program has to end by itself.
_GRACE = 5
_TERMINAL_VARIABLES = ("COLORTERM", "TERM_PROGRAM", "TERM_PROGRAM_VERSION", "NO_COLOR")
# Those that every image has a description of.
_KNOWN_TERMINALS = ("dumb", "linux", "screen", "screen-256color", "tmux", "tmux-256color", "vt100", "xterm")


class Outcome(NamedTuple):
    status: int
    still_running: bool = False


class _Leave(BaseException):
    def __init__(self, status: int) -> None:
        self.status = status


def on_terminal() -> bool:
    return all(os.isatty(handle) for handle in range(3))


def _for_terminal(command: Command) -> Command:
    passed = {name: os.environ[name] for name in _TERMINAL_VARIABLES if name in os.environ}
    term = os.environ.get("TERM")
    passed["TERM"] = term if term in _KNOWN_TERMINALS else "xterm-256color"
    return replace(command, env=passed | command.env)


def _terminal() -> "Terminal":
    from sbx.cli.screen import Terminal
    from sbx.config.settings import load_settings

    return Terminal(load_settings().terminal)


def start_detached(name: str | None, command: Command) -> str:
    """The program gets a terminal, so that there is a screen to attach to. Returns its id."""
    return api.programs.start_detached(name, _for_terminal(command), _terminal().size())


def run(name: str | None, command: Command, with_terminal: bool) -> Outcome:
    command = _for_terminal(command) if with_terminal else command
    return _relay(lambda size: api.programs.start(name, command, size), with_terminal, attaching=False)


def attach(name: str | None, program: SessionInfo) -> Outcome:
    return _relay(lambda size: api.programs.attach(name, program.id, size), program.terminal, attaching=True)


def _relay(connect: Callable[[Size], AttachedSession], with_terminal: bool, attaching: bool) -> Outcome:
    terminal = _terminal() if with_terminal else None
    size = terminal.size() if terminal else None
    session = connect(size)
    try:
        with session, listening(lambda event: output.notice(f"sbx: {event.text}")):
            ending = (
                _through_terminal(session, terminal, size) if terminal else _through_pipes(session, attaching)
            )
    except _Leave as left:
        if terminal and not left.status:
            output.notice(f"\nDetached. The program keeps running: sbx attach -n {session.sandbox_name}")
        return Outcome(left.status, still_running=bool(terminal) or attaching)
    if ending.reason == "timeout":
        output.notice("sbx: the command reached its --timeout, and was ended")
    elif ending.reason == "out-of-memory":
        output.notice(
            "sbx: the command was killed: the sandbox ran out of memory; `sbx resize --memory` adds more"
        )
    return Outcome(ending.status)


@contextlib.contextmanager
def _handling(handlers: dict[int, Callable[[int, FrameType | None], None]]) -> Iterator[None]:
    # One that is ignored, as under nohup, stays so.
    heeded = [number for number in handlers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handlers[number]) for number in heeded}
    try:
        yield
    finally:
        signal.alarm(0)
        for number, handler in before.items():
            signal.signal(number, handler)


def _leave(number: int, _: FrameType | None) -> None:
    raise _Leave(128 + number)


def _read_input(most: int) -> bytes | None:
    try:
        return os.read(0, most)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def _through_terminal(session: AttachedSession, terminal: "Terminal", size: Size) -> Exit:
    typed_by_hand = os.isatty(0)

    def resized(*_: object) -> None:
        session.resize(*terminal.size())

    def take(most: int) -> bytes | None:
        data = _read_input(most)
        if data is None or not typed_by_hand:
            return data
        if not data:
            raise _Leave(128 + signal.SIGHUP)  # the window was closed
        data, detach = terminal.watcher.feed(data)
        if detach:
            if data:
                session.send(STDIN, data)
            raise _Leave(0)
        return data or None

    def show(kind: int, data: bytes) -> None:
        try:
            terminal.show(data, replay=kind == REPLAY)
        except OSError:
            raise _Leave(128 + signal.SIGHUP) from None

    with _handling({signal.SIGWINCH: resized, **dict.fromkeys(_ENDING_SIGNALS, _leave)}), terminal:
        if terminal.size() != size:
            resized()
        return session.relay(Input(0, take), show)


def _writer(handle: int) -> Callable[[bytes], None]:
    """Byte for byte, unless a terminal would obey what is written."""
    screen = None
    if os.isatty(handle):
        from sbx.cli.screen import EscapeFilter
        from sbx.config.settings import load_settings

        screen = EscapeFilter(load_settings().terminal)

    def write(data: bytes) -> None:
        try:
            output.write_all(handle, screen.feed(data) if screen else data)
        except BrokenPipeError:
            raise _Leave(128 + signal.SIGPIPE) from None

    return write


def _through_pipes(session: AttachedSession, attaching: bool) -> Exit:
    to_stdout, to_stderr = _writer(1), _writer(2)
    caught: list[int] = []

    def interrupted(number: int, frame: FrameType | None) -> None:
        if caught or attaching:
            _leave(caught[0] if caught else number, frame)  # the guest kills what its client has left
        caught.append(number)
        session.signal(number)
        signal.alarm(_GRACE)

    def show(kind: int, data: bytes) -> None:
        (to_stderr if kind == STDERR else to_stdout)(data)

    with _handling(dict.fromkeys((*_ENDING_SIGNALS, signal.SIGALRM), interrupted)):
        return session.relay(Input(0, _read_input), show)
