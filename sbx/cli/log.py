"""sbx log"""

import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sbx.cli import output
from sbx.cli.common import Follow, Json, Name
from sbx.config.units import parse_duration
from sbx.errors import SbxError, UsageError
from sbx.state import store

if TYPE_CHECKING:
    from sbx.audit.chain import Trail

app = typer.Typer()

Since = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only what is newer than this: 30m, 2d, or '2026-03-01 14:00'."),
]
Last = Annotated[int | None, typer.Option("--last", "--tail", min=0, metavar="N", help="Only the last N.")]
HostFilter = Annotated[
    str | None, typer.Option("--host", metavar="HOST", help="Only this host and the names below it.")
]
Denied = Annotated[bool, typer.Option("--denied", help="Only what was refused.")]

# `--kind mcp` also means the records that go with it.
_KIN = ("", "-result", "-exit", "-request", "-grant", "-removed", "-server")


def find_trail(name: str | None) -> "Trail":
    """That of the sandbox, or else of the last removed one that had this name, id or project."""
    from sbx.audit import reader
    from sbx.audit.chain import Trail

    sandbox = store.lookup(name)
    if sandbox is not None:
        return Trail(id=sandbox.id, name=sandbox.name, project=sandbox.project)
    root = str(store.project_root())
    for trail in reader.trails():
        if name in (trail.name, trail.id) or (name is None and trail.primary and trail.project == root):
            return trail
    whose = "this project has no sandbox" if name is None else f'there is no sandbox "{name}"'
    raise SbxError(f"{whose}, and no audit trail of one", "`sbx log --list` shows the trails")


def parse_since(text: str | None) -> float | None:
    import datetime

    if text is None:
        return None
    try:
        return time.time() - parse_duration(text.removesuffix(" ago"))
    except UsageError:
        try:
            return datetime.datetime.fromisoformat(text).timestamp()
        except ValueError:
            raise UsageError(
                f"{text!r} is not a time", "write it like 30m, 2d or '2026-03-01 14:00'"
            ) from None


def select(
    trail: "Trail",
    kinds: Iterable[str] = (),
    since: str | None = None,
    last: int | None = None,
    follow: bool = False,
    host: str | None = None,
    denied: bool = False,
    secret: str | None = None,
) -> Iterator[dict[str, Any]]:
    from sbx.audit import reader
    from sbx.policy.names import canonical_host

    wanted = canonical_host(host.lstrip("*.")) if host else ""

    def where(record: dict[str, Any]) -> bool:
        return (
            (not wanted or f".{record.get('host')}".endswith(f".{wanted}"))
            and (not denied or record.get("decision") == "deny")
            and (not secret or secret in (*record.get("secrets", ()), record.get("secret")))
        )

    text = wanted or ('"decision":"deny"' if denied else "")
    return reader.records(trail.id, tuple(kinds), parse_since(since), last, follow, where, text)


def show(records: Iterable[dict[str, Any]], as_json: bool, follow: bool) -> None:
    import msgspec

    from sbx.cli.records import lines
    from sbx.text import visible

    record = None
    for record in records:
        if not as_json:
            print(*lines(record), sep="\n", flush=follow)
            continue
        line = msgspec.json.encode(record).decode()
        if line.isascii() and line == visible(line):
            print(line, flush=follow)
        else:
            output.as_json(record, lines=True)
    if record is None and not as_json:
        output.notice("No record matches.")


def _with_effects(trail: "Trail", records: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    from sbx.audit.effects import not_undone

    for record in records:
        if record["kind"] == "rollback" and "snapshot" in record:
            record["not_undone"] = not_undone(trail.id, record["snapshot"], record["n"])
        yield record


def _verify(trail: "Trail", as_json: bool) -> None:
    from sbx.audit import chain
    from sbx.audit.verify import verify

    if not (chain.trails_dir() / trail.id).is_dir():
        raise SbxError(
            f'sandbox "{trail.name}" has no audit trail', "it starts with the sandbox or its first rule"
        )
    verdict = verify(trail.id)
    if as_json:
        output.as_json(verdict)
    else:
        condensed = f" after {verdict.condensed} condensed" if verdict.condensed else ""
        intact = (
            f"intact: {verdict.records} records{condensed}; number {verdict.last} has hash {verdict.hash}"
        )
        output.result("\n".join(verdict.problems) or intact)
    if verdict.problems:
        raise SbxError(
            f'the audit trail of "{trail.name}" is not as it was written',
            f"keep a copy of {chain.trails_dir() / trail.id}; a power cut can also lose the last records",
        )


def _list(as_json: bool) -> None:
    from sbx.audit import reader
    from sbx.cli.records import moment

    present = {each.id for each in store.scan()[0]}
    found = [(trail, trail.id not in present) for trail in reader.trails()]
    if as_json:
        keys = ("id", "name", "started", "project")
        output.as_json([{key: getattr(t, key) for key in keys} | {"removed": gone} for t, gone in found])
    else:
        rows = [(t.id, t.name, moment(t.started), "yes" if gone else "no", t.project) for t, gone in found]
        output.table(("ID", "NAME", "STARTED", "REMOVED", "PROJECT"), rows)


@app.command(epilog="Example: sbx log --denied --since 1h")
def log(
    name: Name = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(
            "--kind",
            metavar="KIND",
            help="Only these: egress, mcp, command, policy, approval, lifecycle, rollback...",
        ),
    ] = None,
    since: Since = None,
    last: Last = None,
    host: HostFilter = None,
    denied: Denied = False,
    secret: Annotated[str | None, typer.Option(metavar="NAME", help="Only the uses of this secret.")] = None,
    unfinished: Annotated[
        bool,
        typer.Option("--unfinished", help="Only requests that may have had an effect and have no outcome."),
    ] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check the hash chain instead.")] = False,
    trails: Annotated[
        bool, typer.Option("--list", help="List the trails, those of removed sandboxes too.")
    ] = False,
    follow: Follow = False,
    as_json: Json = False,
) -> None:
    """Show the audit trail, which outlives its sandbox.

    Under each rollback to a snapshot it lists the outside effects that were not undone.
    """
    filtered = kind or since or host or denied or secret or follow or last is not None
    if sum((verify, trails, unfinished)) > 1 or ((verify or trails or unfinished) and filtered):
        raise UsageError("--verify, --list and --unfinished take no other filter", "sbx log --help")
    if trails:
        _list(as_json)
        return
    trail = find_trail(name)
    if verify:
        _verify(trail, as_json)
    elif unfinished:
        from sbx.audit import effects

        show(effects.unfinished(select(trail)), as_json, follow=False)
    else:
        named = [word.strip() for each in kind or () for word in each.split(",")]
        kinds = [word + ending for word in named for ending in _KIN]
        show(
            _with_effects(trail, select(trail, kinds, since, last, follow, host, denied, secret)),
            as_json,
            follow,
        )
