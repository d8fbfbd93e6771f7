import pytest

from sbx.base.errors import UsageError
from sbx.policy.rules import check_stored, split_hosts
from tests.support.rules import allow, deny


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        (" Example.TEST. ", "example.test"),
        ("example.test:5432", "example.test:5432"),
        ("example.test:*", "'example.test:*'"),
        ("*.Bücher.test", "'*.xn--bcher-kva.test'"),
        ("https://example.test/", "example.test"),
        ("HTTPS://example.test:8443/v1/?key=x#top", "example.test:8443 --path '/v1/**'"),
        ("example.test/2024", "example.test --path '/2024/**'"),
        ("10.1.2.3/8:5432", "10.0.0.0/8:5432"),
        ("http://10.1.2.3/8", "10.1.2.3 --path '/8/**'"),
        ("0x7f.1:80", "127.0.0.1:80"),
        ("fd00::1", "'[fd00::1]'"),
        ("fd00::/8:22", "'[fd00::]/8:22'"),
        ("[::ffff:10.0.0.1]:22", "10.0.0.1:22"),
    ],
)
def test_rules_as_people_write_them(written, stored):
    assert str(allow(written)) == f"allow {stored}"
    check_stored(allow(written))


@pytest.mark.parametrize(
    ("host", "details", "says"),
    [
        ("", {}, "not a rule"),
        ("*", {}, "not a host pattern"),
        ("a.*.test", {}, "not a host pattern"),
        ("*example.test", {}, "not a host pattern"),
        ("a.test:99999", {}, "65535"),
        ("10.0.0.0/33:22", {}, "range"),
        ("ssh://git.test", {}, "cannot be rules"),
        ("https://me:hunter2@a.test", {}, "password"),
        ("host.sbx.internal", {}, "needs a port"),
        ("a.test", {"method": "GET /"}, "HTTP method"),
        ("a.test", {"path": "/a/../b"}, "not a path"),
        ("a.test", {"path": "/a?b=c"}, "not a path"),
        ("a.test", {"path": ""}, "not a path"),
        ("a.test/x", {"path": "/y"}, "already has a path"),
        ("a.test", {"content_type": "json"}, "content type"),
        ("a.test", {"git_push": "a b"}, "git ref"),
        ("a.test", {"git_delete": True}, "needs the refs"),
        ("a.test/x", {"tunnel": True}, "tunnel hides"),
        ("a.test", {"audit_only": True}, "nothing to audit"),
        ("a.test", {"deny": True, "tunnel": True}, "--tunnel does not apply"),
    ],
)
def test_a_mistake_is_named_with_a_remedy(host, details, says):
    with pytest.raises(UsageError, match=says) as caught:
        allow(host, **details)
    assert caught.value.hint
    assert "hunter2" not in caught.value.message


def test_flags_are_made_canonical():
    rule = allow("a.test", method="post, get", content_type="Application/JSON; charset=x", max_request=2048)
    assert str(rule) == "allow a.test --method GET,POST --content-type application/json --max-request 2K"
    assert allow("git.test/Acme/Shop.git/", git_push="agent/*") == allow(
        "git.test/acme/shop", git_push="agent/*"
    )


def test_the_id_ignores_only_the_expiry():
    assert allow("a.test").id == allow("a.test", expires=5).id != deny("a.test").id


def test_lists_of_hosts():
    assert split_hosts(["a.test, b.test,", "10.0.0.0/8:22,c.test"]) == [
        "a.test",
        "b.test",
        "10.0.0.0/8:22",
        "c.test",
    ]
    assert split_hosts(["https://a.test/x,y", "a.test/x,y"]) == ["https://a.test/x,y", "a.test/x,y"]
    assert split_hosts(["https://a.test,https://b.test"]) == ["https://a.test", "https://b.test"]
