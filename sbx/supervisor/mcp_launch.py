"""Joining an MCP server's launch to what the workspace knows. The CLI uses it too."""

from pathlib import Path

from sbx.config.settings import Settings
from sbx.mcp import launch
from sbx.mcp.jail import Guards
from sbx.mcp.servers import Server
from sbx.state.sandbox import Sandbox
from sbx.workspace.record import shared_folders, writable_folders


def guest_writable(sandbox: Sandbox | None) -> list[Path]:
    """What any guest can write, and what this sandbox's will once it exists."""
    own = [Path(folder.host) for folder in shared_folders(sandbox) if not folder.read_only] if sandbox else []
    return sorted({*writable_folders(), *own})


def prepare_launch(server: Server, sandbox: Sandbox | None, settings: Settings) -> launch.Launch:
    def guards() -> Guards:
        return Guards()

    return launch.prepare(server, guest_writable(sandbox), guards, settings.mcp.start_timeout)
