"""Preparing an MCP server's launch, with the paths that its jail must hide or protect."""

import os
from collections.abc import Sequence
from pathlib import Path

from sbx.config.settings import Settings
from sbx.errors import SbxError
from sbx.mcp import downloads, launch
from sbx.mcp.jail import RestrictedPaths
from sbx.mcp.reach import Jail, Surroundings, jail_of
from sbx.mcp.servers import Folder, ServerConfig
from sbx.state import paths, store
from sbx.state.sandbox import Mount, SandboxRecord
from sbx.supervisor.jail_masks import holder_of
from sbx.workspace import git, mounted_project
from sbx.workspace.mounts import check_shareable
from sbx.workspace.record import reached_folders, writable_folders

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
            mounted_project.check(sandbox)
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
    from sbx.discovery.clients import without_credentials
    from sbx.supervisor.package_hosts import of_host

    clients, (uv_default, uv_others) = of_host(*around.writable), downloads.uv_indexes()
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
    from sbx.workspace.guard import guarded_paths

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
