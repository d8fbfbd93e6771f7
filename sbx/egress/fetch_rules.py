"""Holds what a provider is asked to contact against the sandbox's rules.

The provider makes the connection, so nothing can be asked, counted or held on the way. A destination passes
only if the sandbox could use it freely itself.
"""

import re
import shlex
import string
from collections.abc import Iterable
from urllib.parse import quote

from msgspec.structs import replace

from sbx.egress.checker import DeniedError
from sbx.egress.fetches import Fetch
from sbx.egress.gate import Gate
from sbx.policy.addresses import classify
from sbx.policy.decision import Decision, Request
from sbx.policy.names import BadNameError, Host, authority, canonical_host, split_authority
from sbx.policy.rules import ANY_HOST, Rule
from sbx.text import one_line

_MAX_URL = 16 * 1024
_MAX_RECORDED = 50
# No user name, backslash, control character or final blank: URL parsers disagree on those.
_URL = re.compile(r"(?:(https?|wss?|s3|gs)://)?([\w.:\[\]-]+)([/?#][^\x00-\x1f\x7f\\]*)?", re.ASCII | re.I)
_INLINE = "fetch it in the sandbox, and send its content"


def _request_for(fetch: Fetch) -> Request | None:
    """None if it cannot be told where the URL leads."""
    match = _URL.fullmatch(fetch.place) if len(fetch.place) <= _MAX_URL else None
    if not match or fetch.place[-1].isspace():
        return None
    scheme, place, rest = (match[1] or "https").lower(), match[2], (match[3] or "").partition("#")[0]
    if scheme == "s3":
        place = f"{place}.s3.amazonaws.com"
    elif scheme == "gs":
        place, rest = "storage.googleapis.com", f"/{place}{rest}"
    tls = scheme not in ("http", "ws")
    try:
        host, port = split_authority(place, 443 if tls else 80)
    except BadNameError:
        return None
    target = quote("/" + rest.removeprefix("/"), safe=string.punctuation, errors="replace")
    request = Request(host, port, fetch.method, target, tls, upgrade=scheme.startswith("ws"))
    return request if fetch.method == "GET" else replace(request, content_type="application/json", size=None)


def _opens_all(rule: Rule, method: str) -> bool:
    """Whether it allows this method on every path."""
    if rule.effect != "allow" or not rule.opens or rule.programs:
        return False
    narrow = replace(rule, methods=()).selective
    return rule.audit_only or (not narrow and (not rule.methods or method in rule.methods))


def _restricts(rule: Rule, method: str) -> bool:
    if rule.audit_only:
        return False
    if method == "GET":
        return rule.effect != "allow" and not rule.git_push and method in (rule.methods or [method])
    # A preset's size limit belongs to its own narrow rule.
    limits_size = rule.max_request is not None and not rule.source.startswith("preset:")
    return rule.effect != "allow" or bool(rule.git_push) or limits_size


class FetchRules:
    """For one request to a provider, with the rules that are in force now."""

    def __init__(self, gate: Gate, decision: Decision) -> None:
        self._gate = gate
        self._policy = gate.checker.current
        self._decision = decision

    def check(self, fetches: Iterable[Fetch]) -> list[str]:
        """Raises DeniedError. Returns the destinations as the audit trail has them, without queries."""
        checks = {"url": self._url, "domain": self._domain, "anywhere": self._anywhere}
        return list(dict.fromkeys(checks[each.kind](each) for each in fetches))[:_MAX_RECORDED]

    def _refusal(self, what: str, why: str, hint: str, about: Decision | None = None) -> DeniedError:
        """With `about`, the denial is listed under the destination, with the rule that would allow it."""
        reason = f"{self._decision.request.host} was asked to {what}, but {why}"
        refusal = (about or self._decision).refused(reason, hint)
        return DeniedError(replace(refusal, rule=about.rule, remedy=about.remedy) if about else refusal)

    def _url(self, fetch: Fetch) -> str:
        if (request := _request_for(fetch)) is None:
            # Not shown, since it may hold a password.
            raise self._refusal(
                "fetch a URL", "it is not clear where that leads", "write it as https://HOST/PATH"
            )
        what = f"contact {authority(request.host, request.port)}"
        self._check_not_local(request.host, what)
        verdict = self._policy.decide(request)
        if verdict.allowed and request.host.address:
            verdict = self._gate.checker.check_address(verdict, str(request.host))
        allow = self._policy.command(f"policy allow {shlex.quote(authority(request.host, request.port))}")
        if verdict.effect == "ask":
            hint = f"{_INLINE}; or remove what asks, and run `{allow}`"
            raise self._refusal(what, f"{verdict.reason}, and a provider cannot wait for that", hint, verdict)
        if not verdict.allowed:
            raise self._refusal(what, verdict.reason, verdict.hint or allow, verdict)
        if fetch.method != "GET":
            if verdict.max_request is not None:
                hint = "`sbx policy ls` shows the rule that sets it"
                raise self._refusal(what, "a provider does not keep to the size limit there", hint)
            self._check_write(request.host, request.port, what)
        return str(request)

    def _domain(self, fetch: Fetch) -> str:
        try:
            name = fetch.place.partition("/")[0].removeprefix("*.")
            host = canonical_host(name if name.isascii() else "")
        except BadNameError:
            raise self._refusal(
                "allow a domain", "that is not a host's name", "write it like example.com, in ASCII"
            ) from None
        if host.address:
            return self._anywhere(Fetch("anywhere", f"an address in allowed_domains, {host}", ""))
        what, policy = f"let a tool reach {host} and its subdomains", self._policy
        self._check_not_local(host, what)
        here, below = policy.rules_at(host, 443), policy.rules_at(Host(f"a.a.{host}"), 443)
        within = [rule for rule in policy.rules if rule.host.endswith(f".{host}")]
        for rule in (*here.of_host, *within):
            if _restricts(rule, fetch.method):
                hint = f"name other domains, or remove that rule: `{policy.command('policy ls')}` lists it"
                raise self._refusal(what, f"the rule `{rule}` ({rule.source}) limits that", hint)
        wide = [
            rule for rule in below.on_port if rule.host in (ANY_HOST, f"**.{host}") or rule in here.on_port
        ]
        if not all(any(_opens_all(rule, fetch.method) for rule in each) for each in (here.on_port, wide)):
            flags = " --method GET" if fetch.method == "GET" else ""
            hint = policy.command(f"policy allow {host} '**.{host}'{flags}")
            raise self._refusal(what, f'not all of that is allowed for sandbox "{policy.name}"', hint)
        if policy.sensitive:
            hint = f"{_INLINE}; or {policy.command('mcp declassify')}"
            raise self._refusal(what, f'sandbox "{policy.name}" has read sensitive data', hint)
        if fetch.method != "GET":
            self._check_write(host, 443, what)
        return f"{fetch.method or '*'} {host} and its subdomains"

    def _anywhere(self, fetch: Fetch) -> str:
        policy = self._policy
        is_open = any(
            rule.host == ANY_HOST and not rule.port and _opens_all(rule, "") for rule in policy.rules
        ) and not any(_restricts(rule, "") for rule in policy.rules)
        if not is_open or policy.sensitive or self._gate.holder:
            why = f'that could reach any host, and sandbox "{policy.name}" may not'
            hint = (
                f"do without it, or allow every host: `{policy.command('policy preset open')}`, with no deny"
            )
            raise self._refusal(f"use {fetch.place}", why, hint)
        return one_line(f"anywhere: {fetch.place}", 200)

    def _check_not_local(self, host: Host, what: str) -> None:
        """No rule allows these. For a gateway on the host, they are the host's own services."""
        kind = classify(host.address) if host.address else "public"
        if host.rpartition(".")[2] == "localhost" or kind not in ("public", "private"):
            raise self._refusal(what, "no rule can allow a local or reserved address", _INLINE)

    def _check_write(self, host: Host, port: int, what: str) -> None:
        if self._gate.holder:
            raise self._refusal(what, "that could write, and this is an attempt", "do without it")
        if (credentials := self._gate.credentials(host, port)) and credentials.strict:
            name = credentials.strict[0].name
            why = f'{host} takes only the secret "{name}", and a provider could send another'
            raise self._refusal(what, why, "connect to it from the sandbox")
