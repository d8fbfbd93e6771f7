"""Recognises git operations in HTTP requests."""

import re
from typing import Literal, NamedTuple
from urllib.parse import unquote

from sbx.errors import UsageError
from sbx.policy.urlpaths import wildcard

_ENDPOINT = re.compile(r"(.*?)/(info/refs|git-upload-pack|git-receive-pack|info/lfs/objects/batch)/?")
_BAD_REF = re.compile(r"[\x00-\x20\x7f\ud800-\udfff~^:?\[\\]|\.\.|@\{|//|/\.|\.lock(?:/|$)|[/.]$")


class GitOperation(NamedTuple):
    repository: str
    # "offer" is the first half of a push, in which the server lists its refs.
    step: Literal["read", "lfs", "offer", "push"]


def repository_key(path: str) -> str:
    """One spelling for all the paths under which hosts serve a repository."""
    key = path.casefold().rstrip("/")
    while key.endswith(".git"):
        key = key[: -len(".git")].rstrip("/")
    return key or "/"


def git_operation(method: str, path: str, query: str) -> GitOperation | None:
    folded = path.casefold()
    if "/info/" not in folded and "/git-" not in folded:
        return None
    match = _ENDPOINT.fullmatch(folded)
    if not match:
        return None
    repository, endpoint = repository_key(match[1]), match[2]
    if endpoint == "git-receive-pack":
        return GitOperation(repository, "push")
    if endpoint == "info/refs" and method in ("GET", "HEAD"):
        return GitOperation(repository, "offer" if "receive-pack" in unquote(query).casefold() else "read")
    # A hosting API takes file names in its paths, and a file may be called git-upload-pack.
    if endpoint != "info/refs" and method == "POST" and not repository.startswith("/api/"):
        return GitOperation(repository, "read" if endpoint == "git-upload-pack" else "lfs")
    return None


def ref_glob(text: str) -> str:
    """A glob on full ref names. A short one means branches."""
    glob = text if text.startswith("refs/") else f"refs/heads/{text}"
    if _BAD_REF.search(glob):
        raise UsageError(f"{text!r} is not a git ref", "write it like main, 'agent/*' or 'refs/tags/v*'")
    return glob


def valid_ref(name: str) -> bool:
    return name.startswith("refs/") and len(name) < 1000 and "*" not in name and not _BAD_REF.search(name)


def ref_matches(glob: str, name: str) -> bool:
    """As in a refspec, `*` crosses slashes."""
    return wildcard(glob.split("*"), name)
