"""`python -m sbx.verify CHECK...` prints each result and event, and last any error, as a line of JSON."""

import json
import signal
import sys

from sbx import events
from sbx.errors import explain
from sbx.verify import run


def _send(kind: str, *values: object) -> None:
    print(json.dumps([kind, *values]), flush=True)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with events.listening(lambda event: _send("event", *event)):
            for result in run.run(run.chosen(sys.argv[1:])):
                _send("result", *result)
    except Exception as error:
        if not (known := explain(error)):
            raise
        _send("error", known.code, known.message, known.hint)


main()
