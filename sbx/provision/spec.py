"""What a sandbox should be."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from sbx.config.options import Options
from sbx.state.sandbox import SandboxRecord

# Makes a temporary sandbox with these options and a name like this one, to install or build something in.
Builder = Callable[[Options, str], AbstractContextManager[SandboxRecord]]


class Spec(Options, kw_only=True):
    """What is None or empty stays as it is, or in a new sandbox takes its default."""

    # The project of a new sandbox, if not that of the current folder.
    project: Path | None = None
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
    # The sandbox that a new one is a fork of. It gets that one's settings, with fewer grants.
    parent: SandboxRecord | None = None
    inherit_grants: bool = False
    # Takes further authority from a fork, before it counts as made.
    restrict: Callable[[SandboxRecord], None] | None = None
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
