"""A jailed server must be no way round a sync's rules."""

import asyncio
import subprocess

import pytest
from mcp import MCPError

from sbx.base.errors import SbxError
from sbx.config.settings import load_settings
from sbx.mcp.launch import prepare_launch
from sbx.mcp.servers import Folder, ServerConfig
from sbx.mcp.service import JailGuardService
from sbx.workspace.sync.service import SyncService
from tests.support.mcp.rig import COMMAND, Rig, make_sandbox, succeeds, until, value
from tests.support.syncing import Pair


def with_server(folders, scenario, /, record=None, **server):
    folders.init_repository()
    pair = Pair(folders, **record or {})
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


@pytest.mark.parametrize("how", ["unasked", "by a link", "by a parent"])
def test_a_server_reads_only_what_crosses_and_writes_nothing(folders, how):
    names_it = how == "by a link"
    top = folders.top / "link" if names_it else folders.project
    (folders.top / "link").symlink_to(folders.project)

    async def scenario(pair, client, sync):
        async def marked():
            return value(await client.call_tool("shell", {"script": f"cd {top}; grep -rls MARK ."})).split()

        assert await succeeds(client, f"grep shop {top}/README.md && touch /tmp/state")
        assert await marked() == []
        pair.on_host(
            "echo MARK | tee shared local2 .env late.env new; mv new local1; "
            "rm -r build; mkdir build; cp shared build"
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

    given = [Folder(str(folders.top), read_only=True)] if how == "by a parent" else []
    with_server(folders, scenario, command=[*COMMAND, *[str(folders.top / "link")] * names_it], folders=given)


@pytest.mark.parametrize("names_it", [False, True])
def test_a_worktrees_server_has_its_copy_where_the_guest_has_it(folders, names_it):
    (checkout := folders.top / "checkout").mkdir()
    (checkout / "draft").touch()

    async def scenario(pair, client, sync):
        assert await succeeds(client, f"cd {checkout} && grep shop README.md && test ! -e draft")
        assert not await succeeds(client, f"touch {checkout}/new")

    record = {"checkout": str(checkout), "guest_path": str(checkout)}
    with_server(folders, scenario, record, command=[*COMMAND, *[str(checkout)] * names_it])


def test_what_the_user_saves_between_two_requests_never_reaches_a_server(folders):
    watch = f"cd {folders.home}/notes; touch ready; until test -e saved; do sleep 0.01; done"

    async def scenario(pair, client, sync):
        script = f"{watch}; cd {folders.project}; grep -rls MARK .; cat README.md"
        call = asyncio.create_task(client.call_tool("shell", {"script": script}))
        await until((folders.home / "notes/ready").exists)
        pair.on_host("echo MARK | tee new .env local3; mv new local1; git config x.y MARK")
        (folders.home / "notes/saved").touch()
        assert value(await call) == "shop\n"

    (folders.home / "notes").mkdir()
    with_server(folders, scenario, command=[*COMMAND, str(folders.home / "notes")])


def test_a_servers_copy_follows_the_project_and_ends_with_the_sandbox(folders):
    listing = "find . -name .git -prune -o -name build -prune -o ! -name 'local*' -printf '%p %y %l\\n'"

    async def scenario(pair, client, sync):
        for change in (
            "mkdir -p a/b; echo 1 > a/b/c; ln -s a/b d; echo 2 > e",
            "mv a f; ln -s /tmp a; rm d e; mkdir d e; echo 3 > d/c; echo 4 > f/b/c",
            "rm -r a d f; echo 5 > d; mkdir a; echo 6 > a/c",
        ):
            pair.on_host(change)
            pair()
            script = f"cd {folders.project}; {listing} | sort; cat ?/c f/b/c d 2>/dev/null; true"
            expected = subprocess.check_output(["sh", "-c", script], text=True)
            assert value(await client.call_tool("shell", {"script": script})) == expected

    with_server(folders, scenario)
    assert not list(folders.data.rglob("copy-for-servers"))


@pytest.mark.parametrize(
    ("given", "guarded"), [(None, False), (".:ro", False), ("..:ro", False), (".", True), ("docs", True)]
)
def test_the_users_git_settings_are_left_alone_unless_a_server_can_write(folders, given, guarded):
    (folders.project / "docs").mkdir()
    name, _, access = (given or "").partition(":")
    named = [Folder(str((folders.project / name).resolve()), access == "ro")] if given else []

    async def scenario(pair, client, sync):
        guard = JailGuardService(sync.context)
        await guard.prepare(False)
        pair.on_host("git init -q lib; git -C lib config core.sshCommand 'ssh -i work'")
        await guard.stopped()
        assert ("sshCommand" in (folders.project / "lib/.git/config").read_text()) != guarded

    with_server(folders, scenario, folders=named)


@pytest.mark.parametrize(
    ("word", "named", "has_history"),
    [
        ("git+https://git.example.test/a", False, False),
        ("files", True, False),
        ("mcp-server-git", True, True),
    ],
)
def test_only_a_git_server_that_was_given_the_project_has_its_history(folders, word, named, has_history):
    async def scenario(pair, client, sync):
        for remote in ("one", "two"):
            assert await succeeds(client, f"cd {folders.project}; git log && git status") == has_history
            pair.on_host(f"git remote add {remote} https://me:TOKEN@git.example.test/shop; git reset -q")
            assert not await succeeds(client, f"grep -rs TOKEN {folders.project} | grep TOKEN")
            assert not await succeeds(client, f"cd {folders.project}; git show ORIG_HEAD")
            assert await succeeds(client, f"find {folders.project}")

    given = [Folder(str(folders.project), read_only=True)] * named
    with_server(folders, scenario, command=[*COMMAND, word], folders=given)


def test_a_git_server_is_not_given_a_synced_project_unasked(folders):
    server = ServerConfig(command=[*COMMAND, "mcp-server-git"])
    with pytest.raises(SbxError, match="stashes and undone commits") as refused:
        prepare_launch(server, make_sandbox("sync"), load_settings())
    assert f"--jail {folders.project}:ro" in refused.value.hint


def test_a_server_that_moves_the_project_away_from_its_masks_is_not_called(folders):
    async def scenario(pair, client, sync):
        assert await succeeds(client, f"mv {folders.top} /moved")
        pair.on_host("echo MARK > local2")
        with pytest.raises(MCPError, match="cannot be hidden"):
            await succeeds(client, "cat /moved/shop/local2")

    with_server(folders, scenario, folders=[Folder(str(folders.project), read_only=True)])


def test_the_user_can_give_a_server_the_folder_itself(folders):
    async def scenario(pair, client, sync):
        assert await succeeds(client, f"cd {folders.project}; grep MARK local1 && touch made")
        assert await succeeds(client, "git config user.name | grep 'Test User'")

    with_server(folders, scenario, folders=[Folder(str(folders.project))])
    assert (folders.project / "made").exists()
