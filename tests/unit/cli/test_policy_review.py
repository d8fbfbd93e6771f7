"""`policy prove` and `suggest`, and what `allow` and `trust` say that a change opens."""

import pexpect
import pytest

from sbx.audit.log import note
from sbx.sandbox import store
from tests.support import github
from tests.support.upstream import Internet


@pytest.fixture
def locked(folders):
    folders("policy", "preset", "locked")
    return folders


def test_prove_prints_a_request_that_check_confirms(locked):
    sbx = locked
    (sbx.project / "limit.toml").write_bytes(
        b'\xef\xbb\xbfinclude = ["github-read"]\r\nallow = ["*.example.test"]\r\n'
    )
    sbx("policy", "allow", "docs.example.test")
    assert "proved" in sbx("policy", "prove", "--within", "limit.toml").stdout
    sbx("policy", "allow", "api.github.com", "--graphql", "mutation:merge")
    done = sbx("policy", "prove", "--within", "limit.toml", check=False)
    assert done.returncode == 3
    assert done.stdout.startswith(
        "beyond: POST api.github.com:443/graphql, mutation:merge\n  rule: allow api"
    )
    assert "allowed" in sbx("policy", "check", "api.github.com/graphql", "--graphql", "mutation:merge").stdout
    assert "there is no file" in sbx("policy", "prove", "--within", "no.toml", check=False).stderr


def test_prove_counts_what_opens_when_a_deny_rule_expires(locked):
    (locked.project / "limit.toml").write_text("")
    locked("policy", "allow", "example.test")
    locked("policy", "deny", "example.test", "--for", "1h")
    assert locked.json("policy", "prove", "--within", "limit.toml", check=False)["within"] is False


def test_allow_and_trust_say_what_is_new(locked):
    sbx = locked
    sbx("secret", "set", "shop", "--host", "api.example.test", input="made-up-value")
    sbx("secret", "grant", "shop")
    said = sbx("policy", "allow", "*.example.test", "--method", "GET").stderr
    assert (
        'SECRET "shop", to api.example.test' in said
        and "reads from *.example.test" in said
        and "WRITES" not in said
    )
    assert sbx("policy", "allow", "a.example.test", "--method", "GET").stderr == ""
    (sbx.project / "sbx.toml").write_text('allow = ["https://a.example.test/orders"]\n')
    shown = sbx("trust", "--yes").stdout.partition("newly opens:\n")[2]
    assert shown == "  WRITES to a.example.test, such as POST a.example.test:443/orders\n"


def test_suggested_rules_are_accepted_one_by_one_or_written_to_the_project(locked):
    sbx, denied = locked, {"decision": "deny", "port": 443}
    for fields in (
        {"host": "a.test", "method": "POST", "path": "/graphql", "graphql": ["query:a", "mutation:b"]},
        {"host": "b.test", "method": "GET", "path": '/x"y', "package_client": True},
    ):
        note(store.lookup(None), "egress", **denied, **fields)
    child = sbx.terminal("policy", "suggest", "--accept")
    for shown, answer in (("mutation:b", "n"), ("--graphql query", "y"), ("b.test --registry", "")):
        child.expect_exact(shown)
        child.expect_exact("[y/N]")
        child.sendline(answer)
    child.expect(pexpect.EOF)
    assert [rule["text"] for rule in sbx.json("policy", "ls")["rules"]] == ["allow a.test --graphql query"]

    (sbx.project / "sbx.toml").write_text("# Ours\n[env]\nA = 'b'\n")
    for _ in range(2):
        sbx("policy", "suggest", "--write")
    assert (sbx.project / "sbx.toml").read_text() == (
        "# Ours\n[env]\nA = 'b'\n"
        '[[rule]]\nhost = "a.test"\ngraphql = ["mutation:b"]\n\n[[rule]]\nhost = "b.test"\nregistry = true\n'
    )
    assert len(sbx.json("policy", "ls")["rules"]) == 1


def test_pull_requests_are_allowed_on_one_repository(locked):
    sbx = locked

    def effect(repository):
        operation = f"mutation:createPullRequest:input.repositoryId={repository}"
        return sbx.json("policy", "check", "api.github.com/graphql", "--graphql", operation, check=False)[
            "effect"
        ]

    with Internet(sbx.top / "internet") as internet:
        internet.serve("api.github.com", github.api)
        sbx.configure(internet.config())
        asking = ("policy", "allow", "--pull-requests")
        assert "sbx secret set github" in sbx(*asking, "github.com/acme/shop", check=False).stderr
        sbx("secret", "set", "github", input="made-up-value")
        assert "no repository acme/missing" in sbx(*asking, "github.com/acme/missing", check=False).stderr
        sbx(*asking, "https://github.com/acme/shop.git", "--git-push", "agent/*")
    assert (effect(github.SHOP), effect("R_other")) == ("allow", "deny")
    sbx("policy", "check", "POST", "api.github.com/repos/acme/shop/pulls")
    sbx("policy", "check", "github.com/acme/shop", "--git-push", "agent/x")
