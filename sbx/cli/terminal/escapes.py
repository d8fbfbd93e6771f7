"""What of a guest's output may reach the user's terminal. No I/O.

Invariants: the result is valid UTF-8; an escape sequence is passed whole, and only if it is on a list, so no
two scraps can join into one; the result does not depend on how the input was split; memory is bounded.
"""

import codecs
import re

from sbx.api.terminal import TerminalSettings
from sbx.cli.terminal.screen_modes import DEC_DEFAULTS, ScreenModes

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
_SETS_MODES = re.compile(r"\[\?([0-9;]+)([hl])")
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
    def __init__(self, settings: TerminalSettings) -> None:
        self.modes = ScreenModes()
        self._passthrough = settings.passthrough
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._string: list[str] | None = None
        self._string_length = 0
        # Replayed output draws the screen again, but must not ask, ring or copy a second time.
        self._lasting = _chosen((_DRAWS, True), (_DECORATES, True), (_TITLE, settings.title))
        self._lasting += _chosen((_LINK, settings.links))
        self._live = self._lasting + _chosen(
            (_ASKS, True),
            (_NOTIFICATION, settings.notifications),
            (_IMAGE, settings.images),
            (_COPY, settings.clipboard != "off"),
            (_PASTE, settings.clipboard == "read-write"),
        )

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
        if modes := _SETS_MODES.fullmatch(body):
            known = [number for number in modes[1].split(";") if number and int(number) in DEC_DEFAULTS]
            body = f"[?{';'.join(known)}{modes[2]}"
            allowed = bool(known)
        else:
            patterns = self._lasting if replay else self._live
            allowed = not _CONTROL.search(body) and any(pattern.fullmatch(body) for pattern in patterns)
        return f"\x1b{body}{terminator}" if allowed and self.modes.note(body) else ""


def _chosen(*choices: tuple[re.Pattern[str], bool]) -> list[re.Pattern[str]]:
    return [pattern for pattern, wanted in choices if wanted]
