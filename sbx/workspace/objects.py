"""Taking git objects from a guest, for a clone and for a sync alike.

They are checked in a scratch repository. Only then does any of them reach the user's.
Git LFS is never run, since its filter is a program that a repository's settings choose.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from typing import IO

from sbx.base.errors import SbxError
from sbx.tree import nofollow
from sbx.workspace import git
from sbx.workspace.guest_scripts import bad_reply

_VERSION = b"version https://git-lfs.github.com/spec/v1\n"
_POINTER = re.compile(re.escape(_VERSION) + rb"(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\nsize \d+\n")
_MIN_POINTER, MAX_LFS_POINTER = 120, 1024
_CHUNK = 1 << 18


def lfs_object_named_by(pointer: bytes) -> str | None:
    """The path of a pointer's content, relative to a git folder. None if this is not a pointer."""
    found = _POINTER.fullmatch(pointer)
    return _place(found[1].decode()) if found else None


def _place(digest: str) -> str:
    return f"lfs/objects/{digest[:2]}/{digest[2:4]}/{digest}"


def lfs_objects_named_in(repository: git.Git, revisions: bytes, *how: str) -> set[str]:
    """The paths of the LFS objects that a `git.revision_range` refers to."""
    args = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any", *how, "--stdin")
    listed = repository.limited(*args, input=revisions)
    described = (line.split() for line in repository("cat-file", "--batch-check", input=listed).splitlines())
    blobs = (each for each in described if each[1] == b"blob")
    small = [name for name, _, size in blobs if _MIN_POINTER <= int(size) <= MAX_LFS_POINTER]
    found = set()
    for start in range(0, len(small), 5000):
        contents = repository("cat-file", "--batch", input=b"\n".join(small[start : start + 5000]) + b"\n")
        found |= {_place(digest.decode()) for digest in _POINTER.findall(contents)}
    return found


def find_lfs_object(name: str, git_dirs: Iterable[str]) -> str | None:
    return next((path for top in git_dirs if os.path.isfile(path := f"{top}/{name}")), None)


def fill_large_files(folder: str, filters: Mapping[str, str], git_dirs: Iterable[str]) -> None:
    """Replace the LFS pointers among these files with their content, where one of the repositories has it."""
    for path in (path for path, name in filters.items() if name == "lfs"):
        named = lfs_object_named_by(nofollow.read(f"{folder}/{path}", MAX_LFS_POINTER) or b"")
        if content := named and find_lfs_object(named, git_dirs):
            shutil.copyfile(content, f"{folder}/{path}")


def store_lfs_object(git_dir: str, pieces: Iterable[bytes]) -> bytes:
    """Keep content under its digest in a git folder of sbx's own. Returns its pointer."""
    digest, size = hashlib.sha256(), 0
    with tempfile.NamedTemporaryFile(dir=git_dir, delete=False) as temporary:
        for piece in pieces:
            digest.update(piece)
            size += temporary.write(piece)
    os.renames(temporary.name, f"{git_dir}/{_place(digest.hexdigest())}")
    return b"%soid sha256:%s\nsize %d\n" % (_VERSION, digest.hexdigest().encode(), size)


def lfs_clean(git_dir: str, path: str) -> bytes:
    """What git stores for a working file."""
    with nofollow.opened(path) as file:
        start = file.read(MAX_LFS_POINTER + 1)
        if not start or lfs_object_named_by(start):
            return start
        file.seek(0)
        return store_lfs_object(git_dir, iter(lambda: file.read(_CHUNK), b""))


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
    if lfs_object_named_by(store_lfs_object(scratch.git_dir, pieces)) != name:
        raise bad_reply("an LFS object that does not match its digest")
    with (
        nofollow.folder(common_dir) as top,
        nofollow.descend(top, os.path.dirname(name), making=True) as parent,
        nofollow.replacing(parent, os.path.basename(name), 0o644) as target,
        open(f"{scratch.git_dir}/{name}", "rb") as content,
    ):
        shutil.copyfileobj(content, target)
    os.unlink(f"{scratch.git_dir}/{name}")
