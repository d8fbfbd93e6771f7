"""The brief allowance for the URL to which a registry sent a download."""

from urllib.parse import urljoin, urlsplit

from msgspec.structs import replace

from sbx.errors import SbxError
from sbx.policy.decision import Decision, Request
from sbx.policy.names import Host, authority, split_authority
from sbx.policy.rules import Rule

LIFETIME = 60
_MOST = 2000


class Redirects:
    def __init__(self) -> None:
        self._urls: dict[tuple[Host, int, bool, str], tuple[Rule, float]] = {}
        self._places: dict[tuple[Host, int], tuple[Rule, float]] = {}

    def offer(self, decision: Decision, location: str, now: float) -> None:
        request, rule = decision.request, decision.rule
        if not (decision.allowed and rule and rule.registry and request.method in ("GET", "HEAD")):
            return
        base = (
            f"{'https' if request.tls else 'http'}://{authority(request.host, request.port)}{request.target}"
        )
        try:
            url = urlsplit(urljoin(base, location))
            host, port = split_authority(url.netloc, 443 if url.scheme == "https" else 80)
        except (ValueError, SbxError):
            return
        if url.scheme not in ("http", "https") or host.address or host.endswith(".sbx.internal"):
            return
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        entry = (replace(rule, host=str(host), port=port, methods=("GET", "HEAD"), paths=()), now + LIFETIME)
        self._urls[host, port, url.scheme == "https", target] = self._places[host, port] = entry
        for table in (self._urls, self._places):
            if len(table) > _MOST:
                table.pop(next(iter(table)))  # type: ignore[arg-type]

    def allowance(self, request: Request, now: float) -> Rule | None:
        if not request.method:
            entry = self._places.get((request.host, request.port))
        elif request.method in ("GET", "HEAD") and request.size == 0 and not request.upgrade:
            entry = self._urls.get((request.host, request.port, request.tls, request.target))
        else:
            return None
        return entry[0] if entry and entry[1] > now else None
