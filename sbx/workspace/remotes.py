"""The settings of a repository that its clone gets: where its remotes are, without any credential."""

import re
from collections.abc import Sequence

# The host's own branches are under this name in the guest.
HOST = "host"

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


def carried(settings: Sequence[tuple[str, str]]) -> tuple[list[tuple[str, str]], list[str]]:
    """The settings for the clone, and the names of the remotes that it does not get."""
    kept: list[tuple[str, str]] = []
    remotes: dict[str, str | None] = {}
    for key, value in settings:
        if key.startswith("remote.") and key.endswith(".url"):
            name = key.removeprefix("remote.").removesuffix(".url")
            usable = name != HOST and re.fullmatch(r"[\w./-]+", name)
            remotes.setdefault(name, without_credentials(value) if usable else None)
    for name, url in remotes.items():
        kept += [(f"remote.{name}.url", url)] if url else []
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
