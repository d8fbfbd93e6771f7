"""Reading and checking audit trails. A trail outlives its sandbox."""

import collections
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from sbx.audit import chain, reader
from sbx.audit.chain import Record, Trail
from sbx.audit.reader import VerifyResult
from sbx.base.errors import NotFoundError
from sbx.http.names import canonical_host
from sbx.sandbox import store
from sbx.sandbox.routing import forwarded

_MCP_KINDS = ("mcp", "mcp-result", "mcp-server")
_MCP_OUTCOME = ("outcome", "duration", "received", "error")
# A call with no outcome after this many others is given up on, so that memory stays flat.
_MAX_OPEN_CALLS = 4096


class TrailInfo(msgspec.Struct):
    id: str
    name: str
    started: float
    project: str
    removed: bool


@forwarded("audit.list_trails", cluster="trails")
def list_trails() -> list[TrailInfo]:
    present = {each.id for each in store.scan()[0]}
    return [TrailInfo(t.id, t.name, t.started, t.project, t.id not in present) for t in reader.trails()]


@forwarded("audit.find_trail", via="with_records", cluster="trail")
def find_trail(name: str | None) -> Trail:
    """That of the sandbox, or else of the last removed one that had this name, id or project."""
    if sandbox := store.lookup(name):
        return Trail(id=sandbox.id, name=sandbox.name, project=sandbox.project)
    root = str(store.project_root())
    for trail in reader.trails():
        if name in (trail.name, trail.id) or (name is None and trail.primary and trail.project == root):
            return trail
    whose = "this project has no sandbox" if name is None else f'there is no sandbox "{name}"'
    raise NotFoundError(f"{whose}, and no audit trail of one", "`sbx log --list` shows the trails")


@forwarded("audit.folder_of", cluster="trail")
def folder_of(trail: Trail) -> str:
    return str(chain.trails_dir() / trail.id)


@forwarded("audit.records", cluster="trail")
def records(
    trail: Trail,
    kinds: Sequence[str] = (),
    *,
    since: float | None = None,
    last: int | None = None,
    follow: bool = False,
    host: str | None = None,
    denied: bool = False,
    secret: str | None = None,
) -> Iterator[Record]:
    """Oldest first. A "rollback" record lists under "not_undone" the effects that it did not undo."""
    wanted = canonical_host(host.lstrip("*.")) if host else ""

    def where(record: Record) -> bool:
        return (
            (not wanted or f".{record.get('host')}".endswith(f".{wanted}"))
            and (not denied or record.get("decision") == "deny")
            and (not secret or secret in (*record.get("secrets", ()), record.get("secret")))
        )

    text = wanted or ('"decision":"deny"' if denied else "")
    for record in reader.records(trail.id, tuple(kinds), since, last, follow, where, text):
        if record["kind"] == "rollback" and "snapshot" in record:
            record["not_undone"] = reader.not_undone(trail.id, record["snapshot"], record["n"])
        yield record


@forwarded("audit.unfinished", cluster="trail")
def unfinished(trail: Trail) -> Iterator[Record]:
    """Requests with a possible effect and no recorded outcome: still running, or lost in a crash."""
    waiting = {}
    for record in reader.records(trail.id):
        if reader.may_have_effect(record) and "count" not in record:
            waiting[record["n"]] = record
        elif record["kind"].endswith("-result"):
            waiting.pop(record.get("request"), None)
    yield from waiting.values()


@forwarded("audit.verify", cluster="trail")
def verify(trail: Trail) -> VerifyResult:
    if not (chain.trails_dir() / trail.id).is_dir():
        raise NotFoundError(
            f'sandbox "{trail.name}" has no audit trail',
            "a trail begins when the sandbox is created or gets its first rule",
        )
    return reader.verify(trail.id)


@forwarded("audit.mcp_calls", cluster="trail")
def mcp_calls(
    trail: Trail,
    server: str | None = None,
    *,
    since: float | None = None,
    last: int | None = None,
    follow: bool = False,
    denied: bool = False,
    server_events: bool = False,
) -> Iterator[Record]:
    """Each MCP call joined with its outcome, in the order in which they ended."""
    newest, under_way = 0, dict[int, Record]()

    def wanted(record: Record) -> bool:
        nonlocal newest
        newest = max(newest, record["n"])
        return server in (None, record.get("server")) and (server_events or record["kind"] != "mcp-server")

    def calls(stored: Iterable[Record]) -> Iterator[Record]:
        joined = _joined(stored, under_way, ends=not follow)
        return (call for call in joined if not denied or call.get("decision") == "deny")

    past = calls(reader.records(trail.id, _MCP_KINDS, since, where=wanted))
    yield from past if last is None else collections.deque(past, last)
    if follow:
        yield from calls(reader.records(trail.id, _MCP_KINDS, since, follow=True, where=wanted, after=newest))


def _joined(stored: Iterable[Record], under_way: dict[int, Record], ends: bool) -> Iterator[Record]:
    """Calls that are still open stay in `under_way`, unless the trail `ends`."""
    for each in stored:
        record = {key: value for key, value in each.items() if key != "hash"}
        if record["kind"] == "mcp-result":
            if call := under_way.pop(record.get("request", 0), None):
                yield call | {key: record[key] for key in _MCP_OUTCOME if key in record}
        elif record["kind"] == "mcp-server" or "count" in record:
            yield record
        elif record.get("decision") == "deny":
            yield record | {"outcome": "refused"}
        else:
            under_way[record["n"]] = record | {"outcome": "unknown"}
            if len(under_way) > _MAX_OPEN_CALLS:
                yield under_way.pop(next(iter(under_way)))
    if ends:
        yield from under_way.values()


@forwarded("audit.summary", cluster="trail")
def summary(trail: Trail, since: float | None = None) -> list[str]:
    """What the last run did, or else all that was done since that time, in sentences."""
    from sbx.programs import summary as program_summary

    sandbox = store.lookup(trail.id)
    return program_summary.from_trail(trail.id, sandbox if sandbox and sandbox.created else None, since)
