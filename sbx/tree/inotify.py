"""inotify on chosen folders, through libc."""

import ctypes
import errno
import os
import struct
import threading
from typing import NamedTuple

libc = ctypes.CDLL(None, use_errno=True)

_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name
_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 2, 4, 8, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _IS_FOLDER = 0x4000, 0x8000, 0x4000_0000
_ONLY_FOLDERS, _DONT_FOLLOW, _SKIP_UNLINKED = 0x100_0000, 0x200_0000, 0x400_0000
_WANTED = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE


class FileEvent(NamedTuple):
    path: str
    mask: int

    @property
    def is_folder(self) -> bool:
        return bool(self.mask & _IS_FOLDER)

    @property
    def moved_in(self) -> bool:
        return bool(self.mask & _MOVED_TO)

    @property
    def appeared(self) -> bool:
        return bool(self.mask & (_CREATE | _MOVED_TO))

    @property
    def deleted(self) -> bool:
        return bool(self.mask & _DELETE)

    @property
    def vanished(self) -> bool:
        return bool(self.mask & (_DELETE | _MOVED_FROM))

    @property
    def overflowed(self) -> bool:
        return bool(self.mask & _OVERFLOW)


class Watches:
    def __init__(self) -> None:
        self.handle: int = libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK)
        if self.handle < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._folders: dict[int, str] = {}
        self._lock = threading.Lock()
        # Whether the user's limit of inotify watches was reached.
        self.exhausted = False

    def add(self, folder: str) -> bool:
        """Returns whether the watch is new. Adding a folder again after a move updates its path."""
        mask = _WANTED | _ONLY_FOLDERS | _DONT_FOLLOW | _SKIP_UNLINKED
        with self._lock:
            number = libc.inotify_add_watch(self.handle, os.fsencode(folder), mask)
            if number < 0:
                self.exhausted |= ctypes.get_errno() == errno.ENOSPC
                return False
            before, self._folders[number] = self._folders.get(number), folder
            return before != folder

    def take(self) -> list[FileEvent] | None:
        """The next few events. None if the queue is empty."""
        try:
            data, offset, events = os.read(self.handle, 1 << 16), 0, []
        except BlockingIOError:
            return None
        with self._lock:
            while offset < len(data):
                number, mask, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                if mask & _OVERFLOW:
                    events.append(FileEvent("", mask))
                elif mask & _IGNORED:
                    self._folders.pop(number, None)
                elif name and number in self._folders:
                    events.append(FileEvent(f"{self._folders[number]}/{name}", mask))
        return events

    def close(self) -> None:
        os.close(self.handle)
