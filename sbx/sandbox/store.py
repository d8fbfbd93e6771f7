"""The catalogue of sandboxes: finding one by name, by the current folder or in the trash, and changing it."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec.structs import asdict

from sbx.base import events, paths
from sbx.base.errors import AlreadyExistsError, NotFoundError, SbxError
from sbx.base.files import is_locked, locked
from sbx.base.values import checked_name
from sbx.sandbox import remotes
from sbx.sandbox.record import SandboxRecord, TaskRef, folder_of, is_stub

_TRASH_ENTRY = re.compile(r"([0-9]+)-(.+)")
# File times lag behind the clock, and some file systems round them.
_CLOCK_MARGIN = 2


class Trashed(SandboxRecord, kw_only=True):
    # In nanoseconds since 1970.
    removed: int

    @property
    def folder(self) -> Path:
        return trash_dir() / f"{self.removed}-{self.id}"


def trash_dir() -> Path:
    return paths.data_dir() / "trash"


def unreadable_in_trash(sandbox_id: str) -> SandboxRecord:
    """Stands in for a record that is damaged or missing. Its folder may hold work all the same."""
    return SandboxRecord(id=sandbox_id, name=sandbox_id, project="", workspace="none", created=0)


def trash_lock() -> contextlib.AbstractContextManager[None]:
    """Held while a sandbox or a snapshot leaves the trash."""
    return locked(paths.data_dir() / "trash.lock")


def put_in_trash(sandbox: SandboxRecord) -> None:
    """A rename takes no space, so it works on a full disk. Call it under the catalogue lock."""
    sandbox.folder.rename(paths.private(trash_dir()) / f"{time.time_ns()}-{sandbox.id}")


def in_trash() -> list[Trashed]:
    """The newest first."""
    found = []
    for folder in trash_dir().glob("*"):
        if named := _TRASH_ENTRY.fullmatch(folder.name):
            try:
                record = SandboxRecord.load(folder / "sandbox.json")
            except (OSError, SbxError):
                record = unreadable_in_trash(named[2])
            record.id = named[2]
            found.append(Trashed(**asdict(record), removed=int(named[1])))
    return sorted(found, key=lambda each: -each.removed)


def _first_line(path: Path) -> str:
    """Empty for anything but a regular file. A pipe would block."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return os.fsdecode(file.readline(4096).partition(b"\0")[0].rstrip(b"\r\n"))
    except OSError:
        return ""


def _worktree_links(folder: Path) -> list[Path]:
    """The files by which a linked worktree and its repository name each other. Empty if it is none.

    A guest may have written them, so git is not run.
    """
    entry = folder / ".git"
    if not (line := _first_line(entry)).startswith("gitdir: "):
        return []
    git_dir = Path(os.path.realpath(folder / line.removeprefix("gitdir: ")))
    named = os.path.normpath(git_dir / _first_line(git_dir / "gitdir"))
    return [entry, git_dir / "gitdir"] if git_dir.parent.name == "worktrees" and named == str(entry) else []


def _possible_planter(
    files: list[Path], known: list[SandboxRecord], shared_git: Path | None = None
) -> SandboxRecord | None:
    """A sandbox that could write one of these through a mount when it last changed.

    No guest can set that time. A synced guest cannot write them at all. `shared_git` is a git folder, which
    is mounted with each of its worktrees.
    """
    lives = [(each, float("inf")) for each in known] + [(each, each.removed / 1e9) for each in in_trash()]
    for path in files:
        changed = path.lstat().st_ctime
        for sandbox, removed in lives:
            if sandbox.created is None or not sandbox.created - _CLOCK_MARGIN <= changed <= removed:
                continue
            writable = [each.host for each in sandbox.mounts if not each.read_only]
            if sandbox.workspace == "mount":
                writable.append(sandbox.project)
                if shared_git and shared_git.parent == _linked_checkout(Path(sandbox.project)):
                    writable.append(str(shared_git))
            if any(map(path.is_relative_to, writable)):
                return sandbox
    return None


def _linked_checkout(folder: Path) -> Path | None:
    """None also for a worktree of a bare repository, or of a submodule."""
    if not (links := _worktree_links(folder)):
        return None
    git_dir = links[1].parent
    common = Path(os.path.realpath(git_dir / _first_line(git_dir / "commondir")))
    return common.parent if common == git_dir.parent.parent and common.name == ".git" else None


def main_checkout(folder: Path) -> tuple[Path | None, SandboxRecord | None]:
    """The checkout that a linked worktree belongs to, and a sandbox that may have forged that link."""
    if not ((checkout := _linked_checkout(folder)) and (links := _worktree_links(folder))):
        return None, None
    return checkout, _possible_planter(links, scan()[0], checkout / ".git")


def checkout_for(project: Path | str, task: TaskRef | None = None) -> str | None:
    """For a new sandbox's record. sbx made a task's worktree itself, so that link needs no check."""
    if remotes.client_folder(project):
        return None  # the client sends its trust with the copy
    checkout, planter = main_checkout(Path(task.project if task else project))
    if checkout and not planter:
        return str(checkout)
    return task.project if task else None


def planned_for(project: Path | str, task: TaskRef | None = None) -> SandboxRecord:
    """Stands in for a sandbox that is yet to be made there."""
    checkout = checkout_for(project, task)
    return SandboxRecord(id="planned", name="planned", project=str(project), task=task, checkout=checkout)


def catalogue_lock() -> contextlib.AbstractContextManager[None]:
    """Held while a record is made, changed or removed."""
    return locked(paths.data_dir() / "catalogue.lock")


def scan() -> tuple[list[SandboxRecord], dict[str, SbxError]]:
    """Every record, reserved ones included, and by id the error of each that cannot be read."""
    found, unreadable = [], {}
    for folder in sorted(paths.private(paths.data_dir() / "sandboxes").glob("[!.]*")):
        try:
            found.append(SandboxRecord.load(folder / "sandbox.json"))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except SbxError as error:
            unreadable[folder.name] = error
    return found, unreadable


def without_record() -> list[str]:
    """The ids of folders that have lost their sandbox.json."""
    with catalogue_lock():
        folders = (paths.data_dir() / "sandboxes").glob("[!.]*/")
        return [each.name for each in folders if not os.path.lexists(each / "sandbox.json")]


def sandboxes() -> list[SandboxRecord]:
    return sorted((each for each in scan()[0] if each.created is not None), key=lambda each: each.name)


def by_id(sandbox_id: str) -> SandboxRecord:
    return SandboxRecord.load(folder_of(sandbox_id) / "sandbox.json")


def stubs() -> list[SandboxRecord]:
    """Of the sandboxes on other machines. One that cannot be read has no grant in force."""
    found = []
    for folder in sorted(paths.data_dir().glob("remote/[!.]*")):
        with contextlib.suppress(OSError, SbxError):
            found.append(by_id(folder.name))
    return found


def grantees() -> list[SandboxRecord]:
    """Every record that can hold a grant."""
    return scan()[0] + stubs()


def removed(sandbox: SandboxRecord) -> SbxError:
    return NotFoundError(f'sandbox "{sandbox.name}" was removed', "`sbx run` creates a new one")


def name_taken(name: str) -> SbxError:
    return AlreadyExistsError(f'the name "{name}" is taken', f"choose another, or sbx rm {name}")


def is_interrupted_fork(sandbox: SandboxRecord) -> bool:
    return sandbox.created is None and sandbox.parent is not None and not is_locked(sandbox.owner_lock)


@contextlib.contextmanager
def editing(sandbox: SandboxRecord) -> Iterator[SandboxRecord]:
    """The record as it is now, to be changed. One that another command has removed stays so."""
    with catalogue_lock():
        try:
            record = by_id(sandbox.id)
        except FileNotFoundError:
            raise removed(sandbox) from None
        yield record
        record.store()


@contextlib.contextmanager
def changing(sandbox: SandboxRecord) -> Iterator[SandboxRecord]:
    """Holds the sandbox's lock, for a change of several steps. Yields the record as it is by then."""

    def waiting() -> None:
        events.notice(f'Waiting for another command that is changing "{sandbox.name}"')

    with contextlib.ExitStack() as lock:
        try:
            lock.enter_context(locked(sandbox.folder / "change.lock", waiting))
            current = by_id(sandbox.id)
        except FileNotFoundError:
            raise removed(sandbox) from None
        yield current


def replace(sandbox: SandboxRecord) -> None:
    """Store the whole record. For its creator, since nothing else changes one that is not yet created."""
    with editing(sandbox) as record:
        for field in SandboxRecord.__struct_fields__:
            setattr(record, field, getattr(sandbox, field))


def project_root(known: list[SandboxRecord] | None = None) -> Path:
    """The project of the current folder.

    Known roots come first, so a `.git` that a guest planted below one changes nothing. A root that was never
    shared with a guest cannot hold such a plant, and does not capture the repositories below it. A linked
    worktree that no guest can have made is a project of its own anywhere.
    """
    if served := remotes.client_project.get():
        return served
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise SbxError("the current folder no longer exists", "change to another folder") from None
    known = scan()[0] if known is None else known
    upwards = (here, *here.parents)
    shared = {each.project for each in known if each.is_live and each.created is not None}
    projects = {each.project for each in known if each.primary}
    if any(str(folder) in shared for folder in upwards):
        root = next(folder for folder in upwards if str(folder) in shared or str(folder) in projects)
        return _worktree_among(upwards[: upwards.index(root)], root, known) or root
    return next((top for top in upwards if str(top) in projects or os.path.lexists(top / ".git")), here)


def _worktree_among(folders: tuple[Path, ...], root: Path, known: list[SandboxRecord]) -> Path | None:
    for folder in folders:
        if not (links := _worktree_links(folder)):
            continue
        if not (planter := _possible_planter(links, known)):
            return folder
        # In a mount of the root, git acts on the worktree anyway. In a synced copy it would act on the root.
        if any(each.primary and each.project == str(root) and each.workspace == "sync" for each in known):
            raise SbxError(
                f'the worktree {folder} may be the work of sandbox "{planter.name}", which could write there',
                f"if it is yours, take it out of {root} with `git worktree move`",
            )
    return None


def lookup(name: str | None) -> SandboxRecord | None:
    """The named sandbox, or else this project's. It may be only reserved."""
    if name and is_stub(name):
        with contextlib.suppress(FileNotFoundError):
            return by_id(name)
    known, _ = scan()
    if name is not None:
        return next((each for each in known if name in (each.name, each.id)), None)
    root = str(project_root(known))
    return next((each for each in known if (each.primary or each.task) and each.project == root), None)


def _refuse_if_damaged() -> None:
    """A damaged record may be the one that is meant, and a denial stored elsewhere would miss it."""
    for error in scan()[1].values():
        raise SbxError(f"the sandbox was not found, perhaps because {error.message}", error.hint)


def require(name: str | None) -> SandboxRecord:
    sandbox = lookup(name)
    if sandbox is not None and sandbox.created is not None:
        return sandbox
    _refuse_if_damaged()
    if name is None:
        raise NotFoundError("this project has no sandbox", "`sbx run` creates one; `sbx ls` lists the others")
    raise NotFoundError(f'there is no sandbox "{name}"', "`sbx ls` lists them")


def require_reserved(name: str | None) -> SandboxRecord:
    """Like `require`, but a record that only holds rules and grants will do."""
    return lookup(name) or require(name)


def reserve(name: str | None, despite_damage: bool = False) -> SandboxRecord:
    """Like `lookup`, but makes the record that rules and grants can belong to ahead of creation."""
    with catalogue_lock():
        sandbox = lookup(name)
        if sandbox is None:
            if not despite_damage:
                _refuse_if_damaged()
            sandbox = _new_record(new_id(), name)
            sandbox.store()
        return sandbox


def _new_record(sandbox_id: str, name: str | None) -> SandboxRecord:
    root = project_root()
    chosen = free_name(root.name) if name is None else checked_name(name)
    return SandboxRecord(id=sandbox_id, name=chosen, project=str(root), primary=name is None)


def new_id() -> str:
    return os.urandom(6).hex()


def free_name(wanted: str) -> str:
    """A valid name close to `wanted` that no sandbox has. Call it under the catalogue lock."""
    return name_apart(wanted, {each.name for each in scan()[0]})


def name_apart(wanted: str, taken: Collection[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", wanted).strip("-_")[:50] or "sandbox"
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def existing_or_planned(name: str | None) -> SandboxRecord:
    """For looking only: a project without a sandbox has the settings that its sandbox would get."""
    if name is not None:
        return require_reserved(name)
    return lookup(None) or _new_record("planned", None)
