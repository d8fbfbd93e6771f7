"""The workspace's part in making, forking, describing and removing a sandbox."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sbx.audit.log import note
from sbx.base import events
from sbx.base.errors import CannotSyncError, ConfirmationNeededError, NotFoundError, SbxError, UsageError
from sbx.base.text import one_line, some
from sbx.config.settings import load_settings
from sbx.sandbox import client, remotes, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Booted
from sbx.sandbox.step import Change, Step
from sbx.tree.git_values import STASH
from sbx.tree.nofollow import is_utf8
from sbx.vm.calls import has_programs, start_machine, stop_machine
from sbx.vm.status import state_of
from sbx.workspace import access, clone, git, mounts
from sbx.workspace.record import Workspace, branch_of, shared_folders
from sbx.workspace.secret_files import SecretFilter, normal_glob
from sbx.workspace.sync.record import SyncState

# How long a guest may take to report its work when the user did not ask for it.
_TIMEOUT = 300


class WorkspaceStep(Step):
    def check(self, change: Change) -> None:
        """The supervisor checks at each start. This is for one that runs, and comes before any new grant."""
        if not change.new and change.spec.start and change.sandbox.workspace == "mount":
            from sbx.workspace import discovery

            discovery.check_mounted(change.sandbox)

    def apply(self, change: Change) -> None:
        if change.new and change.sandbox.workspace != "none":
            from sbx.workspace import discovery

            record = discovery.discover(change.sandbox)
            record.pristine = record.own_dependencies = True
            if change.sandbox.workspace == "mount":
                record.identity = discovery.identity_at(change.sandbox.project)
            record.store(change.sandbox)
            if tracked := discovery.tracked_but_hidden(change.sandbox, record):
                events.warn(f"--hide cannot hide what is committed of {some(tracked)}: git's history has it")

    def started(self, change: Change) -> None:
        clone.finish(change.sandbox, keep_ignored=change.is_warm)

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        if parent.workspace == "clone":
            from sbx.workspace.clone import seed

            seed.inherit(parent, child)

    def forked(self, child: SandboxRecord) -> None:
        if child.workspace == "clone":
            from sbx.workspace.clone import seed

            seed.rename_branch(child, access.scripts_of(child))

    def removed(self, sandbox: SandboxRecord) -> None:
        access.final_check(sandbox)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        record = Workspace.of(sandbox)
        return {
            "shared": shared_folders(sandbox),
            "branch": record.branch,
            "sync": SyncState.of(sandbox).lines(sandbox.project),
            "disarmed": access.findings(sandbox),
        }

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        branch = Workspace.of(sandbox).branch or branch_of(sandbox)
        guarded = "all of .git is" if sandbox.git == "ro" else "git's hooks and settings are"
        lines = {
            "mount": f"Files: {sandbox.project}, live. Secret files are hidden; {guarded} read-only.",
            "sync": f"Files: {sandbox.project}, synced both ways. What git ignores, and secret files, "
            "stay on their side." + (" Commits stay in the sandbox." if sandbox.git == "ro" else ""),
            "clone": f"Files: a private clone on branch {branch}. `sbx pull` brings it back.",
            "none": "Files: an empty /workspace. `sbx cp` moves files in and out.",
        }
        own = [path.removeprefix(f"{sandbox.project}/") for path in Booted.of(sandbox).dependencies]
        local = [f"The guest has its own {some(own)}, apart from yours."] if own else []
        if sandbox.checkout and sandbox.guest_root == sandbox.checkout:
            local.append(f"In the guest, this worktree is at {sandbox.guest_root}.")
        return [lines[sandbox.workspace], *local] + [
            f"Also shared: {each.host} at {each.guest}{', read-only' if each.read_only else ''}"
            for each in sandbox.mounts
        ]


def unsaved_work(sandbox: SandboxRecord) -> str | None:
    """What removing the sandbox would lose, in a few words."""
    if sandbox.created is None:
        return None
    if sandbox.workspace == "sync":
        return unsynced(sandbox)
    if sandbox.workspace != "clone":
        return None
    from sbx.vm import lineage
    from sbx.workspace.clone import pull

    try:
        if clone.is_unfinished(sandbox):
            return None if Workspace.of(sandbox).pristine else "whatever is in its unfinished clone"
        with access.cloned_work(sandbox, _TIMEOUT) as works:
            unsaved = pull.unsaved(works)
        snapshots = lineage.left_behind(sandbox)
    except SbxError as error:
        return f"whatever is in its clone, which cannot be checked ({error.message})"
    parts = [f"{unsaved} (not pulled)"] if unsaved else []
    if snapshots:
        noun = "snapshots" if len(snapshots) > 1 else "snapshot"
        parts.append(f"whatever is only in the {noun} {some(snapshots)}")
    return "; ".join(parts) or None


def unsynced(sandbox: SandboxRecord, *, stashes: bool = True) -> str | None:
    try:
        if SyncState.of(sandbox).armed:
            start_machine(sandbox)
        access.flush(sandbox, rescan=True)
    except SbxError as error:
        return f"whatever was not synced yet, which cannot be checked ({error.message})"
    state = SyncState.of(sandbox)
    if state.problem:
        return f"whatever was not synced ({state.problem})"
    unsaved = [each for each in state.unsaved if stashes or each != STASH]
    parts = [f"{some(unsaved)} (not synced; `sbx inspect` says why)"] if unsaved else []
    parts += [f"the work in the worktree {some(state.worktrees)}"] if state.worktrees else []
    return "; ".join(parts) or None


class ShareStep(Step):
    """What a sandbox shares with the host: the workspace's mode, mounts and hidden files."""

    def check(self, change: Change) -> None:
        sandbox, spec = change.sandbox, change.spec
        if change.new:
            _choose(change)
            _mention_moved(sandbox)
        elif spec.reshare:
            _check_change(change)
        elif differing := _differing_flag(change):
            flag, _, value = differing.partition(" ")
            hint = "make another with -n NAME, or `sbx rm` this one first"
            if flag in ("--mount", "--hide"):
                hint = shlex.join(["sbx", flag[2:], "add", value, "-n", sandbox.name])
            raise SbxError(f'sandbox "{sandbox.name}" was made without {differing}', hint)
        elif change.hide:
            _follow_file(change)

    def apply(self, change: Change) -> None:
        if not (change.new or (change.spec.reshare and _reshare(change))):
            return
        # A checkout of sbx, or a project whose virtual environment has it.
        if folder := next(filter(Path(__file__).resolve().is_relative_to, change.sandbox.writable), None):
            events.warn(
                f"{folder} holds sbx itself, so whatever runs in this sandbox can run code on the host. "
                "Give an agent --clone here"
            )


def _normalised(globs: Iterable[str], sandbox: SandboxRecord) -> list[str]:
    return list(dict.fromkeys(normal_glob(each, sandbox.project, *sandbox.users_folders) for each in globs))


def _wanted(change: Change) -> SandboxRecord:
    """The record with the spec's mounts and globs."""
    sandbox, spec = change.sandbox, change.spec
    kept, globs = list(sandbox.mounts), list(sandbox.hide)
    for text in spec.unmount:
        names = (text.rstrip("/"), os.path.realpath(os.path.expanduser(text)))
        if not (found := [each for each in kept if each.host in names or each.guest in names]):
            raise NotFoundError(f"{text} is not mounted", "`sbx mount ls` lists the mounts")
        kept = [each for each in kept if each not in found]
    for glob in _normalised(spec.unhide, sandbox):
        if glob not in globs:
            raise NotFoundError(f"{glob} is not among the hidden globs", "`sbx hide ls` lists them")
        globs.remove(glob)
    added = list(map(mounts.parse, spec.mount))
    if sandbox.task and sandbox.task.is_check:
        added = [replace(each, read_only=True) for each in added]
    # Adding a mount again changes whether it is read-only.
    kept = [each for each in kept if replace(each, read_only=not each.read_only) not in added]
    globs += _normalised(spec.hide, sandbox)
    return replace(sandbox, mounts=list(dict.fromkeys(kept + added)), hide=list(dict.fromkeys(globs)))


def _follow_file(change: Change) -> None:
    """Hide what sbx.toml adds. No glob is dropped here, or the agent could do so by editing the file."""
    sandbox, spec = change.sandbox, change.spec
    added = [glob for glob in change.hide if _normalised([glob], sandbox)[0] not in sandbox.hide]
    if not added:
        return
    globs = one_line(some(added))
    # To wake it and ask for its programs would hand it those very files.
    if spec.may_interrupt or (state_of(sandbox) != "suspended" and not has_programs(sandbox)):
        events.notice(f'sbx.toml hides {globs}, so "{sandbox.name}" does too from now on.')
        change.spec = replace(spec, hide=[*spec.hide, *added], reshare=True)
    elif spec.start:  # `trust` goes on with the rest of the file, and warns
        raise SbxError(
            f'sbx.toml hides {globs}, which "{sandbox.name}" can do only after a restart',
            f"`sbx stop {sandbox.name}` ends its programs; then try again",
        )


def _check_change(change: Change) -> None:
    sandbox, wanted = change.sandbox, _wanted(change)
    if added := [each.host for each in wanted.mounts if each not in sandbox.mounts]:
        _check_places(wanted, added, added)
    must_ask = wanted != sandbox and state_of(sandbox) != "stopped" and not change.spec.may_interrupt
    must_sleep = state_of(sandbox) == "suspended" and sandbox.workspace == "sync" and change.spec.hide
    if must_ask and (must_sleep or has_programs(sandbox)):
        raise ConfirmationNeededError(f'Restart "{sandbox.name}"? Its running programs will end.')


def _reshare(change: Change) -> bool:
    sandbox, wanted, state = change.sandbox, _wanted(change), state_of(change.sandbox)
    if wanted == sandbox:
        return False
    if state != "stopped":
        events.notice(f'Restarting "{sandbox.name}". Its disk, with any login and history, is kept.')
    change.needs_start = state != "stopped"
    note(sandbox, "lifecycle", event="reshare", mounts=list(map(str, wanted.mounts)), hide=wanted.hide)
    stop_machine(sandbox)
    with store.editing(sandbox) as change.sandbox:
        change.sandbox.mounts, change.sandbox.hide = wanted.mounts, wanted.hide
        change.sandbox.reshared += 1
    if state_of(sandbox) != "stopped":  # another command started it meanwhile, with the old shares
        stop_machine(sandbox)
    if set(wanted.hide) - set(sandbox.hide):
        events.notice("What the guest has read already may still be on its disk, and in its snapshots.")
    return True


def _check_places(sandbox: SandboxRecord, shared: list[str], by_name: list[str]) -> None:
    """`by_name` are those of the `shared` paths in which files are protected by their names."""
    for path in shared:
        if not is_utf8(path):
            raise UsageError(f"the name of {path!r} is not UTF-8", "rename it")
        mounts.check_shareable(path)
    for folder in by_name:
        mounts.check_case(folder)
    # A mount may stand in for the empty workspace.
    workspace = [] if sandbox.workspace == "none" else [sandbox.guest_root]
    mounts.check_guest_paths([each.guest for each in sandbox.mounts] + workspace)


def _takes_checkouts_path(change: Change) -> bool:
    """A set-up's files hold absolute paths, so it suits a worktree only at the main checkout's path.

    With no set-up to share, the user's own worktree keeps its path. So does a mount, whose `.git` needs that.
    """
    sandbox, spec, defaults = change.sandbox, change.spec, change.defaults
    has_set_up = spec.from_ or spec.devcontainer or (defaults and (defaults.packages or defaults.setup))
    is_free = all(each.guest != sandbox.checkout for each in sandbox.mounts)
    return bool(sandbox.workspace != "mount" and is_free and (sandbox.task or has_set_up))


def _choose(change: Change) -> None:
    """Fill in what a new sandbox shares, if it may."""
    sandbox, options, wanted = change.sandbox, change.spec, _wanted(change)
    sandbox.git, sandbox.mounts, sandbox.hide = options.git or "rw", wanted.mounts, wanted.hide
    # A mount exposes more, so nothing implies one: an untrusted file can set `git`, or bloat the project.
    sandbox.workspace = options.workspace or "sync"
    if _takes_checkouts_path(change):
        origin = remotes.origin_of(sandbox.project)
        sandbox.guest_path = (origin.checkout if origin else sandbox.checkout) or sandbox.guest_path
    extra = [mount.host for mount in sandbox.mounts]
    shared = [*extra] if sandbox.workspace == "none" else [*extra, sandbox.project]
    if sandbox.is_live and (git_dir := git.locate(sandbox.project)):
        shared.append(git.common_dir(git_dir))
    _check_places(sandbox, shared, [*extra, sandbox.project] if sandbox.is_live else extra)
    if sandbox.workspace == "sync":
        from sbx.workspace.sync import support

        if why := support.obstacle(sandbox.project, load_settings().files, change.guest_only):
            raise CannotSyncError(
                f"{sandbox.project} cannot be synced: {why}",
                "use --workspace mount to share the folder itself, or --clone for a private copy",
            )
    if sandbox.workspace == "clone" and not git.locate(sandbox.project):
        from sbx.workspace.discovery import no_repository

        raise no_repository(sandbox)
    if sandbox.is_live and sandbox.git == "ro" and not os.path.lexists(f"{sandbox.project}/.git"):
        raise SbxError(f"--git ro needs a repository, and {sandbox.project} is none", "run `git init` first")


def _differing_flag(change: Change) -> str | None:
    sandbox, options = change.sandbox, change.spec
    if options.workspace not in (None, sandbox.workspace):
        return f"--workspace {options.workspace}"
    if options.git not in (None, sandbox.git):
        return f"--git {options.git}"
    for text in options.mount:
        if mounts.parse(text) not in sandbox.mounts:
            return f"--mount {text}"
    for glob in options.hide:
        if _normalised([glob], sandbox)[0] not in sandbox.hide:
            return f"--hide {glob}"
    return None


def _mention_moved(sandbox: SandboxRecord) -> None:
    for other in store.sandboxes() if sandbox.primary else ():
        is_namesake = other.primary and Path(other.project).name == Path(sandbox.project).name
        if is_namesake and not os.path.exists(other.project):
            events.notice(
                f"If this project was {other.project}, `sbx relocate {other.name}` brings its sandbox here."
            )


_INSTEAD = {
    "mount": "a mount has the ignored files already",
    "clone": "`sbx cp` copies ignored files in and out",
    "none": "`sbx cp` copies files in and out",
}


class IncludeStep(Step):
    """The globs of git-ignored paths that are synced all the same. Changing them needs no restart."""

    def revoke(self, change: Change) -> None:
        if dropped := _normalised(change.dropped.include, change.sandbox):
            _store(change, [glob for glob in change.sandbox.include if glob not in dropped])

    def check(self, change: Change) -> None:
        sandbox, spec = change.sandbox, change.spec
        if not (spec.include or spec.uninclude):
            return
        require_sync(sandbox)
        added = _normalised(spec.include, sandbox)
        for glob in _normalised(spec.uninclude, sandbox):
            if glob not in sandbox.include:
                raise NotFoundError(f"{glob} is not among the included globs", "`sbx include ls` lists them")
        secrets = SecretFilter(sandbox.project, show=load_settings().files.show)
        for glob in (each for each in added if each not in sandbox.include and not each.startswith("!")):
            if secrets.secret_unless_tracked(glob.lstrip("/")):
                events.warn(
                    f"{glob} is named like a secret, and include never syncs such a file; "
                    "only the setting files.show does"
                )
        if change.new:
            sandbox.include = added

    def apply(self, change: Change) -> None:
        sandbox, spec = change.sandbox, change.spec
        if change.new:
            if sandbox.task and sandbox.workspace == "sync":
                from sbx.workspace.sync import ignored_files

                ignored_files.copy_to_task(sandbox, sandbox.task)
            return
        added, removed = _normalised(spec.include, sandbox), _normalised(spec.uninclude, sandbox)
        if spec.project_file is not None:
            removed += added  # they take the file's order, which decides what a `!` line excepts
        kept = [glob for glob in sandbox.include if glob not in removed]
        _store(change, list(dict.fromkeys(kept + added)))

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        return {"include": sandbox.include}

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        return [f"Also synced, even if git ignores it: {some(sandbox.include)}"] if sandbox.include else []


def require_sync(sandbox: SandboxRecord) -> None:
    if sandbox.workspace != "sync":
        raise UsageError(
            f'include needs a synced project, and the workspace of "{sandbox.name}" is {sandbox.workspace}',
            _INSTEAD[sandbox.workspace],
        )


def _store(change: Change, globs: list[str]) -> None:
    if globs == change.sandbox.include:
        return
    with store.editing(change.sandbox) as change.sandbox:
        change.sandbox.include = globs
    note(change.sandbox, "lifecycle", event="include", include=globs)
    client.reload(change.sandbox)
    change.needs_sync = True
