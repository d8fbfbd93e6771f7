"""What did the agent do? An account of one run, from the audit trail and the workspace."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from sbx.agents import profile
from sbx.audit import reader
from sbx.audit.chain import Record
from sbx.audit.log import note
from sbx.errors import NotFoundError, SbxError
from sbx.policy.store import selector
from sbx.provision.changed_files import changed_files
from sbx.provision.rules import describe_request
from sbx.state.sandbox import SandboxRecord
from sbx.text import counted, one_line, some

_MAX_SHOWN = 5


def conclude(sandbox: SandboxRecord, since: float) -> list[str]:
    """The files are in no other record, so what is said of them is recorded for `recall`."""
    files = changed_files(sandbox, since)
    with contextlib.suppress(SbxError, OSError):
        note(sandbox, "summary", files=files)
    return [*files, *_activity(sandbox.id, since, math.inf, selector(sandbox))]


def recall(trail: str, sandbox: SandboxRecord | None, since: float | None) -> list[str]:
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
    return [
        *heading,
        *(files or []),
        *_activity(trail, since, until, selector(sandbox) if sandbox else ["-n", trail]),
    ]


def blocked_since(sandbox: SandboxRecord, since: float) -> list[str]:
    """Only the part of an account that says what was blocked, and how to allow it."""
    denials = _denials(reader.records(sandbox.id, ["egress"], since))
    return list(map(one_line, _blocked(denials, selector(sandbox))))


def _denials(records: Iterable[Record]) -> list[Record]:
    left_out = needless()
    return [
        each
        for each in records
        if each.get("decision") == "deny" and f"{each.get('host')}{each.get('path')}" not in left_out
    ]


def needless() -> set[str]:
    found = set()
    for name in profile.sources():
        with contextlib.suppress(SbxError):
            found.update(profile.load(name).needless)
    return found


def _activity(trail: str, since: float, until: float, which: Sequence[str]) -> list[str]:
    hosts, secrets, tools, refused = Counter[str](), Counter[str](), Counter[str](), Counter[str]()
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
    counts = {
        "Hosts reached": hosts,
        "Secrets used": secrets,
        "Tools called": tools,
        "Tool calls refused": refused,
    }
    lines = [
        f"{heading}: {some([f'{name} ({times})' for name, times in found.most_common()], 2 * _MAX_SHOWN)}"
        for heading, found in counts.items()
        if found
    ]
    lines += [
        f"new or changed tools are withheld: `sbx mcp grant {name}` shows them" for name in sorted(withheld)
    ]
    return list(map(one_line, [*lines, *sorted(notes)[:_MAX_SHOWN], *_blocked(_denials(denials), which)]))


def _blocked(denials: list[Record], which: Sequence[str]) -> list[str]:
    blocked: Counter[tuple[str, str]] = Counter()
    hints: dict[str, str] = {}
    for record in denials:
        # A count has no hint of its own, and one that allows a host stands for all the requests to it.
        place = describe_request(record, place_only=True)
        hint = record.get("hint", hints.get(place, "") if "count" in record else "")
        if whole := hint.startswith("sbx policy allow") and " --" not in hint:
            hints[place] = hint
        blocked[describe_request(record, whole), hint] += record.get("count", 1)
    lines = [f"Blocked {counted(blocked.total(), 'request')}:"] if blocked else []
    for (act, hint), count in blocked.most_common(_MAX_SHOWN):
        lines.append(f"  {act}{f' ({count} times)' * (count > 1)}{f': {hint}' * bool(hint)}")
    if len(blocked) > _MAX_SHOWN:
        lines.append(
            f"  and {len(blocked) - _MAX_SHOWN} more: {' '.join(['sbx policy log --denied', *which])}"
        )
    return lines
