"""What a change of rules newly lets a sandbox do, in words."""

from collections.abc import Sequence

from sbx.policy import containment, presets
from sbx.policy.engine import Policy
from sbx.policy.names import Host
from sbx.policy.registries import Registries, registries_path
from sbx.policy.rules import make_rule
from sbx.policy.samples import TooComplexError
from sbx.project.file import ProjectFile
from sbx.secrets import grants, store
from sbx.secrets.store import Secret
from sbx.state.sandbox import SandboxRecord
from sbx.text import some

_MOST_WRITES = 10


def describe(before: Policy, after: Policy, secrets: Sequence[Secret]) -> list[str]:
    """Writes come first. Empty if nothing is opened."""
    bound = [
        Host(each.rpartition(":")[0].replace("**", "*").replace("*", "any"))
        for s in secrets
        for each in s.binding.hosts
    ]
    try:
        found = list(containment.excess(after, before, bound))
    except TooComplexError as error:
        return [f"more than can be worked out: {error.message}"]
    # A new range of addresses is new for every name too, which is not worth a line each.
    found = [each for each in found if "name leads to" not in each.detail or each.rule not in before.rules]
    writes, reads = (
        {_place(each): each for each in reversed(found) if each.writes == wanted} for wanted in (True, False)
    )
    places = sorted(writes)
    lines = [f"WRITES to {place}, such as {writes[place]}" for place in places[:_MOST_WRITES]]
    if more := places[_MOST_WRITES:]:
        lines.append(f"WRITES to {some(more)}")
    for secret in secrets:
        at = {
            each.request.host for each in found if secret.binding.covers(each.request.host, each.request.port)
        }
        if at:
            lines.append(f'requests with your SECRET "{secret.name}", to {some(sorted(at))}')
    if places := sorted(reads.keys() - writes.keys()):
        lines.append(f"reads from {some(places)}, such as {reads[places[0]]}")
    return lines


def _place(found: containment.Excess) -> str:
    target = found.rule.target if found.rule else found.request.host
    return "any host" if target == "**" else target


def held_secrets(sandbox: SandboxRecord) -> list[Secret]:
    return [each.secret for each in grants.granted(sandbox)]


def of_project_file(sandbox: SandboxRecord, policy: Policy, old: ProjectFile, new: ProjectFile) -> list[str]:
    """`policy` is the sandbox's own. It need not follow either file yet."""
    registries = Registries.load_or_new(registries_path(sandbox))

    def following(contents: ProjectFile) -> Policy:
        chosen = presets.checked(contents.preset) or (policy.presets if not old.preset else [presets.DEFAULT])
        rules = [r for r in policy.rules if r.source != "project" and not r.source.startswith("preset:")]
        rules += [make_rule(each, source="project") for each in contents.allowed]
        rules += [make_rule(each, source="project", deny=True) for each in contents.deny]
        return Policy([*rules, *presets.rules_of(chosen, registries)])

    held = {each.name: each for each in held_secrets(sandbox)}
    named = {name: secret for name in new.secret if (secret := store.find(name))}
    added = [secret for name, secret in named.items() if name not in held and name not in old.secret]
    lines = describe(
        following(old), following(new), [each for each in (held | named).values() if each not in added]
    )
    return lines + [f'requests with your SECRET "{s.name}", to {some(s.binding.hosts)}' for s in added]
