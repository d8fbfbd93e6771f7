import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.agents.settings_file import fill, list_servers, loses_comments, offer, parse, render


def test_json_as_people_write_it():
    text = '// mine\r\n{"url": "http://a/*b*/", /* two */ "list": ["x,]",],}'
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert parse("a.json", text.encode(encoding)) == {"url": "http://a/*b*/", "list": ["x,]"]}
    assert parse("a.json", b" \n") == {}
    assert loses_comments("a.json", text.encode())
    assert not loses_comments("a.json", b'{"url": "http://a"}')


@given(st.text('{}[]",:/*\\a1 \n=.', max_size=30), st.sampled_from(["a.json", "a.toml"]))
def test_any_file_is_merged_or_refused(text, path):
    with contextlib.suppress(ValueError):
        table = parse(path, text.encode())
        offer(table, {("x", "y"): 1}, {}, insist=True)
        assert parse(path, render(path, text.encode(), table))["x"] == {"y": 1}


def test_toml_keeps_its_comments_and_a_path_stays_one_key():
    before = b'# mine\nmodel = "a"  # why\n\n[projects."/b"]\ntrust_level = "untrusted"\n'
    table, odd = parse("c.toml", before), '/a "b".c]\n[x'
    offer(table, {("projects", odd, "trust_level"): "trusted", ("top",): 1}, {}, insist=True)
    after = render("c.toml", before, table)
    assert after.startswith(b'# mine\nmodel = "a"  # why\n')
    assert parse("c.toml", after)["projects"][odd] == {"trust_level": "trusted"}
    assert parse("c.toml", after)["top"] == 1


def test_only_untouched_values_are_updated_or_taken_back():
    table = {"theirs": 0}
    first = {(key,): 1 for key in ("theirs", "updated", "edited", "deleted", "edited, dropped")}
    ledger = offer(table, first | {("in", "dropped"): 1}, {}, insist=False)
    table |= {"edited": 5, "edited, dropped": 5}
    del table["deleted"]
    second = {(key,): 2 for key in ("theirs", "updated", "edited", "deleted")}
    ledger = offer(table, second, ledger, insist=False)
    assert table == {"theirs": 0, "updated": 2, "edited": 5, "edited, dropped": 5}
    offer(table, second, ledger, insist=True)
    assert table["deleted"] == 2


def test_a_value_in_the_place_of_a_table_is_left_alone():
    table = {"a": "text"}
    assert offer(table, {("a", "b"): 1}, {}, insist=True) == {}
    assert table == {"a": "text"}


def test_gateway_entries_follow_the_grants_and_others_stay():
    url = "http://mcp.sbx.internal/{}".format
    own, tuned = {"command": "mine"}, {"url": url("kept"), "timeout": 5}
    table = {"mcp": {"git": own, "old": {"url": url("old")}, "kept": tuned, "junk": 1}}
    for _ in range(2):
        list_servers(table, ("mcp",), {"url": "{url}"}, {name: url(name) for name in ("git", "kept")})
        assert table == {"mcp": {"git": own, "kept": tuned, "junk": 1, "sbx-git": {"url": url("git")}}}


@pytest.mark.parametrize("folder", ["/a/{key}", "/a\\1"])
def test_a_filled_in_value_is_not_expanded_again(folder):
    assert fill({"{workspace}": ["{other}"]}, {"workspace": folder, "key": "k"}) == {folder: ["{other}"]}
