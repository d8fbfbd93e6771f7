"""How a subject takes part in the commands that make, show and remove sandboxes."""

from typing import Any

import msgspec

from sbx.config.options import Options
from sbx.state.sandbox import Sandbox


class Plan(msgspec.Struct, kw_only=True):
    """One `run` or `create`."""

    sandbox: Sandbox
    # For a new sandbox, the flags over sbx.toml over the user's defaults. For an existing one, the flags.
    options: Options
    new: bool
    # The profile about to be run or prepared, if any.
    agent: str | None = None
    yes: bool = False


class Step:
    """Every method is optional. Every run imports all steps, so each imports heavy things where used."""

    def check(self, plan: Plan) -> None:
        """Refuse what cannot work, before anything is stored. May fill in a new `plan.sandbox`."""

    def apply(self, plan: Plan) -> None:
        """Store rules and grants. The VM may not exist yet; a running one is reloaded afterwards."""

    def started(self, plan: Plan) -> None:
        """The VM runs. If this fails for a new sandbox, the sandbox is removed."""

    def fork(self, parent: Sandbox, child: Sandbox, inherit_grants: bool) -> None:
        """Store what the child takes over, before it first starts."""

    def forked(self, child: Sandbox) -> None:
        """The child runs."""

    def unsaved_work(self, sandbox: Sandbox) -> str | None:
        """What removing the sandbox would lose, in a few words."""
        return None

    def removed(self, sandbox: Sandbox) -> None:
        """Drop whatever is kept outside `sandbox.folder`, which still exists."""

    def describe(self, sandbox: Sandbox) -> dict[str, Any]:
        """Entries for `inspect`. Must not wake the sandbox."""
        return {}

    def greeting(self, sandbox: Sandbox) -> list[str]:
        """For a new sandbox: a line on what it can see, reach or use."""
        return []

    def summary(self, sandbox: Sandbox, since: float) -> list[str]:
        """For the end of a run: what changed or was blocked."""
        return []
