import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from sbx.policy.store import restrictions
from tests.support.rules import allow, ask, deny, policy, push, request


def effects(judge, *texts):
    return [judge.decide(request(text)).effect for text in texts]


def test_no_rule_means_deny_with_the_command_that_would_allow_it():
    decision = policy().decide(request("GET api.example.test/v1?token=x"))
    assert decision.explanation == (
        'error: api.example.test:443 is not allowed for sandbox "shop"\n'
        "hint:  sbx policy allow api.example.test\n"
    )
    assert policy().decide(request("api.example.test:443")).explanation == decision.explanation
    named = policy(selector=("-n", "shop")).decide(request("db.test:5432"))
    assert named.hint == "sbx policy allow db.test:5432 -n shop"


def test_deny_beats_ask_and_ask_beats_allow():
    judge = policy(allow("a.test"), ask("a.test", method="POST"), deny("**.test", path="/admin/**"))
    assert effects(judge, "GET a.test/", "POST a.test/", "POST a.test/admin") == ["allow", "ask", "deny"]


def test_a_bare_name_opens_the_web_ports_and_shuts_all():
    assert effects(policy(allow("a.test")), "a.test:80", "a.test:443", "a.test:22") == [
        "allow",
        "allow",
        "deny",
    ]
    assert effects(policy(allow("**:*"), deny("a.test")), "a.test:22", "b.test:22") == ["deny", "allow"]
    assert effects(policy(deny("a.test"), allow("a.test:22")), "a.test:22", "a.test:443") == ["allow", "deny"]


def test_a_wildcard_shuts_the_hosts_loopback_but_never_opens_it():
    there = "host.sbx.internal:8080"
    assert effects(policy(allow("**:*"), allow("*.sbx.internal:8080")), there) == ["deny"]
    assert effects(policy(allow(there)), there, "host.sbx.internal:8081") == ["allow", "deny"]
    assert effects(policy(allow(there), deny("**")), there) == ["deny"]


def test_plain_http_has_the_same_rules():
    judge = policy(allow("a.test", method="GET", path="/ok"))
    asked = [request(f"{method} a.test:80/ok", tls=False) for method in ("GET", "POST", "get")]
    assert [judge.decide(each).allowed for each in asked] == [True, False, False]


def test_the_hint_at_a_known_host_is_for_that_request_alone():
    decision = policy(allow("a.test", method="GET")).decide(request("POST a.test/a*$(id)'?key=secret"))
    assert decision.hint == """sbx policy allow a.test --method POST --path '/a%2A$(id)'"'"''"""
    assert "secret" not in decision.explanation


@pytest.mark.parametrize(
    ("given_type", "size", "allowed", "passes_deny"),
    [
        ("Application/JSON; charset=utf-8", 5, True, False),
        ("text/plain", 5, False, True),
        ("text/plain, application/json", 5, False, False),
        ("", 5, False, True),
        ("", 0, True, True),
    ],
)
def test_content_types(given_type, size, allowed, passes_deny):
    asked = request("POST a.test/", content_type=given_type, size=size)
    assert policy(allow("a.test", content_type="application/json")).decide(asked).allowed == allowed
    assert policy(allow("a.test"), deny("a.test", content_type="*/json")).decide(asked).allowed == passes_deny


def test_the_smallest_size_limit_binds_every_allow():
    judge = policy(
        allow("a.test"), allow("a.test", max_request=100, max_response=900), allow("**", max_response=50)
    )
    streamed = judge.decide(request("POST a.test/", size=None))
    assert (streamed.allowed, streamed.max_request, streamed.max_response) == (True, 100, 50)
    assert judge.decide(request("POST a.test/", size=100)).allowed
    assert "over the limit of 100B" in judge.decide(request("POST a.test/", size=101)).reason


def test_audit_only_lets_through_and_says_what_it_would_have_stopped():
    for rules in (
        [allow("a.test", method="GET", audit_only=True)],
        [allow("a.test"), deny("a.test", method="POST", audit_only=True)],
    ):
        broke, kept = (policy(*rules).decide(request(f"{method} a.test/x")) for method in ("POST", "GET"))
        assert (broke.allowed, broke.audited, kept.allowed, kept.audited) == (True, True, True, False)
        assert "POST a.test:443/x" in broke.reason
    assert effects(policy(deny("a.test", audit_only=True)), "GET a.test/") == ["deny"]


@pytest.mark.parametrize(
    ("rules", "place", "has_secret", "mode"),
    [
        ([allow("a.test")], "a.test:443", False, "inspect"),
        ([allow("a.test:22")], "a.test:22", False, "raw"),
        ([allow("a.test:22")], "a.test:22", True, "inspect"),
        ([allow("a.test", tunnel=True)], "a.test:443", False, "tunnel"),
        ([allow("a.test", tunnel=True)], "a.test:443", True, "inspect"),
        ([allow("**", tunnel=True), deny("a.test/admin")], "a.test:443", False, "inspect"),
        ([allow("a.test", tunnel=True), allow("a.test:8443/x")], "a.test:443", False, "inspect"),
        ([allow("**:*"), allow("a.test/r", git_push="x")], "a.test:22", False, "inspect"),
    ],
)
def test_what_is_passed_through_unread(rules, place, has_secret, mode):
    assert policy(*rules).decide(request(place, has_secret=has_secret)).mode == mode


def test_rules_expire():
    judge = policy(allow("a.test", expires=100), allow("b.test"))
    assert judge.expires == 100
    assert effects(judge.at(99), "GET a.test/") + effects(judge.at(100), "GET a.test/") == ["allow", "deny"]


def test_the_sensitive_mark_holds_all_but_the_model_api():
    model = replace(allow("model.test", path="/v1/messages"), model=True)
    judge = policy(model, allow("model.test"), allow("db.test:5432"), sensitive=["mail"])
    asked = ("POST model.test/v1/messages", "POST model.test/v1/files", "db.test:5432", "GET other.test/")
    assert effects(judge, *asked) == ["allow", "ask", "ask", "deny"]
    assert "has read from mail" in judge.decide(request("db.test:5432")).reason


RULES = st.lists(
    st.sampled_from(
        [
            *(
                allow("a.test"),
                allow("**:*"),
                allow("*.test", method="GET"),
                allow("a.test/r"),
                ask("a.test"),
            ),
            *(ask("a.test:22"), ask("**", method="POST"), deny("a.test/r/x"), deny("a.test", method="PUT")),
            *(allow("a.test/r", git_push="agent/*"), ask("a.test/r", git_push="main"), allow("a.test:22")),
            *(deny("a.test", git_push="main"), allow("a.test", max_request=5), allow("api.a.test")),
            allow("a.test:8443/r", git_push="*", git_delete=True),
        ]
    ),
    max_size=5,
)
REQUESTS = [
    *map(request, ["a.test:22", "GET a.test/", "POST a.test/r/x", "PUT b.test/y", "POST api.a.test/refs"]),
    *(request("POST a.test/y", size=9), request("GET a.test/r/info/refs?service=git-receive-pack")),
    *(request("POST a.test/r/git-upload-pack"), push("a.test/r", "main"), push("a.test/r.git", "agent/x")),
    *(push("a.test/r", ":agent/x"), push("a.test/s", "main"), push("a.test:8443/r", "main")),
]
STRICTNESS = ["allow", "ask", "deny"].index


def verdicts(rules):
    judge = policy(*rules)
    return [STRICTNESS(judge.decide(each).effect) for each in REQUESTS]


@given(RULES)
def test_the_order_of_rules_changes_no_verdict(rules):
    assert verdicts(rules) == verdicts(rules[::-1])


@given(RULES)
def test_a_hint_is_enough_to_get_past_the_lack_of_a_rule(rules):
    for asked in REQUESTS:
        if remedy := policy(*rules).decide(asked).remedy:
            assert policy(*rules, remedy).decide(asked).remedy is None


@given(RULES, RULES)
@example([ask("a.test")], [allow("a.test/r", git_push="agent/*")])
def test_a_fork_may_do_nothing_that_its_parent_may_not(own, shared):
    child = verdicts([*restrictions(own), *shared])
    assert all(map(int.__ge__, child, verdicts([*own, *shared])))
    assert verdicts(restrictions(own)) == verdicts([])


def test_a_rule_for_a_program_only_restricts_where_the_program_is_unknown():
    rules = policy(allow("a.test", program="/bin/git"), allow("b.test"), deny("b.test", program="/bin/git"))

    def effects(*programs):
        return [
            rules.decide(request(f"GET {host}/", programs=programs)).effect for host in ("a.test", "b.test")
        ]

    assert effects(("/bin/git", True)) == ["allow", "deny"]
    assert effects(("/bin/git", False)) == ["deny", "allow"]
    assert effects() == ["deny", "deny"]
