"""The guest's replica, as the host calls it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import IO, Any, TypeVar

import msgspec

from sbx.tree import versions
from sbx.tree.git_values import GitError
from sbx.tree.reading import Reader
from sbx.tree.replica import note_report, rebase
from sbx.tree.versions import ABSENT, Item
from sbx.tree.wire import MAX_PATHS, PROTOCOL, Wire, WireError, checked_path

T = TypeVar("T")
_File = IO[bytes] | None


class OtherProtocolError(EOFError):
    """The guest's end left without a word. It does that if it is from another release."""


def _checked(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, ValueError) as error:
        raise WireError(f"an answer cannot be read: {error}") from None


def _folders(paths: Iterable[str]) -> set[str]:
    return {path and checked_path(path) for path in paths}


class RemoteReplica:
    def __init__(self, wire: Wire, folder: Reader, scope: Mapping[str, object]) -> None:
        self._wire, self._folder = wire, folder
        try:
            wire.send({"protocol": PROTOCOL, **scope})
            wire.receive()
        except (EOFError, ConnectionError):
            raise OtherProtocolError from None
        self.base = wire.receive_table()
        if not all(each == "folder" or versions.is_valid(each) for each in self.base.values()):
            raise WireError("a file's version cannot be read")
        self.agreed_repositories = _checked(wire.receive(), dict[str, str])
        _folders(self.agreed_repositories)
        # The guest's last word on each path, where that is not its base.
        self.reported: dict[str, str] = {}
        self.repositories: set[str] = set()

    @property
    def is_dirty(self) -> bool:
        return self._wire.has_news or self._wire.connection.poll()

    def version(self, path: str) -> str:
        return self.reported.get(path, self.base.get(path, ABSENT))

    def tell(self, *request: str) -> None:
        """Send one of the requests of `serving.Server` that have no answer."""
        self._wire.send(request)

    def _ask(self, request: str, table: Mapping[str, str]) -> None:
        self._wire.send([request])
        self._wire.send_table(table)

    def _versions(self) -> dict[str, str]:
        found = self._wire.receive_table()
        if not all(map(versions.is_valid, found.values())):
            raise WireError("a file's version cannot be read")
        return found

    def begin(self) -> set[str]:
        """Begin a round. Returns the repositories that may have changed."""
        self._wire.send(["begin"])
        return _folders(_checked(self._wire.receive(), list[str]))

    def moves(self) -> dict[str, str]:
        self._wire.send(["moves"])
        moves = _checked(self._wire.receive(), dict[str, str])
        return {checked_path(new): checked_path(old) for new, old in moves.items()}

    def changes(self, also: Collection[str] = ()) -> dict[str, str]:
        self._ask("changes", dict.fromkeys(also, ""))
        found = self._versions()
        self.repositories = _folders(_checked(self._wire.receive(), list[str]))
        self._wire.has_news = False
        note_report(found, self.base, self.reported)
        if len(self.reported) > MAX_PATHS:
            raise WireError(f"it has more than {MAX_PATHS:,} files and folders")
        return found

    def move(self, old: str, new: str, version: str | None) -> bool:
        """Without a version, it is a folder that the guest has moved itself."""
        self._wire.send(["move", old, new, version])
        if self._wire.receive() is not True:
            return False
        rebase(old, new, self.reported)
        if version and not versions.is_folder(version):
            self.reported.pop(new, None)
        return True

    def _set_base(self, request: str, table: Mapping[str, str]) -> None:
        if table:
            self._ask(request, table)
        for path in table:
            self.reported.pop(path, None)

    def agree(self, agreed: Mapping[str, str]) -> None:
        self._set_base("agree", agreed)

    def forget(self, paths: Iterable[str]) -> None:
        self._set_base("forget", dict.fromkeys(paths, ""))

    def track(self, paths: Mapping[str, bool]) -> None:
        """Say for each whether the guest is to report it, whatever its rules say."""
        if paths:
            self._ask("track", {path: "yes" if is_tracked else "" for path, is_tracked in paths.items()})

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
        sent = []
        self._wire.send(["write"])
        for item, expected in items:
            self._wire.send_item(item, expected)
            sent.append(item.path)
        self._wire.send(None)
        failed = self._versions()
        for path in sent:
            self.reported.pop(path, None)
            if path in failed:
                self.reported[path] = failed[path] if versions.is_held(failed[path]) else versions.OWN
        return {path: self.reported[path] for path in sent if path in failed}

    def git(self, method: str, kind: Any = None, sent: _File = None, got: _File = None, **args: Any) -> Any:
        """Call a method of `GuestGit`, whose result must be of this `kind`. Raises GitError if that does."""
        self._wire.send(["git", method, args])
        self._wire.send_with_file(None, sent)
        answer = self._wire.receive_with_file(got, self._folder.max_size)
        result, error = _checked(answer, tuple[Any, str | None])
        if error is not None:
            raise GitError(error[:300])
        return _checked(result, kind)

    def save(self) -> bool:
        self._wire.send(["save"])
        return self._wire.receive() is True
