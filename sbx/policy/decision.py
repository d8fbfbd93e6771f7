"""The input and the output of a policy decision."""

from typing import Annotated, Literal
from urllib.parse import quote

import msgspec

from sbx.base.errors import UsageError
from sbx.base.text import one_line
from sbx.base.values import Flag, Size
from sbx.http.names import Host, authority, split_authority
from sbx.policy import rules
from sbx.policy.rules import Effect, Operation, Rule, ref_glob

READ_METHODS = ("GET", "HEAD", "OPTIONS")

Mode = Literal["inspect", "tunnel", "raw"]
# For each program that the guest was asked about, whether it made the connection.
Programs = tuple[tuple[str, bool], ...]


class RefUpdate(msgspec.Struct, frozen=True):
    name: str
    old: str
    new: str

    @classmethod
    def named(cls, text: str) -> "RefUpdate":
        """From a ref alone, as the log has it. A leading colon deletes, as in a refspec."""
        return cls(text.removeprefix(":"), "1", "0" if text.startswith(":") else "1")

    @property
    def deletes(self) -> bool:
        return not self.new.strip("0")


class Request(msgspec.Struct, frozen=True):
    """An HTTP request, or with no method the connection itself."""

    host: Host
    port: int
    method: str = ""
    target: str = ""  # path and query, as sent
    tls: bool = True
    content_type: str = ""
    size: int | None = 0  # of the body; None when it is not known ahead
    upgrade: bool = False
    refs: tuple[RefUpdate, ...] | None = None
    has_secret: bool = False
    # GraphQL. None until the body is read. If it cannot be, there are none, and `unreadable` says why.
    operations: tuple[Operation, ...] | None = None
    unreadable: str = ""
    programs: Programs = ()
    # Whether the client calls itself a package manager. It only narrows the hint.
    package_client: bool = False

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    def __str__(self) -> str:
        """Without the query, whose values are never shown or logged."""
        place = authority(self.host, self.port)
        return one_line(f"{self.method} {place}{self.path}", 500) if self.method else place


class RequestSpec(msgspec.Struct):
    """What `policy check` is told of a request, besides its method and URL."""

    content_type: Annotated[str, Flag("The type of the request's body.", "TYPE")] = ""
    size: Annotated[Size | None, Flag("The size of its body.", "SIZE")] = None
    git_push: Annotated[list[str], Flag("Check a push to this repository; :REF deletes.", "REF")] = []
    graphql: Annotated[list[str], Flag("Check a GraphQL request with this operation.", "KIND:FIELD")] = []
    program: Annotated[list[str], Flag("The program that sends it.", "PATH")] = []

    def request(self, method: str, url: str) -> Request:
        return msgspec.structs.replace(
            _request(method.upper() or ("POST" if self.graphql else ""), url, self.git_push),
            content_type=self.content_type,
            size=int(self.size or 0),
            operations=tuple(Operation.named(rules.checked_operation(each)) for each in self.graphql) or None,
            programs=tuple((rules.checked_program(each), True) for each in self.program),
        )


def _request(method: str, url: str, refs: list[str]) -> Request:
    if method and not rules.METHOD.fullmatch(method):
        raise UsageError(
            "expected a URL, or a method and a URL", "sbx policy check POST https://example.com/a"
        )
    scheme, is_url, rest = url.partition("://")
    scheme, rest = (scheme.lower(), rest) if is_url else ("", scheme)
    if scheme not in ("", "http", "https", "ws", "wss"):
        raise UsageError(
            f"{scheme[:20]!r} URLs cannot be checked", "give its host and port, like example.com:22"
        )
    rest = rest.partition("#")[0]
    place = rest.partition("?")[0].partition("/")[0]
    host, port = split_authority(place.rpartition("@")[2], 80 if scheme in ("http", "ws") else 443)
    target = quote(rest[len(place) :], safe="".join(map(chr, range(33, 127))), errors="replace")
    if not (method or scheme or target or refs or port in rules.WEB_PORTS):
        return Request(host, port)
    target = target if target.startswith("/") else f"/{target}"
    tls = scheme not in ("http", "ws") and port != 80
    if refs:
        named = (f":{ref_glob(ref.lstrip(':'))}" if ref.startswith(":") else ref_glob(ref) for ref in refs)
        target = f"{target.rstrip('/').removesuffix('/git-receive-pack')}/git-receive-pack"
        return Request(host, port, "POST", target, tls, refs=tuple(map(RefUpdate.named, named)))
    return Request(host, port, method or "GET", target, tls, upgrade=scheme.startswith("ws"))


class Decision(msgspec.Struct, frozen=True):
    request: Request
    effect: Effect
    reason: str = ""
    hint: str = ""
    rule: Rule | None = None
    # For a connection. "raw" lets through what is neither TLS nor HTTP; those two are still inspected.
    mode: Mode = "inspect"
    # A git push. It is denied until it is checked again with its ref updates.
    needs_refs: bool = False
    # The same for a GraphQL request and its operations.
    needs_operations: bool = False
    refused_refs: tuple[str, ...] = ()
    max_request: int | None = None
    max_response: int | None = None
    private: bool = False  # may go to a private address
    own_tokens: bool = False  # may carry a credential that is not a placeholder
    for_agent: bool = False  # an agent's profile has a rule for it
    logins: tuple[str, ...] = ()  # the agents whose login it may carry
    audited: bool = False  # allowed only because of --audit-only; `reason` says what it broke
    remedy: Rule | None = None  # the rule that `hint` offers
    approval: str = ""

    @property
    def allowed(self) -> bool:
        return self.effect == "allow"

    @property
    def explanation(self) -> str:
        return f"error: {self.reason}\n" + (f"hint:  {self.hint}\n" if self.hint else "")

    def refused(self, reason: str, hint: str = "") -> "Decision":
        return Decision(self.request, "deny", one_line(reason), one_line(hint))
