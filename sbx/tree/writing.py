"""Changing a synced folder under the hands of running programs, without losing what they write."""

import contextlib
import ctypes
import fcntl
import os
import stat
import time
from collections.abc import Iterator

from sbx.tree import leases, versions
from sbx.tree.inotify import libc
from sbx.tree.reading import Reader, Scope, stamp
from sbx.tree.versions import ABSENT, CHUNK, FOLDER, HeldError, Item

CHANGED = "it changed meanwhile"
_EXCHANGE, _KEEP_SIZE = 2, 1
# Seconds for a program that has just looked a name up to get as far as opening it.
_OPENING = 0.02


class Folder(Reader):
    def __init__(self, top: str, scope: Scope, spool: str, user: int, in_place: bool = False) -> None:
        """`in_place` is for the guest.

        There, watchers should get ordinary events, and a container's mount of one file should stay good. A
        crash may then tear a file, which is harmless while the host has it whole.
        """
        super().__init__(top, scope, spool, user)
        self._in_place = in_place
        self._temporary = f".sbx-{scope.tag}.tmp"

    def tidy(self, path: str, name: str) -> None:
        """Remove the entry if a killed sync left it."""
        if name == self._temporary or (name.endswith(".lock") and versions.in_git(path)):
            with contextlib.suppress(OSError, HeldError):
                parent, _ = self.locate(f"{path}~")
                if name == self._temporary or os.readlink(name, dir_fd=parent) == self._temporary:
                    os.unlink(name, dir_fd=parent)

    def write(self, item: Item, expected: str) -> None:
        """Raises HeldError or OSError, as when the path does not hold `expected`."""
        try:
            parent, name = self.locate(item.path, making=item.version != ABSENT)
        except (FileNotFoundError, NotADirectoryError):
            if item.version == ABSENT:
                return
            raise
        with contextlib.ExitStack() as held:
            is_small = self._in_place and item.size() <= CHUNK and not versions.in_git(item.path)
            if is_small and versions.is_file(item.version) and versions.is_file(expected):
                with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
                    if self._overwrite(parent, name, item, expected, attempt):
                        return
            new = self._stage(parent, item, held) if versions.is_file(item.version) else None
            if versions.in_git(item.path) and "/objects/" not in item.path:
                held.enter_context(self._git_lock(parent, name))
            old = self._confirm(parent, name, item.path, expected)
            if not old:
                self._create(parent, name, item, new)
            elif expected == FOLDER:
                os.rmdir(name, dir_fd=parent)
                self._create(parent, name, item, new)
            else:
                self._replace(parent, name, item, new, old, held)
            self._remember(item, new)

    def _confirm(self, parent: int, name: str, path: str, expected: str) -> os.stat_result | None:
        try:
            found = os.lstat(name, dir_fd=parent)
        except FileNotFoundError:
            found = None
        if (self.examine(parent, name, path, found, False).version if found else ABSENT) != expected:
            raise HeldError(CHANGED)
        return found

    def _overwrite(
        self, parent: int, name: str, item: Item, expected: str, held: contextlib.ExitStack
    ) -> bool:
        old = self._confirm(parent, name, item.path, expected)
        handle = os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        held.callback(os.close, handle)
        if not old or old.st_nlink > 1 or not leases.take(handle, fcntl.F_WRLCK):
            return False
        if stamp(os.fstat(handle)) != stamp(old):
            return False
        size = item.size()
        if size > old.st_size and libc.fallocate(handle, _KEEP_SIZE, ctypes.c_long(0), ctypes.c_long(size)):
            return False  # a full disk would tear it
        self._fill(handle, item, truncate=True)
        self._remember(item, handle)
        return True

    def _fill(self, handle: int, item: Item, truncate: bool = False) -> None:
        for chunk in item.chunks():
            while chunk:
                chunk = chunk[os.write(handle, chunk) :]
        if truncate:
            os.ftruncate(handle, item.size())
        os.fchmod(handle, versions.mode_of(item.version))
        os.utime(handle, ns=(item.modified, item.modified))

    def _stage(self, parent: int, item: Item, held: contextlib.ExitStack) -> int:
        handle = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=parent)
        held.callback(os.close, handle)
        if self.user != os.geteuid():
            os.fchown(handle, self.user, self.user)
        self._fill(handle, item)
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
                is_database = item.data(len(leases.SQLITE)) == leases.SQLITE
                self.known[item.path] = stamp(found), item.version, is_database

    @contextlib.contextmanager
    def _git_lock(self, parent: int, name: str) -> Iterator[None]:
        """Git's own way to claim a file. It is a link, so that `tidy` knows whose it is."""
        try:
            os.symlink(self._temporary, f"{name}.lock", dir_fd=parent)
        except FileExistsError:
            raise HeldError("git has locked it") from None
        try:
            yield
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{name}.lock", dir_fd=parent)

    def _create(self, parent: int, name: str, item: Item, new: int | None) -> None:
        """Fails if the name is taken."""
        if new is not None:
            os.link(f"/proc/self/fd/{new}", name, dst_dir_fd=parent)
        elif item.version == FOLDER:
            self.make_folder(parent, name)
        elif versions.is_link(item.version):
            target = item.data(4096)
            if b"\0" in target:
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
        aside, is_database = self._temporary, item.data(len(leases.SQLITE)) == leases.SQLITE
        is_wanted = held.enter_context(leases.claim(parent, name, stat.S_ISREG(old.st_mode)))
        if item.version == ABSENT and self._in_place:
            os.unlink(name, dir_fd=parent)
            return
        with contextlib.suppress(FileNotFoundError):
            os.unlink(aside, dir_fd=parent)
        if item.version in (ABSENT, FOLDER):
            os.rename(name, aside, src_dir_fd=parent, dst_dir_fd=parent)
        else:
            if new is not None and self.user != os.geteuid():
                os.fchown(new, old.st_uid, old.st_gid)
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
            raise HeldError(leases.BUSY)
        self._discard(
            parent, name, keep=was_wanted or _identity(os.lstat(aside, dir_fd=parent)) != _identity(old)
        )
        if item.version == FOLDER:
            self.make_folder(parent, name)

    def _discard(self, parent: int, name: str, keep: bool) -> None:
        if keep:
            os.rename(self._temporary, versions.conflict_name(name), src_dir_fd=parent, dst_dir_fd=parent)
        else:
            os.unlink(self._temporary, dir_fd=parent)

    def flush(self) -> None:
        libc.syncfs(self.root)


def _is_untouched(handle: int, item: Item) -> bool:
    return not leases.has_writer(handle) and os.fstat(handle).st_mtime_ns == item.modified


def _identity(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns


def exchange(parent: int, name: str, other: str) -> None:
    """In this order, a watcher's last event for `name` is its arrival."""
    if libc.renameat2(parent, os.fsencode(name), parent, os.fsencode(other), _EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
