import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.mcp import grants
from sbx.mcp.grants import ArgumentRule, McpGrant
from tests.support.mcp.rig import JSON


def allows(test, wanted, arguments, argument="a"):
    return grants.judge_arguments([ArgumentRule("*", argument, test, wanted)], arguments) is None


@pytest.mark.parametrize(
    ("test", "wanted", "good", "bad"),
    [
        ("equals", "main", ["main", ["main"]], ["Main", "main ", ["main", "dev"], [], None, {"main": 1}]),
        ("equals", "true", [True], [1, False]),
        ("equals", "5", [5, "5"], [5.5]),
        (
            "glob",
            "acme/*",
            ["acme/shop", "acme/a..b"],
            ["x/acme/a", "acme/../x", "acme/%2e%2e/x", "acme/..\\x"],
        ),
        ("under", "/srv/a", ["/srv/a", "/srv/a/b"], ["/srv/ab", "b", "~/b", "/srv/a/b/..", "/srv/a/\0", 7]),
    ],
)
def test_argument_rules(test, wanted, good, bad):
    assert [each for each in good + bad if allows(test, wanted, {"a": each})] == good
    assert not allows(test, wanted, {})


def test_an_argument_cannot_be_given_twice_in_two_spellings():
    assert not allows("equals", "main", {"a": "main", "A": "dev"})
    assert allows("equals", "main", {"to": {"branch": "main"}}, "to.branch")
    assert not allows("equals", "main", {"to.branch": "main", "to": {"branch": "dev"}}, "to.branch")


def test_rules_on_one_argument_are_choices_and_on_several_are_all_required():
    rules = [ArgumentRule("*", name, "equals", wanted) for name, wanted in ("a1", "a2", "b3")]
    assert grants.judge_arguments(rules, {"a": 2, "b": 3}) is None
    assert grants.judge_arguments(rules, {"a": 3, "b": 3}).reason.endswith('"a" to be 1 or be 2')
    assert grants.judge_arguments(rules, {"a": 1}).rule == "--arg *:b=3"


@given(JSON, st.sampled_from(["equals", "glob", "under"]))
def test_no_argument_passes_a_rule_by_its_shape(found, test):
    assert not allows(test, "/nothing/that/is/generated", {"a": found})
    assert not allows(test, "/nothing/that/is/generated", {"a": found}, "a.b")


def test_asking_beats_allowing_and_revoking_beats_both():
    tool = {"name": "send"}
    grant = McpGrant(server="", tools=["*"], ask_tools=["s*"], pins={"send": tool})
    assert grants.judge_tool(grant, "send", tool) == ("ask", "--ask-tool s*", "")
    grant.approved, grant.revoked_tools = ["send"], ["se*"]
    assert grants.judge_tool(grant, "send", tool).decision == "deny"
