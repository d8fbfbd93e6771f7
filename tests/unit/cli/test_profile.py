import json

import pytest
from typer.testing import CliRunner

from sbx.agents import profile
from sbx.cli import agent_install
from sbx.cli.main import build
from sbx.errors import SbxError


@pytest.fixture
def run(folders, monkeypatch):
    def install(name, agent, version):
        if version == "6.6":
            raise SbxError("no such version")
        agent_install.layer_path(name, agent.install, version).touch()

    monkeypatch.setattr(agent_install, "ensure_layer", install)
    monkeypatch.setattr(agent_install, "latest_versions", lambda wanted: dict.fromkeys(wanted, "99.0"))
    profile.own_folder().mkdir()
    return lambda *args: CliRunner().invoke(build("profile"), ["profile", *args], catch_exceptions=False)


def versions(run):
    return {each["name"]: each["version"] for each in json.loads(run("ls", "--json").stdout)}


def test_what_show_prints_is_a_profile(run):
    (profile.own_folder() / "mine.toml").write_text(run("show", "claude").stdout)
    assert profile.load("mine") == profile.load("claude")


def test_a_broken_profile_does_not_stop_work_on_the_others(run):
    (profile.own_folder() / "broken.toml").write_text("command = 1")
    listing = run("ls")
    assert "claude" in listing.stdout and "broken.toml:1" in listing.stderr
    run("update", "claude", "--to", "v1.0")
    assert run("update").stdout == "claude 1.0 -> 99.0\n"
    run("update", "--reset")
    assert versions(run)["claude"] == profile.load("claude").install.version


def test_a_version_that_fails_is_not_pinned(run):
    before = versions(run)
    with pytest.raises(SbxError, match="no such version"):
        run("update", "claude", "--to", "6.6")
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
    with pytest.raises(SbxError, match=message):
        run("update", *args)
