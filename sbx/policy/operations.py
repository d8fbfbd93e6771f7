"""GraphQL operations as rules name them: `query`, `mutation:create*` or `mutation:FIELD:ARGUMENT=VALUE`."""

import re

import msgspec

from sbx.errors import UsageError
from sbx.policy.urlpaths import wildcard

KINDS = ("query", "mutation", "subscription")
DEFAULT_PATH = "/**/graphql"

_PATTERN = re.compile(r"(\w+)(?::([\w*]+)(?::(\w+(?:\.\w+)?=[!-~]{1,200}))?)?", re.ASCII)


class Operation(msgspec.Struct, frozen=True):
    """One root field of a request."""

    kind: str
    field: str
    # Each argument that is a string, as NAME=VALUE or NAME.KEY=VALUE.
    arguments: tuple[str, ...] = ()

    @classmethod
    def named(cls, text: str) -> "Operation":
        """From a pattern, or from the log."""
        kind, field, *arguments = text.split(":", 2) if ":" in text else (text, "*")
        return cls(kind, field, tuple(arguments))

    def __str__(self) -> str:
        return f"{self.kind}:{self.field[:100]}"


def checked_pattern(text: str) -> str:
    match = _PATTERN.fullmatch(text.strip())
    if not match or match[1].lower() not in KINDS:
        raise UsageError(
            f"{text!r} is not a GraphQL operation",
            "write it like query, mutation:addComment or 'query:repo*'",
        )
    return ":".join(filter(None, (match[1].lower(), match[2], match[3])))


def covers(pattern: str, operation: Operation) -> bool:
    named = Operation.named(pattern)
    return (
        named.kind == operation.kind
        and wildcard(named.field.split("*"), operation.field)
        and all(each in operation.arguments for each in named.arguments)
    )
