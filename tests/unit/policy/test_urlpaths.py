import posixpath
import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sbx.http.urlpaths import Glob, as_glob, read_path
from tests.support.rules import allow, deny, policy, request

PIECES = ["/", "/", "/", "ok", "admin", "ADMIN", "%61dmin", "a", ".", "..", "%2e", "%2f", "%2F", ";", ";x"]
PIECES += ["%3b", "\\", "%5c", "%25", "%252e", "%00", "%20", "*", "%c0%ae", "%c3%a9", "%3f"]
TAILS = st.lists(st.sampled_from(PIECES), max_size=7).map("".join)
PATHS = st.tuples(st.sampled_from(["/", "/ok/", "/admin", "/ok/a/"]), TAILS).map("".join)


def as_servers_read(path):
    """Where the path leads on servers that decode, strip and fold in different orders."""

    def strip(text):
        return re.sub(r";[^/]*", "", text)

    for read in (path, unquote(path), unquote(strip(path)), strip(unquote(path))):
        for slashed in (read, read.replace("\\", "/")):
            yield posixpath.normpath(re.sub("/+", "/", slashed))


@pytest.mark.parametrize(
    "path",
    [
        *("/ok/../admin", "/ok/%2e%2e/admin", "/ok/.%2E/admin", "/ok/..;/admin", "/ok/..;x=1/admin"),
        *("//admin", "/ok//x", "/ok/..\\admin", "/ok/..%5cadmin", "/ok/..%2fadmin", "/ok/%252e%252e/admin"),
        *("/ok/./x", "/ok/..", "/ok/..%20/admin", "/ok/%00", "/ok/%c0%ae%c0%ae/admin", "/ok/%zz", "/ok/;/x"),
    ],
)
def test_a_path_that_could_lead_elsewhere_is_refused_under_a_path_rule(path):
    asked = request(f"GET a.test{path}")
    for rules in ([allow("a.test/ok")], [allow("a.test"), deny("a.test/admin")]):
        assert "servers disagree" in policy(*rules).decide(asked).reason
    assert policy(allow("a.test")).decide(asked).allowed


@pytest.mark.parametrize(
    "path", ["/ok/@scope%2fname", "/ok/a..b/.well-known", "/ok/g%2b%2b_1%3a2", "/ok/%c3%a9"]
)
def test_ordinary_escapes_pass(path):
    assert policy(allow("a.test/ok")).decide(request(f"GET a.test{path}?x=../..")).allowed


@pytest.mark.parametrize(
    ("glob", "matching", "others"),
    [
        ("/v1/messages", "/v1/messages /v1/%6dessages", "/v1/messages/ /v1/messages/x /V1/messages /v1"),
        ("/a/*/c", "/a/b/c", "/a/c /a/b/b/c /a/x%2fy/c"),
        ("/a/**", "/a /a/ /a/b/c", "/ab /b/a /a;x/b"),
        ("/**/x/**/*.json", "/x/a.json /p/x/q/r/a.json", "/x /a.json /x/a.jsonl /x/evil;.json"),
        ("/m/*:run", "/m/pro:run", "/m/pro:stop"),
    ],
)
def test_globs(glob, matching, others):
    paths = [*matching.split(), *others.split()]
    assert [path for path in paths if Glob(glob).always_matches(read_path(path))] == matching.split()


@pytest.mark.parametrize("path", ["/admin/", "/ADMIN", "/%61dmin", "/admin;x", "/admin%3bx", "/admin%2f"])
def test_a_deny_gets_the_benefit_of_the_doubt(path):
    rules = policy(allow("a.test"), deny("a.test", path="/admin"))
    assert rules.decide(request(f"GET a.test{path}")).effect == "deny"


@settings(max_examples=300)
@given(PATHS)
def test_no_server_reads_an_allowed_path_as_one_outside_the_rules(path):
    asked = request(f"GET a.test{path}")
    if policy(allow("a.test/ok")).decide(asked).allowed:
        assert all(f"{each}/".startswith("/ok/") for each in as_servers_read(path))
    if policy(allow("a.test"), deny("a.test/admin")).decide(asked).allowed:
        assert not any(f"{each.lower()}/".startswith("/admin/") for each in as_servers_read(path))


@settings(max_examples=200)
@given(PATHS)
def test_the_rule_made_from_a_path_matches_it_and_nothing_below(path):
    if read_path(path):
        rules = policy(allow("a.test", path=as_glob(path)))
        assert rules.decide(request(f"GET a.test{path}")).allowed
        assert not rules.decide(request(f"GET a.test{path}x/y")).allowed
        assert (
            not policy(allow("a.test"), deny("a.test", path=as_glob(path)))
            .decide(request(f"GET a.test{path}"))
            .allowed
        )


@given(
    st.lists(st.sampled_from(["a", "b", "*", "**", "a*", "*b*a"]), min_size=1, max_size=5),
    st.lists(st.sampled_from(["a", "b", "ab", "ba", "aba"]), min_size=1, max_size=5),
)
def test_globs_and_their_index_agree_with_a_regular_expression(glob, segments):
    pattern = "".join("(/[^/]*)*" if each == "**" else "/" + each.replace("*", "[^/]*") for each in glob)
    path = "/" + "/".join(segments)
    decision = policy(allow("a.test", path="/".join(glob))).decide(request(f"GET a.test{path}"))
    assert decision.allowed == bool(re.fullmatch(pattern, path))
