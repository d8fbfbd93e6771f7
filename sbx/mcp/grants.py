"""What one sandbox may use of each server. Stored in the sandbox's folder, so `sbx rm` removes it."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from sbx.state.files import Document
from sbx.state.sandbox import SandboxRecord

HOST = "mcp.sbx.internal"


class ArgumentRule(msgspec.Struct, frozen=True):
    tool: str
    argument: str
    test: Literal["equals", "glob", "under"]
    value: str

    def __str__(self) -> str:
        flag = "--arg" if self.test == "equals" else f"--arg-{self.test}"
        return f"{flag} {self.tool}:{self.argument}={self.value}"


class McpGrant(msgspec.Struct, kw_only=True):
    # The id of the server's record: another server that later takes the name is not granted.
    server: str
    tools: list[str] = []
    ask_tools: list[str] = []
    # Tools that no longer ask, after `sbx approve --always`.
    approved: list[str] = []
    # Revoked with `revoke --tool`. This overrides the globs above.
    revoked_tools: list[str] = []
    resources: list[str] = []
    prompts: list[str] = []
    arguments: list[ArgumentRule] = []
    sensitive: bool = False
    sampling: bool = False
    elicitation: bool = False
    # By name, each tool's definition as the user accepted it.
    pins: dict[str, dict[str, Any]] = {}
    # The server's instructions for the model, as the user accepted them.
    instructions: str | None = None

    @property
    def questions(self) -> frozenset[str]:
        """The requests that the server may make of the agent."""
        wanted = {"sampling/createMessage": self.sampling, "elicitation/create": self.elicitation}
        return frozenset(method for method, granted in wanted.items() if granted)


class McpGrants(Document, kw_only=True):
    grants: dict[str, McpGrant] = {}


def grants_path(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "mcp.json"


def load_grants(sandbox: SandboxRecord) -> dict[str, McpGrant]:
    return McpGrants.load_or_new(grants_path(sandbox)).grants


def granted_servers(sandbox: SandboxRecord) -> dict[str, str]:
    """By name, the URL in the guest of each server that the sandbox is granted."""
    return {name: f"http://{HOST}/{name}" for name in sorted(load_grants(sandbox))}
