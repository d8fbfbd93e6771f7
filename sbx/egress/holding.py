"""For a sandbox whose writes are held: telling a write from a read, and what is kept of one."""

import functools
import re
from typing import Literal

from sbx.audit.actions import Action
from sbx.config.units import show_size
from sbx.http.messages import HttpRequest
from sbx.policy.decision import READ_METHODS, Request
from sbx.policy.engine import Policy
from sbx.policy.git import git_operation
from sbx.text import one_line

# These headers make many servers act on another method or path than the one that was checked.
METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
PATH_OVERRIDES = (b"x-original-url", b"x-rewrite-url")
_GIT_READS = ("application/x-git-upload-pack-request", "application/vnd.git-lfs+json")
# sbx's own rules under these sources let through only what a download or a model call needs.
_READING = ("profile:", "preset:packages", "preset:github-read")
_MAX_PREVIEW = 200
_USAGE = re.compile(
    rb'"((?:input|output|prompt|completion|cache_read_input|cache_creation_input)_tokens'
    rb'|(?:prompt|candidates|thoughts)TokenCount)": ?([0-9]{1,9})[,}\s]'
)


@functools.lru_cache(maxsize=2)
def _harmless(policy: Policy) -> Policy:
    return Policy(
        rule for rule in policy.rules if rule.opens and (rule.model or rule.source.startswith(_READING))
    )


def is_graphql(request: Request) -> bool:
    return request.path.rstrip("/").casefold().endswith("/graphql")


def effect_of(request: Request, http: HttpRequest, policy: Policy) -> Literal["read", "write"]:
    """Whatever is not known to read is a write. A push must have its refs, and GraphQL its operations."""
    query = request.target.partition("?")[2]
    operation = git_operation(request.method, request.path, query)
    if any(name in (*METHOD_OVERRIDES, *PATH_OVERRIDES) for name, _ in http.headers):
        is_read = False
    elif operation and operation.step == "push":
        is_read = request.refs == () and request.size == len(b"0000")  # how git tests its login
    elif is_graphql(request) and (request.method not in READ_METHODS or query or request.size != 0):
        kinds = {each.kind for each in request.operations or ()}
        is_read = kinds == {"query"} and not query
    elif request.upgrade or (request.method not in READ_METHODS and not operation):
        is_read = _harmless(policy).decide(request).allowed
    else:
        is_read = request.method in READ_METHODS or request.content_type.partition(";")[0] in _GIT_READS
    return "read" if is_read else "write"


def action_of(request: Request, http: HttpRequest, body_digest: str, size: int, start: bytes) -> Action:
    """`start` is the beginning of its body."""
    refs = {each.name: each.new for each in request.refs or ()}
    parts = [str(request) + one_line("?" * ("?" in request.target) + request.target.partition("?")[2], 200)]
    parts += [
        f"delete {each.name}" if each.deletes else f"set {each.name} to {each.new[:10]}"
        for each in request.refs or ()
    ]
    parts += [
        f"as {one_line(value.decode('latin-1'), 200)}"
        for name, value in http.headers
        if name in (*METHOD_OVERRIDES, *PATH_OVERRIDES)
    ]
    if size and not refs:
        parts.append(f"{show_size(size)}: {one_line(start.decode(errors='replace'), _MAX_PREVIEW)}")
    headers = [[name.decode("latin-1"), value.decode("latin-1")] for name, value in http.headers]
    sent = {"host": str(request.host), "port": request.port, "tls": request.tls, "method": request.method}
    sent |= {"target": request.target, "authority": http.authority.decode("latin-1"), "headers": headers}
    return Action(
        kind="http", request=sent, body_digest=body_digest, size=size, summary=", ".join(parts), refs=refs
    )


class TokenMeter:
    """Reads the usage that a model's API reports in one response."""

    def __init__(self) -> None:
        self._tail = b""
        self._counts: dict[bytes, int] = {}

    def feed(self, data: bytes, cumulative: bool) -> None:
        """A stream repeats its running totals. A WebSocket carries many responses, each with its own."""
        text, end = self._tail + data, 0
        for found in _USAGE.finditer(text):
            before, count, end = self._counts.get(found[1], 0), int(found[2]), found.end()
            self._counts[found[1]] = max(before, count) if cumulative else before + count
        self._tail = text[max(end, len(text) - 64) :]

    @property
    def total(self) -> int | None:
        return sum(self._counts.values()) or None
