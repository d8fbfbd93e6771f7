"""Changing stored rules: each change is recorded first, and is in force before the call returns."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from sbx.audit.log import note
from sbx.base import events
from sbx.base.errors import SbxError
from sbx.http.names import HOST_LOOPBACK, authority
from sbx.policy import store as rules
from sbx.policy.engine import Policy
from sbx.policy.presets import CommittedModules, Registries, registries_path
from sbx.policy.rules import ANY_HOST, Rule, RuleSpec, make_rule
from sbx.policy.store import PolicyFile, presets_within, restrictions
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord

# What a fork inherits: always the rules that restrict, and the rules that allow only on request.


def pass_on(parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
    if marked := rules.sensitive_servers(parent):
        rules.mark_sensitive(child, marked)
    if registries_path(parent).exists():
        Registries.load(registries_path(parent)).save(registries_path(child))
    if (parent.folder / CommittedModules.NAME).exists():
        CommittedModules.of(parent).store(child)
    theirs = rules.read(parent)
    if not inherit_grants:
        keep_restrictions(parent, theirs)
    with rules.edit(child) as ours:
        ours.presets = theirs.presets
        ours.add(theirs.rules)


def keep_restrictions(sandbox: SandboxRecord, stored: rules.PolicyFile) -> None:
    """Leave only what denies or limits, and no preset that a new sandbox would lack."""
    had, stored.rules = stored.rules, []
    stored.add(restrictions(had))
    if stored.presets is not None:
        usual = rules.chosen_presets(rules.read_shared(sandbox), rules.PolicyFile())
        _limit_presets(stored, stored.presets, within=usual)


def _limit_presets(ours: rules.PolicyFile, wanted: Sequence[str], within: Sequence[str]) -> None:
    ours.presets, limits = presets_within(wanted, within)
    ours.add(replace(rule, source="sandbox") for rule in limits)


def follow_presets(fork: SandboxRecord, ours: rules.PolicyFile, wanted: Sequence[str] | None) -> None:
    """Apply the project's new presets, or the defaults for None. A fork never gains access from this."""
    shared = rules.read_shared(fork)
    had = rules.chosen_presets(shared, ours)
    _limit_presets(ours, wanted or rules.chosen_presets(shared, rules.PolicyFile()), within=had)


def follow_rules(had: Collection[Rule], wanted: Sequence[Rule]) -> list[Rule]:
    """A fork keeps the project rules that it already has, and takes only the restrictions of new ones."""
    return [rule for rule in wanted if rule in had] + [
        *restrictions(rule for rule in wanted if rule not in had)
    ]


def known_registries(sandbox: SandboxRecord) -> Registries:
    """Those that it would get, if it has not started yet."""
    from sbx.policy import package_hosts

    if not registries_path(sandbox).exists() and package_hosts.wanted(sandbox):
        return package_hosts.find(sandbox)
    return Registries.load_or_new(registries_path(sandbox))


def effective(sandbox: SandboxRecord) -> Policy:
    return rules.load(sandbox, known_registries(sandbox))


@contextlib.contextmanager
def recorded(sandbox: SandboxRecord | None) -> Iterator[PolicyFile]:
    """Edit the rules. A change that opens anything is not made unless it can be recorded."""
    with rules.edit(sandbox) as stored:
        before, presets = list(stored.rules), stored.presets
        yield stored
        old, new = set(before), set(stored.rules)
        added = [rule for rule in stored.rules if rule not in old]
        kept = {rule.id for rule in added}
        removed = [rule for rule in before if rule not in new and rule.id not in kept]
        changes: list[dict[str, Any]] = [
            {
                "event": event,
                "rules": list(map(str, which)),
                "expires": which[0].expires,
                "source": which[0].source,
            }
            for event, which in (("removed", removed), ("added", added))
            if which
        ]
        if stored.presets != presets:
            changes.append({"event": "preset", "presets": stored.presets})
        only_shuts = stored.presets == presets and not removed and all(r.effect == "deny" for r in added)
        for each in [sandbox] if sandbox else store.sandboxes():
            for change in changes:
                try:
                    note(each, "policy", **{key: value for key, value in change.items() if value is not None})
                except SbxError as error:
                    if not only_shuts:
                        raise
                    events.warn(error.message)


@contextlib.contextmanager
def changing(sandbox: SandboxRecord | None) -> Iterator[PolicyFile]:
    with recorded(sandbox) as stored:
        yield stored
    if sandbox is None:
        client.reload_all()
    else:
        client.reload(sandbox)


def deny_everything(sandbox: SandboxRecord) -> None:
    """Global rules too then open nothing."""
    with recorded(sandbox) as stored:
        stored.add(make_rule(each, deny=True) for each in (ANY_HOST, "0.0.0.0/0", "::/0", HOST_LOOPBACK))


def set_rules(
    sandbox: SandboxRecord,
    source: str,
    allow: Iterable[str | RuleSpec] = (),
    deny: Iterable[str | RuleSpec] = (),
    *,
    model: Iterable[str | RuleSpec] = (),
    login: bool = False,
) -> None:
    """Replace the rules that come from a profile or the project."""
    wanted = [replace(make_rule(each, source=source), model=True) for each in model]
    wanted += [make_rule(each, source=source) for each in allow]
    wanted = [replace(rule, login=login) for rule in wanted]
    wanted += [make_rule(each, source=source, deny=True) for each in deny]
    with recorded(sandbox) as stored:
        had = {rule for rule in stored.rules if rule.source == source}
        if source == "project" and sandbox.parent:
            wanted = follow_rules(had, wanted)
        if had != set(wanted):
            stored.rules = [rule for rule in stored.rules if rule.source != source]
            stored.add(wanted)


def describe_request(record: dict[str, Any], place_only: bool = False) -> str:
    """An "egress" record of the audit trail in a few words."""
    place = authority(record["host"], record.get("port")) if "host" in record else "(several hosts)"
    act = record.get("method") or record.get("mode") or "connect"
    details = [*record.get("refs", ()), *record.get("graphql", ())]
    return place if place_only else " ".join([act, place + record.get("path", ""), *details])
