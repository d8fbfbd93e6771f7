"""Finding what a project's container is made from. The files are hostile, and only the guest obeys them."""

import os
import re
from pathlib import Path

from sbx.errors import SbxError, UsageError
from sbx.state import origin
from sbx.state.container import Source
from sbx.text import some
from sbx.tree import nofollow

_USUAL = (".devcontainer/devcontainer.json", ".devcontainer.json")
_IMAGE = re.compile(r"[a-z0-9][a-zA-Z0-9._/:@-]{0,500}")
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")


def candidates(root: Path) -> list[str]:
    """The usual file, or else those in folders of their own."""
    usual = [name for name in _USUAL if (root / name).is_file()]
    others = sorted(str(each.relative_to(root)) for each in root.glob(".devcontainer/*/devcontainer.json"))
    return usual[:1] or list(filter(nofollow.is_utf8, others))


def find(root: Path) -> Source:
    found = candidates(root)
    if not found:
        raise SbxError(f"{root} has no {_USUAL[0]}", "add one, or name an image with --from")
    if found[1:]:
        raise UsageError(f"the project has several devcontainers: {some(found)}", "choose one with --from")
    return Source("devcontainer", found[0])


def source_of(given: str, root: Path) -> Source:
    """What `--from` names. A relative path starts at the top of the project."""
    path = os.path.normpath(root / os.path.expanduser(given))
    is_archive = given.lower().endswith(_ARCHIVES)
    if not os.path.isfile(path):
        if is_archive or given.endswith(".json") or not _IMAGE.fullmatch(given):
            raise UsageError(
                f"{given!r} is neither a file nor the name of an image",
                "give an image like python:3.13, a Dockerfile, a devcontainer.json or a saved image's .tar",
            )
        return Source("image", given)
    inside = nofollow.below(path, str(root))
    if is_archive:
        return Source("archive", path if inside else os.path.realpath(path))
    if not inside:
        raise UsageError(
            f"{path} is outside the project, and the guest builds from its own copy", "move it there"
        )
    return Source("devcontainer" if inside.endswith(".json") else "dockerfile", inside)


def lock_file(source: Source) -> str | None:
    """Where the Dev Containers tool looks for the pins of Features, from the top of the project."""
    if source.kind != "devcontainer":
        return None
    folder, name = os.path.split(source.name)
    return os.path.join(
        folder, ".devcontainer-lock.json" if name.startswith(".") else "devcontainer-lock.json"
    )


def lock_files(root: Path) -> list[str]:
    found = (lock_file(Source("devcontainer", name)) for name in candidates(root))
    return [each for each in found if each and os.path.lexists(root / each)]


def has_lock(root: str, lock: str) -> bool:
    """Whether the user's own folder has it, which may be on another machine."""
    client = origin.of(root)
    return os.path.lexists(f"{root}/{lock}") or bool(client and lock in client.locks)
