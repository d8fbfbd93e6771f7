"""The user's terminal, while a program in the guest has it.

`DetachWatcher` filters what is typed and `EscapeFilter` what is shown. Neither does any I/O.
"""

import codecs
import contextlib
import os
import re
import select
import signal
import subprocess
import termios
import tty
from typing import Any, Self

from sbx.cli.output import write_all
from sbx.config.settings import TerminalSettings, load_settings, parse_keys

_PASTE_START, _PASTE_END = b"\x1b[200~", b"\x1b[201~"
_TOKEN = re.compile(rb"\x1b\[[0-?]{0,64}[ -/]?[@-~]|.", re.DOTALL)
_UNFINISHED_KEY = re.compile(rb"\x1b(?:\[[0-?]{0,64})?\Z")
_KITTY = re.compile(rb"\x1b\[(\d+)(?::(\d*)(?::(\d+))?)?(?:;(\d*)(?::(\d))?(?:;[\d:]*)?)?u")
_MODIFY_OTHER_KEYS = re.compile(rb"\x1b\[27;(\d+);(\d+)~")
_SHIFT, _CTRL, _LOCKS = 1, 4, 64 | 128
_MODIFIER_KEYS = range(57441, 57455)

Key = tuple[str, bool]


def _meanings(token: bytes) -> set[Key] | None:
    """The keys that a token can stand for. None for a key's release, or a modifier alone."""
    if len(token) == 1:
        return {(chr(token[0] + 64).lower(), True) if token < b" " else (chr(token[0]), False)}
    if kitty := _KITTY.fullmatch(token):
        if kitty[5] == b"3" or int(kitty[1]) in _MODIFIER_KEYS:
            return None
        # The key, what it gives with Shift, and the key at its place on a US keyboard.
        modifiers = int(kitty[4] or 1) - 1
        codes = [kitty[2]] if modifiers & _SHIFT else [kitty[1], kitty[3]]
    elif other := _MODIFY_OTHER_KEYS.fullmatch(token):
        codes, modifiers = [other[2]], int(other[1]) - 1
    else:
        return set()
    modifiers &= ~(_LOCKS | _SHIFT)
    if modifiers not in (0, _CTRL):
        return set()
    return {(chr(int(code)), modifiers == _CTRL) for code in codes if code and int(code) < 128}


class DetachWatcher:
    """Finds the detach key in what the user types, however the terminal encodes it.

    It holds back only the first keys of a chord. Escape, above all, must reach the program at once.
    """

    def __init__(self, keys: str) -> None:
        self._keys = parse_keys(keys)
        self._matched = 0
        self._held = b""
        self._pasting = False
        # The start of a sequence that the last read cut short. It has been sent on already.
        self._seen = b""

    def feed(self, data: bytes) -> tuple[bytes, bool]:
        """What to send to the program, and whether the detach key came after it."""
        if not self._keys:
            return data, False
        text, sent = self._seen + data, len(self._seen)
        unfinished = _UNFINISHED_KEY.search(text, max(len(text) - 66, 0))
        end = unfinished.start() if unfinished else len(text)
        self._seen = text[end:]
        onward = bytearray()
        at = 0
        while at < end:
            if self._pasting:
                found = text.find(_PASTE_END, at)
                self._pasting = found < 0
                after = end if self._pasting else found + len(_PASTE_END)
                onward += text[max(at, sent) : after]
            else:
                match = _TOKEN.match(text, at)
                assert match
                after = match.end()
                self._pasting = match[0] == _PASTE_START
                onward += self._press(_meanings(match[0]), text[max(at, sent) : after])
                if self._matched == len(self._keys):
                    self._matched, self._held = 0, b""
                    return bytes(onward), True
            at = after
        if cut_short := text[max(end, sent) :]:
            onward += self._press(set(), cut_short)
        return bytes(onward), False

    def _press(self, meanings: set[Key] | None, raw: bytes) -> bytes:
        if meanings is None and not self._matched:
            return raw
        if meanings is None or self._keys[self._matched] in meanings:
            self._matched += meanings is not None
            self._held += raw
            return b""
        released, restarts = self._held, self._keys[0] in meanings
        self._matched, self._held = int(restarts), raw if restarts else b""
        return released if restarts else released + raw


_ALTERNATE_SCREENS = (47, 1047, 1049)
_MOUSE = (9, 1000, 1002, 1003, 1005, 1006, 1007, 1015, 1016)
# The private modes that a guest may set, each with whether it is on in a terminal at rest.
DEC_DEFAULTS = dict.fromkeys(
    (1, 4, 5, 6, 12, 45, 66, 69, 1004, 1048, 2004, 2026, 2027, 2031, 2048, *_ALTERNATE_SCREENS, *_MOUSE),
    False,
) | {7: True, 25: True}

_MODES = re.compile(r"\[\?([0-9;]+)([hl])")
_KEYBOARD = re.compile(r"\[([<>=])([0-9]*)[0-9;]*u")
_TITLE_STACK = re.compile(r"\[2([23])(?:;[0-9;]*)?t")
_MAX_DEPTH = 64
# A sequence, without its ESC, and what undoes it.
_UNDO = [
    (re.compile(pattern), undo)
    for pattern, undo in (
        (r"\[[0-9;]*[0-9][0-9;]*r", "\x1b7\x1b[r\x1b8"),
        (r"\[4h", "\x1b[4l"),
        (r"=", "\x1b>"),
        (r"[()][0A]|\x0e", "\x0f\x1b(B\x1b)B"),
        (r"\[[0-9]* q", "\x1b[0 q"),
        (r"\[1\"q", '\x1b[0"q'),
        (r"\[>4;[1-3]m", "\x1b[>4m"),
        (r"H|\[[0-9;]*g", "\x1b7\x1b[3g\r" + "\x1b[8C\x1bH" * 40 + "\x1b8"),
        (r"\]4;[^?]*", "\x1b]104\x1b\\"),
        (r"\]10;[^?]*", "\x1b]110\x1b\\"),
        (r"\]11;[^?]*", "\x1b]111\x1b\\"),
        (r"\]12;[^?]*", "\x1b]112\x1b\\"),
        (r"\]8;.*", "\x1b]8;;\x1b\\"),
        (r"\]9;4;.*", "\x1b]9;4;0\x1b\\"),
    )
]


class ScreenModes:
    """What a program has changed in the terminal, and the sequences that change it back."""

    def __init__(self) -> None:
        self._changed: set[int] = set()
        self._undo: dict[str, None] = {}
        self._alternate: int | None = None
        # The main and the alternate screen each have a stack of keyboard modes.
        self._keyboard_depth = [0, 0]
        self._keyboard_base_changed = [False, False]
        self._title_depth = 0

    def note(self, body: str) -> bool:
        """Record a sequence, less its ESC and terminator. False if it would undo the host's own state."""
        if modes := _MODES.fullmatch(body):
            for number in filter(None, modes[1].split(";")):
                self._set(int(number), modes[2] == "h")
        elif keyboard := _KEYBOARD.fullmatch(body):
            return self._keyboard(keyboard[1], int(keyboard[2] or 1))
        elif title := _TITLE_STACK.fullmatch(body):
            depth = self._title_depth + (1 if title[1] == "2" else -1)
            if not 0 <= depth <= _MAX_DEPTH:
                return False
            self._title_depth = depth
        else:
            self._undo.update((undo, None) for pattern, undo in _UNDO if pattern.fullmatch(body))
        return True

    def _set(self, mode: int, on: bool) -> None:
        if mode in _ALTERNATE_SCREENS:
            self._alternate = mode if on else None
        elif on == DEC_DEFAULTS.get(mode, False):
            self._changed.discard(mode)
        elif mode != 1048 and mode < 10000:
            self._changed.add(mode)

    def _keyboard(self, action: str, count: int) -> bool:
        screen = int(self._alternate is not None)
        depth = self._keyboard_depth[screen] + {">": 1, "<": -max(count, 1), "=": 0}[action]
        if depth > _MAX_DEPTH:
            return False
        if depth < 0 and self._keyboard_depth[screen] == 0 and not self._keyboard_base_changed[screen]:
            return False
        self._keyboard_depth[screen] = max(depth, 0)
        self._keyboard_base_changed[screen] |= action == "=" and depth == 0
        return True

    def _leave_keyboard(self, screen: int) -> str:
        depth = self._keyboard_depth[screen]
        base = "\x1b[=0u" if self._keyboard_base_changed[screen] else ""
        return f"\x1b[<{depth}u{base}" if depth else base

    def undo(self) -> bytes:
        steps = [f"\x1b[?{mode}{'h' if DEC_DEFAULTS.get(mode) else 'l'}" for mode in sorted(self._changed)]
        if self._alternate is not None:
            steps += [self._leave_keyboard(1), f"\x1b[?{self._alternate}l"]
        steps += [self._leave_keyboard(0), *self._undo, "\x1b[23;0t" * self._title_depth, "\x1b[0m"]
        return "".join(steps).encode()


MAX_STRING = 4 << 20

# Text, and the sequences that make up most output and leave nothing to undo but colours.
# No possessive quantifiers in this file: before Python 3.11.5 they also match part of a failed repetition.
_PLAIN = re.compile(r"(?:[^\x00-\x07\x0e-\x1f\x80-\x9f]+|\x1b\[[0-9;:]{0,128}[@A-MPSTXZ`abdefm])+")
_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]{0,128}[ -/]{0,2}[@-~]|[ -/]{1,2}[0-~]|[0-Z\\-~])")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,128})?[ -/]{0,2}")
_STRING_OPENERS = ("\x1b]", "\x1bP", "\x1b_", "\x1b^", "\x1bX", "\x1bk")
_STRING_END = re.compile("[\x07\x18\x1a\x1b]")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")

# The patterns below are for what follows the ESC.
_DRAWS = re.compile(
    r"[78DEHM=>c]|[()][0AB]"
    r"|\[(?:[0-9;]*[grsu]|\?[0-2]?[JK]|[0-9]* [@Aq]|[0-2]?\"q|!p|4[hl]|[0-9;]*\$[rtvxz]"
    r"|[<>][0-9]{0,5}u|=[0-9;]*u|>4(?:;[0-3]?)?m|>4n)"
)
# Nothing here makes the terminal repeat text of the guest's choosing, as a title report would.
_ASKS = re.compile(
    r"\[(?:[>=]?0?c|[56]n|\?(?:6|996)n|\??[0-9]{1,5}\$p|>0?q|\?u|\?4m|1[468]t)"
    r"|\](?:4(?:;[0-9]{1,3};\?)+|1[0-279];\?)|P\$q(?:m| q)"
)
_COLOUR = r"(?:#[0-9a-fA-F]{3,12}|rgb:[0-9a-fA-F/]{5,14})"
_DECORATES = re.compile(
    rf"\](?:4(?:;[0-9]{{1,3}};{_COLOUR})+|1[0-2];{_COLOUR}|104[0-9;]*|11[0-2];?"
    r"|133;[A-D](?:;[0-9]+)?|9;4;[0-4](?:;[0-9]*)?)"
)
_TITLE = re.compile(r"\][012];.{0,1024}|\[2[23](?:;[0-2]){0,2}t")
# Other schemes start programs on the host.
_LINK = re.compile(r"\]8;[\w=:.-]{0,256};(?:https?://[!-~]{1,4096})?", re.ASCII)
# OSC 9 followed by a number is a family of commands, one of which runs a program.
_NOTIFICATION = re.compile(r"\](?:9;(?![0-9]+(?:;|$))|777;notify;|99;).{0,4096}")
_COPY = re.compile(r"\]52;[cpqs0-7]*;[A-Za-z0-9+/=]*")
_PASTE = re.compile(r"\]52;[cpqs0-7]*;\?")
# Only pictures that come as data: kitty's other media name files on the host, and iTerm2 saves the rest.
_IMAGE = re.compile(
    r"P[0-9;]*q.*"
    r"|_G(?:(?:t=d|[a-su-zA-Z]=[\w-]+)(?:,|(?=;|$))){0,64}(?:;[A-Za-z0-9+/=]*)?"
    r"|\]1337;File=(?:(?!inline)\w+=[\w%+/=]*;){0,9}inline=1(?:;(?!inline)\w+=[\w%+/=]*){0,9}:[A-Za-z0-9+/=]*"
)


class EscapeFilter:
    """Decides what of a guest's output may reach the user's terminal.

    The result is valid UTF-8, and does not depend on how the input was split. An escape sequence is passed
    whole, and only if it is on a list, so no two scraps can join into one. Memory is bounded.
    """

    def __init__(self, settings: TerminalSettings) -> None:
        self.modes = ScreenModes()
        self._passthrough = settings.passthrough
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._string: list[str] | None = None
        self._string_length = 0
        # Replayed output draws the screen again, but must not ask, ring or copy a second time.
        lasting = {_DRAWS: True, _DECORATES: True, _TITLE: settings.title, _LINK: settings.links}
        live = lasting | {
            _ASKS: True,
            _NOTIFICATION: settings.notifications,
            _IMAGE: settings.images,
            _COPY: settings.clipboard != "off",
            _PASTE: settings.clipboard == "read-write",
        }
        self._lasting = [pattern for pattern, wanted in lasting.items() if wanted]
        self._live = [pattern for pattern, wanted in live.items() if wanted]

    def feed(self, data: bytes, replay: bool = False) -> bytes:
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        shown: list[str] = []
        at = 0
        while at < len(text):
            if self._string is not None:
                at = self._continue_string(self._string, text, at, shown, replay)
            elif plain := _PLAIN.match(text, at):
                shown.append(plain[0])
                at = plain.end()
            elif text[at] != "\x1b":
                shown.append(self._control(text[at], replay))
                at += 1
            elif text.startswith(_STRING_OPENERS, at):
                self._string, self._string_length = [text[at + 1]], 0
                at += 2
            elif sequence := _SEQUENCE.match(text, at):
                shown.append(self._judge(sequence[0][1:], "", replay))
                at = sequence.end()
            elif _UNFINISHED.fullmatch(text, at):
                self._unfinished = text[at:]
                break
            else:
                at += 1
        return "".join(shown).encode()

    def _control(self, character: str, replay: bool) -> str:
        """ENQ makes a terminal answer and CAN starts a ZMODEM transfer, so few controls are left."""
        if character in "\x0e\x0f":
            self.modes.note(character)
            return character
        if character == "\x07" or (self._passthrough and character < " "):
            return "" if replay else character
        return ""

    def _continue_string(self, parts: list[str], text: str, at: int, shown: list[str], replay: bool) -> int:
        found = _STRING_END.search(text, at)
        end = found.start() if found else len(text)
        self._string_length += end - at
        if end > at and self._string_length <= MAX_STRING:
            parts.append(text[at:end])
        ending = text[end : end + 2]
        if not found or ending == "\x1b":
            self._unfinished = ending
            return len(text)
        if self._passthrough and ending == "\x1b\x1b" and self._string_length < MAX_STRING:
            # How tmux quotes the sequence that it is asked to pass on.
            parts.append(ending)
            self._string_length += 2
            return end + 2
        if self._passthrough and ending[0] == "\x07" and parts[0] == "P" and self._string_length < MAX_STRING:
            parts.append("\x07")
            self._string_length += 1
            return end + 1
        self._string = None
        terminator = "\x07" if ending[0] == "\x07" else ending
        if terminator not in ("\x07", "\x1b\\"):
            return end
        if self._string_length <= MAX_STRING:
            # Only OSC ends at a bell; a terminal would take whatever follows any other string as part of it.
            shown.append(self._judge("".join(parts), terminator if parts[0] == "]" else "\x1b\\", replay))
        return end + len(terminator)

    def _judge(self, body: str, terminator: str, replay: bool) -> str:
        if self._passthrough and not replay:
            return f"\x1b{body}{terminator}" if self.modes.note(body) else ""
        if modes := _MODES.fullmatch(body):
            known = [number for number in modes[1].split(";") if number and int(number) in DEC_DEFAULTS]
            body = f"[?{';'.join(known)}{modes[2]}"
            allowed = bool(known)
        else:
            patterns = self._lasting if replay else self._live
            allowed = not _CONTROL.search(body) and any(pattern.fullmatch(body) for pattern in patterns)
        return f"\x1b{body}{terminator}" if allowed and self.modes.note(body) else ""


_SAVE_TITLE, _RESTORE_TITLE = b"\x1b[22;0t", b"\x1b[23;0t"


class Terminal:
    """Raw mode inside the `with` block; afterwards the terminal is as it was, whatever the guest did."""

    def __init__(self, settings: TerminalSettings, handles: tuple[int, int] = (0, 1)) -> None:
        self._input, self._output = handles
        self._filter = EscapeFilter(settings)
        self.watcher = DetachWatcher(settings.detach_key)
        self._saved: list[Any] | None = None
        self._keeps_title = settings.title or settings.passthrough
        self._title_saved = False
        self._styled = False

    def __enter__(self) -> Self:
        if os.isatty(self._input):
            self._saved = termios.tcgetattr(self._input)
            # Not TCSAFLUSH: what was typed ahead is meant for the program.
            tty.setraw(self._input, termios.TCSADRAIN)
        return self

    def __exit__(self, *_: object) -> None:
        # Both fail when the window is gone, and then there is nothing to restore.
        try:
            with contextlib.suppress(OSError):
                if self._styled:
                    title = _RESTORE_TITLE if self._title_saved else b""
                    write_all(self._output, self._filter.modes.undo() + title)
        finally:
            with contextlib.suppress(termios.error):
                if self._saved is not None:
                    # Unread mouse reports and answers to the guest's queries must not reach the shell.
                    termios.tcsetattr(self._input, termios.TCSAFLUSH, self._saved)

    def size(self) -> tuple[int, int]:
        """Rows and columns."""
        for handle in (self._output, self._input):
            with contextlib.suppress(OSError):
                columns, rows = os.get_terminal_size(handle)
                if rows and columns:
                    return rows, columns
        return 24, 80

    def show(self, data: bytes, replay: bool = False) -> None:
        """Raises OSError when the window is gone."""
        shown = self._filter.feed(data, replay)
        self._styled = self._styled or b"\x1b" in shown or b"\x0e" in shown
        if self._keeps_title and not self._title_saved and any(b"\x1b]%d;" % n in shown for n in range(3)):
            self._title_saved = True
            shown = _SAVE_TITLE + shown
        write_all(self._output, shown)


_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# The end of its output does not tell that it has ended: what it started may hold the pipes.
_POLL = 0.1


def _show(handle: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # the window is gone, and the program gets SIGHUP
        write_all(handle, data)


def _status(pid: int) -> int | None:
    found, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
    if found and os.WIFSTOPPED(status):
        # ssh's ~^Z stops only ssh, and the shell waits for this process.
        os.kill(os.getpid(), signal.SIGTSTP)
        os.kill(pid, signal.SIGCONT)
    elif found:
        code = os.waitstatus_to_exitcode(status)
        return code if code >= 0 else 128 - code
    return None


def run_filtered(argv: list[str]) -> int:
    """Run a host program that prints what a guest chose, as ssh does, and return its exit status.

    It keeps stdin, from which ssh takes the terminal's modes and size.
    """
    settings = load_settings().terminal
    stdout, stderr = (subprocess.PIPE if os.isatty(handle) else None for handle in (1, 2))
    with subprocess.Popen(argv, stdout=stdout, stderr=stderr) as child:
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda caught, _: os.kill(child.pid, caught))
        pipes = {pipe.fileno(): handle for handle, pipe in ((1, child.stdout), (2, child.stderr)) if pipe}
        filters = {handle: EscapeFilter(settings) for handle in pipes.values()}
        styled, status = set[int](), None
        while status is None:
            status = _status(child.pid)
            for pipe in select.select(list(pipes), [], [], _POLL if status is None else 0)[0]:
                # One read takes all that a pipe holds, so the last turn leaves nothing behind.
                if not (data := os.read(pipe, 1 << 20)):
                    del pipes[pipe]
                    continue
                _show(pipes[pipe], shown := filters[pipes[pipe]].feed(data))
                if b"\x1b" in shown or b"\x0e" in shown:
                    styled.add(pipes[pipe])
        child.returncode = status
    for handle in styled:
        _show(handle, filters[handle].modes.undo())
    return status
