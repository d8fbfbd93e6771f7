"""The part that rules play in making, forking and describing a sandbox."""

from typing import Any

from sbx.base.errors import SbxError
from sbx.base.text import one_line, some
from sbx.policy import package_hosts, presets, store
from sbx.policy.engine import Policy
from sbx.policy.rules import Rule, make_rule, split_hosts
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Change, Step


def describe_reach(policy: Policy, most: int = 5) -> str:
    sets = [presets.read(name).description or name for name in policy.presets if name != "locked"]
    places = [text[0].lower() + text[1:] for text in sets]
    own = [rule.target for rule in policy.rules if rule.opens and not rule.source.startswith("preset:")]
    return "; ".join(filter(None, [some(list(dict.fromkeys(own)), most), *places])) or "nothing"


def _asked_for(change: Change) -> tuple[list[Rule], list[str]]:
    rules = [make_rule(host) for host in split_hosts(change.spec.allow)]
    return rules, presets.checked(change.spec.preset)


class PolicyStep(Step):
    def check(self, change: Change) -> None:
        _asked_for(change)

    def apply(self, change: Change) -> None:
        if not (change.spec.allow or change.spec.preset):
            return
        rules, chosen = _asked_for(change)
        with store.recorded(change.sandbox) as stored:
            stored.add(rules)
            stored.presets = chosen or stored.presets

    def started(self, change: Change) -> None:
        if not change.spec.is_builder and (change.new or change.agent or change.spec.preset):
            package_hosts.ensure_client_hosts(change.sandbox, change.builder)

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        store.pass_on(parent, child, inherit_grants)

    def withdraw(self, sandbox: SandboxRecord) -> None:
        with store.recorded(sandbox) as stored:
            store.keep_restrictions(sandbox, stored)

    def removed(self, sandbox: SandboxRecord) -> None:
        package_hosts.note_removal(sandbox)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        try:
            policy = store.load(sandbox)
        except SbxError as error:
            return {"policy": {"error": error.message}}
        return {
            "policy": {
                "revision": policy.revision,
                "presets": policy.presets,
                "rules": [str(rule) for rule in policy.rules if not rule.source.startswith("preset:")],
                "sensitive": policy.sensitive,
            }
        }

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        policy = store.load(sandbox)
        return [one_line(f"It can reach {describe_reach(policy)} (`{policy.command('policy ls')}`)")]
