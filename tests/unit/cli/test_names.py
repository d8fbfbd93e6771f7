"""Every command takes a sandbox's name in the same way."""

import re

import pytest

from sbx.cli import commands, terminal
from sbx.mcp.grants import McpGrant, McpGrants
from sbx.sandbox.record import Mount
from tests.support.inline import cli, stopped_sandbox

pytestmark = pytest.mark.usefixtures("folders")


# These are about the host, a task, or a trial, where -n is the number of attempts.
NO_SANDBOX = re.compile(
    r"sbx (task|try|image|profile|config|context|hook) \w+|sbx secret (set|ls|rm|import)"
    r"|sbx mcp (add|rm|ls|set|login|logout|import)"
    r"|sbx (prune|logout|init|serve|completion|man|doctor|verify|help|ssh-proxy)"
)


def test_every_command_that_is_about_a_sandbox_takes_the_flag():
    for path, command in commands.walk(commands.build()):
        if not hasattr(command, "commands") and not NO_SANDBOX.fullmatch(path):
            for flag in ("-n", "--name"):
                context = command.make_context(path, [flag, "other"], resilient_parsing=True)
                assert context.params.get("name") == "other", path


@pytest.mark.parametrize("command", ["ls", "df", "top"])
def test_a_listing_is_narrowed_by_the_flag_but_not_by_the_variable(command, monkeypatch):
    stopped_sandbox("first"), stopped_sandbox("other")
    monkeypatch.setenv("SBX_NAME", "other")
    assert "first" in cli(command).out
    for args in ([command, "-n", "other"], [command, "other"], ["-n", "other", command]):
        shown = cli(*args).out
        assert "other" in shown and "first" not in shown
    assert 'no sandbox "absent"' in cli(command, "-n", "absent", status=1).err


def test_trust_takes_the_file_of_the_named_sandbox_s_project(folders, monkeypatch):
    (folders.project / "sbx.toml").write_text('deny = ["ads.test"]\n')
    stopped_sandbox("other")
    monkeypatch.chdir(folders.home)
    assert "ads.test" in cli("trust", "-n", "other", "--yes").out
    monkeypatch.chdir(folders.project)
    assert "already trusted" in cli("trust").err


def test_inspect_prints_an_outline(folders):
    sandbox = stopped_sandbox(max_lifetime=7200, mounts=[Mount("/data", "/mnt", True)])
    grant = McpGrant(server="1", tools=["read_*", "list_*"], ask_tools=["write_file"], sensitive=True)
    McpGrants(grants={"notes": grant}).store(sandbox)
    shown = cli("inspect").out
    assert "=" not in shown
    assert "\nMounts          /data at /mnt, read-only\nGit" in shown
    assert "\nMax lifetime    2h\n" in shown
    assert (
        "\nMCP servers     notes\n"
        "                  tools: read_*, list_*\n"
        "                  tools that need approval: write_file\n"
        "                  sensitive: yes\n"
    ) in shown


def test_each_command_with_the_flag_also_takes_a_word():
    with_flag = [
        each for _, each in commands.walk(commands.build()) if any("--name" in p.opts for p in each.params)
    ]
    assert len(with_flag) > 40
    assert [
        each.name for each in with_flag if all(p.param_type_name != "argument" for p in each.params)
    ] == []


@pytest.mark.parametrize(
    "command", ["diff", "pull", "push", "ps", "suspend", "log", "snapshot ls", "port ls", "shell"]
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
        return terminal.Outcome(0)

    seen = []
    stopped_sandbox("other")
    monkeypatch.setattr(terminal, "run", run)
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
