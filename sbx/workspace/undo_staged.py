"""Taking a turn's changes out of what the user has staged since, or their next commit would have them."""

import contextlib
import functools
import os

from sbx.tree import versions
from sbx.tree.git_values import GitError, Update, checkout_of
from sbx.tree.repository import Repository
from sbx.tree.versions import HeldError
from sbx.workspace.contents import Contents
from sbx.workspace.delta import Chain, Delta, git_path, net
from sbx.workspace.undo_files import MAX_MERGED, Outcome, merge_texts
from sbx.workspace.writer import Writer, open_repository

_REMAINS = "what you staged may still hold the turn's change; `git diff --cached` shows it"


class _ConflictError(Exception):
    pass


def take_back(writer: Writer, contents: Contents, outcome: Outcome, delta: Delta) -> None:
    """Call it after the turn's own staging is taken back, and before its files are."""

    @functools.cache
    def repository_of(folder: str) -> str:
        is_top = not folder or writer.folder.stat(f"{folder}/.git")
        return folder if is_top else repository_of(os.path.dirname(folder))

    by_place: dict[str, dict[str, Chain]] = {}
    for path, chain in delta.files.items():
        place = repository_of(os.path.dirname(path))
        by_place.setdefault(place, {})[path.removeprefix(f"{place}/")] = chain
    for place, files in by_place.items():
        if repository := open_repository(writer.folder.top, place):
            try:
                _Unstaging(writer, contents, outcome, repository, place).run(files, delta)
            except (GitError, HeldError, OSError) as error:
                outcome.failed[git_path(place, "staged", "")] = str(error)


class _Unstaging:
    def __init__(
        self, writer: Writer, contents: Contents, outcome: Outcome, repository: Repository, place: str
    ) -> None:
        self._writer, self._contents, self._outcome = writer, contents, outcome
        self._repository, self._place = repository, place

    def run(self, files: dict[str, Chain], delta: Delta) -> None:
        state = self._repository.read()
        before, staged = checkout_of(state), dict(state.staged)
        for name in files.keys() & staged.keys():
            own = delta.git.get(self._place, {}).get(("staged", name), ())
            if any(old == staged[name] for old, _ in own) or staged[name][:2] not in ("", "10"):
                continue
            try:
                entry = self._without(os.path.join(self._place, name), staged[name], files[name])
            except _ConflictError:
                self._outcome.kept[f"{git_path(self._place, 'staged', '')} for {name}"] = _REMAINS
                continue
            if entry != staged[name]:
                staged[name] = entry
                if entry == self._committed(before.commit, name):
                    del staged[name]
        if staged != state.staged:
            update = Update({}, (before, before._replace(staged=staged)))
            for why in self._writer.update(self._repository, update, state.refs.values()).values():
                raise GitError(why)

    def _committed(self, commit: str, name: str) -> str:
        with contextlib.suppress(GitError, ValueError):
            listed = self._repository.git("--literal-pathspecs", "ls-tree", "-z", commit, "--", name)
            mode, _, blob = listed.partition("\t")[0].split()
            return f"{mode} {blob}"
        return ""

    def _without(self, path: str, entry: str, chain: Chain) -> str:
        """The entry with each step of the working file taken back in its content."""
        mode = entry[:6]
        ours = os.fsencode(self._repository.git("cat-file", "blob", entry[7:])) if entry else None
        for old, new in reversed(net(chain)):
            theirs, base = self._content(path, old), self._content(path, new)
            if ours == base:
                is_executable = theirs is not None and versions.mode_of(old) & 0o100
                ours, mode = theirs, "100755" if is_executable else "100644"
            elif base is not None and ours != theirs:
                ours = merge_texts([ours, base, theirs], self._spool)
                if ours is None:
                    raise _ConflictError
        if ours is None:
            return ""
        blob = self._repository.git("hash-object", "-w", "--no-filters", "--stdin", input=ours)
        return f"{mode} {blob.strip()}"

    @property
    def _spool(self) -> str:
        return self._writer.folder.spool

    def _content(self, path: str, version: str) -> bytes | None:
        """None for no file."""
        if not version or versions.is_folder(version):
            return None
        if versions.is_link(version) or (found := self._contents.data(path, version, MAX_MERGED)) is None:
            raise _ConflictError
        return found
