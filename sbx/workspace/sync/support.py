"""Whether a project can be synced."""

import contextlib
import os
from collections.abc import Sequence

from sbx.base.errors import SbxError
from sbx.base.values import Size, show_size
from sbx.config.settings import FileSettings
from sbx.sandbox.record import SandboxRecord
from sbx.tree import nofollow
from sbx.tree.places import Places
from sbx.tree.reading import Reader
from sbx.tree.wire import MAX_PATHS
from sbx.workspace import identity, scan, writer

# These count as ignored, except for what git tracks. What is in them suits only one machine.
DEPENDENCIES = (
    "node_modules",
    ".venv",
    ".tox",
    ".nox",
    "__pycache__",
    ".pytest_cache",
    ".mypy_cache",
    ".ruff_cache",
)


class ReplacedError(SbxError):
    """Something other than the project is at its path."""


def replaced(sandbox: SandboxRecord) -> ReplacedError:
    return ReplacedError(
        f"{sandbox.project} or its repository was moved, replaced or unmounted; put it back, or run "
        f"`sbx relocate {sandbox.name}` in the folder that is the project now",
        "the sandbox keeps its work meanwhile",
    )


def obstacle(project: str, settings: FileSettings, own: Sequence[str]) -> str | None:
    """`own` are the names of further folders that stay on their side."""
    try:
        with nofollow.folder(project) as parent:
            writer.try_safe_writes(parent, *(f".sbx-{os.urandom(4).hex()}.tmp" for _ in range(2)))
    except OSError as error:
        return f"files there cannot be replaced safely ({error.strerror})"
    with contextlib.closing(Reader(project, "")) as folder:
        places = Places(folder, [*DEPENDENCIES, *settings.guest_only, *own], identity.global_ignore(), ())
        return _excess(project, places, settings.max_transfer)


def _excess(project: str, places: Places, most: Size) -> str | None:
    """Half of the limit on paths is left for the work to come."""
    count = size = 0
    for _, entries in scan.walk(project, ()):
        for entry in list(entries or ()):
            path, is_folder = entry.path[len(project) + 1 :], scan.is_folder(entry)
            if entries and is_folder and (places.is_ignored(path, True) or places.in_worktree(path, True)):
                entries.remove(entry)
            elif is_folder or not places.is_ignored(path, False):
                with contextlib.suppress(OSError):
                    count, size = count + 1, size + entry.stat(follow_symlinks=False).st_size
        if count > MAX_PATHS // 2:
            return f"it has more than {MAX_PATHS // 2:,} files and folders that git does not ignore"
        if size > most:
            return f"what git does not ignore is larger than files.max_transfer, {show_size(most)}"
    return None
