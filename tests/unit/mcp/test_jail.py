"""Where a server may be installed, and what it sees under the real bubblewrap."""

import os

import pytest

from sbx.base.errors import SbxError
from sbx.mcp.reach import Jail, Surroundings, anchored, check_code, jail_of
from sbx.mcp.servers import Folder, ServerConfig
from sbx.workspace.step import WorkspaceStep
from tests.support.inline import change_of
from tests.support.mcp.rig import COMMAND, make_sandbox, run, succeeds


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop/bin").mkdir(parents=True)
    (tmp_path / "into").symlink_to(tmp_path / "shop/bin")
    (tmp_path / "shop/out").symlink_to("/usr/bin")
    (tmp_path / "script").write_text(f"#!{tmp_path}/shop/bin/python\n")
    (tmp_path / "by-env").write_text("#!/usr/bin/env -S tool -x\n")
    (tmp_path / "shop/bin/tool").touch(0o755)
    return tmp_path / "shop"


@pytest.mark.parametrize(
    "command",
    [
        "{0}/shop/bin/server",
        "{0}/into/server",
        "{0}/shop/out/true",
        "{0}/script",
        "{0}/by-env",
        "/usr/bin/python3 -u {0}/shop/serve",
        "/usr/bin/java -jar {0}/shop/server.jar",
        "/usr/bin/node --require={0}/shop/hook.js /opt/server.js",
    ],
)
def test_code_that_a_guest_can_write_is_refused(shop, command):
    server = ServerConfig(command=command.format(shop.parent).split())
    check_code(server, [], f"{shop}/bin")
    with pytest.raises(SbxError, match=f"a sandbox can write to {shop}"):
        check_code(server, [shop], f"{shop}/bin")


@pytest.mark.parametrize("word", ["{0}", "{0}/bin", "--root={0}", "sqlite:///{0}/a.db", "{0}/../into"])
def test_a_server_that_is_pointed_at_a_workspace_is_jailed_offline(shop, word):
    command = ["/usr/bin/server", word.format(shop)]
    around = Surroundings([shop], is_private=lambda path: False)
    assert jail_of(ServerConfig(command=command), around) == Jail([Folder(str(shop))], False, [])
    assert jail_of(ServerConfig(command=command), around._replace(writable=[])).network
    assert jail_of(ServerConfig(command=command, jailed=False), around) is None


def test_a_command_means_the_same_from_any_folder(shop):
    words = ["bin/tool", ".", "--at=./bin", "bin", "@scope/name", "~/x"]
    expected = [f"{shop}/bin/tool", str(shop), f"--at={shop}/bin", "bin", "@scope/name"]
    assert anchored(words, shop) == [*expected, os.path.expanduser("~/x")]


def test_a_jail_holds_only_the_named_folders(folders):
    (folders.home / "key").write_text("private")
    (folders.top / "docs").mkdir()
    named = [Folder(str(folders.project)), Folder(str(folders.top / "docs"), read_only=True)]

    async def scenario(rig):
        await rig.offer(server={"command": COMMAND, "jailed": True, "folders": named})
        async with rig.client() as client:
            assert await succeeds(client, f"touch {folders.project}/made; ls {folders.top}/docs")
            assert not await succeeds(client, f"touch {folders.top}/docs/made")
            assert not await succeeds(client, f"cat {folders.home}/key")
        assert (folders.project / "made").exists()

    run(scenario)


def test_a_jailed_server_cannot_do_for_a_guest_what_the_guest_may_not(folders):
    folders.init_repository()
    (folders.project / ".env").write_text("KEY=hidden")
    plan = change_of(make_sandbox("mount"))
    WorkspaceStep().check(plan)
    WorkspaceStep().apply(plan)

    async def scenario(rig):
        await rig.offer(server={"command": COMMAND, "jailed": True, "folders": [Folder(str(folders.top))]})
        async with rig.client() as client:

            async def works(script):
                return await succeeds(client, f"cd {folders.project}; {script}")

            assert await works("cat README.md && echo more >> README.md")
            for script in (
                "grep hidden .env",
                "mv .env shown",
                "echo >> .git/config",
                "touch .git/hooks/pre-commit",
                "mv .git moved",
                f"ls {rig.sandbox.folder}",
                f"echo >> {folders.config_dir}/mcp.json",
                f"mv {folders.top}/config {folders.top}/moved",
            ):
                assert not await works(script), script
            (folders.project / ".env.local").write_text("KEY=hidden")
            rig.context.emit("covers-changed")
            assert not await works("grep hidden .env.local")

    run(scenario, "mount")


def test_a_jail_folder_that_has_become_a_link_is_refused(folders):
    (folders.project / "docs").symlink_to(folders.home)

    async def scenario(rig):
        await rig.offer(server={"jailed": True, "folders": [Folder(f"{folders.project}/docs")]})
        answer = await rig.post("test", "initialize", rig.HELLO)
        assert "has become a link" in answer["error"]["message"]

    run(scenario)


def test_a_jail_holds_the_python_that_a_movable_environment_links_to(folders):
    for prefix in ("python", "environment"):
        for part in ("bin", "lib"):
            (folders.top / prefix / part).mkdir(parents=True)
    (folders.top / "python/bin/python").symlink_to(COMMAND[0])
    (folders.top / "environment/bin/python").symlink_to(folders.top / "python/bin/python")
    program = folders.top / "environment/bin/server"
    program.write_text('#!/bin/sh\nexec "${0%/*}/python" "$@"\n')
    program.chmod(0o755)

    async def scenario(rig):
        await rig.offer(server={"command": [str(program), *COMMAND[1:]], "jailed": True})
        assert "result" in await rig.post("test", "initialize", rig.HELLO)

    run(scenario)
