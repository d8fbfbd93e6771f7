"""Whether a project can be synced."""

import contextlib
import os
from collections.abc import Sequence

from sbx.config.tables import FileSettings
from sbx.config.units import Size, show_size
from sbx.tree import leases, nofollow
from sbx.tree.wire import MAX_PATHS
from sbx.tree.writing import exchange
from sbx.workspace import git, scan


def obstacle(project: str, settings: FileSettings, own: Sequence[str]) -> str | None:
    """`own` are the names of further folders that stay on their side."""
    if git_dir := git.locate(project):
        if git_dir != f"{project}/.git":
            return "its repository is in another folder"
        if os.path.lexists(f"{git_dir}/objects/info/alternates"):
            return "its repository borrows objects from another"
        if os.path.lexists(f"{git_dir}/reftable"):
            return "its repository keeps its refs in a reftable"
    try:
        _try_safe_writes(project)
    except OSError as error:
        return f"files there cannot be replaced safely ({error.strerror})"
    return _excess(project, {*scan.DEPENDENCIES, "target", *settings.guest_only, *own}, settings.max_transfer)


def _excess(project: str, skipped: set[str], most: Size) -> str | None:
    """Half of the limit on paths is left for the work to come."""
    count = size = 0
    for top in (project, f"{project}/.git"):
        for _, entries in scan.walk(top, skipped):
            for entry in entries or ():
                with contextlib.suppress(OSError):
                    count, size = count + 1, size + entry.stat(follow_symlinks=False).st_size
            if count > MAX_PATHS // 2:
                return f"it has more than {MAX_PATHS // 2:,} files and folders"
            if size > most:
                return f"it is larger than files.max_transfer, {show_size(most)}"
    return None


def _try_safe_writes(project: str) -> None:
    """Network file systems and some others lack one of these."""
    names = [f".sbx-{os.urandom(4).hex()}.tmp" for _ in range(2)]
    with nofollow.folder(project) as parent, contextlib.ExitStack() as held:
        for name in names:
            with open(os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=parent), "wb") as file:
                os.link(f"/proc/self/fd/{file.fileno()}", name, dst_dir_fd=parent)
            held.callback(os.unlink, name, dir_fd=parent)
        exchange(parent, *names)
        with nofollow.open_in(parent, names[0]) as file:
            if not leases.take(file.fileno()):
                raise OSError(0, "it grants no leases")
