"""The globs of git-ignored paths that are synced all the same. Changing them needs no restart."""

from collections.abc import Iterable
from typing import Any

from sbx import events
from sbx.audit.log import note
from sbx.config.settings import load_settings
from sbx.control import client
from sbx.errors import NotFoundError, UsageError
from sbx.provision.steps.base import Change, Step
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.text import some

_INSTEAD = {
    "mount": "a mount has the ignored files already",
    "clone": "`sbx cp` copies ignored files in and out",
    "none": "`sbx cp` copies files in and out",
}


class IncludeStep(Step):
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
        _warn_of_secrets([glob for glob in added if glob not in sandbox.include], sandbox)
        if change.new:
            sandbox.include = added

    def apply(self, change: Change) -> None:
        sandbox, spec = change.sandbox, change.spec
        if change.new:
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


def _normalised(globs: Iterable[str], sandbox: SandboxRecord) -> list[str]:
    if not globs:
        return []
    from sbx.workspace.secret_files import normal_glob

    return list(dict.fromkeys(normal_glob(glob, sandbox.project) for glob in globs))


def _warn_of_secrets(globs: list[str], sandbox: SandboxRecord) -> None:
    from sbx.workspace.secret_files import SecretFilter

    secrets = SecretFilter(sandbox.project, show=load_settings().files.show)
    for glob in globs:
        if not glob.startswith("!") and secrets.secret_unless_tracked(glob.lstrip("/")):
            events.warn(
                f"{glob} is named like a secret, and include never syncs such a file; "
                "only the setting files.show does"
            )


def _store(change: Change, globs: list[str]) -> None:
    if globs == change.sandbox.include:
        return
    with store.editing(change.sandbox) as change.sandbox:
        change.sandbox.include = globs
    note(change.sandbox, "lifecycle", event="include", include=globs)
    client.reload(change.sandbox)
    change.needs_sync = True
