"""Short ways to write rules and requests."""

from sbx.http.names import split_authority
from sbx.policy.decision import RefUpdate, Request
from sbx.policy.engine import Policy
from sbx.policy.rules import RuleSpec, make_rule, ref_glob

_LISTS = ("method", "path", "content_type", "git_push", "graphql", "program")


def allow(host, *, deny=False, source="sandbox", expires=None, **details):
    details |= {key: [details[key]] for key in _LISTS if isinstance(details.get(key), str)}
    return make_rule(RuleSpec(host=host, **details), deny=deny, source=source, expires=expires)


def deny(host, **details):
    return allow(host, deny=True, **details)


def ask(host, **details):
    return allow(host, ask=True, **details)


def policy(*rules, **about):
    return Policy(rules, name="shop", **about)


def request(text, **details):
    """`GET example.test/path`, or `example.test:22` for a connection."""
    method, _, url = text.rpartition(" ")
    place, _, path = url.partition("/")
    return Request(*split_authority(place, 443), method, f"/{path}" if method else "", **details)


def push(repository, *refs):
    """`:ref` deletes."""
    updates = tuple(RefUpdate.named(":" * ref.startswith(":") + ref_glob(ref.lstrip(":"))) for ref in refs)
    kind = "application/x-git-receive-pack-request"
    return request(f"POST {repository}/git-receive-pack", refs=updates, content_type=kind, size=None)
