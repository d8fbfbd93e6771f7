"""Finding the detach key in what the user types, however the terminal encodes it. No I/O."""

import re

from sbx.api.terminal import parse_keys

_PASTE_START, _PASTE_END = b"\x1b[200~", b"\x1b[201~"
_TOKEN = re.compile(rb"\x1b\[[0-?]{0,64}[ -/]?[@-~]|.", re.DOTALL)
_UNFINISHED = re.compile(rb"\x1b(?:\[[0-?]{0,64})?\Z")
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
    """Holds back only the first keys of a chord. Escape, above all, must reach the program at once."""

    def __init__(self, keys: str) -> None:
        self._keys = parse_keys(keys)
        self._matched = 0
        self._held = b""
        self._pasting = False
        # The start of a sequence that the last read cut short. It has been sent on already.
        self._seen = b""

    def feed(self, data: bytes) -> tuple[bytes, bool]:
        if not self._keys:
            return data, False
        text, sent = self._seen + data, len(self._seen)
        unfinished = _UNFINISHED.search(text, max(len(text) - 66, 0))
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
