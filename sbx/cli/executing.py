"""The work of `sbx exec`. It imports no typer, so that a command line with no flags can do without."""

import os
from typing import Any

from sbx.cli import attending
from sbx.state import store
from sbx.state.sandbox import Sandbox

USER = "agent"


def request_for(sandbox: Sandbox, argv: list[str], env: dict[str, str], terminal: bool) -> dict[str, Any]:
    """A command starts in the caller's subfolder of the project, where the guest has that folder."""
    try:
        inside = os.path.relpath(os.getcwd(), sandbox.project)
    except FileNotFoundError:
        inside = "."
    if sandbox.workspace == "none" or inside.split("/")[0] == "..":
        inside = "."
    return {
        "argv": argv,
        "user": USER,
        "cwd": os.path.normpath(os.path.join(sandbox.guest_root, inside)),
        "fallback_cwd": sandbox.guest_root,
        "env": (attending.terminal_variables() if terminal else {}) | env,
    }


def execute(
    command: list[str],
    name: str | None,
    tty: bool | None = None,
    user: str = USER,
    workdir: str | None = None,
    env: dict[str, str] | None = None,
    timeout: float | None = None,
) -> int:
    sandbox = store.require(name)
    terminal = attending.on_terminal() if tty is None else tty
    request = request_for(sandbox, command, env or {}, terminal)
    request |= {"user": user, "timeout": timeout}
    if workdir is not None:
        request |= {"cwd": os.path.join(request["cwd"], workdir), "fallback_cwd": None}
    return attending.attend(sandbox, "exec", request, terminal).status
