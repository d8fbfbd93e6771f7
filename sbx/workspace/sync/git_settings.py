"""Each side has its own git config. Only keys that are known to be harmless are carried between the two."""

import io
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import msgspec

from sbx.tree import versions
from sbx.tree.versions import ABSENT, Item
from sbx.workspace import git, quarantine, remotes

Settings = dict[str, list[str]]

_PREFIX = "settings:"
# Marks a repository that the guest made. Git ignores advice that it does not know.
_MARK = "advice.sbx-made-in-sandbox"
_ADDRESS = re.compile(r"(remote|submodule)\..+\.(push)?url")
# These run nothing, but decide who the user is, or where the repository and its files are.
_ONLY_TO_GUEST = re.compile(
    r"user\..*|extensions\..*|core\.(bare|worktree|repositoryformatversion|filemode|symlinks|ignorecase)"
    r"|remote\..*\.(promisor|partialclonefilter)"
)
MAX_SIZE, _MAX_KEYS = 1 << 20, 2000


def _carried(settings: Iterable[tuple[str, str]], git_dir: str, project: str) -> Settings:
    found: Settings = {}
    for key, value in settings:
        if _ADDRESS.fullmatch(key):
            # A push address that is unusable was often made so on purpose.
            if url := remotes.without_credentials(value) or ("disabled" if key.endswith("pushurl") else None):
                found.setdefault(key, []).append(url)
        elif not key.endswith((".gpgsign", _MARK)) and quarantine.is_harmless(key, value, git_dir, project):
            found.setdefault(key, []).append(value)
    return found


def _may_go_back(key: str, values: list[str], host: Settings) -> bool:
    """To a repository of the user's. The guest never chooses where their next push goes."""
    if _ADDRESS.fullmatch(key) or _ONLY_TO_GUEST.fullmatch(key):
        return False
    if key.startswith("remote."):
        return f"{key.rpartition('.')[0]}.url" in host
    if key.endswith((".remote", ".pushremote")):
        return all(each == "." or f"remote.{each}.url" in host for each in values)
    return True


def _agreed(base: str) -> Settings:
    try:
        return msgspec.convert(json.loads(base.removeprefix(_PREFIX)), Settings)
    except (ValueError, RecursionError):
        return {}


def _edited(item: Item, changes: Settings, spool: str) -> Item | None:
    """Comments and all other keys stay as they are."""
    if not changes:
        return None
    if item.version == ABSENT:
        data = os.fsencode(git.render_settings((key, each) for key in changes for each in changes[key]))
    else:
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=spool) as folder:
            file, tool = Path(folder, "config"), git.Git("/dev/null")
            file.write_bytes(item.data())
            for key, values in changes.items():
                tool.attempt("config", "-f", str(file), "--unset-all", "--", key)
                for value in values:
                    tool("config", "-f", str(file), "--add", "--", key, value)
            data = file.read_bytes()
    kind = "644" if item.version == ABSENT else item.version[:3]
    return Item(item.path, versions.of(kind, [data]), io.BytesIO(data), item.modified + 1)


def merge(
    host: Item, guest: Item, base: str, project: str, spool: str, read_only: bool
) -> tuple[Item | None, Item | None, str]:
    """What to write on the host, what to write in the guest, and the new base."""
    ours, theirs = (quarantine.parsed_settings(each.data(MAX_SIZE)) for each in (host, guest))
    if ours is None or theirs is None or len(theirs) > _MAX_KEYS or max(host.size(), guest.size()) > MAX_SIZE:
        return None, None, base
    is_guests = (host.version == ABSENT or _MARK in dict(ours)) and not read_only
    gone = Item(host.path, ABSENT)
    if base and host.version == ABSENT:
        return None, None if guest.version == ABSENT else gone, ABSENT
    if base and guest.version == ABSENT and host.path != ".git/config":
        return (gone, None, ABSENT) if is_guests else (None, None, base)
    git_dir = os.path.dirname(f"{project}/{host.path}")
    mine, other = _carried(ours, git_dir, project), _carried(theirs, git_dir, project)
    agreed = _agreed(base) if guest.version != ABSENT else {}
    # A remote whose address the guest does not get still exists.
    existing = {key: [value] for key, value in ours}
    to_host: Settings = {}
    to_guest: Settings = {}
    for key in {**agreed, **mine, **other}:
        here, there, before = mine.get(key, []), other.get(key, []), agreed.get(key, [])
        if here == there:
            continue
        if here != before:
            to_guest[key] = here
        elif not read_only and (is_guests or _may_go_back(key, there, existing)):
            to_host[key] = there
    merged = {key: values for key, values in (mine | to_host).items() if values}
    if host.version == ABSENT and to_host:
        to_host[_MARK] = ["true"]
    agreed_now = _PREFIX + json.dumps(merged) if merged else ABSENT
    return _edited(host, to_host, spool), _edited(guest, to_guest, spool), agreed_now
