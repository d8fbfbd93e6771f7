"""The serving side's copy of a client's project, which sandboxes are cloned from."""

import contextlib
import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from sbx.base import files, paths, process
from sbx.project import file, trust
from sbx.sandbox import origin, store
from sbx.sandbox.origin import Origin
from sbx.sandbox.routing import for_clients
from sbx.tasks import record as trials
from sbx.workspace import git, trees
from sbx.workspace.record import Workspace

# By project, a shared lock that this process holds, so that no other removes the copy.
_in_use: dict[Path, int] = {}


class RepositoryState(msgspec.Struct):
    path: str
    object_format: str
    # The trees of the index and of the working files.
    staged: str
    files: str


def _lock_path(root: Path) -> Path:
    return root.parent.with_suffix(".lock")


@for_clients("mirror.set_origin")
def set_origin(source: Origin, trusted: str | None, unreviewed: str | None) -> None:
    """`trusted` is the sbx.toml that the user trusts, and `unreviewed` the one that the project has."""
    root = store.project_root()
    with store.catalogue_lock():
        paths.private(origin.top())
        root.mkdir(parents=True, exist_ok=True)
        if root not in _in_use:
            _in_use[root] = os.open(_lock_path(root), os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(_in_use[root], fcntl.LOCK_SH)
    source.save(origin.path_of(root))
    if trusted is None:
        trust.revoke(root)
    else:
        trust.save(root, trust.Trusted.of(trusted, root))
    file.Sent(text=unreviewed).save(file.sent_path(root))


def _repository(path: str) -> git.Git:
    work_tree = store.project_root() / path
    # The user's settings here could name a filter.
    return git.Git(
        f"{work_tree}/.git", str(work_tree), GIT_CONFIG_GLOBAL="/dev/null", GIT_CONFIG_NOSYSTEM="1"
    )


@for_clients("mirror.contents")
def contents(path: str) -> tuple[str, list[str]]:
    """The digest of the last complete update, and the commits that came with it."""
    try:
        digest, *tips = Path(_repository(path).git_dir, "sbx-state").read_text().split()
    except FileNotFoundError:
        return "", []
    return digest, tips


@for_clients("mirror.update")
def update(state: RepositoryState, upload: IO[bytes]) -> None:
    """`upload` is a tar archive of new objects, and of the refs, HEAD and settings."""
    repository = _repository(state.path)
    git_dir = Path(repository.git_dir)
    git_dir.parent.mkdir(parents=True, exist_ok=True)
    with (
        files.locked(store.project_root().parent / "update.lock"),
        files.scratch_folder(store.project_root().parent) as arrived,
    ):
        unpack = [process.find_program("tar"), "-xm", "-C", arrived]
        with subprocess.Popen(unpack, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as tar:
            assert tar.stdin
            with contextlib.suppress(BrokenPipeError):
                shutil.copyfileobj(upload, tar.stdin)
            said = tar.communicate()[1]
        if tar.returncode or not Path(arrived, "sbx-state").exists():
            raise process.failure("receiving the project", said, "try again")
        (git_dir / "sbx-state").unlink(missing_ok=True)
        for stale in ("index.lock", "sbx-index.lock", "config", "shallow", "info/sparse-checkout"):
            (git_dir / stale).unlink(missing_ok=True)
        shutil.rmtree(git_dir / "refs", ignore_errors=True)
        repository("init", "-q", "--template=", f"--object-format={state.object_format}")
        with (git_dir / "config").open("ab") as settings:
            settings.write(Path(arrived, "sbx-settings").read_bytes())
        for each in sorted(Path(arrived).rglob("*"), key=lambda each: each.suffix == ".idx"):
            if each.is_file() and not each.name.startswith("sbx-"):
                (target := git_dir / each.relative_to(arrived)).parent.mkdir(parents=True, exist_ok=True)
                each.replace(target)
        # An index of all working files, so that only changed ones are written and deleted ones go.
        repository.using(GIT_INDEX_FILE=f"{git_dir}/sbx-index")("read-tree", "--reset", "-u", state.files)
        shutil.copy2(git_dir / "sbx-index", git_dir / "index")
        repository("read-tree", "--reset", state.staged)
        Path(arrived, "sbx-state").replace(git_dir / "sbx-state")


def _pack(source: trees.HostRepository, commit: str, known: list[str]) -> Iterator[bytes]:
    with open(f"{source.scratch.git_dir}/wanted", "w+b") as wanted:
        wanted.write(git.revision_range([commit], source.existing(known)))
        wanted.seek(0)
        args = ("pack-objects", "-q", "--revs", "--stdout", "--missing=allow-any")
        with source.scratch.running(*args, stdin=wanted) as pack:
            yield from iter(lambda: pack.read(1 << 20), b"")


@for_clients("mirror.first_files")
def first_files(sandbox_id: str, path: str) -> Iterator[bytes]:
    """A pack of the commit of the files that a clone began with."""
    sandbox = store.require(sandbox_id)
    record = next(each for each in Workspace.of(sandbox).repositories if each.path == path)
    with trees.open_repository(sandbox, record) as source:
        yield from _pack(source, str(record.sent), list(filter(None, [record.start])))


@for_clients("mirror.result")
def result(trial_id: str, number: int, known: list[str]) -> Iterator[bytes]:
    """A pack of an attempt's commit."""
    trial = trials.by_id(trial_id)
    found = trial.attempt(number).result
    assert found and trial.repository
    with trees.open_repository(trial, trial.repository) as source:
        yield from _pack(source, found.commit, [*known, *filter(None, [trial.repository.start])])


def remove_unused() -> None:
    """The copies that no sandbox, trial or client needs."""
    with store.catalogue_lock():
        while _in_use:
            os.close(_in_use.popitem()[1])
        known, unreadable = store.scan()
        if unreadable or not origin.top().exists():
            return
        projects = [each.project for each in known] + [each.project for each in store.in_trash()]
        needed = {Path(each).parent for each in (*projects, *(each.project for each in trials.everyone()))}
        for lock in origin.top().glob("*/*.lock"):
            folder = lock.with_suffix("")
            with lock.open("rb") as held, contextlib.suppress(BlockingIOError):
                if folder not in needed:
                    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    for root in folder.glob("*/"):
                        trust.revoke(root)
                        file.sent_path(root).unlink(missing_ok=True)
                    shutil.rmtree(folder, ignore_errors=True)
                    lock.with_suffix(".json").unlink(missing_ok=True)
                    lock.unlink()
