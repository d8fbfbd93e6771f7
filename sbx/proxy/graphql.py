"""Finds the root fields of a GraphQL request. No I/O.

Whatever a server might read differently is unreadable: no rule on operations allows it, and any denies it.
That raises MalformedError.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from graphql import GraphQLError, parse, value_from_ast_untyped
from graphql.language import ast

from sbx.http.messages import MalformedError
from sbx.policy.rules import Operation
from sbx.proxy.decoding import unique

MAX_BODY = 4 << 20
_MAX_QUERY = 128 * 1024
_MAX_TOKENS = 20_000
_MAX_FIELDS = 500
_MAX_BATCH = 50
_JSON = re.compile(r'application/json(?: *; *charset="?utf-8"?)?', re.IGNORECASE)


def operations_in(body: bytes, content_type: str) -> tuple[Operation, ...]:
    """Of every operation in every document, whichever of them `operationName` picks."""
    if not _JSON.fullmatch(content_type.strip()):
        raise MalformedError("its type is not application/json")
    try:
        sent = json.loads(body.decode(), object_pairs_hook=unique)
        calls = sent if isinstance(sent, list) else [sent]
        if len(calls) > _MAX_BATCH:
            raise MalformedError(f"it is a batch of more than {_MAX_BATCH}")
        if sum(len(_query(call)) for call in calls) > _MAX_QUERY:
            raise MalformedError(f"its queries have more than {_MAX_QUERY} characters")
        found = list(dict.fromkeys(each for call in calls for each in _of_call(call)))
    except (ValueError, RecursionError):
        raise MalformedError("it is not JSON in UTF-8, or is nested too deeply") from None
    if not 0 < len(found) <= _MAX_FIELDS:
        raise MalformedError(f"it has no root field, or more than {_MAX_FIELDS}")
    return tuple(found)


def _query(call: Any) -> str:
    if not (isinstance(call, dict) and isinstance(query := call.get("query"), str)):
        raise MalformedError("it does not hold the query's text")
    # Apollo's client names itself there. Any other key could select a persisted query.
    extensions = call.get("extensions") or {}
    plain = isinstance(extensions, dict) and extensions.keys() <= {"clientLibrary"}
    if not plain or call.keys() - {"query", "variables", "operationName", "extensions"}:
        raise MalformedError("it has keys besides query, variables and operationName")
    return query


def _of_call(call: dict[str, Any]) -> Iterator[Operation]:
    if not isinstance(variables := call.get("variables") or {}, dict):
        raise MalformedError("its variables are not an object")
    try:
        definitions = parse(call["query"], no_location=True, max_tokens=_MAX_TOKENS).definitions
    except GraphQLError:
        raise MalformedError(f"its query is not valid, or has more than {_MAX_TOKENS} tokens") from None
    fragments = unique(
        [(each.name.value, each) for each in definitions if isinstance(each, ast.FragmentDefinitionNode)]
    )
    roots = [each for each in definitions if isinstance(each, ast.OperationDefinitionNode)]
    if len(roots) + len(fragments) < len(definitions):
        raise MalformedError("its query defines types")
    for kind in dict.fromkeys(each.operation for each in roots):
        selections = [each.selection_set for each in roots if each.operation == kind]
        for field in _root_fields(selections, fragments):
            yield Operation(kind.value, field.name.value, _arguments(field, variables))


def _root_fields(
    waiting: list[ast.SelectionSetNode], fragments: dict[str, ast.FragmentDefinitionNode]
) -> Iterator[ast.FieldNode]:
    seen = set()
    while waiting:
        for node in waiting.pop().selections:
            if isinstance(node, ast.FieldNode):
                yield node
            elif isinstance(node, ast.InlineFragmentNode):
                waiting.append(node.selection_set)
            elif isinstance(node, ast.FragmentSpreadNode) and node.name.value not in seen:
                if node.name.value not in fragments:
                    raise MalformedError("it uses a fragment that it does not define")
                seen.add(node.name.value)
                waiting.append(fragments[node.name.value].selection_set)


def _arguments(field: ast.FieldNode, variables: dict[str, Any]) -> tuple[str, ...]:
    found: list[tuple[str, Any]] = []
    for name, node in unique([(each.name.value, each.value) for each in field.arguments or ()]).items():
        if isinstance(node, ast.ObjectValueNode):
            unique([(each.name.value, each) for each in node.fields])
        value = value_from_ast_untyped(node, variables)
        if isinstance(value, dict) and len(value) <= 100:
            found += [(f"{name}.{key}", each) for key, each in value.items() if key.isidentifier()]
        else:
            found.append((name, value))
        if len(found) > 100:
            return ()
    return tuple(f"{name}={value}" for name, value in found if isinstance(value, str) and len(value) <= 200)
