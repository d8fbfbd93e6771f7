"""Copying into a clone-mode sandbox: first the project's repositories, later the host's new commits."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO, Literal, cast, get_args

from msgspec.structs import replace

from sbx.base.files import share
from sbx.base.text import one_line
from sbx.sandbox.record import SandboxRecord
from sbx.tree import nofollow
from sbx.tree.git_values import operation_in
from sbx.workspace import git, identity, objects, trees
from sbx.workspace.discovery import no_repository
from sbx.workspace.guest_scripts import TAR_END, GuestScripts, bad_reply, write_tar_entry
from sbx.workspace.record import Workspace, branch_of
from sbx.workspace.trees import HostRepository
from sbx.workspace.work import capture, filters, foreign_filters

# The paths that were not copied, by reason.
Omissions = dict[str, list[str]]
Outcome = Literal["fetched", "current", "merged", "busy", "conflict"]


def create(sandbox: SandboxRecord, scripts: GuestScripts, keep_ignored: bool) -> Omissions:
    """Does nothing if the clone is complete. One that was cut short is made again."""
    omissions: Omissions = {}
    with Workspace.editing(sandbox) as record:
        if record.branch:
            return omissions
        if not record.repositories:
            raise no_repository(sandbox)
        if keep_ignored:
            scripts.call("clear_sources", scripts.guest_path(""))
        elif kept := scripts.call("clear", scripts.guest_path(""), "" if record.pristine else "keep").strip():
            omissions[f"it is kept in {one_line(os.fsdecode(kept))}"] = ["what was in the unfinished clone"]
        record.pristine = True
        record.store(sandbox)
        for repository in record.repositories:
            with trees.open_repository(sandbox, repository) as source:
                for reason, what in _seed(sandbox, record, source, scripts):
                    omissions.setdefault(reason, []).append(what)
        record.branch = branch_of(sandbox)
    return omissions


def _seed(
    sandbox: SandboxRecord, record: Workspace, source: HostRepository, scripts: GuestScripts
) -> Iterator[tuple[str, str]]:
    real, scratch, branch = source.real, source.scratch, branch_of(sandbox)
    found = capture(sandbox, source)
    yield from ((reason, source.inside(path)) for path, reason in found.left_out.items())
    sent = trees.commit(scratch, found.files, source.head, "What the sandbox started with")
    source.keep(sent)
    source.record.start, source.record.sent = source.head, sent

    own = real.settings()
    carried, dropped = identity.carried_settings(own)
    yield from (("its address is of no use in the guest", f"the remote {name}") for name in dropped)
    if source.partial and not any(key.endswith(".promisor") for key, _ in carried):
        carried += [(f"remote.{identity.HOST_REMOTE}.promisor", "true")]
    refs = _refs_for_guest(source) | ({f"refs/heads/{branch}": source.head} if source.head else {})
    small = {"packed-refs": listed(refs), "sbx-settings": os.fsencode(git.render_settings(carried))}
    small |= small_files(source)

    path = source.record.path
    above = [each.path for each in record.repositories if nofollow.below(f"/{path}", f"/{each.path}")]
    parent = scripts.guest_path(max(above, key=len)) if above else ""
    kind = dict(own).get("extensions.objectformat", "sha1")
    args = (scripts.guest_path(path), kind, branch, found.staged, found.files, parent)
    large = large_files(source, git.revision_range([sent, found.staged, source.head]), "--no-walk")
    with git_archive(source, [*source.tips, sent, found.staged], (), large, small) as write:
        scripts.send("seed", *args, write=write)
    yield from _omissions(record, source, found.files, large)


def small_files(source: HostRepository) -> dict[str, bytes]:
    """What a copy of the repository needs of its git folder, besides objects, refs and settings."""
    real, common, small = source.real, source.common_dir, dict[str, bytes]()
    for top, name in (common, "shallow"), (common, "info/exclude"), (real.git_dir, "info/sparse-checkout"):
        small |= {name: content} if (content := nofollow.read(f"{top}/{name}", 64 << 20)) else {}
    if default := real.maybe("symbolic-ref", "-q", "refs/remotes/origin/HEAD"):
        small["refs/remotes/origin/HEAD"] = os.fsencode(f"ref: {default}\n")
    return small


def _omissions(
    record: Workspace, source: HostRepository, files: str, large: Mapping[str, str | None]
) -> Iterator[tuple[str, str]]:
    real, where = source.real, f" of {source.record.path}" if source.record.path else ""
    if missing := sum(path is None for path in large.values()):
        yield "this host lacks their content; `git lfs pull` fetches it", f"{missing} of the LFS files{where}"
    if real.resolve("refs/stash"):
        yield "a stash may hold ignored files", f"the stashes{where}"
    if name := operation_in(real.git_dir):
        yield "only its files are copied, as they are now", f"the unfinished {name}{where}"
    indexed = trees.with_index(source.scratch, real.work_tree)
    indexed("read-tree", files)
    known = {each.path for each in record.repositories}
    for entry in indexed.index():
        if entry.mode == git.GITLINK and source.inside(entry.path) not in known:
            yield "the submodule is not checked out here", source.inside(entry.path)
    if foreign := foreign_filters(real):
        for path, name in filters(indexed, (each.path for each in indexed.index())).items():
            if name in foreign:
                yield f"the guest has it as git stores it, without the filter {name}", source.inside(path)


def _refs_for_guest(source: HostRepository) -> dict[str, str]:
    refs = {}
    for name, tip in source.refs.items():
        if name.startswith("refs/heads/"):
            refs[name.replace("refs/heads/", f"refs/remotes/{identity.HOST_REMOTE}/", 1)] = tip
        if not f"{name}/".startswith(("refs/heads/sbx/", f"refs/remotes/{identity.HOST_REMOTE}/")):
            refs[name] = tip
    return refs | ({f"refs/remotes/{identity.HOST_REMOTE}/HEAD": source.head} if source.head else {})


def listed(refs: Mapping[str, str]) -> bytes:
    return git.joined((f"{tip} {name}" for name, tip in sorted(refs.items())), "\n")


def large_files(source: HostRepository, revisions: bytes, *how: str) -> dict[str, str | None]:
    """Where this host has each LFS object that the revisions name."""
    stores = [top for top in (source.scratch.git_dir, source.common_dir) if os.path.isdir(f"{top}/lfs")]
    names = objects.lfs_objects_named_in(source.scratch, revisions, *how) if stores else ()
    return {name: objects.find_lfs_object(name, stores) for name in names}


@contextlib.contextmanager
def git_archive(
    source: HostRepository,
    wanted: Sequence[str],
    known: Sequence[str],
    large: Mapping[str, str | None],
    small: Mapping[str, bytes],
) -> Iterator[Callable[[BinaryIO], None]]:
    """Yields a writer of a tar to unpack in a git folder.

    It includes the pack index, which the host builds faster.
    """
    with tempfile.TemporaryDirectory(dir=source.scratch.git_dir) as folder:
        source.pack(f"{folder}/pack", wanted, known)
        # git uses a pack once its index exists, so the index follows it. The scripts need `small`, so it is
        # last.
        names = sorted(os.listdir(folder), key=lambda name: name.endswith(".idx"))
        files = {f"objects/pack/{name}": os.path.realpath(f"{folder}/{name}") for name in names}
        files |= {name: path for name, path in large.items() if path}
        if source.partial:
            promised = (name.replace(".pack", ".promisor") for name in names if name.endswith(".pack"))
            small = {f"objects/pack/{name}": b"" for name in promised} | dict(small)

        def write(stream: BinaryIO) -> None:
            for name, path in files.items():
                with nofollow.opened(path) as file:
                    write_tar_entry(stream, name, file)
            for name, content in sorted(small.items(), key=lambda each: each[0].startswith("sbx-")):
                write_tar_entry(stream, name, content)
            stream.write(TAR_END)

        yield write


def push(source: HostRepository, scripts: GuestScripts, merge: bool) -> tuple[str, Outcome]:
    """Send the host's new commits. Returns the host's branch, or HEAD, and how merging it went."""
    place = scripts.guest_path(source.record.path)
    tips = re.findall(r"(?m)^[0-9a-f]{40,64}$", scripts.call("tips", place).decode(errors="replace"))
    known = source.existing(tips)
    label = source.real.maybe("symbolic-ref", "-q", "--short", "HEAD") or "HEAD"
    new = git.revision_range([source.head], known)
    small = {"sbx-refs": listed(_refs_for_guest(source))}
    if shallow := nofollow.read(f"{source.common_dir}/shallow", 64 << 20):
        small["shallow"] = shallow
    with git_archive(source, source.tips, known, large_files(source, new), small) as write:
        said = scripts.send("sync", place, source.head or "" if merge else "", label, write=write)
    if (outcome := said.decode(errors="replace").strip()) not in get_args(Outcome):
        raise bad_reply("an unknown answer")
    return label, cast(Outcome, outcome)


def check_out(source: HostRepository, scripts: GuestScripts, commit: str) -> None:
    """For a clone that has not changed since it was made."""
    sent = source.record.sent
    assert sent
    large = large_files(source, git.revision_range([commit], [sent]))
    with git_archive(source, [commit], [sent], large, {}) as write:
        scripts.send("check_out", scripts.guest_path(source.record.path), sent, commit, write=write)


def inherit(parent: SandboxRecord, child: SandboxRecord) -> None:
    """A fork does not get `applied`: a fork of an older snapshot would undo those changes."""
    with Workspace.editing(parent) as record:
        if trees.kept_dir(parent).is_dir():
            shutil.copytree(trees.kept_dir(parent), trees.kept_dir(child), copy_function=share)
        own = [replace(each, applied=None, turns={}, pulled={}, pulling={}) for each in record.repositories]
        replace(record, repositories=own).store(child)


def rename_branch(sandbox: SandboxRecord, scripts: GuestScripts) -> None:
    with Workspace.editing(sandbox) as record:
        if record.branch not in (None, branch_of(sandbox)):
            for repository in record.repositories:
                place = scripts.guest_path(repository.path)
                scripts.call("rename_branch", place, record.branch, branch_of(sandbox))
            record.branch = branch_of(sandbox)
