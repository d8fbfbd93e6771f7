"""The part that rules play in making, forking and describing a sandbox."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from sbx.cli.setup.step import Step
from sbx.state.sandbox import Sandbox

if TYPE_CHECKING:
    from sbx.policy.rules import RuleSpec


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

    from sbx.audit.log import note
    from sbx.policy import store
    from sbx.policy.rules import make_rule

    rules = [replace(make_rule(each, source=source), model=True) for each in model]
    rules += [make_rule(each, source=source) for each in allow]
    rules += [make_rule(each, source=source, deny=True) for each in deny]
    with store.edit(sandbox) as stored:
        if {rule for rule in stored.rules if rule.source == source} == set(rules):
            return False
        note(sandbox, "policy", event="replaced", source=source, rules=list(map(str, rules)))
        stored.rules = [rule for rule in stored.rules if rule.source != source]
        stored.add(rules)
    return True


class PolicyStep(Step):
    pass
