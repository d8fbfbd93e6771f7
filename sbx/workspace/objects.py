"""Taking git objects from a guest, for a clone and for a sync alike.

They are checked in a scratch repository. Only then does any of them reach the user's.
"""

import os
import shutil
from collections.abc import Collection, Iterable
from typing import IO

from sbx.errors import SbxError
from sbx.tree import nofollow
from sbx.workspace import git, lfs
from sbx.workspace.guest_scripts import bad_reply


def check(
    scratch: git.Git, pack: IO[bytes], tips: Iterable[str], known: Collection[str], partial: bool
) -> None:
    """Add the pack to the scratch repository, if it passes git's strict checks and completes `tips`."""
    pack.seek(0)
    try:
        # --strict fails on a partial clone's absent objects. There, rev-list alone checks connectivity.
        scratch.index_pack(pack, "--fix-thin", "--fsck-objects" if partial else "--strict")
        missing = "--missing=allow-promisor" if partial else "--missing=error"
        asked = git.revision_range(tips, known)
        scratch("rev-list", "--objects", "--quiet", missing, "--stdin", input=asked)
        if partial:  # since git 2.45, --missing lets even a tip be absent
            scratch("rev-list", "--quiet", "--stdin", input=asked)
    except SbxError as error:
        if "disk is full" in error.message:
            raise
        raise bad_reply(f"objects that git refuses: {error.message}") from None


def add_large_file(scratch: git.Git, common_dir: str, name: str, pieces: Iterable[bytes]) -> None:
    """An LFS object goes to the user's repository, if it is what its name says."""
    if lfs.object_named_by(lfs.store(scratch.git_dir, pieces)) != name:
        raise bad_reply("an LFS object that does not match its digest")
    with (
        nofollow.folder(common_dir) as top,
        nofollow.descend(top, os.path.dirname(name), making=True) as parent,
        nofollow.replacing(parent, os.path.basename(name), 0o644) as target,
        open(f"{scratch.git_dir}/{name}", "rb") as content,
    ):
        shutil.copyfileobj(content, target)
    os.unlink(f"{scratch.git_dir}/{name}")
