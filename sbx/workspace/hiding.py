"""Keeping secret files covered in the share.

Nothing that a guest controls can uncover one. Git's index is its to write, so being tracked counts only if it
was so when the sandbox was made, or if the index has the very content of the file, which is then no news.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Collection, Iterable, Sequence

from sbx.workspace import nofollow, scan
from sbx.workspace.covers import Covers
from sbx.workspace.secrecy import Secrecy, plainly_public


def _is_blob(content: bytes, blob: str) -> bool:
    stored = b"blob %d\0%s" % (len(content), content)
    return hashlib.new("sha1" if len(blob) == 40 else "sha256", stored).hexdigest() == blob


class Hider:
    def __init__(
        self, covers: Covers, roots: Sequence[str], secrecy: Secrecy, tracked: Collection[str]
    ) -> None:
        self._covers = covers
        self._roots = roots
        self._secrecy = secrecy
        self._tracked = tracked
        self._turn = threading.Lock()
        # What is covered at each path that was found secret: itself, or the file that it is a link to.
        self._covered: dict[str, str] = {}

    def paths(self) -> list[str]:
        with self._turn:
            return sorted(set(self._covered.values()))

    def _relative(self, path: str) -> list[str]:
        return [inside for root in self._roots if (inside := nofollow.below(path, root))]

    def _by_glob(self, path: str, is_folder: bool) -> bool:
        return any(self._secrecy.hidden_by_glob(inside, is_folder) for inside in self._relative(path))

    def wants(self, path: str, is_folder: bool) -> bool:
        if self._by_glob(path, is_folder):
            return True
        if is_folder or path in self._tracked:
            return False
        return any(map(self._secrecy.secret_unless_tracked, self._relative(path)))

    def knows(self, path: str) -> bool:
        return path in self._covered

    def hide(self, paths: Iterable[str]) -> bool:
        """Returns whether any was in the open. `reconsider` uncovers what turns out to be no secret."""
        with self._turn:
            found = {}
            for path in paths:
                if not os.path.islink(path):
                    found[path] = path
                elif self._relative(target := os.path.realpath(path)) and (
                    os.path.isfile(target) or self._by_glob(path, os.path.isdir(target))
                ):
                    found[path] = target
            uncovered = self._covers.hide(found.values())
            self._covers.pin(path for path, target in found.items() if path != target)
            self._covered |= found
            return bool(uncovered)

    def harmless(self, paths: Iterable[str], blobs: Callable[[list[str]], dict[str, str]]) -> set[str]:
        """Those that need no cover after all. `blobs` says what git's index has for each of some paths."""
        asked = {path: os.path.realpath(path) for path in paths if not self._by_glob(path, False)}
        indexed, found = blobs(list(asked.values())), set()
        for path, actual in asked.items():
            content = nofollow.read(actual)
            in_git = content and actual in indexed and _is_blob(content, indexed[actual])
            if in_git or plainly_public(os.path.basename(path), content):
                found.add(path)
        return found

    def reconsider(self, blobs: Callable[[list[str]], dict[str, str]]) -> bool:
        """Returns whether any was uncovered."""
        with self._turn:
            self._covered = {path: at for path, at in self._covered.items() if os.path.lexists(at)}
            before = {path: scan.version(path) for path in self._covered}
        harmless = self.harmless(before, blobs)
        with self._turn:
            freed = {self._covered.pop(path) for path in harmless if scan.version(path) == before[path]}
            self._covers.show(freed - set(self._covered.values()))
        return bool(freed)
