"""Making a guest's repository usable again after a crash or other damage, with all that can still be read.

A crash empties or loses files that were not yet flushed. Git has no command that mends those, so this is the
one place that knows its files. The host then sends whatever is missing. It is never used on the host.
"""

import contextlib
import functools
import glob
import os
import re
import zlib
from collections.abc import Callable, Iterator

from sbx.tree import nofollow
from sbx.tree.git_values import GitError, blobs_in, lines
from sbx.tree.repository import Repository

_ID = re.compile(rb"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_VALUE = re.compile(_ID.pattern + rb"\n|ref: refs/\S+\n")
_PACKED = re.compile(rb"^(%s) (refs/\S+)$" % _ID.pattern, re.MULTILINE)
_MAX_EARLIER = 20


def repair(
    repository: Repository, sound: list[str], after_crash: bool, write: Callable[[str, bytes], None]
) -> None:
    """`sound` are commits whose history was on disk, unless it has been damaged since."""
    top = repository.common
    for path in _files(top) if after_crash else ():
        if path.endswith(".lock"):  # no program has survived to hold it
            os.unlink(path)
    if os.path.isdir(f"{top}/reftable"):
        raise GitError("a reftable cannot be repaired")
    for name in ("objects/", "refs/"):
        write(f"{top}/{name}", b"")
    if not _VALUE.fullmatch(nofollow.read(f"{top}/HEAD") or b""):
        write(f"{top}/HEAD", b"ref: refs/heads/none\n")
    if repository.attempt("config", "core.bare").stderr and os.path.exists(f"{top}/config"):
        os.rename(f"{top}/config", f"{top}/config.damaged")
    if not os.path.exists(f"{top}/config"):
        write(f"{top}/config", b"")
    repository.git("rev-parse", "--git-dir")  # or every ref would seem damaged
    _drop_damaged_objects(top)
    logged = (path[len(top) + 6 :] for path in _files(f"{top}/logs/refs/heads") if after_crash)
    refs = dict.fromkeys(logged, "") | _stored_refs(top)
    # Reading every tree of a long history takes minutes. A lost pack shows in the commits or the last trees.
    sound = sound if after_crash else []
    has_commits = not repository.attempt("rev-list", "--quiet", "--stdin", input=lines(sound)).returncode
    sound = sound if has_commits and repository.is_whole(sound, (), "--no-walk") else []

    def is_whole(*tips: str) -> bool:
        return repository.is_whole(tips, sound)

    if not (all(refs.values()) and is_whole(*refs.values())) or repository.attempt("for-each-ref").returncode:
        is_good = functools.cache(lambda tip: bool(tip) and is_whole(tip))
        for name, value in refs.items():
            earlier = [found[1] for _, found in reversed(_logged(f"{top}/logs/{name}"))][:_MAX_EARLIER]
            if whole := next(filter(is_good, [value, *earlier]), None):
                write(f"{top}/{name}", lines([whole]))
            elif name == "HEAD":
                write(f"{top}/HEAD", b"ref: refs/heads/none\n")
            else:
                _remove(f"{top}/{name}")
        _remove(f"{top}/packed-refs")
        # Or `git gc` fails on them. `git reflog expire --stale-fix` would also drop each commit with a
        # submodule.
        for path in list(_files(f"{top}/logs")):
            entries = _logged(path)
            named = {each for _, ids in entries[-_MAX_EARLIER:] for each in ids if each.strip("0")}
            if named and not is_whole(*named):
                bad = {each for each in named if not is_good(each)}
                write(path, b"".join(line for line, ids in entries if not bad.intersection(ids)))
    _repair_index(repository)


def _logged(path: str) -> list[tuple[bytes, list[str]]]:
    """Each line of a reflog, with its old and its new value."""
    entries = (nofollow.read(path, 64 << 20) or b"").splitlines(keepends=True)
    return [(line, [each.decode() for each in ids[:2]]) for line in entries if (ids := _ID.findall(line))[1:]]


def _files(top: str) -> Iterator[str]:
    return (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _stored_refs(top: str) -> dict[str, str]:
    """Without the symbolic ones. The value of a damaged one is empty."""
    packed = _PACKED.findall(nofollow.read(f"{top}/packed-refs", 1 << 30) or b"")
    refs = {os.fsdecode(name): value.decode() for value, name in packed}
    for path in (f"{top}/HEAD", *_files(f"{top}/refs")):
        content = nofollow.read(path) or b""
        if not (content.startswith(b"ref: ") or path.endswith(".lock")):
            refs[path[len(top) + 1 :]] = content.decode().strip() if _VALUE.fullmatch(content) else ""
    return refs


def _drop_damaged_objects(top: str) -> None:
    """Git would take such an object for present, and so never store it again."""
    for path in glob.glob(f"{glob.escape(top)}/objects/[0-9a-f][0-9a-f]/[0-9a-f]*"):
        reader = zlib.decompressobj()
        with contextlib.suppress(zlib.error), open(path, "rb") as file:
            while chunk := file.read(4096):
                reader.decompress(chunk)
        if not reader.eof:
            os.unlink(path)
    for index in glob.glob(f"{glob.escape(top)}/objects/pack/*.idx"):
        stem = index.removesuffix(".idx")
        # An index ends with its pack's checksum, and then its own.
        if len(end := _end(f"{stem}.pack", 20)) < 20 or not any(end) or end not in _end(index, 64):
            for path in glob.glob(f"{glob.escape(stem)}.*"):
                os.unlink(path)
    for name in ("info/commit-graph", "info/commit-graphs/commit-graph-chain", "pack/multi-pack-index"):
        _remove(f"{top}/objects/{name}")  # caches, which may name what is gone


def _end(path: str, size: int) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(-size, os.SEEK_END)
        return file.read()
    return b""


def _repair_index(repository: Repository) -> None:
    with contextlib.suppress(GitError):
        blobs = blobs_in(repository.read().staged.values())
        # A tree that the index remembers may be gone, too.
        has_trees = repository.is_whole((), (), "--indexed-objects")
        if os.path.exists(repository.index) and repository.existing(blobs) == blobs and has_trees:
            return
    _remove(repository.index)
    if repository.attempt("read-tree", "HEAD").returncode:
        repository.git("read-tree", "--empty")
