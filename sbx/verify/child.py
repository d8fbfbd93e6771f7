"""Running checks in a process of their own, since they give up its environment, or its network.

The child prints each result and event, and last any error, as a line of JSON.
"""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Sequence
from typing import Any

from sbx import events, process
from sbx.errors import explain, from_code


def _send(kind: str, *values: object) -> None:
    print(json.dumps([kind, *values]), flush=True)


def serve(work: Callable[[], Generator[Sequence[object], None, None]]) -> None:
    """The child's side."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with events.listening(lambda event: _send("event", *event)), contextlib.closing(work()) as results:
            for result in results:
                _send("result", *result)
    except Exception as error:
        if not (known := explain(error)):
            raise
        _send("error", known.code, known.message, known.hint)


def run(module: str, args: Sequence[str], on_result: Callable[[list[Any]], None]) -> None:
    """The parent's side. Only the parent gets Ctrl-C, and then waits for the child to clean up."""
    command = [sys.executable, "-P", "-m", module, *args]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
        ) as child,
    ):
        try:
            for kind, *values in map(json.loads, child.stdout or ()):
                if kind == "error":
                    raise from_code(*values)
                if kind == "event":
                    events.emit(events.Event(*values))
                else:
                    on_result(values)
        except BaseException:
            child.terminate()
            child.wait()
            raise
        finally:
            events.emit(events.Event("progress", ""))
        if child.wait():
            errors.seek(0)
            raise process.failure("running the checks", errors.read(), "`sbx doctor` checks this host")
