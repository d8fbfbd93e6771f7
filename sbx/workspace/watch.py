"""Waiting for file events on the host.

watchdog's observers do not fit. They cannot skip a subtree such as node_modules, and they queue events
without limit, while a guest decides how many there are.
"""

import os
import select

from sbx.errors import SbxError
from sbx.tree.inotify import FileEvent, Watches

SHORT_OF_WATCHES = (
    "This host has too few inotify watches for the project, so sbx notices some changes late. "
    "`sudo sysctl fs.inotify.max_user_watches=524288` allows more."
)


class Inotify(Watches):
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
