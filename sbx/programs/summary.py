"""The summary of a run, in sentences, from the audit trail and the workspace."""

import contextlib
import math
import shlex
import time
from collections import Counter
from collections.abc import Sequence

from sbx.agents import profile
from sbx.audit import reader
from sbx.audit.chain import Record
from sbx.audit.log import note
from sbx.base.errors import NotFoundError, SbxError
from sbx.base.text import counted, one_line, some
from sbx.config.settings import load_settings
from sbx.policy.store import selector
from sbx.sandbox.record import SandboxRecord
from sbx.vm.status import state_of
from sbx.workspace import access, review
from sbx.workspace.secret_files import named_like_a_secret
from sbx.workspace.sync.record import SyncState

# How long a guest may take to report its work when the user did not ask for it.
_TIMEOUT = 300
_MAX_LINES = 10
_MAX_SHOWN = 5
_COUNTED = ("Hosts reached", "Secrets used", "Tools called", "Tool calls refused")


def changed_files(sandbox: SandboxRecord, since: float) -> list[str]:
    if sandbox.workspace == "none" and not sandbox.mounts:
        return []
    try:
        access.flush(sandbox)
        describe = {"sync": _of_sync, "mount": _of_mount, "clone": _of_clone}.get(sandbox.workspace)
        return access.findings(sandbox, since)[-_MAX_LINES:] + (describe(sandbox, since) if describe else [])
    except SbxError as error:
        return [f"The changes could not be reviewed: {error.message}"]


def _written(paths: list[str], command: str) -> list[str]:
    heading = f"{counted(len(paths), 'file')} written in the project; `{command}` shows the changes."
    return [heading, f"  {some(paths, _MAX_LINES)}"] if paths else []


def _deleted(paths: list[str]) -> list[str]:
    line = f"{counted(len(paths), 'file')} deleted; `sbx undo` brings them back: {some(paths)}"
    return [line] if paths else []


def _of_sync(sandbox: SandboxRecord, since: float) -> list[str]:
    from sbx.workspace.undo.delta import changes_since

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
    lines += review.flag_lines(changes.flags, _MAX_LINES)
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
    from sbx.workspace.checkpoints import Store

    touched = review.touched_since(sandbox.project, since)
    lines = _written(sorted(touched), "sbx diff")
    lines += review.flag_lines(review.of_files(sandbox, touched), _MAX_LINES)
    return lines + _deleted(Store(sandbox.project).missing() if load_settings().files.checkpoints else [])


def _of_clone(sandbox: SandboxRecord, since: float) -> list[str]:
    from sbx.workspace.clone import pull

    if state_of(sandbox) != "running":
        return []
    with access.cloned_work(sandbox, _TIMEOUT) as works:
        if not (unsaved := pull.unsaved(works)):
            return []
        changed = [each.source.inside(path) for each in works for path in each.changes]
        return [
            f"Not pulled yet: {unsaved}. See `sbx diff`, then `sbx pull`.",
            *([f"  {some(changed, _MAX_LINES)}"] if changed else []),
            *review.flag_lines(review.of_works(works), _MAX_LINES),
        ]


def of_finished_run(sandbox: SandboxRecord, since: float) -> list[str]:
    """The files are in no other record, so what is said of them is recorded for `from_trail`."""
    files = changed_files(sandbox, since)
    with contextlib.suppress(SbxError, OSError):
        note(sandbox, "summary", files=files)
    return [*files, *_activity(sandbox.id, since, math.inf, selector(sandbox))]


def from_trail(trail: str, sandbox: SandboxRecord | None, since: float | None) -> list[str]:
    """Of all since that time, or else of the last run. `sandbox` is None if it was removed."""
    until, heading, files = math.inf, [], None
    if since is None:
        start = next(reader.records(trail, ["command"], last=1, where=lambda each: "run" in each), None)
        if start is None:
            raise NotFoundError("the audit trail has no `sbx run`", "choose a time with --since")
        since, state = start["time"], "has no recorded end"
        for record in reader.records(trail, ["command-exit", "summary"], after=start["n"]):
            if record.get("session") == start["session"]:
                until = record["time"]
                state = f"ended with status {record['status']}" if "status" in record else "was cut short"
            elif record["kind"] == "summary" and record["time"] >= until:
                files = record["files"]
                break
        began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(start["time"]))
        heading = [one_line(f"{start['program']} began at {began}, and {state}.")]
    assert since is not None
    if files is None and sandbox:
        files = changed_files(sandbox, since)
    which = selector(sandbox) if sandbox else ["-n", trail]
    return heading + (files or []) + _activity(trail, since, until, which)


def _activity(trail: str, since: float, until: float, which: Sequence[str]) -> list[str]:
    counts = {heading: Counter[str]() for heading in _COUNTED}
    hosts, secrets, tools, refused = counts.values()
    denials, withheld, notes = list[Record](), set[str](), set[str]()
    for record in reader.records(trail, ["egress", "mcp", "mcp-server"], since):
        if record["time"] > until:
            break
        count, denied = record.get("count", 1), record.get("decision") == "deny"
        if record["kind"] == "mcp-server":
            withheld |= {record["server"]} if record.get("event") == "withheld" else set()
        elif record["kind"] == "mcp":
            what = f"{record.get('server')}.{record.get('tool') or record.get('method')}"
            (refused if denied else tools)[what] += count
        elif denied:
            denials.append(record)
        else:
            hosts[record.get("host", "other hosts")] += count
            secrets.update(dict.fromkeys(record.get("secrets", ()), count))
            notes |= {record["hint"]} if "hint" in record else set()
    lines = [
        f"{heading}: {some([f'{name} ({times})' for name, times in found.most_common()], 2 * _MAX_SHOWN)}"
        for heading, found in counts.items()
        if found
    ]
    lines += [
        f"new or changed tools are withheld: `sbx mcp grant {name}` shows them" for name in sorted(withheld)
    ]
    lines += sorted(notes)[:_MAX_SHOWN]
    return [*map(one_line, lines), *reader.summarize_denials(denials, profile.needless_requests(), which)]
