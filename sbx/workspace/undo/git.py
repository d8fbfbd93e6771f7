"""Taking back changes to refs, HEAD, staged entries, stashes and whole repositories."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable

from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.tree import git_values, nofollow, versions
from sbx.tree.git_values import BRANCHES, HEAD, SHARED, STASH, Checkout, Entries, GitError, State, Update
from sbx.tree.repository import Repository
from sbx.tree.versions import HeldError
from sbx.workspace import git, own_files
from sbx.workspace.journal import AS_COMMITTED
from sbx.workspace.own_files import OwnFiles
from sbx.workspace.secret_files import named_like_a_secret
from sbx.workspace.trees import ConflictError
from sbx.workspace.undo.delta import REPOSITORY, Chain, Delta, GitChains, Move, follow, git_path, net, rewind
from sbx.workspace.undo.files import MAX_MERGED, Undo, merge_texts
from sbx.workspace.writer import open_repository

_ELSEWHERE = "another worktree has it checked out"
_GONE = "git no longer has what it pointed to"
_REMAINS = "what you staged may still hold the turn's change; `git diff --cached` shows it"


def require_idle(project: str, delta: Delta) -> None:
    """Changing the files first could keep git from aborting the merge or rebase."""
    for place, chains in delta.git.items():
        if any(map(net, chains.values())) and (repository := open_repository(project, place)):
            with contextlib.suppress(GitError):
                if busy := repository.read().busy:
                    raise SbxError(
                        f"nothing was taken back, since {busy} in {one_line(repository.work_tree)}",
                        "finish or abort that first, or name the files to take back",
                    )


def take_back(undo: Undo, delta: Delta) -> None:
    for place, chains in sorted(delta.git.items()):
        if any(map(net, chains.values())):
            try:
                _RepositoryUndo(undo, place, chains).run()
            except (GitError, HeldError, OSError, SbxError) as error:
                why = error.strerror if isinstance(error, OSError) else None
                undo.failed[git_path(place, *REPOSITORY)] = why or str(error)


class _RepositoryUndo:
    def __init__(self, undo: Undo, place: str, chains: GitChains) -> None:
        self._undo, self._writer = undo, undo.writer
        self._place, self._chains = place, chains
        self._has_unpacked = False

    def _of(self, kind: str) -> dict[str, Chain]:
        return {name: chain for (each, name), chain in self._chains.items() if each == kind}

    def _keep(self, kind: str, name: str, why: str) -> None:
        self._undo.kept[git_path(self._place, kind, name)] = why

    def run(self) -> None:
        if not self._repository_remains():
            return
        if not (repository := open_repository(self._writer.folder.top, self._place)):
            self._keep(*REPOSITORY, "the repository is gone")
            return
        if (state := repository.read()).busy:
            raise GitError(state.busy)
        refs = self._refs(repository, state)
        before = git_values.checkout_of(state)
        after = Checkout(refs[HEAD], git_values.commit_of(refs), self._staged(repository, state))
        changed = {name: (state.refs.get(name, ""), value) for name, value in refs.items() if name != HEAD}
        update = Update(
            {name: pair for name, pair in changed.items() if pair[0] != pair[1]},
            (before, after) if before != after else None,
        )
        repository.check_entries = functools.partial(self._hold_back, repository)
        for name, why in self._writer.update(repository, update, refs.values()).items():
            self._undo.failed[git_path(self._place, "ref", name)] = why
        self._stashes(repository, state, list(refs.values()))

    def _hold_back(self, repository: Repository, added: Entries) -> list[str]:
        """Git is to track these again. What the user wrote into one while it was ignored must not cross."""
        found = ((name, nofollow.read(f"{repository.work_tree}/{name}", 64 << 20)) for name in added)
        if edited := [k for k, v in found if v and repository.id_of("blob", v) != added[k][7:]]:
            how = ("check-ignore", "-z", "--no-index", "--stdin")
            own = git.split(repository.attempt(*how, input=git.joined(edited)).stdout)
            own += (each for each in edited if named_like_a_secret(os.path.basename(each)))
            with OwnFiles.edit(own_files.place(self._writer.folder.top)) as stored:
                stored.planted.update(os.path.join(self._place, each) for each in own)
        skipped = OwnFiles.load_or_new(own_files.place(self._writer.folder.top)).skipped
        return [name for name in added if os.path.join(self._place, name) in skipped]

    def _stashes(self, repository: Repository, state: State, staying: list[str]) -> None:
        is_empty = not state.stashes
        for commit, chain in self._of("stash").items():
            if not (steps := net(chain)) or bool(message := steps[0][0]) == (commit in state.stashes):
                continue
            if not message:
                self._writer.drop_stash(repository, commit, state.stashes[commit], staying)
            elif self._has(repository, [commit]):
                if is_empty:
                    # An expired reflog leaves the ref, and git logs no change to the same value.
                    repository.attempt("update-ref", "-d", STASH, commit)
                self._writer.push_stash(repository, commit, message)
                is_empty = False
            else:
                self._keep("stash", commit, _GONE)

    def _repository_remains(self) -> bool:
        """Bring back one that was removed, and remove one that was made and holds nobody else's work."""
        if not (chain := self._chains.get(REPOSITORY)):
            return True
        kept, is_made = chain[0][0], bool(chain[-1][1])
        if self._writer.folder.stat(git_path(self._place, *REPOSITORY)):
            if not is_made and kept:
                self._keep(*REPOSITORY, "there is a repository again")
                return False
            if not self._is_as_left():
                self._keep(*REPOSITORY, "it holds later work")
                return False
            self._writer.remove_repository(self._place)
        if kept:
            self._writer.restore_repository(self._place, kept)
        return bool(kept)

    def _is_as_left(self) -> bool:
        if not (repository := open_repository(self._writer.folder.top, self._place)):
            return True
        try:
            state, refs = repository.read(), self._of("ref")
        except GitError:
            return True
        return not (
            state.elsewhere
            or state.stashes.keys() - self._of("stash").keys()
            or state.staged.keys() - self._of("staged").keys()
            or any(
                all(value != new for _, new in refs.get(name, ()))
                for name, value in state.refs.items()
                if name.startswith(SHARED)
            )
        )

    def _refs(self, repository: Repository, state: State) -> dict[str, str]:
        """The values of all refs after the undo."""
        refs, moved_on = dict(state.refs), set()
        for name, chain in self._of("ref").items():
            current = state.refs.get(name, "")
            wanted, is_whole = rewind(chain, current)
            if not is_whole:
                moved_on.add(name)
                left = git_values.ids_in(new for _, new in net(chain))
                is_built_on = any(repository.is_ancestor(each, wanted) for each in left if wanted)
                why = "later commits build on it" if is_built_on else "it has changed since"
                self._keep("ref", name, why)
            if wanted == current:
                continue
            if name in state.elsewhere or (name == HEAD and git_values.branch_of(wanted) in state.elsewhere):
                self._keep("ref", name, _ELSEWHERE)
            elif not self._has(repository, git_values.ids_in([wanted])):
                self._keep("ref", name, _GONE)
            else:
                refs[name] = wanted
                self._undo.merged += [] if is_whole else [git_path(self._place, "ref", name)]
        branch = git_values.branch_of(state.refs[HEAD])
        has_branches = any(value for name, value in refs.items() if name.startswith(BRANCHES))
        if refs[HEAD] != state.refs[HEAD]:
            if branch in moved_on:
                self._keep("ref", HEAD, "its branch has later commits")
                refs[HEAD] = state.refs[HEAD]
            elif has_branches and not git_values.commit_of(refs):
                self._keep("ref", HEAD, "its old branch is gone")
                refs[HEAD] = state.refs[HEAD]
        if branch and branch in state.refs and has_branches and not git_values.commit_of(refs):
            self._keep("ref", branch, "it is checked out")
            refs[branch] = state.refs[branch]
        return refs

    def _staged(self, repository: Repository, state: State) -> dict[str, str]:
        """Where a commit stays, what it took from the index is not staged again."""
        names = (HEAD, git_values.branch_of(state.refs[HEAD]) or HEAD)
        commit_stays = any(git_path(self._place, "ref", each) in self._undo.kept for each in names)
        wanted = {
            path: rewind(chain, state.staged.get(path, AS_COMMITTED))[0]
            for path, chain in self._of("staged").items()
            if path in state.staged or not commit_stays
        }
        if not self._has(repository, git_values.blobs_in(set(wanted.values()) - {AS_COMMITTED})):
            self._keep("staged", "", _GONE)
            return state.staged
        return {path: entry for path, entry in (state.staged | wanted).items() if entry != AS_COMMITTED}

    def _has(self, repository: Repository, ids: Iterable[str]) -> bool:
        """What `git gc` has dropped comes back from the journal's packs."""
        if not (ids := list(ids)) or repository.is_whole(ids, (), "--not", "--all"):
            return True
        if self._has_unpacked:
            return False
        self._has_unpacked = True
        contents = self._undo.contents
        entries = sorted(each for log in contents.logs for each in log.entries if each.kind != "file")
        moves = [Move(each.old, each.new) for each in entries if each.kind == "move"]
        for entry in entries:
            if entry.kind == "objects" and self._place in (entry.path, follow(entry.path, moves)):
                with (
                    contextlib.suppress(HeldError),
                    contents.opened("", entry.old) as item,
                    tempfile.TemporaryFile(dir=self._writer.folder.spool) as pack,
                ):
                    pack.writelines(item.chunks())
                    pack.flush()
                    repository.unpack(pack)
        return repository.is_whole(ids, (), "--not", "--all")


def take_back_staged(undo: Undo, delta: Delta) -> None:
    """Take a turn's changes out of what the user has staged since, or their next commit would have them.

    Call it after the turn's own staging is taken back, and before its files are.
    """

    @functools.cache
    def repository_of(folder: str) -> str:
        is_top = not folder or undo.writer.folder.stat(f"{folder}/.git")
        return folder if is_top else repository_of(os.path.dirname(folder))

    by_place: dict[str, set[str]] = {}
    for path in delta.files:
        place = repository_of(os.path.dirname(path))
        by_place.setdefault(place, set()).add(path.removeprefix(f"{place}/"))
    for place, names in by_place.items():
        if repository := open_repository(undo.writer.folder.top, place):
            try:
                _unstage(undo, delta, repository, place, names)
            except (GitError, HeldError, OSError) as error:
                undo.failed[git_path(place, "staged", "")] = str(error)


def _unstage(undo: Undo, delta: Delta, repository: Repository, place: str, names: set[str]) -> None:
    state = repository.read()
    before, staged = git_values.checkout_of(state), dict(state.staged)
    for name in names & staged.keys():
        own, path = delta.git.get(place, {}).get(("staged", name), ()), os.path.join(place, name)
        if any(old == staged[name] for old, _ in own) or staged[name][:2] not in ("", "10"):
            continue
        try:
            entry = _without(undo, repository, path, staged[name], delta.files[path])
        except ConflictError:
            undo.kept[f"{git_path(place, 'staged', '')} for {name}"] = _REMAINS
            continue
        if entry != staged[name]:
            staged[name] = entry
            if entry == _committed(repository, before.commit, name):
                del staged[name]
    if staged != state.staged:
        update = Update({}, (before, before._replace(staged=staged)))
        for why in undo.writer.update(repository, update, state.refs.values()).values():
            raise GitError(why)


def _committed(repository: Repository, commit: str, name: str) -> str:
    with contextlib.suppress(GitError, ValueError):
        listed = repository.git("--literal-pathspecs", "ls-tree", "-z", commit, "--", name)
        mode, _, blob = listed.partition("\t")[0].split()
        return f"{mode} {blob}"
    return ""


def _without(undo: Undo, repository: Repository, path: str, entry: str, chain: Chain) -> str:
    """The entry with each step of the working file taken back in its content. None stands for no file."""

    def content(version: str) -> bytes | None:
        if not version or versions.is_folder(version):
            return None
        if versions.is_link(version) or (found := undo.contents.data(path, version, MAX_MERGED)) is None:
            raise ConflictError
        return found

    mode = entry[:6]
    ours = os.fsencode(repository.git("cat-file", "blob", entry[7:])) if entry else None
    for old, new in reversed(net(chain)):
        theirs, base = content(old), content(new)
        if ours == base:
            is_executable = theirs is not None and versions.mode_of(old) & 0o100
            ours, mode = theirs, "100755" if is_executable else "100644"
        elif base is not None and ours != theirs:
            ours = merge_texts([ours, base, theirs], undo.writer.folder.spool)
            if ours is None:
                raise ConflictError
    if ours is None:
        return ""
    blob = repository.git("hash-object", "-w", "--no-filters", "--stdin", input=ours)
    return f"{mode} {blob.strip()}"
