"""The proof that one policy is within another, checked against the decision function."""

import itertools
import random

import pytest
from msgspec.structs import replace

from sbx.base.errors import UsageError
from sbx.base.values import Size
from sbx.policy import containment, presets
from sbx.policy.containment import excess
from sbx.policy.presets import Registries
from sbx.policy.rules import Operation
from tests.support.rules import allow, ask, deny, policy, push, request

FREEDOM = ("deny", "ask", "allow")


def beyond(ours, theirs):
    return [str(each) for each in excess(policy(*ours), policy(*theirs))]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], []),
        ([allow("a.test", method="GET")], [allow("**.test")]),
        ([allow("**.a.test")], [allow("*.a.test"), allow("**.test"), deny("b.test")]),
        # No single rule of the boundary covers it.
        ([allow("a.test/x")], [allow("a.test", path="/x"), allow("a.test", path="/x/*/**")]),
        ([allow("10.0.0.0/8:22")], [allow("10.0.0.0/9:22"), allow("10.128.0.0/9:22")]),
        ([allow("a.test"), deny("a.test/admin")], [allow("a.test"), deny("a.test/admin/keys")]),
        ([ask("a.test")], [allow("a.test")]),
        ([allow("a.test/o/r", git_push="agent/x*")], [allow("a.test/o/*", git_push="agent/*")]),
        ([allow("a.test", graphql="mutation:addStar")], [allow("a.test", graphql="mutation:add*")]),
        ([allow("a.test", program="/bin/git")], [allow("a.test")]),
        ([allow("a.test", max_request=Size(5))], [allow("a.test", max_request=Size(6))]),
        ([allow("a.test", registry=True)], [allow("**")]),
    ],
)
def test_within(ours, theirs):
    assert beyond(ours, theirs) == []


@pytest.mark.parametrize(
    ("ours", "theirs", "example"),
    [
        ([allow("a.test")], [allow("a.test", method="GET")], "POST a.test:443/"),
        ([allow("**.a.test")], [allow("*.a.test")], "GET any.any.a.test:443/"),
        ([allow("a.test/x")], [allow("a.test", path="/x/*/**")], "GET a.test:443/x"),
        ([allow("a.test/X")], [allow("a.test"), deny("a.test/x/y")], "GET a.test:443/X/y"),
        ([allow("a.test", path="/@s%2Fn")], [allow("a.test", path="/*")], "GET a.test:443/@s%2Fn"),
        ([allow("a.test")], [ask("a.test")], "GET a.test:443/, without approval"),
        ([allow("a.test:22")], [allow("a.test:22", method="GET")], "a.test:22, as raw TCP"),
        ([allow("a.test", tunnel=True)], [allow("a.test")], "a.test:443, as a tunnel"),
        ([allow("a.test:*")], [allow("a.test")], "a.test:1, as raw TCP"),
        ([allow("10.0.0.0/8:22")], [allow("10.0.0.0/9:22")], "10.128.0.0:22, as raw TCP"),
        (
            [allow("a.test", allow_private_ip=True)],
            [allow("a.test")],
            "GET a.test:443/, where the name leads to 10.0.0.0",
        ),
        (
            [allow("a.test")],
            [allow("a.test"), deny("8.8.8.8")],
            "GET a.test:443/, where the name leads to 8.8.8.8",
        ),
        ([allow("a.test")], [allow("a.test", max_request=Size(9))], "GET a.test:443/, with a body of 10 B"),
        (
            [allow("a.test")],
            [allow("a.test", max_response=Size(1024))],
            "GET a.test:443/, with an answer of over 1K",
        ),
        (
            [allow("a.test", program="/bin/x")],
            [allow("a.test", program="/bin/y")],
            "GET a.test:443/, from /bin/x",
        ),
        (
            [allow("a.test", registry=True)],
            [allow("a.test")],
            "GET a.test:443/, and a redirect from it to any host",
        ),
        (
            [allow("a.test", method="GET", audit_only=True)],
            [allow("a.test", method="GET")],
            "POST a.test:443/",
        ),
        (
            [allow("a.test/r", git_push="*")],
            [allow("a.test/r", git_push="*"), deny("a.test/r", git_push="main")],
            "POST a.test:443/r/git-receive-pack, pushing refs/heads/main",
        ),
        (
            [allow("a.test", graphql=["query", "mutation:merge"])],
            [allow("a.test", graphql="query")],
            "POST a.test:443/graphql, mutation:merge",
        ),
    ],
)
def test_beyond(ours, theirs, example):
    assert example in beyond(ours, theirs)


def test_the_shipped_presets_are_within_themselves_and_not_within_less():
    def rules(*names):
        return presets.rules_of(names, Registries())

    assert beyond(rules("github-read"), rules("packages")) == []
    assert any("docker" in each for each in beyond(rules("packages"), rules("github-read")))


def test_rules_that_are_too_intricate_are_refused():
    globs = [f"/*{letter}*" for letter in "abcdefghijklmnopqrstuvw"]
    with pytest.raises(containment.TooComplexError):
        beyond([allow("a.test", path=globs)], [])


GLOBS = ["/a", "/a/**", "/*/b", "/**/b", "/a*", "/A/*", "/*", "/**", "/graphql", "/a/"]
PATHS = [
    "/" + "/".join(parts)
    for n in range(3)
    for parts in itertools.product(["a", "b", "ab", "A", "graphql"], repeat=n)
] + ["/a/", "/a/b/", "/a/a/b"]


def some_rule(random):
    details = random.choice(
        [
            {},
            {"method": random.choice(["GET", "POST"])},
            {"path": random.choice(GLOBS)},
            {"path": random.choice(GLOBS), "method": random.choice(["GET", "POST"])},
            {"content_type": random.choice(["text/*", "text/a"])},
            {"graphql": random.choice(["query", "mutation:a*", "mutation:*b"])},
            {"git_push": random.choice(["*", "a*", "ab"]), "path": random.choice(["/a", "/*"])},
            {"max_request": Size(random.choice([3, 6]))},
            {"program": "/bin/a"},
        ]
    )
    try:
        return random.choice([allow, allow, allow, ask, deny])(
            random.choice(["a.test"] * 4 + ["*.test"]), **details
        )
    except UsageError:
        return some_rule(random)


def requests():
    for host in ("a.test", "api.a.test", "b.test"):
        for method, path, (kind, size) in itertools.product(
            ["GET", "POST", "PUT"], PATHS, [("", 0), ("text/a", 2), ("text/b", 5), ("x/y", 9)]
        ):
            plain = request(f"{method} {host}{path}", content_type=kind, size=size)
            if not (method == "POST" and path.endswith("/graphql")):
                yield plain
                continue
            for named in ("query:a", "mutation:a", "mutation:b", "mutation:ab"):
                yield replace(plain, operations=(Operation.named(named),))
        for repository, ref in itertools.product(["a", "b", "a.git", "a/b"], ["a", "ab", "AB", "b", ":a"]):
            yield replace(push(f"{host}/{repository}", ref), size=5)
    yield request("GET a.test/a", programs=(("/bin/a", True),))


def test_it_finds_whatever_a_search_by_brute_force_does_and_its_examples_are_real():
    everything, outcomes = list(requests()), []
    for seed in range(30):
        chance = random.Random(seed)
        shared = [some_rule(chance) for _ in range(chance.randint(1, 3))]
        ours = policy(*shared, *(some_rule(chance) for _ in range(chance.randint(0, 1))))
        theirs = policy(*shared, some_rule(chance))

        def exceeds(each, ours=ours, theirs=theirs):
            return FREEDOM.index(ours.decide(each).effect) > FREEDOM.index(theirs.decide(each).effect)

        found = list(excess(ours, theirs))
        assert all(exceeds(each.request) for each in found), seed
        missed = next(filter(exceeds, everything), None)
        assert found or not missed, (seed, missed)
        outcomes.append(bool(found))
    assert 5 < sum(outcomes) < 25
