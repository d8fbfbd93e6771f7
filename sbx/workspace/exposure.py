"""Whether a change would bring one of the host's own files into git's sight, or the guest's."""

import os
import stat
import sys
from collections.abc import Iterator, Mapping

from sbx.config.settings import load_settings
from sbx.state.sandbox import SandboxRecord
from sbx.tree import ignoring, nofollow, versions
from sbx.tree.git_values import Entries
from sbx.tree.reading import Reader
from sbx.tree.versions import CHUNK, Item
from sbx.workspace import identity, scan
from sbx.workspace.project_paths import ProjectPaths
from sbx.workspace.project_repository import ProjectRepository
from sbx.workspace.treatment import Treatment


def move_exposes(paths: ProjectPaths, old: str, new: str) -> bool:
    """Whether something of the host's own would come to be included, no longer hidden, or seen by git.

    Another sandbox would get that, or the user's next `git add` would take it.
    """
    if paths.secrets.hides_below(old):
        return True
    for inside, is_folder in _unagreed(paths, old, old):
        before, after = f"{old}/{inside}", f"{new}/{inside}"
        was, will = (paths.if_untracked(each, is_folder) for each in (before, after))
        if (paths.is_included(after, is_folder) and not was.reaches_guest) or was == Treatment.HIDDEN != will:
            return True
        places = paths.places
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
        if (is_own or _had_rule(paths, f"{old}/{inside}", is_folder)) and will.reaches_guest:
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


def _had_rule(paths: ProjectPaths, path: str, is_folder: bool) -> bool:
    return any(
        ignoring.parse(rule).covers(path[len(folder) + bool(folder) :], is_folder)
        for folder in (*nofollow.parents(path), "")
        if folder in paths.own.ignore_files
        for rule in paths.own.ignore_files[folder].dropped
    )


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
