"""sbx's reading of ignore rules, against git's."""

import random
import subprocess

import pytest

from sbx.tree import ignoring

PIECES = [
    "a",
    "b",
    "ab",
    ".",
    "*",
    "*",
    "**",
    "?",
    "/",
    "/",
    "[ab]",
    "[!a]",
    "[a-c]",
    "[[:digit:]]",
    "\\*",
    "\\ ",
    " ",
    "[",
    "#",
]
FOLDERS = ["a", "a/b", "a/b/a", "ab", "b", "b/a.b"]
FILES = [
    f"{folder}/{name}".lstrip("/") for folder in ("", *FOLDERS) for name in ("ba", "c", "1", "*", "b ", "a.a")
]


@pytest.mark.parametrize("seed", range(3))
def test_random_rules_ignore_what_they_do_for_git(folders, seed):
    folders.git("init", "-q")
    for folder in FOLDERS:
        (folders.project / folder).mkdir()
    chance, ignored = random.Random(seed), 0
    for _ in range(150):
        rules = (
            chance.choice(["", "", "!"]) + "".join(chance.choices(PIECES, k=chance.randint(1, 4)))
            for _ in "abc"
        )
        text = chance.choice(["", "\ufeff"]) + chance.choice(["\n", "\r\n"]).join(rules) + "\n"
        (folders.project / ".gitignore").write_bytes(text.encode())
        asked = "\0".join(FOLDERS + FILES)
        said = subprocess.run(
            ["git", "check-ignore", "-z", "--stdin"], input=asked, capture_output=True, text=True
        )
        ours = {path for path in FOLDERS + FILES if ignoring.parse(text).covers(path, path in FOLDERS)}
        assert ours == set(said.stdout.split("\0")[:-1]), text
        ignored += len(ours)
    assert ignored > 500


@pytest.mark.timeout(20)
def test_no_rule_takes_long_to_fail():
    rules = ignoring.parse(f"{'*a' * 40}b\n{'**/a/' * 40}b")
    assert not rules.covers("a" * 250, False) and not rules.covers("a/" * 200 + "a", False)
