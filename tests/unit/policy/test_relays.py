"""A registry is no way to a host that the rules keep closed."""

import shlex

import pytest

from sbx.policy import presets
from sbx.policy.containment import excess
from sbx.policy.engine import Redirects
from sbx.policy.operations import narrowest_rules
from sbx.policy.presets import Registries
from tests.support.rules import allow, ask, deny, policy, request

MIRRORS = Registries(
    urls={
        "go": ["https://corp.test/repo/go.remote/"],
        "npm": ["https://corp.test/npm", "https://all.test/npm"],
    }
)
# Where a module's path goes: in a proxy, a checksum database, the one behind the other, and mirrors.
FORMS = (
    "mods.test/{}/@v/list",
    "mods.test/{}/@v/v1.0.0+incompatible.zip",
    "mods.test/{}/@latest",
    "sums.test/lookup/{}@v1.0.0",
    "mods.test/sumdb/sums.test/lookup/{}@v1.0.0",
    "corp.test/repo/go.remote/{}/@v/v1.0.0.info",
    "corp.test/repo/go.remote/sumdb/sums.test/lookup/{}@v1.0.0",
    "all.test/api/go/remote/{}/@v/v1.0.0.mod",
)
OUTSIDER = request("GET mods.test/out.test/secret/@v/list")


@pytest.fixture
def default(folders):
    """Makes the default policy with further rules."""
    found = {"go": ["mods.test", "sums.test"], "huggingface": ["hub.test"]}
    presets.learned_path().parent.mkdir(parents=True, exist_ok=True)
    presets.LearnedHosts(clients={name: presets.Learned("", 0, found[name]) for name in found}).save(
        presets.learned_path()
    )

    def make(*rules, chosen=(presets.DEFAULT,), **about):
        return policy(*rules, *presets.rules_of(chosen, MIRRORS), **about)

    return make


def effects(judge, *modules):
    return {judge.decide(request(f"GET {form.format(each)}")).effect for form in FORMS for each in modules}


def test_common_modules_and_toolchains_pass(default):
    common = "golang.org/x/text golang.org/toolchain gopkg.in/yaml.v3 k8s.io/api go.uber.org/zap github.com"
    assert effects(default(), *common.split(), "github.com/%21burnt%21sushi/toml") == {"allow"}


def test_other_downloads_pass(default):
    others = (
        "mods.test/sumdb/sums.test/supported",
        "sums.test/latest",
        "sums.test/tile/8/0/x123/456.p/7",
        "all.test/npm/@v/cart/-/cart-1.0.0.tgz",
        "all.test/npm/@v%2fcart",
        "all.test/npm/lookup/-/lookup-1.0.0.tgz",
        "all.test/npm/@cart/lookup/-/lookup-1.0.0.tgz",
        "all.test/npm/-/v1/search?text=https",
    )
    assert [each for each in others if not default().decide(request(f"GET {each}")).allowed] == []


@pytest.mark.parametrize(
    "module",
    [
        "out.test/secret",
        "secret.out.test",
        "github.com.out.test/a",
        "out.test/github.com/a",
        "out.test/lookup/github.com/a",
        "out.test/sumdb/sums.test/lookup/github.com/a",
        "github.com/../out.test/a",
        "github.com/%2e%2e/out.test/a",
        "github.com%2f..%2fout.test/a",
        "out%2etest/a",
        "out%252etest/a",
        "/out.test/a",
        "OUT.test/a",
        "203.0.113.7/a",
        # The preset lets these be read, but a stranger's file there can send Go on to any host.
        "raw.githubusercontent.com/out/a/main/page",
        "all.test/npm/page",
    ],
)
def test_an_outsiders_module_is_denied_however_it_is_spelled(default, module):
    assert effects(default(), module) == {"deny"}


@pytest.mark.parametrize("end", ["%40v/list", "%2540v/list", "@v;a/list", "@v/list/", "@V/list", "@v/list?a"])
def test_the_end_of_the_path_cannot_hide_it(default, end):
    assert not default().decide(request(f"GET mods.test/out.test/a/{end}")).allowed


def test_a_committed_module_passes_with_its_packages_and_parents_but_no_sibling(default):
    judge = default(go_modules=["own.test/Shop/cart"]).at(0)
    assert effects(judge, "own.test/!shop/cart", "own.test/!shop/cart/v2/bag", "own.test") == {"allow"}
    assert effects(judge, "own.test/!shop/carts", "own.test/other", "a.own.test/!shop/cart") == {"deny"}


def test_the_hint_allows_it_and_is_what_the_log_suggests(default):
    refusal = default().decide(OUTSIDER)
    assert "Go module out.test/secret" in refusal.reason
    assert shlex.split(refusal.hint) == ["sbx", "policy", "allow", "out.test", "--method", "GET,HEAD"]
    assert effects(default(refusal.remedy), "out.test/secret") == {"allow"}
    logged = {"decision": "deny", "host": "mods.test", "port": 443, "method": "GET", "path": OUTSIDER.path}
    assert [rule for rule, _ in narrowest_rules(default(), [logged])] == [refusal.remedy]


@pytest.mark.parametrize(
    ("rules", "effect"),
    [
        ([allow("*.test", source="preset:work", method="GET")], "allow"),
        ([allow("out.test/secret")], "allow"),
        ([allow("out.test/other")], "deny"),
        ([allow("out.test", method="POST")], "deny"),
        ([allow("out.test", source="profile:claude")], "deny"),
        ([allow("mods.test", registry=True)], "deny"),
        ([ask("out.test")], "ask"),
    ],
)
def test_the_rules_for_the_modules_host_decide(default, rules, effect):
    assert default(*rules).decide(OUTSIDER).effect == effect


def test_a_deny_rule_beats_all_else(default):
    assert effects(default(chosen=["open"]), "out.test/a") == {"allow"}
    judge = default(deny("out.test"), deny("github.com/out"), chosen=["open"], go_modules=["out.test/a"])
    assert effects(judge, "out.test/a", "github.com/out/a") == {"deny"}


def test_a_sensitive_sandbox_is_asked_only_about_what_could_pass(default):
    judge = default(allow("own.test"), sensitive=["mail"])
    assert (effects(judge, "own.test/a"), effects(judge, "out.test/a")) == ({"ask"}, {"deny"})


@pytest.mark.parametrize("url", ["https://out.test/a", "HTTP%3A%2F%2Fout.test", "ht%09tps:out.test"])
def test_a_query_with_a_url_is_no_download(default, url):
    asked = request(f"GET hub.test/chat/api/fetch-url?url={url}", package_client=True)
    refusal = default(chosen=["models"]).decide(asked)
    assert not refusal.allowed and "out.test" not in refusal.explanation
    assert default(refusal.remedy, chosen=["models"]).decide(asked).allowed


def test_a_registry_may_itself_redirect_to_such_a_url(default):
    judge, redirects = default(), Redirects()
    download = judge.decide(request("GET mods.test/golang.org/toolchain/@v/v0.0.1-go1.24.0.linux-amd64.zip"))
    for place in ("cdn.test/a.b/@v/a.zip?from=https://a", "mods.test/a.b/@v/a.zip?from=https://a"):
        redirects.offer(download, f"https://{place}", 0)
        asked = request(f"GET {place}")
        assert judge.decide(asked, redirects.allowance(asked, 1)).allowed


def test_a_proof_sees_that_a_plain_rule_opens_more_than_a_registry_rule():
    registry = allow("mods.test", registry=True)
    plain = allow("mods.test", method="GET", source="preset:work")
    assert ["/@latest" in str(each) for each in excess(policy(plain), policy(registry))] == [True]
