"""What the summary of a run says about files, in sentences."""

import shlex

from sbx.config.settings import load_settings
from sbx.errors import SbxError
from sbx.provision import workspace_access as access
from sbx.state.sandbox import SandboxRecord
from sbx.text import counted, one_line, some
from sbx.workspace.secret_files import named_like_a_secret
from sbx.workspace.sync.record import SyncState

# How long a guest may take to report its work when the user did not ask for it.
_TIMEOUT = 300
_MAX_LINES = 10


def changed_files(sandbox: SandboxRecord, since: float) -> list[str]:
    if sandbox.workspace == "none" and not sandbox.mounts:
        return []
    try:
        access.check_share(sandbox)
        describe = {"sync": _of_sync, "mount": _of_mount, "clone": _of_clone}.get(sandbox.workspace)
        return access.findings(sandbox, since)[-_MAX_LINES:] + (describe(sandbox, since) if describe else [])
    except SbxError as error:
        return [f"The changes could not be reviewed: {error.message}"]


def _written(paths: list[str], command: str) -> list[str]:
    heading = f"{counted(len(paths), 'file')} written in the project; `{command}` shows the changes."
    return [heading, f"  {some(paths, _MAX_LINES)}"] if paths else []


def _deleted(paths: list[str]) -> list[str]:
    return (
        [f"{counted(len(paths), 'file')} deleted; `sbx undo` brings them back: {some(paths)}"]
        if paths
        else []
    )


def _of_sync(sandbox: SandboxRecord, since: float) -> list[str]:
    from sbx.workspace.turn_changes import changes_since

    changes, state = changes_since(sandbox.project, sandbox.id, since), SyncState.of(sandbox)
    lines = _written([each.path for each in changes.files if each.change != "deleted"], "sbx diff --run")
    lines += _deleted([each.path for each in changes.files if each.change == "deleted"])
    if changes.moves:
        lines.append(f"Folders moved: {some([f'{each.old} to {each.new}' for each in changes.moves])}")
    if refs := [each for each in changes.refs if each.name != "HEAD" or each.new.startswith("ref: ")]:
        named = (
            each.name.split("/", 2)[-1]
            + (f" of {each.repository}" if each.repository else "")
            + (" (deleted)" if not each.new else "" if each.old else " (new)")
            for each in refs
        )
        lines.append(f"Changed in git: {some(list(named), _MAX_LINES)}")
    if any(each.path.endswith(".git/refs/stash") for each in changes.git):
        lines.append("The sandbox's stashes in `git stash list` have changed.")
    lines += access.flag_lines(changes.flags, _MAX_LINES)
    if stayed := sorted(path for path, when in state.ignored.items() if when >= since):
        lines.append(f"Ignored or secret, so only in the sandbox: {some(stayed, 2 * _MAX_LINES)}")
        if plain := [path for path in stayed if not named_like_a_secret(path.rpartition("/")[2])]:
            example = shlex.quote(f"/{next((path for path in plain if path.endswith('/')), plain[0])}")
            which = "" if sandbox.primary else f" -n {sandbox.name}"
            lines.append(one_line(f"  To bring one: sbx include add {example}{which}"))
    notes = state.lines(sandbox.project, since)
    more = [f"and {len(notes) - _MAX_LINES} more: `sbx inspect` lists them"] if notes[_MAX_LINES:] else []
    return lines + notes[:_MAX_LINES] + more


def _of_mount(sandbox: SandboxRecord, since: float) -> list[str]:
    from sbx.workspace import review
    from sbx.workspace.checkpoints import Store

    touched = access.touched(sandbox, since)
    lines = _written(sorted(touched), "sbx diff") + access.flag_lines(
        review.of_files(sandbox, touched), _MAX_LINES
    )
    return lines + _deleted(Store(sandbox.project).missing() if load_settings().files.checkpoints else [])


def _of_clone(sandbox: SandboxRecord, since: float) -> list[str]:
    from sbx.workspace import pull

    if not access.is_running(sandbox):
        return []
    with access.cloned_work(sandbox, _TIMEOUT) as works:
        if not (unsaved := pull.unsaved(works)):
            return []
        changed = [each.source.inside(path) for each in works for path in each.changes]
        return [
            f"Not pulled yet: {unsaved}. See `sbx diff`, then `sbx pull`.",
            *([f"  {some(changed, _MAX_LINES)}"] if changed else []),
            *access.flag_lines(access.flags_of(works), _MAX_LINES),
        ]
