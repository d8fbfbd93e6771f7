"""sbx policy: the commands that change rules. Those that look are in policy_views."""

import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from sbx.cli import output, policy_views
from sbx.cli.common import Json, Name
from sbx.cli.policy_views import Everywhere
from sbx.config.units import parse_duration, parse_size
from sbx.errors import SbxError, UsageError
from sbx.state import store

if TYPE_CHECKING:
    from sbx.policy.rules import Rule, RuleSpec

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(
    group,
    name="policy",
    help="Say what a sandbox may reach. Deny beats ask, ask beats allow, and no rule means deny.",
    epilog="Example: sbx policy allow api.example.com --method GET,HEAD",
)

Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="RULE...",
        help="example.com, example.com:5432, '*.example.com', '**.example.com', 10.0.0.0/8:5432, or a URL.",
    ),
]
Methods = Annotated[
    list[str] | None, typer.Option("--method", metavar="GET,HEAD", help="Only these methods.")
]
Paths = Annotated[
    list[str] | None,
    typer.Option("--path", metavar="GLOB", help="Only these paths: * is within a segment, ** is any depth."),
]
Types = Annotated[
    list[str] | None, typer.Option("--content-type", metavar="TYPE", help="Only bodies of these types.")
]
Refs = Annotated[
    list[str] | None,
    typer.Option("--git-push", metavar="REFGLOB", help="Pushes to these branches or refs of the repository."),
]
Lifetime = Annotated[str | None, typer.Option("--for", metavar="TIME", help="End the rule after 30m, 1h...")]
AuditOnly = Annotated[
    bool, typer.Option("--audit-only", help="Log what breaks the rule, and let it through.")
]


def _hosts(targets: list[str]) -> list[str]:
    """Also takes `network HOST,HOST`, as Docker Sandboxes spells it."""
    from sbx.policy.rules import split_hosts

    if targets == ["network"]:
        raise UsageError("no host was given", "sbx policy allow network example.com")
    return split_hosts(targets[1:] if targets[0] == "network" else targets)


def _add(
    targets: list[str],
    spec: "RuleSpec",
    *,
    deny: bool,
    lifetime: str | None,
    name: str | None,
    everywhere: bool,
) -> None:
    from msgspec.structs import replace

    from sbx.cli import policy_changes as changes
    from sbx.policy.rules import make_rule

    if lifetime is not None and parse_duration(lifetime) <= 0:
        raise UsageError("a rule cannot last no time at all", "give --for like 30m or 1h")
    expires = None if lifetime is None else time.time() + parse_duration(lifetime)
    source = "global" if everywhere else "sandbox"
    added = [
        make_rule(replace(spec, host=h), deny=deny, source=source, expires=expires) for h in _hosts(targets)
    ]
    sandbox = changes.scope(name, everywhere)
    if sandbox and spec.tunnel:
        changes.check_tunnels(sandbox, added)
    with changes.changing(sandbox) as stored:
        stored.add(added)
    whom = f'sandbox "{sandbox.name}"' if sandbox else "every sandbox"
    whom += ", once it is created" if sandbox and sandbox.created is None else ""
    for rule in added:
        output.result(f"{rule.id}  {rule}  ({whom}{f', for {lifetime}' if lifetime else ''})")
    if sandbox:
        changes.warn_if_overruled(sandbox, added)


@group.command(epilog="Example: sbx policy allow github.com/acme/shop --git-push 'agent/*'")
def allow(
    targets: Targets,
    method: Methods = None,
    path: Paths = None,
    content_type: Types = None,
    git_push: Refs = None,
    git_delete: Annotated[bool, typer.Option("--git-delete", help="Those refs may be deleted too.")] = False,
    ask: Annotated[bool, typer.Option("--ask", help="Hold each request for `sbx approve`.")] = False,
    tunnel: Annotated[
        bool, typer.Option("--tunnel", help="Do not inspect TLS, for clients that pin.")
    ] = False,
    allow_private_ip: Annotated[
        bool, typer.Option("--allow-private-ip", help="The name may resolve to a private address.")
    ] = False,
    max_request: Annotated[str | None, typer.Option(metavar="SIZE", help="The largest request body.")] = None,
    max_response: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The largest response body.")
    ] = None,
    lifetime: Lifetime = None,
    audit_only: AuditOnly = False,
    everywhere: Everywhere = False,
    name: Name = None,
) -> None:
    """Allow hosts, or only some requests to them. It takes effect at once.

    --git-push also allows fetching the repository, and binds every other allow for it.
    """
    from sbx.policy.rules import RuleSpec

    spec = RuleSpec(
        host="",
        method=method or [],
        path=path or [],
        content_type=content_type or [],
        git_push=git_push or [],
        git_delete=git_delete,
        ask=ask,
        tunnel=tunnel,
        allow_private_ip=allow_private_ip,
        audit_only=audit_only,
        max_request=None if max_request is None else parse_size(max_request),
        max_response=None if max_response is None else parse_size(max_response),
    )
    _add(targets, spec, deny=False, lifetime=lifetime, name=name, everywhere=everywhere)


@group.command(epilog="Example: sbx policy deny api.example.com --path '/admin/**'")
def deny(
    targets: Targets,
    method: Methods = None,
    path: Paths = None,
    content_type: Types = None,
    git_push: Refs = None,
    lifetime: Lifetime = None,
    audit_only: AuditOnly = False,
    everywhere: Everywhere = False,
    name: Name = None,
) -> None:
    """Deny hosts or requests, whatever else allows them. Open connections are cut."""
    from sbx.policy.rules import RuleSpec

    spec = RuleSpec(
        host="",
        method=method or [],
        path=path or [],
        content_type=content_type or [],
        git_push=git_push or [],
        audit_only=audit_only,
    )
    _add(targets, spec, deny=True, lifetime=lifetime, name=name, everywhere=everywhere)


def _rule_ids(ctx: typer.Context, incomplete: str) -> list[str]:
    from sbx.policy import store as rules

    sandbox = store.lookup(ctx.params.get("name"))
    everywhere = ctx.params.get("everywhere")
    found = rules.read(None if everywhere else sandbox).rules if everywhere or sandbox else []
    return sorted({word for rule in found for word in (rule.id, rule.target) if word.startswith(incomplete)})


def _named(word: str, rules: "Sequence[Rule]") -> "list[Rule]":
    """By id, by host for all its rules, or by the URL that made one."""
    from sbx.policy.rules import RuleSpec, make_rule

    if re.fullmatch("[0-9a-f]{8}", word):
        return [rule for rule in rules if word in (rule.id, rule.target)]
    like = make_rule(word, deny=True)
    repository = make_rule(RuleSpec(host=word, git_push=["*"]), deny=True)
    return [
        rule
        for rule in rules
        if rule.target == like.target
        and (not like.paths or rule.paths == (repository if rule.git_push else like).paths)
    ]


@group.command("rm", epilog="Example: sbx policy rm api.example.com")
def remove(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="ID|RULE...", help="An id, or a host for all its rules.", autocompletion=_rule_ids
        ),
    ],
    everywhere: Everywhere = False,
    name: Name = None,
) -> None:
    """Remove rules. Connections that depended on them are cut."""
    from sbx.cli import policy_changes as changes
    from sbx.policy import store as rules

    sandbox = None if everywhere else changes.existing_or_planned(name)
    own = [rule for rule in rules.read(sandbox).rules if rule.source in ("sandbox", "global")]
    removed: dict[str, Rule] = {}
    for word in _hosts(targets):
        if not (found := _named(word, own)):
            raise _not_removable(word, _named(word, changes.effective(sandbox).rules) if sandbox else [])
        removed |= {rule.id: rule for rule in found}
    with changes.changing(sandbox) as stored:
        stored.rules = [rule for rule in stored.rules if rule.id not in removed]
    for rule in removed.values():
        output.result(f"removed {rule.id}  {rule}")


def _not_removable(word: str, elsewhere: "list[Rule]") -> SbxError:
    if not elsewhere:
        return SbxError(f"there is no rule {word!r}", "`sbx policy ls` lists the rules and their ids")
    rule = elsewhere[0]
    hints = {
        "global": f"sbx policy rm --global {rule.id}",
        "project": "change it in sbx.toml, then `sbx trust`",
    }
    overrule = f"`sbx policy deny {rule.target}` overrules it"
    return SbxError(f"the rule `{rule}` comes from {rule.source}", hints.get(rule.source, overrule))


def preset_names(incomplete: str) -> list[str]:
    from sbx.policy import presets

    return [name for name in presets.available() if name.startswith(incomplete)]


@group.command(epilog="Example: sbx policy preset locked")
def preset(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Without one, list them.", autocompletion=preset_names),
    ] = None,
    everywhere: Everywhere = False,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Choose the presets that a sandbox's rules start from. With --global, for those that have not chosen."""
    from sbx.cli import policy_changes as changes
    from sbx.policy import presets
    from sbx.policy import store as rules

    if names:
        chosen = presets.checked(names)
        with changes.changing(changes.scope(name, everywhere)) as stored:
            stored.presets = chosen
        output.result(f"preset: {', '.join(chosen)}")
        return
    own = rules.PolicyFile() if everywhere else rules.read(changes.existing_or_planned(name))
    active = rules.chosen_presets(rules.read(None), own)
    rows = [(each, each in active, presets.read(each).description) for each in sorted(presets.available())]
    if as_json:
        output.as_json([dict(zip(("name", "active", "description"), row, strict=True)) for row in rows])
    else:
        output.table(("NAME", "ACTIVE", "ALLOWS"), [(n, "yes" if on else "", text) for n, on, text in rows])


group.add_typer(policy_views.commands)
