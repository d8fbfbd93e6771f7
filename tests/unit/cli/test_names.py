"""Every command takes a sandbox's name in the same way."""

import pytest

from sbx.cli import commands
from sbx.cli.terminal import relay
from tests.support.inline import cli, stopped_sandbox

pytestmark = pytest.mark.usefixtures("folders")


def test_each_command_with_the_flag_also_takes_a_word():
    with_flag = [
        each for _, each in commands.walk(commands.build()) if any("--name" in p.opts for p in each.params)
    ]
    assert len(with_flag) > 40
    assert [
        each.name for each in with_flag if all(p.param_type_name != "argument" for p in each.params)
    ] == []


@pytest.mark.parametrize(
    "command", ["diff", "pull", "sync", "ps", "suspend", "log", "snapshot ls", "port ls", "shell"]
)
def test_the_word_is_the_name(command):
    assert 'no sandbox "absent"' in cli(*command.split(), "absent", status=None).err


@pytest.mark.parametrize(
    ("words", "name", "argv"),
    [
        ("other -- true", "other", "true"),
        ("other -u root -- ls -l", "other", "ls -l"),
        ("-u other -- true", None, "true"),
        ("-u root other -- true", "other", "true"),
        ("ls -- -l", None, "ls -- -l"),
        ("other log -- file", None, "other log -- file"),
    ],
)
def test_exec_tells_a_name_from_a_command(monkeypatch, words, name, argv):
    def run(chosen, command, _):
        seen.append((chosen, " ".join(command.argv)))
        return relay.Outcome(0)

    seen = []
    stopped_sandbox("other")
    monkeypatch.setattr(relay, "run", run)
    cli("exec", *words.split())
    assert seen == [(name, argv)]


def test_a_lone_word_of_logs_or_kill_may_be_a_sandbox():
    stopped_sandbox("other")
    assert 'running in "other"' in cli("kill", "other", status=1).err
    assert 'no program "npm" in "other"' in cli("logs", "other", "npm", status=2).err


def test_version_is_a_command_too():
    assert cli("version").out == cli("--version").out


def test_config_shows_the_defaults_that_are_in_force():
    rows = dict(line.split(None, 1) for line in cli("config").out.splitlines())
    assert (rows["workspace"], rows["disk"]) == ('"mount" (default)', '"40G" (default)')
