"""Network rules. Where `everywhere` is true, a call is about the rules that all sandboxes share.

Rules can be added before their sandbox exists.
"""

import re
import time
from collections.abc import Iterator, Sequence
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from sbx import events
from sbx.config.settings import load_settings
from sbx.errors import NotFoundError, SbxError, UsageError
from sbx.policy import presets
from sbx.policy import store as rules
from sbx.policy.decision import Decision, RefUpdate, Request
from sbx.policy.engine import Policy
from sbx.policy.git import ref_glob
from sbx.policy.names import canonical_host, split_authority
from sbx.policy.rules import METHOD, WEB_PORTS, Rule, RuleSpec, make_rule, split_hosts
from sbx.provision.rules import changing, effective
from sbx.state import store
from sbx.state.sandbox import SandboxRecord

__all__ = ["Decision", "Policy", "Rule", "RuleSpec"]


class AddedRules(msgspec.Struct):
    rules: list[Rule]
    # None for every sandbox.
    sandbox: str | None
    # Whether that sandbox is yet to be created.
    pending: bool


class PresetInfo(msgspec.Struct):
    name: str
    active: bool
    description: str


class Suggestion(msgspec.Struct):
    command: str
    requests: int
    rule: Rule


def _existing_or_planned(name: str | None) -> SandboxRecord:
    """For looking only: a project without a sandbox has the policy that its sandbox would get."""
    if name is not None:
        return store.require_reserved(name)
    root = store.project_root()
    planned = SandboxRecord(id="planned", name=store.free_name(root.name), project=str(root), primary=True)
    return store.lookup(None) or planned


def in_force(name: str | None, *, everywhere: bool = False) -> Policy:
    if not everywhere:
        return effective(_existing_or_planned(name))
    stored = rules.read(None)
    chosen = rules.chosen_presets(stored, rules.PolicyFile())
    return Policy(stored.rules, revision=stored.revision, presets=chosen).at(time.time())


def stored_rules(name: str | None, *, everywhere: bool = False) -> list[Rule]:
    return rules.read(None if everywhere else _existing_or_planned(name)).rules


def add(
    name: str | None,
    targets: Sequence[str],
    limits: RuleSpec | None = None,
    *,
    deny: bool = False,
    lifetime: float | None = None,
    everywhere: bool = False,
) -> AddedRules:
    """Add a rule for each host or URL, narrowed by `limits`, whose own host is ignored."""
    if lifetime is not None and lifetime <= 0:
        raise UsageError("a rule cannot last no time at all", "give --for like 30m or 1h")
    expires = None if lifetime is None else time.time() + lifetime
    limits, source = limits or RuleSpec(host=""), "global" if everywhere else "sandbox"
    added = [
        make_rule(replace(limits, host=host), deny=deny, source=source, expires=expires)
        for host in split_hosts(list(targets))
    ]
    sandbox = None if everywhere else store.reserve(name)
    if sandbox and limits.tunnel:
        _check_tunnels(sandbox, added)
    with changing(sandbox) as stored:
        stored.add(added)
    if sandbox is None:
        return AddedRules(added, None, pending=False)
    _warn_if_overruled(sandbox, added)
    return AddedRules(added, sandbox.name, pending=sandbox.created is None)


def _connections(added: list[Rule]) -> Iterator[tuple[Rule, Request]]:
    """One that each rule is meant to let through, where it names a single host."""
    for rule in added:
        if rule.opens and "*" not in rule.host and "/" not in rule.host:
            yield rule, Request(canonical_host(rule.host), rule.port or WEB_PORTS[1])


def _check_tunnels(sandbox: SandboxRecord, added: list[Rule]) -> None:
    from sbx.secrets.grants import secrets_at

    policy = Policy([*added, *effective(sandbox).rules])
    for _, request in _connections(added):
        if secrets := secrets_at(sandbox, request.host, request.port):
            raise UsageError(
                f'{request.host} has the secret "{secrets[0]}", and so is never tunnelled',
                f"leave out --tunnel, or `sbx secret revoke {secrets[0]}`",
            )
        decision = policy.decide(request)
        if decision.effect != "deny" and decision.mode != "tunnel":
            raise UsageError(
                f"{request.host} has a rule on its requests, and so is never tunnelled",
                "leave out --tunnel, or remove that rule; `sbx policy ls` shows it",
            )


def _warn_if_overruled(sandbox: SandboxRecord, added: list[Rule]) -> None:
    policy = rules.load(sandbox)
    for rule, request in _connections(added):
        decision = policy.decide(request)
        if request.host.address:
            decision = policy.check_address(decision, request.host.address)
        asking = replace(rule, effect="ask").id
        if request.host == "localhost":
            events.warn("localhost is the guest's own; the host's loopback is host.sbx.internal:PORT")
        elif decision.effect == "deny":
            events.warn(f"this rule has no effect: {decision.reason} ({decision.hint})")
        elif rule.effect == "allow" and any(
            each.id == asking for each in policy.rules if each.effect == "ask"
        ):
            events.warn(f"ask beats allow, so this is still held ({policy.command(f'policy rm {asking}')})")


def remove(name: str | None, targets: Sequence[str], *, everywhere: bool = False) -> list[Rule]:
    """Each target is a rule's id, a host for all its rules, or the URL that made one. Removes all or none."""
    sandbox = None if everywhere else _existing_or_planned(name)
    own = [rule for rule in rules.read(sandbox).rules if rule.source in ("sandbox", "global")]
    removed: dict[str, Rule] = {}
    for word in split_hosts(list(targets)):
        if not (found := _named(word, own)):
            raise _not_removable(word, _named(word, effective(sandbox).rules) if sandbox else [])
        removed |= {rule.id: rule for rule in found}
    with changing(sandbox) as stored:
        stored.rules = [rule for rule in stored.rules if rule.id not in removed]
    return list(removed.values())


def _named(word: str, among: Sequence[Rule]) -> list[Rule]:
    if re.fullmatch("[0-9a-f]{8}", word):
        return [rule for rule in among if word in (rule.id, rule.target)]
    like = make_rule(word, deny=True)
    repository = make_rule(RuleSpec(host=word, git_push=["*"]), deny=True)
    return [
        rule
        for rule in among
        if rule.target == like.target
        and (not like.paths or rule.paths == (repository if rule.git_push else like).paths)
    ]


def _not_removable(word: str, elsewhere: list[Rule]) -> SbxError:
    if not elsewhere:
        return NotFoundError(f"there is no rule {word!r}", "`sbx policy ls` lists the rules and their ids")
    rule = elsewhere[0]
    hints = {
        "global": f"sbx policy rm --global {rule.id}",
        "project": "change it in sbx.toml, then `sbx trust`",
    }
    overrule = f"`sbx policy deny {rule.target}` overrules it"
    return SbxError(f"the rule `{rule}` comes from {rule.source}", hints.get(rule.source, overrule))


def preset_names() -> list[str]:
    return list(presets.available())


def list_presets(name: str | None, *, everywhere: bool = False) -> list[PresetInfo]:
    own = rules.PolicyFile() if everywhere else rules.read(_existing_or_planned(name))
    active = rules.chosen_presets(rules.read(None), own)
    return [
        PresetInfo(each, each in active, presets.read(each).description) for each in sorted(preset_names())
    ]


def set_presets(name: str | None, wanted: list[str], *, everywhere: bool = False) -> list[str]:
    chosen = presets.checked(wanted)
    with changing(None if everywhere else store.reserve(name)) as stored:
        stored.presets = chosen
    return chosen


def check(
    name: str | None,
    url: str,
    method: str = "",
    *,
    content_type: str = "",
    size: int = 0,
    push: Sequence[str] = (),
) -> tuple[Decision, int]:
    """What the proxy would do, and the policy's revision. Nothing is sent, and no name is resolved.

    A URL without a method is a GET. HOST:PORT is a connection. `push` names the refs of a git push.
    """
    from sbx.policy.addresses import own_addresses
    from sbx.secrets.grants import secrets_at

    request = _request(method.upper(), url, push)
    sandbox = _existing_or_planned(name)
    policy, has_secret = effective(sandbox), bool(secrets_at(sandbox, request.host, request.port))
    request = replace(request, content_type=content_type, size=size, has_secret=has_secret)
    decision = policy.decide(request)
    if decision.needs_refs:
        decision = policy.decide(replace(request, refs=()))
    if request.host.address:
        mapped = (each for each in load_settings().network.hosts if "*" not in each)
        if (request.host, request.port) not in {split_authority(each, request.port) for each in mapped}:
            decision = policy.check_address(decision, request.host.address, own_addresses())
    return decision, policy.revision


def _request(method: str, url: str, refs: Sequence[str]) -> Request:
    if method and not METHOD.fullmatch(method):
        raise UsageError(
            "expected a URL, or a method and a URL", "sbx policy check POST https://example.com/a"
        )
    scheme, is_url, rest = url.partition("://")
    scheme, rest = (scheme.lower(), rest) if is_url else ("", scheme)
    if scheme not in ("", "http", "https", "ws", "wss"):
        raise UsageError(
            f"{scheme[:20]!r} URLs cannot be checked", "give its host and port, like example.com:22"
        )
    rest = rest.partition("#")[0]
    place = rest.partition("?")[0].partition("/")[0]
    host, port = split_authority(place.rpartition("@")[2], 80 if scheme in ("http", "ws") else 443)
    target = quote(rest[len(place) :], safe="".join(map(chr, range(33, 127))), errors="replace")
    if not (method or scheme or target or refs or port in WEB_PORTS):
        return Request(host, port)
    target = target if target.startswith("/") else f"/{target}"
    tls = scheme not in ("http", "ws") and port != 80
    if refs:
        updates = [RefUpdate.named(":" * ref.startswith(":") + ref_glob(ref.lstrip(":"))) for ref in refs]
        target = f"{target.rstrip('/').removesuffix('/git-receive-pack')}/git-receive-pack"
        return Request(host, port, "POST", target, tls, refs=tuple(updates))
    return Request(host, port, method or "GET", target, tls, upgrade=scheme.startswith("ws"))


def suggest(name: str | None, *, since: float | None = None, only_denied: bool = False) -> list[Suggestion]:
    """The narrowest rules that cover the log. The guest chose these requests, so review them."""
    from sbx.api import audit
    from sbx.policy.suggest import suggest as narrowest_rules

    trail = audit.find_trail(name)
    if (sandbox := store.lookup(trail.id)) is None:
        raise NotFoundError(
            f'sandbox "{trail.name}" was removed, and its rules with it', "`sbx policy log` still works"
        )
    policy = effective(sandbox)
    found = narrowest_rules(policy, audit.records(trail, ["egress"], since=since), only_denied)
    return [Suggestion(policy.command(f"policy {rule}"), count, rule) for rule, count in found]
