"""`policy` and `approve`: what a sandbox may reach."""

import shlex
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from sbx import api
from sbx.base.errors import NotFoundError, UsageError
from sbx.base.text import counted
from sbx.base.values import Flag, parse_duration, show_duration
from sbx.cli import flags, log, output
from sbx.cli.flags import Json, Name, Word
from sbx.cli.work import show_patch
from sbx.config.options import flags_of
from sbx.policy.approvals import HELD_FILE, How, Pending
from sbx.policy.decision import RequestSpec
from sbx.policy.rules import RULE_FIELDS, Rule, RuleSpec

app = typer.Typer()
group = flags.add_group(
    app,
    "policy",
    "Say what a sandbox may reach. Deny beats ask, ask beats allow, and no rule means deny.",
    "sbx policy allow api.example.com --method GET,HEAD",
)

Targets = Annotated[
    list[str],
    Word(
        "RULE", "example.com, example.com:5432, '*.example.com', '**.example.com', 10.0.0.0/8:5432, or a URL."
    ),
]
Lifetime = Annotated[str | None, Flag("End the rule after 30m, 1h...", "TIME", name="--for")]
Everywhere = Annotated[bool, Flag("For every sandbox, not just this one.", short="-g", name="--global")]

_STATUS = {"allow": 0, "deny": 3, "ask": 4}
REQUEST_HEADINGS = ("ID", "SANDBOX", "STATE", "AGE", "COUNT", "REQUEST")
NO_REQUESTS = "No request is waiting, and none was denied recently."


def described(rule: Rule) -> dict[str, Any]:
    return {"id": rule.id, "text": str(rule), **output.fields(rule)}


def _limits(deny: bool = False) -> flags.Fields:
    offered = {key: field for key, field in RULE_FIELDS.items() if not (deny and field.allow_only)}
    return flags.Fields(offered, partial(RuleSpec, host=""))


def _hosts(targets: list[str]) -> list[str]:
    """Also takes `network HOST,HOST`, as Docker Sandboxes spells it."""
    if targets == ["network"]:
        raise UsageError("no host was given", "sbx policy allow network example.com")
    return targets[1:] if targets[0] == "network" else targets


def _report(added: "api.policy.AddedRules", lifetime: str | None = None) -> None:
    scope = f'sandbox "{added.sandbox}"' if added.sandbox else "every sandbox"
    scope += ", once it is created" if added.pending else ""
    scope += f", for {lifetime}" if lifetime else ""
    for rule in added.rules:
        output.result(f"{rule.id}  {rule}  ({scope})")
    for line in added.opens:
        output.notice(f"This opens {line}")


def _add(name: str | None, targets: list[str], limits: RuleSpec, lifetime: str | None, **how: bool) -> None:
    seconds = None if lifetime is None else parse_duration(lifetime)
    _report(api.policy.add(name, _hosts(targets), limits, lifetime=seconds, **how), lifetime)


@group.command(epilog="Example: sbx policy allow github.com/acme/shop --git-push 'agent/*'")
def allow(
    targets: Targets,
    limits: Annotated[RuleSpec, _limits()],
    pull_requests: Annotated[bool, Flag("Opening pull requests on this GitHub repository.")] = False,
    lifetime: Lifetime = None,
    everywhere: Everywhere = False,
    name: Name = None,
) -> None:
    """Allow hosts, or only some requests to them. It takes effect at once.

    --git-push also allows fetching the repository, and binds every other allow for it.
    """
    _add(name, targets, limits, lifetime, everywhere=everywhere, pull_requests=pull_requests)


@group.command(epilog="Example: sbx policy deny api.example.com --path '/admin/**'")
def deny(
    targets: Targets,
    limits: Annotated[RuleSpec, _limits(deny=True)],
    lifetime: Lifetime = None,
    everywhere: Everywhere = False,
    name: Name = None,
) -> None:
    """Deny hosts or requests, whatever else allows them. Open connections are cut."""
    _add(name, targets, limits, lifetime, everywhere=everywhere, deny=True)


@group.command("rm", epilog="Example: sbx policy rm api.example.com")
def remove(
    targets: Annotated[list[str], Word("ID|RULE", "An id, or a host for all its rules.")],
    everywhere: Everywhere = False,
    name: Name = None,
) -> None:
    """Remove rules. Connections that depended on them are cut."""
    for rule in api.policy.remove(name, _hosts(targets), everywhere=everywhere):
        output.result(f"removed {rule.id}  {rule}")


@group.command(epilog="Example: sbx policy preset locked")
def preset(
    wanted: Annotated[list[str] | None, Word("NAME", "Without one, list them.", "PRESET")] = None,
    everywhere: Everywhere = False,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Choose the presets that a sandbox's rules start from. With --global, for those that have not chosen."""
    if wanted:
        output.result(f"preset: {', '.join(api.policy.set_presets(name, wanted, everywhere=everywhere))}")
        return
    found = api.policy.list_presets(name, everywhere=everywhere)
    headings = ("NAME", "ACTIVE", "ALLOWS")
    output.listing(
        found, as_json, headings, lambda each: (each.name, "yes" if each.active else "", each.description)
    )


@group.command(epilog="Example: sbx policy learn")
def learn(name: Name = None, as_json: Json = False) -> int:
    """Read the default hosts of cargo, Go and the other package clients again, in a temporary sandbox."""
    found = api.policy.learn(name)
    if as_json:
        output.as_json(found)
    else:
        rows = [(client, ", ".join(hosts) or None) for client, hosts in found.items()]
        output.table(("CLIENT", "HOSTS"), rows)
    return int(not all(found.values()))


@group.command(epilog="Example: sbx policy suggest --denied --since 1h --accept")
def suggest(
    name: Name = None,
    since: log.Since = None,
    denied: log.Denied = False,
    accept: Annotated[bool, Flag("Ask about each rule, and add those that you accept.")] = False,
    write: Annotated[bool, Flag("Add the rules to sbx.toml, for `sbx trust` to review.")] = False,
    as_json: Json = False,
) -> None:
    """Print the narrowest rules that cover the log: what no rule allowed, and what only a broad one did.

    The sandbox chose these requests. Read each command before you run it.
    """
    if as_json and (accept or write):
        raise UsageError("--json only prints", "leave out --accept and --write")
    if accept and not output.can_prompt():
        raise UsageError(
            "--accept needs a terminal to ask on", "leave it out, and run the commands that you want"
        )
    found = api.policy.suggest(name, since=log.parse_since(since), only_denied=denied)
    if as_json:
        return output.as_json([output.fields(each) | {"rule": described(each.rule)} for each in found])
    if not found:
        return output.notice("Nothing in the log needs a new rule.")
    chosen = []
    for each in found:
        output.result(f"{each.command}  # {counted(each.requests, 'request')}")
        if accept and not output.agrees("Add this rule?"):
            continue
        chosen.append(each.rule)
        if accept and not write:
            _report(api.policy.accept(name, [each]))
    if write and chosen:
        output.notice(f"Added to {api.project.add_rules(chosen)}. `sbx trust` puts that into effect.")
    return None


@group.command("ls", epilog="Example: sbx policy ls --json")
def list_rules(everywhere: Everywhere = False, name: Name = None, as_json: Json = False) -> None:
    """Show the rules in force, each with its source."""
    policy, now = api.policy.in_force(name, everywhere=everywhere), time.time()
    if as_json:
        about = output.fields(policy, "revision", "digest", "presets", "sensitive")
        output.as_json({"sandbox": policy.name or None, **about, "rules": list(map(described, policy.rules))})
        return
    whose = f'sandbox "{policy.name}"' if policy.name else "every sandbox"
    output.result(f"{whose}: revision {policy.revision}, preset {', '.join(policy.presets)}")
    if policy.sensitive:
        output.result(f"has read from {', '.join(policy.sensitive)}: all but the model API needs approval")
    rows = []
    for rule in sorted(policy.rules, key=lambda each: ("deny", "ask", "allow").index(each.effect)):
        limits = shlex.join(flag for flag in rule.flags() if flag != "--ask")
        left = f" (for {show_duration(rule.expires - now)})" if rule.expires else ""
        left += " (limits other rules, and allows nothing)" if rule.limits_only else ""
        rows.append((rule.id, rule.effect, rule.source, rule.target, (limits + left).strip()))
    output.table(("ID", "EFFECT", "SOURCE", "HOST", "LIMITS"), rows)


@group.command(epilog="Example: sbx policy check POST https://api.example.com/v1/orders")
def check(
    words: Annotated[list[str], Word("URL", "A URL, a method and a URL, or HOST:PORT for raw TCP.")],
    details: Annotated[RequestSpec, flags.Fields(flags_of(RequestSpec), RequestSpec)],
    name: Name = None,
    as_json: Json = False,
) -> int:
    """Say what would happen to a request. Exits with 0 if allowed, 3 if denied, 4 if it would be held.

    Nothing is sent and no name is resolved, so a name that leads to a private address may still be refused.
    """
    decision, revision = api.policy.check(name, words[-1], " ".join(words[:-1]), details)
    rule = decision.rule
    if as_json:
        said = output.fields(decision, "request", "effect", "reason", "hint", "mode", "rule")
        said |= {"request": str(decision.request), "rule": rule and described(rule), "revision": revision}
        output.as_json(said)
    else:
        verdict = {"allow": "allowed", "deny": "denied", "ask": "would ask"}[decision.effect]
        output.result(f"{verdict}: {decision.request if decision.allowed else decision.reason}")
        if decision.audited:
            output.result(f"audit: {decision.reason}")
        output.result(f"rule:  {rule} ({rule.source}, id {rule.id})" if rule else "rule:  none matches")
        if decision.hint:
            output.result(f"hint:  {decision.hint}")
    return _STATUS[decision.effect]


group.command("log", epilog="Example: sbx policy log --denied -f")(log.policy_log)


@group.command(epilog="Example: sbx policy prove --within company.toml")
def prove(
    within: Annotated[Path, Flag("The boundary, in the form of a preset.", "FILE")],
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


def answer(request: Pending, how: How) -> str:
    """Give the answer, and return what came of it."""
    released, item = api.policy.answer(request, how), request.item
    if how == "deny":
        return f"{'refused' if released else 'dismissed'}: {item.summary}"
    if item.kind == HELD_FILE:
        return f"approved: {item.summary}"
    if how == "always":
        return f"added: {item.remedy}" if item.remedy else f"allowed from now on: {item.summary}"
    return f"approved once{'' if released else ', for when it is sent again'}: {item.summary}"


def described_request(request: Pending) -> dict[str, Any]:
    remedy = request.item.remedy
    return output.fields(request.item) | {"sandbox": request.sandbox, "remedy": remedy and str(remedy)}


def request_cells(request: Pending) -> tuple[object, ...]:
    item = request.item
    return item.id, request.sandbox, item.state, output.age(item.time), item.count, item.summary


def _row(request: Pending) -> tuple[object, ...]:
    return *request_cells(request), request.item.remedy


@app.command(epilog="Example: sbx approve 3f9a1c --once")
def approve(
    wanted: Annotated[
        str | None,
        Word("ID", "The request to answer.", "REQUEST"),
    ] = None,
    once: Annotated[bool, Flag("Let this one request through. The default.")] = False,
    always: Annotated[bool, Flag("Allow requests like this one from now on, without asking.")] = False,
    deny: Annotated[bool, Flag("Refuse the request, or dismiss the denial.")] = False,
    show: Annotated[bool, Flag("For a change to a file: show its diff, and do not answer.")] = False,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """List the requests that wait for approval, or answer one.

    The list also has recent denials. It covers all sandboxes, unless you name one.
    """
    if once + always + deny + show > 1:
        raise UsageError("--once, --always, --deny and --show exclude each other", "give one of them")
    if wanted is None and (once or always or deny or show):
        raise UsageError("say which request to answer", "`sbx approve` lists their ids")
    found = api.policy.activity(name)
    for each in found.sandboxes:
        if each.state == "no answer":
            output.warn(each.problem)
    if wanted is None:
        headings = (*REQUEST_HEADINGS, "--always ADDS")
        output.listing(found.requests, as_json, headings, _row, NO_REQUESTS, described_request)
        return
    matches = [each for each in found.requests if each.item.id == wanted.lower()]
    if not matches:
        raise NotFoundError(f"no request has the id {wanted!r}", "`sbx approve` lists the requests")
    if len(matches) > 1:
        raise UsageError(f"several sandboxes have a request with the id {wanted}", "pick one with --name")
    if show:
        show_patch(line.encode() for line in api.policy.held_patch(matches[0]).splitlines(keepends=True))
        output.notice(
            f"`sbx approve {wanted}` makes this change. With --deny, the sandbox gets your version back."
        )
        return
    output.result(answer(matches[0], "always" if always else "deny" if deny else "once"))
