"""Preparing an MCP server's launch, with the paths that its jail must hide or protect."""

import functools
import os
from pathlib import Path

from sbx.config.settings import Settings
from sbx.mcp import launch
from sbx.mcp.jail import Jail, RestrictedPaths
from sbx.mcp.servers import ServerConfig
from sbx.state import paths, store
from sbx.state.sandbox import SandboxRecord
from sbx.workspace.record import reached_folders, writable_folders


def guest_writable(sandbox: SandboxRecord | None) -> list[Path]:
    """What any guest can write, and what this sandbox's will once it exists."""
    own = (
        [Path(folder.host) for folder in reached_folders(sandbox) if not folder.read_only] if sandbox else []
    )
    return sorted({*writable_folders(), *own})


def prepare_launch(server: ServerConfig, sandbox: SandboxRecord | None, settings: Settings) -> launch.Launch:
    guards = functools.partial(_guards, sandbox, settings)
    return launch.prepare(server, guest_writable(sandbox), guards, settings.mcp.start_timeout)


def _guards(sandbox: SandboxRecord | None, settings: Settings, jail: Jail) -> RestrictedPaths:
    """sbx's own folders, and the guards of every sandbox that shares a part of the jail."""
    from sbx.workspace.guard import guarded_paths

    own = (paths.config_dir, paths.data_dir, paths.cache_dir, paths.log_dir, paths.runtime_dir)
    hidden, protected = [os.path.realpath(folder()) for folder in own], []
    held = [Path(folder.path) for folder in jail.folders]
    for each in {each.id: each for each in (*store.sandboxes(), sandbox) if each}.values():
        shared = [Path(folder.host) for folder in reached_folders(each)]
        if any(one.is_relative_to(other) or other.is_relative_to(one) for one in held for other in shared):
            unreadable, unwritable = guarded_paths(each, settings.files)
            hidden += unreadable
            protected += unwritable
    return RestrictedPaths(hidden, protected)
