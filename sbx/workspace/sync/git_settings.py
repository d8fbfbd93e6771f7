"""What a guest's repository gets of the host's settings. Only keys that are known to be harmless go."""

import os
import re

from sbx.tree import nofollow
from sbx.workspace import git, quarantine, remotes
from sbx.workspace.project_repository import MADE_IN_SANDBOX, ProjectRepository

Settings = dict[str, list[str]]

_ADDRESS = re.compile(r"(remote|submodule)\..+\.(push)?url")
# These describe the host's own copy, or need its keys.
_LOCAL = re.compile(
    r"extensions\..*|core\.(bare|worktree|repositoryformatversion|filemode|symlinks|ignorecase|precomposeunicode)"
    rf"|.*\.gpgsign|index\.sparse|{re.escape(MADE_IN_SANDBOX)}"
)


def carried(repository: ProjectRepository) -> Settings:
    found: Settings = {}
    for key, value in repository.settings:
        if _ADDRESS.fullmatch(key):
            # A push address that is unusable was often made so on purpose.
            if url := remotes.without_credentials(value) or ("disabled" if key.endswith("pushurl") else None):
                found.setdefault(key, []).append(url)
        elif not _LOCAL.fullmatch(key) and quarantine.is_harmless(key, value, "", ""):
            found.setdefault(key, []).append(value)
    if git.is_partial(repository.common) and not any(key.endswith(".promisor") for key in found):
        found[f"remote.{remotes.HOST}.promisor"] = ["true"]
    return found


def changes(before: Settings, now: Settings) -> dict[str, tuple[list[str], str]]:
    """As `GuestGit.configure` takes them.

    What the guest has set itself stays until the user changes that key.
    """
    changed = {key: now.get(key, []) for key in before.keys() | now.keys() if before.get(key) != now.get(key)}
    return {
        key: (values, git.render_settings((key, each) for each in values)) for key, values in changed.items()
    }


def text_of(path: str) -> str:
    return os.fsdecode(nofollow.read(os.path.realpath(path), 16 << 20) or b"")


def adopt_upstream(repository: ProjectRepository, branch: str, remote: str) -> None:
    """The one setting that comes back: a branch follows its namesake, in one of the user's remotes."""
    settings, section = dict(repository.settings), f"branch.{branch.removeprefix('refs/heads/')}"
    if f"remote.{remote}.url" in settings and not {f"{section}.merge", f"{section}.remote"} & settings.keys():
        repository.values.git("config", "--local", "--", f"{section}.merge", branch)
        repository.values.git("config", "--local", "--", f"{section}.remote", remote)
