import contextlib

import pytest

from sbx.workspace.scan import Inotify


@pytest.fixture
def watch():
    with contextlib.closing(Inotify()) as made:
        yield made


def test_events_say_what_happened_to_which_path(watch, tmp_path):
    assert watch.add(str(tmp_path)) and not watch.add(str(tmp_path))
    (tmp_path / "a").mkdir()
    (tmp_path / "a").rename(tmp_path / "b")
    (tmp_path / "b").rmdir()
    a, b = f"{tmp_path}/a", f"{tmp_path}/b"
    events = watch.read()
    assert [(each.path, each.appeared, each.moved_in, each.vanished) for each in events] == [
        (a, True, False, False),
        (a, False, False, True),
        (b, True, True, False),
        (b, False, False, True),
    ]
    assert all(each.is_folder and not each.overflowed for each in events)


def test_neither_a_link_nor_a_file_is_watched(watch, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    (tmp_path / "file").touch()
    assert not watch.add(f"{tmp_path}/link") and not watch.add(f"{tmp_path}/file")
    assert not watch.exhausted
