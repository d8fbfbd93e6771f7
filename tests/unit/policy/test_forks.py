import pytest

from sbx.policy import presets, store
from sbx.sandbox.store import reserve
from tests.support.rules import allow, ask, deny, push, request


@pytest.fixture
def family(folders):
    return reserve("parent"), reserve("child")


def fork(family, rules=(), chosen=None, inherit=False):
    with store.edit(family[0]) as stored:
        stored.add(rules)
        stored.presets = chosen
    store.pass_on(*family, inherit)
    return store.load(family[1])


@pytest.mark.parametrize("inherit", [False, True])
def test_what_restricts_always_passes_on_and_what_allows_on_request(family, inherit):
    with store.edit(None) as shared:
        shared.add([allow("git.test")])
    rules = [allow("a.test"), deny("github.com"), ask("gitlab.com"), allow("git.test/r", git_push="agent/*")]
    child = fork(family, rules, inherit=inherit)
    asked = [request("GET github.com/"), request("GET gitlab.com/"), push("git.test/r", "main")]
    assert [child.decide(each).effect for each in asked] == ["deny", "ask", "deny"]
    assert child.decide(request("GET a.test/")).allowed == inherit


@pytest.mark.parametrize(("theirs", "ours"), [("open", "packages"), ("locked", "locked"), ("work", "locked")])
def test_the_preset_is_never_wider_than_the_parents_or_the_usual_one(family, theirs, ours):
    presets.own_folder().mkdir()
    (presets.own_folder() / "work.toml").write_text('allow = ["wiki.test"]\n')
    assert fork(family, chosen=[theirs]).presets == (ours,)


def test_the_sensitive_mark_passes_on_and_is_lifted_for_one_alone(family):
    store.mark_sensitive(family[0], ["mail"])
    assert fork(family).decide(request("GET github.com/")).effect == "ask"
    store.clear_sensitive(family[0])
    assert list(map(store.sensitive_servers, family)) == [(), ("mail",)]
