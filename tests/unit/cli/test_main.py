import errno
import subprocess
import sys

import pytest
from typer import BadParameter
from typer._click import Context
from typer._coercion import build_runtime_param

from sbx import __version__
from sbx.cli import attending, main
from sbx.cli.parser import parser_for
from sbx.errors import SbxError
from sbx.state import paths, store
from tests.support.inline import cli, stopped_sandbox

pytestmark = pytest.mark.usefixtures("folders")

HEAVY = {"asyncio", "cryptography", "libvirt", "mcp", "pydantic", "rich"}


def test_the_table_of_modules_names_every_command():
    for module, commands in main.MODULES.items():
        assert set(parser_for(main.build(commands[0]), []).commands) == set(commands), module


def test_the_shortcut_past_pydantic_changes_no_value():
    def outcome(converter, parameter, value):
        try:
            return converter.coerce(value, parameter, Context(top))
        except (BadParameter, SbxError) as error:
            return str(error)

    top = parser_for(main.build(), [])
    commands, kinds = [top], {}
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        command.context_class(command)
        kinds |= {str(each.type_descriptor.validation_annotation): each for each in command.params}
    assert len(kinds) > 5
    for parameter in kinds.values():
        theirs = build_runtime_param(parameter.type_descriptor)
        assert type(parameter.get_runtime_param()) is not type(theirs)
        for value in (None, "", " a ", "7", 7, -1, "bash", "BASH", "clone", (), ("a", "1"), ["a"]):
            assert outcome(parameter.get_runtime_param(), parameter, value) == outcome(
                theirs, parameter, value
            )


@pytest.mark.parametrize("named", [[], ["-n", "other"], ["--name", "other"]])
@pytest.mark.parametrize("variable", ["", "shop", "other"])
def test_the_shortcut_past_typer_changes_no_request(named, variable, monkeypatch):
    def attend(sandbox, *request):
        asked.append((sandbox.name, *request))
        return attending.Outcome(7)

    asked, args = [], ["exec", *named, "--", "-x", "--", "--help", ""]
    stopped_sandbox(), stopped_sandbox("other")
    monkeypatch.setenv("SBX_NAME", variable)
    monkeypatch.setattr(attending, "attend", attend)
    assert parser_for(main.build("exec"), args).main(args, standalone_mode=False) == 7
    monkeypatch.setattr(main, "build", None)
    assert main.dispatch(args) == 7
    assert asked[0] == asked[1]
    assert asked[0][2]["argv"] == ["-x", "--", "--help", ""]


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
        ([], 2, "Usage: sbx [OPTIONS] COMMAND\n"),
    ],
)
def test_mistakes_go_to_stderr_with_their_status(args, status, said):
    done = cli(*args, status=status)
    assert said in done.err
    assert done.out == ""


def test_help_is_a_command_too():
    assert cli("help", "port", "publish").out == cli("port", "publish", "-h").out
    assert cli("help").out == cli("--help").out


@pytest.mark.parametrize("flag", [["-n", "other"], ["--name", "other"], ["--name=other"]])
def test_the_sandbox_may_be_named_before_the_command(flag, monkeypatch):
    monkeypatch.setenv("SBX_NAME", "overruled")
    stopped_sandbox("other")
    assert cli(*flag, "ssh-config").out.startswith("Host other.sbx\n")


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
