"""Files past the limits are refused by the real command, under a cap on its memory."""

import json
import resource
import subprocess
import tomllib

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from sbx.base.errors import SbxError
from sbx.config import formats, yaml
from sbx.config.reader import parse_toml
from sbx.config.settings import Settings

TEXT = st.text("a.[]{},:=#/*\"'\\\n ", max_size=200)
TABLES = st.dictionaries(
    TEXT,
    st.recursive(
        TEXT | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
        max_leaves=8,
    ),
    max_size=3,
)


@pytest.fixture
def refusal(sbx):
    def run(file, text, *args):
        (sbx.config_dir if file == "config.toml" else sbx.project).joinpath(file).write_text(text)
        process = sbx.popen(
            *args,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
        )
        said = process.communicate()[1]
        assert process.returncode in (1, 2) and "hint:" in said and len(said) < 1000, said[-1000:]
        return said

    return run


def test_a_long_dotted_key_in_a_project_file(refusal):
    said = refusal("sbx.toml", "\n" + "a." * 30_000 + "a=1", "trust", "--yes")
    assert "sbx.toml:2: values are nested more than 64 deep" in said


@pytest.mark.parametrize(
    ("item", "count", "cause"),
    [("[],", 20 << 20, "larger than 32M"), ("[],", 10 << 20, "more than 1,000,000 values")],
)
def test_a_huge_mcp_file(refusal, item, count, cause):
    assert cause in refusal("servers.json", f"[{item * count}1]", "mcp", "import", "servers.json")


def test_a_huge_settings_file(refusal):
    assert "config.toml is larger than 1M" in refusal("config.toml", "#" * (2 << 20), "config")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'memory = "{"9" * 400}G"', "f:1: .*size is too large"),
        (f"memory = {'9' * 400}", "f:1: a number has more than 100 digits"),
        (f"cpus = {'9' * 30}", "from 1 to 1024"),
        (f'max_lifetime = "{"9" * 400}"', "f:1: .*time is too long"),
        (f'[limits]\nboot_timeout = "{"9" * 400}h"', "f:2: .*time is too long"),
        (f"cpus = 0x{'f' * 9000}", "more than 100 digits"),
        (f"[network]\nmax_open_requests = {'9' * 30}", "f:2: "),
        ("[" + '"a" . ' * 70 + "a]", "nested more than 64"),
        ("a = " + "[" * 70, "nested more than 64"),
        ("a = " + "{a.b.c = " * 25, "nested more than 64"),
        ("[" + "a." * 40 + "a]\n" + "b." * 40 + "b = 1", "f:2: values are nested"),
        ("a = [" + "1," * 100_001, "more than 100,000 values"),
    ],
    ids=lambda each: each[:20],
)
def test_toml_past_a_limit(text, cause):
    with pytest.raises(SbxError, match=cause):
        parse_toml(text, Settings, "f")


@given(TABLES, st.booleans())
def test_no_string_counts_towards_the_limits(table, multiline):
    written = tomli_w.dumps(table, multiline_strings=multiline)
    assert formats.parse_toml(written) == tomllib.loads(written)
    for end in formats.statement_ends(written):
        tomllib.loads(written[:end])
    with pytest.raises(ValueError, match="nested"):
        formats.parse_toml(written + "z." * 70 + "z = 1")
    assert formats.parse_jsonc(f"/* ] */ {json.dumps(table)} // ,") == table


@pytest.mark.parametrize("text", ["[,]", "[1,,]", "{} /* open", "1 2", "[1] /", "/*/"])
def test_broken_json_stays_broken(text):
    with pytest.raises(ValueError):
        formats.parse_jsonc(text)


def test_yaml_aliases_count_as_what_they_stand_for():
    assert yaml.loads("a: &a {x: 1}\nb: {<<: *a}") == {"a": {"x": 1}, "b": {"x": 1}}
    doubling = "".join(f"a{at + 1}: &a{at + 1} {{<<: [*a{at}, *a{at}]}}\n" for at in range(25))
    deepening = "".join(f"a{at + 1}: &a{at + 1} [*a{at}]\n" for at in range(70))
    for text, cause in (
        ("a0: &a0 {x: 1}\n" + doubling, "100,000 values"),
        ("a0: &a0 []\n" + deepening, "nested more than 64"),
        ("[" * 5000, "nested more than 64"),
        ("&a [*a]", "holds itself"),
        ("#" * (1 << 20), "larger than 256K"),
    ):
        with pytest.raises(ValueError, match=cause):
            yaml.loads(text)
