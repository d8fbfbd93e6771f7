import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import MCPError

from sbx.mcp.guard import excerpt
from sbx.mcp.upstream import scrubbed
from sbx.secrets import grants as secret_grants
from sbx.secrets.scrub import Scrubber
from tests.support.mcp.rig import JSON, run, store_secret, until, value

KEY = "made-up-key-0123456789abcdef"


@given(st.text('ab"\\/é ', min_size=8, max_size=30))
def test_a_secret_is_masked_whatever_characters_it_holds(secret):
    masked = scrubbed({"plain": [secret], "nested": json.dumps([secret]), secret: 1}, Scrubber([secret]))
    assert secret not in (*masked, *masked["plain"])
    assert json.dumps(secret)[1:-1] not in masked["nested"]


@given(JSON)
def test_an_excerpt_is_one_short_line(arguments):
    shown = excerpt(arguments, Scrubber())
    assert len(shown) < 1300 and not {"\n", "\x1b"} & set(shown)


def test_an_excerpt_has_no_query_and_no_credential():
    arguments = {"url": "https://example.test/a?code=1234", "nested": {"access_token": "t"}, "note": KEY}
    assert json.loads(excerpt(arguments, Scrubber([KEY]))) == {
        "url": "https://example.test/a?...",
        "nested": {"access_token": "***"},
        "note": "*" * len(KEY),
    }


@pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")
def test_no_secret_reaches_the_guest_or_the_log(folders):
    store_secret("mail", KEY)
    store_secret("later", KEY[::-1], hosts=["api.example.test"])
    (folders.home / "note").write_text(KEY[::-1])
    heard = []

    async def hear(*what):
        heard.append(what)

    async def scenario(rig):
        await rig.offer(server={"secrets": {"MAIL_KEY": "mail"}, "env": {"DB_PASSWORD": "written-in-plain"}})
        async with rig.client(logging_callback=hear) as client:
            assert value(await client.call_tool("shell", {"script": "echo ${#MAIL_KEY}"})) == f"{len(KEY)}\n"
            heard.append(await client.call_tool("introspect"))
            await client.call_tool("progress", {"steps": 1, "note": KEY}, progress_callback=hear)
            await client.call_tool("log", {"text": KEY})
            await until(lambda: len(heard) == 4)
            secret_grants.grant(rig.sandbox, "later")
            await rig.reload()
            heard.append(await client.call_tool("read", {"path": f"{folders.home}/note"}))
            for tool, argument in (("fail", "text"), ("die", "words")):
                with pytest.raises(MCPError, match=r"bad key \*{28}") as caught:
                    await client.call_tool(tool, {argument: f"bad key {KEY}"})
                heard.append(caught.value)
        everything = repr(heard) + repr(rig.log("--events"))
        assert not [each for each in (KEY, KEY[::-1], "written-in-plain") if each in everything]

    run(scenario)


def test_a_server_is_restarted_when_its_secret_changes(folders):
    store_secret("mail", KEY)

    async def scenario(rig):
        await rig.offer(server={"secrets": {"MAIL_KEY": "mail"}})
        async with rig.client() as client:
            store_secret("mail", "twelve-chars")
            await rig.reload()
            assert value(await client.call_tool("shell", {"script": "echo ${#MAIL_KEY}"})) == "12\n"

    run(scenario)
