"""Telling from a program's input when the user has given an agent a prompt. No I/O."""

import re

_PASTE_START, _PASTE_END = b"\x1b[200~", b"\x1b[201~"
# Enter, also as the keyboard protocol of some terminals sends it; other sequences; any other byte.
_KEY = re.compile(rb"(\r|\x1b\[13(?:;1)?u)|\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]P][^\a\x1b]*|\x1bO?.|.", re.DOTALL)
_TEXT = re.compile(rb"[^\0-\x20\x7f]|\x1b\[(?:A|\d{2,3}(?:;[12])?u)")
# As an editor sends one, and as a program does to an agent that reads lines of JSON.
_MESSAGE = re.compile(rb'"method": ?"session/prompt"|(?:^|\n)\{"type": ?"user"')


class Prompts:
    def __init__(self, terminal: bool) -> None:
        self._terminal, self.count = terminal, 0
        self._is_pasting = self._has_text = False

    def feed(self, data: bytes) -> bool:
        """Returns whether a prompt is sent with this. Enter alone only answers a question of the agent's."""
        is_sent = self._feed_keys(data) if self._terminal else bool(_MESSAGE.search(data))
        self.count += is_sent
        return is_sent

    def _feed_keys(self, data: bytes) -> bool:
        is_sent = False
        for key in _KEY.finditer(data):
            if key[0] in (_PASTE_START, _PASTE_END):
                self._is_pasting, self._has_text = key[0] == _PASTE_START, True
            elif key[1] and not self._is_pasting:
                is_sent, self._has_text = is_sent or self._has_text, False
            elif _TEXT.fullmatch(key[0]):
                self._has_text = True
        return is_sent
