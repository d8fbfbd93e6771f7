"""The part that rules play in making, forking and describing a sandbox."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sbx.cli.setup.step import Plan, Step
from sbx.errors import SbxError
from sbx.state.sandbox import Sandbox
from sbx.text import one_line

if TYPE_CHECKING:
    from sbx.policy.rules import Rule, RuleSpec

_MOST_SHOWN = 5


def set_rules(
    sandbox: Sandbox,
    source: str,
    allow: "Iterable[str | RuleSpec]" = (),
    deny: "Iterable[str | RuleSpec]" = (),
    *,
    model: "Iterable[str | RuleSpec]" = (),
) -> bool:
    """Replace the rules that come from a profile or the project. Returns whether they changed."""
    from msgspec.structs import replace

    from sbx.cli.policy_changes import recorded
    from sbx.policy import forks
    from sbx.policy.rules import make_rule

    rules = [replace(make_rule(each, source=source), model=True) for each in model]
    rules += [make_rule(each, source=source) for each in allow]
    rules += [make_rule(each, source=source, deny=True) for each in deny]
    with recorded(sandbox) as stored:
        had = {rule for rule in stored.rules if rule.source == source}
        if source == "project" and sandbox.parent:
            rules = forks.follow_rules(had, rules)
        if had == set(rules):
            return False
        stored.rules = [rule for rule in stored.rules if rule.source != source]
        stored.add(rules)
    return True


def _asked_for(plan: Plan) -> "tuple[list[Rule], list[str]]":
    from sbx.policy import presets
    from sbx.policy.rules import make_rule, split_hosts

    rules = [make_rule(host) for host in split_hosts(plan.options.allow)]
    return rules, presets.checked(plan.options.preset)


def _listed(words: Iterable[str]) -> str:
    unique = list(dict.fromkeys(words))
    more = len(unique) - _MOST_SHOWN
    return ", ".join(unique[:_MOST_SHOWN]) + (f" and {more} more" if more > 0 else "")


class PolicyStep(Step):
    def check(self, plan: Plan) -> None:
        if plan.options.allow or plan.options.preset:
            _asked_for(plan)

    def apply(self, plan: Plan) -> None:
        if not (plan.options.allow or plan.options.preset):
            return
        from sbx.cli.policy_changes import recorded

        rules, chosen = _asked_for(plan)
        with recorded(plan.sandbox) as stored:
            stored.add(rules)
            stored.presets = chosen or stored.presets

    def fork(self, parent: Sandbox, child: Sandbox, inherit_grants: bool) -> None:
        from sbx.policy.forks import pass_on

        pass_on(parent, child, inherit_grants)

    def describe(self, sandbox: Sandbox) -> dict[str, Any]:
        from sbx.policy import store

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

    def greeting(self, sandbox: Sandbox) -> list[str]:
        from sbx.policy import presets, store

        policy = store.load(sandbox)
        sets = [presets.read(name).description or name for name in policy.presets if name != "locked"]
        places = [text[0].lower() + text[1:] for text in sets]
        own = [rule.target for rule in policy.rules if rule.opens and not rule.source.startswith("preset:")]
        reach = "; ".join(filter(None, [_listed(own), *places])) or "nothing"
        return [one_line(f"It can reach {reach} (`{policy.command('policy ls')}`)")]

    def summary(self, sandbox: Sandbox, since: float) -> list[str]:
        from sbx.audit.reader import records

        found = records(sandbox.id, ["egress"], since, text='"decision":"deny"')
        if not (denials := [record for record in found if record.get("decision") == "deny"]):
            return []
        from sbx.cli.records import act_of
        from sbx.policy.store import selector

        blocked: Counter[tuple[str, str]] = Counter()
        hints: dict[str, str] = {}
        for record in denials:
            # A count has no hint of its own, and one that allows a host stands for all the requests to it.
            place = act_of(record, place_only=True)
            hint = record.get("hint", hints.get(place, "") if "count" in record else "")
            if whole := hint.startswith("sbx policy allow") and " --" not in hint:
                hints[place] = hint
            blocked[act_of(record, whole), hint] += record.get("count", 1)
        total = blocked.total()
        lines = [f"Blocked {total} request{'s' * (total != 1)}:"]
        for (act, hint), count in blocked.most_common(_MOST_SHOWN):
            lines.append(f"  {act}{f' ({count} times)' * (count > 1)}{f': {hint}' * bool(hint)}")
        if len(blocked) > _MOST_SHOWN:
            command = " ".join(["sbx policy log --denied", *selector(sandbox)])
            lines.append(f"  and {len(blocked) - _MOST_SHOWN} more: {command}")
        return list(map(one_line, lines))
