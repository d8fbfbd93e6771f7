"""A terminal window, as far as tests need one: it draws, and it answers the usual queries."""

import re
import time

import pexpect
import pyte

# pyte takes the keyboard protocols' sequences, and strings other than OSC, for text or for colours.
_UNKNOWN = re.compile(r"\x1b\[[<>=][0-9;]*[a-z]|\x1b\[\?[0-9]*(?:u|m|n|\$p)|\x1b[P_].*?\x1b\\")
_UNFINISHED = re.compile(r"\x1b(?:\[[ -?]*|[P_][^\x1b]*\x1b?)?\Z")


class Window:
    """`child` is from pexpect, with an encoding. `raw` is everything that it has written."""

    def __init__(self, child):
        self.child = child
        self.child.delaybeforesend = None
        self.raw = ""
        rows, columns = child.getwinsize()
        self.screen = pyte.Screen(columns, rows)
        self.screen.write_process_input = child.send
        self._stream = pyte.Stream(self.screen)
        self._held = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.close(force=True)

    @property
    def text(self):
        rows = [self.screen.buffer[row] for row in range(self.screen.lines)]
        return "\n".join("".join(row[at].data for at in range(self.screen.columns)).rstrip() for row in rows)

    def resize(self, rows, columns):
        self.screen.resize(rows, columns)
        self.child.setwinsize(rows, columns)

    def read(self, timeout=0.2):
        """Draw what has arrived. False once the program has closed the terminal."""
        try:
            data = self.child.read_nonblocking(1 << 16, timeout)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        data = self._held + data
        cut = unfinished.start() if (unfinished := _UNFINISHED.search(data)) else len(data)
        self._held = data[cut:]
        self._stream.feed(_UNKNOWN.sub("", data[:cut]))
        return True

    def wait(self, pattern, timeout=240):
        deadline = time.monotonic() + timeout
        while not re.search(pattern, self.text, re.MULTILINE):
            assert self.read() and time.monotonic() < deadline, f"no {pattern!r} on the screen:\n{self.text}"

    def submit(self, line, timeout=240):
        """Type a line, and press Enter once it shows. Together, agents would take them for a paste."""
        self.child.send(line)
        self.wait(re.escape(line), timeout)
        settled = time.monotonic() + 1
        while time.monotonic() < settled:
            self.read()
        self.child.send("\r")

    def finish(self, timeout=120):
        """The exit status."""
        deadline = time.monotonic() + timeout
        while self.read():
            assert time.monotonic() < deadline, f"it does not end:\n{self.text}"
        self.child.wait()
        return self.child.exitstatus
