"""Which files in a `.git` cross between the two sides. Whatever is not listed stays where it is.

A guest can make a `.git` anywhere, and a submodule's name may look like any path. So each rule is safe
wherever the git folder begins: a name means nothing dangerous to git, or else its content must have a form
that says nothing when git reads it as settings, as a hook or as a list of commands.
"""

import re
from typing import Literal

from sbx.tree import versions
from sbx.tree.versions import FOLDER, Item

Kind = Literal["object", "ref", "log", "packed", "index", "plain", "settings", "pointer", "folder"]

_ID = r"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_FILES: dict[Kind, str] = {
    "object": rf"""objects/[0-9a-f]{{2}}/[0-9a-f]{{38,62}} | lfs/objects/[0-9a-f/]+/[0-9a-f]{{64}}
        | objects/pack/\w+-{_ID}\.(pack|idx|rev|promisor|mtimes)""",
    "log": r"logs/(HEAD[^/]*|refs/.+)",
    "ref": r"refs/.+ | (ORIG_|MERGE_|CHERRY_PICK_|REVERT_)?HEAD",
    "packed": r"packed-refs",
    "index": r"index",
    "plain": rf"sharedindex\.{_ID} | shallow | MERGE_MSG | MERGE_MODE | info/(exclude|sparse-checkout)",
    "settings": r"config",
}
_PATTERNS = {kind: re.compile(rf"(modules/.+/)?({text})", re.VERBOSE) for kind, text in _FILES.items()}
_NEVER = re.compile(
    r"(^|/)refs/(replace|bisect|worktree|rewritten)(/|$)|(^|/)(commondir|(http-)?alternates)$|\.lock$"
)
_FOLDERS = re.compile(
    r"(modules/.+/)?(objects(/[0-9a-f]{2}|/pack|/info)?|(logs/)?refs(/.+)?|logs|info|lfs(/objects.*)?)"
)
_MODULE = re.compile(r"modules(/(?!(hooks|worktrees|rebase-\w+|sequencer|lfs|objects)(/|$))[^/]+)*")
_CONTENT = {
    "ref": re.compile(rf"(?:{_ID}\n)+|ref: refs/(?!.*\.\.)[^\s]+\n".encode()),
    "log": re.compile(rf"(?:{_ID} {_ID} [^\n]*\n)*".encode()),
    "packed": re.compile(rf"(?:# [^\n]*\n)?(?:{_ID} refs/(?!replace/)\S+\n|\^{_ID}\n)*".encode()),
}
_POINTER = re.compile(rb"gitdir: ((?:\.\./)*)\.git/modules/(?!.*\.\.)[^\n\0]+\n")
_HEAD = re.compile(rb"ref:|[0-9a-fA-F]{40}")
_MAX_CHECKED = 64 << 20


def is_gits(path: str) -> bool:
    return "/.git/" in f"/{path}/"


def kind(path: str, *states: str) -> Kind | None:
    """For a path in or at a `.git`, with its versions on both sides. None if it does not cross."""
    inside = f"/{path}/".partition("/.git/")[2].removesuffix("/")
    if _NEVER.search(inside) or is_gits(inside) or any(map(versions.is_link, states)):
        return None
    if FOLDER in states and not any(map(versions.is_file, states)):
        return "folder" if not inside or _FOLDERS.fullmatch(inside) or _MODULE.fullmatch(inside) else None
    if not inside:
        return "pointer"
    return next((each for each, pattern in _PATTERNS.items() if pattern.fullmatch(inside)), None)


def is_well_formed(item: Item, what: Kind) -> bool:
    """Whether the host may have it."""
    if not versions.is_file(item.version):
        return True
    if versions.mode_of(item.version) & 0o111:
        return False
    if what == "pointer":
        return is_submodule_pointer(item)
    pattern = _CONTENT.get(what)
    return not pattern or (item.size() <= _MAX_CHECKED and bool(pattern.fullmatch(item.data())))


def is_submodule_pointer(item: Item) -> bool:
    """It only leads up and then into a `.git`, so it passes no link and stays in the project."""
    found = _POINTER.fullmatch(item.data(8192))
    return bool(found and len(found[1]) // 3 <= item.path.count("/"))


def makes_a_repository(head: Item) -> bool:
    """Whether git could take the folder that has this HEAD for a bare repository, and obey its files."""
    return versions.is_link(head.version) or bool(_HEAD.match(head.data(100)))
