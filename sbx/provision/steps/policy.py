"""The part that rules play in making, forking and describing a sandbox."""

from typing import Any

from sbx.errors import SbxError
from sbx.policy import forks, presets, store
from sbx.policy.rules import Rule, make_rule, split_hosts
from sbx.provision import briefing, client_hosts
from sbx.provision.rules import recorded
from sbx.provision.steps.base import Change, Step
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line


def _asked_for(change: Change) -> tuple[list[Rule], list[str]]:
    rules = [make_rule(host) for host in split_hosts(change.spec.allow)]
    return rules, presets.checked(change.spec.preset)


class PolicyStep(Step):
    def check(self, change: Change) -> None:
        if change.spec.allow or change.spec.preset:
            _asked_for(change)

    def apply(self, change: Change) -> None:
        if not (change.spec.allow or change.spec.preset):
            return
        rules, chosen = _asked_for(change)
        with recorded(change.sandbox) as stored:
            stored.add(rules)
            stored.presets = chosen or stored.presets

    def started(self, change: Change) -> None:
        if not change.spec.is_builder and (change.new or change.agent or change.spec.preset):
            client_hosts.ensure(change.sandbox, change.builder)

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        forks.pass_on(parent, child, inherit_grants)

    def withdraw(self, sandbox: SandboxRecord) -> None:
        with recorded(sandbox) as stored:
            forks.keep_restrictions(sandbox, stored)

    def removed(self, sandbox: SandboxRecord) -> None:
        from sbx.supervisor import committed_modules

        committed_modules.note_removal(sandbox)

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
        return [one_line(f"It can reach {briefing.reach(policy)} (`{policy.command('policy ls')}`)")]
