"""Changing and checking network rules, and answering the requests that wait for approval.

Where `everywhere` is true, a call is about the rules that all sandboxes share. Rules can be added before
their sandbox exists. The HTTP client and the comparison of policies are slow to import, so they load on use.
"""

import contextlib
import functools
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from sbx.base import events
from sbx.base.errors import NotFoundError, NotRunningError, SbxError, UsageError
from sbx.base.text import one_line, some
from sbx.config.settings import load_settings
from sbx.http.names import Host, authority, canonical_host, own_addresses, split_authority
from sbx.http.urlpaths import read_path
from sbx.policy import package_hosts, presets
from sbx.policy import store as rules
from sbx.policy.approvals import HELD_FILE, How, Item, Pending, Traffic, answer_approval, policy_status
from sbx.policy.decision import Decision, RefUpdate, Request, RequestSpec
from sbx.policy.engine import Policy
from sbx.policy.matching import generalise, narrowest
from sbx.policy.package_hosts import effective
from sbx.policy.rules import (
    INHERITED,
    Operation,
    Rule,
    RuleSpec,
    git_operation,
    make_rule,
    parse_target,
    split_hosts,
)
from sbx.sandbox import client, following, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded, local_only
from sbx.secrets import grants
from sbx.secrets import store as secret_store
from sbx.secrets.store import Secret
from sbx.vm.status import memory_used, state_of


class AddedRules(msgspec.Struct):
    rules: list[Rule]
    # None for every sandbox.
    sandbox: str | None
    # Whether that sandbox is yet to be created.
    pending: bool
    # What can be done now that could not before, a line each.
    opens: list[str] = []


class PresetInfo(msgspec.Struct):
    name: str
    active: bool
    description: str


class Counterexample(msgspec.Struct):
    """A request that the policy permits and the boundary does not."""

    request: str
    host: str
    writes: bool
    rule: Rule | None


class Suggestion(msgspec.Struct):
    command: str
    requests: int
    rule: Rule


@forwarded("policy.in_force", via="rules")
def in_force(name: str | None, *, everywhere: bool = False) -> Policy:
    if not everywhere:
        return effective(store.existing_or_planned(name))
    stored, chosen = rules.read(None), tuple(rules.presets_of(None))
    return Policy(stored.rules, revision=stored.revision, presets=chosen).at(time.time())


@forwarded("policy.stored_rules", via="rules")
def stored_rules(name: str | None, *, everywhere: bool = False) -> list[Rule]:
    return rules.read(None if everywhere else store.existing_or_planned(name)).rules


@forwarded("policy.add", via="rules")
def add(
    name: str | None,
    targets: Sequence[str],
    limits: RuleSpec | None = None,
    *,
    deny: bool = False,
    lifetime: float | None = None,
    everywhere: bool = False,
    pull_requests: bool = False,
) -> AddedRules:
    """Add a rule for each host or URL, narrowed by `limits`, whose own host is ignored.

    With `pull_requests`, each target is a GitHub repository, and the rules allow opening one there.
    """
    if lifetime is not None and lifetime <= 0:
        raise UsageError("--for must be longer than zero", "write it like 30m or 1h")
    expires = None if lifetime is None else time.time() + lifetime
    limits, source = limits or RuleSpec(host=""), "global" if everywhere else "sandbox"
    specs = [replace(limits, host=host) for host in split_hosts(list(targets))]
    if pull_requests:
        specs = [each for spec in specs for each in _pull_request_rules(spec)]
    added = [make_rule(spec, deny=deny, source=source, expires=expires) for spec in specs]
    return _add(None if everywhere else store.reserve(name), added)


@forwarded("policy.accept")
def accept(name: str | None, suggested: Sequence[Suggestion]) -> AddedRules:
    return _add(store.reserve(name), [each.rule for each in suggested])


@contextlib.contextmanager
def _changing(sandbox: SandboxRecord | None) -> Iterator[rules.PolicyFile]:
    """The change is recorded first, and is in force when the block ends."""
    with rules.recorded(sandbox) as stored:
        yield stored
    if sandbox:
        client.reload(sandbox)
        return
    client.reload_all()
    if store.stubs():
        from sbx.remote.operations import spread_rules

        spread_rules()


def _add(sandbox: SandboxRecord | None, added: list[Rule]) -> AddedRules:
    if sandbox and any(rule.tunnel for rule in added):
        _check_tunnels(sandbox, added)
    before = rules.load(sandbox) if sandbox else in_force(None, everywhere=True)
    with _changing(sandbox) as stored:
        stored.add(added)
        if sandbox and rules.Answered.file(sandbox).exists():  # added by hand, they hold for its tasks too
            with rules.Answered.editing(sandbox) as answered:
                for rule in added:
                    answered.rules.pop(rule.id, None)
    opens = []
    if any(rule.opens for rule in added):
        secrets = [each.secret for each in grants.granted(sandbox)] if sandbox else []
        opens = describe_openings(before, Policy([*added, *before.rules]), secrets)
    if sandbox is None:
        return AddedRules(added, None, False, opens)
    _warn_if_overruled(sandbox, added)
    return AddedRules(added, sandbox.name, sandbox.created is None, opens)


def _connections(added: list[Rule]) -> Iterator[tuple[Rule, Request]]:
    """One that each rule is meant to let through, where it names a single host."""
    for rule in added:
        if rule.opens and "*" not in rule.host and "/" not in rule.host:
            programs = tuple((each, True) for each in rule.programs)
            yield rule, Request(canonical_host(rule.host), rule.port or 443, programs=programs)


def _check_tunnels(sandbox: SandboxRecord, added: list[Rule]) -> None:
    policy = Policy([*added, *effective(sandbox).rules])
    for _, request in _connections(added):
        if secrets := grants.secrets_at(sandbox, request.host, request.port):
            raise UsageError(
                f'{request.host} has the secret "{secrets[0]}", and so is never tunnelled',
                f"leave out --tunnel, or `sbx secret revoke {secrets[0]}`",
            )
        decision = policy.decide(request)
        if decision.effect != "deny" and decision.mode != "tunnel":
            raise UsageError(
                f"{request.host} has a rule on its requests, and so is never tunnelled",
                "leave out --tunnel, or remove that rule; `sbx policy ls` shows it",
            )


def _warn_if_overruled(sandbox: SandboxRecord, added: list[Rule]) -> None:
    policy = rules.load(sandbox)
    for rule, request in _connections(added):
        decision = policy.decide(request)
        if request.host.address:
            decision = policy.check_address(decision, request.host.address)
        asking = replace(rule, effect="ask").id
        if request.host == "localhost":
            events.warn("localhost is the guest's own; the host's loopback is host.sbx.internal:PORT")
        elif decision.effect == "deny":
            events.warn(f"this rule has no effect: {decision.reason} ({decision.hint})")
        elif rule.effect == "allow" and any(each.id == asking for each in policy.rules if each.ask):
            events.warn(f"these requests are still held by --ask ({policy.command(f'policy rm {asking}')})")


@forwarded("policy.remove", via="rules")
def remove(name: str | None, targets: Sequence[str], *, everywhere: bool = False) -> list[Rule]:
    """Each target is a rule's id, a host for all its rules, or the URL that made one. Removes all or none."""
    sandbox = None if everywhere else store.existing_or_planned(name)
    own = [rule for rule in rules.read(sandbox).rules if rule.source in ("sandbox", "global")]
    stand_ins = list(map(following.stand_in, following.all_followers(sandbox))) if sandbox else []
    own += [rule for each in stand_ins for rule in rules.read(each).rules]
    removed: dict[str, Rule] = {}
    for word in split_hosts(list(targets)):
        if not (found := _named(word, own)):
            raise _not_removable(word, effective(sandbox) if sandbox else Policy())
        removed |= {rule.id: rule for rule in found}
    for each in (each for each in stand_ins if each.folder.exists()):
        with rules.recorded(each) as stored:
            stored.rules = [rule for rule in stored.rules if rule.id not in removed]
    with _changing(store.reserve(name) if stand_ins else sandbox) as stored:
        stored.rules = [rule for rule in stored.rules if rule.id not in removed]
    return list(removed.values())


def _named(word: str, among: Sequence[Rule]) -> list[Rule]:
    if re.fullmatch("[0-9a-f]{8}", word):
        return [rule for rule in among if word in (rule.id, rule.target)]
    like = make_rule(word, deny=True)
    repository = make_rule(RuleSpec(host=word, git_push=["*"]), deny=True)
    return [
        rule
        for rule in among
        if rule.target == like.target
        and (not like.paths or rule.paths == (repository if rule.git_push else like).paths)
    ]


def _not_removable(word: str, policy: Policy) -> SbxError:
    rule = next(iter(_named(word, policy.rules)), None)
    if rule is None:
        return NotFoundError(f"there is no rule {word!r}", "`sbx policy ls` lists the rules and their ids")
    overrule = f"`sbx policy deny {rule.target}` overrules it"
    if rule.source == INHERITED:
        only_here = f"; for this task alone, `{policy.command(f'policy deny {rule.target}')}`"
        hint = policy.removal(rule) + (only_here if rule.opens else "")
        return SbxError(f"the rule `{rule}` is the project's", hint)
    hint = policy.removal(rule) if rule.source in ("global", "project") else overrule
    return SbxError(f"the rule `{rule}` comes from {rule.source}", hint)


def preset_names() -> list[str]:
    return list(presets.available())


@forwarded("policy.list_presets", via="rules")
def list_presets(name: str | None, *, everywhere: bool = False) -> list[PresetInfo]:
    active = rules.presets_of(None if everywhere else store.existing_or_planned(name))
    return [
        PresetInfo(each, each in active, presets.read(each).description) for each in sorted(preset_names())
    ]


@forwarded("policy.set_presets", via="rules")
def set_presets(name: str | None, wanted: list[str], *, everywhere: bool = False) -> list[str]:
    chosen = presets.checked(wanted)
    sandbox = None if everywhere else store.reserve(name)
    with _changing(sandbox) as stored:
        stored.presets = chosen
    if sandbox and sandbox.created:  # a new one learns them as it starts
        from sbx.lifecycle.reconcile import builder

        package_hosts.ensure_client_hosts(sandbox, builder)
    return chosen


@forwarded("policy.learn")
def learn(name: str | None) -> dict[str, list[str]]:
    """Read the default hosts of the package clients in a sandbox's presets again. Returns them by client."""
    from sbx.lifecycle.reconcile import builder

    if clients := presets.clients_of(in_force(name).presets):
        package_hosts.learn(clients, builder, again=True)
        client.reload_all()
    return {each: presets.learned_hosts()[each].targets for each in clients}


@local_only("A proof", "run it on that machine")
def prove(name: str | None, boundary: Path) -> list[Counterexample]:
    """Empty if all that the policy permits, now or once rules have expired, is permitted by that file too.

    The file has the form of a preset.
    """
    from sbx.policy.containment import excess

    if not boundary.is_file():
        raise NotFoundError(f"there is no file {boundary}", "give a TOML file that has the form of a preset")
    sandbox = store.existing_or_planned(name)
    policy = effective(sandbox)
    within = Policy(presets.rules_in(boundary, package_hosts.known_registries(sandbox)))
    moments = sorted({rule.expires for rule in policy.rules if rule.expires})
    policies = [*map(policy.at, reversed(moments)), policy]
    last = {(each.request.host, each.writes): each for then in policies for each in excess(then, within)}
    found = [Counterexample(str(each), str(host), each.writes, each.rule) for (host, _), each in last.items()]
    return sorted(found, key=lambda each: (not each.writes, each.host))


@forwarded("policy.check")
def check(name: str | None, url: str, method: str, details: RequestSpec) -> tuple[Decision, int]:
    """What the proxy would do, and the policy's revision. Nothing is sent, and no name is resolved.

    A URL without a method is a GET. HOST:PORT is a connection.
    """
    request = details.request(method, url)
    sandbox = store.existing_or_planned(name)
    policy, has_secret = effective(sandbox), bool(grants.secrets_at(sandbox, request.host, request.port))
    named = policy.rules_at(request.host, request.port).programs
    programs = tuple((each, (each, True) in request.programs) for each in named)
    request = replace(request, has_secret=has_secret, programs=programs)
    decision = policy.decide(request)
    if decision.needs_operations:
        decision = replace(decision, hint="name them, like --graphql mutation:addComment")
    if decision.needs_refs:
        decision = policy.decide(replace(request, refs=()))
    if request.host.address:
        mapped = (each for each in load_settings().network.hosts if "*" not in each)
        if (request.host, request.port) not in {split_authority(each, request.port) for each in mapped}:
            decision = policy.check_address(decision, request.host.address, own_addresses())
    return decision, policy.revision


@forwarded("policy.suggest")
def suggest(name: str | None, *, since: float | None = None, only_denied: bool = False) -> list[Suggestion]:
    """The narrowest rules that cover the log. The guest chose these requests, so review them."""
    from sbx.audit import operations as audit

    trail = audit.find_trail(name)
    if (sandbox := store.lookup(trail.id)) is None:
        raise NotFoundError(
            f'sandbox "{trail.name}" was removed, and its rules with it', "`sbx policy log` still works"
        )
    policy = effective(sandbox)
    found = narrowest_rules(policy, audit.records(trail, ["egress"], since=since), only_denied)
    return [Suggestion(policy.command(f"policy {rule}"), count, rule) for rule, count in found]


# Requests that wait for the user's answer or were just refused, and each sandbox's traffic.

_ORDER = ("held", "unanswered", "denied")


class Activity(msgspec.Struct):
    sandboxes: list[Traffic]
    # What is held comes first, then the newest.
    requests: list[Pending]


@forwarded("policy.activity", cluster="activity")
def activity(name: str | None = None, *, timeout: float = 5) -> Activity:
    """Of all sandboxes, or of one. One that hangs delays no other, and has the state "no answer"."""
    sandboxes = store.sandboxes() if name is None else [store.require(name)]
    with ThreadPoolExecutor(max(len(sandboxes), 1)) as pool:
        found = list(pool.map(lambda each: _ask(each, timeout), sandboxes))
    requests = [Pending(traffic.id, traffic.name, item) for traffic, items in found for item in items]
    requests.sort(key=lambda each: (_ORDER.index(each.item.state), -each.item.time))
    return Activity([traffic for traffic, _ in found], requests)


def _ask(sandbox: SandboxRecord, timeout: float) -> tuple[Traffic, list[Item]]:
    try:
        traffic = Traffic(sandbox.id, sandbox.name, state_of(sandbox), memory_used(sandbox))
    except (SbxError, OSError) as error:
        traffic = Traffic(sandbox.id, sandbox.name, "unknown", problem=str(error))
    try:
        status = policy_status.using(timeout=timeout)(sandbox)
    except NotRunningError:
        return traffic, _held_files(sandbox)
    except (SbxError, OSError) as error:
        silent = f'the supervisor of "{sandbox.name}" does not answer'
        return Traffic(sandbox.id, sandbox.name, "no answer", problem=getattr(error, "message", silent)), []
    items = status.items + _held_files(sandbox)
    held, problem = sum(item.state == "held" for item in items), status.problem or traffic.problem
    return replace(traffic, held=held, problem=problem, **status.totals), items


def _held_files(sandbox: SandboxRecord) -> list[Item]:
    from sbx.workspace.sync.record import SyncState

    try:
        held = [each for each in SyncState.of(sandbox).held if not each.is_answered(sandbox)]
    except SbxError:
        return []
    return [
        Item(
            id=each.id,
            state="held",
            kind=HELD_FILE,
            summary=str(each),
            time=each.time,
            reason=one_line(each.why),
            digest=each.new,
        )
        for each in held
    ]


@forwarded("policy.held_patch")
def held_patch(request: Pending) -> str:
    """What approving a change to a file would do."""
    from sbx.workspace.sync import held_changes

    if request.item.kind != HELD_FILE:
        raise UsageError(f"{request.item.id} is not a change to a file", "`sbx approve --json` describes it")
    return held_changes.patch(store.require(request.sandbox_id), request.item.id)


@forwarded("policy.answer")
def answer(request: Pending, how: How) -> bool:
    """Returns whether the guest was still waiting. Otherwise an approval applies when it is sent again."""
    if request.item.kind == HELD_FILE:
        from sbx.workspace.sync import held_changes

        if how == "always":
            raise UsageError("changes to files are approved one at a time", "leave out --always")
        held_changes.answer(store.require(request.sandbox_id), request.item.id, how == "once")
        return True
    return answer_approval(store.require(request.sandbox_id), request.item.id, how)


# The rules that let a sandbox open pull requests on one GitHub repository.

_QUERY = "query($owner: String!, $name: String!) { repository(owner: $owner, name: $name) { id } }"


def _pull_request_rules(spec: RuleSpec) -> list[RuleSpec]:
    """`spec.host` is the repository. If `spec` allows pushes to it, it is among the rules."""
    host, port, path = parse_target(spec.host)
    named = re.fullmatch(r"/([\w-]+)/(\.?[\w-][\w.-]*?)(?:\.git)?/?", path, re.ASCII)
    if not named or "*" in host:
        raise UsageError("--pull-requests needs one repository", "write it like github.com/acme/shop")
    shared = RuleSpec(host="", ask=spec.ask, program=spec.program, allow_private_ip=spec.allow_private_ip)
    if replace(spec, host="", git_push=[], git_delete=False) != shared:
        raise UsageError(
            "--pull-requests already says which requests match",
            "it goes only with --git-push, --ask, --program, --allow-private-ip and --for",
        )
    # GitHub Enterprise Server has its API below the web site.
    api, rest, graphql = (
        ("api.github.com", "", "/graphql") if host == "github.com" else (host, "/api/v3", "/api/graphql")
    )
    owner, name = named.groups()
    node = _node_id(api, port or 443, graphql, owner, name)
    shared = replace(shared, host=authority(api, port))
    return [
        *([spec] if spec.git_push else []),
        replace(shared, path=[graphql], graphql=[f"mutation:createPullRequest:input.repositoryId={node}"]),
        replace(shared, method=["POST"], path=[f"{rest}/repos/{owner}/{name}/pulls"]),
    ]


def _node_id(host: str, port: int, path: str, owner: str, name: str) -> str:
    """GraphQL names a repository only by this. The API answers nobody who has no token."""
    import httpx2

    from sbx.http.transports import Transport

    usable = (each for each in secret_store.stored().values() if each.binding.covers(host, port))
    secret = next((each for each in usable if each.binding.git_user), None)
    if secret is None:
        flags = "github" if host == "api.github.com" else f"NAME --host {host} --git-user x-access-token"
        raise SbxError(f"looking up {owner}/{name} needs a secret for {host}", f"sbx secret set {flags}")
    try:
        with httpx2.Client(transport=Transport(load_settings().network), timeout=30) as http:
            answer = http.post(
                f"https://{authority(host, port)}{path}",
                json={"query": _QUERY, "variables": {"owner": owner, "name": name}},
                headers={"authorization": f"Bearer {secret_store.read(secret)}"},
            )
        return str(answer.json()["data"]["repository"]["id"])
    except httpx2.TransportError as error:
        raise SbxError(f"{host} cannot be reached: {error}", "`sbx doctor` checks the network") from None
    except (ValueError, KeyError, TypeError):
        raise SbxError(
            f"{host} shows no repository {owner}/{name} (status {answer.status_code})",
            f'check the name, and that secret "{secret.name}" may read it',
        ) from None


# What a change of rules newly lets a sandbox do, in words.

_MOST_WRITES = 10


def describe_openings(before: Policy, after: Policy, secrets: Sequence[Secret]) -> list[str]:
    """Writes come first. Empty if nothing is opened."""
    from sbx.policy.containment import TooComplexError, excess

    patterns = [each.rpartition(":")[0] for secret in secrets for each in secret.binding.hosts]
    bound = [Host(each.replace("**", "*").replace("*", "any")) for each in patterns]
    try:
        found = list(excess(after, before, bound))
    except TooComplexError as error:
        return [f"more than sbx can list: {error.message}"]
    # A new range of addresses is new for every name too, which is not worth a line each.
    found = [each for each in found if "name leads to" not in each.detail or each.rule not in before.rules]
    writes, reads = (
        {each.place: each for each in reversed(found) if each.writes == wanted} for wanted in (True, False)
    )
    places = sorted(writes)
    lines = [f"WRITES to {place}, such as {writes[place]}" for place in places[:_MOST_WRITES]]
    if more := places[_MOST_WRITES:]:
        lines.append(f"WRITES to {some(more)}")
    reached = {(each.request.host, each.request.port) for each in found}
    for secret in secrets:
        at = {host for host, port in reached if secret.binding.covers(host, port)}
        if at:
            lines.append(f'requests with your SECRET "{secret.name}", to {some(sorted(at))}')
    if places := sorted(reads.keys() - writes.keys()):
        lines.append(f"reads from {some(places)}, such as {reads[places[0]]}")
    return lines


# The rules that a log suggests.

_MAX_PATHS = 5000


def _request(policy: Policy, record: Mapping[str, Any]) -> Request | None:
    """None for a condensed record that has lost its path."""
    method, path = record.get("method", ""), record.get("path", "")
    if "port" not in record or (method and not path):
        return None
    try:
        host = canonical_host(record["host"])
    except SbxError:
        return None
    target = f"{path}?service=git-receive-pack" if "push" in record else path
    refs = tuple(map(RefUpdate.named, record.get("refs", ())))
    named = policy.rules_at(host, record["port"]).programs
    return Request(
        host,
        record["port"],
        method,
        target,
        refs=refs,
        upgrade="upgrade" in record,
        operations=tuple(map(Operation.named, record.get("graphql", ()))) or None,
        programs=tuple((each, each in record.get("programs", ())) for each in named),
        package_client="package_client" in record,
    )


def _wanted(policy: Policy, request: Request, was_denied: bool, denied_only: bool) -> Rule | None:
    """A rule to suggest, if no rule covers the request or only a much broader one does."""
    decision = policy.decide(request)
    by = decision.rule
    if request.operations and decision.remedy:
        # The log has no arguments, so a rule that names one cannot be seen to match.
        return decision.remedy if was_denied else None
    if decision.remedy and request.method and decision.remedy.host != request.host:
        return decision.remedy  # for the host of a Go module
    if not decision.remedy:
        # Skip requests that a deny rule blocks on purpose, and denials that a newer rule has since allowed.
        if not decision.allowed or was_denied or by is None:
            return None
        if not decision.audited and (denied_only or by.selective or by.source.startswith("profile:")):
            return None
    path = read_path(request.path)
    rule = narrowest(request, git_operation(request.method, path.bare, request.target) if path else None)
    rule = replace(rule, tunnel=decision.mode == "tunnel")
    if by is None:
        return rule
    rule = replace(rule, private=by.private, programs=by.programs)
    return None if replace(by, expires=None, source=rule.source) == rule else rule


def narrowest_rules(
    policy: Policy, records: Iterable[Mapping[str, Any]], denied_only: bool = False
) -> list[tuple[Rule, int]]:
    """Each with the number of requests that it covers."""
    wanted = functools.lru_cache(maxsize=20_000)(functools.partial(_wanted, policy, denied_only=denied_only))
    counts: Counter[Rule] = Counter()
    # Rules that differ only in their refs, or else only in their paths, become one. These are gathered here.
    gathered: dict[Rule, set[str]] = defaultdict(set)
    for record in records:
        request, count = _request(policy, record), record.get("count", 1)
        if request is None or (rule := wanted(request, record["decision"] == "deny")) is None:
            continue
        if rule.graphql:  # one for each operation, so that each can be declined
            counts.update({replace(rule, graphql=(each,)): count for each in rule.graphql})
            continue
        key = replace(rule, git_push=("",)) if rule.git_push else replace(rule, paths=())
        counts[key] += count
        has_room = len(gathered[key]) < _MAX_PATHS
        gathered[key].update(rule.git_push or (rule.paths if rule.paths and has_room else ["/**"]))
    detailed = {(rule.host, rule.port) for rule in counts if rule.selective}
    found = []
    for key, count in counts.items():
        if key.graphql:
            found.append((key, count))
        elif key.git_push:
            # The first step of a push names no ref, so its guessed glob gives way to the real refs.
            named = {ref for ref in gathered[key] if "*" not in ref}
            found.append((replace(key, git_push=tuple(sorted(named or gathered[key]))), count))
        # Prefer the rules for requests to a rule for a denied connection to the same host.
        elif key.selective or key.tunnel or (key.host, key.port) not in detailed:
            globs = () if "/**" in gathered[key] else generalise(gathered[key])
            found.append((replace(key, paths=globs), count))
    return sorted(found, key=lambda each: (each[0].host, str(each[0])))
