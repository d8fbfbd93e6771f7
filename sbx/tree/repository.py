"""Reading and changing a git repository by value. Both sides of a sync, and undo, go through this.

Only git's plumbing touches refs, objects and the index, so their formats need no code here. The index is
described by how it differs from HEAD: that is small, and a refresh does not change it. Every change names
what it replaces, and fails if something else is there.
"""

import contextlib
import functools
import glob
import hashlib
import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from sbx.tree import nofollow
from sbx.tree.git_values import (
    BRANCHES,
    HEAD,
    REMOTES,
    SHARED,
    STASH,
    SYMBOLIC,
    Checkout,
    Entries,
    GitError,
    State,
    Update,
    branch_of,
    checkout_of,
    clash,
    commit_of,
    common_dir,
    is_partial,
    lines,
    operation_in,
)

# A pack with so many objects is kept whole, as by a fetch.
_UNPACK_LIMIT = 100
CHANGED, LOCKED = "it changed meanwhile", "git has locked the index"
_FIELDS = ("objectname", "refname", "symref", "HEAD", "upstream:remotename", "upstream:remoteref")
_BROKEN = re.compile(r"^warning: ignoring broken ref (\S+)$", re.MULTILINE)
_AS_COMMITTED = "="
_ATTEMPTS = 4
# Seconds in which nobody would stage the exact reverse of a commit that has just arrived.
_RELAPSE = 2
# With more, a failed transaction is not tried again ref by ref.
_MAX_SINGLE = 100


def failure(said: bytes) -> GitError:
    text = said.decode(errors="replace")
    reason = re.search(r"^(?:fatal|error): (.+)", text, re.MULTILINE)
    return GitError((reason[1] if reason else text.strip() or "git failed")[:300])


def _text(path: str) -> str:
    return os.fsdecode(nofollow.read(path, 64 << 20) or b"").strip()


class Repository:
    def __init__(
        self, work_tree: str, git_dir: str, command: Sequence[str], env: Mapping[str, str], tag: str
    ) -> None:
        """`command` starts a git that runs no hook. `tag` marks this writer's temporary files."""
        self.work_tree, self.git_dir, self.common = work_tree, git_dir, common_dir(git_dir)
        self.command = list(command)
        self.env = {**env, "GIT_DIR": git_dir, "GIT_WORK_TREE": work_tree}
        self.index, self._draft = f"{git_dir}/index", f"{git_dir}/sbx-{tag}.index"
        # Says which tracked files this side lacks on purpose, so that git must not take them for deleted.
        self.is_left_out: Callable[[str], bool] = lambda path: False
        # Gets the entries that are about to be added to the index, and raises GitError to refuse them.
        # Returns those to mark skip-worktree.
        self.check_entries: Callable[[Entries], Collection[str]] = lambda added: ()
        # The stamp of the index as it was last read, and what it then said.
        self._read: tuple[object, Checkout] | None = None
        # Likewise for HEAD.
        self._named: tuple[object, str] | None = None
        # Of the last change of commit: when it was, the new checkout, and the entries that it replaced.
        self._replaced: tuple[float, Checkout, Entries] | None = None

    def attempt(
        self, *args: str, input: bytes | IO[bytes] = b"", stdout: IO[bytes] | None = None, index: str = ""
    ) -> subprocess.CompletedProcess[bytes]:
        given: dict[str, Any] = {"input" if isinstance(input, bytes) else "stdin": input}
        try:
            return subprocess.run(
                [*self.command, *args],
                cwd=self.work_tree,
                env=self.env | ({"GIT_INDEX_FILE": index} if index else {}),
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
                **given,
            )
        except OSError as error:
            raise GitError(error.strerror) from None

    def git(self, *args: str, **how: Any) -> str:
        done = self.attempt(*args, **how)
        if done.returncode:
            raise failure(done.stderr)
        return os.fsdecode(done.stdout or b"")

    @functools.cached_property
    def format(self) -> str:
        """The name of its hash function."""
        return self.git("rev-parse", "--show-object-format").strip()

    def id_of(self, kind: str, content: bytes) -> str:
        return hashlib.new(self.format, b"%s %d\0%s" % (kind.encode(), len(content), content)).hexdigest()

    def existing(self, ids: Iterable[str], kind: str = "") -> set[str]:
        asked = lines(ids)
        said = self.git("cat-file", "--batch-check=%(objectname) %(objecttype)", input=asked) if asked else ""
        found = (line.split() for line in said.splitlines())
        return {name for name, what in found if what != "missing" and kind in ("", what)}

    def is_whole(self, tips: Iterable[str], known: Iterable[str] = (), *how: str) -> bool:
        """Whether git has all that `tips` reach and `known` do not, apart from what a remote has promised."""
        asked, walks = lines([*tips, *(f"^{each}" for each in known)]), [["--objects"]]
        if is_partial(self.common):  # since git 2.45, --missing lets even a tip be absent
            walks = [[], ["--objects", "--missing=allow-promisor"]]
        return not any(
            self.attempt("rev-list", "--quiet", *each, "--stdin", *how, input=asked).returncode
            for each in walks
        )

    def is_ancestor(self, older: str, newer: str) -> bool:
        return older == newer or not self.attempt("merge-base", "--is-ancestor", older, newer).returncode

    def pack(
        self, wanted: Iterable[str], known: Iterable[str], shallow: Iterable[str], file: IO[bytes]
    ) -> None:
        """The objects that `wanted` reach and `known` do not. The receiver's history ends at `shallow`."""
        missing = ["--missing=allow-any"] if is_partial(self.common) else []
        how = ("-q", "--revs", "--stdout", "--delta-base-offset", *missing)
        asked = [*(f"--shallow {each}" for each in shallow), *wanted, *(f"^{each}" for each in known)]
        self.git("-c", "pack.useSparse=false", "pack-objects", *how, input=lines(asked), stdout=file)

    def unpack(self, pack: IO[bytes], promised: bool = False) -> None:
        """The pack is not checked here."""
        count = int.from_bytes(os.pread(pack.fileno(), 4, 8), "big")
        os.lseek(pack.fileno(), 0, os.SEEK_SET)
        if promised or count >= _UNPACK_LIMIT:
            self.git("index-pack", "--stdin", *["--promisor"] * promised, input=pack)
        elif count:
            self.git("unpack-objects", "-q", input=pack)

    def folders(self) -> Iterator[str]:
        """Those in which a file changes whenever the state does."""
        yield from {self.git_dir, self.common, f"{self.git_dir}/reftable", f"{self.common}/reftable"}
        yield from (f"{self.common}/info", f"{self.common}/logs/refs")
        yield from (folder for folder, _, _ in os.walk(f"{self.common}/refs"))

    def read(self) -> State:
        """Git changes a ref and the index one after the other, so it counts only if the index stood still."""
        for attempt in range(_ATTEMPTS):
            time.sleep(0.02 * attempt)
            before, head, state = _stamp(self.index), self._head_stamp(), self._read_refs()
            self._named = head, state.refs[HEAD]
            if operation := operation_in(self.git_dir):
                return state._replace(busy=f"a {operation} is under way")
            staged = self._differences(commit_of(state.refs), self.index)
            if os.path.lexists(f"{self.index}.lock") or _stamp(self.index) != before:
                continue
            if staged is None:
                return state._replace(busy="the index has unresolved conflicts")
            state = state._replace(staged={path: entry for path, (_, entry) in staged.items()})
            self._read = before, checkout_of(state)
            return self._without_relapse(state)
        return state._replace(busy=LOCKED)

    def _without_relapse(self, state: State) -> State:
        """`git commit` reads the index before it locks it.

        If ours came in between, it writes the old one back.

        That commit fails, but the next would undo the one that crossed.
        """
        when, applied, entries = self._replaced or (0, None, {})
        replaced = {path: entry for path, entry in entries.items() if entry != _AS_COMMITTED}
        found = checkout_of(state)
        is_recent = applied and found[:2] == applied[:2] and time.monotonic() < when + _RELAPSE
        if not (applied and is_recent and replaced and replaced.items() <= state.staged.items()):
            return state
        staged = {path: entry for path, entry in state.staged.items() if path not in replaced}
        staged |= {path: entry for path, entry in applied.staged.items() if path in replaced}
        self._check_out(found, found._replace(staged=staged), {}, "")
        return state._replace(staged=staged)

    def _head_stamp(self) -> object:
        return _stamp(f"{self.git_dir}/HEAD"), _stamp(f"{self.git_dir}/reftable/tables.list")

    def _read_refs(self) -> State:
        has_others = self.git_dir != self.common or os.path.isdir(f"{self.common}/worktrees")
        shape = "%00".join(f"%({name})" for name in _FIELDS)
        shape += "%00%(if)%(worktreepath)%(then)1%(end)" if has_others else "%00"
        done = self.attempt("for-each-ref", f"--format={shape}", *SHARED, REMOTES, STASH)
        if done.returncode:
            raise failure(done.stderr)
        refs, upstreams, elsewhere = {}, {}, list(self._rebased_branches())
        for line in os.fsdecode(done.stdout).split("\n")[:-1]:
            value, name, target, is_head, remote, followed, is_checked_out = line.split("\0")
            refs[name] = SYMBOLIC + target if target else value
            if is_head == "*":
                refs[HEAD] = SYMBOLIC + name
            elif is_checked_out:
                elsewhere.append(name)
            if followed == name:
                upstreams[name] = remote
        if HEAD not in refs:
            refs[HEAD] = self._head()
        listed = self.attempt("log", "-g", "-z", "--format=%H %gs", STASH) if refs.pop(STASH, "") else None
        stashes = (each.partition(" ") for each in os.fsdecode(listed.stdout if listed else b"").split("\0"))
        return State(
            refs,
            elsewhere=elsewhere,
            broken=_BROKEN.findall(os.fsdecode(done.stderr)),
            stashes={commit: message for commit, _, message in reversed(list(stashes)) if commit},
            upstreams=upstreams,
            shallow=_text(f"{self.common}/shallow").split(),
        )

    def _head(self) -> str:
        named = self.attempt("symbolic-ref", "-q", HEAD)
        if named.returncode == 0:
            return SYMBOLIC + os.fsdecode(named.stdout).removesuffix("\n")
        return self.git("rev-parse", "--verify", "HEAD^{commit}").strip()

    def _commit(self) -> str:
        return self.attempt("rev-parse", "-q", "--verify", HEAD).stdout.decode().strip()

    def _rebased_branches(self) -> Iterator[str]:
        """HEAD is detached meanwhile, and git moves or returns to the branch at the end."""
        for git_dir in (self.common, *glob.glob(f"{glob.escape(self.common)}/worktrees/*")):
            rebased = (_text(f"{git_dir}/rebase-{how}/head-name") for how in ("merge", "apply"))
            yield from filter(None, rebased)
            if started := _text(f"{git_dir}/BISECT_START"):
                yield BRANCHES + started

    def _differences(self, commit: str, index: str) -> dict[str, tuple[str, str]] | None:
        """By path, the commit's entry and that of the index. None if some are unmerged."""
        how = ("--cached", "-z", "--no-renames", "--ita-invisible-in-index", "--ignore-submodules=none")
        said = self.git("diff-index", *how, commit or self.id_of("tree", b""), "--", index=index)
        return parse_differences(said)

    def apply(self, update: Update, message: str) -> dict[str, str]:
        """Returns why some refs were not changed. HEAD stands for the checkout."""
        rest, checkout = dict(update.refs), update.checkout
        branches = [branch_of(each.head) for each in checkout or ()]
        tied = {name: rest.pop(name) for name in branches if name in rest and rest[name][1]}
        created = [name for name, (old, _) in update.refs.items() if not old]
        deleted = {name: rest.pop(name) for name in list(rest) if not rest[name][1]}
        in_the_way = {
            name: deleted.pop(name) for name in list(deleted) if any(clash(name, x) for x in created)
        }
        failed = self._update_refs(in_the_way, message) | self._update_refs(rest, message)
        if checkout:
            try:
                self._check_out(*checkout, tied, message)
            except (GitError, OSError) as error:
                why = str(error.strerror if isinstance(error, OSError) else error)
                failed |= dict.fromkeys([HEAD, *tied, *deleted.keys() & set(filter(None, branches))], why)
        return failed | self._update_refs({k: v for k, v in deleted.items() if k not in failed}, message)

    def _update_refs(self, refs: Mapping[str, tuple[str, str]], message: str) -> dict[str, str]:
        failed, plain = {}, {}
        for name, (old, new) in refs.items():
            if target := branch_of(new):
                if (done := self.attempt("symbolic-ref", name, target)).returncode:
                    failed[name] = str(failure(done.stderr))
            else:
                plain[name] = old, new
        try:
            if plain:
                self.git("update-ref", "-m", message, "--no-deref", "--stdin", input=_commands(plain))
        except GitError as error:
            if not 1 < len(plain) <= _MAX_SINGLE:
                return failed | dict.fromkeys(plain, str(error))
            for name, values in plain.items():
                failed |= self._update_refs({name: values}, message)
        return failed

    @contextlib.contextmanager
    def _transaction(self, refs: Mapping[str, tuple[str, str]], message: str) -> Iterator[None]:
        """The refs are checked and locked before the block, and changed after it."""
        if not refs:
            yield
            return
        argv, pipe = [*self.command, "update-ref", "-m", message, "--no-deref", "--stdin"], subprocess.PIPE
        with subprocess.Popen(
            argv, cwd=self.work_tree, env=self.env, stdin=pipe, stdout=pipe, stderr=pipe
        ) as git:
            assert git.stdin and git.stdout
            with contextlib.suppress(BrokenPipeError):
                os.write(git.stdin.fileno(), b"start\n%sprepare\n" % _commands(refs))
            if git.stdout.readline() + git.stdout.readline() != b"start: ok\nprepare: ok\n":
                raise failure(git.communicate()[1])
            yield
            _, said = git.communicate(b"commit\n")
            if git.returncode:
                raise failure(said)

    def _check_out(
        self, old: Checkout, new: Checkout, refs: Mapping[str, tuple[str, str]], message: str
    ) -> None:
        """The index changes first, while the branch is locked. So no commit joins a new HEAD to an old index.

        Git gives up at once on a locked index, so the new one is made aside, and the lock lasts microseconds.
        """
        for attempt in range(1, _ATTEMPTS + 1):
            self.tidy()
            try:
                before, replaced = self._draft_index(old, new)
                if self._named != (head := self._head_stamp(), old.head) and self._head() != old.head:
                    raise GitError(CHANGED)
                # A commit changes no entry of the index, so only its branch shows it.
                if replaced and branch_of(old.head) not in refs and self._commit() not in (old.commit, ""):
                    raise GitError(CHANGED)
                with self._transaction(refs, message):
                    if operation_in(self.git_dir) or self._head_stamp() != head:
                        raise GitError(CHANGED)
                    self._swap_index(before, bool(replaced))
                self._replaced = (time.monotonic(), new, replaced) if new.commit != old.commit else None
                break
            except FileExistsError:
                if attempt == _ATTEMPTS:
                    raise GitError(LOCKED) from None
                time.sleep(0.02 * attempt)
            finally:
                self.tidy()
        if new.head == old.head:
            return
        if branch := branch_of(new.head):
            self.git("symbolic-ref", "-m", message, HEAD, branch)
        else:
            _, expected = refs.get(branch_of(old.head) or HEAD, ("", old.commit))  # it may just have moved
            self.git("update-ref", "-m", message, "--no-deref", HEAD, new.head, *filter(None, [expected]))

    def _draft_index(self, old: Checkout, new: Checkout) -> tuple[object, Entries]:
        """Returns the stamp of the index that it began from, and that one's entries which the draft lacks."""
        with contextlib.suppress(FileNotFoundError):
            os.link(self.index, self._draft)  # git replaces an index, and never writes into one
        before = _stamp(self._draft)
        if self._read != (before, old):
            staged = self._differences(old.commit, self._draft)
            if staged is None or {path: entry for path, (_, entry) in staged.items()} != old.staged:
                raise GitError(CHANGED)
        if (found := self._differences(new.commit, self._draft)) is None:
            raise GitError(CHANGED)
        wanted = {path: committed for path, (committed, _) in found.items()} | new.staged
        changes = {
            path: entry for path, entry in wanted.items() if path not in found or found[path][1] != entry
        }
        added = {k: v for k, v in changes.items() if v and not (k in found and found[k][1])}
        marked = self.check_entries(added)
        if changes:
            self._enter(changes, [path for path in changes if path not in found or found[path][1]], marked)
        return before, {path: found[path][1] if path in found else _AS_COMMITTED for path in changes}

    def _enter(self, changes: Entries, replaced: Collection[str], marked: Collection[str]) -> None:
        """Git forgets an entry's flags as it replaces it, and has to look at the file again."""
        skipped = {path for path, entry in changes.items() if entry and self.is_left_out(path)} | {*marked}
        if kept := [path for path in replaced if changes[path]]:
            named = kept if len(kept) <= _MAX_SINGLE else []
            listed = self.git("--literal-pathspecs", "ls-files", "-zt", "--", *named, index=self._draft)
            skipped |= {each[2:] for each in listed.split("\0") if each[:1] == "S" and changes.get(each[2:])}
        nothing = f"0 {'0' * len(self.id_of('tree', b''))}"
        ordered = sorted(changes.items(), key=lambda each: bool(each[1]))
        info = lines((f"{entry or nothing}\t{path}" for path, entry in ordered), "\0")
        self.git("update-index", "-z", "--index-info", input=info, index=self._draft)
        if skipped:
            asked = lines(skipped, "\0")
            self.git("update-index", "-z", "--skip-worktree", "--stdin", input=asked, index=self._draft)
        if len(changes) > _MAX_SINGLE:
            how = ("-q", "--ignore-submodules", "--ignore-missing", "--refresh")
            self.attempt("update-index", *how, index=self._draft)
        elif present := [path for path, entry in changes.items() if entry and path not in skipped]:
            self.attempt("--literal-pathspecs", "add", "--refresh", "--", *present, index=self._draft)

    def _swap_index(self, before: object, is_new: bool) -> None:
        """Raises FileExistsError if git has locked or replaced the index since."""
        lock = f"{self.index}.lock"
        if is_new:
            os.link(self._draft, lock)
        if (not is_new and os.path.lexists(lock)) or _stamp(self.index) != before:
            raise FileExistsError
        if is_new:
            os.rename(lock, self.index)

    def tidy(self) -> None:
        """Remove the draft, and the lock if it is a link to that. A killed writer may have left them."""
        with contextlib.suppress(OSError):
            if os.path.samefile(self._draft, lock := f"{self.index}.lock"):
                os.unlink(lock)
        for name in (self._draft, f"{self._draft}.lock"):
            Path(name).unlink(missing_ok=True)

    def push_stash(self, commit: str, message: str) -> None:
        self.git("update-ref", "--create-reflog", "-m", message.strip() or "stash", STASH, commit)

    def drop_stash(self, commit: str) -> None:
        """Git names a stash by its place in the list, so one that was pushed meanwhile is put back."""
        listed = self.attempt("rev-list", "-g", STASH).stdout.decode().split()
        if commit in listed:
            said = self.git("stash", "drop", f"stash@{{{listed.index(commit)}}}")
            if (dropped := re.search(r"\((\w+)\)$", said)) and dropped[1] != commit:
                self.push_stash(dropped[1], self.git("log", "-1", "--format=%s", dropped[1]))
                raise GitError(CHANGED)


def parse_differences(output: str) -> dict[str, tuple[str, str]] | None:
    """By path, the old entry and the new one, from git's raw format with `-z`. None if some are unmerged."""
    fields, found = output.split("\0"), {}
    for about, path in zip(fields[:-1:2], fields[1::2], strict=True):
        old_mode, new_mode, old, new, status = about[1:].split()
        if status == "U":
            return None
        found[path] = _entry(old_mode, old), _entry(new_mode, new)
    return found


def _entry(mode: str, blob: str) -> str:
    return "" if mode == "000000" else f"{mode} {blob}"


def _commands(refs: Mapping[str, tuple[str, str]]) -> bytes:
    def command(name: str, old: str, new: str) -> str:
        expected = "" if old.startswith(SYMBOLIC) else f" {old}"
        if not new:
            return f"delete {name}{expected}"
        return f"update {name} {new}{expected}" if old else f"create {name} {new}"

    return lines(command(name, old, new) for name, (old, new) in refs.items())


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns
