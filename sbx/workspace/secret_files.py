"""Which files a guest must not see, judged by name."""

import re
from collections.abc import Sequence

from sbx.base.errors import UsageError
from sbx.tree import ignoring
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
# What editors and other tools call their backup, swap and temporary copies of a file.
_COPY = re.compile(
    r"""\#(.+)\# | \.(.+)\.(?:sw[a-p]|kate-swp|un~) | \.\#(.+)
    | (.+?)(?:\.~\d+~|~|___jb_(?:tmp|old|bak)___|\.(?:bak|backup|orig|old|save|crswap|tmp(?:\.[\w.]+)?))""",
    re.VERBOSE | re.DOTALL,
)
# So that a guest's git adds no secret of its own. Where content decides, git is left to see the file.
IGNORE_RULES = """
.env* *.env id_rsa* id_dsa* id_ecdsa* id_ed25519* .netrc .pgpass .pypirc .git-credentials credentials.json
service-account*.json service_account*.json serviceaccount*.json
!.env*/ !*.env/ !id_*.pub !.env*example* !.env*sample* !.env*template* !.env*.tpl !.env*.dist !.env*default*
!.env*schema* !*example*.env !*sample*.env !*template*.env !*default*.env !service*example*.json
*.key *.p8 *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx !*.key/
""".split()  # noqa: SIM905


def original_of(path: str) -> str | None:
    """The file that this one is a backup or swap file of, going by its name."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + found[found.lastindex or 0] if (found := _COPY.fullmatch(name)) else None


def named_like_a_secret(name: str) -> bool:
    """`.env.example` is an example; `example.com.key` is a key."""
    if _KEY.fullmatch(name) or (_SECRET.fullmatch(name) and not _PUBLIC.search(name)):
        return True
    return bool((original := original_of(name)) and named_like_a_secret(original))


def may_be_public(name: str) -> bool:
    return name == ".npmrc" or name.lower().endswith(".pem")


def plainly_public(name: str, content: bytes | None) -> bool:
    """Whether the content of an .npmrc or .pem file shows that it holds no secret."""
    if not content:
        return False
    if name == ".npmrc":
        return not re.search(rb"(?i)_auth|_password|\bkey\s*=|://[^/\s]*@", content)
    blocks = re.findall(rb"-----BEGIN ([A-Z0-9 ]+)-----", content) if name.lower().endswith(".pem") else []
    return bool(blocks) and all(b"CERTIFICATE" in block or b"PUBLIC" in block for block in blocks)


def normal_glob(glob: str, *checkouts: str) -> str:
    """Convert a glob, or a path as a shell spells it in one of these folders, to a .gitignore line."""
    if inside := next(filter(None, (below(glob, each) for each in checkouts)), None):
        glob = f"/{inside}"
    elif glob.startswith("./"):
        glob = glob[1:]
    if not glob.strip("/. ") or ".." in glob.split("/") or glob.startswith("~/") or "\n" in glob:
        raise UsageError(
            f"{glob!r} names nothing inside the project", "write it as in a .gitignore: secrets/*"
        )
    glob = f"\\{glob}" if glob.startswith("#") else glob
    if not ignoring.is_valid(glob):
        raise UsageError(f"{glob}: not a valid glob", "write it as in a .gitignore")
    return glob


class SecretFilter:
    """Paths are relative to a shared folder."""

    def __init__(self, project: str, hide: Sequence[str] = (), show: Sequence[str] = ()) -> None:
        self.globs = [normal_glob(glob, project) for glob in hide]
        self.shown = ignoring.parse("\n".join(normal_glob(glob, project) for glob in show))
        self._hidden = ignoring.parse("\n".join(self.globs))

    def hidden_by_glob(self, path: str, is_folder: bool = False) -> bool:
        if not self.globs:
            return False
        original = None if is_folder else original_of(path)
        return self._hidden.covers(path, is_folder) or bool(original and self._hidden.covers(original, False))

    def hides_below(self, folder: str) -> bool:
        """Whether a glob spells out a way through this folder."""
        return self._hidden.leads_to_match(folder)

    def secret_unless_tracked(self, path: str) -> bool:
        return named_like_a_secret(path.rpartition("/")[2]) and not self.shown.covers(path, False)
