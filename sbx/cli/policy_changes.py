"""Changing stored rules from a command: checked, recorded, then in force before it returns."""

import contextlib
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from sbx.audit.log import note
from sbx.cli import output
from sbx.control import client
from sbx.errors import SbxError, UsageError
from sbx.policy import store as rules
from sbx.policy.decision import Request
from sbx.policy.engine import Policy
from sbx.policy.names import canonical_host
from sbx.policy.registries import registries_path
from sbx.policy.rules import WEB_PORTS, Rule
from sbx.policy.store import PolicyFile
from sbx.state import store
from sbx.state.sandbox import Sandbox


def scope(name: str | None, everywhere: bool) -> Sandbox | None:
    return None if everywhere else store.reserve(name)


def existing_or_planned(name: str | None) -> Sandbox:
    """For looking only: a project without a sandbox has the policy that its sandbox would get."""
    if found := store.lookup(name):
        return found
    if name is not None:
        return store.require(name)
    root = store.project_root()
    return Sandbox(id="planned", name=store.free_name(root.name), project=str(root), primary=True)


def effective(sandbox: Sandbox) -> Policy:
    from sbx.supervisor import package_hosts

    unknown = not registries_path(sandbox).exists() and package_hosts.wanted(sandbox)
    return rules.load(sandbox, package_hosts.find(sandbox) if unknown else None)


@contextlib.contextmanager
def recorded(sandbox: Sandbox | None) -> Iterator[PolicyFile]:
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
                    output.warn(error.message)


@contextlib.contextmanager
def changing(sandbox: Sandbox | None) -> Iterator[PolicyFile]:
    with recorded(sandbox) as stored:
        yield stored
    if sandbox is None:
        client.reload_all()
    else:
        client.reload(sandbox)


def _connections(added: list[Rule]) -> Iterator[tuple[Rule, Request]]:
    """One that each rule is meant to let through, where it names a single host."""
    for rule in added:
        if rule.opens and "*" not in rule.host and "/" not in rule.host:
            yield rule, Request(canonical_host(rule.host), rule.port or WEB_PORTS[1])


def check_tunnels(sandbox: Sandbox, added: list[Rule]) -> None:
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


def warn_if_overruled(sandbox: Sandbox, added: list[Rule]) -> None:
    policy = rules.load(sandbox)
    for rule, request in _connections(added):
        decision = policy.decide(request)
        if request.host.address:
            decision = policy.check_address(decision, request.host.address)
        asking = replace(rule, effect="ask").id
        if request.host == "localhost":
            output.warn("localhost is the guest's own; the host's loopback is host.sbx.internal:PORT")
        elif decision.effect == "deny":
            output.warn(f"this rule has no effect: {decision.reason} ({decision.hint})")
        elif rule.effect == "allow" and any(
            each.id == asking for each in policy.rules if each.effect == "ask"
        ):
            output.warn(f"ask beats allow, so this is still held ({policy.command(f'policy rm {asking}')})")
