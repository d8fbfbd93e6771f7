"""The part of the user's git config that a guest gets: their identity and their ignore rules."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sbx.config import limits
from sbx.state.sandbox import SandboxRecord
from sbx.tree.ignoring import literal
from sbx.workspace import git
from sbx.workspace.record import Workspace

# The guest's file of settings for signing. Git passes over it while it is absent.
SIGNING = "/etc/gitconfig.signing"
_CARRIED = ("user.name", "user.email", "init.defaultbranch", "core.autocrlf", "core.eol")


class GuestGit(NamedTuple):
    settings: str
    ignore: str


def for_guest(sandbox: SandboxRecord) -> GuestGit:
    # Shared files appear as the agent's, and root should be able to use git on them too.
    settings = [("safe.directory", "*"), ("include.path", SIGNING)]
    if sandbox.workspace == "none":
        return GuestGit(git.render_settings(settings), "")
    if sandbox.workspace == "mount":
        # Recording an upstream would write the repository's settings, which are read-only.
        settings.append(("branch.autoSetupMerge", "false"))
        # The index records the host's owner of each file, and a mismatch would have git read them all again.
        settings.append(("core.checkStat", "minimal"))
        # The host's git looks after the repository, and does it faster.
        settings.append(("maintenance.auto", "false"))
    repositories = Workspace.of(sandbox).repositories
    host = git.Git(repositories[0].git_dir if repositories else "/dev/null")
    found = {key: value for _, key, value in host.labelled_settings("scope")}
    settings += [(key, found[key]) for key in _CARRIED if key in found]
    return GuestGit(git.render_settings(settings), global_ignore())


def global_ignore() -> str:
    """Only the user's own settings may name a file to read: a repository's could name any."""
    users = {key: value for _, key, value in git.Git("/dev/null").labelled_settings("scope")}
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    with contextlib.suppress(OSError):
        return os.fsdecode(limits.read(Path(os.path.expanduser(users.get("core.excludesfile", default)))))
    return ""


def ignoring(paths: Iterable[str]) -> str:
    """Lines of a .gitignore for exactly these paths. `git add -A` would fail on a hidden file."""
    return "".join(f"\n{literal(path)}" for path in paths) + "\n"
