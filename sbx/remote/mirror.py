"""The mirror: the serving side's copy of a client's project, which sandboxes are cloned from.

The calls that are marked `for_clients` keep it there, and the client's `send_` functions fill it.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import msgspec

from sbx.base import events, files, paths, process
from sbx.base.values import Size
from sbx.config.settings import load_settings
from sbx.project import devcontainer, file, trust
from sbx.remote.connection import Server
from sbx.sandbox import remotes, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import for_clients
from sbx.trials import record as trials
from sbx.workspace import discovery, git, identity, mounts, secret_files, trees
from sbx.workspace.clone import seed
from sbx.workspace.record import Repository, Workspace
from sbx.workspace.trees import HostRepository
from sbx.workspace.work import capture

# By project, a shared lock that this process holds, so that no other removes the copy.
_in_use: dict[Path, int] = {}


@for_clients("mirror.set_origin")
def set_origin(source: remotes.Origin, trusted: str | None, unreviewed: str | None) -> None:
    """`trusted` is the sbx.toml that the user trusts, and `unreviewed` the one that the project has."""
    root = store.project_root()
    with store.catalogue_lock():
        paths.private(remotes.clients_dir())
        root.mkdir(parents=True, exist_ok=True)
        if root not in _in_use:
            _in_use[root] = os.open(root.parent.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(_in_use[root], fcntl.LOCK_SH)
    source.save(remotes.origin_path(root))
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
def update(path: str, object_format: str, staged: str, working: str, upload: IO[bytes]) -> None:
    """`staged` and `working` are the trees of the index and of the working files.

    `upload` is a tar archive of new objects, and of the refs, HEAD and settings.
    """
    repository = _repository(path)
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
        repository("init", "-q", "--template=", f"--object-format={object_format}")
        with (git_dir / "config").open("ab") as settings:
            settings.write(Path(arrived, "sbx-settings").read_bytes())
        for each in sorted(Path(arrived).rglob("*"), key=lambda each: each.suffix == ".idx"):
            if each.is_file() and not each.name.startswith("sbx-"):
                (target := git_dir / each.relative_to(arrived)).parent.mkdir(parents=True, exist_ok=True)
                each.replace(target)
        # An index of all working files, so that only changed ones are written and deleted ones go.
        repository.using(GIT_INDEX_FILE=f"{git_dir}/sbx-index")("read-tree", "--reset", "-u", working)
        shutil.copy2(git_dir / "sbx-index", git_dir / "index")
        repository("read-tree", "--reset", staged)
        Path(arrived, "sbx-state").replace(git_dir / "sbx-state")


def _pack(source: HostRepository, commit: str, known: list[str]) -> Iterator[bytes]:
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
        yield from _pack(source, found.commit, known)


def remove_unused() -> None:
    """The copies that no sandbox, trial or client needs."""
    with store.catalogue_lock():
        while _in_use:
            os.close(_in_use.popitem()[1])
        known, unreadable = store.scan()
        if unreadable or not remotes.clients_dir().exists():
            return
        projects = [each.project for each in known] + [each.project for each in store.in_trash()]
        needed = {Path(each).parent for each in (*projects, *(each.project for each in trials.everyone()))}
        for lock in remotes.clients_dir().glob("*/*.lock"):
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


@contextlib.contextmanager
def open_original(project: Path, record: Repository) -> Iterator[HostRepository]:
    with (
        files.scratch_folder(paths.private(paths.cache_dir() / "sending")) as folder,
        trees.open_repository(trees.Standalone(str(project), Path(folder)), record) as source,
    ):
        yield source


def send_settings(server: Server, sandbox: SandboxRecord) -> None:
    """For a stub, or a planned sandbox. A worktree's copy gets the trust of its main checkout."""
    project, roots = Path(sandbox.project), trust.roots_of(sandbox)
    if trusted := trust.load(roots.trusted):
        trust.check_folder(roots.trusted, trusted)
    # That machine cannot tell a task's worktree, from which only the task itself may save a set-up.
    shares_set_up = sandbox.task or sandbox.project in sandbox.users_folders
    defaults = msgspec.to_builtins(
        load_settings().defaults(),
        enc_hook=lambda unit: f"{unit}B" if isinstance(unit, Size) else f"{unit:f}s",
    )
    source = remotes.Origin(
        path=str(project),
        checkout=sandbox.checkout if shares_set_up else None,
        defaults={key: value for key, value in defaults.items() if value is not None},
        locks=devcontainer.lock_files(project),
    )
    text = trusted.text if trusted else None
    server.using(project=project).call(set_origin, source, text, file.read_text(roots.current))


def send_project(server: Server, root: Path, hide: Sequence[str]) -> seed.Omissions:
    """What a clone would get of it. Hidden and ignored files never leave this machine."""
    mounts.check_shareable(str(root))
    globs = [secret_files.normal_glob(each, str(root)) for each in hide]
    planned = SandboxRecord(id="planned", name="planned", project=str(root), workspace="clone", hide=globs)
    if not (repositories := discovery.discover(planned).repositories):
        raise discovery.no_repository(planned)
    if str(root) not in remotes.load().projects.get(server.address, ()):
        with remotes.Remotes.edit(remotes.path()) as stored:
            stored.projects.setdefault(server.address, []).append(str(root))
    omissions: seed.Omissions = {}
    for record in repositories:
        with open_original(root, record) as source:
            for path, reason in _send_repository(server.using(project=root), planned, source).items():
                omissions.setdefault(reason, []).append(source.inside(path))
    return omissions


def _send_repository(server: Server, planned: SandboxRecord, source: HostRepository) -> dict[str, str]:
    real, path = source.real, source.record.path
    found = capture(planned, source)
    own = real.settings()
    carried, _ = identity.carried_settings(own)
    if source.partial:
        carried.append(("remote.client.promisor", "true"))
    branch = real.maybe("symbolic-ref", "-q", "HEAD")
    small = seed.small_files(source) | {
        "packed-refs": seed.listed(source.refs),
        "HEAD": os.fsencode(f"ref: {branch}\n" if branch else f"{source.head}\n"),
        "sbx-settings": os.fsencode(git.render_settings(carried)),
    }
    digest = hashlib.sha256(repr((found.staged, found.files, small)).encode()).hexdigest()
    had, tips = server.call(contents, path)
    if had != digest:
        events.emit(events.Event("progress", f"Sending the project to {server.address}"))
        known = source.existing(each for each in tips if each.isalnum())
        everything = trees.commit(source.scratch, found.files, source.head, "The working files")
        wanted = [*source.tips, everything, found.staged]
        large = seed.large_files(source, git.revision_range([everything, found.staged], known), "--no-walk")
        small["sbx-state"] = " ".join([digest, *source.tips]).encode()
        kind = dict(own).get("extensions.objectformat", "sha1")
        with seed.git_archive(source, wanted, known, large, small) as write:
            server.send(update, write, path, kind, found.staged, found.files)
        events.emit(events.Event("progress", ""))
    return found.left_out
