"""What a guest gets of the user's git settings: identity, ignore rules and remotes, but no credential."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from sbx.config import formats
from sbx.sandbox.record import SandboxRecord
from sbx.tree.ignoring import literal
from sbx.workspace import git
from sbx.workspace.record import Workspace

# The guest's file of settings for signing. Git passes over it while it is absent.
SIGNING = "/etc/gitconfig.signing"
_CARRIED = ("user.name", "user.email", "init.defaultbranch", "core.autocrlf", "core.eol")


def for_guest(sandbox: SandboxRecord) -> tuple[str, str]:
    """The text of its git settings, and of its global ignore rules."""
    # Shared files appear as the agent's, and root should be able to use git on them too.
    settings = [("safe.directory", "*"), ("include.path", SIGNING)]
    if sandbox.workspace == "none":
        return git.render_settings(settings), ""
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
    return git.render_settings(settings), global_ignore()


def global_ignore() -> str:
    """Only the user's own settings may name a file to read: a repository's could name any."""
    users = {key: value for _, key, value in git.Git("/dev/null").labelled_settings("scope")}
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    with contextlib.suppress(OSError):
        return os.fsdecode(formats.read(Path(os.path.expanduser(users.get("core.excludesfile", default)))))
    return ""


def ignoring(paths: Iterable[str]) -> str:
    """Lines of a .gitignore for exactly these paths. `git add -A` would fail on a hidden file."""
    return "".join(f"\n{literal(path)}" for path in paths) + "\n"


# The host's own branches are under this name in the guest.
HOST_REMOTE = "host"

_URL = re.compile(r"(https?|ssh|git|git\+ssh|ftps?)://([^?#]*)", re.IGNORECASE)
_PLACE = re.compile(r"[\w.\[\]:-]+(/\S*)?")
_SCP_LIKE = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*:(?!:|//)[^@\s]*")
_OF_REMOTE = ("fetch", "tagopt", "promisor", "partialclonefilter")
_OF_REPOSITORY = (
    *("core.sparsecheckout", "core.sparsecheckoutcone", "core.autocrlf", "core.eol"),
    *("user.name", "user.email"),
)


def without_credentials(url: str) -> str | None:
    """None for a local path or a helper, which a guest cannot use, and for a URL that may hide a secret."""
    if _SCP_LIKE.fullmatch(url):
        return url
    # A password may contain any character unescaped, so drop everything before the last @.
    scheme, _, rest = url.partition("://")
    login, _, place = rest.rpartition("@")
    found = _URL.match(f"{scheme}://{place}")
    if not found or not _PLACE.fullmatch(found[2]) or re.match(r"[^:/]*/|[^/?]*/.*\?", login):
        return None
    user = re.match(r"[\w.-]+(?=:|$)", login) if "ssh" in scheme.lower() else None
    return f"{scheme}://{user[0] + '@' if user else ''}{found[2]}"


def carried_settings(settings: Sequence[tuple[str, str]]) -> tuple[list[tuple[str, str]], list[str]]:
    """The settings for the clone, and the names of the remotes that it does not get."""
    remotes: dict[str, str | None] = {}
    for key, value in settings:
        if key.startswith("remote.") and key.endswith(".url"):
            name = key.removeprefix("remote.").removesuffix(".url")
            usable = name != HOST_REMOTE and re.fullmatch(r"[\w./-]+", name)
            remotes.setdefault(name, without_credentials(value) if usable else None)
    kept = [(f"remote.{name}.url", url) for name, url in remotes.items() if url]
    for key, value in settings:
        section, _, rest = key.partition(".")
        name, _, last = rest.rpartition(".")
        if section == "remote" and remotes.get(name):
            if last in _OF_REMOTE:
                kept.append((key, value))
            elif last == "pushurl":
                # One that is unusable was often made so on purpose, to stop pushes.
                kept.append((key, without_credentials(value) or "disabled"))
        elif key in _OF_REPOSITORY or (
            section == "branch" and (last == "merge" or (last == "remote" and remotes.get(value)))
        ):
            kept.append((key, value))
    return kept, [name for name, url in remotes.items() if not url]
