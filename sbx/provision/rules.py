"""Changing stored rules: each change is recorded first, and is in force before the call returns."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from sbx import events
from sbx.audit.log import note
from sbx.control import client
from sbx.errors import SbxError
from sbx.policy import forks
from sbx.policy import store as rules
from sbx.policy.engine import Policy
from sbx.policy.names import HOST_LOOPBACK, authority
from sbx.policy.registries import Registries, registries_path
from sbx.policy.rules import ANY_HOST, RuleSpec, make_rule
from sbx.policy.store import PolicyFile
from sbx.state import store
from sbx.state.sandbox import SandboxRecord


def known_registries(sandbox: SandboxRecord) -> Registries:
    """Those that it would get, if it has not started yet."""
    from sbx.supervisor import package_hosts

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
            wanted = forks.follow_rules(had, wanted)
        if had != set(wanted):
            stored.rules = [rule for rule in stored.rules if rule.source != source]
            stored.add(wanted)


def describe_request(record: dict[str, Any], place_only: bool = False) -> str:
    """An "egress" record of the audit trail in a few words."""
    place = authority(record["host"], record.get("port")) if "host" in record else "(several hosts)"
    act = record.get("method") or record.get("mode") or "connect"
    details = [*record.get("refs", ()), *record.get("graphql", ())]
    return place if place_only else " ".join([act, place + record.get("path", ""), *details])
