"""Finds out where a sandbox may download packages from.

There are three sources: the registries that the host's clients and the image use, the default hosts inside
other package clients, and the Go modules that the user's own commits name.
"""

import contextlib
import hashlib
import io
import posixpath
import re
import time
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from sbx.base import events, paths
from sbx.base.errors import SbxError
from sbx.base.files import Document, locked
from sbx.base.text import one_line
from sbx.config.options import Options
from sbx.images import mirror
from sbx.images import store as images
from sbx.policy import presets
from sbx.policy import store as rules
from sbx.policy.engine import Policy
from sbx.policy.presets import CommittedModules, Registries
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.sessions import run_in_guest
from sbx.sandbox.step import Builder
from sbx.workspace import git
from sbx.workspace.record import Workspace

if TYPE_CHECKING:
    from sbx.policy.package_clients import ClientSettings


def _image_defaults(sandbox: SandboxRecord) -> dict[str, list[str]]:
    """Before the sandbox exists, those of the default image, if that is built."""
    image = images.of(sandbox) if (sandbox.folder / "image").exists() else images.default_image()
    try:
        return msgspec.json.decode((image.folder / "registries.json").read_bytes(), type=dict[str, list[str]])
    except FileNotFoundError:
        return {}


def of_host(*untrusted: Path) -> "ClientSettings":
    from sbx.policy import package_clients

    writable = [folder for each in store.sandboxes() for folder in each.writable]
    return package_clients.ask_clients([*untrusted, *writable], mirror.find)


def _suite(sandbox: SandboxRecord) -> str:
    stored = Registries.of(sandbox).suite
    return stored or str(tomllib.loads((paths.shipped("images") / "default.toml").read_text())["suite"])


def find(sandbox: SandboxRecord) -> Registries:
    from sbx.policy import package_clients

    defaults, before = _image_defaults(sandbox), Registries.of(sandbox)
    chosen = package_clients.choose(of_host(*sandbox.writable), defaults, _suite(sandbox))
    return package_clients.reset_stale_files(before, chosen, defaults)


def first_files(sandbox: SandboxRecord) -> dict[str, str]:
    """For a guest that lacks them. An image names no mirror, since it may be given to others."""
    from sbx.policy import package_clients

    return package_clients.default_sources(_image_defaults(sandbox), _suite(sandbox))


def _discovers(sandbox: SandboxRecord) -> bool:
    return any(each.discover for each in presets.expand(rules.presets_of(sandbox)).values())


def known_registries(sandbox: SandboxRecord) -> Registries:
    """Those that it would get, if it has not started yet."""
    if not Registries.file(sandbox).exists() and _discovers(sandbox):
        return find(sandbox)
    return Registries.of(sandbox)


def effective(sandbox: SandboxRecord) -> Policy:
    return rules.load(sandbox, known_registries(sandbox))


def current(sandbox: SandboxRecord, afresh: bool) -> Registries:
    """The package hosts of a running sandbox: found at each start, and the same until the next."""
    stored, is_stored = Registries.of(sandbox), Registries.file(sandbox).exists()
    if (is_stored and not afresh) or not _discovers(sandbox):
        return stored
    found = find(sandbox)
    if found != stored or not is_stored:
        found.store(sandbox)
    return found


# Learning the default hosts of package clients, once for each user, in a guest that has no project.

_LEARN_TIMEOUT = 900
_RETRY_AFTER = 3600


def _unlearned(names: Sequence[str]) -> list[str]:
    learned = presets.learned_hosts()

    def is_current(name: str, found: presets.Learned) -> bool:
        may_retry = not found.targets and time.time() - found.time >= _RETRY_AFTER
        return found.digest == presets.known_clients()[name].digest and not may_retry

    return [name for name in names if name not in learned or not is_current(name, learned[name])]


def ensure_client_hosts(sandbox: SandboxRecord, builder: Builder) -> None:
    """Learn what the sandbox's presets lack. A failure is only a warning: those hosts stay closed."""
    try:
        wanted = presets.clients_of(rules.presets_of(sandbox))
        if not _unlearned(wanted):
            return
        learn(wanted, builder, again=False)
    except SbxError as error:
        events.warn(f"the hosts of package clients are not known: {error.message}")
    else:
        client.reload(sandbox)


def learn(wanted: Sequence[str], builder: Builder, *, again: bool) -> None:
    """Without `again`, only those that are still unknown once it is this process's turn."""
    waiting = "Waiting for another sbx to learn the hosts of package clients..."
    with locked(presets.learned_path().with_name(".client-hosts.lock"), lambda: events.notice(waiting)):
        names = wanted if again else _unlearned(wanted)
        if not names:
            return
        events.notice(f"Learning the default hosts of {', '.join(names)}. This is done once...")
        found, why = _read(names, builder)
        have = presets.learned_hosts()
        for name in names:
            known = presets.known_clients()[name]
            targets = known.targets(found.get(name, [])) or (have[name].targets if name in have else [])
            have[name] = presets.Learned(known.digest, time.time(), targets)
        presets.LearnedHosts(clients=have).save(presets.learned_path())
    if failed := ", ".join(name for name in names if not found.get(name)):
        events.warn(f"the hosts of {failed} were not found ({why}); `sbx policy learn` tries again")


def _read(names: Sequence[str], builder: Builder) -> tuple[dict[str, list[str]], str]:
    """The hosts by client, and the likely reason why any is missing."""
    script = Path(__file__).with_name("read_defaults.py").read_text(encoding="utf-8")
    wanted = msgspec.json.encode({name: presets.known_clients()[name] for name in names}).decode()
    argv = ["python3", "-c", script, wanted]
    with builder(Options(workspace="none", preset=[presets.DEFAULT]), "clients") as guest:
        try:
            done = run_in_guest(guest, argv, user="root", cwd="/", timeout=_LEARN_TIMEOUT, helper="learn")
        except SbxError as error:
            return {}, error.message
    said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    why = one_line(said, 200) or "their packages have changed"
    try:
        return msgspec.json.decode(done.stdout, type=dict[str, list[str]]), why
    except msgspec.DecodeError:
        return {}, why


# Finding the Go modules that the user's own commits name.
# An agent commits under the user's name. So a commit counts only if it is older than the sandbox, and a
# module does not count if it arrived while the guest of another sandbox could write to the project.

_GIT_TIMEOUT = 30
_MAX_BYTES = 64 << 20
_GO_FILES = ("go.mod", "go.sum", "go.work", "go.work.sum")
# Each line that names a module to download, in any of these files, has a version after it.
_VERSIONED = re.compile(
    r"""(?<![^\s"(>])([a-z0-9-]+\.[a-z0-9.-]+(?:/[\w.~+-]+)*)"?[ \t]+"?v[0-9]""", re.ASCII
)


def _modules_in(text: str) -> set[str]:
    """Without a major version, so that an upgrade is the same module."""
    named = _VERSIONED.findall(re.sub("//.*", "", text))
    return {re.sub(r"/v[0-9]+$", "", each) for each in named}


class LeftBehind(Document):
    """By project, the modules that arrived during the life of sandboxes that are now removed."""

    projects: dict[str, list[str]] = {}


def _left_behind() -> Path:
    return paths.data_dir() / "unvetted-go-modules.json"


def ensure_go_modules(sandbox: SandboxRecord) -> None:
    """Once for each sandbox, since its first commit may later be pruned."""
    if CommittedModules.file(sandbox).exists():
        return
    if modules := _at_start(sandbox):
        modules -= set(LeftBehind.load_or_new(_left_behind()).projects.get(sandbox.project, ()))
        for other in store.sandboxes():
            is_older = other.created and sandbox.created and other.created < sandbox.created
            if is_older and other.is_live and other.project == sandbox.project:
                modules &= _known(other)
    CommittedModules(modules=sorted(modules)).store(sandbox)


def note_removal(sandbox: SandboxRecord) -> None:
    """What cannot be read now cannot be read for the next sandbox either."""
    if not (sandbox.is_live and sandbox.created):
        return
    with contextlib.suppress(SbxError, OSError):
        git_dir = git.locate(sandbox.project)
        if not git_dir or not (head := git.Git(git_dir).maybe("rev-parse", "-q", "--verify", "HEAD")):
            return
        if (named := _named_in(git.Git(git_dir), head)) and (found := named - _known(sandbox)):
            with LeftBehind.edit(_left_behind()) as left:
                left.projects[sandbox.project] = sorted(found.union(left.projects.get(sandbox.project, ())))


def _known(sandbox: SandboxRecord) -> set[str]:
    try:
        if CommittedModules.file(sandbox).exists():
            return set(CommittedModules.of(sandbox).modules)
        return _at_start(sandbox)
    except SbxError:
        return set()


def _at_start(sandbox: SandboxRecord) -> set[str]:
    top = next(iter(Workspace.of(sandbox).repositories), None)
    return _named_in(git.Git(top.git_dir), top.start) if top and top.start else set()


def _named_in(repository: git.Git, commit: str) -> set[str]:
    listing = repository(
        "rev-list", "--objects", "--no-walk", "--missing=allow-any", commit, timeout=_GIT_TIMEOUT
    )
    lines = (line.partition(" ") for line in listing.decode(errors="replace").split("\n")[1:-1])
    ids = {path: name for name, _, path in lines}
    files = [path for path in ids if posixpath.basename(path) in _GO_FILES]
    if not files:
        return set()
    needed = {"": ids.get("", "")}
    for path in files:
        while path and path in ids:
            needed[path], path = ids[path], posixpath.dirname(path)
    contents = _verified(repository, [commit, *needed.values()])

    def is_linked(path: str) -> bool:
        if not path:
            return contents[commit].startswith(f"tree {needed[path]}\n".encode())
        above = needed.get(posixpath.dirname(path))
        return above is not None and bytes.fromhex(needed[path]) in contents[above]

    if not all(map(is_linked, needed)):
        raise _damaged(commit)
    return {each for path in files for each in _modules_in(contents[ids[path]].decode("latin-1"))}


def _verified(repository: git.Git, names: list[str]) -> dict[str, bytes]:
    """In a mount the guest can overwrite an object's file, and git does not check what it reads."""
    asked = git.joined(names, "\n")
    sizes = repository("cat-file", "--batch-check=%(objectsize)", input=asked, timeout=_GIT_TIMEOUT).split()
    if not all(map(bytes.isdigit, sizes)) or sum(map(int, sizes)) > _MAX_BYTES:
        raise SbxError(f"the Go files of commit {names[0][:12]} are missing or too large")
    answer, contents = io.BytesIO(repository("cat-file", "--batch", input=asked, timeout=_GIT_TIMEOUT)), {}
    for name, size in zip(names, sizes, strict=True):
        header = answer.readline().partition(b" ")[2].rstrip()
        contents[name] = answer.read(int(size) + 1)[:-1]
        digest = hashlib.new("sha1" if len(name) == 40 else "sha256", header + b"\0" + contents[name])
        if digest.hexdigest() != name:
            raise _damaged(names[0])
    return contents


def _damaged(commit: str) -> SbxError:
    return SbxError(f"the files of commit {commit[:12]} do not match their digests", "run `git fsck`")
