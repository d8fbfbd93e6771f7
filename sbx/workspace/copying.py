"""`sbx cp` on the host's side. Every file is reached from an open folder, one name at a time.

What `cp` or `pull --apply` brings into the project goes in as one turn of the journal.
"""

import contextlib
import errno
import io
import os
import re
import stat
import tarfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, BinaryIO, Literal, NamedTuple

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.base.files import scratch_folder
from sbx.base.text import one_line, some
from sbx.sandbox.record import SandboxRecord
from sbx.tree import nofollow, versions
from sbx.tree.versions import ABSENT, HeldError, Item
from sbx.workspace import scan
from sbx.workspace.checkpoints import Store
from sbx.workspace.guest_scripts import TAR_END, TransferLimit, bad_reply, tar_entries, write_tar_entry
from sbx.workspace.journal import Turn
from sbx.workspace.writer import Writer, open_writer


class Incoming(NamedTuple):
    # A file, link or folder in a place that only sbx can write. None deletes the path.
    source: str | None
    # The version that it replaces.
    expected: str
    mode: int
    # In nanoseconds, if not now.
    modified: int | None = None


@contextlib.contextmanager
def incoming_turn(sandbox: SandboxRecord, cause: Literal["pull", "cp"]) -> Iterator[Writer]:
    about = Turn(cause=cause, sandbox=sandbox.name, sandbox_id=sandbox.id)
    with Store(sandbox.project).locked(), open_writer(sandbox.project, about) as writer:
        yield writer


def install(
    writer: Writer, files: Mapping[str, Incoming], repositories: Mapping[str, str] | None = None
) -> None:
    """All that is replaced is kept before anything changes. `repositories` has a `.git` for some folders."""
    changes = {path: (each.expected, _version(each)) for path, each in files.items()}
    changes = {path: (old, new) for path, (old, new) in changes.items() if old != new}
    held = {
        path: old[1:] or "it is not a file" for path, (old, _) in changes.items() if versions.is_held(old)
    }
    if held := held or writer.announce(changes):
        raise SbxError(
            f"no file was changed: {some([f'{path} ({why})' for path, why in held.items()])}",
            "fix the cause, and run the command again",
        )
    path = ""
    try:
        for path in sorted(path for path, (_, new) in changes.items() if not new):
            writer.write(Item(path, ABSENT), files[path].expected)
            _remove_empty_parents(writer, path, changes)
        for path in sorted(path for path, (_, new) in changes.items() if new):
            _make_parents(writer, path)
            _write(writer, path, changes[path][1], files[path])
        for path, source in (repositories or {}).items():
            writer.restore_repository(path, source)
    except (HeldError, OSError) as error:
        raise SbxError(
            f"cannot write {one_line(path)}: {versions.held(error)[1:]}",
            "run the command again to finish; `sbx undo --list` shows what it has written",
        ) from None


def _version(file: Incoming) -> str:
    if file.source is None:
        return ABSENT
    if stat.S_ISDIR(os.lstat(file.source).st_mode):
        return versions.of_folder(file.mode)
    with _opened(file.source) as content:
        kind = "link" if os.path.islink(file.source) else versions.kind_of(file.mode)
        return versions.of(kind, Item("", "", content).chunks())


def _opened(source: str) -> IO[bytes]:
    if os.path.islink(source):
        return io.BytesIO(os.fsencode(os.readlink(source)))
    os.chmod(source, 0o600)  # the guest may have made it unreadable
    return open(source, "rb")


def _write(writer: Writer, path: str, version: str, file: Incoming) -> None:
    assert file.source
    modified = time.time_ns() if file.modified is None else file.modified
    with contextlib.nullcontext() if versions.is_folder(version) else _opened(file.source) as content:
        writer.write(Item(path, version, content, modified), file.expected)


def _remove_empty_parents(writer: Writer, path: str, changes: Mapping[str, tuple[str, str]]) -> None:
    """Up to one that a file is about to replace."""
    with contextlib.suppress(HeldError, OSError):
        for parent in nofollow.parents(path):
            if parent in changes or writer.folder.entries(parent):
                return
            writer.write(Item(parent, ABSENT), writer.folder.version(parent))


def _make_parents(writer: Writer, path: str) -> None:
    """They are in the journal too, so that an undo leaves no empty folders."""
    if (parent := os.path.dirname(path)) and not writer.folder.stat(parent):
        _make_parents(writer, parent)
        writer.write(Item(parent, versions.of_folder(~nofollow.umask())), ABSENT)


_MAX_DEPTH = 200
_GIT_FOLDER = re.compile(r"([^/]*/)*?\.git(?=/|\Z)", re.IGNORECASE)


class CopyStats:
    def __init__(self, progress: Callable[["CopyStats"], None] = lambda stats: None) -> None:
        self._progress = progress
        self.files = self.size = 0
        # What was not copied, by the reason.
        self.skipped: dict[str, list[str]] = {}
        # Git folders that came from the guest, with whatever hooks and settings it gave them.
        self.repositories: set[str] = set()

    def add(self, files: int = 0, size: int = 0) -> None:
        self.files += files
        self.size += size
        self._progress(self)

    def skip(self, path: str, why: str) -> None:
        self.skipped.setdefault(why, []).append(path)


def resolve(path: str, writable: Sequence[Path]) -> str:
    """The real path, unless it goes through a link that a guest could have made to lead out of its folder."""
    here, waiting, links = "/", os.path.join(os.getcwd(), path).split("/")[::-1], 0
    while waiting:
        step = os.path.normpath(os.path.join(here, waiting.pop()))
        try:
            target = os.readlink(step)
        except OSError:
            here = step
            continue
        if (links := links + 1) > 40:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        for top in map(str, writable):
            if (inside := nofollow.below(step, top)) and not _stays_in(top, inside, target):
                raise SbxError(
                    f"{step} is a link to {target}, and a sandbox could have made it",
                    "if that is the place you mean, give its real path",
                )
        here = "/" if target.startswith("/") else here
        waiting += target.split("/")[::-1]
    return here


def _stays_in(top: str, inside: str, target: str) -> bool:
    if (from_top := nofollow.below(target, top)) is not None:
        inside, target = "link", from_top
    return nofollow.link_stays_inside(inside, target) and ".git" not in target.lower().split("/")


def pack(source: str, stream: BinaryIO, stats: CopyStats) -> None:
    """Write a real path as an archive whose top entry is called "item"."""
    with nofollow.folder(os.path.dirname(source)) as parent:
        _pack(stream, parent, os.path.basename(source) or ".", "item", source, stats)
    stream.write(TAR_END)


def _pack(stream: BinaryIO, parent: int, name: str, inside: str, shown: str, stats: CopyStats) -> None:
    try:
        found = os.lstat(name, dir_fd=parent)
        mode, time = found.st_mode & 0o777, max(int(found.st_mtime), 0)
        if stat.S_ISLNK(found.st_mode):
            link = os.readlink(name, dir_fd=parent)
            write_tar_entry(stream, inside, mode=mode, time=time, kind=tarfile.SYMTYPE, link=link)
        elif stat.S_ISREG(found.st_mode):
            with nofollow.open_in(parent, name) as file:
                write_tar_entry(stream, inside, file, mode, time, progress=lambda size: stats.add(size=size))
        elif stat.S_ISDIR(found.st_mode) and inside.count("/") < _MAX_DEPTH:
            folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            try:
                write_tar_entry(stream, inside, mode=mode, time=time, kind=tarfile.DIRTYPE)
                for each in sorted(os.listdir(folder)):
                    _pack(stream, folder, each, f"{inside}/{each}", f"{shown}/{each}", stats)
            finally:
                os.close(folder)
            return
        else:
            stats.skip(shown, "it is too deep" if stat.S_ISDIR(found.st_mode) else "it is not a file")
            return
        stats.add(files=1)
    except BrokenPipeError:
        raise
    except (OSError, EOFError) as error:
        why = error.strerror if isinstance(error, OSError) else "it shrank while it was read"
        raise SbxError(f"cannot copy {shown}: {why}", "check it, and copy again") from None


def unpack(
    stream: BinaryIO, target: str, transfer_limit: TransferLimit, stats: CopyStats, meant: str = ""
) -> None:
    """Make the real path `target` from an archive of one file, or of a folder as ".".

    If `target` is only a draft, `meant` is where the copy is to go.
    """
    entries = tar_entries(stream, transfer_limit)
    first, pieces = next(entries, (None, iter(())))
    if first is None:
        raise EOFError
    umask, is_new = nofollow.umask(), not os.path.lexists(meant or target)
    with _naming(target), nofollow.folder(os.path.dirname(target), making=True) as above:
        if not first.isdir():
            _unpack(above, os.path.basename(target), first, pieces, umask, stats)
            if next(entries, None):
                raise bad_reply("more than the one file that was asked for")
            return
        _unpack(above, os.path.basename(target) or ".", first, pieces, umask, stats)
        with nofollow.descend(above, os.path.basename(target)) as top:
            for entry, pieces in entries:
                path = entry.name.removeprefix("./")
                steps = path.split("/")
                if {"", ".", ".."} & set(steps) or "\0" in path + entry.linkname or len(steps) > _MAX_DEPTH:
                    raise bad_reply(f"an entry that is not inside the folder, {one_line(entry.name, 200)}")
                if found := _GIT_FOLDER.match(path):
                    if not is_new:
                        if found[0] == path:
                            stats.skip(path, "git's own files go only into a new folder")
                        continue
                    stats.repositories.add(f"{meant or target}/{found[0]}")
                if entry.issym() and not nofollow.link_stays_inside(path, entry.linkname):
                    stats.skip(path, "it is a link that leads out of the copy")
                    continue
                with _naming(f"{target}/{path}"), nofollow.descend(top, os.path.dirname(path)) as parent:
                    if entry.issym():
                        nofollow.put_link(parent, steps[-1], entry.linkname)
                        stats.add(files=1)
                    else:
                        _unpack(parent, steps[-1], entry, pieces, umask, stats)


def unpack_in_project(
    sandbox: SandboxRecord, stream: BinaryIO, target: str, transfer_limit: TransferLimit, stats: CopyStats
) -> None:
    """As a turn of its own. Nothing in the project changes until all has arrived."""
    inside, files, repositories = nofollow.below(target, sandbox.project) or "", {}, {}
    with scratch_folder(paths.private(Store(sandbox.project).folder).resolve()) as scratch:
        unpack(stream, draft := f"{scratch}/copy", transfer_limit, stats, target)
        sources = [draft] if os.path.lexists(draft) else []
        sources += [entry.path for _, entries in scan.walk(draft, ()) for entry in entries or ()]
        with incoming_turn(sandbox, "cp") as writer:
            for source in sources:
                path, found = (inside + source[len(draft) :]).lstrip("/"), os.lstat(source)
                before = writer.folder.version(path) if path else "folder"
                is_folder = stat.S_ISDIR(found.st_mode)
                if before and is_folder != versions.is_folder(before):
                    with _naming(f"{sandbox.project}/{path}"):
                        raise NotADirectoryError if is_folder else IsADirectoryError
                if is_folder and source != draft and source.endswith("/.git"):
                    repositories[os.path.dirname(path)] = source
                elif not (is_folder and before):
                    files[path] = Incoming(source, before, found.st_mode, found.st_mtime_ns)
            install(writer, files, repositories)


def _unpack(
    parent: int, name: str, entry: tarfile.TarInfo, pieces: Iterator[bytes], umask: int, stats: CopyStats
) -> None:
    """A folder or a regular file."""
    mode = entry.mode & 0o777 & ~umask
    if entry.isdir():
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, mode | 0o700, dir_fd=parent)
        os.close(os.open(name, nofollow.FOLDER, dir_fd=parent))
    elif entry.isreg():
        with nofollow.replacing(parent, name, mode, repeatable=True) as file:
            for piece in pieces:
                stats.add(size=file.write(piece))
            file.flush()
            with contextlib.suppress(OverflowError, ValueError):
                os.utime(file.fileno(), (entry.mtime, entry.mtime))
        stats.add(files=1)
    else:
        stats.skip(entry.name.removeprefix("./"), "it is not a file")


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except (NotADirectoryError, IsADirectoryError) as error:
        what = "a folder" if isinstance(error, IsADirectoryError) else "a file or a link"
        raise SbxError(f"cannot write {path}: {what} is in the way", "move it, or copy elsewhere") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
