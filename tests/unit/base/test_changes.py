import contextlib
import errno

from watchdog.observers.api import EventEmitter

from sbx.base import files
from sbx.base.changes import changes


def test_appending_and_replacing_both_end_the_wait(tmp_path):
    log = tmp_path / "a.log"
    log.touch()
    for write in (lambda: log.write_text("more"), lambda: files.write_atomic(log, b"new")):
        with contextlib.closing(changes(tmp_path, "a.log", period=1e6)) as woken:
            next(woken)
            write()
            assert next(woken, "ended") is None


def test_it_still_wakes_at_the_inotify_limit(tmp_path, monkeypatch):
    def start(emitter):
        refused.append(emitter)
        raise OSError(errno.EMFILE, "inotify instance limit reached")

    refused = []
    monkeypatch.setattr(EventEmitter, "start", start)
    with contextlib.closing(changes(tmp_path, period=0.01)) as woken:
        assert [next(woken) for _ in range(3)] == [None] * 3
    assert refused


def test_it_still_wakes_without_the_folder(tmp_path):
    with contextlib.closing(changes(tmp_path / "later", period=0.01)) as woken:
        assert [next(woken) for _ in range(3)] == [None] * 3
