"""The guest's replica, as the host calls it."""

from collections.abc import Collection, Iterable, Iterator

from sbx.tree import versions
from sbx.tree.reading import Reader
from sbx.tree.versions import Item
from sbx.tree.wire import Wire, WireError


class RemoteReplica:
    def __init__(self, wire: Wire, folder: Reader) -> None:
        self._wire, self._folder = wire, folder
        wire.send(folder.scope)
        self.base = wire.receive_table()

    @property
    def is_dirty(self) -> bool:
        return self._wire.has_news or self._wire.connection.poll()

    def _ask(self, request: str, table: dict[str, str]) -> None:
        self._wire.send(request)
        self._wire.send_table(table)

    def _versions(self) -> dict[str, str]:
        found = self._wire.receive_table()
        if not all(map(versions.is_valid, found.values())):
            raise WireError("a file's version cannot be read")
        return found

    def changes(self, also: Collection[str] = ()) -> dict[str, str]:
        self._ask("changes", dict.fromkeys(also, ""))
        found = self._versions()
        self._wire.has_news = False
        return found

    def agree(self, agreed: dict[str, str]) -> None:
        if agreed:
            self._ask("agree", agreed)

    def read(self, paths: Collection[str]) -> Iterator[Item]:
        """Take them all before the next call."""
        if not paths:
            return
        self._ask("read", dict.fromkeys(paths, ""))
        asked = iter(paths)
        for item, _ in self._wire.receive_items(self._folder):
            if item.path != next(asked, None):
                raise WireError("a file came that was not asked for")
            yield item
        if next(asked, None):
            raise WireError("a file is missing from an answer")

    def write(self, items: Iterable[tuple[Item, str]]) -> dict[str, str]:
        self._wire.send("write")
        for item, expected in items:
            self._wire.send_item(item, expected)
        self._wire.send(None)
        return self._versions()

    def save(self) -> bool:
        self._wire.send("save")
        return self._wire.receive() is True

    def draft(self) -> None:
        """Start to save what is agreed now. It counts only after `commit`. Neither has an answer."""
        self._wire.send("draft")

    def commit(self) -> None:
        self._wire.send("commit")
