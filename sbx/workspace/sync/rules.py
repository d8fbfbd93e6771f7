"""What the guest may not see, and what it may not put on the host. Nothing that it says is taken on trust."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable

from sbx.config.tables import FileSettings
from sbx.state.sandbox import SandboxRecord
from sbx.tree import nofollow, versions
from sbx.tree.reading import Reader
from sbx.tree.versions import ABSENT, FOLDER, Item
from sbx.workspace import casing, git, protection, scan
from sbx.workspace.hiding import Hider
from sbx.workspace.masks import PathMasks
from sbx.workspace.record import Workspace
from sbx.workspace.secret_files import SecretFilter, named_like_a_secret, plainly_public
from sbx.workspace.sync import git_files

_NAMES_PROGRAMS = re.compile(r"(^|/)\.git(/(modules/.+/)?(config|hooks(/.*)?))?$")


class Rules:
    def __init__(self, sandbox: SandboxRecord, settings: FileSettings, folder: Reader) -> None:
        self._folder, self._project = folder, sandbox.project
        self.git_is_read_only = sandbox.git == "ro"
        self._filter = SecretFilter(sandbox.project, sandbox.hide, settings.show)
        tracked = {f"{sandbox.project}/{path}" for path in Workspace.of(sandbox).tracked_secrets}
        self._hider = Hider(PathMasks(None, []), [sandbox.project], self._filter, tracked)
        self._has_globs = bool(sandbox.hide)
        # Files that a link with a secret's name leads to.
        self._linked: set[str] = set()
        # The versions of files with secrets' names that both sides have had, and that so are no secret.
        self._shared: dict[str, str] = {}
        self._read_only = self._inside(mount.host for mount in sandbox.mounts if mount.read_only)
        self._work_trees = {sandbox.project}
        self._obeyed: set[str] = set()
        # Folders of hooks that count in every work tree.
        self._hook_folders: set[str] = set()
        self._bare: dict[str, bool] = {}
        for place, entries in scan.walk(sandbox.project, folder.scope.own_names):
            names = [entry.name for entry in entries or ()]
            casing.require_case_sensitive(place, names)
            self._work_trees.update([place] if ".git" in names else [])
            self._follow_links(entry.path for entry in entries or () if entry.is_symlink())
        self._find_obeyed()

    def _inside(self, paths: Iterable[str]) -> set[str]:
        return {inside for path in paths if (inside := nofollow.below(path, self._project)) is not None}

    def _follow_links(self, links: Iterable[str]) -> None:
        if secret := [link for link in links if self._hider.wants(link, os.path.isdir(link))]:
            self._hider.hide(set(secret) - self._hider.harmless(secret, self._blobs))
            self._linked = self._inside(self._hider.paths())

    def update(self, changes: dict[str, str]) -> None:
        """Begin a round, with the host's changes."""
        self._bare.clear()
        self._follow_links(
            f"{self._project}/{path}" for path, each in changes.items() if versions.is_link(each)
        )
        if named := [path for path in changes if _NAMES_PROGRAMS.search(path) or path in self._obeyed]:
            tops = (
                f"{self._project}/{path}".partition("/.git")[0] for path in named if git_files.is_gits(path)
            )
            self._work_trees.update(tops)
            self._find_obeyed()

    def _find_obeyed(self) -> None:
        """The working files that the host's git runs as hooks, or reads as settings."""
        named, self._hook_folders = set(), set()
        for work_tree in self._work_trees:
            git_dir = git.git_dir_of(work_tree) or "/dev/null"
            own = {f"{git.common_dir(git_dir)}/hooks", *protection.named_by_settings(work_tree, git_dir)}
            # Husky's hooks are stubs for the scripts beside their folder.
            own |= {os.path.dirname(path) for path in map(os.path.normpath, own) if path.endswith("/_")}
            for path in map(os.path.normpath, own):
                if (inside := nofollow.below(path, work_tree)) and not git_files.is_gits(inside):
                    self._hook_folders.add(inside)
                named.add(path)
                with contextlib.suppress(OSError):
                    named.update(entry.path for entry in list(os.scandir(path)) if entry.is_symlink())
        self._obeyed = self._inside([*named, *map(os.path.realpath, named)]) - {""}

    def _blobs(self, paths: list[str]) -> dict[str, str]:
        return git.blobs(self._work_trees, paths)

    def hidden_among(self, found: dict[str, str]) -> list[str]:
        asked = (path for path in found if not git_files.is_gits(path)) if self._has_globs else ()
        return [path for path in asked if self._filter.hidden_by_glob(path, found[path] == FOLDER)]

    def is_secret(self, path: str, host: str, guest: str) -> bool:
        """Whether each side has its own file of this name."""
        if self._linked and _is_within(path, self._linked):
            return True
        if not self._has_globs and not named_like_a_secret(path.rpartition("/")[2]):
            return False
        actual, is_folder = f"{self._project}/{path}", FOLDER in (host, guest)
        if self._filter.hidden_by_glob(path, is_folder):
            return True
        if host == FOLDER or not self._hider.wants(actual, host == ABSENT and is_folder):
            return False
        if host == ABSENT or self._shared.get(path) == host:
            return False  # `objection` decides on a new one
        if self._hider.harmless([actual], self._blobs) and self._folder.version(path) == host:
            self._shared[path] = host
            return False
        return True

    def may_send(self, item: Item, guest: str) -> bool:
        """Asked about the very copy that would go, since the file may have changed since `is_secret`."""
        if git_files.is_gits(item.path):
            # A linked worktree is one only on the side that made it.
            is_pointer = git_files.kind(item.path, item.version) == "pointer" and item.version != ABSENT
            return not is_pointer or git_files.is_submodule_pointer(item)
        return not self.is_secret(item.path, item.version, guest)

    def objection(self, item: Item, host: str) -> str | None:
        """Why the guest's item may not replace the host's version. Empty if that goes without saying."""
        path, name = item.path, item.path.rpartition("/")[2]
        if "" in self._read_only or _is_within(path, self._read_only):
            return "it is in a read-only mount"
        guarded = self._read_only | self._obeyed
        is_above = any(each.startswith(f"{path}/") for each in guarded) or any(
            f"/{path}".endswith(f"/{each[:at]}") for each in self._hook_folders for at in _slashes(each)
        )
        if versions.is_link(item.version) and is_above:
            return "your git would run or obey what it leads to"
        if self._is_in_bare_repository(path):
            return "it is in a bare repository"
        if git_files.is_gits(path):
            kind = git_files.kind(path, item.version, host)
            if self.git_is_read_only:
                return "git is read-only" if kind in ("ref", "packed") else ""
            if kind is None or not git_files.is_well_formed(item, kind):
                return "" if kind in (None, "pointer") else "it is not what git writes there"
            return None
        if _is_within(path, self._obeyed) or any(f"/{each}/" in f"/{path}/" for each in self._hook_folders):
            return "" if item.version == FOLDER else "your git would run or obey it"
        if name == "HEAD" and git_files.makes_a_repository(item):
            return "it would make a bare repository"
        actual = f"{self._project}/{path}"
        if item.version not in (ABSENT, FOLDER) and self._hider.wants(actual, False):
            is_public = plainly_public(name, item.data(1 << 20)) or actual in self._blobs([actual])
            if versions.is_link(item.version) or not (is_public or host != ABSENT):
                return ""
            self._shared[path] = item.version
        return None

    def _is_in_bare_repository(self, path: str) -> bool:
        """One of the user's, since the guest can make none."""
        outer = f"/{path}/".partition("/.git/")[0][1:] + "/" if git_files.is_gits(path) else path
        for folder in ("", *(outer[: at + 1] for at in _slashes(outer) if at)):
            if folder not in self._bare:
                head = self._folder.read(f"{folder}HEAD")
                with head.content or contextlib.nullcontext():
                    self._bare[folder] = git_files.makes_a_repository(head)
            if self._bare[folder]:
                return True
        return False


def _slashes(path: str) -> list[int]:
    return [at for at, letter in enumerate(path) if letter == "/"]


def _is_within(path: str, tops: Collection[str]) -> bool:
    return bool(tops) and (path in tops or any(path[:at] in tops for at in _slashes(path)))
