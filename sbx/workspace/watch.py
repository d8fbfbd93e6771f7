"""inotify on chosen folders, through libc.

watchdog's public observers do not fit. They cannot skip a subtree such as node_modules, and they queue events
without limit, while a guest decides how many there are.
"""

import ctypes
import errno
import os
import select
import struct
import threading
from typing import NamedTuple

from watchdog.observers.inotify_c import InotifyConstants as In

from sbx.errors import SbxError
from sbx.namespaces import libc

_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name
_WANTED = In.IN_MODIFY | In.IN_ATTRIB | In.IN_CLOSE_WRITE | In.IN_MOVE | In.IN_CREATE | In.IN_DELETE


class FileEvent(NamedTuple):
    path: str
    mask: int

    @property
    def is_folder(self) -> bool:
        return bool(self.mask & In.IN_ISDIR)

    @property
    def moved_in(self) -> bool:
        return bool(self.mask & In.IN_MOVED_TO)

    @property
    def appeared(self) -> bool:
        return bool(self.mask & (In.IN_CREATE | In.IN_MOVED_TO))

    @property
    def vanished(self) -> bool:
        return bool(self.mask & (In.IN_DELETE | In.IN_MOVED_FROM))

    @property
    def overflowed(self) -> bool:
        return bool(self.mask & In.IN_Q_OVERFLOW)


class Inotify:
    def __init__(self) -> None:
        self._handle = libc.inotify_init1(os.O_CLOEXEC)
        if self._handle < 0:
            raise SbxError(
                f"the workspace cannot be watched: {os.strerror(ctypes.get_errno())}",
                "sudo sysctl fs.inotify.max_user_instances=1024",
            )
        self._interrupt = os.eventfd(0)
        self._folders: dict[int, str] = {}
        self._lock = threading.Lock()
        self._processing = False
        # Whether the user's limit of inotify watches was reached.
        self.exhausted = False

    def add(self, folder: str) -> bool:
        """Returns whether the watch is new. Adding a folder again after a move updates its path."""
        mask = _WANTED | In.IN_ONLYDIR | In.IN_DONT_FOLLOW | In.IN_EXCL_UNLINK
        with self._lock:
            number = libc.inotify_add_watch(self._handle, os.fsencode(folder), mask)
            if number < 0:
                self.exhausted |= ctypes.get_errno() == errno.ENOSPC
                return False
            before, self._folders[number] = self._folders.get(number), folder
            return before != folder

    @property
    def behind(self) -> bool:
        """Whether there are events that the reader has not finished with."""
        poller = select.poll()
        poller.register(self._handle, select.POLLIN)
        return bool(poller.poll(0)) or self._processing

    def read(self) -> list[FileEvent] | None:
        """Wait for events. None once interrupted."""
        self._processing = False
        poller = select.poll()
        for handle in (self._handle, self._interrupt):
            poller.register(handle, select.POLLIN)
        if self._interrupt in dict(poller.poll()):
            return None
        self._processing = True
        data, offset, events = os.read(self._handle, 1 << 16), 0, []
        with self._lock:
            while offset < len(data):
                number, mask, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                if mask & In.IN_Q_OVERFLOW:
                    events.append(FileEvent("", mask))
                elif mask & In.IN_IGNORED:
                    self._folders.pop(number, None)
                elif name and number in self._folders:
                    events.append(FileEvent(f"{self._folders[number]}/{name}", mask))
        return events

    def interrupt(self) -> None:
        os.eventfd_write(self._interrupt, 1)

    def close(self) -> None:
        os.close(self._handle)
        os.close(self._interrupt)
