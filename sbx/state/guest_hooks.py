"""The commands that a sandbox runs in its guest: `setup` once, `start` at each boot."""

from pathlib import Path

from sbx.state.files import Document
from sbx.state.sandbox import SandboxRecord

# Runs "$1" with the user's profile, up to its first failure. In the login shell itself, `exit` would run
# ~/.bash_logout, whose failure would replace the command's status.
RUN_COMMAND = """bash -lc 'exec bash -ec "$0"' "$1\""""


class GuestHooks(Document, kw_only=True):
    packages: list[str] = []
    setup: list[str] = []
    start: list[str] = []
    installed: list[str] = []
    done: list[str] = []
    # False until the first set-up is over. Before that, the start commands would find nothing to start.
    ready: bool = False

    @staticmethod
    def path(sandbox: SandboxRecord) -> Path:
        return sandbox.folder / "hooks.json"

    @classmethod
    def of(cls, sandbox: SandboxRecord) -> "GuestHooks":
        return cls.load_or_new(cls.path(sandbox))
