"""Waiting for sbx's own files to change. Import it late, since watchdog is slow to load."""

import contextlib
import threading
from collections.abc import Generator
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer

# Not opening or closing, or the caller's own reads would wake it.
_WRITES: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
]


def changes(folders: Path | list[Path], pattern: str = "*", period: float = 1) -> Generator[None, None, None]:
    """Yields at once, then whenever a matching file is written, and at least every `period` seconds.

    The period covers what no event reports: a writer that died, a folder that does not exist yet, and a
    host that has reached its inotify limit.
    """
    changed = threading.Event()

    class Handler(events.PatternMatchingEventHandler):
        def on_any_event(self, event: events.FileSystemEvent) -> None:
            changed.set()

    observer = Observer()
    with contextlib.suppress(OSError):
        for folder in folders if isinstance(folders, list) else [folders]:
            observer.schedule(Handler(patterns=[pattern]), str(folder), event_filter=_WRITES)
        observer.start()
    try:
        while True:
            changed.clear()
            yield
            changed.wait(period)
    finally:
        observer.stop()
