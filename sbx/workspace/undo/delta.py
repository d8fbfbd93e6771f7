"""What some turns changed, put together from the journal's entries.

Each file, ref and staged entry has a chain of steps. Where one step does not begin with what the last one
left, somebody else made a change in between. That is never counted as the turns' own.
"""

import contextlib
import itertools
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from sbx.base import files
from sbx.tree import nofollow, versions
from sbx.tree.versions import ABSENT, HeldError, Item
from sbx.workspace import git, review
from sbx.workspace.checkpoints import Checkpoint
from sbx.workspace.journal import REPAIR, Contents, Entry, Journal, Log
from sbx.workspace.review import Flag

# The old value and the new one.
Step = tuple[str, str]
Chain = list[Step]
# By an entry's kind and name. A stash's name is its commit, and its value is its message.
GitChains = dict[tuple[str, str], Chain]
# Its values are empty, MADE, or the place where the removed `.git` is kept.
REPOSITORY = ("repository", "")


class Move(NamedTuple):
    old: str
    new: str
    # If not, another turn made it, and it only says where things are now.
    is_own: bool = True
    # The changes to what had been at `new`, by their paths at that time.
    covered: dict[str, Chain] | None = None


@dataclass
class Delta:
    """Paths are those after all the moves."""

    files: dict[str, Chain] = field(default_factory=dict)
    moves: list[Move] = field(default_factory=list)
    # By the repository's folder.
    git: dict[str, GitChains] = field(default_factory=dict)
    # The rest is only for what is not from the journal. The checkpoint that it leads back to.
    checkpoint: Checkpoint | None = None
    # The files of a `.git` that were destroyed, and the working files whose later state is not known.
    damaged: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)

    def all_files(self) -> Iterator[tuple[str, Chain]]:
        for move in self.moves:
            yield from (move.covered or {}).items()
        yield from self.files.items()

    def net_moves(self) -> list[Step]:
        return net([(each.old, each.new) for each in self.moves if each.is_own])

    def names(self) -> list[str]:
        """The changed files, moved folders, and paths in `.git`. Other folders only if that is all."""
        in_git = {git_path(top, *key) for top, each in self.git.items() for key in each if net(each[key])}
        found = [*_files(self), *(new for _, new in self.net_moves()), *sorted(in_git.union(self.damaged))]
        return found or sorted(path for path, chain in self.all_files() if net(chain))

    def narrowed(self, wanted: Callable[[str], bool]) -> "Delta":
        """A file may also be named by the path that it had before the turns' own moves."""
        back = [Move(each.new, each.old) for each in reversed(self.moves) if each.is_own]

        def chosen(files: dict[str, Chain]) -> dict[str, Chain]:
            return {k: v for k, v in files.items() if wanted(k) or (back and wanted(follow(k, back)))}

        moves = [
            Move(old, new, is_own and (wanted(old) or wanted(new)), chosen(covered or {}))
            for old, new, is_own, covered in self.moves
        ]
        git = {
            place: {key: chain for key, chain in chains.items() if wanted(git_path(place, *key))}
            for place, chains in self.git.items()
        }
        damaged, unknown = list(filter(wanted, self.damaged)), list(filter(wanted, self.unknown))
        return Delta(chosen(self.files), moves, git, self.checkpoint, damaged, unknown)


def git_path(place: str, kind: str, name: str) -> str:
    """What users call a change in a repository."""
    inside = {"ref": name, "staged": "index", "stash": "refs/stash"}.get(kind, "")
    return os.path.join(place, ".git", inside).rstrip("/")


def net(chain: Chain, current: str | None = None) -> Chain:
    """Join the steps that follow on each other. The last one never happened if `current` is its old value."""
    joined: Chain = []
    for old, new in chain[:-1] if chain and chain[-1][0] == current else chain:
        if joined and joined[-1][1] == old:
            old = joined.pop()[0]
        if old != new:
            joined.append((old, new))
    return joined


def rewind(chain: Chain, current: str) -> tuple[str, bool]:
    """Go back as long as the value is what a step left. Also says whether that led to the start."""
    for old, new in reversed(net(chain, current)):
        if current not in (old, new):
            return current, False
        current = old
    return current, True


def follow(path: str, moves: Iterable[Move]) -> str:
    """Where a path is after some moves. It does not leave with a folder that was moved over it."""
    cover = None
    for move in moves:
        if cover == move.old:
            cover = None
        elif (inside := nofollow.below(path, move.old)) is not None:
            path = f"{move.new}/{inside}".rstrip("/")
        elif nofollow.below(path, move.new) is not None:
            cover = move.new
    return path


def of_turns(journal: Journal, logs: Sequence[Log], own: Collection[int], since: float = 0) -> Delta:
    """The changes of the turns `own`. The other `logs` tell of folders that have moved since."""
    timeline = []
    for log in sorted(logs, key=lambda each: each.turn.number):
        latest = 0.0
        for entry in log.entries:
            latest = max(latest, entry.time)  # the clock may have been set back
            if latest >= since:
                timeline.append((latest, entry, log))
    timeline.sort(key=lambda each: each[0])
    unmade = _unmade_moves(journal.project, [entry for _, entry, _ in timeline])
    delta, occupied, by_undo = Delta(), set[str](), list[dict[str, Chain]]()
    for at, (_, entry, log) in enumerate(timeline):
        _, kind, path, name, old, new = entry
        is_own = log.turn.number in own
        if kind == "move" and at not in unmade:
            covered = _move(delta, old, new, occupied)
            if not (is_own or covered) and delta.moves and delta.moves[-1][:3] == (new, old, False):
                delta.files |= delta.moves.pop().covered or {}  # there and back
                continue
            delta.moves.append(Move(old, new, is_own, covered))
            if not is_own and log.turn.cause == "undo":
                by_undo.append(covered)
        elif not is_own or kind in ("move", "objects"):
            continue
        elif kind == "file":
            if name != REPAIR:
                _extend(delta.files.setdefault(path, []), old, new)
                _occupy(occupied, path)
        else:
            if kind == "stash":
                name, old, new = old or new, old and (name or "stash"), new and (name or "stash")
            elif kind == "repository" and old:
                old = str(journal.attic(log.turn.number) / old)
            _extend(delta.git.setdefault(path, {}).setdefault((kind, name), []), old, new)
            _occupy(occupied, path)
    # An undo that moved a folder back has first dealt with what was in its way.
    for covered in by_undo:
        covered.clear()
    return delta


def _extend(chain: Chain, old: str, new: str) -> None:
    if chain and chain[-1][0] == old:
        chain.pop()  # it never happened
    chain.append((old, new))


def _occupy(occupied: set[str], path: str) -> None:
    """Add a path and the folders above it."""
    while path and path not in occupied:
        occupied.add(path)
        path = path.rpartition("/")[0]


def _move(delta: Delta, old: str, new: str, occupied: set[str]) -> dict[str, Chain]:
    def within(paths: Iterable[str], top: str) -> list[str]:
        prefix = f"{top}/"
        return [each for each in paths if each.startswith(prefix) or each == top] if top in occupied else []

    covered = {path: delta.files.pop(path) for path in within(delta.files, new)}
    for path in within(delta.files, old):
        delta.files[moved := new + path[len(old) :]] = delta.files.pop(path)
        _occupy(occupied, moved)
    for path in within(delta.git, old):
        delta.git[moved := new + path[len(old) :]] = delta.git.pop(path)
        _occupy(occupied, moved)
    return covered


def _unmade_moves(project: str, entries: Sequence[Entry]) -> set[int]:
    """The positions of the moves that a kill prevented: one was repeated, or has left no trace."""
    if not any(each.kind == "move" for each in entries):
        return set()
    unmade, touched, repeated = set[int](), set[str](), dict[str, str]()
    for at, (_, kind, path, _, old, new) in reversed(list(enumerate(entries))):
        if kind != "move":
            _occupy(touched, path)
            repeated.pop(path, None)
        elif repeated.get(old) == new or (
            new not in touched
            and os.path.isdir(f"{project}/{old}")
            and not os.path.lexists(f"{project}/{new}")
        ):
            unmade.add(at)
        else:
            _occupy(touched, old)
            _occupy(touched, new)
            repeated.pop(new, None)
            repeated[old] = new
    return unmade


_MAX_LINE = 1 << 20


class ChangedFile(msgspec.Struct):
    path: str
    change: Literal["added", "modified", "deleted"]


class MovedFolder(msgspec.Struct):
    old: str
    new: str


class ChangedRef(msgspec.Struct):
    # Relative to the project. Empty for the top repository.
    repository: str
    name: str
    # An id, "ref: " and a name, or empty for no ref.
    old: str
    new: str


class NetChanges(msgspec.Struct, kw_only=True):
    """The net changes of turns, as the summary, `diff --run` and `undo` show them."""

    files: list[ChangedFile] = []
    moves: list[MovedFolder] = []
    refs: list[ChangedRef] = []
    # The refs again, with the index, stashes and whole repositories, as paths in `.git`.
    git: list[ChangedFile] = []
    flags: list[Flag] = []


def changes_since(project: str, sandbox_id: str, time: float) -> NetChanges:
    """What one sandbox has changed in the project since then."""
    journal = Journal(project)
    logs = list(journal.logs(time))
    own = {log.turn.number for log in logs if log.turn.sandbox_id == sandbox_id and log.turn.cause != "undo"}
    return describe(of_turns(journal, logs, own, time), Contents(logs, journal.checkpoints), project)


def _files(delta: Delta) -> dict[str, Step]:
    """Sorted by path. A folder counts as nothing."""
    found: dict[str, Step] = {}
    for path, chain in delta.all_files():
        for step in net(chain):
            old, new = (ABSENT if versions.is_folder(each) else each for each in step)
            if old != new:
                found[path] = found.get(path, (old, new))[0], new
    return dict(sorted(found.items()))


def describe(delta: Delta, contents: Contents, project: str) -> NetChanges:
    found, flags = NetChanges(moves=[MovedFolder(*each) for each in delta.net_moves()]), []
    for path, (old, new) in _files(delta).items():
        found.files.append(ChangedFile(path, review.kind_of(old, new)))
        link = _target(contents, project, path, new) if versions.is_link(new) else None
        ran, runs = (versions.is_file(each) and versions.mode_of(each) & stat.S_IXUSR for each in (old, new))
        if why := review.reason(path, link, bool(runs and not ran), gone=not new):
            flags.append(Flag(path, why))
    for move in found.moves:
        # As with a link, the name stands for all that such a folder could hold.
        if why := review.reason(move.new, link="."):
            flags.append(Flag(move.new, why))
    found.flags = review.ordered(flags)
    in_git = {path: ChangedFile(path, "deleted") for path in delta.damaged}
    for place, chains in delta.git.items():
        for (kind, name), chain in chains.items():
            if steps := net(chain):
                path, old, new = git_path(place, kind, name), steps[0][0], steps[-1][1]
                is_part = kind in ("staged", "stash")
                in_git[path] = ChangedFile(path, "modified" if is_part else review.kind_of(old, new))
                if kind == "ref":
                    found.refs.append(ChangedRef(place, name, old, new))
    found.git = [in_git[path] for path in sorted(in_git)]
    return found


def _target(contents: Contents, project: str, path: str, version: str) -> str:
    """One that is not known counts as leaving the project."""
    if (kept := contents.data(path, version, 4096)) is not None:
        return os.fsdecode(kept)
    try:
        return os.readlink(f"{project}/{path}")
    except OSError:
        return "/"


def patch(delta: Delta, contents: Contents, scratch: Path) -> Iterator[bytes]:
    """The lines of `git diff`. A file that the user edited between two changes appears once for each."""
    steps = [[(path, step) for step in net(chain)] for path, chain in delta.all_files()]
    for together in itertools.zip_longest(*steps):
        with files.scratch_folder(scratch) as top, Path(top, "patch").open("w+b") as text:
            for side in "ab":
                os.mkdir(f"{top}/{side}")
            for path, step in filter(None, together):
                try:
                    with contextlib.ExitStack() as held:
                        items = [held.enter_context(contents.opened(path, each)) for each in step]
                        for side, item in zip("ab", items, strict=True):
                            _lay_out(item, Path(top, side))
                except (HeldError, OSError) as error:
                    yield b"Not shown: %s (%s)\n" % (ascii(path).encode(), versions.held(error)[1:].encode())
            plain = git.Git("/dev/null", top, **git.NO_SETTINGS)
            plain.attempt("diff", "--no-index", "--no-prefix", "--no-renames", "a", "b", stdout=text)
            text.seek(0)
            while line := text.readline(_MAX_LINE):
                yield line


def _lay_out(item: Item, top: Path) -> None:
    """One path may have been a link and later a folder, so no link is followed."""
    if not item.content:
        return
    with nofollow.folder(os.path.dirname(f"{top.resolve()}/{item.path}"), making=True) as parent:
        name = os.path.basename(item.path)
        if versions.is_link(item.version):
            nofollow.put_link(parent, name, os.fsdecode(item.data()))
            return
        with nofollow.replacing(parent, name, versions.mode_of(item.version) & stat.S_IRWXU) as file:
            file.writelines(item.chunks())
