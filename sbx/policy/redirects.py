"""Briefly allows the URL that a registry redirected a download to."""

from urllib.parse import urljoin, urlsplit

from msgspec.structs import replace

from sbx.errors import SbxError
from sbx.policy.decision import Decision, Request
from sbx.policy.names import Host, authority, split_authority
from sbx.policy.rules import Rule

LIFETIME = 60
_MAX_ENTRIES = 2000


class Redirects:
    def __init__(self) -> None:
        # Keyed by URL. An entry with an empty target allows the connection that the URL needs.
        self._allowed: dict[tuple[Host, int, bool, str], tuple[Rule, float]] = {}
        # Only a registry that is itself on a private network may send a download to one.
        self.private_hosts: set[Host] = set()

    def offer(self, decision: Decision, location: str, now: float) -> None:
        request, rule = decision.request, decision.rule
        if not (decision.allowed and rule and rule.registry and request.method in ("GET", "HEAD")):
            return
        origin = f"{'https' if request.tls else 'http'}://{authority(request.host, request.port)}"
        try:
            url = urlsplit(urljoin(origin + request.target, location))
            host, port = split_authority(url.netloc, 443 if url.scheme == "https" else 80)
        except (ValueError, SbxError):
            return
        if url.scheme not in ("http", "https") or host.address or host.endswith(".sbx.internal"):
            return
        private = rule.private and request.host in self.private_hosts
        rule = replace(rule, host=str(host), port=port, paths=(), private=private, redirect=True)
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        for key in ((host, port, url.scheme == "https", target), (host, port, True, "")):
            self._allowed.pop(key, None)
            self._allowed[key] = (rule, now + LIFETIME)
        while len(self._allowed) > _MAX_ENTRIES:
            del self._allowed[next(iter(self._allowed))]

    def allowance(self, request: Request, now: float) -> Rule | None:
        if not self._allowed or request.method not in ("", "GET", "HEAD") or request.size != 0:
            return None
        entry = self._allowed.get((request.host, request.port, request.tls, request.target))
        return entry[0] if entry and entry[1] > now and not request.upgrade else None
