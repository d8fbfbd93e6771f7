"""Running the host's git without running any program that a workspace configures.

Two rules do that. In a real repository sbx uses only plumbing that never reads a working file's content, with
hooks, the file monitor and every transport switched off. Whatever hashes, writes, merges or compares files,
and so could start a filter or a driver, runs in a scratch repository that has no configuration but sbx's own.
"""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from sbx.base import files, process
from sbx.base.errors import SbxError
from sbx.tree import nofollow
from sbx.tree.git_values import common_dir as common_dir
from sbx.tree.git_values import follow as follow
from sbx.tree.git_values import git_dir_of as git_dir_of
from sbx.tree.git_values import is_partial as is_partial
from sbx.tree.repository import Repository

_HINT = "`git status` and `git fsck` may say more; sbx uses the system's git, not the first on your PATH"
_NO_HOOKS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.untrackedCache=false", "gc.auto=0")
_PASSED_ON = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
NO_SETTINGS = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
# These change how files are stored, and name no program.
FILE_SETTINGS = ("core.autocrlf", "core.eol", "core.filemode", "core.symlinks")

_MAX_LISTING = 128 << 20
_SCRATCH_SETTINGS = {
    "core.repositoryformatversion": "1",
    "core.protectHFS": "true",
    "core.fsync": "none",
    "core.looseCompression": "1",
    "core.bigFileThreshold": "32m",
    "core.packedGitLimit": "128m",
    "core.packedGitWindowSize": "16m",
    "pack.windowMemory": "32m",
    "pack.deltaCacheSize": "32m",
}
GITLINK, SYMLINK, EXECUTABLE, ABSENT = "160000", "120000", "100755", "000000"


class Entry(NamedTuple):
    mode: str
    blob: str
    path: str


def split(output: bytes) -> list[str]:
    return [os.fsdecode(field) for field in output.split(b"\0")[:-1]]


def joined(fields: Iterable[str], end: str = "\0") -> bytes:
    return os.fsencode("".join(field + end for field in fields))


def revision_range(wanted: Iterable[str | None], known: Iterable[str | None] = ()) -> bytes:
    """Input for `--stdin`: what `wanted` reaches and `known` does not."""
    return joined([*filter(None, wanted), *(f"^{each}" for each in known if each)], "\n")


def parse_index(output: bytes) -> list[Entry]:
    """What `git ls-files -s -z` prints."""
    lines = (line.partition("\t") for line in split(output))
    return [Entry(about[:6], about[7:-2], path) for about, _, path in lines]


def parse_settings(output: bytes) -> list[tuple[str, str]]:
    """What `git config -z --list` prints. A key alone means true."""
    fields = (field.partition("\n") for field in split(output))
    return [(key, value if found else "true") for key, found, value in fields]


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def render_settings(settings: Iterable[tuple[str, str]]) -> str:
    lines, heading = [], None
    for key, value in settings:
        group, _, name = key.rpartition(".")
        section, divided, subsection = group.partition(".")
        if group != heading:
            lines.append(f"[{section} {_quoted(subsection)}]\n" if divided else f"[{section}]\n")
            heading = group
        lines.append(f"\t{name} = {_quoted(value)}\n")
    return "".join(lines)


class Git:
    """One repository. Its path is always given, so git never searches for one."""

    def __init__(self, git_dir: str, work_tree: str | None = None, **env: str) -> None:
        self.git_dir = git_dir
        self.work_tree = work_tree
        self.env = {key: os.environ[key] for key in _PASSED_ON if key in os.environ} | {
            "PATH": process.SYSTEM_PATH,
            "LC_ALL": "C",
            "GIT_DIR": git_dir,
            "GIT_ALLOW_PROTOCOL": "",
            "GIT_NO_LAZY_FETCH": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
            "GIT_OPTIONAL_LOCKS": "0",
            **({"GIT_WORK_TREE": work_tree} if work_tree else {}),
            **env,
        }

    def using(self, work_tree: str | None = None, **env: str) -> "Git":
        work_tree = work_tree or self.work_tree
        return Git(self.git_dir, work_tree, **self.env | env | {"GIT_WORK_TREE": work_tree or "/"})

    def argv(self, args: Iterable[str]) -> list[str]:
        return [process.find_program("git"), *(word for each in _NO_HOOKS for word in ("-c", each)), *args]

    def attempt(
        self, *args: str, input: bytes = b"", timeout: float | None = None, stdout: IO[bytes] | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        return process.run(
            self.argv(args),
            hint=_HINT,
            check=False,
            cwd=self.work_tree or "/",
            env=self.env,
            input=input,
            stdout=stdout or subprocess.PIPE,
            timeout=timeout,
        )

    def __call__(
        self, *args: str, input: bytes = b"", timeout: float | None = None, stdout: IO[bytes] | None = None
    ) -> bytes:
        done = self.attempt(*args, input=input, timeout=timeout, stdout=stdout)
        if done.returncode:
            raise process.failure(f"`git {args[0]}`", done.stderr, _HINT)
        return done.stdout

    def limited(self, *args: str, input: bytes = b"") -> bytes:
        """Run with a limit on the output: a guest's few small trees can expand to billions of entries."""
        with tempfile.TemporaryFile() as given:
            given.write(input)
            given.seek(0)
            with self.running(*args, stdin=given) as listing:
                if len(found := listing.read(_MAX_LISTING)) == _MAX_LISTING:
                    raise SbxError(
                        "the changes are too many to list", "ignore what is generated, in .gitignore"
                    )
                return found

    def line(self, *args: str, input: bytes = b"") -> str:
        return os.fsdecode(self(*args, input=input)).removesuffix("\n")

    def maybe(self, *args: str) -> str | None:
        done = self.attempt(*args)
        return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")

    def resolve(self, revision: str) -> str | None:
        return self.maybe("rev-parse", "-q", "--verify", revision)

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.maybe("merge-base", "--is-ancestor", older, newer) is not None

    def index(self) -> Iterator[Entry]:
        with self.running("ls-files", "-s", "-z") as listing:
            rest = b""
            while chunk := listing.read(1 << 16):
                complete, end, rest = (rest + chunk).rpartition(b"\0")
                yield from parse_index(complete + end)

    def ignored(self, paths: Iterable[str], only_untracked: bool = False) -> list[str]:
        """Those of the relative `paths` that ignore rules match."""
        asked = joined(f"./{path}" for path in paths)
        options = [] if only_untracked else ["--no-index"]
        done = self.attempt("check-ignore", *options, "-z", "--stdin", input=asked, timeout=20)
        return [path[2:] for path in split(done.stdout)]

    def index_pack(self, pack: IO[bytes], *options: str) -> None:
        with self.running("index-pack", "--stdin", *options, stdin=pack):
            pass

    def settings(self, *scope: str) -> list[tuple[str, str]]:
        return parse_settings(self("config", "-z", "--list", *scope, timeout=20))

    def labelled_settings(self, label: str) -> Iterator[tuple[str, str, str]]:
        """Each setting as its "scope" or "origin", its key and its value. Empty if git cannot read them."""
        fields = split(self.attempt("config", "-z", "--list", f"--show-{label}", timeout=20).stdout)
        for where, setting in zip(fields[::2], fields[1::2], strict=False):
            key, _, value = setting.partition("\n")
            yield where, key, value

    @contextlib.contextmanager
    def running(self, *args: str, stdin: IO[bytes] | None = None) -> Iterator[IO[bytes]]:
        """A command's output, for what is too large to hold."""
        with (
            tempfile.TemporaryFile() as said,
            subprocess.Popen(
                self.argv(args),
                cwd=self.work_tree or "/",
                env=self.env,
                stdin=stdin or subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=said,
            ) as child,
        ):
            try:
                yield cast(IO[bytes], child.stdout)
            except BaseException:
                child.kill()
                raise
            child.communicate()
            if child.returncode:
                said.seek(max(said.tell() - 4000, 0))
                raise process.failure(f"`git {args[0]}`", said.read(), _HINT)


def by_value(work_tree: str, git_dir: str, tag: str) -> Repository:
    """For reading and changing its refs and its index. Looking at a working file starts no filter."""
    real = Git(git_dir, work_tree)
    settings = dict(real.settings())
    drivers = {key.rpartition(".")[0] for key in settings if key.startswith("filter.")}
    own = {f"{each}.{key}": "" for each in drivers for key in ("clean", "smudge", "process", "required")}
    # In batch mode git can drop a new object without a word, if `git gc` removes its folder at that moment.
    own |= {"core.fsync": "committed", "core.fsyncMethod": "fsync", "core.protectHFS": "true"}
    own |= {"log.showSignature": "false"}
    env = {"GIT_CONFIG_COUNT": str(len(own))}
    for at, (key, value) in enumerate(own.items()):
        env |= {f"GIT_CONFIG_KEY_{at}": key, f"GIT_CONFIG_VALUE_{at}": value}
    repository = Repository(work_tree, git_dir, real.argv(()), real.env | env, tag)
    if settings.get("core.sparsecheckout") == "true":
        repository.is_left_out = lambda path: not os.path.lexists(f"{work_tree}/{path}")
    return repository


def links_back(git_dir: str, work_tree: str) -> bool:
    """Whether the repository points back to this work tree. Anyone can write a `.git` file that names it."""
    if git_dir == f"{work_tree}/.git":
        return common_dir(git_dir) == git_dir
    if (back := nofollow.read(f"{git_dir}/gitdir", 4096)) is not None:
        filed = os.path.dirname(git_dir) == f"{common_dir(git_dir)}/worktrees"
        return filed and os.path.dirname(follow(git_dir, back)) == work_tree
    if common_dir(git_dir) != git_dir:
        return False
    for name in ("config.worktree", "config"):
        if named := Git("/dev/null").maybe("config", "-f", f"{git_dir}/{name}", "core.worktree"):
            return follow(git_dir, os.fsencode(named)) == work_tree
    return False


def locate(work_tree: str) -> str | None:
    """The verified git folder of a work tree, or None if it has none."""
    if not os.path.lexists(f"{work_tree}/.git"):
        return None
    git_dir = git_dir_of(work_tree)
    if git_dir is None or not os.path.lexists(f"{git_dir}/HEAD"):
        raise SbxError(f"{work_tree}/.git leads to no repository", "`git worktree repair` may fix it")
    if not links_back(git_dir, work_tree):
        raise SbxError(
            f"{work_tree}/.git leads to {common_dir(git_dir)}, which does not name it as a work tree",
            'if you set it up so, run `git worktree repair`, or `git config core.worktree "$PWD"`',
        )
    return git_dir


def blobs(places: Iterable[str], paths: Iterable[str]) -> dict[str, str]:
    """What the index of the nearest repository among `places` has for each path."""
    work_trees = sorted((place for place in places if os.path.lexists(f"{place}/.git")), key=len)
    asked: dict[str, list[str]] = {}
    for path in paths:
        for place in [place for place in work_trees if nofollow.below(path, place)][-1:]:
            asked.setdefault(place, []).append(path)
    found: dict[str, str] = {}
    for place, wanted in asked.items():
        repository = Git(git_dir_of(place) or "/dev/null", place, GIT_LITERAL_PATHSPECS="1")
        for start in range(0, len(wanted), 200):
            try:
                done = repository.attempt("ls-files", "-s", "-z", "--", *wanted[start:][:200], timeout=20)
            except (SbxError, OSError):
                break
            found |= {f"{place}/{each.path}": each.blob for each in parse_index(done.stdout)}
    return found


@contextlib.contextmanager
def scratch(real: Git, parent: Path, *more_objects: Path) -> Iterator[Git]:
    """A temporary repository that can read the objects of `real`, but stores new ones separately."""
    common, settings = common_dir(real.git_dir), dict(real.settings())
    with files.scratch_folder(parent.resolve()) as top:
        for name in ("git/objects/info", "git/objects/pack", "git/refs", "git/info", "empty"):
            os.makedirs(f"{top}/{name}")
        own = dict(_SCRATCH_SETTINGS)
        own |= {key: settings[key] for key in (*FILE_SETTINGS, "extensions.objectformat") if key in settings}
        own |= {"remote.nowhere.promisor": "true"} if is_partial(common) else {}
        Path(top, "git/config").write_bytes(os.fsencode(render_settings(own.items())))
        Path(top, "git/HEAD").write_text("ref: refs/heads/none\n")
        borrowed = (_quoted(str(each)) for each in (f"{common}/objects", *more_objects))
        Path(top, "git/objects/info/alternates").write_bytes(joined(borrowed, "\n"))
        if shallow := nofollow.read(f"{common}/shallow", 64 << 20):
            Path(top, "git/shallow").write_bytes(shallow)
        # The limit makes git refuse a small delta that expands beyond the host's memory.
        yield Git(f"{top}/git", f"{top}/empty", GIT_ALLOC_LIMIT="1g", **NO_SETTINGS)
