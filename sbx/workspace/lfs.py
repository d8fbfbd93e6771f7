"""Git LFS without running it: its filter is a program that a repository's settings choose."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable

from sbx.tree import nofollow
from sbx.workspace import git

_VERSION = b"version https://git-lfs.github.com/spec/v1\n"
_POINTER = re.compile(re.escape(_VERSION) + rb"(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\nsize \d+\n")
_MIN_POINTER, MAX_POINTER = 120, 1024
_CHUNK = 1 << 18


def object_named_by(pointer: bytes) -> str | None:
    """The path of a pointer's content, relative to a git folder. None if this is not a pointer."""
    found = _POINTER.fullmatch(pointer)
    return _place(found[1].decode()) if found else None


def _place(digest: str) -> str:
    return f"lfs/objects/{digest[:2]}/{digest[2:4]}/{digest}"


def objects_named_in(repository: git.Git, revisions: bytes, *how: str) -> set[str]:
    """The paths of the LFS objects that a `git.revision_range` refers to."""
    args = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any", *how, "--stdin")
    listed = repository.limited(*args, input=revisions)
    described = (line.split() for line in repository("cat-file", "--batch-check", input=listed).splitlines())
    small = [
        each[0] for each in described if each[1] == b"blob" and _MIN_POINTER <= int(each[2]) <= MAX_POINTER
    ]
    found = set()
    for start in range(0, len(small), 5000):
        contents = repository("cat-file", "--batch", input=b"\n".join(small[start : start + 5000]) + b"\n")
        found |= {_place(digest.decode()) for digest in _POINTER.findall(contents)}
    return found


def find(name: str, git_dirs: Iterable[str]) -> str | None:
    return next((path for top in git_dirs if os.path.isfile(path := f"{top}/{name}")), None)


def store(git_dir: str, pieces: Iterable[bytes]) -> bytes:
    """Keep content under its digest in a git folder of sbx's own. Returns its pointer."""
    digest, size = hashlib.sha256(), 0
    with tempfile.NamedTemporaryFile(dir=git_dir, delete=False) as temporary:
        for piece in pieces:
            digest.update(piece)
            size += temporary.write(piece)
    os.renames(temporary.name, f"{git_dir}/{_place(digest.hexdigest())}")
    return b"%soid sha256:%s\nsize %d\n" % (_VERSION, digest.hexdigest().encode(), size)


def clean(git_dir: str, path: str) -> bytes:
    """What git stores for a working file."""
    with nofollow.opened(path) as file:
        start = file.read(MAX_POINTER + 1)
        if not start or object_named_by(start):
            return start
        file.seek(0)
        return store(git_dir, iter(lambda: file.read(_CHUNK), b""))
