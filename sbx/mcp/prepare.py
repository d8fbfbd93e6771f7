"""Preparing an MCP server's launch, with the paths that its jail must hide or protect."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.base.namespaces import helper
from sbx.config.settings import Settings
from sbx.mcp import launch, reach
from sbx.mcp.jail import RestrictedPaths
from sbx.mcp.launch import Launch
from sbx.mcp.reach import Jail, Surroundings, jail_of
from sbx.mcp.servers import Folder, ServerConfig
from sbx.sandbox import store
from sbx.sandbox.record import Mount, SandboxRecord
from sbx.workspace import discovery, git
from sbx.workspace.mounts import check_shareable
from sbx.workspace.record import reached_folders, writable_folders

# Hiding what a sync keeps from the guest from a server that the user gave the real project, read-only.
# Such files come and go while the user works, and a restart would cost the server its state. So the masks are
# added to the running jail, before each request.

NOT_SYNCED = "is not called while the project is not synced; `sbx inspect` says why"
_TIMEOUT = 60
# What git needs to show a repository. Its other files can hold a remote's token, or git-crypt's key. A lock
# is renamed when git is done, and would take its mask along.
_NEEDED_BY_GIT = re.compile(
    r"(?!FETCH_|ORIG_)\w*HEAD|index|sharedindex\..*|objects|refs|packed-refs|shallow|commondir|gitdir|info|.*\.lock"
)


def for_server(server: ServerConfig, unsynced: Iterable[str], git_dir: str | None) -> list[str]:
    """Only a server for git gets a part of git's folders. `git_dir` is one outside the project."""
    is_for_git = reach.is_for_git(server)
    found: list[str] = []
    for path in unsynced:
        if path.endswith("/.git") and not os.path.isdir(path):  # it only says where git's folder is
            continue
        # The jail has `git_dir` as a folder of its own, which cannot be masked as a whole.
        if path == git_dir or (is_for_git and path.endswith("/.git")):
            found += _private_in(path, _NEEDED_BY_GIT if is_for_git else None)
        else:
            found.append(path)
    return found


def _private_in(folder: str, needed: re.Pattern[str] | None) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        is_git_dir = os.path.lexists(f"{folder}/HEAD")
        for each in entries:
            leads_on = each.name in ("modules", "worktrees") or not is_git_dir
            if needed and leads_on and each.is_dir(follow_symlinks=False):
                yield from _private_in(each.path, needed)
            elif not (needed and needed.fullmatch(each.name)):
                yield each.path


def holder_of(jail: Jail, path: str) -> str | None:
    """The read-only folder that has the path. None if the user named the path, or let the server write."""
    if any(Path(each.path).is_relative_to(path) for each in jail.folders):
        return None
    around = [each for each in jail.folders if path.startswith(f"{each.path}/")]
    return around[-1].path if around and around[-1].read_only else None


def _deciding(jail: Jail, project: str) -> list[Folder]:
    """The folders inside the project, and the innermost one that holds all of it."""
    around = [each for each in jail.folders if Path(project).is_relative_to(each.path)]
    return [*around[-1:], *(each for each in jail.folders if Path(each.path).is_relative_to(project))]


def sees_into(jail: Jail | None, project: str) -> bool:
    return jail is not None and any(each.read_only for each in _deciding(jail, project))


def writes_to(jail: Jail, project: str) -> bool:
    return not all(each.read_only for each in _deciding(jail, project))


class JailMasks:
    def __init__(self, launch: Launch, own_paths: Callable[[], Awaitable[Sequence[str] | None]]) -> None:
        self._launch, self._own_paths = launch, own_paths
        # What lay at each path when it was masked. A file that is replaced loses its mask.
        self._masked: dict[str, tuple[int, int]] = {}
        self._lock = asyncio.Lock()

    async def update(self) -> None:
        async with self._lock:
            if (paths := await self._own_paths()) is None:
                raise SbxError(NOT_SYNCED)
            await asyncio.to_thread(self._mask, paths)

    def _mask(self, paths: Sequence[str]) -> None:
        assert self._launch.jail
        found: dict[str, tuple[int, int]] = {}
        wanted: dict[str, list[str]] = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.lstat(path)
                found[path] = status.st_ino, status.st_ctime_ns
                if self._masked.get(path) != found[path] and (top := holder_of(self._launch.jail, path)):
                    wanted.setdefault(top, []).append(path[len(top) + 1 :])
        if wanted:
            try:
                job = json.dumps([[top, os.stat(top).st_ino, inner] for top, inner in wanted.items()])
                command = helper("sbx.workspace.mount.mounter", self._launch.jail_pid(), "hide")
                subprocess.run(command, input=job.encode(), capture_output=True, check=True, timeout=_TIMEOUT)
            except (OSError, ValueError, subprocess.SubprocessError):
                raise SbxError(
                    "is not called, since the project's ignored files cannot be hidden from it; "
                    "restart the sandbox"
                ) from None
        self._masked = found


# bubblewrap takes longer for each mount than for the one before.
_MASKS_AT_START = 300


def guest_writable(sandbox: SandboxRecord | None) -> list[Path]:
    """What any guest can write, and what this sandbox's will once it exists."""
    own = [Path(folder.host) for folder in _reached(sandbox) if not folder.read_only]
    return sorted({*writable_folders(), *own})


def _reached(sandbox: SandboxRecord | None) -> list[Mount]:
    """A grant can be made anywhere, also in a folder that no sandbox will ever be given."""
    return [each for each in reached_folders(sandbox) if not _is_private(each.host)] if sandbox else []


def _is_private(path: str) -> bool:
    try:
        check_shareable(path)
    except SbxError:
        return True
    return False


def surroundings(sandbox: SandboxRecord | None) -> Surroundings:
    """A clone's guest must not reach the host's project, so neither do its servers."""
    others = store.sandboxes()
    if sandbox is None:  # no guest can call it
        synced = [Path(each.project) for each in others if each.workspace == "sync"]
        return Surroundings(guest_writable(None), _is_private, synced=synced)
    is_synced = sandbox.workspace == "sync"
    project = [Folder(each.host, each.read_only or is_synced) for each in _project_of(sandbox)]
    own = [Path(each.path) for each in project]
    foreign = {Path(each.project) for each in (*others, sandbox) if each.workspace != "none"}
    foreign -= {*own, *(Path(each.host) for each in sandbox.mounts)}
    return Surroundings(guest_writable(sandbox), _is_private, project, own * is_synced, sorted(foreign))


def reach_of(server: ServerConfig, sandbox: SandboxRecord) -> object:
    """Differs from its last value if the server's jail would now hold or hide something else."""
    if (jail := jail_of(server, surroundings(sandbox))) is None:
        return None
    held = [Path(each.path) for each in jail.folders]
    return jail, {
        (each.project, each.workspace)
        for each in store.sandboxes()
        if each.workspace != "none" and _overlap(held, [Path(each.project)])
    }


def _overlap(some: Sequence[Path], others: Sequence[Path]) -> bool:
    return any(one.is_relative_to(other) or other.is_relative_to(one) for one in some for other in others)


def _project_of(sandbox: SandboxRecord) -> list[Mount]:
    return [each for each in _reached(sandbox) if each not in sandbox.mounts]


def prepare_launch(
    server: ServerConfig,
    sandbox: SandboxRecord | None,
    settings: Settings,
    unsynced: Sequence[str] = (),
    copy: Path | None = None,
) -> launch.Launch:
    """`unsynced` are the project's paths that a sync keeps from the guest. A `copy` replaces the project."""
    around = surroundings(sandbox)
    project = sandbox.project if sandbox and copy else None
    # That of a linked worktree is outside the project.
    git_dirs = [each.path for each in around.project if project and each.path != project]
    around = around._replace(project=[each for each in around.project if each.path not in git_dirs])

    def restricted(jail: Jail) -> RestrictedPaths:
        if sandbox and sandbox.created and not sandbox.host:
            discovery.check_mounted(sandbox)
        hidden, protected, _ = _guards(sandbox, settings, jail)
        if not server.folders:  # a folder that it names, such as ~/code, may have other projects in it
            tops = [Path(each.path) for each in jail.folders]
            hidden = [*hidden, *(str(each) for each in around.foreign if set(tops) & set(each.parents))]
        if project:
            hidden = [each for each in (*hidden, *git_dirs) if not Path(each).is_relative_to(project)]
            protected = [each for each in protected if not Path(each).is_relative_to(project)]
            return RestrictedPaths(hidden, protected, {project: str(copy)})
        # For a server that reads as it starts. Any others are masked before its first request.
        held = sorted((path for path in unsynced if holder_of(jail, path)), key=os.path.isfile)
        return RestrictedPaths([*hidden, *held[:_MASKS_AT_START]], protected)

    site = launch.Site(around, restricted, lambda: _mirrors(around), _git_identity)
    return launch.prepare(server, site, settings.mcp.start_timeout)


def _git_identity() -> str:
    """Or a server would commit under the name of the user's account on this host."""
    found = {key: value for _, key, value in git.Git("/dev/null").labelled_settings("scope")}
    return git.render_settings([(key, found[key]) for key in ("user.name", "user.email") if key in found])


def _mirrors(around: Surroundings) -> dict[str, str]:
    from sbx.policy.package_clients import without_credentials
    from sbx.policy.package_hosts import of_host

    clients, (uv_default, uv_others) = of_host(*around.writable), reach.uv_indexes()
    found = {
        "npm_config_registry": clients.npm,
        **{f"npm_config_{scope}:registry": url for scope, url in clients.npm_scopes.items()},
        "PIP_INDEX_URL": clients.pip_index,
        "PIP_EXTRA_INDEX_URL": " ".join(clients.pip_extra),
        "UV_DEFAULT_INDEX": without_credentials(uv_default),
        "UV_INDEX": " ".join(filter(None, map(without_credentials, uv_others))),
    }
    return {key: value for key, value in found.items() if value}


def _guards(sandbox: SandboxRecord | None, settings: Settings, jail: Jail) -> RestrictedPaths:
    """sbx's own folders, and the guards of every sandbox that shares a part of the jail."""
    from sbx.workspace.mount.guard import guarded_paths

    own = (paths.config_dir, paths.data_dir, paths.cache_dir, paths.log_dir, paths.runtime_dir)
    hidden, protected = [os.path.realpath(folder()) for folder in own], []
    held = [Path(folder.path) for folder in jail.folders]
    for each in {each.id: each for each in (*store.sandboxes(), sandbox) if each}.values():
        reached = _reached(each) if each.created is None else reached_folders(each)
        if _overlap(held, [Path(folder.host) for folder in reached]):
            guarded = guarded_paths(each, settings.files)
            hidden += guarded.hidden
            # Unless the user gave the server such a folder by name.
            hidden += [top for top in guarded.guest_only if not any(one.is_relative_to(top) for one in held)]
            protected += guarded.read_only
    return RestrictedPaths(hidden, protected)
