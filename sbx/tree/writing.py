"""Changing a synced folder under the hands of running programs, without losing what they write."""

import contextlib
import ctypes
import fcntl
import os
import stat
import time

from sbx.tree import nofollow, reading, versions
from sbx.tree.inotify import libc
from sbx.tree.reading import CHANGED, Reader, stamp
from sbx.tree.versions import ABSENT, CHUNK, HeldError, Item

_NO_REPLACE, _EXCHANGE, _KEEP_SIZE = 1, 2, 1
# Seconds for a program that has just looked a name up to get as far as opening it.
_OPENING = 0.02


class Folder(Reader):
    def __init__(
        self,
        top: str,
        spool: str,
        tag: str,
        user: int | None = None,
        max_size: int = 1 << 62,
        in_place: bool = False,
    ) -> None:
        """`tag` is eight hex digits that mark this writer's temporary files. `in_place` is for the guest.

        There, watchers should get ordinary events, and a container's mount of one file should stay good. A
        crash may then tear a file, which is harmless while the host has it whole.
        """
        super().__init__(top, spool, user, max_size)
        self._in_place = in_place
        self.temporary = f".sbx-{tag}.tmp"

    def tidy(self, path: str, name: str) -> None:
        """Remove the entry if a killed writer left it."""
        if name == self.temporary:
            with contextlib.suppress(OSError, HeldError):
                os.unlink(name, dir_fd=self.locate(f"{path}~")[0])

    def write(self, item: Item, expected: str) -> None:
        """Raises HeldError or OSError, as when the path does not hold `expected`."""
        try:
            parent, name = self.locate(item.path, making=item.version != ABSENT)
        except (FileNotFoundError, NotADirectoryError):
            if item.version == ABSENT:
                return
            raise
        with contextlib.ExitStack() as held:
            if versions.is_file(item.version) and versions.is_file(expected):
                with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
                    if self._write_into(parent, name, item, expected, attempt):
                        return
            new = self._stage(parent, item, held) if versions.is_file(item.version) else None
            old = self._confirm(parent, name, item.path, expected)
            if not old:
                self._create(parent, name, item, new)
            elif not versions.is_folder(expected):
                self._replace(parent, name, item, new, old, held)
            elif versions.is_folder(item.version):
                _set_folder_mode(parent, name, item.version)
            else:
                os.rmdir(name, dir_fd=parent)
                self._create(parent, name, item, new)
            self._remember(item, new)

    def move(self, old: str, new: str, expected: str) -> None:
        """Raises HeldError or OSError, as when `new` is taken."""
        with contextlib.ExitStack() as held:
            parent, name = self.locate(old)
            held.callback(os.close, parent := os.dup(parent))
            self._confirm(parent, name, old, expected)
            target, last = self.locate(new, making=True)
            _rename(parent, name, target, last, _NO_REPLACE)
        self.leave()
        self.known.pop(old, None)

    def _confirm(self, parent: int, name: str, path: str, expected: str) -> os.stat_result | None:
        try:
            found = os.lstat(name, dir_fd=parent)
        except FileNotFoundError:
            found = None
        if (self.examine(parent, name, path, found, False).version if found else ABSENT) != expected:
            raise HeldError(CHANGED)
        return found

    def _write_into(
        self, parent: int, name: str, item: Item, expected: str, held: contextlib.ExitStack
    ) -> bool:
        """Change the file itself, where that shows no reader half of the change."""
        old, size = self._confirm(parent, name, item.path, expected), item.size()
        if not old or old.st_nlink > 1 or item.data(len(reading.SQLITE)) == reading.SQLITE:
            return False
        kept = old.st_size
        is_append = 0 < size - kept <= CHUNK and expected == versions.of(item.version[:3], item.chunks(kept))
        if is_append:
            with nofollow.open_in(parent, name) as file:
                if reading.has_writer(file.fileno()):
                    return False
        elif not self._in_place or size > CHUNK:
            return False
        how = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | (os.O_APPEND if is_append else 0)
        held.callback(os.close, handle := os.open(name, how, dir_fd=parent))
        may_write = is_append or reading.take_lease(handle, fcntl.F_WRLCK)
        if not may_write or stamp(os.fstat(handle)) != stamp(old):
            return False
        growth = size - kept
        if growth > 0 and libc.fallocate(handle, _KEEP_SIZE, ctypes.c_long(kept), ctypes.c_long(growth)):
            return False  # a full disk would tear it
        assert item.content
        item.content.seek(kept if is_append else 0)
        os.write(handle, item.content.read())
        if is_append:
            self.known.pop(item.path, None)
        else:
            os.ftruncate(handle, size)
            _set_attributes(handle, item)
            self._remember(item, handle)
        return True

    def _stage(self, parent: int, item: Item, held: contextlib.ExitStack) -> int:
        handle = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=parent)
        held.callback(os.close, handle)
        if self.user != os.geteuid():
            os.fchown(handle, self.user, self.user)
        if item.size() <= CHUNK:
            data = item.data()
            while data:
                data = data[os.write(handle, data) :]
        else:
            with open(handle, "wb", closefd=False) as file:
                for chunk in item.chunks():
                    versions.write_sparse(file, chunk)
        _set_attributes(handle, item)
        # While a file is open for writing, nobody can run it.
        reader = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
        os.dup2(reader, handle, inheritable=False)
        os.close(reader)
        return handle

    def _remember(self, item: Item, handle: int | None) -> None:
        self.known.pop(item.path, None)
        if handle is not None:
            found = os.fstat(handle)
            written = item.modified, item.size(), item.version[:3]
            if (found.st_mtime_ns, found.st_size, versions.kind_of(found.st_mode)) == written:
                is_database = item.data(len(reading.SQLITE)) == reading.SQLITE
                self.known[item.path] = stamp(found), item.version, is_database

    def _create(self, parent: int, name: str, item: Item, new: int | None) -> None:
        """Fails if the name is taken."""
        if new is not None:
            os.link(f"/proc/self/fd/{new}", name, dst_dir_fd=parent)
        elif versions.is_folder(item.version):
            self.make_folder(parent, name, 0o700)
            _set_folder_mode(parent, name, item.version)
        elif versions.is_link(item.version):
            target = item.data(4096)
            if b"\0" in target or not target:
                raise HeldError("it is no valid link")
            os.symlink(target, name, dir_fd=parent)
            if self.user != os.geteuid():
                os.chown(name, self.user, self.user, dir_fd=parent, follow_symlinks=False)

    def _replace(
        self,
        parent: int,
        name: str,
        item: Item,
        new: int | None,
        old: os.stat_result,
        held: contextlib.ExitStack,
    ) -> None:
        """The old file is moved aside and checked before it goes. If a write got in first, it is kept."""
        aside, is_database = self.temporary, item.data(len(reading.SQLITE)) == reading.SQLITE
        is_wanted = held.enter_context(reading.claim(parent, name, stat.S_ISREG(old.st_mode)))
        if item.version == ABSENT and self._in_place:
            os.unlink(name, dir_fd=parent)
            return
        with contextlib.suppress(FileNotFoundError):
            os.unlink(aside, dir_fd=parent)
        if item.version == ABSENT or versions.is_folder(item.version):
            os.rename(name, aside, src_dir_fd=parent, dst_dir_fd=parent)
        else:
            if new is not None and self.user != os.geteuid():
                os.fchown(new, old.st_uid, old.st_gid)
            if new is not None:
                _copy_tags(f"/proc/self/fd/{parent}/{name}", new)
            self._create(parent, aside, item, new)
            try:
                exchange(parent, name, aside)
            except OSError:
                os.unlink(aside, dir_fd=parent)
                raise
            if is_database:
                time.sleep(_OPENING)
        was_wanted = is_wanted()
        if was_wanted and new is not None and _is_untouched(new, item):
            # The program is still waiting, and SQLite would not survive its file being renamed.
            exchange(parent, name, aside)
            self._discard(parent, name, keep=not _is_untouched(new, item))
            raise HeldError(reading.BUSY)
        keep = was_wanted or _identity(os.lstat(aside, dir_fd=parent)) != _identity(old)
        self._discard(parent, name, keep)
        if versions.is_folder(item.version):
            self._create(parent, name, item, None)

    def _discard(self, parent: int, name: str, keep: bool) -> None:
        if keep:
            os.rename(self.temporary, versions.conflict_name(name), src_dir_fd=parent, dst_dir_fd=parent)
        else:
            os.unlink(self.temporary, dir_fd=parent)

    def flush(self) -> None:
        libc.syncfs(self.root)


def _is_untouched(handle: int, item: Item) -> bool:
    return not reading.has_writer(handle) and os.fstat(handle).st_mtime_ns == item.modified


def _identity(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns


def _set_attributes(handle: int, item: Item) -> None:
    os.fchmod(handle, versions.mode_of(item.version))
    os.utime(handle, ns=(item.modified, item.modified))


def _copy_tags(old: str, new: int) -> None:
    """The user's extended attributes. Any others grant rights, which new content must not inherit."""
    with contextlib.suppress(OSError):
        for name in os.listxattr(old, follow_symlinks=False):
            if name.startswith("user."):
                os.setxattr(new, name, os.getxattr(old, name, follow_symlinks=False))


def _set_folder_mode(parent: int, name: str, version: str) -> None:
    """A set-gid or sticky bit is this side's own, and stays."""
    with nofollow.descend(parent, name) as handle:
        os.chmod(f"/proc/self/fd/{handle}", os.fstat(handle).st_mode & 0o7000 | versions.mode_of(version))


def _rename(parent: int, name: str, target: int, other: str, how: int) -> None:
    if libc.renameat2(parent, os.fsencode(name), target, os.fsencode(other), how):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def exchange(parent: int, name: str, other: str) -> None:
    """In this order, a watcher's last event for `name` is its arrival."""
    _rename(parent, name, parent, other, _EXCHANGE)
