"""Sending a project, its settings and the user's files for an agent to another machine."""

import hashlib
import os
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import msgspec

from sbx import events
from sbx.agents import settings_file
from sbx.agents.personal import PersonalFiles, host_folder
from sbx.agents.profile import Profile
from sbx.config.settings import load_settings
from sbx.config.units import Size
from sbx.project import devcontainer, file, trust
from sbx.remote import mirror, served
from sbx.remote.calling import Server
from sbx.state import files, paths
from sbx.state import remotes as known_hosts
from sbx.state.origin import Origin
from sbx.state.remotes import Remotes
from sbx.state.sandbox import SandboxRecord
from sbx.text import some
from sbx.tree import nofollow
from sbx.workspace import clone, discovery, git, mounts, remotes, secret_files, sources, tars, trees
from sbx.workspace.capture import capture
from sbx.workspace.record import writable_folders
from sbx.workspace.sources import HostRepository


class Scratch:
    """Stands in for a sandbox, where a repository is opened without one."""

    def __init__(self, project: Path, folder: str) -> None:
        self.project, self.folder = str(project), Path(folder)


def settings(server: Server, project: Path) -> None:
    if trusted := trust.load(project):
        trust.check_folder(project, trusted)
    defaults = msgspec.to_builtins(
        load_settings().defaults(),
        enc_hook=lambda unit: f"{unit}B" if isinstance(unit, Size) else f"{unit:f}s",
    )
    source = Origin(
        path=str(project),
        defaults={key: value for key, value in defaults.items() if value is not None},
        locks=devcontainer.lock_files(project),
    )
    server.using(project=project).call(
        mirror.set_origin, source, trusted.text if trusted else None, file.read_text(project)
    )


def project(server: Server, root: Path, hide: Sequence[str]) -> clone.Omissions:
    """What a clone would get of it. Hidden and ignored files never leave this machine."""
    mounts.check_shareable(str(root))
    globs = [secret_files.normal_glob(each, str(root)) for each in hide]
    planned = SandboxRecord(id="planned", name="planned", project=str(root), workspace="clone", hide=globs)
    if not (repositories := discovery.discover(planned).repositories):
        raise discovery.no_repository(planned)
    if str(root) not in known_hosts.load().projects.get(server.address, ()):
        with Remotes.edit(known_hosts.path()) as stored:
            stored.projects.setdefault(server.address, []).append(str(root))
    omissions: clone.Omissions = {}
    with files.scratch_folder(paths.private(paths.cache_dir() / "sending")) as folder:
        for record in repositories:
            with sources.opened(Scratch(root, folder), record) as source:
                for path, reason in _repository(server.using(project=root), planned, source).items():
                    omissions.setdefault(reason, []).append(source.inside(path))
    return omissions


def _repository(server: Server, planned: SandboxRecord, source: HostRepository) -> dict[str, str]:
    real, path = source.real, source.record.path
    found = capture(real, source.scratch, clone.exclusion_rule(planned, load_settings().files, source))
    own = real.settings()
    carried, _ = remotes.carried(own)
    carried += [("remote.client.promisor", "true")] * source.partial
    branch = real.maybe("symbolic-ref", "-q", "HEAD")
    small = clone.small_files(source) | {
        "packed-refs": clone.listed(source.refs),
        "HEAD": os.fsencode(f"ref: {branch}\n" if branch else f"{source.head}\n"),
        "sbx-settings": os.fsencode(git.render_settings(carried)),
    }
    digest = hashlib.sha256(repr((found.staged, found.files, small)).encode()).hexdigest()
    had, tips = server.call(mirror.contents, path)
    if had != digest:
        events.emit(events.Event("progress", f"Sending the project to {server.address}"))
        known = source.existing(each for each in tips if each.isalnum())
        everything = trees.commit(source.scratch, found.files, source.head, "The working files")
        wanted = [*source.tips, everything, found.staged]
        large = clone.large_files(source, git.revision_range([everything, found.staged], known), "--no-walk")
        small["sbx-state"] = " ".join([digest, *source.tips]).encode()
        kind = dict(own).get("extensions.objectformat", "sha1")
        state = mirror.RepositoryState(path, kind, found.staged, found.files)
        with clone.git_archive(source, wanted, known, large, small) as write:
            server.send(mirror.update, lambda stream: write(cast(BinaryIO, stream)), state)
        events.emit(events.Event("progress", ""))
    return found.left_out


def personal_files(server: Server, name: str, agent: Profile, report: bool) -> None:
    if not agent.personal:
        return
    contents: dict[str, tuple[bytes, bool]] = {}
    if load_settings().agents.personal:
        found = PersonalFiles(agent.personal, host_folder(agent.personal), writable_folders())
        contents = found.files
        for path, values in found.settings.items():
            table: dict[str, Any] = {}
            settings_file.offer(table, values, {}, insist=True)
            contents[path] = settings_file.render(path, b"", table), False
        if report and found.left_out:
            events.warn(f"not copied into the sandbox: {some(found.left_out)}")
    top = f"/{agent.personal.folder}"

    def write(stream: IO[bytes]) -> None:
        archive = tars.Writer(cast(BinaryIO, stream))
        for path, (data, executable) in contents.items():
            inside = str(nofollow.below(f"/{path}", top))
            archive.header(inside, tarfile.REGTYPE, 0o700 if executable else 0o600, len(data))
            stream.write(data + bytes(-len(data) % tarfile.BLOCKSIZE))
        archive.finish()

    server.send(served.set_personal_files, write, name)
