"""sbx policy ls, check, log and suggest"""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sbx.cli import log as trail
from sbx.cli import output
from sbx.cli.common import Follow, Json, Name
from sbx.config.units import parse_size, show_duration
from sbx.errors import SbxError, UsageError

if TYPE_CHECKING:
    from sbx.policy.decision import Decision, Request
    from sbx.policy.rules import Rule
    from sbx.state.sandbox import Sandbox

commands = typer.Typer()

Everywhere = Annotated[bool, typer.Option("--global", "-g", help="For every sandbox, not just this one.")]

_STATUS = {"allow": 0, "deny": 3, "ask": 4}


def described(rule: "Rule") -> dict[str, Any]:
    import msgspec

    return {"id": rule.id, "text": str(rule), **msgspec.structs.asdict(rule)}


@commands.command("ls", epilog="Example: sbx policy ls --json")
def list_rules(everywhere: Everywhere = False, name: Name = None, as_json: Json = False) -> None:
    """Show the rules in force, each with its source."""
    import shlex

    from sbx.cli import policy_changes as changes
    from sbx.policy import store
    from sbx.policy.engine import Policy

    now = time.time()
    if everywhere:
        stored = store.read(None)
        presets = store.chosen_presets(stored, store.PolicyFile())
        policy = Policy(stored.rules, revision=stored.revision, presets=presets).at(now)
    else:
        policy = changes.effective(changes.existing_or_planned(name))
    if as_json:
        about = {key: getattr(policy, key) for key in ("revision", "digest", "presets", "sensitive")}
        output.as_json({"sandbox": policy.name or None, **about, "rules": list(map(described, policy.rules))})
        return
    whose = f'sandbox "{policy.name}"' if policy.name else "every sandbox"
    output.result(f"{whose}: revision {policy.revision}, preset {', '.join(policy.presets)}")
    if policy.sensitive:
        output.result(f"has read from {', '.join(policy.sensitive)}: all but the model API needs approval")
    rows = []
    for rule in sorted(policy.rules, key=lambda each: ("deny", "ask", "allow").index(each.effect)):
        limits = shlex.join(flag for flag in rule.flags() if flag != "--ask")
        left = f" (for {show_duration(rule.expires - now)})" if rule.expires else ""
        left += " (limits other rules, and allows nothing)" * rule.limits_only
        rows.append((rule.id, rule.effect, rule.source, rule.target, (limits + left).strip()))
    output.table(("ID", "EFFECT", "SOURCE", "HOST", "LIMITS"), rows)


def _request(words: list[str], refs: list[str]) -> "Request":
    """A URL without a method is a GET. A bare host and port with no path is a connection."""
    from urllib.parse import quote

    from sbx.policy.decision import RefUpdate, Request
    from sbx.policy.git import ref_glob
    from sbx.policy.names import split_authority
    from sbx.policy.rules import METHOD, WEB_PORTS

    method = words[0].upper() if len(words) == 2 else ""
    if len(words) > 2 or (len(words) == 2 and not METHOD.fullmatch(method)):
        raise UsageError(
            "expected a URL, or a method and a URL", "sbx policy check POST https://example.com/a"
        )
    scheme, is_url, rest = words[-1].partition("://")
    scheme, rest = (scheme.lower(), rest) if is_url else ("", scheme)
    if scheme not in ("", "http", "https", "ws", "wss"):
        raise UsageError(
            f"{scheme[:20]!r} URLs cannot be checked", "give its host and port, like example.com:22"
        )
    place = rest.partition("#")[0].partition("?")[0].partition("/")[0]
    host, port = split_authority(place.rpartition("@")[2], 80 if scheme in ("http", "ws") else 443)
    target = quote(
        rest.partition("#")[0][len(place) :], safe="".join(map(chr, range(33, 127))), errors="replace"
    )
    if not (method or scheme or target or refs or port in WEB_PORTS):
        return Request(host, port)
    target, tls = (
        target if target.startswith("/") else f"/{target}",
        scheme not in ("http", "ws") and port != 80,
    )
    if refs:
        updates = [RefUpdate.named(":" * ref.startswith(":") + ref_glob(ref.lstrip(":"))) for ref in refs]
        target = f"{target.rstrip('/').removesuffix('/git-receive-pack')}/git-receive-pack"
        return Request(host, port, "POST", target, tls, refs=tuple(updates))
    return Request(host, port, method or "GET", target, tls, upgrade=scheme.startswith("ws"))


def _judge(sandbox: "Sandbox", request: "Request") -> "tuple[Decision, int]":
    from msgspec.structs import replace

    from sbx.cli import policy_changes as changes
    from sbx.config.settings import load_settings
    from sbx.policy.addresses import own_addresses
    from sbx.policy.names import split_authority
    from sbx.secrets.grants import secrets_at

    policy = changes.effective(sandbox)
    request = replace(request, has_secret=bool(secrets_at(sandbox, request.host, request.port)))
    decision = policy.decide(request)
    if decision.needs_refs:
        decision = policy.decide(replace(request, refs=()))
    if request.host.address:
        mapped = {
            split_authority(each, request.port) for each in load_settings().network.hosts if "*" not in each
        }
        if (request.host, request.port) not in mapped:
            decision = policy.check_address(decision, request.host.address, own_addresses())
    return decision, policy.revision


@commands.command(epilog="Example: sbx policy check POST https://api.example.com/v1/orders")
def check(
    words: Annotated[
        list[str], typer.Argument(metavar="[METHOD] URL", help="A URL, or HOST:PORT for raw TCP.")
    ],
    content_type: Annotated[str, typer.Option(metavar="TYPE", help="The type of the request's body.")] = "",
    size: Annotated[str | None, typer.Option("--size", metavar="SIZE", help="The size of its body.")] = None,
    git_push: Annotated[
        list[str] | None, typer.Option(metavar="REF", help="Check a push to this repository; :REF deletes.")
    ] = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Say what would happen to a request. Exits with 0 if allowed, 3 if denied, 4 if it would be held.

    Nothing is sent and no name is resolved, so a name that leads to a private address may still be refused.
    """
    from msgspec.structs import replace

    from sbx.cli import policy_changes as changes

    request = replace(
        _request(words, git_push or []), content_type=content_type, size=parse_size(size or "0B")
    )
    decision, revision = _judge(changes.existing_or_planned(name), request)
    rule = decision.rule
    if as_json:
        said = {
            "effect": decision.effect,
            "reason": decision.reason,
            "hint": decision.hint,
            "mode": decision.mode,
        }
        output.as_json(
            {"request": str(request), **said, "rule": rule and described(rule), "revision": revision}
        )
    else:
        verdict = {"allow": "allowed", "deny": "denied", "ask": "would ask"}[decision.effect]
        said_why = decision.reason if not decision.allowed else str(request)
        output.result(f"{verdict}: {said_why}")
        if decision.audited:
            output.result(f"audit: {decision.reason}")
        output.result(f"rule:  {rule} ({rule.source}, id {rule.id})" if rule else "rule:  none matches")
        if decision.hint:
            output.result(f"hint:  {decision.hint}")
    raise typer.Exit(_STATUS[decision.effect])


@commands.command(epilog="Example: sbx policy log --denied -f")
def log(
    name: Name = None,
    since: trail.Since = None,
    last: trail.Last = None,
    host: trail.HostFilter = None,
    denied: trail.Denied = False,
    follow: Follow = False,
    as_json: Json = False,
) -> None:
    """Show what was allowed and denied, and why."""
    records = trail.select(trail.find_trail(name), ["egress"], since, last, follow, host, denied)
    trail.show(records, as_json, follow)


@commands.command(epilog="Example: sbx policy suggest --denied --since 1h")
def suggest(
    name: Name = None, since: trail.Since = None, denied: trail.Denied = False, as_json: Json = False
) -> None:
    """Print the narrowest rules that cover the log: what no rule allowed, and what only a broad one did.

    The sandbox chose these requests. Read each command before you run it.
    """
    from sbx.cli import policy_changes as changes
    from sbx.policy.suggest import suggest as narrowest_rules
    from sbx.state import store

    found = trail.find_trail(name)
    sandbox = store.lookup(found.id)
    if sandbox is None:
        raise SbxError(
            f'sandbox "{found.name}" was removed, and its rules with it', "`sbx policy log` still works"
        )
    policy = changes.effective(sandbox)
    suggestions = narrowest_rules(policy, trail.select(found, ["egress"], since), denied)
    rows = [(policy.command(f"policy {rule}"), count, rule) for rule, count in suggestions]
    if as_json:
        output.as_json(
            [{"command": words, "requests": count, "rule": described(r)} for words, count, r in rows]
        )
    elif not rows:
        output.notice("Nothing in the log needs a new rule.")
    for words, count, _ in () if as_json else rows:
        output.result(f"{words}  # {count} request{'s' * (count != 1)}")
