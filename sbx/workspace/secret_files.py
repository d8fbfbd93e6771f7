"""Which files a guest must not see, judged by name."""

import re
from collections.abc import Callable, Sequence

from sbx.errors import UsageError
from sbx.tree.nofollow import below

_KEY = re.compile(r".*\.(key|pem|p8|p12|pfx|ppk|jks|keystore|kdbx)", re.I | re.DOTALL)
_SECRET = re.compile(
    r"""\.env.* | .*\.env
    | id_(rsa|dsa|ecdsa|ed25519).*
    | \.netrc | \.pgpass | \.pypirc | \.npmrc | \.git-credentials
    | credentials\.json | service[-_]?account.*\.json""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_PUBLIC = re.compile(r"(^|[._-])(examples?|samples?|templates?|tpl|dist|defaults?|schema|pub)($|\.)", re.I)


def named_like_a_secret(name: str) -> bool:
    """`.env.example` is an example; `example.com.key` is a key."""
    return bool(_KEY.fullmatch(name) or (_SECRET.fullmatch(name) and not _PUBLIC.search(name)))


def plainly_public(name: str, content: bytes | None) -> bool:
    """Whether the content of an .npmrc or .pem file shows that it holds no secret."""
    if not content:
        return False
    if name == ".npmrc":
        return not re.search(rb"(?i)_auth|_password|\bkey\s*=|://[^/\s]*@", content)
    blocks = re.findall(rb"-----BEGIN ([A-Z0-9 ]+)-----", content) if name.lower().endswith(".pem") else []
    return bool(blocks) and all(b"CERTIFICATE" in block or b"PUBLIC" in block for block in blocks)


def normal_glob(glob: str, project: str) -> str:
    """Convert a glob, or a path as a shell spells it, to a .gitignore line."""
    if inside := below(glob, project):
        glob = f"/{inside}"
    elif glob.startswith("./"):
        glob = glob[1:]
    if not glob.strip("/. ") or ".." in glob.split("/") or glob.startswith("~/") or "\n" in glob:
        raise UsageError(
            f"{glob!r} names nothing inside the project", "write it as in a .gitignore: secrets/*"
        )
    glob = f"\\{glob}" if glob.startswith("#") else glob
    _matcher([glob])
    return glob


def _matcher(globs: Sequence[str]) -> Callable[[str], bool]:
    if not globs:
        return lambda path: False
    import pathspec

    try:
        return pathspec.GitIgnoreSpec.from_lines(globs).match_file
    except (ValueError, re.error):
        raise UsageError(f"{', '.join(globs)}: not a valid glob", "write it as in a .gitignore") from None


class SecretFilter:
    """Paths are relative to a shared folder."""

    def __init__(self, project: str, hide: Sequence[str] = (), show: Sequence[str] = ()) -> None:
        self.globs = [normal_glob(glob, project) for glob in hide]
        self._hidden = _matcher(self.globs)
        self._shown = _matcher([normal_glob(glob, project) for glob in show])

    def hidden_by_glob(self, path: str, is_folder: bool = False) -> bool:
        return self._hidden(f"{path}/" if is_folder else path)

    def secret_unless_tracked(self, path: str) -> bool:
        return named_like_a_secret(path.rpartition("/")[2]) and not self._shown(path)
