"""Choosing the lines of a project's .worktreeinclude that `sbx init` offers for `include`.

Other tools copy what that file lists into each new worktree, so it mostly lists secrets. A line that is
wrongly left out costs one `sbx include add`, and one that is wrongly offered leaks. So doubt leaves it out.
"""

import os
import re
from pathlib import Path

from sbx import events
from sbx.config.reader import decode
from sbx.errors import SbxError, UsageError
from sbx.text import one_line, some
from sbx.tree import nofollow
from sbx.workspace import scan
from sbx.workspace.secret_files import named_like_a_secret, normal_glob

NAME = ".worktreeinclude"
# What is offered has to fit into sbx.toml.
_MAX_SIZE = 16 * 1024
_DOUBTFUL = re.compile(
    r"""secret | credential | passw | private | vault | kubeconfig | wp-config | service.?account | adminsdk
    | google.?service | appsettings | database\.ya?ml | gradle\.properties | api.?key
    | (?<![a-z])(env|vars|keys?|tokens?|o?auth|certs?|creds|cookies?|dumps?|backups?)(?![a-z])
    | (?<![a-z])(local|override)(?![a-z])(?!\.md$)
    | \.(tfstate|tfvars|terraform|sqlite|ovpn|mcp\.json) | \.(db|sql|gpg|asc|age|har)$
    | ^\.(aws|azure|ssh|gnupg|kube|docker|config|vercel|netlify|wrangler|direnv|bundle|git|\w+rc(\.\w+)?)$""",
    re.VERBOSE | re.IGNORECASE,
)
# A wildcard that matches one of these would match the secret that is made tomorrow.
_TYPICAL = (".env", ".env.local", ".dev.vars", "terraform.tfstate", "secrets.json", "secrets.yaml", "a.key")


def offered(root: Path) -> list[str]:
    """The globs, in the file's order. The user is told of those that are left out."""
    try:
        globs = _read(root)
    except SbxError as error:
        events.warn(f"{NAME} is passed over: {error.message}; {error.hint}")
        return []
    present = _doubtful_files(str(root)) if globs else []
    # An exception only takes away, and leaving it out would widen the lines before it.
    kept = [glob for glob in globs if glob.startswith("!") or _is_harmless(glob, present)]
    if left := [one_line(glob) for glob in globs if glob not in kept]:
        events.notice(
            f"Left out of `include`, as they may name secrets or installed packages: {some(left)}. "
            "Add those that the sandbox may have."
        )
    while kept and kept[0].startswith("!"):
        del kept[0]
    return kept


def _read(root: Path) -> list[str]:
    path = root / NAME
    if not os.path.lexists(path):
        return []
    if (data := nofollow.read(f"{os.path.realpath(root)}/{NAME}", _MAX_SIZE)) is None:
        raise SbxError("it is not a regular file of at most 16K", "write `include` in sbx.toml yourself")
    globs = []
    for number, line in enumerate(decode(data, path).splitlines(), 1):
        line = re.sub(r"(?<!\\)\s+$", "", line)
        if not line or line.startswith("#"):
            continue
        try:
            if not line.isprintable():
                raise UsageError("it holds a character that cannot be printed", "write one glob on each line")
            globs.append(normal_glob(line, str(root)))
        except UsageError as error:
            raise SbxError(f"line {number}: {error.message}", error.hint) from None
    return globs


def _is_doubtful(path: str) -> bool:
    return any(named_like_a_secret(name) or _DOUBTFUL.search(name) for name in path.split("/"))


def _doubtful_files(root: str) -> list[str]:
    listed = (entry for _, entries in scan.walk(root) for entry in entries or ())
    return [
        entry.path[len(root) + 1 :] + "/" * scan.is_folder(entry)
        for entry in listed
        if entry.name != ".git" and _is_doubtful(entry.name)
    ]


def _is_harmless(glob: str, present: list[str]) -> bool:
    import pathspec

    plain = re.sub(r"[*?\[\]\\]", "", glob).strip()
    if _is_doubtful(plain) or scan.DEPENDENCIES.intersection(plain.split("/")):
        return False
    matches = pathspec.GitIgnoreSpec.from_lines([glob]).match_file
    return not any(map(matches, (*_TYPICAL, *present)))
