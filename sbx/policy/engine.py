"""The one decision function. It does no I/O and reads no clock.

Deny beats ask, ask beats allow, and no rule means deny. The order of rules changes only which one is named.
"""

import functools
import hashlib
import math
import re
import shlex
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import msgspec
from msgspec.structs import asdict, replace

from sbx.base.errors import SbxError
from sbx.base.text import one_line, some
from sbx.base.values import show_size
from sbx.http import names
from sbx.http.names import Address, Host, authority, canonical_host
from sbx.http.urlpaths import PathReadings, read_path
from sbx.policy import matching, presets
from sbx.policy.decision import READ_METHODS, Decision, Mode, Request
from sbx.policy.matching import HostRules, RuleIndex
from sbx.policy.rules import (
    DOWNLOADS,
    INHERITED,
    WEB_PORTS,
    GitOperation,
    Rule,
    git_operation,
    unexpired,
    valid_ref,
)

# Requests that make a registry contact another host, and so could carry data to it.
# They are known by their form, not by the registry's name: a company's mirror serves many kinds of package.

# These open hosts where anyone can publish a file, and a file can send Go on to any other host.
_PUBLIC = ("preset:packages", "preset:github-read", "preset:lfs")
_GO_MARK = re.compile(r"[/\\]@(?:v|latest)(?![\w-])")
_GO_PATH = re.compile(
    r"(?:/[\w~+-]+)*?(?:/sumdb/[\w.-]+/lookup)?"
    r"/(?P<module>[a-z0-9-]+\.[a-z0-9.-]+(?:/[\w.~!+-]+)*)(?:/@v/[^/@]+|/@latest|@[^/@]+)",
    re.ASCII,
)


def _bears_on_modules(rule: Rule) -> bool:
    """Whether it restricts, or opens a host that the user chose."""
    return not rule.opens or not (rule.registry or rule.agent or rule.source in _PUBLIC)


def _loosely(text: str) -> str:
    """A server behind another one decodes twice."""
    return unquote(unquote(text)).casefold()


def _holds_url(query: str) -> bool:
    # Parsers of URLs skip tabs and line ends.
    return bool(query and re.search("https?:", re.sub(r"[\t\r\n]", "", _loosely(query))))


def _below_registry(path: str, matched: Sequence[Rule]) -> str:
    """Without the part at which a rule says that the registry begins. A dot in that part is no module's."""
    bases = (glob.removesuffix("/**") for rule in matched if rule.registry for glob in rule.paths)
    inside = [each for each in bases if path.startswith(f"{each}/")]
    return path.removeprefix(max(inside, key=len)) if inside and read_path(path) else path


def _may_name_module(path: str) -> bool:
    """By the protocol of a module proxy or a checksum database. A module's path begins with a dotted name."""
    text = _loosely(path)
    if "@" not in text or "." not in text:
        return False
    lookup = re.search(r"[/\\]lookup[/\\;]", text)
    return bool(_GO_MARK.search(text, text.index(".")) or (lookup and "@" in text[lookup.end() :]))


def _origin(path: str) -> Request | None:
    """What the registry would send to find the module. None unless the path has just one meaning."""
    readings = read_path(path)
    if not readings or len(set(readings)) > 1 or not (found := _GO_PATH.fullmatch(readings.decoded)):
        return None
    name, _, rest = re.sub("!([a-z])", lambda letter: letter[1].upper(), found["module"]).partition("/")
    try:
        return Request(canonical_host(name), 443, "GET", f"/{rest}?go-get=1")
    except names.BadNameError:
        return None


class Policy(msgspec.Struct, dict=True, eq=False):
    """The rules in force at one moment. `selector` holds the flags that name the sandbox in a hint."""

    rules: Sequence[Rule] = ()
    name: str = ""
    selector: tuple[str, ...] = ()
    revision: int = 0
    presets: tuple[str, ...] = ()
    sensitive: tuple[str, ...] = ()
    go_modules: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.expires = min((rule.expires for rule in self.rules if rule.expires), default=math.inf)
        self.rules_at = RuleIndex(self.rules).host_rules
        self._limits_pushes = any(rule.git_push for rule in self.rules)
        self._cached_decide = functools.lru_cache(maxsize=1024)(self._decide)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode([self.rules, self.sensitive, self.go_modules])).hexdigest()

    @functools.cached_property
    def sources(self) -> frozenset[str]:
        return frozenset(rule.source for rule in self.rules)

    @functools.cached_property
    def _for_modules(self) -> "Policy":
        return Policy(list(filter(_bears_on_modules, self.rules)), self.name, self.selector)

    def at(self, now: float, **changes: Any) -> "Policy":
        """Without the rules that have expired by then."""
        changes["rules"] = unexpired(self.rules, now)
        return Policy(**asdict(self) | changes)

    def command(self, words: str) -> str:
        return " ".join([f"sbx {words}", *map(shlex.quote, self.selector)])

    def decide(self, request: Request, extra: Rule | None = None) -> Decision:
        """`extra` is a rule for this request only, with the same precedence as any other allow rule."""
        # The guest controls the size of a request, so only short ones are cached.
        length = len(request.target) + len(request.content_type) + len(request.method)
        if extra or request.refs or request.operations or length > 500:
            return self._decide(request, extra)
        return self._cached_decide(request)

    def _rules_for(self, host: Host, request: Request) -> HostRules:
        found = self.rules_at(host, request.port)
        return found.for_programs(request.programs) if found.programs else found

    def _decide(self, request: Request, extra: Rule | None = None) -> Decision:
        host_rules = self._rules_for(request.host, request)
        for rule in host_rules.unconditional:
            if rule.effect == "deny" and not rule.audit_only:
                return self._denied_by(request, rule)
        if not request.method:
            return self._connection(request, host_rules, extra)
        path = read_path(request.path)
        if path is None and host_rules.reads_paths:
            reason = f"{request} is refused: servers disagree on where such a path leads"
            return Decision(request, "deny", reason, "send it without '..', '//', '\\' or double escapes")
        operation = path and git_operation(request.method, path.bare, request.target.partition("?")[2])
        if path and operation and operation.step in ("offer", "push"):
            return self._push(request, host_rules, path, operation)
        matched = matching.rules_for(request, host_rules, path, operation)
        if self._may_move_refs(request, operation):
            matched = [rule for rule in matched if matching.explicitly_allows_write(rule)]
        matched = [*matched, extra] if extra else matched
        limits = matching.rules_for_endpoint(host_rules, path) if path and host_rules.graphql else []
        if limits or (path and request.method == "POST" and request.path.endswith("/graphql")):
            verdict = self._graphql(request, host_rules, matched, limits)
        else:
            verdict = self._combine(request, host_rules, matched, operation)
        if verdict.effect != "deny" and any(rule.registry and not rule.redirect for rule in matched):
            return self._check_relay(verdict, matched)
        return verdict

    def _check_relay(self, verdict: Decision, matched: Sequence[Rule]) -> Decision:
        """`verdict` lets a request through to a registry."""
        request = verdict.request
        only_downloads = all(rule.registry and not rule.redirect for rule in matched if rule.opens)

        def refusal(reason: str, remedy: Rule) -> Decision:
            return replace(verdict.refused(reason, self.command(f"policy {remedy}")), remedy=remedy)

        if only_downloads and _holds_url(request.target.partition("?")[2]):
            reason = f"{request} is no download: its query has a URL, which the registry may fetch"
            return refusal(reason, matching.narrowest(replace(request, package_client=False)))
        path = _below_registry(request.path, matched)
        if not _may_name_module(path):
            return verdict
        if (origin := _origin(path)) is None:
            reason = f"{request} may ask for a Go module, and it is not clear for which"
            hint = "send the path as the go command does"
            return verdict.refused(reason, hint) if only_downloads else verdict
        module, theirs = origin.host + origin.path.rstrip("/"), self._for_modules.decide(origin)
        about = f"the registry would fetch the Go module {one_line(module, 200)} from {origin.host}"
        reason = f"{about}, and {theirs.reason}"
        if theirs.effect == "deny" and theirs.rule:
            return replace(verdict.refused(reason, theirs.hint), rule=theirs.rule)
        if theirs.allowed or not only_downloads or presets.is_trusted_module(module, self.go_modules):
            return verdict
        if theirs.effect == "ask":
            return replace(verdict, effect="ask", reason=reason, hint=theirs.hint, rule=theirs.rule)
        reason = f"{about}, which is neither a well-known code host nor allowed by a rule of yours"
        return refusal(reason, Rule(effect="allow", host=str(origin.host), methods=DOWNLOADS))

    def _graphql(
        self, request: Request, host_rules: HostRules, general: list[Rule], limits: list[Rule]
    ) -> Decision:
        if request.method in READ_METHODS:
            if "?" not in request.target and not request.upgrade and request.size == 0:
                return self._combine(request, host_rules, general)
            # A GET can carry a mutation, which a rule for reading the whole host was not meant to allow.
            general = [r for r in general if not r.opens or r.paths or "POST" in (r.methods or ["POST"])]
        if request.method != "POST" or "?" in request.target:
            request = replace(request, operations=(), unreadable="it is not a POST without a query string")
        if request.operations is None:
            verdict = self._combine(request, host_rules, general)
            restricted = any(r.effect != "allow" or r.max_request or r.max_response for r in limits)
            if verdict.rule and (verdict.effect == "deny" or not (restricted or verdict.audited)):
                return verdict
            reason = f"{request} is GraphQL, and is judged by its operations"
            return Decision(request, "deny", reason, needs_operations=True)
        if not request.operations:
            # Every restriction applies to a request that cannot be read.
            verdict = self._combine(request, host_rules, [*general, *map(matching.only_restricting, limits)])
            if limits and (verdict.remedy or (verdict.effect == "deny" and verdict.rule in limits)):
                reason = f"the GraphQL of {request} cannot be checked: {request.unreadable}"
                return verdict.refused(reason, "send the whole query as JSON, in a POST")
            return verdict
        verdicts = []
        for each in request.operations:
            matched = general + [rule for rule in limits if any(map(each.is_covered_by, rule.graphql))]
            verdicts.append(self._combine(replace(request, operations=(each,)), host_rules, matched))
        worst = _worst(verdicts)
        if worst.remedy:
            refused = tuple(op for op, each in zip(request.operations, verdicts, strict=True) if each.remedy)
            worst = self._no_rule(replace(request, operations=refused), host_rules, None)
        return replace(worst, request=request)

    def _may_move_refs(self, request: Request, operation: GitOperation | None) -> bool:
        """Whether this write could bypass a limit on pushes, for example through a git host's API."""
        only_reads = request.method in ("", *READ_METHODS)
        if only_reads or (operation and operation.step != "lfs") or not self._limits_pushes:
            return False
        hosts = {request.host, Host(request.host.removeprefix("api."))}
        return any(self.rules_at(each, 443).limits_pushes for each in hosts)

    def _connection(self, request: Request, host_rules: HostRules, extra: Rule | None) -> Decision:
        opening = host_rules.opening or extra
        if opening is None:
            return self._no_rule(request, host_rules, None)
        passing = [rule for rule in host_rules.unconditional if rule.opens]
        mode: Mode = "inspect"
        if passing and not host_rules.inspected and not request.has_secret:
            if not host_rules.has_path_rule and any(rule.tunnel for rule in passing):
                mode = "tunnel"
            elif request.port not in WEB_PORTS:
                mode = "raw"
        if mode == "inspect":
            return Decision(request, "allow", rule=opening, private=matching.reaches_private(opening))
        return replace(self._combine(request, host_rules, host_rules.unconditional), mode=mode)

    def _push(
        self, request: Request, host_rules: HostRules, path: PathReadings, operation: GitOperation
    ) -> Decision:
        if operation.step == "push" and request.refs is None:
            if host_rules.opening is None:
                return self._no_rule(request, host_rules, operation)
            reason = f"{request} is a git push, and is judged by the refs that it updates"
            return Decision(request, "deny", reason, needs_refs=True)
        general, limits = matching.rules_for_push(request, host_rules, path, operation)
        refs = request.refs or ()
        if bad := tuple(ref.name for ref in refs if not valid_ref(ref.name)):
            reason = f"{one_line(bad[0], 200)} is not a valid git ref"
            return Decision(request, "deny", reason, "push to a name under refs/", refused_refs=bad)
        bound = any(rule.effect != "deny" and not rule.audit_only for rule in limits)
        # A rule for another port also restricts this push, but does not allow it.
        limits = [
            replace(r, limits_only=True) if r.opens and r not in host_rules.on_port else r for r in limits
        ]
        if not refs:
            # No ref is updated yet. Approval is asked for once the refs are known.
            opening = [replace(rule, effect="allow") for rule in limits if rule.effect != "deny"]
            return self._combine(request, host_rules, general + opening, operation)
        verdicts = []
        for ref in refs:
            matched = matching.rules_for_ref(limits, ref)
            within = not bound or any(rule.effect != "deny" for rule in matched)
            matched += [rule for rule in general if within or rule.effect == "deny"]
            one_ref = replace(request, refs=(ref,))
            verdicts.append(self._combine(one_ref, host_rules, matched, operation, strict=bound))
        worst = _worst(verdicts)
        refused = tuple(ref for ref, each in zip(refs, verdicts, strict=True) if each.effect == "deny")
        if worst.remedy:
            worst = self._no_rule(replace(request, refs=refused), host_rules, operation)
        return replace(worst, request=request, refused_refs=tuple(ref.name for ref in refused))

    def _combine(
        self,
        request: Request,
        host_rules: HostRules,
        matched: list[Rule],
        operation: GitOperation | None = None,
        strict: bool = False,
    ) -> Decision:
        broken = ""
        passing = []
        for rule in matched:
            if rule.effect != "deny":
                passing.append(rule)
            elif rule.audit_only:
                broken = self._denied_by(request, rule).reason
            else:
                return self._denied_by(request, rule)
        deciding = next((rule for rule in passing if not rule.limits_only), None)
        if deciding is None:
            refusal = self._no_rule(request, host_rules, operation)
            if host_rules.audit_only_allow is None or strict or self._may_move_refs(request, operation):
                return refusal
            deciding, broken = host_rules.audit_only_allow, refusal.reason
            passing.append(deciding)
        max_request, max_response, private = None, None, False
        for rule in passing:
            if rule.effect == "ask" and deciding.effect != "ask":
                deciding = rule
            private = private or matching.reaches_private(rule)
            if rule.max_request is not None and (request.size or 0) > rule.max_request:
                limit = f"the limit of {show_size(rule.max_request)} in {_cite(rule)}"
                broken = f"the body of {request} is over {limit}"
                if not rule.audit_only:
                    return Decision(request, "deny", broken, self.removal(rule), rule)
            if not rule.audit_only:
                max_request = _min_limit(max_request, rule.max_request)
                max_response = _min_limit(max_response, rule.max_response)
        effect, reason, hint = deciding.effect, broken, ""
        if effect == "ask":
            reason, hint = f"{_describe(request)} needs approval under {_cite(deciding)}", "sbx approve"
        elif self.sensitive and not any(rule.model for rule in passing):
            read = f'sandbox "{self.name}" has read from {", ".join(self.sensitive)}'
            effect, reason = "ask", f"{_describe(request)} needs approval, since {read}"
            hint = f"sbx approve, or {self.command('mcp declassify')}"
        return Decision(
            request,
            effect,
            reason,
            hint,
            deciding,
            max_request=max_request,
            max_response=max_response,
            private=private,
            own_tokens=any(rule.redirect for rule in passing),
            for_agent=any(rule.agent for rule in passing),
            logins=tuple(rule.agent for rule in passing if rule.login and rule.agent),
            audited=bool(broken),
        )

    def _no_rule(self, request: Request, host_rules: HostRules, operation: GitOperation | None) -> Decision:
        pushing = operation is not None and operation.step in ("offer", "push")
        guarded = self._may_move_refs(request, operation)
        known = pushing or guarded or request.package_client or request.operations
        whole = host_rules.opening is None and not known
        remedy = matching.narrowest(Request(request.host, request.port) if whole else request, operation)
        what = authority(request.host, request.port) if whole or remedy.registry else _describe(request)
        if pushing and operation and not request.refs:
            what = f"pushing to {one_line(authority(request.host) + operation.repository, 300)}"
        reason = f'{what} is not allowed for sandbox "{self.name}"'
        reason += ", since it could get round a limit on pushes" if guarded else ""
        return Decision(request, "deny", reason, self.command(f"policy {remedy}"), remedy=remedy)

    def _denied_by(self, request: Request, rule: Rule) -> Decision:
        what = _describe(request) if rule.selective else authority(request.host, request.port)
        reason = f'{what} is denied for sandbox "{self.name}" by {_cite(rule)}'
        return Decision(request, "deny", reason, self.removal(rule), rule)

    def removal(self, rule: Rule) -> str:
        if rule.source == "global":
            return f"sbx policy rm --global {rule.id}"
        if rule.source == INHERITED:
            return f"in the project's own folder, `sbx policy rm {replace(rule, source='sandbox').id}`"
        if rule.source == "project":
            return "change it in sbx.toml, then `sbx trust`"
        return self.command("policy preset" if rule.source.startswith("preset:") else f"policy rm {rule.id}")

    def check_address(
        self, decision: Decision, address: Address | str, own: Collection[Address] = ()
    ) -> Decision:
        """Check the address that an allowed name resolved to. The caller must connect to this address."""
        if decision.effect == "deny":
            return decision
        request, real = decision.request, names.effective_address(address)
        at_address = self._rules_for(canonical_host(str(real)), request)
        ranges = [rule for rule in at_address.unconditional if rule.host != "**" and not rule.audit_only]
        for rule in ranges:
            if rule.effect == "deny":
                return self._denied_by(request, rule)
        kind = names.classify_address(real, own)
        named = decision.private or any(rule.effect == "allow" and rule.opens for rule in ranges)
        if kind == "public" or (kind == "private" and named):
            return decision
        place = f"{authority(request.host, request.port)} leads to {real}"
        if not request.host.address and real in names.FAKE_IP_RANGE:
            reason = f"{place}, which looks made up by a VPN such as Clash or sing-box"
            return decision.refused(reason, f"sbx config set network.fake_ip_ranges {names.FAKE_IP_RANGE}")
        if kind == "private":
            remedy = matching.narrowest(Request(request.host, request.port))
            if decision.rule and decision.rule.selective:
                remedy = replace(decision.rule, host=remedy.host, source="sandbox", expires=None, model=False)
            remedy = replace(remedy, private=not request.host.address)
            hint = self.command(f"policy {remedy}")
            return Decision(request, "deny", f"{place}, a private address", hint, remedy=remedy)
        if kind in ("loopback", "own"):
            there = authority(names.HOST_LOOPBACK, request.port)
            hint = f"use {there} for a service on the host, after `{self.command(f'policy allow {there}')}`"
            return Decision(request, "deny", f"{place}, which is the host itself", hint)
        reason = f"{place}, a {kind} address, which no rule can allow"
        return Decision(request, "deny", reason, "if it is really meant, map a name to it in [network.hosts]")


def _worst(verdicts: list[Decision]) -> Decision:
    """Of the decisions on the parts of one request, with the limits of all of them."""
    worst = max(verdicts, key=lambda each: (("allow", "ask", "deny").index(each.effect), each.audited))
    return replace(
        worst,
        max_request=functools.reduce(_min_limit, (each.max_request for each in verdicts)),
        max_response=functools.reduce(_min_limit, (each.max_response for each in verdicts)),
        private=all(each.private for each in verdicts),
    )


def _min_limit(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else min(one, other)


def _cite(rule: Rule) -> str:
    return f"the rule `{rule}` ({rule.source})"


def _describe(request: Request) -> str:
    if request.operations:
        return f"{some([str(each) for each in request.operations], 5)} at {request}"
    if not request.refs:
        return str(request)
    acts = [f"{'deleting' if ref.deletes else 'pushing'} {ref.name}" for ref in request.refs[:5]]
    place = authority(request.host) + request.path.removesuffix("/git-receive-pack")
    return one_line(f"{', '.join(acts)} at {place}", 500)


REDIRECT_LIFETIME = 60
_MAX_REDIRECTS = 2000


class Redirects:
    """Briefly allows the URL that a registry redirected a download to."""

    def __init__(self) -> None:
        # Keyed by URL. An entry with an empty target allows the connection that the URL needs.
        self._allowed: dict[tuple[Host, int, bool, str], tuple[Rule, float]] = {}
        # Only a registry that is itself on a private network may send a download to one.
        self.private_hosts: set[Host] = set()

    def offer(self, decision: Decision, location: str, now: float) -> None:
        request, rule = decision.request, decision.rule
        if not (decision.allowed and rule and rule.registry and request.method in DOWNLOADS):
            return
        origin = f"{'https' if request.tls else 'http'}://{authority(request.host, request.port)}"
        try:
            url = urlsplit(urljoin(origin + request.target, location))
            host, port = names.split_authority(url.netloc, 443 if url.scheme == "https" else 80)
        except (ValueError, SbxError):
            return
        if url.scheme not in ("http", "https") or host.address or host.endswith(".sbx.internal"):
            return
        private = rule.private and request.host in self.private_hosts
        rule = replace(rule, host=str(host), port=port, paths=(), private=private, redirect=True)
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        for key in ((host, port, url.scheme == "https", target), (host, port, True, "")):
            self._allowed.pop(key, None)
            self._allowed[key] = (rule, now + REDIRECT_LIFETIME)
        while len(self._allowed) > _MAX_REDIRECTS:
            del self._allowed[next(iter(self._allowed))]

    def allowance(self, request: Request, now: float) -> Rule | None:
        if not self._allowed or request.method not in ("", "GET", "HEAD") or request.size != 0:
            return None
        entry = self._allowed.get((request.host, request.port, request.tls, request.target))
        return entry[0] if entry and entry[1] > now and not request.upgrade else None
