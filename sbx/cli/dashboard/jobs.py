"""The ordinary commands that the keys of `sbx top` run."""

import codecs
import contextlib
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from sbx.base.errors import SbxError
from sbx.base.text import visible

# Of a command's output, these many lines from its start and from its end are kept.
_FIRST_LINES, _LAST_LINES = 20_000, 200
_FIRST_CHARACTERS = 2_000_000
_LONGEST_LINE = 8192


class Command(NamedTuple):
    title: str
    arguments: Sequence[str]
    host: str
    # None for the current folder.
    folder: str | None = None

    def start(self, **how: Any) -> "subprocess.Popen[bytes]":
        # The variable may name a sandbox that has nothing to do with the chosen row.
        env = {key: value for key, value in os.environ.items() if key != "SBX_NAME"} | {"SBX_HOST": self.host}
        if self.folder and not os.path.isdir(self.folder):
            raise SbxError(f"the project {self.folder} is gone", "put it back")
        words = [sys.executable, "-P", "-m", "sbx", *self.arguments]
        return subprocess.Popen(words, cwd=self.folder, env=env, **how)

    def run(self) -> int:
        """On the terminal."""
        with self.start() as child:
            try:
                return child.wait()
            except KeyboardInterrupt as interrupt:
                if interrupt.args:  # Ctrl-C has reached it too, but a signal to this process has not
                    child.terminate()
                child.wait()  # it has its own changes to the terminal to take back
                raise


class Job:
    """A command in the background. It has no terminal, so it fails where it would ask."""

    def __init__(self, command: Command, about: Hashable = None) -> None:
        self.command, self.about, self.started = command, about, time.time()
        # None until it has ended, and all its output is in `lines`.
        self.status: int | None = None
        # This only grows, and is safe to show.
        self.lines: list[str] = []
        self._child = command.start(
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def id(self) -> Hashable:
        return self

    @property
    def state(self) -> str:
        return "running" if self.status is None else "failed" if self.status else "done"

    @property
    def outcome(self) -> str:
        """Its error, or else its last sentence. Bare names and indented lists say less."""
        last = [line for line in self.lines[-_LAST_LINES:][::-1] if " " in line and line[0] != " "]
        errors = (line for line in last if self.status and line.startswith("error: "))
        return next(errors, last[0] if last else "").removeprefix("error: ")

    def _read(self) -> None:
        pipe = self._child.stdout
        assert pipe
        decode = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode
        last: deque[str] = deque(maxlen=_LAST_LINES)
        size, later, is_whole = 0, 0, True
        with pipe:
            while piece := pipe.readline(_LONGEST_LINE):
                # The rest of a long line must not pass for a line of its own.
                line = ("" if is_whole else "↪ ") + visible(decode(piece).removesuffix("\n"))
                size, is_whole = size + len(line), piece.endswith(b"\n")
                if len(self.lines) < _FIRST_LINES and size < _FIRST_CHARACTERS:
                    self.lines.append(line)
                else:
                    last.append(line)
                    later += 1
        if later > len(last):
            self.lines.append(
                f"({later - len(last):,} lines are left out. `sbx {self.command.title}` has all.)"
            )
        self.lines += last
        self.status = self._child.wait()

    def wait(self) -> None:
        self._reader.join()

    def stop(self) -> None:
        """It cleans up as after Ctrl-C."""
        with contextlib.suppress(ProcessLookupError):
            self._child.terminate()
