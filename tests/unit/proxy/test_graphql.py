"""Rules on GraphQL operations, through the proxy."""

import gzip
import json

import pytest

API = "api.example.test"
JSON = {"Content-Type": "application/json"}
MERGE = "mutation { merge(id: 1) }"


def post(rig, body, headers=JSON, target="/graphql"):
    content = (
        body if isinstance(body, bytes) else json.dumps({"query": body} if isinstance(body, str) else body)
    )
    return rig.fetch(API, target, headers, "POST", content)


def test_a_query_passes_unchanged_and_a_mutation_gets_a_narrow_hint(rig):
    server = rig.serve(API, allow=False)
    rig.rule(API, graphql=["query"])
    assert post(rig, "{ viewer { login } }").status == 200
    assert server.requests[0].json() == {"query": "{ viewer { login } }"}
    refused = post(rig, MERGE)
    assert refused.status == 403
    assert f"sbx policy allow {API} --graphql mutation:merge" in refused.content.decode()
    assert [each["graphql"] for each in rig.records()] == [["query:viewer"], ["mutation:merge"]]


def test_no_spelling_gets_a_mutation_past_a_rule_for_queries(rig):
    server = rig.serve(API, allow=False)
    rig.rule(API, graphql=["query", "mutation:star"])
    rig.rule(API, method=["GET"])
    query = json.dumps({"query": "{ a }"})
    for body, *rest in [
        ([{"query": "{ a }"}, {"query": MERGE}],),
        ("mutation { star: merge }",),
        ("mutation { star ...F } fragment F on Mutation { ... on Mutation { merge } }",),
        ({"query": "query A { a } mutation B { merge }", "operationName": "B"},),
        ({"extensions": {"persistedQuery": {"sha256Hash": "0" * 64}}},),
        ({"query": "{ a }", "id": "stored"},),
        (f'{{"query": "{MERGE}", "query": "{{ a }}"}}'.encode(),),
        (f'{{"query": "{{ a }}", "Query": "{MERGE}"}}'.encode(),),
        (b"query=mutation{merge}", {"Content-Type": "application/x-www-form-urlencoded"}),
        (gzip.compress(query.encode()), JSON | {"Content-Encoding": "gzip"}),
        ("{ a }", JSON, "/graphql?query=mutation%7Bmerge%7D"),
        ("{ a }", JSON | {"X-Original-URL": "/admin"}),
        ("{" * 50_000,),
        ("mutation { ...F } fragment F on Mutation { ...F }",),
    ]:
        assert post(rig, body, *rest).status == 403, body
    assert rig.fetch(API, "/graphql?query=mutation%7Bmerge%7D").status == 403
    assert server.requests == []
    assert post(rig, "mutation { a: star b: star }").status == 200


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ('mutation { open(input: {repo: "R_1"}) }', 200),
        ({"query": "mutation($i: I) { open(input: $i) }", "variables": {"i": {"repo": "R_1"}}}, 200),
        ({"query": "mutation($i: I) { open(input: $i) }", "variables": {"i": {"repo": "R_2"}}}, 403),
        ('mutation { a: open(input: {repo: "R_1"}) b: open(input: {repo: "R_2"}) }', 403),
        ('mutation { open(input: {repo: "R_1", repo: "R_2"}) }', 403),
        ('mutation { open(input: {repo: "R_2", repo: "R_1"}) }', 403),
    ],
)
def test_a_rule_can_hold_a_mutation_to_one_argument(rig, body, status):
    rig.serve(API, allow=False)
    rig.rule(API, graphql=["mutation:open:input.repo=R_1"])
    assert post(rig, body).status == status


def test_a_deny_rule_narrows_an_open_host(rig):
    rig.serve(API)
    rig.rule(API, "deny", graphql=["mutation:merge"])
    assert [post(rig, each).status for each in ("mutation { star }", MERGE, b"no json")] == [200, 403, 403]
    assert post(rig, MERGE, target="/GraphQL/").status == 403


def test_a_package_client_is_offered_a_registry_and_never_the_whole_host(rig):
    rig.serve(API, allow=False)
    agent = {"User-Agent": "cargo/1.85.0"}
    assert f"allow {API} --registry" in rig.fetch(API, "/se/rd/serde", agent).content.decode()
    hint = rig.fetch(API, "/api/v1/crates/new", agent, "PUT", b"crate").content.decode()
    assert f"allow {API} --method PUT --path /api/v1/crates/new" in hint
