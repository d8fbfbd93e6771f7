"""Putting the files that `pull --apply` or `cp` brought into the project, as one turn."""

import contextlib
import io
import os
import stat
import time
from collections.abc import Iterator, Mapping
from typing import IO, Literal, NamedTuple

from sbx.errors import SbxError
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line, some
from sbx.tree import nofollow, versions
from sbx.tree.versions import ABSENT, HeldError, Item
from sbx.workspace.checkpoints import Store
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
def turn(sandbox: SandboxRecord, cause: Literal["pull", "cp"]) -> Iterator[Writer]:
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
            "mend the cause, and run the command again",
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
