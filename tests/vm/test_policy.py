"""Rules, approvals and the audit trail, from inside a real guest."""

import json
import shlex
import subprocess

import pytest

from sbx.policy import store as policy_store
from sbx.sandbox import store
from tests.support.cli import wait_for
from tests.support.screen import Window
from tests.support.upstream import Internet

HOSTS = ("new", "shop", "bank", "kept", "watched", "paid", "open", "mirror", "tool")


@pytest.fixture(scope="module")
def servers(module_sbx):
    with Internet(module_sbx.top / "internet") as internet:
        started = {name: internet.serve(f"{name}.example.test") for name in HOSTS}
        module_sbx.configure(internet.config())
        module_sbx("create", "--workspace", "none")
        yield started


@pytest.fixture
def box(module_sbx, servers):
    return module_sbx


def status(box, url, flags="", name=None):
    return box.sh(f"curl -sS -o /dev/null -w '%{{http_code}}' {flags} {url}", name)


def send(box, url, flags=""):
    """A request that is left running. Its output is the status."""
    script = f"curl -sS -o /dev/null -w '%{{http_code}}' {flags} {url}"
    return box.popen(
        "exec", "--", "sh", "-c", script, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    )


def held(box):
    return wait_for(lambda: [item for item in box.json("approve") if item["state"] == "held"], every=0.5)[0]


def trail(box, *flags):
    return [json.loads(line) for line in box("log", "--json", *flags).stdout.splitlines()]


@pytest.mark.slow
def test_pip_npm_and_apt_install_real_packages_under_the_default_preset(box):
    box.sh("pip install --quiet --no-compile --target ~/python iniconfig")
    assert (
        box.sh("PYTHONPATH=~/python python -c 'import iniconfig; print(iniconfig.__name__)'") == "iniconfig"
    )
    box.sh("mkdir ~/node; cd ~/node; npm install --no-fund is-number")
    assert box.sh("cd ~/node; node -p 'require(\"is-number\")(5)'") == "true"
    box.sh("apt-get update -qq -o Acquire::Languages=none; apt-get install -y -qq hello", user="root")
    assert box.sh("hello") == "Hello, world!"
    fetched = [each for each in trail(box, "--kind", "egress") if each.get("source") == "preset:packages"]
    for ending in (".whl", ".tgz", ".deb"):
        assert any(each["path"].endswith(ending) for each in fetched)


def test_a_host_without_a_rule_is_refused_with_the_command_that_allows_it(box, servers):
    run = box("run", "--", "curl", "-sS", "https://new.example.test/a?key=hush")
    assert run.stdout == (
        'error: new.example.test:443 is not allowed for sandbox "shop"\n'
        "hint:  sbx policy allow new.example.test\n"
    )
    assert "Blocked 1 request:\n  new.example.test:443: sbx policy allow new.example.test" in run.stderr
    (logged,) = trail(box, "--denied", "--host", "new.example.test")
    checked = box.json("policy", "check", "https://new.example.test/a", check=False)
    assert {f"error: {each['reason']}\nhint:  {each['hint']}\n" for each in (logged, checked)} == {run.stdout}
    assert servers["new"].connections == 0

    box(*shlex.split(logged["hint"])[1:])
    assert status(box, "https://new.example.test/a?key=hush") == "200"
    box("policy", "rm", "new.example.test")
    assert status(box, "https://new.example.test/a") == "403"
    assert "hush" not in box("log", "--json").stdout


def test_methods_and_paths_and_a_suggestion_from_the_log(box, servers):
    box("policy", "allow", "https://shop.example.test/ok", "--method", "GET")
    attempts = ["/ok/a", "/ok/../admin --path-as-is", "/admin", "/ok/a -d x"]
    assert [status(box, f"https://shop.example.test{each}") for each in attempts] == [
        "200",
        "403",
        "403",
        "403",
    ]
    assert [each.target for each in servers["shop"].requests] == ["/ok/a"]
    commands = [each["command"] for each in box.json("policy", "suggest", "--denied")]
    assert "sbx policy allow shop.example.test --method POST --path /ok/a" in commands


def test_a_held_request_is_sent_once_approved_and_never_otherwise(box, servers):
    box("policy", "allow", "bank.example.test", "--method", "POST", "--ask")
    for flag, expected in (("--deny", "403"), ("--once", "200"), ("--always", "200")):
        before = len(servers["bank"].requests)
        with send(box, "https://bank.example.test/pay", f"-d answer={flag}") as client:
            item = held(box)
            assert item["summary"].startswith("POST bank.example.test:443/pay (body ")
            assert len(servers["bank"].requests) == before
            box("approve", item["id"], flag)
            assert client.stdout.read() == expected
    assert status(box, "https://bank.example.test/pay", "-d unasked") == "200"
    assert [each.body for each in servers["bank"].requests] == [
        b"answer=--once",
        b"answer=--always",
        b"unasked",
    ]
    answers = [each["event"] for each in trail(box, "--kind", "approval") if each["kind"] == "approval"]
    assert answers == ["deny", "once", "always"]


def test_top_shows_a_held_request_and_answers_it(box):
    box("policy", "allow", "watched.example.test", "--ask")
    with (
        send(box, "https://watched.example.test/live") as client,
        Window(box.terminal("top", dimensions=(30, 120))) as top,
    ):
        top.wait(r"held .*GET watched\.example\.test:443/live")
        top.child.send("\x1b[B")
        top.wait("needs approval")
        top.child.send("o")
        assert client.stdout.read() == "200"
        top.child.send("q")
        assert top.finish() == 0


def test_a_rollback_undoes_neither_a_deny_nor_what_was_sent(box):
    box("policy", "allow", "paid.example.test")
    box("snapshot", "before")
    assert status(box, "https://paid.example.test/orders", "-d x") == "200"
    box("policy", "deny", "paid.example.test")
    assert "POST paid.example.test:443/orders" in box("resume", "before").stderr
    assert "not undone: POST paid.example.test:443/orders" in box("log", "--kind", "rollback").stdout
    assert status(box, "https://paid.example.test/orders", "-d x") == "403"


def test_the_sensitive_mark_follows_snapshots_and_forks(box, monkeypatch):

    monkeypatch.setenv("XDG_DATA_HOME", box.env["XDG_DATA_HOME"])
    box("policy", "allow", "--global", "open.example.test")
    box("policy", "allow", "kept.example.test")

    def verdict(host, *whose):
        return box("policy", "check", f"{host}.example.test", *whose, check=False).returncode

    policy_store.mark_sensitive(store.require("shop"), ["mail"])
    box("snapshot", "marked")
    box("mcp", "declassify")
    assert verdict("open") == 0
    box("fork", "copy", "--from", "marked")
    assert [verdict("open", "-n", "copy"), verdict("kept", "-n", "copy"), verdict("open")] == [4, 3, 0]
    box("rm", "--force", "copy")
    assert trail(box, "-n", "copy", "--kind", "admission")

    box("resume", "marked")
    with send(box, "https://open.example.test/") as client:
        assert "has read from mail" in held(box)["reason"]
        box("mcp", "declassify")
        assert client.stdout.read() == "200"


@pytest.mark.slow
def test_the_guests_clients_follow_the_hosts_mirror_which_is_read_only(box, servers):
    mirror = "https://mirror.example.test"
    login = mirror.replace("//", "//me:hunter2@")
    settings = {"PIP_INDEX_URL": f"{login}/simple", "npm_config_registry": f"{login}/npm/"}
    box("suspend")
    box("start", env=settings | {"NPM_CONFIG_REGISTRY": f"{login}/npm/"})
    assert box.sh("npm config get registry") == f"{mirror}/npm/"
    box.attempt("pip download --quiet absent")
    assert status(box, f"{mirror}/npm/mine", "-X PUT -d x") == "403"
    seen = [(each.method, each.path, each.headers["Authorization"]) for each in servers["mirror"].requests]
    assert seen[0] == ("GET", "/simple/absent/", None)
    assert {method for method, _, _ in seen} == {"GET"}

    box("suspend")
    box("start")
    assert status(box, f"{mirror}/simple/") == "403"
    assert "example.test" not in box.sh("cat /etc/npmrc /etc/xdg/pip/pip.conf")


def test_a_rule_for_a_program_covers_it_and_what_it_starts(box):
    url = "https://tool.example.test/"
    box("policy", "allow", "tool.example.test", "--program", "/usr/bin/timeout")
    assert status(box, url) == "403"
    assert box.sh(f"timeout 60 curl -sS -o /dev/null -w '%{{http_code}}' {url}") == "200"


@pytest.mark.slow
def test_rules_survive_stop_and_start_and_the_trail_survives_rm(box):
    box("policy", "allow", "kept.example.test")
    box("policy", "deny", "kept.example.test/private")
    before = box.json("policy", "ls")
    box("stop")
    box("start")
    assert box.json("policy", "ls") == before
    assert [status(box, f"https://kept.example.test/{path}") for path in ("a", "private")] == ["200", "403"]

    box("rm", "--force")
    records = trail(box)
    assert {"lifecycle", "admission", "command", "command-exit", "policy", "egress"} <= {
        r["kind"] for r in records
    }
    assert [each["digest"] for each in records if each.get("event") == "bound"][-1] == before["digest"]
    assert box.json("log", "--verify")["records"] == len(records)
    box("create", "--workspace", "none")
