"""The part of the user's git config that a guest gets: their identity and their ignore rules."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sbx.state.sandbox import SandboxRecord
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
    elif sandbox.workspace == "sync":
        # The index is shared, and of all that it records only a file's size and time are alike on both sides.
        settings += [("core.checkStat", "minimal"), ("core.trustCtime", "false")]
        # The host never drops an object for the guest's sake, so packing here would only double them.
        settings += [("maintenance.auto", "false"), ("gc.auto", "0")]
    repositories = Workspace.of(sandbox).repositories
    host = git.Git(repositories[0].git_dir if repositories else "/dev/null")
    listed = list(host.labelled_settings("scope"))
    found = {key: value for _, key, value in listed}
    users = {key: value for scope, key, value in listed if scope in ("global", "system")}
    settings += [(key, found[key]) for key in _CARRIED if key in found]
    # Only the user's own settings may name a file to read: a repository's could name any.
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    ignore = ""
    with contextlib.suppress(OSError):
        ignore = os.fsdecode(Path(os.path.expanduser(users.get("core.excludesfile", default))).read_bytes())
    return GuestGit(git.render_settings(settings), ignore)


def ignoring(paths: Iterable[str]) -> str:
    """Lines of a .gitignore for exactly these paths. `git add -A` would fail on a hidden file."""
    return "".join("\n/" + re.sub(r"([\\*?\[ ])", r"\\\1", path).replace("\n", "?") for path in paths) + "\n"
