"""Taking a checkpoint of a project's files and its `.git`."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator

from sbx.config.tables import FileSettings
from sbx.errors import SbxError
from sbx.state.files import write_atomic
from sbx.tree import versions
from sbx.tree.reading import Scope
from sbx.tree.versions import ABSENT, FOLDER, OWN, HeldError
from sbx.tree.writing import Folder
from sbx.workspace import git, scan
from sbx.workspace.checkpoints import Checkpoint, Store
from sbx.workspace.secret_files import named_like_a_secret
from sbx.workspace.sync import git_files

_CACHE_FORMAT = 1


class Inventory:
    """Use it under the store's lock."""

    def __init__(self, store: Store, settings: FileSettings, room: int, may_link: bool = False) -> None:
        """It stores at most `room` bytes. With `may_link`, no guest can write into a file of the project."""
        self._store, self._settings, self._room, self._may_link = store, settings, room, may_link
        self._cache = store.folder / "digests.json"
        self._ignored: set[str] = set()
        self._tracked: set[str] = set()
        # The reason for each file that users would expect in the checkpoint, and that is not.
        self.missed: dict[str, str] = {}

    def take(self, earlier: Collection[str] = ()) -> Checkpoint:
        """The `earlier` paths are taken even if they are ignored by now."""
        scope = Scope([], [], [], 1 << 62, "0" * 8)
        found = Checkpoint()
        with contextlib.closing(
            Folder(self._store.project, scope, str(self._store.folder), os.geteuid())
        ) as folder:
            with contextlib.suppress(FileNotFoundError, ValueError):
                if (cache := json.loads(self._cache.read_bytes()))["format"] == _CACHE_FORMAT:
                    folder.known = cache["known"]
            known, room = dict(folder.known), self._room
            # A link from an earlier checkpoint is no safe copy once a guest can write into the file.
            stored = {
                each.name
                for each in self._store.contents.iterdir()
                if self._may_link or each.stat().st_nlink == 1
            }
            for path, is_wanted in self._walk(folder, earlier):
                version = self._keep(folder, path, stored) if is_wanted else OWN
                if versions.is_held(version):
                    found.left_out.append(os.fsencode(path))
                    self.missed |= {path: version[1:]} if version != OWN else {}
                elif version != ABSENT:
                    found.files[os.fsencode(path)] = version
            if self._room != room:
                with contextlib.closing(Folder(str(self._store.folder.resolve()), scope, "", 0)) as own:
                    own.flush()
            if folder.known != known:
                kept = {path: each for path, each in folder.known.items() if os.fsencode(path) in found.files}
                write_atomic(self._cache, json.dumps({"format": _CACHE_FORMAT, "known": kept}).encode())
        return found

    def _walk(self, folder: Folder, earlier: Collection[str]) -> Iterator[tuple[str, bool]]:
        waiting = [("", False)]
        while waiting:
            top, is_ignored = waiting.pop()
            try:
                entries = folder.entries(top)
            except (OSError, HeldError):
                yield top, False
                continue
            if any(name == ".git" for name, _ in entries):
                self._ask_git(top)
            for name, is_folder in entries:
                path = f"{top}/{name}" if top else name
                ignored = is_ignored or self._is_ignored(path, name, is_folder)
                is_wanted = not ignored or path in earlier
                yield path, is_wanted
                if is_wanted and is_folder:
                    waiting.append((path, ignored))

    def _is_ignored(self, path: str, name: str, is_folder: bool) -> bool:
        if git_files.is_gits(path):
            return name.endswith(".lock")
        if path in self._ignored:
            return True
        # No copy is made of a secret, which no guest can reach anyway.
        is_usual = name in scan.DEPENDENCIES if is_folder else named_like_a_secret(name)
        return is_usual and path not in self._tracked

    def _ask_git(self, top: str) -> None:
        work_tree = os.path.join(self._store.project, top).rstrip("/")
        with contextlib.suppress(SbxError, OSError):
            if git_dir := git.locate(work_tree):
                repository = git.Git(git_dir, work_tree)
                listed = repository("ls-files", "-z", "-oi", "--exclude-standard", "--directory", timeout=120)
                self._ignored.update(os.path.join(top, path).rstrip("/") for path in git.split(listed))
                for path in git.split(repository("ls-files", "-z", timeout=120)):
                    path = os.path.join(top, path)
                    while path and path not in self._tracked:
                        self._tracked.add(path)
                        path = os.path.dirname(path)

    def _keep(self, folder: Folder, path: str, stored: set[str]) -> str:
        """Store the content. Returns the version, which is a held one if that is not possible."""
        try:
            parent, name = folder.locate(path)
            size = os.lstat(name, dir_fd=parent).st_size
            is_gits = git_files.is_gits(path)
            if size > self._settings.checkpoint_file_size and not is_gits:
                raise HeldError("it is larger than files.checkpoint_file_size")
            version = folder.version(path)
            if (
                version in (ABSENT, FOLDER)
                or versions.is_held(version)
                or version.rpartition(":")[2] in stored
            ):
                return version
            if not (
                is_gits and git_files.kind(path, version) == "object" and self._link(parent, name, version)
            ):
                if size > self._room:
                    raise HeldError("there is no room; see files.checkpoint_size")
                item = folder.read(path)
                if not item.content:
                    return item.version
                with item.content:
                    self._store.put(item)
                version, self._room = item.version, self._room - size - 1
        except FileNotFoundError:
            return ABSENT
        except (HeldError, OSError) as error:
            return versions.held(error)
        stored.add(version.rpartition(":")[2])
        return version

    def _link(self, parent: int, name: str, version: str) -> bool:
        with contextlib.suppress(OSError):
            if self._may_link:
                os.link(name, self._store.content(version), src_dir_fd=parent, follow_symlinks=False)
                return True
        return False
