"""`policy ls`, `check` and `prove`."""

import shlex
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from sbx import api
from sbx.api.rules import REQUEST_FLAGS, RequestSpec
from sbx.cli import log, output
from sbx.cli.declared_flags import expand
from sbx.cli.flags import Json, Name

commands = typer.Typer()

Everywhere = Annotated[bool, typer.Option("--global", "-g", help="For every sandbox, not just this one.")]

_STATUS = {"allow": 0, "deny": 3, "ask": 4}


def described(rule: "api.policy.Rule") -> dict[str, Any]:
    return {"id": rule.id, "text": str(rule), **output.fields(rule)}


@commands.command("ls", epilog="Example: sbx policy ls --json")
def list_rules(everywhere: Everywhere = False, name: Name = None, as_json: Json = False) -> None:
    """Show the rules in force, each with its source."""
    policy, now = api.policy.in_force(name, everywhere=everywhere), time.time()
    if as_json:
        about = {key: getattr(policy, key) for key in ("revision", "digest", "presets", "sensitive")}
        output.as_json({"sandbox": policy.name or None, **about, "rules": list(map(described, policy.rules))})
        return
    whose = f'sandbox "{policy.name}"' if policy.name else "every sandbox"
    output.result(f"{whose}: revision {policy.revision}, preset {', '.join(policy.presets)}")
    if policy.sensitive:
        output.result(f"has read from {', '.join(policy.sensitive)}: all but the model API needs approval")
    rows = []
    for rule in sorted(policy.rules, key=lambda each: ("deny", "ask", "allow").index(each.effect)):
        limits = shlex.join(flag for flag in rule.flags() if flag != "--ask")
        left = f" (for {api.show_duration(rule.expires - now)})" if rule.expires else ""
        left += " (limits other rules, and allows nothing)" * rule.limits_only
        rows.append((rule.id, rule.effect, rule.source, rule.target, (limits + left).strip()))
    output.table(("ID", "EFFECT", "SOURCE", "HOST", "LIMITS"), rows)


@commands.command(epilog="Example: sbx policy check POST https://api.example.com/v1/orders")
@partial(expand, target="details", declared=REQUEST_FLAGS, build=RequestSpec)
def check(
    words: Annotated[
        list[str], typer.Argument(metavar="URL", help="A URL, a method and a URL, or HOST:PORT for raw TCP.")
    ],
    details: RequestSpec,
    name: Name = None,
    as_json: Json = False,
) -> int:
    """Say what would happen to a request. Exits with 0 if allowed, 3 if denied, 4 if it would be held.

    Nothing is sent and no name is resolved, so a name that leads to a private address may still be refused.
    """
    decision, revision = api.policy.check(name, words[-1], " ".join(words[:-1]), details)
    rule = decision.rule
    if as_json:
        said = {key: getattr(decision, key) for key in ("effect", "reason", "hint", "mode")}
        output.as_json(
            {
                "request": str(decision.request),
                **said,
                "rule": rule and described(rule),
                "revision": revision,
            }
        )
    else:
        verdict = {"allow": "allowed", "deny": "denied", "ask": "would ask"}[decision.effect]
        output.result(f"{verdict}: {decision.request if decision.allowed else decision.reason}")
        if decision.audited:
            output.result(f"audit: {decision.reason}")
        output.result(f"rule:  {rule} ({rule.source}, id {rule.id})" if rule else "rule:  none matches")
        if decision.hint:
            output.result(f"hint:  {decision.hint}")
    return _STATUS[decision.effect]


commands.command("log", epilog="Example: sbx policy log --denied -f")(log.policy_log)


@commands.command(epilog="Example: sbx policy prove --within company.toml")
def prove(
    within: Annotated[Path, typer.Option(metavar="FILE", help="The boundary, in the form of a preset.")],
    name: Name = None,
    as_json: Json = False,
) -> int:
    """Decide whether a boundary permits all that the policy does. Exits with 0 if so, and with 3 if not.

    For each host that goes beyond the boundary, it prints a read and a write that show it.
    """
    found = api.policy.prove(name, within)
    if as_json:
        beyond = [output.fields(each) | {"rule": each.rule and described(each.rule)} for each in found]
        output.as_json({"within": not found, "counterexamples": beyond})
    elif not found:
        output.result(f"proved: {within} permits all that the policy does")
    for each in () if as_json else found:
        output.result(f"beyond: {each.request}")
        if each.rule:
            output.result(f"  rule: {each.rule} ({each.rule.source}, id {each.rule.id})")
    return _STATUS["deny" if found else "allow"]
