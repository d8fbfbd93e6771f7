"""Disk space, where many names share one file."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

Counted = set[tuple[int, int]]


def _files(folder: str | Path) -> Iterator[os.stat_result]:
    try:
        found = os.lstat(folder)
        if not stat.S_ISDIR(found.st_mode):
            yield found
            return
        names = os.listdir(folder)
    except OSError:
        return  # it went while it was being counted
    for name in names:
        yield from _files(f"{folder}/{name}")


def total(places: Iterable[Path], counted: Counted | None = None) -> int:
    """Each file counts once. `counted` are those that earlier calls have had."""
    counted = set() if counted is None else counted
    size = 0
    for each in (each for place in places for each in _files(place)):
        if (key := (each.st_dev, each.st_ino)) not in counted:
            counted.add(key)
            size += each.st_blocks * 512
    return size


def own(places: Iterable[Path]) -> int:
    """What removing these would free."""
    return max(own_so_far(places), default=0)


def own_so_far(places: Iterable[Path]) -> Iterator[int]:
    """What removing the first would free, then the first two, and so on."""
    seen: dict[tuple[int, int], int] = {}
    freed = 0
    for place in places:
        for each in _files(place):
            key = each.st_dev, each.st_ino
            seen[key] = seen.get(key, 0) + 1
            if seen[key] == each.st_nlink:
                freed += each.st_blocks * 512
        yield freed
