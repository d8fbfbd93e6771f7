"""Finding the Go modules that the user's own commits name.

An agent commits under the user's name. So a commit counts only if it is older than the sandbox, and a module
does not count if it arrived while the guest of another sandbox could write to the project.
"""

import contextlib
import hashlib
import io
import posixpath
from pathlib import Path

from sbx.discovery import go_files
from sbx.errors import SbxError
from sbx.policy.go_modules import CommittedModules
from sbx.state import paths, store
from sbx.state.files import Document
from sbx.state.sandbox import SandboxRecord
from sbx.workspace import git
from sbx.workspace.record import Workspace

_TIMEOUT = 30
_MAX_BYTES = 64 << 20


class LeftBehind(Document):
    """By project, the modules that arrived during the life of sandboxes that are now removed."""

    projects: dict[str, list[str]] = {}


def _left_behind() -> Path:
    return paths.data_dir() / "unvetted-go-modules.json"


def ensure(sandbox: SandboxRecord) -> None:
    """Once for each sandbox, since its first commit may later be pruned."""
    if (sandbox.folder / CommittedModules.NAME).exists():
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
        head = git_dir and git.Git(git_dir).maybe("rev-parse", "-q", "--verify", "HEAD")
        if (
            git_dir
            and head
            and (found := _named_in(git.Git(git_dir), head))
            and (found := found - _known(sandbox))
        ):
            with LeftBehind.edit(_left_behind()) as left:
                left.projects[sandbox.project] = sorted(found.union(left.projects.get(sandbox.project, ())))


def _known(sandbox: SandboxRecord) -> set[str]:
    try:
        if (sandbox.folder / CommittedModules.NAME).exists():
            return set(CommittedModules.of(sandbox).modules)
        return _at_start(sandbox)
    except SbxError:
        return set()


def _at_start(sandbox: SandboxRecord) -> set[str]:
    top = next(iter(Workspace.of(sandbox).repositories), None)
    return _named_in(git.Git(top.git_dir), top.start) if top and top.start else set()


def _named_in(repository: git.Git, commit: str) -> set[str]:
    listing = repository(
        "rev-list", "--objects", "--no-walk", "--missing=allow-any", commit, timeout=_TIMEOUT
    )
    lines = (line.partition(" ") for line in listing.decode(errors="replace").split("\n")[1:-1])
    ids = {path: name for name, _, path in lines}
    files = [path for path in ids if posixpath.basename(path) in go_files.NAMES]
    needed = {"": ids.get("", "")} if files else {}
    for path in files:
        while path and path in ids:
            needed[path], path = ids[path], posixpath.dirname(path)
    if not needed:
        return set()
    contents = _verified(repository, [commit, *needed.values()])

    def is_linked(path: str) -> bool:
        if not path:
            return contents[commit].startswith(f"tree {needed[path]}\n".encode())
        above = needed.get(posixpath.dirname(path))
        return above is not None and bytes.fromhex(needed[path]) in contents[above]

    if not all(map(is_linked, needed)):
        raise _damaged(commit)
    return {each for path in files for each in go_files.modules_in(contents[ids[path]].decode("latin-1"))}


def _verified(repository: git.Git, names: list[str]) -> dict[str, bytes]:
    """In a mount the guest can overwrite an object's file, and git does not check what it reads."""
    asked = git.joined(names, "\n")
    sizes = repository("cat-file", "--batch-check=%(objectsize)", input=asked, timeout=_TIMEOUT).split()
    if not all(map(bytes.isdigit, sizes)) or sum(map(int, sizes)) > _MAX_BYTES:
        raise SbxError(f"the Go files of commit {names[0][:12]} are missing or too large")
    answer, contents = io.BytesIO(repository("cat-file", "--batch", input=asked, timeout=_TIMEOUT)), {}
    for name, size in zip(names, sizes, strict=True):
        header = answer.readline().partition(b" ")[2].rstrip()
        contents[name] = answer.read(int(size) + 1)[:-1]
        digest = hashlib.new("sha1" if len(name) == 40 else "sha256", header + b"\0" + contents[name])
        if digest.hexdigest() != name:
            raise _damaged(names[0])
    return contents


def _damaged(commit: str) -> SbxError:
    return SbxError(f"the files of commit {commit[:12]} do not match their digests", "run `git fsck`")
