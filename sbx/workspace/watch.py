"""inotify on chosen folders.

This uses watchdog's bindings and not its observers, which cannot leave out a subtree and queue events without
bound: a guest decides how many there are.
"""

import ctypes
import errno
import os
import select
import struct
import threading
from typing import NamedTuple, cast

from watchdog.observers import inotify_c
from watchdog.observers.inotify_c import InotifyConstants as In

from sbx.errors import SbxError

_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name
_WANTED = In.IN_MODIFY | In.IN_ATTRIB | In.IN_CLOSE_WRITE | In.IN_MOVE | In.IN_CREATE | In.IN_DELETE


class Event(NamedTuple):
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


class Watch:
    def __init__(self) -> None:
        self._handle = inotify_c.inotify_init()
        if self._handle < 0:
            raise SbxError(
                f"the workspace cannot be watched: {os.strerror(ctypes.get_errno())}",
                "sudo sysctl fs.inotify.max_user_instances=1024",
            )
        os.set_inheritable(self._handle, False)
        self._bell = os.eventfd(0)
        self._folders: dict[int, str] = {}
        self._turn = threading.Lock()
        self._handing_out = False
        # Whether the user's allowance of watches ran out.
        self.exhausted = False

    def add(self, folder: str) -> bool:
        """Returns whether it is new. Adding a folder again after it has moved puts its name right."""
        mask = cast("inotify_c.Mask", _WANTED | In.IN_ONLYDIR | In.IN_DONT_FOLLOW | In.IN_EXCL_UNLINK)
        with self._turn:
            number = inotify_c.inotify_add_watch(self._handle, os.fsencode(folder), mask)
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
        return bool(poller.poll(0)) or self._handing_out

    def read(self) -> list[Event] | None:
        """Wait for events. None once interrupted."""
        self._handing_out = False
        poller = select.poll()
        for handle in (self._handle, self._bell):
            poller.register(handle, select.POLLIN)
        if self._bell in dict(poller.poll()):
            return None
        self._handing_out = True
        data, offset, events = os.read(self._handle, 1 << 16), 0, []
        with self._turn:
            while offset < len(data):
                number, mask, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                if mask & In.IN_Q_OVERFLOW:
                    events.append(Event("", mask))
                elif mask & In.IN_IGNORED:
                    self._folders.pop(number, None)
                elif name and number in self._folders:
                    events.append(Event(f"{self._folders[number]}/{name}", mask))
        return events

    def interrupt(self) -> None:
        os.eventfd_write(self._bell, 1)

    def close(self) -> None:
        os.close(self._handle)
        os.close(self._bell)
