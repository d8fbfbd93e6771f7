"""What the proxy knows of an agent's login: who issues its tokens, where they go, and who holds them."""

import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from sbx.config.reader import Section, checking, require
from sbx.policy.decision import Request
from sbx.secrets import guest_logins
from sbx.secrets.bindings import host_pattern
from sbx.secrets.oauth import Tokens
from sbx.secrets.services import Binding
from sbx.secrets.store import Secret

SIGN_IN_TIME = 30 * 60


class Issuer(Section, kw_only=True):
    # Its OAuth token endpoint.
    url: str
    # Those that take its tokens.
    hosts: list[str]
    # Endpoints that answer a signed-in user with an API key.
    key_urls: list[str] = []
    # What the agent expects a token to start with.
    prefix: str = "sbx_"

    def __post_init__(self) -> None:
        for url in (self.url, *self.key_urls):
            plain = re.fullmatch(r"https://[a-z0-9.-]+/[\w./-]*", url)
            require(plain, "url", f"{url!r} is not a plain URL", "write it like https://example.com/token")
        with checking("hosts"):
            self.hosts = list(map(host_pattern, self.hosts))

    @property
    def binding(self) -> Binding:
        return Binding(hosts=self.hosts, prefix=self.prefix, length=len(self.prefix) + 36)


def is_at(url: str, request: Request) -> bool:
    parts = urlsplit(url)
    return request.tls and (parts.hostname, 443, parts.path) == (request.host, request.port, request.path)


@dataclass
class AgentLogin:
    agent: str
    issuers: list[Issuer] = field(default_factory=list)
    # The digests of the tokens that the guest may hold. None if it may hold none.
    digests: list[str] | None = None
    # Stores the digests of further tokens, and returns all. It blocks.
    pin: Callable[[Iterable[str]], list[str]] | None = None
    # Whether this sandbox only signs in for the host, and what that has yielded.
    for_host: bool = False
    captured: tuple[Secret, Tokens] | None = None
    _open_until: float = 0

    @property
    def is_open(self) -> bool:
        """Whether the user is signing in. At any other time a new token would be a stranger's."""
        return time.monotonic() < self._open_until

    def open(self) -> None:
        self._open_until = time.monotonic() + SIGN_IN_TIME

    def close(self) -> None:
        self._open_until = 0

    def covers(self, host: str, port: int) -> bool:
        return any(each.binding.covers(host, port) for each in self.issuers)

    def issuer_at(self, request: Request) -> Issuer | None:
        if not self.issuers and request.path.endswith("token"):  # a profile need not name them
            return Issuer(url="https://example.com/", hosts=[])
        return next((each for each in self.issuers if is_at(each.url, request)), None)

    def issues_key_at(self, request: Request) -> bool:
        return any(is_at(url, request) for each in self.issuers for url in each.key_urls)

    def accepts(self, token: bytes) -> bool:
        return guest_logins.digest(token) in reversed(self.digests or ())
