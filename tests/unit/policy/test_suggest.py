from hypothesis import given
from hypothesis import strategies as st

from sbx.policy.matching import generalise
from sbx.policy.operations import narrowest_rules
from tests.support.rules import allow, deny, policy, request


def logged(text, decision="deny", **more):
    asked = request(text)
    where = {"method": asked.method, "path": asked.path} if asked.method else {}
    return {"decision": decision, "host": asked.host, "port": asked.port, **where, **more}


def suggested(judge, *records, **how):
    return [(str(rule), count) for rule, count in narrowest_rules(judge, records, **how)]


def test_denials_become_the_narrowest_rules():
    users = [logged(f"GET a.test/users/{number}/posts") for number in range(9)]
    others = [logged("POST a.test/login"), logged("a.test:443"), logged("db.test:5432", count=3)]
    assert suggested(policy(), *users, *others) == [
        ("allow a.test --method GET --path '/users/*/posts'", 9),
        ("allow a.test --method POST --path /login", 1),
        ("allow db.test:5432", 3),
    ]


def test_what_a_deny_rule_stopped_or_a_rule_has_mended_is_left_out():
    judge = policy(deny("a.test"), allow("b.test"), allow("db.test:5432"))
    assert not suggested(judge, logged("GET a.test/"), logged("GET b.test/"), logged("db.test:5432", "allow"))


def test_a_run_under_a_broad_rule_is_narrowed():
    judge = policy(allow("**:*"), allow("b.test", method="GET"))
    records = [logged("PUT a.test/x", "allow"), logged("GET b.test/y", "allow")]
    assert suggested(judge, *records) == [("allow a.test --method PUT --path /x", 1)]
    assert suggested(judge, *records, denied_only=True) == []


def test_a_push_becomes_a_rule_on_its_refs():
    offer = logged("GET git.test/acme/shop.git/info/refs", push=True)
    sent = logged("POST git.test/acme/shop.git/git-receive-pack", refs=["refs/heads/fix"])
    assert suggested(policy(), offer, sent) == [("allow git.test --path /acme/shop --git-push fix", 2)]


@given(
    st.lists(
        st.lists(st.sampled_from([*"abcdef", "a%2fb", "x;y", "%2A"]), min_size=1, max_size=3), min_size=1
    )
)
def test_a_suggestion_covers_every_path_that_it_was_made_from(segments):
    paths = ["/" + "/".join(each) for each in segments]
    judge = policy(allow("a.test", path=list(generalise(paths))))
    assert [path for path in paths if not judge.decide(request(f"GET a.test{path}")).allowed] == []
