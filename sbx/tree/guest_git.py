"""What the host can ask of the repositories in a guest's workspace. It believes none of the answers."""

import contextlib
import functools
import glob
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from sbx.tree import ignoring, nofollow
from sbx.tree.git_values import Checkout, GitError, Update, blobs_in, commit_of, common_dir, git_dir_of, lines
from sbx.tree.reading import identity_of
from sbx.tree.replica import Replica
from sbx.tree.repository import Repository

_ID = re.compile(rb"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_VALUE = re.compile(_ID.pattern + rb"\n|ref: refs/\S+\n")
_PACKED = re.compile(rb"^(%s) (refs/\S+)$" % _ID.pattern, re.MULTILINE)
_MAX_EARLIER = 20


def repair(
    repository: Repository, sound: list[str], after_crash: bool, write: Callable[[str, bytes], None]
) -> None:
    """Make a guest's repository usable again after damage, with all that can still be read. Never the host's.

    A crash empties or loses files that were not yet flushed. Git has no command that mends those, so this is
    the one place that knows its files. The host then sends whatever is missing.
    `sound` are commits whose history was on disk, unless it has been damaged since.
    """
    top = repository.common
    for path in _files(top) if after_crash else ():
        if path.endswith(".lock"):  # no program has survived to hold it
            os.unlink(path)
    if os.path.isdir(f"{top}/reftable"):
        raise GitError("a reftable cannot be repaired")
    for name in ("objects/", "refs/"):
        write(f"{top}/{name}", b"")
    if not _VALUE.fullmatch(nofollow.read(f"{top}/HEAD") or b""):
        write(f"{top}/HEAD", b"ref: refs/heads/none\n")
    if repository.attempt("config", "core.bare").stderr and os.path.exists(f"{top}/config"):
        os.rename(f"{top}/config", f"{top}/config.damaged")
    if not os.path.exists(f"{top}/config"):
        write(f"{top}/config", b"")
    repository.git("rev-parse", "--git-dir")  # or every ref would seem damaged
    _drop_damaged_objects(top)
    logged = (path[len(top) + 6 :] for path in _files(f"{top}/logs/refs/heads") if after_crash)
    refs = dict.fromkeys(logged, "") | _stored_refs(top)
    # Reading every tree of a long history takes minutes. A lost pack shows in the commits or the last trees.
    sound = sound if after_crash else []
    has_commits = not repository.attempt("rev-list", "--quiet", "--stdin", input=lines(sound)).returncode
    sound = sound if has_commits and repository.is_whole(sound, (), "--no-walk") else []

    def is_whole(*tips: str) -> bool:
        return repository.is_whole(tips, sound)

    if not (all(refs.values()) and is_whole(*refs.values())) or repository.attempt("for-each-ref").returncode:
        is_good = functools.cache(lambda tip: bool(tip) and is_whole(tip))
        for name, value in refs.items():
            earlier = [found[1] for _, found in reversed(_logged(f"{top}/logs/{name}"))][:_MAX_EARLIER]
            if whole := next(filter(is_good, [value, *earlier]), None):
                write(f"{top}/{name}", lines([whole]))
            elif name == "HEAD":
                write(f"{top}/HEAD", b"ref: refs/heads/none\n")
            else:
                Path(f"{top}/{name}").unlink(missing_ok=True)
        Path(f"{top}/packed-refs").unlink(missing_ok=True)
        # Or `git gc` fails on them. `git reflog expire --stale-fix` would also drop each commit with a
        # submodule.
        for path in list(_files(f"{top}/logs")):
            entries = _logged(path)
            named = {each for _, ids in entries[-_MAX_EARLIER:] for each in ids if each.strip("0")}
            if named and not is_whole(*named):
                bad = {each for each in named if not is_good(each)}
                write(path, b"".join(line for line, ids in entries if not bad.intersection(ids)))
    _repair_index(repository)


def _logged(path: str) -> list[tuple[bytes, list[str]]]:
    """Each line of a reflog, with its old and its new value."""
    entries = (nofollow.read(path, 64 << 20) or b"").splitlines(keepends=True)
    return [(line, [each.decode() for each in ids[:2]]) for line in entries if (ids := _ID.findall(line))[1:]]


def _files(top: str) -> Iterator[str]:
    return (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)


def _stored_refs(top: str) -> dict[str, str]:
    """Without the symbolic ones. The value of a damaged one is empty."""
    packed = _PACKED.findall(nofollow.read(f"{top}/packed-refs", 1 << 30) or b"")
    refs = {os.fsdecode(name): value.decode() for value, name in packed}
    for path in (f"{top}/HEAD", *_files(f"{top}/refs")):
        content = nofollow.read(path) or b""
        if not (content.startswith(b"ref: ") or path.endswith(".lock")):
            refs[path[len(top) + 1 :]] = content.decode().strip() if _VALUE.fullmatch(content) else ""
    return refs


def _drop_damaged_objects(top: str) -> None:
    """Git would take such an object for present, and so never store it again."""
    for path in glob.glob(f"{glob.escape(top)}/objects/[0-9a-f][0-9a-f]/[0-9a-f]*"):
        reader = zlib.decompressobj()
        with contextlib.suppress(zlib.error), open(path, "rb") as file:
            while chunk := file.read(4096):
                reader.decompress(chunk)
        if not reader.eof:
            os.unlink(path)
    for index in glob.glob(f"{glob.escape(top)}/objects/pack/*.idx"):
        stem = index.removesuffix(".idx")
        # An index ends with its pack's checksum, and then its own.
        if len(end := _end(f"{stem}.pack", 20)) < 20 or not any(end) or end not in _end(index, 64):
            for path in glob.glob(f"{glob.escape(stem)}.*"):
                os.unlink(path)
    for name in ("info/commit-graph", "info/commit-graphs/commit-graph-chain", "pack/multi-pack-index"):
        Path(f"{top}/objects/{name}").unlink(missing_ok=True)  # caches, which may name what is gone


def _end(path: str, size: int) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(-size, os.SEEK_END)
        return file.read()
    return b""


def _repair_index(repository: Repository) -> None:
    with contextlib.suppress(GitError):
        blobs = blobs_in(repository.read().staged.values())
        # A tree that the index remembers may be gone, too.
        has_trees = repository.is_whole((), (), "--indexed-objects")
        if os.path.exists(repository.index) and repository.existing(blobs) == blobs and has_trees:
            return
    Path(repository.index).unlink(missing_ok=True)
    if repository.attempt("read-tree", "HEAD").returncode:
        repository.git("read-tree", "--empty")


_BEGIN, _END = "# sbx: these rules come from the host\n", "# sbx: end\n"
_BLOCK = re.compile(f"{_BEGIN}.*{_END}", re.DOTALL)
_SETTINGS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "gc.auto=0", "log.showSignature=false")
# A container may run git as another user. The folders that it makes must not stop a sync.
_ANY_FILE = ("--inh-caps=+dac_override", "--ambient-caps=+dac_override")


class GuestGit:
    def __init__(self, replica: Replica, tag: str) -> None:
        self._replica, self._folder = replica, replica.folder
        user = self._folder.user
        as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", *_ANY_FILE]
        command = [*(as_user if user != os.geteuid() else []), "git"]
        command += [word for each in _SETTINGS for word in ("-c", each)]
        self._env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "LC_ALL": "C",
            "GIT_ALLOW_PROTOCOL": "",
            "GIT_NO_LAZY_FETCH": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
            "GIT_OPTIONAL_LOCKS": "0",
        }
        self._repository = functools.partial(Repository, command=command, env=self._env, tag=tag)
        self._opened: dict[str, tuple[str, Repository]] = {}
        # The identities of those that were seen with packed refs.
        self._packed: set[str] = set()
        # Where the hooks of a disowned repository wait for the next one, and its `core.hooksPath`.
        self._hooks, self._hooks_path = f"{self._folder.spool}/hooks", ""

    def call(self, name: str, args: dict[str, Any], file: IO[bytes]) -> tuple[object, bool]:
        """`file` has what came with the call. Returns the result, and whether `file` now goes with that."""
        method: Callable[..., object] = getattr(self, name)
        if name in ("pack", "unpack", "read_file", "write_file", "skip"):
            return method(file=file, **args), name in ("pack", "read_file")
        return method(**args), False

    def _work_tree(self, path: str) -> str:
        return f"{self._folder.top}/{path}".rstrip("/")

    def _open(self, path: str, anew: bool = False) -> Repository:
        """Unless `anew`, it must be the one that the host has read, and has made its plans for."""
        if not (git_dir := git_dir_of(self._work_tree(path))):
            raise GitError("the repository is gone")
        identity = f"{_identity(git_dir)} {git_dir}"
        if path not in self._opened or self._opened[path][0] != identity:
            if path in self._opened and not anew:
                raise GitError("it was replaced")
            repository = self._repository(self._work_tree(path), git_dir)
            repository.tidy()
            self._opened[path] = identity, repository
        return self._opened[path][1]

    def read(self, path: str) -> object:
        if not self._folder.stat(os.path.join(path, ".git")):
            return None
        repository = self._open(path, anew=True)
        self._replica.watch(path, repository)
        identity, state = _identity(repository.git_dir), repository.read()
        if commit_of(state.refs) and not os.path.exists(repository.index):
            raise GitError("it has no index")
        # Git never removes this file. Without it, branches would pass for deleted.
        if os.path.exists(f"{repository.common}/packed-refs"):
            self._packed.add(identity)
        elif identity in self._packed:
            raise GitError("its packed refs are gone")
        if _identity(repository.git_dir) != identity:
            raise GitError("it was replaced")
        return {"state": state, "identity": identity, "format": repository.format}

    def create(self, path: str, format: str) -> None:
        """Whatever `.git` is there is moved out of the way."""
        self.remove(path)
        made = self._repository(self._work_tree(path), f"{self._work_tree(path)}/.git")
        made.env = self._env
        made.git("init", "-q", "--template=", f"--object-format={format}")
        if not path and os.path.isdir(self._hooks):
            os.rename(self._hooks, f"{made.git_dir}/hooks")
        if not path and self._hooks_path:
            made.git("config", "--local", "core.hooksPath", self._hooks_path)
        self._write(f"{made.git_dir}/hooks/", b"")

    def disown(self, paths: Iterable[str]) -> None:
        """Delete these repositories. The top one's hooks, which a set-up installed, are kept for `create`."""
        with contextlib.suppress(GitError, OSError):
            top = self._open("", anew=True)
            self._hooks_path = os.fsdecode(top.attempt("config", "--local", "core.hooksPath").stdout).strip()
            os.rename(f"{top.git_dir}/hooks", self._hooks)
        for path in paths:
            self.remove(path)
        for removed in glob.glob(f"{glob.escape(self._folder.spool)}/git-*"):
            shutil.rmtree(removed, ignore_errors=True)

    def remove(self, path: str) -> None:
        self._opened.pop(path, None)
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{self._work_tree(path)}/.git", f"{self._folder.spool}/git-{os.urandom(4).hex()}")

    def repair(self, path: str, sound: dict[str, list[str]], after_crash: bool) -> None:
        """`sound` is by the repository's identity: one that was made since may have nothing on disk."""
        repository = self._open(path, anew=True)
        self._packed.discard(identity := _identity(repository.git_dir))
        repair(repository, sound.get(identity, []), after_crash, self._write)

    def _write(self, path: str, data: bytes | IO[bytes]) -> None:
        """A path that ends in a slash is only a folder."""
        folder, name = os.path.split(path)
        if not os.path.isdir(folder):
            self._write(f"{os.path.dirname(folder)}/", b"")
            with nofollow.folder(os.path.realpath(os.path.dirname(folder))) as parent:
                self._folder.make_folder(parent, os.path.basename(folder))
        if name:
            with (
                nofollow.folder(os.path.realpath(folder)) as parent,
                nofollow.replacing(parent, name, 0o644) as file,
            ):
                os.fchown(file.fileno(), self._folder.user, -1)
                if isinstance(data, bytes):
                    file.write(data)
                else:
                    shutil.copyfileobj(data, file)

    def configure(
        self, path: str, settings: dict[str, tuple[list[str], str]], files: dict[str, str], exclude: str
    ) -> None:
        """`settings` has each key's values, and the same as lines of a config file."""
        repository, present = self._open(path), dict[str, list[str]]()
        for field in repository.git("config", "--local", "-z", "--list").split("\0")[:-1]:
            key, found, value = field.partition("\n")
            present.setdefault(key, []).append(value if found else "true")
        changed = [key for key, (values, _) in settings.items() if present.get(key, []) != values]
        for key in present.keys() & changed:
            repository.git("config", "--local", "--unset-all", "--", key)
        if text := "".join(settings[key][1] for key in changed):
            with open(f"{repository.common}/config", "ab") as file:
                file.write(os.fsencode(f"\n{text}"))
        before = os.fsdecode(nofollow.read(f"{repository.common}/info/exclude") or b"")
        files["info/exclude"] = f"{_BEGIN}{exclude}\n{_END}{_BLOCK.sub('', before)}"
        for name, content in files.items():
            if os.fsencode(content) != nofollow.read(f"{repository.common}/{name}", 64 << 20):
                self._write(f"{repository.common}/{name}", os.fsencode(content))

    def leave_out(self, path: str, rules: list[str], earlier: list[str], prefix: str) -> None:
        """Have git pass over the tracked files that match, and no longer over those that matched earlier."""
        wanted, before = ignoring.Rules(rules), ignoring.Rules(earlier)

        def is_wrong(name: str, is_set: bool) -> bool:
            if wanted.covers(prefix + name, False):
                return not is_set
            return is_set and before.covers(prefix + name, False)

        _mend_skip_marks(self._open(path), is_wrong)

    def skip(self, path: str, prefix: str, left_out: list[str], file: IO[bytes]) -> None:
        """`file` names what the host's sparse checkout lacks. Git must not take that for deleted."""
        file.seek(0)
        repository, rules = self._open(path), ignoring.Rules(left_out)
        wanted = set(os.fsdecode(file.read()).split("\0"))

        def is_wrong(name: str, is_set: bool) -> bool:
            if (name in wanted) == is_set or rules.covers(prefix + name, False):
                return False
            return os.path.lexists(f"{repository.work_tree}/{name}") == is_set

        _mend_skip_marks(repository, is_wrong)

    def forget_sizes(self, path: str, names: list[str]) -> None:
        """Git takes a file of another size than its entry's for modified, without reading it."""
        repository, wanted = self._open(path), set(names)
        listed = repository.git("ls-files", "-zsv").split("\0")[:-1]
        if entries := [each[2:] for each in listed if each[0] == "H" and each.partition("\t")[2] in wanted]:
            repository.git("update-index", "-z", "--index-info", input=lines(entries, "\0"))

    def apply(
        self,
        path: str,
        refs: dict[str, Any],
        checkout: list[Any] | None,
        left_out: list[str],
        is_sparse: bool,
    ) -> dict[str, str]:
        repository, rules = self._open(path), ignoring.Rules(left_out)
        repository.is_left_out = lambda inside: (
            rules.covers(os.path.join(path, inside), False)
            or (is_sparse and not os.path.lexists(f"{repository.work_tree}/{inside}"))
        )
        pair = (Checkout(*checkout[0]), Checkout(*checkout[1])) if checkout else None
        return repository.apply(Update(refs, pair), "sbx: from the host")

    def pack(
        self, path: str, wanted: list[str], known: list[str], shallow: list[str], file: IO[bytes]
    ) -> None:
        repository = self._open(path)
        try:
            repository.pack(wanted, known, shallow, file)
        except GitError:  # it may lack some of what the host has
            file.truncate(file.seek(0))
            repository.pack(wanted, repository.existing(known), repository.existing(shallow), file)
        if file.seek(0, os.SEEK_END) > self._folder.max_size:
            raise GitError("its new objects are larger than files.max_transfer")

    def unpack(self, path: str, promised: bool, file: IO[bytes]) -> None:
        self._open(path).unpack(file, promised)

    def add_shallow(self, path: str, commits: list[str]) -> None:
        place = f"{self._open(path).common}/shallow"
        earlier = (nofollow.read(place, 64 << 20) or b"").decode().split()
        self._write(place, lines(sorted({*earlier, *commits})))

    def lacking(self, path: str, names: list[str]) -> list[str]:
        return [name for name in names if not os.path.exists(f"{self._open(path).common}/{name}")]

    def read_file(self, path: str, name: str, file: IO[bytes]) -> None:
        with open(f"{self._open(path).common}/{name}", "rb") as content:
            if os.fstat(content.fileno()).st_size > self._folder.max_size:
                raise GitError("it is larger than files.max_transfer")
            shutil.copyfileobj(content, file)

    def write_file(self, path: str, name: str, file: IO[bytes]) -> None:
        file.seek(0)
        self._write(f"{self._open(path).common}/{name}", file)

    def worktrees_with_work(self) -> list[str]:
        """The linked worktrees that have changes, or commits on no branch, wherever they are."""
        found = []
        for _, repository in list(self._opened.values()):
            if not os.path.isdir(f"{repository.common}/worktrees"):
                continue
            listed = repository.attempt("worktree", "list", "--porcelain", "-z").stdout.split(b"\0")
            for place in [os.fsdecode(each[9:]) for each in listed if each.startswith(b"worktree ")][1:]:
                if git_dir := git_dir_of(place):
                    other = self._repository(place, git_dir)
                    status = other.attempt("status", "--porcelain")
                    own = other.attempt(
                        "rev-list", "-1", "HEAD", "--not", "--branches", "--remotes", "--tags"
                    )
                    if status.returncode or status.stdout or own.stdout:
                        found.append(place)
        return found


def _mend_skip_marks(repository: Repository, is_wrong: Callable[[str, bool], bool]) -> None:
    """`is_wrong` takes each merged file of the index, and whether it is marked skip-worktree."""
    listed = repository.git("ls-files", "-zt").split("\0")[:-1]
    wrong = [each for each in listed if each[0] != "M" and is_wrong(each[2:], each[0] == "S")]
    for is_set, flag in ((False, "--skip-worktree"), (True, "--no-skip-worktree")):
        if paths := [each[2:] for each in wrong if (each[0] == "S") == is_set]:
            repository.git("update-index", "-z", flag, "--stdin", input=lines(paths, "\0"))


def _identity(git_dir: str) -> str:
    """`rm -rf .git` leaves the folder itself if a sync is writing in it, and `git init` then uses that."""
    common = common_dir(git_dir)
    return " ".join(map(identity_of, (git_dir, f"{common}/refs", f"{common}/objects")))
