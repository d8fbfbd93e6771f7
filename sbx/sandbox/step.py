"""How a subject takes part in making, changing, showing and removing a sandbox."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import msgspec

from sbx.config.options import Options
from sbx.config.settings import Defaults
from sbx.sandbox.record import SandboxRecord, TaskRef

# Makes a temporary sandbox with these options and a name like this one, to install or build something in.
Builder = Callable[[Options, str], AbstractContextManager[SandboxRecord]]


class Spec(Options, kw_only=True):
    """What a sandbox should be. What is None or empty stays as it is, or in a new one takes its default."""

    # The project of a new sandbox, if not that of the current folder.
    project: Path | None = None
    # The task that a new sandbox serves.
    task: TaskRef | None = None
    # Whether a new sandbox starts from the user's settings and the project's trusted sbx.toml.
    use_defaults: bool = True
    # Whether it is a temporary sandbox for sbx's own work.
    is_builder: bool = False
    # Whether to prepare the sandbox's usual agent if `agent` names none.
    default_agent: bool = False
    # Whether the agent signs in by itself, with its token in the guest. Other agents keep their keys.
    sign_in: bool = False
    # Whether a login that the host keeps will do, though `auth` is "key".
    takes_login: bool = False
    # Whether the agent also gets what it needs to serve an editor.
    for_editor: bool = False
    # The text of sbx.toml to follow from now on. What the earlier text granted is taken back.
    project_file: str | None = None
    # Without this, a mount or a hidden glob that an existing sandbox lacks is an error.
    reshare: bool = False
    # Mounts to end, each by its host's or its guest's path, and globs to hide no longer.
    unmount: list[str] = []
    unhide: list[str] = []
    # Globs to include no longer.
    uninclude: list[str] = []
    # Whether running programs may be ended for a change that needs a restart.
    may_interrupt: bool = False
    # If False, a sandbox that is not running stays so.
    start: bool = True


class Change(msgspec.Struct, kw_only=True):
    """What the steps share while they make or change one sandbox."""

    sandbox: SandboxRecord
    spec: Spec
    new: bool
    builder: Builder
    # The settings files' values, before and after, if this change applies them.
    old_defaults: Defaults | None = None
    defaults: Defaults | None = None
    # The hosts that an untrusted sbx.toml denies, and in words all of its restrictions that apply.
    denied: list[str] = []
    restrictions: list[str] = []
    # The globs that sbx.toml hides, trusted or not, if an existing sandbox is to follow it.
    hide: list[str] = []
    # The folders that a new sandbox's sbx.toml keeps on the guest's disk.
    guest_only: list[str] = []
    # The env files that the settings name. An existing guest gets those that it lacks, and keeps its edits.
    usual_env_files: list[str] = []
    # The spec as it was given, without the settings files' values.
    flags: Options = msgspec.field(default_factory=Options)
    # What those files grant a task whose project has no sandbox to inherit it from.
    inherited: Spec | None = None
    # The grants to take back.
    dropped: Options = msgspec.field(default_factory=Options)
    # The profile to prepare, if any.
    agent: str | None = None
    # Whether the machine has to be started for the change to take effect.
    needs_start: bool = False
    # Whether other files cross now, and have to before the command returns.
    needs_sync: bool = False
    # Where a new sandbox's set-up is saved, if it may be, and whether the sandbox starts from that.
    saved_set_up: Path | None = None
    is_warm: bool = False
    # While it is open, other new sandboxes with the same inputs wait for this one's set-up.
    set_up_lock: ExitStack = msgspec.field(default_factory=ExitStack)
    # By path, the digests of the files that the set-up is likely to read.
    inputs: dict[str, str] = {}


class Step:
    """Every method is optional. Every run imports all steps, so each imports slow modules where used."""

    def resolve(self, change: Change) -> None:
        """Complete the change from what is stored. Stores nothing."""

    def revoke(self, change: Change) -> None:
        """Take back grants. It comes first, so that a later failure cannot keep one alive."""

    def check(self, change: Change) -> None:
        """Refuse what cannot work, before anything is granted. May fill in a new `change.sandbox`."""

    def apply(self, change: Change) -> None:
        """Store rules and grants. The VM may not exist yet; a running one is reloaded afterwards."""

    def started(self, change: Change) -> None:
        """The VM runs. If this fails for a new sandbox before its set-up begins, the sandbox is removed."""

    def ready(self, change: Change) -> None:
        """Its set-up is over. What is written now is no part of the project's saved set-up."""

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        """Store what the child takes over, before it first starts."""

    def forked(self, child: SandboxRecord) -> None:
        """The child runs."""

    def listed(self, sandbox: SandboxRecord) -> None:
        """It has got its name: by being created, forked, renamed or brought back from the trash."""

    def withdraw(self, sandbox: SandboxRecord) -> None:
        """Take back all grants of a sandbox that is about to leave the trash."""

    def removed(self, sandbox: SandboxRecord) -> None:
        """Drop whatever is kept outside `sandbox.folder`, which still exists."""

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        """Entries for `inspect`. Must not wake the sandbox."""
        return {}

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        """A line on what it can see, reach or use."""
        return []
