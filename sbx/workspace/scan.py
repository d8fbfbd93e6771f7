"""Walking and watching a shared folder."""

import os
import select
from collections.abc import Collection, Iterator

from sbx.base.errors import SbxError
from sbx.tree.inotify import FileEvent, Watches

# Installed packages: huge, full of other people's test keys, and no place where a user keeps their own.
DEPENDENCIES = frozenset(("node_modules", ".venv", "venv", "site-packages", "__pycache__", ".tox"))

Entries = list[os.DirEntry[str]]


def walk(top: str, skipped: Collection[str] = DEPENDENCIES) -> Iterator[tuple[str, Entries | None]]:
    """Yields each folder and its entries, or None if it is unreadable. Remove an entry to skip that subtree.

    It enters no link and no `.git`, and uses no recursion: a guest decides how deep the tree is.
    """
    waiting = [top]
    while waiting:
        folder = waiting.pop()
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except PermissionError:
            yield folder, None
            continue
        except OSError:
            continue
        yield folder, entries
        waiting += [
            entry.path
            for entry in entries
            if is_folder(entry) and entry.name != ".git" and entry.name not in skipped
        ]


def from_root(path: str, roots: Collection[str]) -> str:
    """The path from the nearest of these folders on, with a slash first. Whole if it is in none of them.

    Look for `/.git/` in this, since the folders above a project can have any name.
    """
    return path[max((len(root) for root in roots if f"{path}/".startswith(f"{root}/")), default=0) :]


def version(path: str) -> tuple[int, int] | None:
    """A value that changes whenever the file is written or replaced. None if it is absent."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir(follow_symlinks=False)
    except OSError:
        return False


SHORT_OF_WATCHES = (
    "This host has too few inotify watches for the project, so sbx notices some changes late. "
    "`sudo sysctl fs.inotify.max_user_watches=524288` allows more."
)


class Inotify(Watches):
    """Waits for file events.

    watchdog's observers do not fit. They cannot skip a subtree such as node_modules, and they queue events
    without limit, while a guest decides how many there are.
    """

    def __init__(self) -> None:
        try:
            super().__init__()
        except OSError as error:
            raise SbxError(
                f"the workspace cannot be watched: {error.strerror}",
                "sudo sysctl fs.inotify.max_user_instances=1024",
            ) from None
        self._interrupt = os.eventfd(0)
        self._processing = False

    @property
    def behind(self) -> bool:
        """Whether there are events that the reader has not finished with."""
        poller = select.poll()
        poller.register(self.handle, select.POLLIN)
        return bool(poller.poll(0)) or self._processing

    def read(self) -> list[FileEvent] | None:
        """Wait for events. None once interrupted."""
        self._processing = False
        poller = select.poll()
        for handle in (self.handle, self._interrupt):
            poller.register(handle, select.POLLIN)
        if self._interrupt in dict(poller.poll()):
            return None
        self._processing = True
        return self.take() or []

    def interrupt(self) -> None:
        os.eventfd_write(self._interrupt, 1)

    def close(self) -> None:
        super().close()
        os.close(self._interrupt)
