"""`log`, `policy log` and `mcp log`: the audit trail, as lines for people."""

import contextlib
import datetime
import json
import shlex
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from sbx import api
from sbx.base.errors import SbxError, UsageError
from sbx.base.text import one_line, visible
from sbx.base.values import Flag, parse_duration, show_size
from sbx.cli import flags, output
from sbx.cli.flags import Json, Many, Name, Word

if TYPE_CHECKING:
    from sbx.audit.chain import Record, Trail
    from sbx.audit.reader import Effect

app = typer.Typer()

Follow = Annotated[bool, Flag("Keep printing new records.", short="-f", name="--follow")]
Since = Annotated[str | None, Flag("Only records newer than this: 30m, 2d, or '2026-03-01 14:00'.", "WHEN")]
Last = Annotated[
    int | None, typer.Option("--last", "--tail", min=0, metavar="N", help="Only the last N records.")
]
HostFilter = Annotated[str | None, Flag("Only this host and its subdomains.", "HOST", name="--host")]
Denied = Annotated[bool, Flag("Only what was refused.", name="--denied")]

_KINDS = """
    action admission approval approval-request command command-exit command-signal conflict copy copy-start
    disarmed editor egress egress-result grant helper helper-exit hook lifecycle login-callback mcp mcp-result
    mcp-server policy port pull rollback rotation secret secret-grant signature snapshot snapshot-removed
    summary sync undo
    """.split()  # noqa: SIM905
# `--kind mcp` also means the records that go with it.
_RELATED = ("", "-result", "-exit", "-request", "-grant", "-removed", "-server")
_HIDDEN = ("n", "time", "kind", "generation", "hash", "count", "until", "last", "rotated", "not_undone")
_EFFECTS_SHOWN = 20


def _value(value: Any) -> str:
    return shlex.quote(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _egress_text(record: "Record") -> str:
    from sbx.audit.reader import describe_request

    verdict = "audit" if record.get("audited") else record.get("decision")
    words = [f"{verdict:5}", describe_request(record)]
    words += [f"secret={name}" for name in record.get("secrets", ())]
    words += [f"fetches={_value(place)}" for place in record.get("fetches", ())]
    if record.get("approval"):
        words.append(f"approval={record['approval']}")
    if record.get("reason"):
        words.append(f"-- {record['reason']}")
    elif record.get("source"):
        words.append(f"({record['source']})")
    return " ".join(words)


def _result_text(record: "Record") -> str:
    words = [f"of {record['request']}:"] if record.get("request") else [record.get("host", "")]
    words += [str(record[name]) for name in ("status", "error") if record.get(name)]
    words += [f"{show_size(record[name])} {name}" for name in ("sent", "received") if record.get(name)]
    return " ".join(words + ([f"{record['duration']:.2f}s"] if "duration" in record else []))


def record_lines(record: "Record") -> list[str]:
    kind = record["kind"]
    text = ""
    if describe := {"egress": _egress_text, "egress-result": _result_text}.get(kind):
        with contextlib.suppress(TypeError, ValueError):  # an edited record is still shown, as it stands
            text = describe(record)
    fields = (f"{name}={_value(value)}" for name, value in record.items() if name not in _HIDDEN)
    text = text or " ".join(fields)
    if "count" in record:
        text += f" [{record['count']} {'condensed' if record.get('rotated') else 'more, folded'}]"
    found = [f"{output.moment(record['time'])} {record['n']:>6} {kind:<13} {text}"]
    if kind == "egress" and record.get("hint"):
        found.append(f"{'hint:':>40} {record['hint']}")
    if "not_undone" in record:
        found += [f"{'not undone:':>40} {each}" for each in effect_lines(record["not_undone"])]
    return [one_line(line) for line in found]


def mcp_lines(call: "Record") -> list[str]:
    words = [output.moment(call["time"]), f"{call['sandbox']}#{call['generation']}", call.get("server")]
    if call["kind"] == "mcp-server":
        words += [call.get("event"), call.get("tool"), call.get("reason")]
    else:
        method = call.get("method")
        words += [method != "tools/call" and method, call.get("tool"), call.get("decision")]
        words += ["rule" in call and f"({call['rule']})", call.get("outcome")]
        words.append("count" in call and f"x{call['count']}")
        if "duration" in call:
            words.append(f"{call['duration'] * 1000:.0f}ms")
            words.append(f"{show_size(call['sent'])}/{show_size(call['received'])}")
        words += [call.get("digest", "")[:12], call.get("arguments"), call.get("error")]
    return [one_line("  ".join(str(word) for word in words if word))]


def effect_lines(effects: "list[Effect]") -> list[str]:
    shown = [
        each.what
        + (f" ({each.count} times)" if each.count > 1 else "")
        + (f", outcome of {each.unknown} unknown" if each.unknown else "")
        for each in effects[:_EFFECTS_SHOWN]
    ]
    more = len(effects) - len(shown)
    return shown + ([f"and {more} more; `sbx log --kind rollback --json` has all"] if more else [])


def parse_since(text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(UsageError):
        return time.time() - parse_duration(text.removesuffix(" ago"))
    try:
        return datetime.datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise UsageError(f"{text!r} is not a time", "write it like 30m, 2d or '2026-03-01 14:00'") from None


def _show(
    found: "Iterable[Record]",
    as_json: bool,
    follow: bool,
    lines: "Callable[[Record], list[str]]" = record_lines,
) -> None:
    record = None
    for record in found:
        if not as_json:
            print(*lines(record), sep="\n", flush=follow)
        elif (line := msgspec.json.encode(record).decode()).isascii() and line == visible(line):
            print(line, flush=follow)
        else:
            output.as_json(record, lines=True)  # slower, but it escapes what a terminal would obey
    if record is None and not as_json:
        output.notice("No record matches.")


def _verify(trail: "Trail", as_json: bool) -> None:
    result = api.audit.verify(trail)
    if as_json:
        output.as_json(result)
    else:
        condensed = f" after {result.condensed} condensed" if result.condensed else ""
        intact = f"intact: {result.records} records{condensed}; number {result.last} has hash {result.hash}"
        output.result("\n".join(result.problems) or intact)
    if result.problems:
        raise SbxError(
            f'the audit trail of "{trail.name}" is altered or incomplete',
            f"keep a copy of {api.audit.folder_of(trail)}; a power cut can also lose the last records",
        )


def _trail_row(trail: "api.audit.TrailInfo") -> tuple[object, ...]:
    removed = "yes" if trail.removed else "no"
    return trail.id, trail.name, output.moment(trail.started), removed, trail.project


@app.command(epilog="Example: sbx log --denied --since 1h")
def log(
    name: Name = None,
    kind: Annotated[
        Many, Flag("Only these: egress, mcp, command, policy, approval, lifecycle, rollback...", "KIND")
    ] = None,
    since: Since = None,
    last: Last = None,
    host: HostFilter = None,
    denied: Denied = False,
    secret: Annotated[str | None, Flag("Only the uses of this secret.", "NAME")] = None,
    unfinished: Annotated[
        bool, Flag("Only requests that may have changed something, with no recorded result.")
    ] = False,
    summary: Annotated[bool, Flag("Summarise the last run, or with --since that period.")] = False,
    verify: Annotated[bool, Flag("Check that the trail has not been altered.")] = False,
    trails: Annotated[
        bool, Flag("List all trails, including those of removed sandboxes.", name="--list")
    ] = False,
    follow: Follow = False,
    as_json: Json = False,
) -> None:
    """Show the audit trail: a sandbox's requests, commands and approvals.

    The trail is kept after the sandbox is removed. Under each return to a snapshot, it lists the effects
    outside the sandbox that were not undone. For a program's output, see `sbx logs`.
    """
    filtered = kind or host or denied or secret or follow or last is not None
    views = verify + trails + unfinished
    if views > 1 or (views and (filtered or since)):
        raise UsageError("--verify, --list and --unfinished take no other filter", "sbx log --help")
    if summary:
        if filtered or views:
            raise UsageError("--summary takes no filter but --since", "sbx log --help")
        lines = api.audit.summary(api.audit.find_trail(name), parse_since(since))
        if as_json:
            output.as_json(lines)
        else:
            output.result("\n".join(lines) or "No activity was recorded.")
    elif trails:
        headings = ("ID", "NAME", "STARTED", "REMOVED", "PROJECT")
        output.listing(api.audit.list_trails(), as_json, headings, _trail_row)
    elif verify:
        _verify(api.audit.find_trail(name), as_json)
    elif unfinished:
        _show(api.audit.unfinished(api.audit.find_trail(name)), as_json, follow=False)
    else:
        words = flags.comma_separated(kind)
        if unknown := [word for word in words if word not in _KINDS]:
            raise UsageError(f"no record has the kind {unknown[0]!r}", f"choose from {', '.join(_KINDS)}")
        kinds = [word + ending for word in words for ending in _RELATED]
        trail, start = api.audit.find_trail(name), parse_since(since)
        found = api.audit.records(
            trail, kinds, since=start, last=last, follow=follow, host=host, denied=denied, secret=secret
        )
        _show(found, as_json, follow)


def policy_log(
    name: Name = None,
    since: Since = None,
    last: Last = None,
    host: HostFilter = None,
    denied: Denied = False,
    follow: Follow = False,
    as_json: Json = False,
) -> None:
    """Show what was allowed and denied, and why."""
    trail, start = api.audit.find_trail(name), parse_since(since)
    found = api.audit.records(
        trail, ["egress"], since=start, last=last, follow=follow, host=host, denied=denied
    )
    _show(found, as_json, follow)


def mcp_log(
    server: Annotated[str | None, Word("SERVER", "Only this server.")] = None,
    denied: Denied = False,
    since: Since = None,
    last: Last = None,
    events: Annotated[
        bool, Flag("Also show when servers start and stop, and when tools are withheld.")
    ] = False,
    follow: Follow = False,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Show a sandbox's MCP calls, allowed and refused."""
    trail, start = api.audit.find_trail(name), parse_since(since)
    calls = api.audit.mcp_calls(
        trail, server, since=start, last=last, follow=follow, denied=denied, server_events=events
    )
    _show(({"sandbox": trail.name} | call for call in calls), as_json, follow, mcp_lines)
