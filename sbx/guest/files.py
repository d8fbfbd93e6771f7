"""Writing files for the host."""

import base64
import os
from pathlib import Path
from typing import Any

from sbx.guest.operations import operation

AGENT = 1000
_OWNERS = {"root": 0, "agent": AGENT}


def make_folder(path: Path | str, uid: int = AGENT, gid: int = AGENT) -> None:
    """Missing parents get the same owner, so that the agent can make a worktree beside the project."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path), uid, gid)
        os.mkdir(path)
        os.chown(path, uid, gid)


def include_in_gitconfig(path: Path | str) -> None:
    with open("/etc/gitconfig", "a+", errors="replace") as file:
        file.seek(0)
        if str(path) not in file.read():
            file.write(f"\n[include]\n\tpath = {path}\n")


def replace_file(path: Path, data: bytes, mode: int, uid: int, gid: int) -> None:
    """Replace a file atomically. Missing folders get the same owner."""
    make_folder(path.parent, uid, gid)
    temporary = path.with_name(f".sbx-{os.urandom(4).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchown(file.fileno(), uid, gid)
            os.fchmod(file.fileno(), mode)
            file.write(data)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def write_file(path: Path, data: bytes, mode: int = 0o644, owner: str = "root") -> None:
    replace_file(path, data, mode, _OWNERS[owner], _OWNERS[owner])


@operation("write_files")
async def write_files(files: list[dict[str, Any]]) -> None:
    for file in files:
        if file.get("if_missing") and os.path.lexists(file["path"]):
            continue
        data = file["text"].encode() if "text" in file else base64.b64decode(file["base64"])
        write_file(Path(file["path"]), data, file.get("mode", 0o644), file.get("owner", "root"))
