"""Network rules. Where `everywhere` is true, a call is about the rules that all sandboxes share.

Rules can be added before their sandbox exists.
"""

import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sbx import events
from sbx.config.settings import load_settings
from sbx.control.routing import forwarded, local_only
from sbx.errors import NotFoundError, SbxError, UsageError
from sbx.policy import presets
from sbx.policy import store as rules
from sbx.policy.decision import Decision, Request, RequestSpec
from sbx.policy.engine import Policy
from sbx.policy.names import canonical_host, split_authority
from sbx.policy.rules import WEB_PORTS, Rule, RuleSpec, make_rule, split_hosts
from sbx.provision.rules import changing, effective, known_registries
from sbx.state import store
from sbx.state.sandbox import SandboxRecord

__all__ = ["Decision", "Policy", "Rule", "RuleSpec"]


class AddedRules(msgspec.Struct):
    rules: list[Rule]
    # None for every sandbox.
    sandbox: str | None
    # Whether that sandbox is yet to be created.
    pending: bool
    # What can be done now that could not before, a line each.
    opens: list[str] = []


class PresetInfo(msgspec.Struct):
    name: str
    active: bool
    description: str


class Counterexample(msgspec.Struct):
    """A request that the policy permits and the boundary does not."""

    request: str
    host: str
    writes: bool
    rule: Rule | None


class Suggestion(msgspec.Struct):
    command: str
    requests: int
    rule: Rule


@forwarded("policy.in_force", via="rules")
def in_force(name: str | None, *, everywhere: bool = False) -> Policy:
    if not everywhere:
        return effective(store.existing_or_planned(name))
    stored = rules.read(None)
    chosen = rules.chosen_presets(stored, rules.PolicyFile())
    return Policy(stored.rules, revision=stored.revision, presets=chosen).at(time.time())


@forwarded("policy.stored_rules", via="rules")
def stored_rules(name: str | None, *, everywhere: bool = False) -> list[Rule]:
    return rules.read(None if everywhere else store.existing_or_planned(name)).rules


@forwarded("policy.add", via="rules")
def add(
    name: str | None,
    targets: Sequence[str],
    limits: RuleSpec | None = None,
    *,
    deny: bool = False,
    lifetime: float | None = None,
    everywhere: bool = False,
    pull_requests: bool = False,
) -> AddedRules:
    """Add a rule for each host or URL, narrowed by `limits`, whose own host is ignored.

    With `pull_requests`, each target is a GitHub repository, and the rules allow opening one there.
    """
    if lifetime is not None and lifetime <= 0:
        raise UsageError("a rule cannot last no time at all", "give --for like 30m or 1h")
    expires = None if lifetime is None else time.time() + lifetime
    limits, source = limits or RuleSpec(host=""), "global" if everywhere else "sandbox"
    specs = [replace(limits, host=host) for host in split_hosts(list(targets))]
    if pull_requests:
        from sbx.provision import github

        specs = [each for spec in specs for each in github.pull_request_rules(spec)]
    added = [make_rule(spec, deny=deny, source=source, expires=expires) for spec in specs]
    return _add(None if everywhere else store.reserve(name), added)


@forwarded("policy.accept")
def accept(name: str | None, suggested: Sequence[Suggestion]) -> AddedRules:
    return _add(store.reserve(name), [each.rule for each in suggested])


@contextlib.contextmanager
def _changing(sandbox: SandboxRecord | None) -> Iterator[rules.PolicyFile]:
    with changing(sandbox) as stored:
        yield stored
    if sandbox is None and store.stubs():
        from sbx.remote.hosts import spread_rules

        spread_rules()


def _add(sandbox: SandboxRecord | None, added: list[Rule]) -> AddedRules:
    if sandbox and any(rule.tunnel for rule in added):
        _check_tunnels(sandbox, added)
    before = rules.load(sandbox) if sandbox else in_force(None, everywhere=True)
    with _changing(sandbox) as stored:
        stored.add(added)
    opens = []
    if any(rule.opens for rule in added):
        from sbx.provision import openings

        secrets = openings.held_secrets(sandbox) if sandbox else []
        opens = openings.describe(before, Policy([*added, *before.rules]), secrets)
    if sandbox is None:
        return AddedRules(added, None, False, opens)
    _warn_if_overruled(sandbox, added)
    return AddedRules(added, sandbox.name, sandbox.created is None, opens)


def _connections(added: list[Rule]) -> Iterator[tuple[Rule, Request]]:
    """One that each rule is meant to let through, where it names a single host."""
    for rule in added:
        if rule.opens and "*" not in rule.host and "/" not in rule.host:
            programs = tuple((each, True) for each in rule.programs)
            yield rule, Request(canonical_host(rule.host), rule.port or WEB_PORTS[1], programs=programs)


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


@forwarded("policy.remove", via="rules")
def remove(name: str | None, targets: Sequence[str], *, everywhere: bool = False) -> list[Rule]:
    """Each target is a rule's id, a host for all its rules, or the URL that made one. Removes all or none."""
    sandbox = None if everywhere else store.existing_or_planned(name)
    own = [rule for rule in rules.read(sandbox).rules if rule.source in ("sandbox", "global")]
    removed: dict[str, Rule] = {}
    for word in split_hosts(list(targets)):
        if not (found := _named(word, own)):
            raise _not_removable(word, _named(word, effective(sandbox).rules) if sandbox else [])
        removed |= {rule.id: rule for rule in found}
    with _changing(sandbox) as stored:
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


@forwarded("policy.list_presets", via="rules")
def list_presets(name: str | None, *, everywhere: bool = False) -> list[PresetInfo]:
    sandbox = None if everywhere else store.existing_or_planned(name)
    shared = rules.read_shared(sandbox) if sandbox else rules.read(None)
    active = rules.chosen_presets(shared, rules.read(sandbox) if sandbox else rules.PolicyFile())
    return [
        PresetInfo(each, each in active, presets.read(each).description) for each in sorted(preset_names())
    ]


@forwarded("policy.set_presets", via="rules")
def set_presets(name: str | None, wanted: list[str], *, everywhere: bool = False) -> list[str]:
    chosen = presets.checked(wanted)
    sandbox = None if everywhere else store.reserve(name)
    with _changing(sandbox) as stored:
        stored.presets = chosen
    if sandbox and sandbox.created:  # a new one learns them as it starts
        from sbx.provision import client_hosts
        from sbx.provision.reconcile import builder

        client_hosts.ensure(sandbox, builder)
    return chosen


@forwarded("policy.learn")
def learn(name: str | None) -> dict[str, list[str]]:
    """Read the default hosts of the package clients in a sandbox's presets again. Returns them by client."""
    from sbx.provision import client_hosts
    from sbx.provision.reconcile import builder

    return client_hosts.learn(presets.clients_of(in_force(name).presets), builder)


@local_only("A proof", "run it on that machine")
def prove(name: str | None, boundary: Path) -> list[Counterexample]:
    """Empty if all that the policy permits, now or once rules have expired, is permitted by that file too.

    The file has the form of a preset.
    """
    from sbx.policy.containment import excess

    if not boundary.is_file():
        raise NotFoundError(f"there is no file {boundary}", "give a TOML file that has the form of a preset")
    sandbox = store.existing_or_planned(name)
    policy, within = effective(sandbox), Policy(presets.rules_in(boundary, known_registries(sandbox)))
    moments = sorted({rule.expires for rule in policy.rules if rule.expires})
    found = {
        (each.request.host, each.writes): Counterexample(
            str(each), str(each.request.host), each.writes, each.rule
        )
        for then in (*map(policy.at, reversed(moments)), policy)
        for each in excess(then, within)
    }
    return sorted(found.values(), key=lambda each: (not each.writes, each.host))


@forwarded("policy.check")
def check(name: str | None, url: str, method: str, details: RequestSpec) -> tuple[Decision, int]:
    """What the proxy would do, and the policy's revision. Nothing is sent, and no name is resolved.

    A URL without a method is a GET. HOST:PORT is a connection.
    """
    from sbx.policy.addresses import own_addresses
    from sbx.secrets.grants import secrets_at

    request = details.request(method, url)
    sandbox = store.existing_or_planned(name)
    policy, has_secret = effective(sandbox), bool(secrets_at(sandbox, request.host, request.port))
    named = policy.rules_at(request.host, request.port).programs
    programs = tuple((each, (each, True) in request.programs) for each in named)
    request = replace(request, has_secret=has_secret, programs=programs)
    decision = policy.decide(request)
    if decision.needs_operations:
        decision = replace(decision, hint="name them, like --graphql mutation:addComment")
    if decision.needs_refs:
        decision = policy.decide(replace(request, refs=()))
    if request.host.address:
        mapped = (each for each in load_settings().network.hosts if "*" not in each)
        if (request.host, request.port) not in {split_authority(each, request.port) for each in mapped}:
            decision = policy.check_address(decision, request.host.address, own_addresses())
    return decision, policy.revision


@forwarded("policy.suggest")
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
