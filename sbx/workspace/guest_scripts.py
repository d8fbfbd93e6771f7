"""Running the scripts beside this file in a guest, with archives and packs streamed to and from them."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import IO, BinaryIO

from sbx.config.units import show_size
from sbx.errors import SbxError
from sbx.text import one_line

# Takes a script's name, a command, its input and where its output goes. Returns status, output and errors.
Run = Callable[[str, list[str], bytes | BinaryIO, BinaryIO | None], tuple[int, bytes, bytes]]

_SCRIPTS = Path(__file__).with_name("scripts")
_CHUNK = 1 << 18
# Seconds to wait for the error message of a script whose output ended early.
_ERROR_TIMEOUT = 30


def bad_reply(what: str) -> SbxError:
    return SbxError(f"the sandbox sent {what}", "sbx stopped there; look at it with `sbx run shell`")


class TransferLimit:
    """A limit on the bytes that a guest may send."""

    def __init__(self, limit: int, hint: str = "raise max_transfer under [files] in config.toml") -> None:
        self.limit = self.left = limit
        self._hint = hint

    def spend(self, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise SbxError(
                f"the sandbox has more to send than the limit of {show_size(self.limit)}",
                self._hint,
            )

    def copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        while chunk := source.read(_CHUNK):
            self.spend(len(chunk))
            target.write(chunk)


class GuestScripts:
    def __init__(self, run: Run, root: str, hint: str = "look at it with `sbx run shell`") -> None:
        self._run, self._root, self._hint = run, root, hint

    def with_hint(self, hint: str) -> "GuestScripts":
        return GuestScripts(self._run, self._root, hint)

    def guest_path(self, inside: str) -> str:
        return f"{self._root}/{inside}" if inside else self._root

    def call(
        self, script: str, *args: str, stdin: bytes | BinaryIO = b"", stdout: BinaryIO | None = None
    ) -> bytes:
        text = "".join((_SCRIPTS / f"{name}.sh").read_text() for name in ("common", script))
        status, printed, said = self._run(script, ["bash", "-c", text, script, *args], stdin, stdout)
        if status:
            if b"No space left on device" in said:
                raise SbxError(
                    "the sandbox's disk is full", "give it more with --disk, or `sbx resize --disk`"
                )
            last = " ".join(said[-2000:].decode(errors="replace").splitlines()[-3:])
            raise SbxError(f"in the sandbox: {one_line(last) or f'status {status}'}", self._hint)
        return printed

    def _in_thread(self, end: BinaryIO, work: Callable[[], bytes]) -> Future[bytes]:
        """A daemon thread, because an executor would wait at exit for a script that hangs."""
        outcome: Future[bytes] = Future()

        def run() -> None:
            try:
                with end:
                    printed = work()
                outcome.set_result(printed)
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return outcome

    def send(self, script: str, *args: str, write: Callable[[BinaryIO], object]) -> bytes:
        """Run a script on what `write` produces."""
        theirs, ours = _pipe()
        outcome = self._in_thread(theirs, lambda: self.call(script, *args, stdin=theirs))
        # If the script stops reading, its own error says why.
        with contextlib.suppress(BrokenPipeError), ours:
            write(ours)
        return outcome.result()

    @contextlib.contextmanager
    def receive(self, script: str, *args: str, stdin: bytes = b"") -> Iterator[BinaryIO]:
        ours, theirs = _pipe()
        outcome = self._in_thread(theirs, lambda: self.call(script, *args, stdin=stdin, stdout=theirs))
        with ours:
            try:
                yield ours
            except EOFError:
                with contextlib.suppress(TimeoutError):
                    outcome.result(_ERROR_TIMEOUT)
                raise bad_reply("an answer that ends early") from None
            if len(ours.read(_CHUNK)) == _CHUNK:  # an archive is padded, but by less
                raise bad_reply("more than was asked for")
        outcome.result()


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    reading, writing = os.pipe()
    return open(reading, "rb"), open(writing, "wb")
