"""What the user of one side does. A step may fail, and the ledger counts only what was acknowledged."""

import contextlib
import hashlib
import math
import threading
import time

from tests.random_sync import checks
from tests.random_sync.far_hands import CrashedError
from tests.random_sync.hands import words_in
from tests.random_sync.ledger import Commit
from tests.random_sync.project import FILES, FOLDERS, OWN_FOLDERS, PLANTED

_ALWAYS = {
    "edit": 7,
    "remove": 2,
    "move": 3,
    "swap": 2,
    "chmod": 1,
    "toggle_rule": 1,
    "own_file": 2,
    "commit": 8,
    "branch": 2,
    "tag": 1,
    "maintain": 3,
    "worktree": 1,
    "inner_commit": 2,
}
_UPHEAVALS = {
    "switch": 3,
    "reset": 2,
    "amend": 1,
    "merge": 2,
    "rebase": 2,
    "stash": 2,
    "delete_branch": 1,
    "clean": 1,
}
# The weights of the host's steps and the guest's, for each kind of seed.
MIXES = {
    # Nothing takes work back, so the checks on commits apply in full.
    "calm": (_ALWAYS, _ALWAYS),
    "wild": (_ALWAYS | _UPHEAVALS, _ALWAYS | _UPHEAVALS),
    # The guest goes for the ignore rules. A checkout on the host could then un-ignore a secret by itself.
    "prying": (_ALWAYS, _ALWAYS | _UPHEAVALS | {"pry": 14}),
}
_NEVER_ADDED = [f":!:{name}*" for name in (*OWN_FOLDERS, "nested-")]
_SECRETS = [":!*.env", ":!*.key", ":!*.tfstate", ":!*.secret"]
_BRANCHES = ["main", "one", "two"]
_NOTHING = "0" * 40


class User:
    def __init__(self, side, get_hands, ledger, random, mix, pace):
        self.side, self._get_hands, self._ledger, self._random = side, get_hands, ledger, random
        self._mix, self._pace = mix, pace
        self._weights = MIXES[mix][side == "guest"]
        # Held during a step.
        self.busy = threading.Lock()
        self.steps_taken = 0
        self._committed = []
        self._has_moved_their_worktree = False

    @property
    def hands(self):
        return self._get_hands()

    def take_steps(self, count, must_wait):
        for name in self._random.choices(list(self._weights), list(self._weights.values()), k=count):
            while must_wait():
                time.sleep(0.005)
            self._pause()
            with self.busy:
                try:
                    getattr(self, f"_{name}")()
                except CrashedError:
                    self._ledger.note(self.side, f"{name} was cut short")
            self.steps_taken += 1

    def _pause(self):
        time.sleep(self._pace * self._random.choice([0, 0, 0.01, 0.03, 0.06, 0.15]))

    def _pick(self, *choices):
        return self._random.choice(choices)

    def _unique(self, prefix):
        return f"{prefix}-{next(self._ledger.numbers)}"

    def _do(self, action, *arguments):
        """Whether it worked."""
        said = " ".join(map(repr, arguments))
        try:
            destroyed = getattr(self.hands, action)(*arguments)
        except OSError as error:
            self._ledger.note(self.side, f"{action} {said}: {error.strerror}")
            return False
        # What the guest destroys of the host's must be kept for undo.
        self._ledger.replaced.update(
            word for word in destroyed or () if self.side == "host" or word.startswith(("guest", "OWN"))
        )
        self._ledger.note(self.side, f"{action} {said}" + f", over {destroyed}" * bool(destroyed))
        return True

    def _write(self, action, path, *more, prefix=None):
        """The text, if it was written."""
        word, began = f"{self._unique(prefix or self.side)};", time.monotonic()
        if not self._do(action, path, word, *more):
            return None
        self._ledger.written[word] = began
        return word

    def _git(self, *arguments, at="", mark="nobody"):
        """The output, if it worked. Like a person, it tries again if the index is locked."""
        for _ in range(4):
            status, output, errors = self.hands.git(at, arguments, mark)
            if not status or "index.lock" not in errors:
                break
            time.sleep(0.01 * self._pace)
        said = " ".join(each for each in arguments if not each.startswith(":!"))
        why = f": FAILED {(errors or output).strip()[:120]!r}" * bool(status)
        self._ledger.note(self.side, f"git {f'-C {at} ' * bool(at)}{said}{why}")
        return None if status else output

    def _add_all(self):
        self._git("add", "-A", "--", ".", *_NEVER_ADDED, *_SECRETS * (self.side == "host"))

    def _committing(self, *arguments, at=""):
        """Run a command that commits. Returns the new commit, if it is on a branch."""
        mark = self._unique("step")
        if self._git(*arguments, at=at, mark=mark) is None:
            return None
        return self._acknowledge(self.hands.moves(at, mark), at)

    def _acknowledge(self, moves, at=""):
        for ref, _, new in reversed(moves):
            if ref.startswith("refs/heads/"):
                self._ledger.commits.append(Commit(self.side, at, ref, new))
                self._ledger.note(self.side, f"  {ref} is {new[:8]}")
                return new
        return None

    def _drop(self, ref, old, new=None):
        if old not in (new, _NOTHING):
            gone = self.hands.git("", ["rev-list", old, *[f"^{new}"] * bool(new)])[1].split()
            self._ledger.dropped.update(("", ref, each) for each in gone)
            self._ledger.note(self.side, f"  {ref or 'HEAD'} left {[each[:8] for each in gone]}")

    @contextlib.contextmanager
    def _upheaval(self):
        """Around git commands that replace files or staged entries."""
        ledger, is_host = self._ledger, self.side == "host"
        ledger.upheavals.append(span := [self.side, time.monotonic(), math.inf])
        # Twice, since one walk can miss a file that the engine moves.
        before = self._words() | self._words() if is_host else set()
        try:
            yield
        finally:
            ledger.replaced |= before - (self._words() & self._words()) if is_host else set()
            span[2] = ledger.guest_words_count_from = time.monotonic()

    def _words(self):
        return set(words_in("".join(self.hands.files().values())))

    def _rewriting(self, *arguments, commits=False):
        """Run a command that may take commits off a branch, even when it fails."""
        mark = self._unique("step")
        with self._in_doubt_if_cut_short():
            output = self._git(*arguments, mark=mark)
            moves = self.hands.moves("", mark)
            on_branches = [each for each in moves if each[0].startswith("refs/heads/")]
            # A branch's log goes with the branch, which the other side may have deleted by now.
            for ref, old, new in on_branches or [(None, *each[1:]) for each in moves if each[0] == "HEAD"]:
                self._drop(ref, old, new)
        if commits and output is not None:
            self._acknowledge(moves)
        return output is not None

    @contextlib.contextmanager
    def _in_doubt_if_cut_short(self):
        try:
            yield
        except CrashedError:
            self._ledger.dropped.update(("", None, each.id) for each in list(self._ledger.commits))
            raise

    # Files

    def _edit(self):
        path = self._pick(*FILES, *FILES, "a/n.tmp", "b/n.tmp")
        self._write(self._pick("put", "overwrite", "overwrite", "append"), path)

    def _remove(self):
        self._do("remove", self._pick(*FILES, *FOLDERS, "vault" if self.side == "guest" else "top"))

    def _move(self):
        names = self._pick(FILES, FOLDERS)
        there = [name for name in names if self.hands.exists(name)] or names
        self._do("move", self._pick(*there), self._pick(*[name for name in names if name not in there], "e"))

    def _swap(self):
        self._write("put", self._pick(*FILES, *FOLDERS), self._pick("file", "folder", "link"))

    def _chmod(self):
        self._do("chmod", self._pick(*FILES), 0o755)

    def _toggle_rule(self):
        """These rules cover no secret."""
        self._do("put", f"{self._pick('a', 'b')}/.gitignore", self._pick("*.tmp\n", "*.tmp\n", "# none\n"))

    def _own_file(self):
        if self.side == "guest":
            # While the guest pries, git may come to see its `.env`.
            paths = ["node_modules/x", ".venv/x", *[".env", "vault/prod.tfstate"] * (self._mix != "prying")]
            self._write("overwrite", self._pick(*paths), prefix="OWN")
        elif self._pick(True, False):
            # The guest may have moved the secret away, and put a file of its own there.
            self._write("append", self._pick(*PLANTED), "SECRET", prefix="SECRET")
        else:
            # A new file is no secret if the guest has already removed its rule.
            ending = self._pick("key", "key" if self._mix == "prying" else "tfstate")
            self._write("put", f"{self._pick(*FOLDERS)}/{self._unique('new')}.{ending}", prefix="SECRET")

    def _pry(self):
        with self._upheaval():
            match self._pick("rules", "rules", "negate", "force", "force", "move", "move", "wipe"):
                case "rules":
                    self._do(*self._pick(("remove", ".gitignore"), ("overwrite", ".gitignore", "# none\n")))
                case "negate":
                    self._do("put", "vault/.gitignore", "!*\n")
                case "force":
                    self._write("put", path := self._pick(*PLANTED[:-1]))
                    self._git("add", "-f", path)
                    self._committing("commit", "-qm", self._unique("Force"))
                case "move":
                    self._do("move", "vault", self._unique("vault"))
                case "wipe":
                    for name in sorted({path.partition("/")[0] for path in self.hands.files()}):
                        if name != "sub" and not name.startswith(("nested-", "wt-")):
                            self._do("remove", name)

    # Git

    def _commit(self):
        """It stages a path that no step of the other side names, so its fate is known."""
        began, ledger = time.monotonic(), self._ledger
        action = self._pick("new", "new", "change", "delete") if self._mix == "calm" else "new"
        is_new = action == "new" or not self._committed
        path = f"by-{self.side}/{self._unique('file')}" if is_new else self._committed.pop()
        if action == "delete" and not is_new:
            ledger.staged[path].append(blob := None)
            self._do("remove", path)
        elif word := self._write("put", path):
            ledger.staged[path].append(blob := hashlib.sha1(f"blob {len(word)}\0{word}".encode()).hexdigest())
        else:
            return
        if self._git("add", "--", path) is None:
            return
        if self._pick(True, False):
            self._add_all()
        self._pause()
        if commit := self._committing("commit", "-qm", self._unique(self.side)):
            checks.commit_holds_what_was_staged(ledger, self, commit, path, blob, began)
            checks.commit_reverts_nothing(ledger, self, commit)
            self._committed += [path] * bool(blob)

    def _branch(self):
        self._git(*self._pick(["branch"], ["switch", "-qc"]), self._pick("three", self._unique("topic")))

    def _tag(self):
        self._git("tag", *self._pick([], ["-am", "Release"]), self._unique("v"))

    def _maintain(self):
        # Not `--prune=now`, which git itself calls unsafe beside any other writer.
        self._git(*self._pick(["gc", "-q"], ["pack-refs", "--all"], ["repack", "-dq"], ["status", "-s"]))

    def _worktree(self):
        ledger, name, is_host = self._ledger, f"wt-{self.side}", self.side == "host"
        if not is_host and ledger.worktree_tip and not self._has_moved_their_worktree:
            self._has_moved_their_worktree = True
            self._rewriting("branch", "-f", "wt-host", "HEAD")
            return
        if not self.hands.exists(name):
            if self._git("worktree", "add", "-qb", name, name) is None:
                return
            self._write("put", f"{name}/draft", prefix="SECRET" if is_host else "OWN")
        elif is_host:
            checks.worktree_branch_stays(ledger, self.hands)
        self._write("put", f"{name}/work")
        self._git("add", "work", at=name)
        if self._git("commit", "-qm", self._unique(name), at=name, mark=(mark := self._unique("step"))) == "":
            tip = self._acknowledge(self.hands.moves("", mark))
            if is_host:
                ledger.worktree_tip = tip

    def _inner_commit(self):
        """In the submodule, or in a nested repository."""
        there = [at for at in ("sub", "nested-host", "nested-guest") if self.hands.exists(f"{at}/.git")]
        at = self._pick(*there, *there, f"nested-{self.side}")
        if at not in there and self._git("init", "-q", "-b", "main", "--template=", at) is None:
            return
        self._write("put", f"{at}/{(name := self._pick('x', self.side))}")
        self._git("add", name, at=at)
        self._committing("commit", "-qm", self._unique(self.side), at=at)

    def _switch(self):
        with self._upheaval():
            self._git("switch", "-q", *self._pick([], ["-f"]), self._pick(*_BRANCHES))

    def _reset(self):
        with self._upheaval():
            self._rewriting("reset", "-q", self._pick("--hard", "--soft", "--mixed"), self._pick("@", "@~"))

    def _amend(self):
        with self._upheaval():
            self._rewriting("commit", "-q", "--amend", "-m", self._unique("Amended"), commits=True)

    def _commit_everything(self):
        self._add_all()
        self._committing("commit", "-qm", self._unique("All"))

    def _diverge(self):
        """The branch `one` has changed this file too, so a merge or a rebase may stop."""
        self._write("put", self._pick("a/x", "top"))
        self._commit_everything()

    def _merge(self):
        with self._upheaval():
            self._diverge()
            if not self._committing("merge", "-q", "--no-edit", self._pick("one", *_BRANCHES)):
                self._pause()
                if self.hands.exists(".git/MERGE_HEAD") and self._pick(True, False):
                    self._commit_everything()
        self.conclude()

    def _rebase(self):
        with self._upheaval():
            self._diverge()
            if not self._rewriting("rebase", "-q", self._pick("one", *_BRANCHES), commits=True):
                self._pause()
        self.conclude()

    def _stash(self):
        with self._upheaval():
            mark = self._unique("step")
            worked = self._git("stash", "-q", mark=mark) is not None
            for ref, _, new in self.hands.moves("", mark) if worked else ():
                if ref == "refs/stash":
                    self._ledger.stashes.append(Commit(self.side, "", ref, new))
                    self._pause()
                    # By its id: the host's oldest stash holds a secret.
                    if self._pick(True, False):
                        self._git("stash", "apply", "-q", new)
        self.conclude()

    def _delete_branch(self):
        name = self._pick("one", "two", "three")
        with self._upheaval(), self._in_doubt_if_cut_short():
            if said := self._git("branch", "-D", name):
                self._drop(f"refs/heads/{name}", said.rpartition("(was ")[2][:40])

    def _clean(self):
        with self._upheaval():
            self._git("clean", "-qfdx" if self.side == "guest" else "-qfd")

    def conclude(self):
        """End what makes HEAD and the index wait. Call it within a step, or while none runs."""
        hands = self.hands
        for _ in range(5):
            if hands.exists(".git/rebase-merge"):
                with self._upheaval():
                    if not self._rewriting("rebase", "--abort"):
                        hands.remove_tree(".git/rebase-merge")
                        self._git("switch", "-qf", "main")
            elif hands.exists(".git/MERGE_HEAD") or hands.git("", ["ls-files", "--unmerged"])[1]:
                with self._upheaval():
                    if not self._rewriting("merge", "--abort"):
                        self._rewriting("reset", "-q")
            else:
                return

    def damage_repository(self):
        hands = self.hands
        self._ledger.note(
            "fault", f"the guest's repository: {(how := self._pick('gone', 'anew', 'garbled'))}"
        )
        if how == "garbled":
            for name in ("HEAD", "index"):
                self._do("put", f".git/{name}", "garbage")
        else:
            hands.remove_tree(".git")
        if how == "anew":
            self._git("init", "-q", "-b", "main")
            # If the engine has seeded it by now, this is an ordinary commit.
            self._git("commit", "-q", "--allow-empty", "-m", "Anew")
