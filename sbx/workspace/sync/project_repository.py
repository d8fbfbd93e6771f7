"""One of the repositories in a synced project: what it tracks, and what its settings say. Kept up to date."""

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator

from sbx.base.errors import SbxError
from sbx.tree import ignoring, nofollow
from sbx.tree.git_values import BRANCHES, HEAD, STASH, GitError
from sbx.tree.reading import identity_of
from sbx.tree.repository import Repository, parse_differences
from sbx.workspace import git, scan
from sbx.workspace.sync.scope import task_of, tasks_in

_MAX_BRANCHES = 20


class OtherRules:
    """The ignore rules of a repository's other branches and its stash.

    A file that was made while one of them was checked out is the user's own, though no sync saw the rule.
    Tasks' branches do not count: their agents write them, in other folders.
    """

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._stamps: tuple[object, object] = (0, 0)
        # By commit and folder, the rules that HEAD's commit lacks.
        self._found: dict[str, dict[str, ignoring.Rules]] = {}

    def cover(self, path: str, is_folder: bool) -> bool:
        return any(
            path.startswith(prefix) and rules.covers(path[len(prefix) :], is_folder)
            for each in self._found.values()
            for prefix, rules in each.items()
        )

    def refresh(self) -> None:
        """Each commit, checkout and stash rewrites the index."""
        repository = self._repository
        stamps = scan.version(f"{repository.git_dir}/HEAD"), scan.version(repository.index)
        if stamps != self._stamps:
            known, self._stamps = self._found if stamps[0] == self._stamps[0] else {}, stamps
            how = ("--no-merged", HEAD, "--sort=-committerdate", "--format=%(objectname) %(refname)")
            with contextlib.suppress(GitError):
                listed, tasks = (
                    repository.git("for-each-ref", *how, BRANCHES, STASH),
                    tasks_in(repository.common),
                )
                refs = (line.split(" ") for line in listed.split("\n")[:-1])
                tips = [tip for tip, name in refs if task_of(name) not in tasks][:_MAX_BRANCHES]
                self._found = {tip: known[tip] if tip in known else self._read(tip) for tip in tips}

    def _read(self, tip: str) -> dict[str, ignoring.Rules]:
        how = ("-r", "-z", "--no-renames", "--diff-filter=AM", HEAD, tip, "--", ".gitignore", "*/.gitignore")
        found = {}
        for path, entries in (parse_differences(self._repository.git("diff-tree", *how)) or {}).items():
            ours, theirs = map(self._rules_in, entries)
            added = [line for line in theirs if line not in ours or line.startswith("!")]
            found[path.removesuffix(".gitignore")] = ignoring.Rules(added)
        return found

    def _rules_in(self, entry: str) -> list[str]:
        content = self._repository.attempt("cat-file", "blob", entry[7:]).stdout if entry else b""
        return ignoring.rules_in(os.fsdecode(content))


# The working files that the host runs or obeys without being asked to.
# Written as in a .gitignore, in lower case. Instructions such as CLAUDE.md run nothing, and are only flagged.
_SETTINGS = ignoring.parse(
    "\n".join(
        """.claude .codex .gemini .cursor .qwen .factory .goose .opencode .continue .roo .kiro .windsurf .amp
        .mcp.json opencode.json opencode.jsonc .aider.conf.yml **/.github/hooks **/.github/copilot
        .vscode .idea .zed .helix *.code-workspace *.sublime-project .exrc .nvim.lua .nvimrc .lvimrc .lazy.lua
        .dir-locals.el .envrc .envrc.* .direnv .autoenv* .mise.toml .mise.*.toml mise.toml mise.*.toml .mise
        .pre-commit-config.yaml .pre-commit-config.yml lefthook*.yml lefthook*.yaml lefthook*.toml .lefthook*
        .husky""".split()  # noqa: SIM905
    )
)
# These name places and patterns, not programs.
_RUNS_NOTHING = re.compile(
    r"(safe|remote|branch|submodule|url|maintenance|user|color|lfs)\..*|core\.worktree"
)


def is_host_setting(path: str, is_link: bool) -> bool:
    """Whether an agent, an editor, direnv or a hook manager reads it. A link can stand for a folder."""
    path = path.lower()
    return _SETTINGS.covers(path, False) or (is_link and _SETTINGS.covers(f"{path}/hooks", False))


def named_by_git(work_tree: str, settings: Iterable[tuple[str, str, str]]) -> Iterator[str]:
    """The paths in git's settings, which come as the file that has each, its key and its value."""
    for origin, key, value in settings:
        if not value or _RUNS_NOTHING.fullmatch(key) or (key.startswith("alias.") and value[0] != "!"):
            continue
        if key == "core.hookspath":
            yield (hooks := os.path.normpath(os.path.join(work_tree, os.path.expanduser(value))))
            # Husky's hooks are stubs for the scripts beside their folder.
            yield from [os.path.dirname(hooks)] if hooks.endswith("/_") else []
        elif key.startswith(("include.", "includeif.")):
            yield os.path.join(os.path.dirname(origin), os.path.expanduser(value))
        else:
            for word in _words(value):
                path = os.path.join(work_tree, os.path.expanduser(word))
                if os.path.isfile(path) or ("/" in word and not os.path.isdir(path)):
                    yield path


def _words(command: str) -> set[str]:
    """A path may be quoted, follow `--option=`, or start at a variable or a command's output."""
    words = {command, *re.split(r"""[\s"'=;|&<>()!]+""", command)}
    with contextlib.suppress(ValueError):
        words.update(shlex.split(command))
    relative = (re.sub(r"\A(\$\{?\w+\}?)?/", "", word) for word in words)
    return {word for word in (*words, *relative) if word and "\0" not in word}


def with_targets(paths: Iterable[str]) -> set[str]:
    """The paths, and where they and the links directly in them lead."""
    found = set(map(os.path.normpath, paths))
    for path in list(found):
        with contextlib.suppress(OSError):
            found.update(entry.path for entry in list(os.scandir(path)) if entry.is_symlink())
    return found | set(map(os.path.realpath, found))


# Marks a repository that a guest made. Git ignores advice that it does not know.
MADE_IN_SANDBOX = "advice.sbx-made-in-sandbox"


class ProjectRepository:
    def __init__(self, project: str, path: str, git_dir: str, tag: str) -> None:
        """`path` is its folder, from the top of the project."""
        self.path, self.prefix, self._tag = path, f"{path}/" if path else "", tag
        self.work_tree = os.path.join(project, path).rstrip("/")
        self.git = git.Git(git_dir, self.work_tree)
        self.common = git.common_dir(git_dir)
        self.identity = identity_of(self.common)
        # Anyone can write a `.git` file that names a repository.
        self.is_its_own = git.links_back(git_dir, self.work_tree)
        # Its files, and the folders above them. Like all paths here, they are from the top of the project.
        self.tracked: set[str] = set()
        self.folders: set[str] = set()
        # The files that the user has told git not to look at.
        self.skipped: list[str] = []
        self.skipped_digest = ""
        # Of those, the ones whose edits the user keeps out of git, as with a local password.
        self.private: set[str] = set()
        # Its own settings, without the user's global ones.
        self.settings: list[tuple[str, str]] = []
        # The filters that are set up, other than LFS, and the absolute paths that git would run or read.
        self.filters: set[str] = set()
        self.obeyed: set[str] = set()
        # The rules of its `core.excludesFile`. They only grow, since an editor may empty the file to save it.
        self.excluded = ""
        self._excludes: tuple[str, object] = ("", None)
        self._sources: dict[str, object] = {}
        self._index: tuple[object, bytes] = (0, b"")
        self.reread_settings()
        self.reread_excludes()
        self.other_rules = OtherRules(self.values)

    def reread_settings(self) -> bool:
        """Returns whether they may have changed."""
        if self._sources and all(scan.version(path) == was for path, was in self._sources.items()):
            return False
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        usual = [f"{self.common}/config", f"{self.git.git_dir}/config.worktree", f"{self.common}/hooks"]
        usual += [os.path.expanduser("~/.gitconfig"), f"{home}/git/config", *self._sources]
        sources: dict[str, object] = {path: scan.version(path) for path in usual}
        fields = git.split(self.git("config", "-z", "--list", "--show-scope", "--show-origin", timeout=20))
        found, self.settings = [], []
        for scope, origin, setting in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            key, has_value, value = setting.partition("\n")
            if scope != "command":
                found.append((origin := origin.removeprefix("file:"), key, value))
                sources.setdefault(origin, scan.version(origin))
            if scope in ("local", "worktree"):
                self.settings.append((key, value if has_value else "true"))
        self.is_sparse = dict(self.settings).get("core.sparsecheckout") == "true"
        self.is_made_in_sandbox = MADE_IN_SANDBOX in dict(self.settings)
        drivers = (key for _, key, _ in found if key.startswith("filter.") and not key.endswith(".required"))
        self.filters = {key.removeprefix("filter.").rpartition(".")[0] for key in drivers} - {"lfs"}
        self.obeyed = with_targets([f"{self.common}/hooks", *named_by_git(self.work_tree, found)])
        effective = {key: value for _, key, value in found}
        self._ignores_stat = effective.get("core.ignorestat", "false") not in ("false", "no", "off", "0")
        chosen = effective.get("core.excludesfile", f"{home}/git/ignore")
        self._excludes = os.path.join(self.work_tree, os.path.expanduser(chosen)), None
        self.values = git.by_value(self.work_tree, self.git.git_dir, self._tag)
        self._sources = sources
        return True

    def reread_excludes(self) -> bool:
        """Returns whether there are new rules."""
        path, was = self._excludes
        self._excludes = path, scan.version(path)
        if self._excludes[1] == was:
            return False
        text = os.fsdecode(nofollow.read(os.path.realpath(path)) or b"")
        added = "".join(f"{line}\n" for line in ignoring.rules_in(text))
        is_new = not f"\n{self.excluded}".endswith(f"\n{added}") and bool(added)
        self.excluded += added * is_new
        return is_new

    def reread_index(self) -> set[str] | None:
        """Returns the paths that it has begun or ceased to track. None if no entry has changed."""
        if (stamp := scan.version(self.values.index)) == self._index[0]:
            return None
        has_blobs = bool(self.filters or self.private)
        listed = self.git("ls-files", "-z", "-v", "-s" if has_blobs else "-c")
        earlier, self._index = self._index, (stamp, hashlib.blake2b(listed).digest())
        if self._index[1] == earlier[1]:
            return None
        entries = git.split(listed)
        files = [self.prefix + (each.partition("\t")[2] if has_blobs else each[2:]) for each in entries]
        self.skipped = [path for path, each in zip(files, entries, strict=True) if each[0] in "Ssh"]
        self.skipped_digest = hashlib.blake2b(git.joined(self.skipped), digest_size=16).hexdigest()
        folders = {path.rpartition("/")[0] for path in files} - {""}
        folders.update([above for folder in folders for above in nofollow.parents(folder)])
        changed = self.tracked.symmetric_difference(files) | (self.folders ^ folders)
        is_automatic = self.is_sparse or self._ignores_stat
        private = set(() if is_automatic else self.skipped)
        changed |= private | self.private
        self.tracked, self.folders, self.private = set(files), folders, private
        return changed

    def filtered_among(self, paths: list[str]) -> set[str]:
        if not (self.filters and paths):
            return set()
        asked = git.joined(path.removeprefix(self.prefix) for path in paths)
        fields = git.split(self.git("check-attr", "-z", "--stdin", "filter", input=asked))
        named = zip(fields[::3], fields[2::3], strict=True)
        return {self.prefix + path for path, name in named if name in self.filters}

    def staged(self, path: str) -> git.Entry | None:
        inside = path.removeprefix(self.prefix)
        with contextlib.suppress(SbxError):
            listed = self.git("--literal-pathspecs", "ls-files", "-s", "-z", "--", inside)
            return next((each for each in git.parse_index(listed) if self.prefix + each.path == path), None)
        return None

    def changed(self, old: str, new: str) -> dict[str, str]:
        """The entries of a commit that differ from another's. Empty if git lacks one of them."""
        said = os.fsdecode(self.values.attempt("diff-tree", "-r", "-z", "--no-renames", old, new).stdout)
        return {name: entry for name, (_, entry) in (parse_differences(said) or {}).items()}

    def is_on_disk(self, name: str, entry: str) -> bool:
        """Whether the working file has the content of this entry."""
        if not entry:
            return not os.path.lexists(f"{self.work_tree}/{name}")
        content = nofollow.read(f"{self.work_tree}/{name}", 64 << 20)
        return content is not None and self.values.id_of("blob", content) == entry[7:]

    def has_written(self, content: bytes) -> bool:
        """Whether git has this content, and so may be what put it into a working file."""
        forms = {content, content.replace(b"\r\n", b"\n")}
        return bool(self.values.existing(self.values.id_of("blob", each) for each in forms))
