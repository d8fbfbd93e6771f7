"""Reading and replacing files in the home folder for the agents' set-up. The host works out the contents."""

import base64
import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from sbx.guest.disks import LAYERS
from sbx.guest.files import replace_file
from sbx.guest.operations import operation

HOME = Path("/home/agent")
COMMANDS = Path("/usr/local/bin")
_BUDGET = 2560 * 1024


def _contents(path: Path, limit: int) -> bytes | None:
    """None if it is absent. Raises OSError for what is too large, or no plain file."""
    if not path.exists():
        return None
    if not path.is_file() or path.stat().st_size > limit:
        raise OSError("it is too large, or not a plain file")
    return path.read_bytes()


@operation("home_read")
async def read(paths: list[str]) -> dict[str, str | None]:
    """Base64, or None for a file that is absent. A file that cannot be read is left out."""
    found: dict[str, str | None] = {}
    left = _BUDGET
    for path in paths:
        with contextlib.suppress(OSError):
            data = _contents(HOME / path, left)
            left -= len(data or b"")
            found[path] = None if data is None else base64.b64encode(data).decode()
    return found


@operation("home_swap")
async def swap(changes: list[dict[str, Any]]) -> list[str]:
    """Replace or delete each file that still has the SHA-256 `was` (None: absent). Returns those done."""
    done = []
    for change in changes:
        with contextlib.suppress(OSError):
            path = Path(os.path.realpath(HOME / change["path"]))
            before = _contents(path, _BUDGET)
            if change["was"] != (None if before is None else hashlib.sha256(before).hexdigest()):
                continue
            if change["base64"] is None:
                path.unlink(missing_ok=True)
            else:
                owner = HOME.stat()
                replace_file(
                    path, base64.b64decode(change["base64"]), change["mode"], owner.st_uid, owner.st_gid
                )
            done.append(change["path"])
    return done


@operation("home_holds")
async def holds(path: str, text: str) -> bool:
    """Whether the file contains `text`. Checked here so that a login token never leaves the guest."""
    try:
        data = _contents(HOME / path, _BUDGET)
    except OSError:
        return False
    return bool(data) and text.lower().encode() in (data or b"").lower()


@operation("link_programs")
async def link_programs(programs: dict[str, str]) -> None:
    """Put programs of layers on the PATH, unless the user has installed one of that name there."""
    for name, target in programs.items():
        link, wanted = COMMANDS / name, LAYERS / target
        with contextlib.suppress(OSError):
            if link.is_symlink() and link.readlink() != wanted and link.readlink().is_relative_to(LAYERS):
                link.unlink()
            link.symlink_to(wanted)
