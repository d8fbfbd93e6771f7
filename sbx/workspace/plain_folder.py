"""Changing a folder where there are no leases, nameless files or atomic exchange: NFS, FAT, macOS.

The expected version is checked just before the rename. Only a write in that instant can be missed.
"""

import contextlib
import errno
import os
import stat
import sys

from sbx.tree import leases, nofollow, versions
from sbx.tree.reading import CHANGED, stamp
from sbx.tree.versions import ABSENT, CHUNK, HeldError, Item
from sbx.tree.writing import Folder, exchange


class PlainFolder(Folder):
    def examine(self, parent: int, name: str, path: str, found: os.stat_result, copying: bool) -> Item:
        if not stat.S_ISREG(found.st_mode):
            return super().examine(parent, name, path, found, copying)
        with nofollow.open_in(parent, name) as file:
            copy = self.buffer(found.st_size) if copying else None
            version = versions.of(versions.kind_of(found.st_mode), iter(lambda: file.read(CHUNK), b""), copy)
            if stamp(os.fstat(file.fileno())) != stamp(found):
                raise HeldError(CHANGED)
        return Item(path, version, copy, found.st_mtime_ns)

    def write(self, item: Item, expected: str) -> None:
        try:
            parent, name = self.locate(item.path, making=item.version != ABSENT)
        except (FileNotFoundError, NotADirectoryError):
            if item.version == ABSENT:
                return
            raise

        def clear() -> None:
            """Remove what a rename would not replace."""
            self._confirm(parent, name, item.path, expected)
            if versions.is_folder(expected):
                if not versions.is_folder(item.version):
                    os.rmdir(name, dir_fd=parent)
            elif expected and (not item.version or versions.is_folder(item.version)):
                os.unlink(name, dir_fd=parent)

        if versions.is_file(item.version):
            with nofollow.replacing(parent, name, versions.mode_of(item.version), repeatable=True) as file:
                for chunk in item.chunks():
                    versions.write_sparse(file, chunk)
                file.flush()
                os.utime(file.fileno(), ns=(item.modified, item.modified))
                clear()
            return
        clear()
        if versions.is_link(item.version):
            nofollow.put_link(parent, name, os.fsdecode(item.data(4096)))
        elif versions.is_folder(item.version):
            if not versions.is_folder(expected):
                os.mkdir(name, 0o700, dir_fd=parent)
            handle = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            try:
                with contextlib.suppress(PermissionError):  # FAT keeps no modes
                    os.fchmod(handle, os.fstat(handle).st_mode & 0o7000 | versions.mode_of(item.version))
            finally:
                os.close(handle)

    def move(self, old: str, new: str, expected: str) -> None:
        with nofollow.descend(self.root, os.path.dirname(old)) as parent:
            self._confirm(parent, os.path.basename(old), old, expected)
            target, name = self.locate(new, making=True)
            if self.stat(new):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), new)
            os.rename(os.path.basename(old), name, src_dir_fd=parent, dst_dir_fd=target)
        self.leave()

    def flush(self) -> None:
        os.sync()


def open_folder(top: str, spool: str, tag: str) -> Folder:
    """The careful kind, if the file system has all that it needs."""
    careful = Folder(top, spool, tag)
    if _supports(careful):
        return careful
    careful.close()
    return PlainFolder(top, spool, tag)


def _supports(folder: Folder) -> bool:
    if sys.platform != "linux":
        return False
    names = folder.temporary, f"{folder.temporary[:5]}{'f' * 8}.tmp"

    def tidy() -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder.root)

    tidy()
    try:
        for name in names:
            with open(os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder.root), "wb") as file:
                os.link(f"/proc/self/fd/{file.fileno()}", name, dst_dir_fd=folder.root)
        exchange(folder.root, *names)
        with nofollow.open_in(folder.root, names[0]) as probe:
            return leases.take(probe.fileno())
    except (OSError, AttributeError):
        return False
    finally:
        tidy()
