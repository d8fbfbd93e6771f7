"""A jailed server must be no way round a sync's rules."""

import asyncio

import pytest
from mcp import MCPError

from sbx.mcp.servers import Folder
from sbx.supervisor.sync import SyncService
from tests.support.mcp.rig import COMMAND, Rig, succeeds, value
from tests.support.syncing import Pair


def with_server(folders, scenario, /, **server):
    folders.init_repository()
    pair = Pair(folders)
    pair.on_host(
        "printf 'local*\\nbuild/\\n' > .gitignore; mkdir build; echo MARK > build/a; echo MARK > local1"
    )

    async def go():
        async with Rig(pair.record) as rig:
            sync = SyncService(rig.context)
            sync._active, sync._session, sync._scope = True, pair.session, sync._wanted_scope()
            rig.context.services = [*rig.context.services, sync]
            await rig.offer(server={"command": COMMAND, "jailed": True, "network": False} | server)
            async with rig.client() as client:
                await scenario(pair, client, sync)
            rig.context.services.remove(sync)

    folders.configure('preset = ["locked"]')
    asyncio.run(go())
    pair.close()


@pytest.mark.parametrize("names_it", [False, True])
def test_a_server_reads_only_what_crosses_and_writes_nothing(folders, names_it):
    top = folders.top / "link" if names_it else folders.project
    (folders.top / "link").symlink_to(folders.project)

    async def scenario(pair, client, sync):
        async def marked():
            return value(await client.call_tool("shell", {"script": f"cd {top}; grep -rls MARK ."})).split()

        assert await succeeds(client, f"grep shop {top}/README.md && touch /tmp/state")
        assert await marked() == []
        pair.on_host(
            "echo MARK | tee shared local2 new; mv new local1; rm -r build; mkdir build; cp shared build"
        )
        assert await marked() == ["./shared"]
        pair.in_guest(": > .gitignore")
        pair()
        pair.on_host("cp shared new; mv new local2")
        assert await marked() == ["./shared"]
        for script in (f"echo >> {top}/README.md", f"mkdir {top}/.vscode", f"touch {top}/.git/x"):
            assert not await succeeds(client, script), script
        assert await succeeds(client, "test -f /tmp/state"), "it was restarted"

        sync._active = False
        with pytest.raises(MCPError, match="while the project is not synced"):
            await marked()

    with_server(folders, scenario, command=[*COMMAND, *[str(folders.top / "link")] * names_it])


@pytest.mark.parametrize("is_for_git", [False, True])
def test_only_a_server_for_git_has_the_history_and_none_a_remotes_token(folders, is_for_git):
    async def scenario(pair, client, sync):
        for remote in ("one", "two"):
            assert await succeeds(client, f"cd {folders.project}; git log && git status") == is_for_git
            pair.on_host(f"git remote add {remote} https://me:TOKEN@git.example.test/shop")
            assert not await succeeds(client, f"grep -rs TOKEN {folders.project} | grep TOKEN")

    with_server(folders, scenario, command=[*COMMAND, *["mcp-server-git"] * is_for_git])


def test_a_server_that_moves_the_project_away_from_its_masks_is_not_called(folders):
    async def scenario(pair, client, sync):
        assert await succeeds(client, f"mv {folders.top} /moved")
        pair.on_host("echo MARK > local2")
        with pytest.raises(MCPError, match="cannot be hidden"):
            await succeeds(client, "cat /moved/shop/local2")

    with_server(folders, scenario)


def test_the_user_can_give_a_server_the_folder_itself(folders):
    async def scenario(pair, client, sync):
        assert await succeeds(client, f"cd {folders.project}; grep MARK local1 && touch made")
        assert await succeeds(client, "git config user.name | grep 'Test User'")

    with_server(folders, scenario, folders=[Folder(str(folders.project))])
    assert (folders.project / "made").exists()
