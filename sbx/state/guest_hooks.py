"""The commands that a sandbox runs in its guest: `setup` once, `start` at each boot."""

from typing import ClassVar

from sbx.state.files import SandboxDocument

# Runs "$1" with the user's profile, up to its first failure. In the login shell itself, `exit` would run
# ~/.bash_logout, whose failure would replace the command's status.
RUN_COMMAND = """bash -lc 'exec bash -ec "$0"' "$1\""""


class GuestHooks(SandboxDocument, kw_only=True):
    NAME: ClassVar[str] = "hooks.json"

    packages: list[str] = []
    setup: list[str] = []
    start: list[str] = []
    installed: list[str] = []
    done: list[str] = []
    # False until the first set-up is over. Before that, the start commands would find nothing to start.
    ready: bool = False
