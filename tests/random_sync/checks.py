"""The promises of a sync. They look only at the two folders, the ledger, and what undo can bring back."""

import collections
import contextlib
import fnmatch
import time
from typing import NamedTuple

from tests.random_sync import project
from tests.random_sync.hands import words_in

_COPY = ".sbx-conflict-"


class Repository(NamedTuple):
    # With HEAD, as the branch that it names or as its value.
    refs: dict[str, str]
    index: dict[str, str]


class View(NamedTuple):
    files: dict[str, str]
    repositories: dict[str, Repository]


def view(hands):
    found = {}
    for at in project.REPOSITORIES:
        if hands.exists(f"{at}/.git"):
            listing = ["for-each-ref", "--format=%(HEAD)%(refname) %(objectname)", "refs/heads", "refs/tags"]
            lines = hands.git(at, listing)[1].splitlines()
            refs = dict(line[1:].split() for line in lines)
            if current := [line[1:].split()[0] for line in lines if line[0] == "*"]:
                refs["HEAD"] = current[0]
            elif refs:
                refs["HEAD"] = hands.git(at, ["rev-parse", "-q", "--verify", "HEAD"])[1].strip()
            entries = (each.split("\t") for each in _names(hands.git(at, ["ls-files", "-sz"])[1]))
            found[at] = Repository(refs, {path: about for about, path in entries})
    return View(hands.files(), found)


def _names(output):
    return output.encode("latin-1").decode(errors="replace").split("\0")[:-1]


def _words(texts):
    return {word for text in texts for word in words_in(text)}


# While the steps run


def host_is_sound(ledger, host, frozen=contextlib.nullcontext):
    """fsck misreads a repository that changes under it, so the engine is frozen and a complaint must last."""
    with frozen():
        for at in filter(lambda at: not at or host.exists(f"{at}/.git"), project.REPOSITORIES):
            for _ in range(3):
                status, output, errors = host.git(at, ["fsck", "--no-dangling", "--no-progress"])
                if not status:
                    break
                time.sleep(0.05)
            else:
                ledger.fail("fsck", f"{at or '.'}: {(errors + output)[:300]!r}")


def no_secret_crossed(ledger, guest, also):
    for word, place in guest.secrets(also).items():
        ledger.fail("secret", f"{word} is in the guest, in {place}")


def commit_holds_what_was_staged(ledger, user, commit, path, blob, since):
    # The index is as if shared, so a reset on the other side may rightly have unstaged it.
    if not any(side != user.side and end > since for side, _, end in list(ledger.upheavals)):
        status, output, _ = user.hands.git("", ["ls-tree", "--object-only", commit, path])
        if not status and (found := output.strip() or None) != blob:
            ledger.fail("staged", f"the {user.side} staged {path} as {blob}, and {commit[:8]} has {found}")


def commit_reverts_nothing(ledger, user, commit):
    if not ledger.upheavals:
        changes = user.hands.git("", ["diff-tree", "-r", "--no-commit-id", commit, "by-host", "by-guest"])[1]
        for line in changes.splitlines():
            about, path = line.split("\t")
            old, new = (blob if blob.strip("0") else None for blob in about.split()[2:4])
            history = list(ledger.staged.get(path, ()))
            if old in history:
                is_revert = new in history[: history.index(old)] if new else None not in history
                if old and is_revert and not ledger.upheavals:
                    ledger.fail("revert", f"the {user.side}'s {commit[:8]} takes back {path}")


def worktree_branch_stays(ledger, host):
    if ledger.worktree_tip:
        found = host.git("", ["rev-parse", "-q", "--verify", "refs/heads/wt-host"])[1].strip()
        if found != ledger.worktree_tip:
            ledger.fail("worktree", f"wt-host went from {ledger.worktree_tip[:8]} to {found[:8]!r}")


class _History:
    """What the host's refs reach."""

    def __init__(self, host):
        self._host, self._found = host, {}

    def has(self, commit, where):
        if (key := (commit.repository, where)) not in self._found:
            self._found[key] = self._host.git(key[0], ["rev-list", *where.split(), "--"])[1].split()
        return commit.id in self._found[key]


def forfeit_what_only_the_guest_has(ledger, host):
    history = _History(host)
    for each in [*ledger.commits, *ledger.stashes]:
        where = "-g refs/stash" if each.ref == "refs/stash" else "--branches"
        if each.side == "guest" and not history.has(each, where):
            ledger.forfeited.add(each.id)
    ledger.guest_words_count_from = time.monotonic()


# At the end


def commits_stay(ledger, host):
    history = _History(host)
    for each in ledger.commits:
        left = {ref for at, ref, commit in ledger.dropped if (at, commit) == (each.repository, each.id)}
        name = f"{each.id[:8]} of {each.repository or '.'}"
        if each.side == "host":
            if not left & {None, each.ref} and not history.has(each, each.ref):
                ledger.fail("host-commit", f"{name} is not on {each.ref}")
        elif not left and each.id not in ledger.forfeited and not history.has(each, "--branches"):
            ledger.fail("guest-commit", f"{name} is on no branch of the host")
    for each in ledger.stashes:
        if each.id not in ledger.forfeited and not history.has(each, "-g refs/stash"):
            ledger.fail("stash", f"the {each.side}'s {each.id[:8]} is not among the host's stashes")


def contents_stay(ledger, host, guest, kept):
    on_host, in_guest = _words(host.files.values()), _words(guest.files.values())
    undoable = _words(content.decode("latin-1") for content in kept)
    for word in sorted(ledger.written.keys() - ledger.replaced - on_host):
        if word.startswith("SECRET"):
            ledger.fail("own-file", f"the host's {word} was deleted or overwritten")
        elif word.startswith("host") and word not in undoable:
            ledger.fail("host-content", f"{word} is gone, and undo cannot bring it back")
        elif word not in in_guest | undoable and ledger.written[word] > ledger.guest_words_count_from:
            ledger.fail("guest-content", f"{word} is on neither side")
    # A crash can make an ordinary folder of the guest's worktree.
    loose = {path: text for path, text in host.files.items() if ledger.had_fault and "wt-guest/" in path}
    for word in sorted(on_host - _words(loose.values())):
        if word.startswith("OWN"):
            ledger.fail("own-file", f"the guest's {word} is on the host")


def no_lock_is_left(ledger, host):
    """Call it when the engine has ended."""
    for path in host.locks():
        ledger.fail("lock", f"{path} is left on the host")


def at_rest(ledger, earlier, later):
    for side, one, other in zip(("host", "guest"), earlier, later, strict=True):
        if changed := _differing(one.files, other.files) + _differing(one.repositories, other.repositories):
            ledger.fail("rest", f"the {side} still changes: {changed}")


def _differing(one, other):
    return sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key))


def _named(path, globs):
    return any(fnmatch.fnmatch(path.rpartition("/")[2], glob) for glob in globs)


def _is_held_back(path, waiting):
    """The host ignored it until the guest did something, and the user is told."""
    return _named(path, project.EVER_IGNORED) and any(f"{path}/".startswith(f"{each}/") for each in waiting)


def _is_own(path, repository, host):
    """The host's file of that name is a secret, so what the guest stages there stays with it."""
    return path not in repository.index and "SECRET" in host.files.get(path, "")


def files_agree(ledger, host_hands, host, guest, waiting):
    differing = _differing(host.files, guest.files)
    differing = [path for path in differing if not set(path.split("/")) & set(project.OWN_FOLDERS)]
    tracked = host.repositories[""].index if "" in host.repositories else {}
    for path in differing:
        if _is_held_back(path, waiting) or "would no longer ignore" in waiting.get(path, ""):
            continue
        if ledger.had_fault and path.startswith("vault-") and "hidden before" in waiting.get(path, ""):
            continue  # the guest un-ignored and moved it, and a crash lost the record that it had crossed
        if path not in tracked and (
            _named(path, project.SECRET_NAMES) or not host_hands.git("", ["check-ignore", "-q", path])[0]
        ):
            continue
        ledger.fail("files-agree", f"{path}: {host.files.get(path)!r} and {guest.files.get(path)!r}")


def repositories_agree(ledger, guest_hands, host, guest, waiting):
    for at in sorted(host.repositories.keys() | guest.repositories.keys()):
        ours, theirs = (side.repositories.get(at, Repository({}, {})) for side in (host, guest))
        name = at or "."
        if at and not guest_hands.exists(at) and not any(each.startswith(f"{at}/") for each in host.files):
            continue  # the guest has deleted the folder, and only the host's repository is left of it
        if not at and any("git would track your own" in why for why in waiting.values()):
            continue  # the guest has committed a file at the path of a secret, and the user is told
        for ref in _differing(ours.refs, theirs.refs):
            if ref == "refs/heads/wt-guest" and ref in waiting:
                continue  # a worktree has it checked out
            ledger.fail("refs-agree", f"{ref} of {name}: {ours.refs.get(ref)} and {theirs.refs.get(ref)}")
        # A crash can leave a repository that never had a commit, and that nothing can seed again.
        if ours.refs or theirs.refs:
            differing = _differing(ours.index, theirs.index)
            if paths := [path for path in differing if not _is_own(path, ours, host)]:
                ledger.fail("index-agrees", f"{name}: {paths}")
        if theirs.refs:
            objects = guest_hands.git(at, ["rev-list", "--objects", "--no-object-names", "--branches"])
            read = guest_hands.git(at, ["cat-file", "--batch-check"], "nobody", objects[1])
            if objects[0] or read[0] or " missing" in read[1]:
                ledger.fail("guest-objects", f"{name}: {(objects[2] + read[2])[:200]!r}")


def one_copy_for_each_conflict(ledger, host):
    """Each write is unique, so equal copies stem from one conflict, unless git wrote a version again."""
    named = [
        *host.files.items(),
        *((f"{at}:{ref}", tip) for at, each in host.repositories.items() for ref, tip in each.refs.items()),
    ]
    copies = collections.Counter(
        (name.rpartition(_COPY)[0], value)
        for name, value in named
        if _COPY in name.rpartition("/")[2] and (":refs/" in name or words_in(value))
    )
    for (name, value), count in copies.items():
        if count > 1 + len(ledger.upheavals):
            ledger.fail("copies", f"{count} copies of {name} hold {value!r}")
        elif name.startswith("by-") and not ledger.upheavals and not ledger.had_fault:
            ledger.fail("copies", f"{name} has a copy, though only one side wrote it")
