"""Finding a file's content by its version: in the journal, in the checkpoints, or in the project."""

import contextlib
from collections.abc import Iterator, Sequence

from sbx.tree import versions
from sbx.tree.reading import Reader
from sbx.tree.versions import HeldError, Item
from sbx.workspace.checkpoints import Store
from sbx.workspace.journal import Log


class Contents:
    def __init__(self, logs: Sequence[Log], store: Store, project: Reader | None = None) -> None:
        self.logs, self._store, self._project = logs, store, project

    @contextlib.contextmanager
    def opened(self, path: str, version: str) -> Iterator[Item]:
        """Raises HeldError if there is no sound copy."""
        if not version or versions.is_folder(version):
            yield Item(path, version)
            return
        with contextlib.ExitStack() as held:
            yield self._find(path, version, held)

    def _find(self, path: str, version: str, held: contextlib.ExitStack) -> Item:
        why = "its content was not kept"
        sources: list[Log | Store] = [log for log in self.logs if log.has(version)]
        for source in (*sources, self._store):
            try:
                return held.enter_context(source.opened(path, version))
            except HeldError as error:
                why = str(error)
            except FileNotFoundError:
                continue
        if self._project and (item := self._project.read(path)).content:
            held.enter_context(item.content)
            if versions.digest_of(item.version) == versions.digest_of(version):
                return item._replace(version=version)
        raise HeldError(why)

    def data(self, path: str, version: str, limit: int) -> bytes | None:
        """None if it cannot be had, or is larger."""
        with contextlib.suppress(HeldError, OSError), self.opened(path, version) as item:
            return item.data() if item.size() <= limit else None
        return None
