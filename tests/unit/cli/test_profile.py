import json

import pytest

from sbx.agents import install as agent_install
from sbx.agents import profile
from sbx.base.errors import SbxError
from tests.support.inline import cli


@pytest.fixture
def run(folders, monkeypatch):
    def install(name, agent, version, builder):
        if version == "6.6":
            raise SbxError("no such version")
        agent_install.layer_path(name, agent.install, version).touch()

    monkeypatch.setattr(agent_install, "try_version", install)
    monkeypatch.setattr(agent_install, "latest_versions", lambda wanted, _: dict.fromkeys(wanted, "99.0"))
    profile.own_folder().mkdir()
    return lambda *args: cli("profile", *args, status=None)


def versions(run):
    return {each["name"]: each["version"] for each in json.loads(run("ls", "--json").out)}


def test_what_show_prints_is_a_profile(run):
    (profile.own_folder() / "mine.toml").write_text(run("show", "claude").out)
    assert profile.load("mine") == profile.load("claude")


def test_a_broken_profile_does_not_stop_work_on_the_others(run):
    (profile.own_folder() / "broken.toml").write_text("command = 1")
    listing = run("ls")
    assert "claude" in listing.out and "broken.toml:1" in listing.err
    run("update", "claude", "--to", "v1.0")
    assert run("update").out == "claude 1.0 -> 99.0\n"
    run("update", "--reset")
    assert versions(run)["claude"] == profile.load("claude").install.version


def test_a_version_that_fails_is_not_pinned(run):
    before = versions(run)
    assert "error: no such version" in run("update", "claude", "--to", "6.6").err
    assert versions(run) == before


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--to", "1.0"], "exactly one agent"),
        (["claude", "--to", "1.0", "--reset"], "exactly one agent"),
        (["claude", "--to", "latest"], "not an exact version"),
        (["claude", "--to", "1/../../x"], "not an exact version"),
        (["shell"], "installs nothing"),
        (["clod"], "there is no agent"),
    ],
)
def test_update_refuses_what_it_cannot_do(run, args, message):
    done = run("update", *args)
    assert done.status and message in done.err
