"""The part that rules play in making, forking and describing a sandbox."""

from collections import Counter
from typing import Any

from sbx.audit.reader import records
from sbx.errors import SbxError
from sbx.policy import forks, presets, store
from sbx.policy.rules import Rule, make_rule, split_hosts
from sbx.provision.rules import describe_request, recorded
from sbx.provision.steps.base import Change, Step
from sbx.state.sandbox import SandboxRecord
from sbx.text import one_line, some

_MAX_SHOWN = 5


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

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        forks.pass_on(parent, child, inherit_grants)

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
        sets = [presets.read(name).description or name for name in policy.presets if name != "locked"]
        places = [text[0].lower() + text[1:] for text in sets]
        own = [rule.target for rule in policy.rules if rule.opens and not rule.source.startswith("preset:")]
        reach = "; ".join(filter(None, [some(list(dict.fromkeys(own))), *places])) or "nothing"
        return [one_line(f"It can reach {reach} (`{policy.command('policy ls')}`)")]

    def summary(self, sandbox: SandboxRecord, since: float) -> list[str]:
        found = records(sandbox.id, ["egress"], since, text='"decision":"deny"')
        if not (denials := [record for record in found if record.get("decision") == "deny"]):
            return []
        blocked: Counter[tuple[str, str]] = Counter()
        hints: dict[str, str] = {}
        for record in denials:
            # A count has no hint of its own, and one that allows a host stands for all the requests to it.
            place = describe_request(record, place_only=True)
            hint = record.get("hint", hints.get(place, "") if "count" in record else "")
            if whole := hint.startswith("sbx policy allow") and " --" not in hint:
                hints[place] = hint
            blocked[describe_request(record, whole), hint] += record.get("count", 1)
        total = blocked.total()
        lines = [f"Blocked {total} request{'s' * (total != 1)}:"]
        for (act, hint), count in blocked.most_common(_MAX_SHOWN):
            lines.append(f"  {act}{f' ({count} times)' * (count > 1)}{f': {hint}' * bool(hint)}")
        if len(blocked) > _MAX_SHOWN:
            command = " ".join(["sbx policy log --denied", *store.selector(sandbox)])
            lines.append(f"  and {len(blocked) - _MAX_SHOWN} more: {command}")
        return list(map(one_line, lines))
