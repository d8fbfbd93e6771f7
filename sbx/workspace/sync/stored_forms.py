"""What the guest gets of a file with a git filter: the form that the index has, such as ciphertext."""

import io

from sbx.tree import versions
from sbx.tree.versions import ABSENT, Item
from sbx.workspace import git
from sbx.workspace.project_paths import ProjectPaths


class StoredForms:
    def __init__(self, paths: ProjectPaths) -> None:
        self._paths = paths
        # By path, the index's entry and the version of its content.
        self._known: dict[str, tuple[git.Entry | None, str]] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._known

    def version(self, path: str) -> str:
        found = self._paths.stored_form(path)
        entry = found[1] if found else None
        if path not in self._known or self._known[path][0] != entry:
            self._known[path] = entry, self.item(path).version
        return self._known[path][1]

    def item(self, path: str) -> Item:
        if not (found := self._paths.stored_form(path)):
            return Item(path, ABSENT)
        content = found[0].git("cat-file", "blob", found[1].blob)
        kind = "755" if found[1].mode == git.EXECUTABLE else "644"
        return Item(path, versions.of(kind, [content]), io.BytesIO(content))

    def forget(self, path: str) -> None:
        self._known.pop(path, None)
