"""Writing files for the host."""

import base64
import os
from pathlib import Path
from typing import Any

from sbx.guest.operations import operation

_OWNERS = {"root": 0, "agent": 1000}


def write_file(path: Path, data: bytes, mode: int = 0o644, owner: str = "root") -> None:
    """Replace a file in one step. Folders that are missing get the same owner."""
    uid = _OWNERS[owner]
    if not path.parent.is_dir():
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir()
                os.chown(folder, uid, uid)
    draft = f"{path}.sbx-new"
    handle = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, mode)
    with open(handle, "wb", buffering=0) as file:
        os.fchown(handle, uid, uid)
        os.fchmod(handle, mode)
        file.write(data)
    os.replace(draft, path)


@operation("write_files")
async def write_files(files: list[dict[str, Any]]) -> None:
    for file in files:
        data = file["text"].encode() if "text" in file else base64.b64decode(file["base64"])
        write_file(Path(file["path"]), data, file.get("mode", 0o644), file.get("owner", "root"))
