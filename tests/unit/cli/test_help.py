import re
import shlex
import subprocess

import pytest
import typer

from sbx.cli import commands as tree
from scripts import man_pages
from tests.support.cli import REPOSITORY
from tests.support.inline import cli


@pytest.fixture(scope="module")
def commands():
    return dict(tree.walk(tree.build()))


def test_the_man_pages_and_the_reference_are_fresh():
    files = [*REPOSITORY.glob("man/*"), REPOSITORY / "docs/commands.md", REPOSITORY / "docs/settings.md"]
    fresh, kept = man_pages.pages(), {str(path.relative_to(REPOSITORY)): path.read_text() for path in files}
    assert [name for name in fresh | kept if fresh.get(name) != kept.get(name)] == [], "run scripts/manuals"


def test_every_setting_is_explained():
    rows = re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", man_pages.pages()["docs/settings.md"], re.MULTILINE)
    assert len(rows) > 80
    assert [key for key, meaning in rows if not meaning.strip()] == [], "put a comment above the field"


def test_every_help_fits_the_terminal_and_ends_in_an_example_of_its_own_command(commands, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name in commands:
        *lines, last = cli(*name.split()[1:], "--help").out.splitlines()
        assert max(map(len, lines)) <= 80, name
        assert re.match(rf" *Example: .*{name}\b", last), name


def test_every_example_uses_commands_and_flags_that_exist(commands):
    for command in commands.values():
        lexer = shlex.shlex(command.epilog, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for part in re.findall(r"(?:^|\0)sbx\0([^&|;<>)]*)", "\0".join(lexer)):
            found, words = commands["sbx"], part.strip("\0").split("\0")
            while words and words[0] in getattr(found, "commands", {}):
                found = found.commands[words.pop(0)]
            assert found is not commands["sbx"], command.epilog
            found.make_parser(typer.Context(found)).parse_args(words)


def test_every_command_flag_and_argument_is_explained(commands):
    assert [name for name, command in commands.items() if not command.help] == []
    assert [
        (name, each.name) for name, command in commands.items() for each in command.params if not each.help
    ] == []


def test_every_listing_has_json(commands):
    listings = {
        name: each for name, each in commands.items() if each.name in ("ls", "ps", "df", "log", "inspect")
    }
    assert len(listings) > 10
    assert [
        name for name, each in listings.items() if ["--json"] not in (flag.opts for flag in each.params)
    ] == []


def test_the_pages_are_sound_roff_and_man_finds_them_once_installed(folders):
    pages = sorted((REPOSITORY / "man").iterdir())
    checked = subprocess.run(["groff", "-man", "-Tutf8", "-ww", "-z", *pages], capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, b"")
    cli("man", "--install")
    read = subprocess.run(["man", "-M", folders.top / "data/man", "sbx-port"], capture_output=True, text=True)
    assert "Example: sbx port publish 3000 8080:80" in read.stdout
