"""Finding and quarantining the files and settings in a git folder that the host's git would run or obey.

Nothing is deleted: the original is kept at the top of its git folder, under a name that git ignores.
"""

import functools
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sbx.tree import nofollow
from sbx.workspace import git, scan

_KEPT_PREFIX = "sbx-disarmed"
GIT_DIR_NAMES = ("HEAD", "objects", "refs", "commondir")

# Settings that name no program, file or remote. This is an allow list, because git keeps adding settings.
_HARMLESS = re.compile(
    r"""core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks
        |autocrlf|eol|safecrlf|sparsecheckout|sparsecheckoutcone|quotepath|abbrev|untrackedcache|longpaths)
    | extensions\.(objectformat|refstorage|worktreeconfig|partialclone|relativeworktrees)
    | user\.(name|email) | (commit|tag)\.gpgsign | init\.defaultbranch | index\.(sparse|version)
    | pull\.(rebase|ff) | push\.(default|autosetupremote) | fetch\.prune | rerere\.enabled | gc\.auto
    | (color|advice)\..* | lfs\.(repositoryformatversion|.*\.(access|locksverify))
    | branch\..*\.(merge|rebase|description|vscode-merge-base|gh-merge-base)
    | remote\..*\.(fetch|tagopt|promisor|partialclonefilter|gh-resolved)
    | submodule\.(.*\.)?(active|branch)""",
    re.VERBOSE,
)
_ADDRESS = re.compile(r"(remote|submodule)\..*\.url")
_OBEYED = re.compile(
    r"commondir|info(/attributes|/grafts)|objects/info/(http-)?alternates|(remotes|branches|refs/replace)/.*",
    re.DOTALL,
)
# Git probes for support of links with such a name as it makes a repository.
_PROBE = re.compile(r"t[A-Za-z0-9]{6}")
_OBJECTS = re.compile(r"objects/[0-9a-f]{2}|lfs/objects")
# Files of which only some lines are suspect.
_LINES = {
    "packed-refs": re.compile(rb"(?m)^[0-9a-fA-F]+\srefs/replace/.*\n?"),
    "rebase-merge/strategy": re.compile(rb"(?m)^.*/.*\n?"),
    "sequencer/opts": re.compile(rb"(?mi)^.*strategy.*[/\\].*\n?"),
}
# A rebase in the guest needs these, so they are checked only when no guest runs.
_LINES_AT_REST = dict.fromkeys(
    ("rebase-merge/git-rebase-todo", "sequencer/todo"), re.compile(rb"(?m)^[ \t\r]*(?:x|exec)[ \t].*\n?")
)
_MAX_FILE_SIZE = 64 << 20


class Suspect(NamedTuple):
    path: str
    # A setting's key, "line" for a line of the file, or nothing for the file as a whole.
    part: str
    value: str

    @property
    def subject(self) -> str:
        return digest(f"{self.path}\0{self.part}")

    @property
    def fingerprint(self) -> str:
        """A digest to store in place of the value, which may be a credential."""
        return f"{self.subject}:{digest(self.value)}"

    @property
    def is_plain_address(self) -> bool:
        return bool(_ADDRESS.fullmatch(self.part)) and "::" not in self.value and self.value[:1] != "-"


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


@functools.lru_cache(maxsize=32)
def parsed_settings(content: bytes) -> list[tuple[str, str]] | None:
    done = git.Git("/dev/null").attempt("config", "-z", "--list", "--no-includes", "-f", "-", input=content)
    return None if done.returncode else git.parse_settings(done.stdout)


def whole_file(path: str) -> Suspect:
    try:
        return Suspect(path, "", "link to " + os.readlink(path))
    except OSError:
        return Suspect(path, "", hashlib.sha256(nofollow.read(path, _MAX_FILE_SIZE) or b"").hexdigest())


def is_harmless(key: str, value: str, git_dir: str, root: str) -> bool:
    if key == "core.worktree":
        return nofollow.below(git.follow(git_dir, os.fsencode(value)), root) is not None
    if key.startswith("branch.") and key.endswith((".remote", ".pushremote")):
        return bool(re.fullmatch(r"\.|\w[\w.-]*", value))
    return bool(_HARMLESS.fullmatch(key))


def _in_file(path: str, name: str, git_dir: str, root: str, at_rest: bool) -> Iterator[Suspect]:
    if name in ("config", "config.worktree"):
        content = nofollow.read(path)
        if (settings := None if content is None else parsed_settings(content)) is None:
            yield whole_file(path)
        for key, value in settings or ():
            if not is_harmless(key, value, git_dir, root):
                yield Suspect(path, key, value)
    elif pattern := _LINES.get(name) or (at_rest and _LINES_AT_REST.get(name)):
        if (content := nofollow.read(path, _MAX_FILE_SIZE)) is None and os.path.lexists(path):
            yield whole_file(path)
        yield from (Suspect(path, "line", os.fsdecode(line)) for line in pattern.findall(content or b""))
    elif name == "commondir" and os.path.basename(os.path.dirname(git_dir)) == "worktrees":
        pointer = nofollow.read(path, 4096)
        # Git writes it in two steps, so it may be seen empty, and then means the folder itself.
        if pointer != b"" and git.common_dir(git_dir) != os.path.dirname(os.path.dirname(git_dir)):
            yield whole_file(path)
    elif _OBEYED.fullmatch(name) or (name.startswith("hooks/") and not name.endswith(".sample")):
        yield whole_file(path)


def is_git_dir(names: Collection[str]) -> bool:
    """git's own test, on the names in a folder. The name of the folder itself does not matter."""
    return "HEAD" in names and ("commondir" in names or ("objects" in names and "refs" in names))


class Inspection(NamedTuple):
    suspects: list[Suspect]
    folders: list[str]
    # The git folders of submodules and linked worktrees. Each needs a survey of its own.
    inner: list[str]


def inspect(git_dir: str, root: str, work_trees: Collection[str], at_rest: bool = False) -> Inspection:
    """Look through a git folder in the shared folder `root`.

    Every link is a suspect, since git writes through them: COMMIT_EDITMSG could lead to ~/.bashrc.
    `work_trees` are left out, since a user can keep a worktree inside the git folder.
    """
    found = Inspection([], [], [])
    nofollow.allow_owner(git_dir)
    for folder, listed in scan.walk(git_dir, ()):
        entries = listed or []
        found.folders.append(folder)
        if folder != git_dir and is_git_dir({entry.name for entry in entries}):
            found.inner.append(folder)
            if folder.startswith((f"{git_dir}/modules/", f"{git_dir}/worktrees/")):
                entries.clear()
        kept = []
        for entry in entries:
            name = entry.path[len(git_dir) + 1 :]
            if name.startswith(_KEPT_PREFIX) or _PROBE.fullmatch(name):
                continue
            if entry.is_symlink():
                found.suspects.append(whole_file(entry.path))
            elif not scan.is_folder(entry):
                found.suspects.extend(_in_file(entry.path, name, git_dir, root, at_rest))
            elif not _OBJECTS.fullmatch(name) and entry.path not in work_trees:
                kept.append(entry)
                if not os.access(entry.path, os.R_OK | os.X_OK):
                    nofollow.allow_owner(entry.path)
        entries[:] = kept
    return found


def move_aside(top: str, suspects: Sequence[Suspect]) -> str:
    """Remove these suspects, all of one file. Returns the path in `top` where the original is kept."""
    path = suspects[0].path
    kept = f"{top}/{_KEPT_PREFIX}-{os.urandom(3).hex()}-{os.path.basename(path)[:100]}"
    nofollow.allow_owner(top)
    nofollow.allow_owner(os.path.dirname(path))
    content = nofollow.read(path, _MAX_FILE_SIZE) if suspects[0].part else None
    settings = parsed_settings(content) if content is not None and suspects[0].part != "line" else None
    if content is None or (settings is None and suspects[0].part != "line"):
        nofollow.rename(path, kept)
        if path.endswith("/commondir") and os.path.basename(os.path.dirname(top)) == "worktrees":
            nofollow.write(path, b"../..\n")
        return kept
    nofollow.write(kept, content)
    unwanted = {(each.part, each.value) for each in suspects}
    if settings is not None:
        rest = os.fsencode(git.render_settings(each for each in settings if each not in unwanted))
    else:
        pattern = (_LINES | _LINES_AT_REST)[path[len(top) + 1 :]]
        rest = pattern.sub(
            lambda line: b"" if ("line", os.fsdecode(line[0])) in unwanted else line[0], content
        )
    nofollow.write(path, rest)
    return kept
