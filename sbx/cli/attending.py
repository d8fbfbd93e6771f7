"""Joining this process's streams or terminal to a program in the guest."""

import contextlib
import os
import select
import signal
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from sbx import events
from sbx.channel import packets
from sbx.cli import output
from sbx.control import client, messages
from sbx.control.sessions import AttachedSession
from sbx.state.sandbox import Sandbox

if TYPE_CHECKING:
    from sbx.cli.terminal import Terminal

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


def terminal_variables() -> dict[str, str]:
    passed = {name: os.environ[name] for name in _TERMINAL_VARIABLES if name in os.environ}
    term = os.environ.get("TERM")
    return passed | {"TERM": term if term in _KNOWN_TERMINALS else "xterm-256color"}


def _terminal() -> "Terminal":
    from sbx.cli.terminal import Terminal
    from sbx.config.settings import load_settings

    return Terminal(load_settings().terminal)


def start_detached(sandbox: Sandbox, request: dict[str, Any]) -> str:
    """The program gets a terminal, so that there is a screen to attach to. Returns its id."""
    request = request | {"size": _terminal().size(), "detach": True}
    return client.start_and_send(sandbox, messages.Exec(**request)).id


def attend(sandbox: Sandbox, op: str, request: dict[str, Any], with_terminal: bool) -> Outcome:
    terminal = _terminal() if with_terminal else None
    size = terminal.size() if terminal else None
    kind = messages.Attach if op == "attach" else messages.Exec
    conversation = AttachedSession(sandbox, kind(**request, size=size))
    try:
        with conversation, events.listening(lambda event: output.notice(f"sbx: {event.text}")):
            if terminal:
                ending = _through_terminal(conversation, terminal, size)
            else:
                ending = _through_pipes(conversation, lasting=op == "attach")
    except _Leave as left:
        if terminal and not left.status:
            output.notice(f"\nDetached. The program keeps running: sbx attach -n {sandbox.name}")
        return Outcome(left.status, still_running=bool(terminal) or op == "attach")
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
    heeded = {
        number: handler for number, handler in handlers.items() if signal.getsignal(number) != signal.SIG_IGN
    }
    before = {number: signal.signal(number, handler) for number, handler in heeded.items()}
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


def _through_terminal(
    conversation: AttachedSession, terminal: "Terminal", size: tuple[int, int] | None
) -> messages.Exit:
    typed_by_hand = os.isatty(0)

    def resized(*_: object) -> None:
        conversation.resize(*terminal.size())

    def take(most: int) -> bytes | None:
        data = _read_input(most)
        if data is None or not typed_by_hand:
            return data
        if not data:
            raise _Leave(128 + signal.SIGHUP)  # the window was closed
        data, detach = terminal.typed(data)
        if detach:
            if data:
                conversation.send(packets.STDIN, data)
            raise _Leave(0)
        return data or None

    def show(kind: int, data: bytes) -> None:
        try:
            terminal.show(data, replay=kind == packets.REPLAY)
        except OSError:
            raise _Leave(128 + signal.SIGHUP) from None

    with _handling({signal.SIGWINCH: resized, **dict.fromkeys(_ENDING_SIGNALS, _leave)}), terminal:
        if terminal.size() != size:
            resized()
        return conversation.relay(0, take, show)


def _writer(handle: int) -> Callable[[bytes], None]:
    """Byte for byte, unless a terminal would obey what is written."""
    screen = None
    if os.isatty(handle):
        from sbx.cli.escapes import EscapeFilter
        from sbx.config.settings import load_settings

        screen = EscapeFilter(load_settings().terminal)

    def write(data: bytes) -> None:
        rest = memoryview(screen.feed(data) if screen else data)
        while rest:
            try:
                rest = rest[os.write(handle, rest) :]
            except BlockingIOError:
                select.select([], [handle], [])
            except BrokenPipeError:
                raise _Leave(128 + signal.SIGPIPE) from None

    return write


def _through_pipes(conversation: AttachedSession, lasting: bool) -> messages.Exit:
    to_stdout, to_stderr = _writer(1), _writer(2)
    caught: list[int] = []

    def interrupted(number: int, frame: FrameType | None) -> None:
        if caught or lasting:
            _leave(caught[0] if caught else number, frame)  # the guest kills what its client has left
        caught.append(number)
        conversation.signal(number)
        signal.alarm(_GRACE)

    def show(kind: int, data: bytes) -> None:
        (to_stderr if kind == packets.STDERR else to_stdout)(data)

    with _handling(dict.fromkeys((*_ENDING_SIGNALS, signal.SIGALRM), interrupted)):
        return conversation.relay(0, _read_input, show)
