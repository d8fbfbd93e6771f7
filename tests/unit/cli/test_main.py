import errno
import re
import subprocess
import sys

import pytest
import typer
from typer.core import TyperCommand

from sbx import __version__
from sbx.base import paths
from sbx.base.errors import UsageError
from sbx.cli import commands, main, terminal
from sbx.cli import flags as cli_flags
from sbx.sandbox import store
from tests.support.inline import cli, stopped_sandbox

pytestmark = pytest.mark.usefixtures("folders")

HEAVY = {"asyncio", "cryptography", "libvirt", "mcp", "pydantic", "rich", "watchdog"}


def test_the_table_of_modules_names_every_command():
    assert list(commands.build().commands) == [*commands.MODULE_OF, "help"]
    assert [name for name in commands.MODULE_OF if name not in commands.build(name).commands] == []


def test_the_shortcut_past_pydantic_changes_no_value():
    def outcome(parse, command, args):
        context = typer.Context(command)
        try:
            parse(command, context, list(args))
        except UsageError:
            return "no such choice"
        except typer.TyperException as error:
            return "no such choice" if "is not one of" in error.message else error.format_message()
        return {
            key: (list(value) or None) if isinstance(value, list | tuple) else value
            for key, value in context.params.items()
        }

    leaves = [each for _, each in commands.walk(commands.build()) if not hasattr(each, "commands")]
    assert len(leaves) > 100
    for command in leaves:
        assert isinstance(command, cli_flags.Command)
        needed = ["1" for each in command.params if each.required and each.param_type_name == "argument"]
        texts = ("", " a ", "7", "-1", "bash", "BASH", "clone")
        lines = [[], needed, [*needed, "a", "b", "c"], *(["--", text] for text in texts)]
        for each in (each for each in command.params if each.param_type_name == "option"):
            flags = each.opts + each.secondary_opts
            given = [[flag] for flag in flags] if each.is_flag else [[flags[0], text] for text in texts]
            lines += [[*words, *needed] for words in given]
        for args in lines:
            theirs = outcome(TyperCommand.parse_args, command, args)
            assert outcome(cli_flags.Command.parse_args, command, args) == theirs, (command.name, args)


@pytest.mark.parametrize("named", [[], ["-n", "other"], ["--name", "other"]])
@pytest.mark.parametrize("variable", ["", "shop", "other"])
def test_the_shortcut_past_typer_changes_no_request(named, variable, monkeypatch):
    def run(*request):
        asked.append(request)
        return terminal.Outcome(7)

    asked, args = [], ["exec", *named, "--", "-x", "--", "--help", ""]
    stopped_sandbox(), stopped_sandbox("other")
    monkeypatch.setenv("SBX_NAME", variable)
    monkeypatch.setattr(terminal, "run", run)
    assert commands.build("exec").main(args, standalone_mode=False) == 7
    monkeypatch.setattr(commands, "build", None)
    assert main.dispatch(args) == 7
    assert asked[0] == asked[1]
    assert asked[0][1].argv == ["-x", "--", "--help", ""]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (
            "hook add x",
            "error: EVENT cannot be 'x'\nhint:  choose from before-start, after-stop, on-denial, ",
        ),
        ("create --git no", "error: --git cannot be 'no'\nhint:  choose from rw, ro\n"),
    ],
)
def test_a_word_that_is_no_choice_is_answered_with_the_choices(words, said):
    assert cli(*words.split(), status=2).err.startswith(said)


def test_version():
    assert cli("--version").out == f"sbx {__version__}\n"


@pytest.mark.parametrize(
    ("args", "status", "said"),
    [
        (["polcy"], 2, "Did you mean 'policy'?\nhint:  sbx --help\n"),
        (["config", "unste", "cpus"], 2, "Did you mean 'unset'?\nhint:  sbx config --help\n"),
        (["port", "ls", "--jsn"], 2, "hint:  sbx port ls --help\n"),
        (["port", "ls"], 1, "error: this project has no sandbox\n"),
        (["exec", "--no-such-flag"], 125, "hint:  sbx exec --help\n"),
        ([], 2, "Usage: sbx [OPTIONS] COMMAND [ARGS]...\n"),
    ],
)
def test_mistakes_go_to_stderr_with_their_status(args, status, said):
    done = cli(*args, status=status)
    assert said in done.err
    assert done.out == ""


def test_help_is_a_command_too():
    assert cli("help", "port", "publish").out == cli("port", "publish", "-h").out


def test_the_first_help_is_short_and_points_to_the_list_of_all_commands(monkeypatch):
    def listed(text):
        return set(re.findall(r"^  ([a-z][a-z-]*)  ", text, re.MULTILINE))

    monkeypatch.setenv("COLUMNS", "80")
    first = cli("--help").out
    assert len(first.splitlines()) <= 45
    assert "`sbx help` lists them all" in first
    visible = {name for name, each in commands.build().commands.items() if not each.hidden}
    assert {"run", "help"} < listed(first) < visible
    assert listed(cli("help").out) == visible - {"help"}
    assert set(cli("__complete", "").out.split()) == visible


@pytest.mark.parametrize("flag", [["-n", "other"], ["--name", "other"], ["--name=other"]])
def test_the_sandbox_may_be_named_before_the_command(flag, monkeypatch):
    monkeypatch.setenv("SBX_NAME", "overruled")
    stopped_sandbox("other")
    assert "\nHost other.sbx\n" in cli(*flag, "ssh-config").out


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (KeyboardInterrupt(), 130, ""),
        (OSError(errno.ENOSPC, "No space left on device", "/x"), 1, "error: the disk is full: /x\nhint: "),
        (ZeroDivisionError("oops\x1b[2J"), 1, "error: unexpected ZeroDivisionError: oops\\x1b[2J\nhint: "),
    ],
)
def test_no_traceback_reaches_the_user(monkeypatch, error, status, said):
    def fail(name):
        raise error

    monkeypatch.setattr(store, "lookup", fail)
    done = cli("port", "ls", status=status)
    assert done.err.startswith(said)
    assert "Traceback" not in done.err
    log = paths.log_dir() / "errors.log"
    assert ("in fail" in log.read_text()) if "unexpected" in said else not log.exists()


@pytest.mark.parametrize(
    ("args", "unwanted"),
    [
        (["ls"], HEAVY),
        (["__complete", "exec", "-u", "root", "-n", ""], HEAVY),
        (["__complete"], {"typer", *HEAVY}),
    ],
)
def test_quick_commands_load_nothing_heavy(folders, args, unwanted):
    stopped_sandbox()
    command = [sys.executable, "-X", "importtime", *folders.command[1:], *args]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "shop" in done.stdout
    assert "msgspec" in loaded
    assert not loaded & unwanted
