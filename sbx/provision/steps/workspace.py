"""The workspace's part in making, forking, describing and removing a sandbox."""

from typing import Any

from sbx import events
from sbx.errors import SbxError
from sbx.provision import cloning, power
from sbx.provision import workspace_access as access
from sbx.provision.steps.base import Change, Step
from sbx.state.booted import Booted
from sbx.state.sandbox import SandboxRecord
from sbx.text import some
from sbx.workspace.record import Workspace, branch_of, shared_folders
from sbx.workspace.sync.record import SyncState

# How long a guest may take to report its work when the user did not ask for it.
_TIMEOUT = 300


class WorkspaceStep(Step):
    def check(self, change: Change) -> None:
        """The supervisor checks at each start. This is for one that runs, and comes before any new grant."""
        if not change.new and change.spec.start and change.sandbox.workspace == "mount":
            from sbx.workspace import mounted_project

            mounted_project.check(change.sandbox)

    def apply(self, change: Change) -> None:
        if change.new and change.sandbox.workspace != "none":
            from sbx.workspace import discovery
            from sbx.workspace.sync import support

            record = discovery.discover(change.sandbox)
            record.pristine = record.own_dependencies = True
            if change.sandbox.workspace == "mount":
                record.identity = support.identity_at(change.sandbox.project)
            record.store(change.sandbox)
            if tracked := discovery.tracked_but_hidden(change.sandbox, record):
                events.warn(f"--hide cannot hide what is committed of {some(tracked)}: git's history has it")

    def started(self, change: Change) -> None:
        cloning.finish(change.sandbox, keep_ignored=change.is_warm)

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        if parent.workspace == "clone":
            from sbx.workspace import clone

            clone.inherit(parent, child)

    def forked(self, child: SandboxRecord) -> None:
        if child.workspace == "clone":
            from sbx.workspace import clone

            clone.rename_branch(child, access.remote_of(child))

    def unsaved_work(self, sandbox: SandboxRecord) -> str | None:
        if sandbox.workspace == "sync":
            return _unsynced(sandbox)
        if sandbox.workspace != "clone":
            return None
        from sbx.vm import lineage
        from sbx.workspace import pull

        try:
            if cloning.is_unfinished(sandbox):
                return None if Workspace.of(sandbox).pristine else "whatever is in its unfinished clone"
            with access.cloned_work(sandbox, _TIMEOUT) as works:
                unsaved = pull.unsaved(works)
            snapshots = lineage.left_behind(sandbox)
        except SbxError as error:
            return f"whatever is in its clone, which cannot be checked ({error.message})"
        parts = [f"{unsaved} (not pulled)"] if unsaved else []
        if snapshots:
            parts.append(f"whatever is only in the snapshot{'s' * (len(snapshots) > 1)} {some(snapshots)}")
        return "; ".join(parts) or None

    def removed(self, sandbox: SandboxRecord) -> None:
        if sandbox.shares_folders:
            access.leave_share(sandbox)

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
            "stay on their side." + " Commits stay in the sandbox." * (sandbox.git == "ro"),
            "clone": f"Files: a private clone on branch {branch}. `sbx pull` brings it back.",
            "none": "Files: an empty /workspace. `sbx cp` moves files in and out.",
        }
        own = [path.removeprefix(f"{sandbox.project}/") for path in Booted.of(sandbox).dependencies]
        local = [f"The guest has its own {some(own)}, apart from yours."] if own else []
        return [lines[sandbox.workspace], *local] + [
            f"Also shared: {each.host} at {each.guest}{', read-only' * each.read_only}"
            for each in sandbox.mounts
        ]


def _unsynced(sandbox: SandboxRecord) -> str | None:
    try:
        if SyncState.of(sandbox).armed:
            power.start(sandbox)
        access.check_share(sandbox, rescan=True)
    except SbxError as error:
        return f"whatever was not synced yet, which cannot be checked ({error.message})"
    state = SyncState.of(sandbox)
    if state.problem:
        return f"whatever was not synced ({state.problem})"
    parts = [f"{some(state.unsaved)} (not synced; `sbx inspect` says why)"] if state.unsaved else []
    parts += [f"the work in the worktree {some(state.worktrees)}"] if state.worktrees else []
    return "; ".join(parts) or None
