"""Checks that several tables of a profile share."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from sbx.config.defaults import VARIABLE
from sbx.config.reader import checking, require
from sbx.policy.rules import RuleSpec, make_rule

SETTINGS_FORMATS = (".json", ".jsonc", ".toml")

# By path below the home folder: the settings that the file should hold.
Seeds = dict[str, dict[str, Any]]


def check_paths(key: str, *written: str, settings: bool = False) -> None:
    for text in written:
        path = PurePosixPath(text)
        inside = path.parts and not path.is_absolute() and ".." not in path.parts and text[0] != "~"
        require(
            inside and text.isprintable(), key, f"{text!r} is not a relative path", "leave out '~/' and '..'"
        )
        known = not settings or path.suffix in SETTINGS_FORMATS
        require(known, key, f"sbx cannot edit {text!r}", "name a .json, .jsonc or .toml file")


def check_variables(env: dict[str, str]) -> None:
    for name, value in env.items():
        valid = VARIABLE.fullmatch(name) and "\0" not in value
        require(valid, "env", f"{name!r} cannot be set as a variable", "use letters, digits and '_'")


def check_rules(key: str, rules: Sequence[str | RuleSpec]) -> None:
    for index, rule in enumerate(rules):
        with checking(key, index):
            make_rule(rule)
