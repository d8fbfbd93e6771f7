import pytest

from sbx.policy.decision import RefUpdate
from tests.support.rules import allow, ask, deny, policy, push, request

AGENT = allow("https://git.test/acme/shop.git", git_push="agent/*")
SHOP = "git.test/acme/shop"


def test_one_rule_gives_reading_and_pushing_to_some_branches():
    judge = policy(AGENT)
    for step in (
        f"GET {SHOP}.git/info/refs?service=git-upload-pack",
        f"POST {SHOP}/git-upload-pack",
        f"GET {SHOP}/info/refs?service=git-receive-pack",
    ):
        assert judge.decide(request(step)).allowed
    assert judge.decide(request(f"POST {SHOP}/git-receive-pack")).needs_refs
    assert judge.decide(push(SHOP, "agent/a", "agent/b/c")).allowed
    assert not judge.decide(request("POST git.test/acme/shop-2/git-upload-pack")).allowed
    assert not judge.decide(push("git.test/acme/other", "agent/a")).allowed


def test_one_bad_ref_stops_the_push_and_the_hint_names_only_it():
    decision = policy(AGENT).decide(push(SHOP, "agent/a", "main"))
    assert (decision.effect, decision.refused_refs) == ("deny", ("refs/heads/main",))
    assert decision.hint == "sbx policy allow git.test --path /acme/shop --git-push main"


def test_deleting_needs_its_own_leave():
    assert not policy(AGENT).decide(push(SHOP, ":agent/a")).allowed
    assert policy(allow(SHOP, git_push="agent/*", git_delete=True)).decide(push(SHOP, ":agent/a")).allowed


@pytest.mark.parametrize(
    "place",
    [SHOP, f"{SHOP}.git", "git.test/ACME/Shop.GIT", "git.test/acme/%73hop", "git.test:8443/acme/shop"],
)
def test_the_limit_binds_every_other_allow_under_every_spelling(place):
    judge = policy(AGENT, allow("**:*"), allow("git.test", method="POST"))
    assert not judge.decide(push(place, "main")).allowed
    assert not judge.decide(push(place, "refs/tags/agent/x")).allowed
    assert judge.decide(push(place, "agent/x")).allowed


@pytest.mark.parametrize("name", ["refs/heads/agent/../main", "HEAD", "refs/heads/agent/x\nmain"])
def test_a_malformed_ref_is_refused(name):
    asked = request(f"POST {SHOP}/git-receive-pack", refs=(RefUpdate.named(name),))
    assert "not a valid git ref" in policy(AGENT).decide(asked).reason


@pytest.mark.parametrize(
    "write",
    ["PATCH api.git.test/repos/acme/shop/git/refs/heads/main", "POST git.test/api/v4/projects/1/commits"],
)
def test_the_hosting_api_is_read_only_until_it_is_allowed_by_name(write):
    broad = [AGENT, allow("**:*"), allow("git.test")]
    refusal = policy(*broad).decide(request(write))
    assert "get round a limit on pushes" in refusal.reason
    assert policy(*broad).decide(request("GET " + write.split()[1])).allowed
    assert policy(*broad, refusal.remedy).decide(request(write)).allowed


def test_asking_about_a_push_comes_when_its_refs_are_known():
    judge = policy(AGENT, ask(SHOP, git_push="main"))
    assert judge.decide(request(f"GET {SHOP}/info/refs?service=git-receive-pack")).allowed
    assert [judge.decide(push(SHOP, ref)).effect for ref in ("agent/a", "main", "x")] == [
        "allow",
        "ask",
        "deny",
    ]


def test_a_rule_for_another_port_binds_but_opens_nothing():
    there = "git.test:8443/acme/shop"
    assert not policy(AGENT).decide(push(there, "agent/a")).allowed
    assert (
        policy(allow(there, git_push="*"), ask(SHOP, git_push="main")).decide(push(there, "main")).effect
        == "ask"
    )


def test_a_deny_on_one_branch_leaves_the_others():
    judge = policy(allow("git.test"), deny("git.test", git_push="main"))
    assert [judge.decide(push(SHOP, ref)).effect for ref in ("x", "MAIN", ":main")] == [
        "allow",
        "deny",
        "deny",
    ]
