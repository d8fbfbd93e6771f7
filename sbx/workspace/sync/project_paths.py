"""The facts about the paths of a synced project, for `treatment`. None of them comes from a guest."""

import contextlib
import itertools
import os
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from sbx.base.errors import SbxError
from sbx.config.settings import FileSettings, load_settings
from sbx.sandbox.record import SandboxRecord
from sbx.tree import ignoring, nofollow, versions
from sbx.tree.git_values import Entries
from sbx.tree.places import Places
from sbx.tree.reading import Reader, identity_of
from sbx.tree.versions import CHUNK, Item
from sbx.workspace import git, identity, own_files, scan, secret_files
from sbx.workspace.own_files import FOR_GOOD, OwnFiles
from sbx.workspace.record import Workspace
from sbx.workspace.sync.project_repository import ProjectRepository, is_host_setting
from sbx.workspace.treatment import Facts, Treatment, treatment

_INSTRUCTIONS = {
    "CLAUDE.md",
    "CLAUDE.local.md",
    "AGENTS.md",
    "AGENTS.override.md",
    "GEMINI.md",
    ".cursorrules",
}
# Of a hidden folder, so many entries are known again after a move.
_MAX_REMEMBERED = 2000


class ProjectPaths:
    """Paths are from the top of the project. `path in paths` says whether git tracks one."""

    def __init__(
        self,
        sandbox: SandboxRecord,
        settings: FileSettings,
        folder: Reader,
        agreed: Collection[str],
        own_names: Iterable[str],
        ignore: str,
    ) -> None:
        """`agreed` are the paths that both sides have. `own_names` and `ignore` are as for `Places`."""
        self.folder, self.agreed, self._project, self._tag = folder, agreed, sandbox.project, sandbox.id[:8]
        self.secrets = secret_files.SecretFilter(sandbox.project, sandbox.hide, settings.show)
        self.included = included(sandbox, settings)
        self.places = Places(folder, own_names, ignore, self)
        if sandbox.task:
            self.places.submodules = {each.git_dir for each in Workspace.of(sandbox).repositories}
        self.places.on_rules = self._note_rules
        self.places.excluded_in = self._excluded_in
        # By repository, the rules of its info/exclude as they were last read.
        self._excludes: dict[str, list[str]] = {}
        self._read_only = self._inside(mount.host for mount in sandbox.mounts if mount.read_only)
        self._repositories: dict[str, ProjectRepository] = {}
        # The folders of those that git cannot read. Nothing in them crosses, since their filters are not
        # known.
        self._unreadable: set[str] = set()
        # What links with the names of secrets lead to, and those with the names of settings.
        self._linked_secrets: set[str] = set()
        self._linked_settings: set[str] = set()
        self._obeyed: set[str] = set()
        # The paths and folders whose treatment may have changed without an event of their own.
        self.changed: set[str] = set()
        self.changed_trees: set[str] = set()
        # Those that were found withheld. To a replica they look as they did while they were ignored.
        self.withheld: set[str] = set()
        # Tracked files that could not be sent so far. The guest's git must not take them for deleted.
        self.unsent: list[str] = []
        self._own_stamp: object = 0
        self._by_inode: dict[int, str] = {}
        self._unsaved: list[Callable[[OwnFiles], object]] = []
        self._load()
        self.is_first = not self.own.ignore_files

    def _inside(self, paths: Iterable[str]) -> set[str]:
        return {inside for path in paths if (inside := nofollow.below(path, self._project)) is not None}

    def _load(self) -> None:
        place = own_files.place(self._project)
        if (stamp := scan.version(str(place))) != self._own_stamp:
            self._own_stamp, self.own = stamp, OwnFiles.load_or_new(place)
            for change in self._unsaved:
                change(self.own)
            self._by_inode |= {int(each.partition(":")[0]): each for each in self.own.hidden.values()}

    def remember(self, change: Callable[[OwnFiles], object]) -> None:
        """It counts at once, and is stored by `save`."""
        change(self.own)
        self._unsaved.append(change)

    def save(self) -> None:
        if self._unsaved:
            with OwnFiles.edit(own_files.place(self._project)) as own:
                for change in self._unsaved:
                    change(own)
                own.hidden = {path: each for path, each in own.hidden.items() if self.folder.stat(path)}
            self._unsaved.clear()

    def _note_rules(self, folder: str, text: str) -> None:
        self._load()
        known = self.own.ignore_files.get(folder)
        if (known.lines if known else []) != ignoring.rules_in(text):
            repository = self._nearest(f"{folder}/.gitignore")
            is_gits = not text or bool(repository and repository.has_written(os.fsencode(text)))
            author: own_files.Author = "git" if is_gits and not self.is_first else "user"
            self.remember(lambda own: own.note_rules(folder, text, author))

    def _excluded_in(self, folder: str, exclude: str) -> str:
        self._note_excludes(folder, ignoring.rules_in(exclude))
        return found.excluded if (found := self.repository(folder)) else ""

    def _note_excludes(self, folder: str, rules: list[str]) -> None:
        """If they all go, as with their repository, they still cover the files that are there."""
        if (earlier := self._excludes.get(folder)) and not rules:
            now = time.time_ns()
            self.remember(lambda own: own.drop_rules(folder, earlier, now))
        self._excludes[folder] = rules

    def repository(self, path: str) -> ProjectRepository | None:
        """The one whose work tree is this folder."""
        found, git_dir = self._repositories.get(path), self.places.repositories.get(path)
        if found and found.git.git_dir == git_dir:
            return found
        self._drop(path)
        if not git_dir or path in self._unreadable:
            return None
        try:
            found = self._repositories[path] = ProjectRepository(self._project, path, git_dir, self._tag)
            found.values.tidy()
            self._note_settings(found)
            self._note_index(found)
        except (SbxError, OSError):
            self._repositories.pop(path, None)
            if not path:
                raise
            self._unreadable.add(path)
            return None
        return found

    def _drop(self, path: str) -> None:
        if self._repositories.pop(path, None):
            self._note_excludes(path, [])
            self.changed_trees.add(path)

    def _nearest(self, path: str) -> ProjectRepository | None:
        above = (*nofollow.parents(path), "")
        return self.repository(next((each for each in above if each in self.places.repositories), ""))

    def __contains__(self, path: object) -> bool:
        assert isinstance(path, str)
        return self.is_tracked(path, False)

    def is_tracked(self, path: str, is_folder: bool) -> bool:
        is_alone = self.places.repositories.keys() <= {""}
        found = self.repository("") if is_alone else self._nearest(path)
        if found and is_folder and path in self.own.planted and path not in self.agreed:
            return not self.folder.stat(path)
        return bool(found and (path in found.tracked or (is_folder and path in found.folders)))

    def refresh(self) -> None:
        """Catch up with git's settings and indexes. It is cheap while they are unchanged."""
        self._load()
        for path in list(self._unreadable):
            self._unreadable.remove(path)
            self.changed_trees.update([path] if self.repository(path) else [])
        for path, repository in list(self._repositories.items()):
            is_same = identity_of(repository.common) == repository.identity
            if not (is_same and self.folder.stat(f"{repository.prefix}.git")):
                self._drop(path)
                self.places.repositories.pop(path, None)
                self.places.forget()
                continue
            with contextlib.suppress(SbxError):  # git is writing it, or the user's own git fails too
                if repository.reread_settings():
                    self._note_settings(repository)
                self._note_index(repository)
            if repository.reread_excludes():
                self.places.forget()
                self.changed_trees.add(path)

    def _note_settings(self, repository: ProjectRepository) -> None:
        self._obeyed = self._obeyed_by(self._repositories.values())
        if repository.filters:
            self.find_filtered(repository.tracked)
        elif stale := {path for path in self.own.filtered if self._nearest(path) is repository}:
            self.remember(lambda own: own.filtered.difference_update(stale))
            self.changed |= stale

    def _obeyed_by(self, repositories: Iterable[ProjectRepository]) -> set[str]:
        return self._inside(path for each in repositories for path in each.obeyed) - {""}

    def _note_index(self, repository: ProjectRepository) -> None:
        private = repository.private
        if (changed := repository.reread_index()) is not None:
            if untracked := private - repository.tracked:  # as by the guest's commit of a rename
                self.remember(lambda own: own.skipped.update(untracked))
            if tracked := self.own.skipped & repository.tracked:
                self.remember(lambda own: own.skipped.difference_update(tracked))
            self.changed |= changed
            self.find_filtered(changed)
            self.changed |= self.own.filtered & repository.tracked
        repository.other_rules.refresh()

    def find_filtered(self, paths: Collection[str]) -> None:
        """Call it for paths before their treatment counts. Asking git about each by itself would be slow."""
        for repository in [each for each in self._repositories.values() if each.filters]:
            asked = [path for path in paths if self._nearest(path) is repository]
            if any(os.path.basename(path) == ".gitattributes" for path in asked):
                asked += repository.tracked
            found = repository.filtered_among(asked) - self.own.filtered
            if new := {path for path in found if not os.path.isdir(f"{self._project}/{path}")}:
                self.remember(lambda own, new=new: own.filtered.update(new))  # type: ignore[misc]
                self.changed |= new

    def treatment(
        self, path: str, is_folder: bool, item: Item | None = None, is_link: bool = False
    ) -> Treatment:
        """`item` is what would cross, if it is at hand. Without it, the host's file is judged."""
        return treatment(self._facts(path, is_folder, item, is_link))

    def if_untracked(self, path: str, is_folder: bool = False) -> Treatment:
        return treatment(self._facts(path, is_folder, None, False)._replace(tracked=False))

    def _facts(self, path: str, is_folder: bool, item: Item | None, is_link: bool) -> Facts:
        folder, _, name = path.rpartition("/")
        is_ignored = self.places.is_ignored(path, is_folder)
        is_tracked = self.is_tracked(path, is_folder)
        is_ignored |= nofollow.is_within(folder, self._unreadable)
        return Facts(
            hidden=self.secrets.hidden_by_glob(path, is_folder)
            or nofollow.is_within(path, self._linked_secrets),
            secret=not is_folder
            and self.secrets.secret_unless_tracked(path)
            and not self._is_public(path, item),
            tracked=is_tracked,
            ignored=is_ignored,
            included=self.included.includes(path, is_folder),
            instructions=name in _INSTRUCTIONS and not is_folder and not self.places.of(folder).is_ignored,
            in_worktree=self.places.in_worktree(path, is_folder),
            filtered=not is_folder and self.is_filtered(path),
            was_own=not (is_ignored or is_tracked) and self._was_own(path, is_folder),
            read_only=self._holds(self._read_only, path, is_link),
            runs_on_host=self._runs_on_host(path, name, is_link),
        )

    def is_filtered(self, path: str) -> bool:
        """Whether git stores something else than the working file holds, on purpose."""
        return (
            path in self.own.filtered
            or (path in self.own.skipped and bool(self.folder.stat(path)))
            or any(path in each.private for each in self._repositories.values())
        )

    def _is_public(self, path: str, item: Item | None) -> bool:
        if not secret_files.may_be_public(name := os.path.basename(path)):
            return False
        if item and item.content:
            return item.size() <= 1 << 20 and secret_files.plainly_public(name, item.data())
        # Where the host has none, the guest's is judged as it comes.
        content = nofollow.read(f"{self._project}/{path}")
        return secret_files.plainly_public(name, content) or not self.folder.stat(path)

    @staticmethod
    def _holds(tops: Collection[str], path: str, is_link: bool) -> bool:
        """A link above one of the `tops` would decide what is there."""
        return nofollow.is_within(path, tops) or (
            is_link and any(each.startswith(f"{path}/") for each in tops)
        )

    def _runs_on_host(self, path: str, name: str, is_link: bool) -> bool:
        if name == ".gitattributes" and any(each.filters for each in self._repositories.values()):
            return True  # without its line there, a file is committed in the clear
        return (
            is_host_setting(path, is_link)
            or self._holds(self._obeyed, path, is_link)
            or self._holds(self._linked_settings, path, is_link)
        )

    def is_fixed(self, folder: str) -> bool:
        """Whether something outside a folder depends on what is at that place, so that it must not move."""
        outer = (each for at, each in self._repositories.items() if not nofollow.is_within(at, [folder]))
        named = self._obeyed_by(outer), self._linked_settings, self._read_only
        return is_host_setting(folder, True) or any(self._holds(each, folder, True) for each in named)

    def _was_own(self, path: str, is_folder: bool) -> bool:
        if path in self.agreed:
            return not is_folder and path in self.own.pinned
        original = None if is_folder else secret_files.original_of(path)
        is_copy = original is not None and (
            original in self.own.filtered
            or (original not in self and self.places.is_ignored(original, False))
            or self._was_own(original, False)
        )
        if is_copy or nofollow.is_within(path, self.own.pinned):
            return bool(self.folder.stat(path))
        for top, until in self.own.dropped_matches(path, is_folder):
            if self.folder.stat(path) and self._was_covered(top, until):
                return True
        found = self._nearest(path)
        is_covered = found and found.other_rules.cover(path.removeprefix(found.prefix), is_folder)
        is_covered = is_covered or self.places.is_ignored_outside(path, is_folder)
        return bool(is_covered and self.folder.stat(path) and self._was_covered(path, time.time_ns()))

    def _was_covered(self, path: str, until: int) -> bool:
        if int(self.folder.identity(path).partition(":")[2] or 0) > until:
            return False
        if until != FOR_GOOD and path not in self.agreed:  # an editor replaces a file with a newer one
            self.remember(lambda own: own.pinned.add(path))
        return True

    def sees(self, path: str, found: os.stat_result) -> bool:
        """Whether the host's file may be read for a sync. It also notes what a later decision needs."""
        is_folder = stat.S_ISDIR(found.st_mode)
        known = self._by_inode.get(found.st_ino)
        is_moved = known is not None and known == self.folder.identity(path)
        how = self.treatment(path, is_folder)
        if is_moved and how.reaches_guest and self.own.hidden.get(path) != self._by_inode[found.st_ino]:
            self.remember(lambda own: own.pinned.add(path))
            how = self.treatment(path, is_folder)
        if how in (Treatment.HIDDEN, Treatment.SECRET, Treatment.STORED):
            self._remember_identities(path, with_inner=is_folder)
        # Not a file: editors save under an ignored name, and then rename it.
        elif how == Treatment.IGNORED and is_folder and os.path.basename(path) != "__pycache__":
            self._remember_identities(path, with_inner=False)
        if how == Treatment.WITHHELD:
            self.withheld.add(path)
        if stat.S_ISLNK(found.st_mode):
            self._follow(path, how)
        return how.reaches_guest

    def _remember_identities(self, path: str, with_inner: bool) -> None:
        inner = (each.path for _, found in scan.walk(f"{self._project}/{path}") for each in found or ())
        for each in (path, *self._inside(itertools.islice(inner, _MAX_REMEMBERED if with_inner else 0))):
            if (identity := self.folder.identity(each)) and self.own.hidden.get(each) != identity:
                self._by_inode[int(identity.partition(":")[0])] = identity
                self.remember(lambda own, new={each: identity}: own.hidden.update(new))  # type: ignore[misc]

    def _follow(self, link: str, how: Treatment) -> None:
        for target in self._inside([os.path.realpath(f"{self._project}/{link}")]) - {""}:
            name, is_file = os.path.basename(target), os.path.isfile(f"{self._project}/{target}")
            is_secret = how == Treatment.HIDDEN or (
                how == Treatment.SECRET and is_file and target not in self
            )
            is_example = is_file and name.startswith(".env") and not secret_files.named_like_a_secret(name)
            if is_secret and not is_example:
                self.changed_trees.update({target} - self._linked_secrets)
                self._linked_secrets.add(target)
            elif is_host_setting(link, True) and name not in _INSTRUCTIONS:
                self._linked_settings.add(target)

    def stored_form(self, path: str) -> tuple[ProjectRepository, git.Entry] | None:
        """What the index has for a file."""
        repository = self._nearest(path)
        entry = repository.staged(path) if repository and path in repository.tracked else None
        return (repository, entry) if repository and entry and entry.mode[:3] == "100" else None


def included(sandbox: SandboxRecord, settings: FileSettings) -> ignoring.Rules:
    """A secret that the user chose to show is mostly ignored too."""
    globs = (secret_files.normal_glob(each, sandbox.project) for each in (*sandbox.include, *settings.show))
    return ignoring.parse("\n".join(globs))


def move_exposes(paths: ProjectPaths, old: str, new: str) -> bool:
    """Whether something of the host's own would come to be included, no longer hidden, or seen by git.

    Another sandbox would get that, or the user's next `git add` would take it.
    """
    if paths.secrets.hides_below(old):
        return True
    places = paths.places
    for inside, is_folder in _unagreed(paths, old, old):
        before, after = f"{old}/{inside}", f"{new}/{inside}"
        was, will = (paths.if_untracked(each, is_folder) for each in (before, after))
        is_included = paths.included.includes(after, is_folder)
        if (is_included and not was.reaches_guest) or was == Treatment.HIDDEN != will:
            return True
        if places.is_ignored(before, is_folder) and not places.stays_ignored(old, new, inside, is_folder):
            return True
    return False


def exposed_by(paths: ProjectPaths, rules: Item, own: Mapping[str, bool]) -> str | None:
    """Likewise for a new .gitignore. `own` has the host's own paths, each with whether it is a folder."""
    folder = rules.path.rpartition("/")[0]
    text = os.fsdecode(rules.data()) if versions.is_file(rules.version) and rules.size() <= CHUNK else ""
    then = paths.places.supposing(folder, text)
    for path, is_folder in own.items():
        is_ignored = nofollow.is_within(path, [folder]) and paths.places.is_ignored(path, is_folder)
        if is_ignored and not (then.is_ignored(path, is_folder) or path in paths):
            return path
    return None


def pin_moved(paths: ProjectPaths, old: str, new: str, now_at: str) -> None:
    """A folder's move must not take the host's own files out from under their rules."""
    pinned = set()
    for inside, is_folder in _unagreed(paths, now_at, old):
        was, will = (paths.if_untracked(f"{top}/{inside}", is_folder) for top in (old, new))
        is_own = not was.reaches_guest or nofollow.is_within(f"{old}/{inside}", paths.own.pinned)
        if (is_own or any(paths.own.dropped_matches(f"{old}/{inside}", is_folder))) and will.reaches_guest:
            pinned.add(f"{new}/{inside}")
    if pinned:
        paths.remember(lambda own: own.pinned.update(pinned))
        paths.save()


def pin_before_move(folder: Reader, old: str, new: str) -> None:
    """As `pin_moved`, for a command. There may be no sandbox to notice the move."""
    if sys.platform == "linux":  # no other system knows its files by their identity
        nobody = SandboxRecord(id="0" * 12, name="", project=folder.top, workspace="sync")
        paths = ProjectPaths(nobody, load_settings().files, folder, (), (), identity.global_ignore())
        paths.is_first = False
        pin_moved(paths, old, new, now_at=old)


def _unagreed(paths: ProjectPaths, now_at: str, old: str) -> Iterator[tuple[str, bool]]:
    """The entries of a folder that are not synced, from its top.

    An ignored folder stands for all in it.
    """
    top = f"{paths.folder.top}/{now_at}"
    for _, entries in scan.walk(top, ()):
        for entry in list(entries or ()):
            inside, is_folder = entry.path[len(top) + 1 :], scan.is_folder(entry)
            if entry.name != ".git" and f"{old}/{inside}" not in paths.agreed:
                yield inside, is_folder
                if entries and is_folder and not paths.if_untracked(f"{old}/{inside}", True).reaches_guest:
                    entries.remove(entry)


def own_among(paths: ProjectPaths, repository: ProjectRepository, entries: Entries) -> dict[str, str]:
    """By entry, what `in_the_way` finds."""
    added = ((name, entry[7:]) for name, entry in entries.items() if entry)
    found = {name: in_the_way(paths, repository.prefix + name, blob, repository) for name, blob in added}
    return {name: own for name, own in found.items() if own}


def in_the_way(paths: ProjectPaths, path: str, blob: str, repository: ProjectRepository) -> str | None:
    """The host's own file or folder that git would track or replace, if the index got this entry."""
    if path in paths.agreed or path in paths.own.skipped:
        return None
    for each in (*reversed(list(nofollow.parents(path))), path):
        if each in paths.agreed or len(each) <= len(repository.path):
            continue
        if not (found := paths.folder.stat(each)):
            return None
        is_folder = stat.S_ISDIR(found.st_mode)
        if is_folder and each != path and not paths.folder.stat(f"{each}/.git"):
            continue
        if each != path and paths.is_tracked(each, False):  # the same change replaces it
            return None
        content = nofollow.read(f"{paths.folder.top}/{each}", 64 << 20) if each == path else None
        is_same = content is not None and repository.values.id_of("blob", content) == blob
        return None if is_same or paths.treatment(each, is_folder).reaches_guest else each
    return None


def holds_back(paths: ProjectPaths, item: Item) -> bool:
    """Whether it is an edit that is not staged, of a file that git tracks without the user's doing."""
    path = item.path
    if path not in paths.own.planted or paths.included.covers(path, False):
        return False
    found = paths.stored_form(path)
    if found and found[0].values.id_of("blob", item.data(64 << 20)) != found[1].blob:
        return True
    if found and paths.if_untracked(path) == Treatment.SHARED:  # it is an ordinary file again
        paths.remember(lambda own: own.planted.discard(path))
    return False
