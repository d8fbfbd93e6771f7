"""Decisions and outcomes as the audit trail holds them. No body, header or query gets here."""

import functools
from typing import Any

from sbx.policy.decision import Decision
from sbx.policy.rules import Rule
from sbx.text import one_line


@functools.lru_cache(maxsize=1024)
def _id_of(rule: Rule) -> str:
    return rule.id


def of_decision(decision: Decision) -> dict[str, Any]:
    request, rule = decision.request, decision.rule
    fields: dict[str, Any] = {"decision": decision.effect, "host": str(request.host), "port": request.port}
    if request.method:
        path, _, query = request.target.partition("?")
        fields["method"], fields["path"] = request.method[:32], path[:500]
        if query == "service=git-receive-pack":
            fields["push"] = True
    elif decision.effect == "allow":
        fields["mode"] = decision.mode
    if request.upgrade:
        fields["upgrade"] = True
    if request.refs:
        fields["refs"] = [f"{':' * ref.deletes}{ref.name[:200]}" for ref in request.refs[:50]]
    if request.operations:
        fields["graphql"] = list(dict.fromkeys(map(str, request.operations)))[:50]
    if programs := [program for program, made_it in request.programs if made_it]:
        fields["programs"] = programs
    if request.package_client:
        fields["package_client"] = True
    if rule:
        fields["rule"], fields["source"] = _id_of(rule), rule.source
    if decision.reason:
        fields["reason"] = decision.reason
    if decision.hint:
        fields["hint"] = decision.hint
    if decision.approval:
        fields["approval"] = decision.approval
    if decision.audited:
        fields["audited"] = True
    return fields


def of_outcome(number: int, decision: Decision, outcome: dict[str, Any]) -> dict[str, Any]:
    fields = {"request": number, "host": str(decision.request.host)}
    fields |= {name: value for name, value in outcome.items() if value is not None}
    if error := outcome.get("error"):
        fields["error"] = one_line(str(error), 300)
    if duration := outcome.get("duration"):
        fields["duration"] = int(duration * 10_000) / 10_000
    return fields
