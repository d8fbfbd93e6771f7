"""`sbx mcp log`: each call in the audit trail, joined with its outcome."""

import collections
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from sbx.cli import output
from sbx.cli.common import Follow, Json, Name
from sbx.cli.mcp_grants import server_names
from sbx.config.units import show_size
from sbx.text import one_line

app = typer.Typer()

Record = dict[str, Any]
_KINDS = ("mcp", "mcp-result", "mcp-server")
_OUTCOME = ("outcome", "duration", "received", "error")
# A call with no outcome after this many others is given up on, so that memory stays flat.
_MAX_OPEN = 4096


@app.command(epilog="Example: sbx mcp log files --denied --since 1h")
def log(
    server: Annotated[
        str | None, typer.Argument(help="Only this server.", autocompletion=server_names)
    ] = None,
    denied: Annotated[bool, typer.Option("--denied", help="Only refused calls.")] = False,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Only the last 10m, 2h, 7d...")] = None,
    last: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the last N.")] = None,
    events: Annotated[
        bool, typer.Option("--events", help="Also servers' starts and ends, and withheld tools.")
    ] = False,
    follow: Follow = False,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Show a sandbox's MCP calls, allowed and refused."""
    from sbx.audit.reader import records
    from sbx.cli.log import find_trail, parse_since

    trail, newest = find_trail(name), 0
    start = parse_since(since)

    def wanted(record: Record) -> bool:
        nonlocal newest
        newest = max(newest, record["n"])
        return server in (None, record.get("server")) and (events or record["kind"] != "mcp-server")

    def chosen(calls: Iterable[Record]) -> Iterator[Record]:
        return (call for call in calls if not denied or call.get("decision") == "deny")

    def show(calls: Iterable[Record]) -> None:
        for call in calls:
            if as_json:
                output.as_json({"sandbox": trail.name} | call, lines=True)
            else:
                print(one_line(_line(trail.name, call)), flush=follow)

    under_way: dict[int, Record] = {}
    past = chosen(joined(records(trail.id, _KINDS, start, where=wanted), under_way, ends=not follow))
    show(past if last is None else collections.deque(past, last))
    if follow:
        seen = newest
        later = records(
            trail.id, _KINDS, start, follow=True, where=lambda each: each["n"] > seen and wanted(each)
        )
        show(chosen(joined(later, under_way, ends=False)))


def joined(records: Iterable[Record], under_way: dict[int, Record], ends: bool) -> Iterator[Record]:
    """Calls in the order of their ends. Those still open stay in `under_way`, unless the trail `ends`."""
    for stored in records:
        record = {key: value for key, value in stored.items() if key != "hash"}
        if record["kind"] == "mcp-result":
            if call := under_way.pop(record.get("request", 0), None):
                yield call | {key: record[key] for key in _OUTCOME if key in record}
        elif record["kind"] == "mcp-server" or "count" in record:
            yield record
        elif record.get("decision") == "deny":
            yield record | {"outcome": "refused"}
        else:
            under_way[record["n"]] = record | {"outcome": "unknown"}
            if len(under_way) > _MAX_OPEN:
                yield under_way.pop(next(iter(under_way)))
    if ends:
        yield from under_way.values()


def _line(sandbox: str, call: Record) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(call["time"]))
    words = [when, f"{sandbox}#{call['generation']}", call.get("server")]
    if call["kind"] == "mcp-server":
        words += [call.get("event"), call.get("tool"), call.get("reason")]
    else:
        method = call.get("method")
        words += [method != "tools/call" and method, call.get("tool"), call.get("decision")]
        words += [
            "rule" in call and f"({call['rule']})",
            call.get("outcome"),
            "count" in call and f"x{call['count']}",
        ]
        if "duration" in call:
            words += [
                f"{call['duration'] * 1000:.0f}ms",
                f"{show_size(call['sent'])}/{show_size(call['received'])}",
            ]
        words += [call.get("digest", "")[:12], call.get("arguments"), call.get("error")]
    return "  ".join(str(word) for word in words if word)
