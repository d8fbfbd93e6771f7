import re
import shlex
import subprocess

import pytest
from typer._click import Context

from sbx.cli import generate
from sbx.cli.main import build
from sbx.cli.parser import parser_for
from sbx.manual.help import help_text
from tests.support.cli import REPOSITORY
from tests.support.inline import cli


@pytest.fixture(scope="module")
def commands():
    return list(generate.command_line().walk())


def test_completions_and_man_pages_are_fresh():
    fresh = generate.generated()
    kept = {
        f"{folder}/{path.name}": path.read_text()
        for folder in generate.FOLDERS
        for path in (REPOSITORY / folder).iterdir()
    }
    stale = [name for name in sorted(fresh | kept) if fresh.get(name) != kept.get(name)]
    assert not stale, "run scripts/manuals"


def test_every_help_ends_in_an_example_of_its_own_command(commands):
    for command in commands:
        last = help_text(command, 80).splitlines()[-1]
        assert last.startswith("Example"), command.name
        assert re.search(rf"{command.name}\b", last), command.name


def test_every_example_uses_commands_and_flags_that_exist(commands):
    top = parser_for(build(), [])
    for command in commands:
        lexer = shlex.shlex(command.example, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for part in re.findall(r"(?:^|\0)sbx\0([^&|;<>)]*)", "\0".join(lexer)):
            found, words = top, part.strip("\0").split("\0")
            while words and words[0] in getattr(found, "commands", {}):
                found = found.commands[words.pop(0)]
            assert found is not top, command.example
            found.make_parser(Context(found)).parse_args(words)


def test_every_command_and_flag_is_explained(commands):
    assert [command.name for command in commands if not command.help] == []
    assert [
        (command.name, each.flags) for command in commands for each in command.options if not each.help
    ] == []


def test_every_listing_has_json(commands):
    listings = [command for command in commands if command.path[-1] in ("ls", "ps", "df", "log", "inspect")]
    assert len(listings) > 10
    assert [each.name for each in listings if ["--json"] not in (flag.flags for flag in each.options)] == []


def test_help_fits_the_terminal(commands):
    for command in commands:
        assert max(map(len, help_text(command, 80).splitlines()[1:-1])) < 80, command.name


def test_the_pages_are_sound_roff_and_man_finds_them_once_installed(folders):
    pages = sorted((REPOSITORY / "man").iterdir())
    checked = subprocess.run(["groff", "-man", "-Tutf8", "-ww", "-z", *pages], capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, b"")
    cli("man", "--install")
    read = subprocess.run(["man", "-M", folders.top / "data/man", "sbx-port"], capture_output=True, text=True)
    assert "Example: sbx port publish 3000 8080:80" in read.stdout
