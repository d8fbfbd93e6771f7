"""Flags that are made from the fields of a sandbox's options, and of a rule."""

import re

import pytest

from sbx import api
from sbx.base.errors import SbxError
from sbx.config.options import OPTION_FLAGS, OptionArguments, Options
from sbx.policy import presets
from sbx.policy.rules import RULE_FIELDS, RuleSpec
from tests.support.inline import cli


def test_every_option_has_a_flag_and_a_typed_python_argument():
    assert set(OPTION_FLAGS) == set(Options.__struct_fields__)
    assert OptionArguments.__optional_keys__ == set(OPTION_FLAGS) - {"workspace"}  # there it is `mode`


def test_every_field_of_a_rule_has_a_flag():
    assert ("host", *RULE_FIELDS) == RuleSpec.__struct_fields__


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("", Options()),
        ("shell --clone --no-cache", Options(agent="shell", workspace="clone", cache=False)),
        ("--no-devcontainer --git ro --cpus 3", Options(devcontainer=False, git="ro", cpus=3)),
        ("--memory 1G --max-lifetime 2m", Options(memory=1 << 30, max_lifetime=120)),
        ("-p 80 -p 81 -e A=b --from alpine", Options(publish=["80", "81"], env={"A": "b"}, from_="alpine")),
    ],
)
def test_flags_become_options(words, wanted, folders, monkeypatch):
    given = []

    def ensure(name, options):
        given.append(options)
        raise SbxError("far enough")

    monkeypatch.setattr(api.lifecycle, "ensure", ensure)
    cli("create", *words.split(), status=1)
    assert given == [wanted]


@pytest.mark.parametrize("command", ["run", "create", "acp", "try start"])
def test_help_lists_every_preset(command, folders):
    presets.own_folder().mkdir(parents=True)
    (presets.own_folder() / "mine.toml").touch()
    shown = re.sub(r"\s", "", cli(*command.split(), "--help").out)
    assert "mine" in presets.available()
    assert ",".join(sorted(presets.available())) in shown
