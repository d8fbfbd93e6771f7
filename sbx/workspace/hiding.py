"""Keeping secret files hidden in the share.

A guest must not be able to unhide one, and it can write git's index. So a file counts as tracked only if it
was tracked when the sandbox was made, or if the index has its exact content, which the guest then knows
already.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Collection, Iterable, Sequence

from sbx.tree import nofollow
from sbx.workspace import scan
from sbx.workspace.masks import PathMasks
from sbx.workspace.secret_files import SecretFilter, plainly_public
from sbx.workspace.treatment import Facts, treatment


def _is_blob(content: bytes, blob: str) -> bool:
    stored = b"blob %d\0%s" % (len(content), content)
    return hashlib.new("sha1" if len(blob) == 40 else "sha256", stored).hexdigest() == blob


class Hider:
    def __init__(
        self, masks: PathMasks, roots: Sequence[str], secret_filter: SecretFilter, tracked: Collection[str]
    ) -> None:
        self._masks = masks
        self._roots = roots
        self._filter = secret_filter
        self._tracked = tracked
        self._lock = threading.Lock()
        # For each secret path, the path that is masked: itself, or its target if it is a link.
        self._masked: dict[str, str] = {}

    def paths(self) -> list[str]:
        with self._lock:
            return sorted(set(self._masked.values()))

    def _relative(self, path: str) -> list[str]:
        return [inside for root in self._roots if (inside := nofollow.below(path, root))]

    def _by_glob(self, path: str, is_folder: bool) -> bool:
        return any(self._filter.hidden_by_glob(inside, is_folder) for inside in self._relative(path))

    def wants(self, path: str, is_folder: bool) -> bool:
        is_secret = not is_folder and any(map(self._filter.secret_unless_tracked, self._relative(path)))
        facts = Facts(hidden=self._by_glob(path, is_folder), secret=is_secret, tracked=path in self._tracked)
        return not treatment(facts).reaches_guest

    def knows(self, path: str) -> bool:
        return path in self._masked

    def hide(self, paths: Iterable[str]) -> bool:
        """Returns whether any was readable until now. `reconsider` unhides those that prove harmless."""
        with self._lock:
            found = {}
            for path in paths:
                if not os.path.islink(path):
                    found[path] = path
                elif self._relative(target := os.path.realpath(path)) and (
                    os.path.isfile(target) or self._by_glob(path, os.path.isdir(target))
                ):
                    found[path] = target
            unmasked = self._masks.hide(found.values())
            self._masks.pin(path for path, target in found.items() if path != target)
            self._masked |= found
            return bool(unmasked)

    def harmless(self, paths: Iterable[str], blobs: Callable[[list[str]], dict[str, str]]) -> set[str]:
        """The paths that need not be hidden. `blobs` looks paths up in git's index."""
        asked = {path: os.path.realpath(path) for path in paths if not self._by_glob(path, False)}
        indexed, found = blobs(list(asked.values())), set()
        for path, actual in asked.items():
            content = nofollow.read(actual)
            in_git = content and actual in indexed and _is_blob(content, indexed[actual])
            if in_git or plainly_public(os.path.basename(path), content):
                found.add(path)
        return found

    def reconsider(self, blobs: Callable[[list[str]], dict[str, str]]) -> bool:
        """Unhide the files that are harmless now. Returns whether there were any."""
        with self._lock:
            self._masked = {path: at for path, at in self._masked.items() if os.path.lexists(at)}
            before = {path: scan.version(path) for path in self._masked}
        harmless = self.harmless(before, blobs)
        with self._lock:
            freed = {self._masked.pop(path) for path in harmless if scan.version(path) == before[path]}
            self._masks.show(freed - set(self._masked.values()))
        return bool(freed)
