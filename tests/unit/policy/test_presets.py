import pytest

from sbx.base.errors import SbxError
from sbx.policy import presets
from sbx.policy.engine import REDIRECT_LIFETIME, Redirects
from sbx.policy.presets import Registries
from tests.support.rules import allow, policy, push, request

FOUND = Registries(urls={"npm": ["https://npm.corp.test/all/"], "pip": ["http://pip.corp.test:8080/simple"]})
FETCH = {"content_type": "application/x-git-upload-pack-request", "size": 100}
BODY = {"content_type": "application/json", "size": 100}


def preset(name):
    return policy(*presets.rules_of([name], FOUND))


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        return preset("packages")


def test_fetch_install_audit_and_pull_work(packages):
    reads = [
        request("GET npm.corp.test/all/@scope%2fname"),
        request("POST npm.corp.test/all/-/npm/v1/security/advisories/bulk", **BODY),
        request("GET pip.corp.test:8080/files/a.whl", tls=False),
        request("GET github.com/acme/shop.git/info/refs?service=git-upload-pack"),
        request("POST github.com/acme/shop.git/git-upload-pack", **FETCH),
        request("POST gitlab.com/acme/team/shop.git/git-upload-pack", **FETCH),
        request("GET auth.docker.io/token?scope=repository:library/debian:pull"),
        request("HEAD registry-1.docker.io/v2/library/debian/manifests/13"),
    ]
    assert [str(each) for each in reads if not packages.decide(each).allowed] == []


def test_nothing_can_be_published_or_pushed(packages):
    writes = [
        request("PUT npm.corp.test/all/@scope%2fname", **BODY),
        request("POST npm.corp.test/all/-/npm/v1/security/advisories/bulk/../../../../v1/login", **BODY),
        request("POST pip.corp.test:8080/", **BODY),
        request("POST ghcr.io/v2/acme/shop/blobs/uploads/"),
        request("POST api.github.com/gists", **BODY),
        request("POST api.github.com/graphql", **BODY),
        request("GET github.com/acme/shop.git/info/refs?service=git-receive-pack"),
        request("GET github.com/acme/shop.git/info/refs?service=git-%72eceive-pack"),
        push("github.com/acme/shop.git", "main"),
        request("POST gitlab.com/api/v4/projects/1/repository/files/git-upload-pack", **BODY),
        request("POST gitlab.com/api/v4/projects/1/repository/files/git-upload-pack?content=x", **FETCH),
        request("GET github.com/", size=5),
        request("GET github.com/", size=None),
        request("GET github.com/", upgrade=True),
        request("github.com:22"),
    ]
    assert [str(each) for each in writes if packages.decide(each).effect != "deny"] == []


def test_only_discovered_hosts_may_be_private_and_none_the_host_itself(packages):
    mirror, public = (packages.decide(request(f"GET {host}/")) for host in ("npm.corp.test", "github.com"))
    assert packages.check_address(mirror, "10.1.1.1").allowed
    assert not packages.check_address(public, "10.1.1.1").allowed
    assert not any(
        packages.check_address(mirror, each).allowed for each in ("::1", "169.254.0.9", "169.254.169.254")
    )


def test_locked_allows_nothing_and_open_any_public_address(folders):
    assert preset("locked").rules == ()
    judge = preset("open")
    decision = judge.decide(request("any.test:22"))
    assert [judge.check_address(decision, each).allowed for each in ("93.184.216.34", "10.0.0.1")] == [
        True,
        False,
    ]


def test_a_users_own_preset(folders):
    presets.own_folder().mkdir()
    file = presets.own_folder() / "work.toml"
    file.write_text('include = ["packages", "work"]\nallow = ["wiki.test"]\ndeny = ["github.com"]\n')
    asked = ("GET wiki.test/", "GET gitlab.com/", "GET github.com/")
    assert [preset("work").decide(request(each)).allowed for each in asked] == [True, True, False]
    file.write_text('allow = [\n  "wiki.test",\n  "a b",\n]\n')
    with pytest.raises(SbxError, match=r"work\.toml:3: 'a b' is not a valid host"):
        presets.checked(["work"])


@pytest.mark.parametrize("written", ['registry = ["r.test"]', '[[registry]]\nhost = "r.test"'])
def test_a_registry_in_a_users_preset_is_read_only(folders, written):
    presets.own_folder().mkdir()
    (presets.own_folder() / "work.toml").write_text(written)
    judge = preset("work")
    asked = [request(f"{method} r.test/a") for method in ("GET", "HEAD", "PUT", "POST", "DELETE")]
    asked += [
        request("GET r.test/a", size=5),
        request("GET r.test/a", upgrade=True),
        push("r.test/a", "main"),
    ]
    assert [each for each in asked if judge.decide(each).allowed] == asked[:2]


@pytest.mark.parametrize("key", ['method = ["GET", "PUT"]', 'git_push = ["*"]', "tunnel = true"])
def test_a_registry_that_asks_for_more_is_refused(folders, key):
    presets.own_folder().mkdir()
    (presets.own_folder() / "work.toml").write_text(f'[[registry]]\nhost = "r.test"\n{key}\n')
    with pytest.raises(SbxError, match=r"work\.toml:\d"):
        presets.checked(["work"])


@pytest.mark.parametrize(("words", "says"), [(["../x"], "no preset"), (["locked,open"], "add up")])
def test_a_bad_choice_is_refused(folders, words, says):
    with pytest.raises(SbxError, match=says):
        presets.checked(words)


def test_a_registrys_redirect_allows_that_url_briefly_and_no_other(packages):
    redirects = Redirects()
    redirects.offer(packages.decide(request("GET ghcr.io/v2/a/blobs/1")), "https://CDN.test/b?sig=1", 0)

    def passes(text, now=1, **details):
        asked = request(text, **details)
        return packages.decide(asked, redirects.allowance(asked, now)).allowed

    assert passes("cdn.test:443")
    assert passes("GET cdn.test/b?sig=1")
    assert not passes("GET cdn.test/b?sig=1", now=REDIRECT_LIFETIME + 1)
    assert not passes("GET cdn.test/b?sig=1", size=3)
    assert not any(map(passes, ["GET cdn.test/b?sig=2", "PUT cdn.test/b?sig=1", "GET cdn.test:8443/b?sig=1"]))


@pytest.mark.parametrize(
    ("origin", "target"),
    [
        ("mine.test", "cdn.test"),
        ("github.com", "cdn.test"),
        ("npm.corp.test", "10.0.0.1"),
        ("npm.corp.test", "host.sbx.internal"),
    ],
)
def test_other_redirects_allow_nothing(packages, origin, target):
    redirects, judge = Redirects(), policy(*packages.rules, allow("mine.test"))
    redirects.offer(judge.decide(request(f"GET {origin}/")), f"https://{target}/b", 0)
    assert redirects.allowance(request(f"GET {target}/b"), 1) is None
