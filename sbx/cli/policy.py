"""sbx policy: the commands that change rules. Those that look are in policy_views."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from sbx import api
from sbx.api.rules import RULE_FIELDS, RuleSpec
from sbx.cli import flags, log, names, output, policy_views
from sbx.cli.declared_flags import expand
from sbx.cli.flags import Json, Name
from sbx.cli.policy_views import Everywhere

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
        metavar="RULE",
        help="example.com, example.com:5432, '*.example.com', '**.example.com', 10.0.0.0/8:5432, or a URL.",
    ),
]
Lifetime = Annotated[str | None, typer.Option("--for", metavar="TIME", help="End the rule after 30m, 1h...")]


def _with_limits(command: Callable[..., None], deny: bool = False) -> Callable[..., None]:
    """Gives a command the flags of a rule, in place of its parameter `limits`."""
    offered = {key: field for key, field in RULE_FIELDS.items() if not (deny and field.allow_only)}
    return expand(command, "limits", offered, partial(RuleSpec, host=""))


def _hosts(targets: list[str]) -> list[str]:
    """Also takes `network HOST,HOST`, as Docker Sandboxes spells it."""
    if targets == ["network"]:
        raise api.UsageError("no host was given", "sbx policy allow network example.com")
    return targets[1:] if targets[0] == "network" else targets


def _report(added: "api.policy.AddedRules", lifetime: str | None = None) -> None:
    scope = f'sandbox "{added.sandbox}"' if added.sandbox else "every sandbox"
    scope += ", once it is created" * added.pending + f", for {lifetime}" * bool(lifetime)
    for rule in added.rules:
        output.result(f"{rule.id}  {rule}  ({scope})")
    sys.stdout.flush()
    for line in added.opens:
        output.notice(f"This opens {line}")


@group.command(epilog="Example: sbx policy allow github.com/acme/shop --git-push 'agent/*'")
@_with_limits
def allow(
    targets: Targets,
    limits: RuleSpec,
    pull_requests: Annotated[
        bool, typer.Option("--pull-requests", help="Opening pull requests on this GitHub repository.")
    ] = False,
    lifetime: Lifetime = None,
    everywhere: Everywhere = False,
    name: Name = None,
) -> None:
    """Allow hosts, or only some requests to them. It takes effect at once.

    --git-push also allows fetching the repository, and binds every other allow for it.
    """
    added = api.policy.add(
        name,
        _hosts(targets),
        limits,
        lifetime=flags.duration(lifetime),
        everywhere=everywhere,
        pull_requests=pull_requests,
    )
    _report(added, lifetime)


@group.command(epilog="Example: sbx policy deny api.example.com --path '/admin/**'")
@partial(_with_limits, deny=True)
def deny(
    targets: Targets,
    limits: RuleSpec,
    lifetime: Lifetime = None,
    everywhere: Everywhere = False,
    name: Name = None,
) -> None:
    """Deny hosts or requests, whatever else allows them. Open connections are cut."""
    seconds = flags.duration(lifetime)
    added = api.policy.add(name, _hosts(targets), limits, deny=True, lifetime=seconds, everywhere=everywhere)
    _report(added, lifetime)


@group.command("rm", epilog="Example: sbx policy rm api.example.com")
def remove(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="ID|RULE", help="An id, or a host for all its rules.", autocompletion=names.rules
        ),
    ],
    everywhere: Everywhere = False,
    name: Name = None,
) -> None:
    """Remove rules. Connections that depended on them are cut."""
    for rule in api.policy.remove(name, _hosts(targets), everywhere=everywhere):
        output.result(f"removed {rule.id}  {rule}")


@group.command(epilog="Example: sbx policy preset locked")
def preset(
    wanted: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", help="Without one, list them.", autocompletion=names.presets),
    ] = None,
    everywhere: Everywhere = False,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Choose the presets that a sandbox's rules start from. With --global, for those that have not chosen."""
    if wanted:
        output.result(f"preset: {', '.join(api.policy.set_presets(name, wanted, everywhere=everywhere))}")
        return
    found = api.policy.list_presets(name, everywhere=everywhere)
    if as_json:
        output.as_json(found)
    else:
        output.table(
            ("NAME", "ACTIVE", "ALLOWS"),
            [(each.name, "yes" * each.active, each.description) for each in found],
        )


@group.command(epilog="Example: sbx policy learn")
def learn(name: Name = None, as_json: Json = False) -> int:
    """Read the default hosts of cargo, Go and the other package clients again, in a temporary sandbox."""
    found = api.policy.learn(name)
    if as_json:
        output.as_json(found)
    else:
        output.table(
            ("CLIENT", "HOSTS"), [(client, ", ".join(hosts) or None) for client, hosts in found.items()]
        )
    return int(not all(found.values()))


@group.command(epilog="Example: sbx policy suggest --denied --since 1h --accept")
def suggest(
    name: Name = None,
    since: log.Since = None,
    denied: log.Denied = False,
    accept: Annotated[
        bool, typer.Option("--accept", help="Ask about each rule, and add those that you accept.")
    ] = False,
    write: Annotated[
        bool, typer.Option("--write", help="Add the rules to sbx.toml, for `sbx trust` to review.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the narrowest rules that cover the log: what no rule allowed, and what only a broad one did.

    The sandbox chose these requests. Read each command before you run it.
    """
    if as_json and (accept or write):
        raise api.UsageError("--json only prints", "leave out --accept and --write")
    if accept and not output.can_prompt():
        raise api.UsageError(
            "--accept needs a terminal to ask on", "leave it out, and run the commands that you want"
        )
    found = api.policy.suggest(name, since=log.parse_since(since), only_denied=denied)
    if as_json:
        return output.as_json(
            [output.fields(each) | {"rule": policy_views.described(each.rule)} for each in found]
        )
    if not found:
        return output.notice("Nothing in the log needs a new rule.")
    chosen = []
    for each in found:
        output.result(f"{each.command}  # {api.counted(each.requests, 'request')}")
        sys.stdout.flush()
        if accept and not output.agrees("Add this rule?"):
            continue
        chosen.append(each.rule)
        if accept and not write:
            _report(api.policy.accept(name, [each]))
    if write and chosen:
        output.notice(f"Added to {api.project.add_rules(chosen)}. `sbx trust` puts that into effect.")
    return None


group.add_typer(policy_views.commands)
