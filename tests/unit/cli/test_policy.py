import shlex
import time

import pytest

from sbx.audit import chain
from sbx.audit.log import note
from sbx.base.errors import UsageError
from sbx.policy import package_hosts
from sbx.policy import store as rules
from sbx.policy.presets import Registries
from sbx.policy.step import PolicyStep
from sbx.policy.store import set_rules
from sbx.programs import summary
from sbx.sandbox import store
from tests.support.inline import change_of, cli, stopped_sandbox
from tests.support.proxy import Rig, store_secret

pytestmark = pytest.mark.usefixtures("folders")


@pytest.fixture(autouse=True)
def no_clients(monkeypatch):
    monkeypatch.setattr(package_hosts, "find", lambda _: Registries(urls={"npm": ["https://npm.corp.test/"]}))


def policy(words, status=0):
    return cli("policy", *shlex.split(words), status=status)


def verdict(words):
    return policy(f"check {words}", status=None).status


def listed():
    found = policy("ls --json").json
    return {rule["text"]: rule["source"] for rule in found["rules"]}


def test_check_gives_the_verdict_the_rule_and_its_source():
    policy("allow a.test --method get,head")
    policy("allow a.test --method POST --ask")
    policy("deny --global a.test/admin")
    asked = (
        "a.test",
        "https://A.test./x?y",
        "post a.test/x",
        "PUT http://a.test",
        "a.test/admin/x",
        "a.test:22",
    )
    assert list(map(verdict, asked)) == [0, 0, 4, 3, 3, 3]
    assert "deny a.test --path '/admin/**' (global, id " in policy("check a.test/admin", status=None).out
    assert "(preset:packages, id " in policy("check https://npm.corp.test/left-pad").out


def test_check_judges_pushes_bodies_and_addresses():
    policy("allow https://git.test/acme/shop --git-push 'agent/*'")
    policy("allow a.test --content-type application/json --max-request 1K")
    policy("preset locked")
    pushes = [verdict(f"git.test/acme/shop.git --git-push {ref}") for ref in ("agent/x", "main", ":agent/x")]
    assert pushes == [0, 3, 3]
    assert [verdict(f"POST a.test --content-type application/json --size {n}K") for n in (1, 2)] == [0, 3]
    policy("preset open")
    assert list(map(verdict, ["93.184.216.34:22", "http://2130706433/", "10.0.0.1:22"])) == [0, 3, 3]


def test_looking_stores_nothing():
    for words in ("ls", "check a.test", "preset", "rm a.test"):
        policy(words, status=None)
    assert store.scan() == ([], {})


def test_dockers_spelling_and_expiry(monkeypatch):
    policy("allow network a.test,b.test:5432")
    policy("allow c.test --for 1h")
    assert list(map(verdict, ["a.test", "b.test:5432", "c.test"])) == [0, 0, 0]
    assert "(for 59m)" in policy("ls").out
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert list(map(verdict, ["a.test", "c.test"])) == [0, 3]


def test_rules_belong_to_one_sandbox_unless_global():
    policy("allow a.test -n other")
    policy("allow b.test --global")
    assert [verdict(f"{host}.test{whose}") for host in "ab" for whose in ("", " -n other")] == [3, 0, 0, 0]


def test_ls_shows_each_source_and_the_revision():
    policy("allow a.test")
    policy("allow a.test")
    policy("deny b.test --global")
    set_rules(store.reserve(None), "project", ["c.test"])
    set_rules(store.reserve(None), "profile:claude", model=["d.test"])
    presets = {"preset:packages", "preset:github-read"}
    assert set(listed().values()) == {"sandbox", "global", "project", "profile:claude", *presets}
    assert policy("ls").out.startswith('sandbox "shop": revision 4, preset packages\n')


def test_rm_by_id_url_or_host():
    first = policy("allow a.test/one a.test/two a.test/three b.test").out.split()[0]
    policy("allow https://git.test/Acme/Shop.git --git-push main")
    policy("preset locked")
    policy(f"rm {first} https://a.test/two https://git.test/Acme/Shop.git")
    assert list(listed()) == ["allow a.test --path '/three/**'", "allow b.test"]
    assert policy("rm b.test 09abcdef", status=None).status == 1
    policy("rm A.test")
    assert list(listed()) == ["allow b.test"]


@pytest.mark.parametrize(
    ("words", "status", "says"),
    [
        ("allow good.test 'bad host'", 2, "not a valid host"),
        ("allow network", 2, "no host"),
        ("allow a.test --for soon", 2, "not a length of time"),
        ("allow a.test --for 0", 2, "longer than zero"),
        ("allow github.com --tunnel", 2, "never tunnelled"),
        ("allow keyed.test --tunnel", 2, 'the secret "key"'),
        ("preset wide", 2, "choose from"),
        ("check GET a.test extra", 2, "expected a URL"),
        ("check a.test -n ghost", 1, "no sandbox"),
        ("rm github.com", 1, "sbx policy deny github.com"),
    ],
)
def test_a_mistake_changes_nothing(words, status, says):
    store_secret(store.reserve(None), "key", "value-of-the-key", "keyed.test")
    done = policy(words, status=None)
    assert (done.status, says in done.err, "hint:" in done.err) == (status, True, True), done
    assert rules.read(store.reserve(None)).revision == 0


@pytest.mark.parametrize(
    ("earlier", "says"), [("deny '*.test'", "no effect"), ("allow a.test --ask", "still held")]
)
def test_an_allow_that_is_overruled_says_so(earlier, says):
    policy(earlier)
    assert says in policy("allow a.test").err


def test_a_damaged_file_is_reported_and_left_alone():
    (path := rules.path_of(None)).write_text("{")
    for words in ("ls", "check github.com", "allow --global a.test"):
        assert f"{path} is damaged" in policy(words, status=None).err
    assert path.read_text() == "{"


def test_without_a_trail_nothing_can_be_opened_but_all_can_be_shut():
    (chain.trails_dir() / store.reserve(None).id / "head").mkdir(parents=True)
    assert "cannot be written" in policy("allow a.test", status=None).err
    policy("deny github.com")
    assert list(map(verdict, ["a.test", "github.com"])) == [3, 3]


def test_the_flags_of_run_become_rules():
    sandbox, step = store.reserve(None), PolicyStep()
    with pytest.raises(UsageError):
        step.check(change_of(sandbox, allow=["a b"]))
    step.apply(change_of(sandbox, allow=["a.test,b.test"], preset=["locked"]))
    assert list(listed()) == step.describe(sandbox)["policy"]["rules"] == ["allow a.test", "allow b.test"]
    assert step.overview(sandbox) == ["It can reach a.test, b.test (`sbx policy ls`)"]


@pytest.mark.parametrize("earlier", ["preset locked", "allow a.test --method GET", "deny a.test/x"])
def test_one_denial_has_one_explanation_and_its_hint_works(folders, earlier):
    policy(earlier)
    if earlier.startswith("deny"):
        policy("allow a.test")
    with Rig(folders) as rig:
        rig.serve("a.test", allow=False)
        told = rig.fetch("a.test", "/x?key=hush", method="DELETE").content.decode()
        logged = policy("log --denied --json").json
        checked = policy("check DELETE https://a.test/x?key=hush --json", status=None).json
        assert [f"error: {each['reason']}\nhint:  {each['hint']}\n" for each in (logged, checked)] == [
            told
        ] * 2
        assert "hush" not in cli("log", "--json").out
        cli(*shlex.split(logged["hint"])[1:])
        rig.reload()
        assert rig.fetch("a.test", "/x", method="DELETE").status == 200


def refuse(sandbox, host, path):
    where = {"host": host, "port": 443, "method": "GET", "path": path}
    note(sandbox, "egress", decision="deny", **where, hint=f"sbx policy allow {host}")


def test_suggest_prints_commands_that_can_be_pasted():
    refuse(store.reserve(None), "a.test", "/$(reboot);'x")
    (line,) = policy("suggest").out.splitlines()
    cli(*shlex.split(line, comments=True)[1:])
    assert [verdict(shlex.quote(f"a.test{path}")) for path in ("/$(reboot);'x", "/y")] == [0, 3]
    assert policy("suggest").out == ""


def test_the_end_of_a_run_lists_what_was_blocked():
    sandbox = stopped_sandbox()
    refuse(sandbox, "earlier.test", "/")
    since = time.time()
    assert summary.of_finished_run(sandbox, since) == []
    for path, host in enumerate("aabcdefg"):
        refuse(sandbox, f"{host}.test", f"/{path}")
    lines = summary.of_finished_run(sandbox, since)
    assert lines[:2] == ["Blocked 8 requests:", "  a.test:443 (2 times): sbx policy allow a.test"]
    assert lines[6:] == ["  and 2 more: sbx policy log --denied"]
