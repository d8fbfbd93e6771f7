"""What a server gets when nobody has chosen a jail for it, also if an older sbx stored it."""

import json
import os
import shutil

import pytest

from sbx import api
from sbx.base import events
from sbx.base.errors import SbxError
from sbx.config.settings import load_settings
from sbx.mcp.launch import prepare_launch
from sbx.mcp.servers import ServerConfig, load_servers, servers_path
from sbx.mcp.step import McpStep
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Booted
from sbx.workspace import discovery
from tests.support.mcp.rig import COMMAND, command, make_sandbox, run, store_secret, succeeds


def test_a_new_server_has_the_project_and_what_it_names_and_no_secret(folders):
    store_secret("mail", "made-up-key")
    (folders.home / "notes").mkdir()
    for name in ("diary", "settings.json"):
        (folders.home / name).write_text("private")
    finds_key = f"grep -r made-up-key {folders.data} {folders.config_dir}"

    async def scenario(rig):
        await rig.command(
            "add", "test", "-e", f"SETTINGS={folders.home}/settings.json", "--", *COMMAND, "~/notes"
        )
        await rig.command("grant", "test")
        async with rig.client() as client:
            assert await succeeds(client, f"touch {folders.project}/made {folders.home}/notes/made")
            assert await succeeds(client, 'grep private "$SETTINGS"')
            for script in (
                finds_key,
                f"cat {folders.home}/diary",
                'echo >> "$SETTINGS"',
                f"kill -0 {os.getpid()}",
            ):
                assert not await succeeds(client, script), script
        await rig.command("set", "test", "--no-jail")
        async with rig.client() as client:
            assert await succeeds(client, finds_key)

    run(scenario, "mount")
    assert (folders.project / "made").exists() and (folders.home / "notes/made").exists()


def test_a_clones_server_does_not_get_the_hosts_project(folders):
    async def scenario(rig):
        await rig.offer(server={"command": COMMAND, "jailed": True, "network": False})
        async with rig.client() as client:
            assert await succeeds(client, "ls /usr")
            assert not await succeeds(client, f"ls {folders.project}")

    run(scenario, "clone")


@pytest.mark.parametrize(("workspace", "other"), [("clone", None), ("none", "sync"), ("none", "clone")])
def test_a_server_gets_no_project_that_its_sandbox_lacks_unless_the_user_says_so(folders, workspace, other):
    code = folders.home / "code"
    for name in ("app", "plain"):
        (code / name).mkdir(parents=True)
        (code / name / "file").write_text("private")
    app = str(code / "app")

    async def scenario(rig):
        if workspace == "clone":
            rig.sandbox.project = app
        else:
            SandboxRecord(id="0123456789ab", name="app", project=app, workspace=other, created=1.0).store()
        with pytest.raises(SbxError, match="neither syncs nor mounts"):
            prepare_launch(ServerConfig(command=[*COMMAND, f"{app}/file"]), rig.sandbox, load_settings())
        await rig.offer(server={"command": [*COMMAND, str(code)], "jailed": True, "network": False})
        async with rig.client() as client:
            assert await succeeds(client, f"cat {code}/plain/file")
            assert not await succeeds(client, f"cat {app}/file || touch {app}/.mcp.json")
        await rig.command("set", "test", "--jail", f"{app}:ro")
        async with rig.client() as client:
            assert await succeeds(client, f"cat {app}/file")

    run(scenario, workspace)


@pytest.mark.parametrize("other", ["clone", "sync"])
def test_a_running_server_loses_a_project_that_gets_a_sandbox(folders, monkeypatch, other):
    app = folders.home / "code/app"
    app.mkdir(parents=True)
    (app / "file").write_text("private")
    told = []
    monkeypatch.setattr("sbx.sandbox.client.reload", lambda sandbox, timeout: told.append(sandbox.id))

    async def scenario(rig):
        await rig.offer(server={"command": [*COMMAND, str(app.parent)], "jailed": True, "network": False})
        async with rig.client() as client:
            assert await succeeds(client, f"cat {app}/file")
            new = SandboxRecord(id="0123456789ab", name="app", project=str(app), workspace=other, created=1.0)
            new.store()
            McpStep().listed(new)
            assert told == [rig.sandbox.id]
            await rig.reload()
            assert await succeeds(client, f"ls {app.parent}")
            assert not await succeeds(client, f"cat {app}/file")

    run(scenario)


def test_a_mounts_server_is_kept_out_of_the_hosts_dependency_folders(folders):
    for name in (".venv", "node_modules"):
        (folders.project / name).mkdir()
        (folders.project / name / "file").write_text("the host's")

    async def scenario(rig):
        Booted(dependencies=[f"{folders.project}/{name}" for name in (".venv", "node_modules")]).store(
            rig.sandbox
        )
        await rig.offer(server={"command": COMMAND, "jailed": True, "network": False})
        async with rig.client() as client:
            assert await succeeds(client, f"touch {folders.project}/made")
            for script in ("cat .venv/file", "touch .venv/evil.pth", "mv .venv old", "cat node_modules/file"):
                assert not await succeeds(client, f"cd {folders.project}; {script}"), script
        await rig.command("set", "test", "--jail", f"{folders.project}/node_modules:ro")
        async with rig.client() as client:
            assert await succeeds(client, f"cat {folders.project}/node_modules/file")

    run(scenario, "mount")


@pytest.mark.parametrize(("file", "names_root"), [(".mcp.json", False), (".claude-plugin/plugin.json", True)])
def test_a_plugins_server_is_imported_and_can_only_read_the_plugin(folders, file, names_root):
    root = folders.home / ".claude/plugins/cache/market/notes/1.0"
    for name in (".claude-plugin/plugin.json", "hooks/hooks.json", "servers/a/main.py"):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text("{}")
    shutil.copy(COMMAND[-1], root / "servers/a/main.py")
    entry = {"command": COMMAND[0], "args": ["-IS", "${CLAUDE_PLUGIN_ROOT}/servers/a/main.py"]}
    servers = {"test": entry | {"env": {"ROOT": "${CLAUDE_PLUGIN_ROOT}" * names_root}}}
    (root / file).write_text(json.dumps(servers if file == ".mcp.json" else {"mcpServers": servers}))

    async def scenario(rig):
        await rig.command("import", root / file, "--yes")
        await rig.command("grant", "test")
        async with rig.client() as client:
            assert await succeeds(client, f"cat {root}/hooks/hooks.json")
            assert not await succeeds(client, f"echo >> {root}/hooks/hooks.json")

    run(scenario)


def test_a_host_without_bubblewrap_adds_a_server_only_with_no_jail(folders, monkeypatch):
    def absent(name):
        raise SbxError(f"{name} is not installed", "install it")

    monkeypatch.setattr("sbx.base.process.find_program", absent)
    with pytest.raises(SbxError, match="cannot be jailed") as refused:
        command("add", "test", "--", *COMMAND)
    assert "--no-jail" in refused.value.hint and not load_servers()
    command("add", "test", "--no-jail", "--", *COMMAND)


def store_in_format_1(**servers):
    unchosen = {"jailed": None, "folders": [], "network": None}
    stored = {name: {"id": name} | unchosen | server for name, server in servers.items()}
    servers_path().write_text(json.dumps({"format": 1, "servers": stored}))


def test_stored_servers_move_into_the_jail_and_the_user_is_told_once(folders):
    held = [{"path": str(folders.project), "read_only": True}]
    store_in_format_1(
        plain={"command": COMMAND},
        held={"command": COMMAND, "jailed": True, "folders": held, "network": False},
        free={"command": COMMAND, "jailed": False},
        boxed={"command": ["/usr/bin/docker", "run", "image"]},
        web={"url": "https://example.test/mcp"},
    )
    shown, said = command("ls", "--json")
    assert "now run in a jail, without this host's loopback: plain, held, boxed." in said
    assert '"boxed" needs `sbx mcp set boxed`: docker cannot run in a jail' in said
    jails = {each["name"]: each["jail"] for each in json.loads(shown)}
    assert jails["plain"] == {"folders": [], "network": True, "host_ports": [], "project": True}
    assert jails["held"] == {"folders": held, "network": False, "host_ports": [], "project": False}
    assert jails["free"] is None and jails["web"] is None
    assert command("ls", "--json") == (shown, "")
    # An older sbx must refuse the file, or it would ignore what it does not know.
    assert json.loads(servers_path().read_text())["format"] == 2


@pytest.mark.parametrize(
    "operation",
    [
        lambda: api.mcp.list_all(),
        lambda: api.mcp.set_jail("plain", network=False),
        lambda: api.mcp.add("other", ServerConfig(command=COMMAND)),
    ],
)
def test_a_program_is_told_of_the_jail_too(operation):
    store_in_format_1(plain={"command": COMMAND})
    heard = []
    with events.listening(heard.append):
        operation()
        api.mcp.list_all()
    assert str(heard).count("now run in a jail") == 1


def test_a_stored_server_keeps_its_grant_and_is_jailed_before_any_mcp_command(folders):
    (folders.home / "diary").write_text("private")

    async def scenario(rig):
        await rig.offer()
        store_in_format_1(test={"command": COMMAND, "id": load_servers()["test"].id})
        notices = []
        rig.context.notice = notices.append
        await rig.service.prepare(False)
        assert "now run in a jail" in notices[0]
        async with rig.client() as client:
            assert await succeeds(client, "ls /usr")
            assert not await succeeds(client, f"cat {folders.home}/diary")

    run(scenario)


def test_a_version_managers_shim_finds_its_program(folders):
    manager = folders.home / ".pyenv"
    for name, line in (
        ("shims/serve", f"{manager}/versions/serve"),
        ("versions/serve", f"/usr/bin/python3 -IS {COMMAND[2]}"),
    ):
        (manager / name).parent.mkdir(parents=True)
        (manager / name).write_text(f"#!/bin/sh\nexec {line}\n")
        (manager / name).chmod(0o755)

    async def scenario(rig):
        await rig.offer(server={"command": [f"{manager}/shims/serve", COMMAND[2]], "jailed": True})
        async with rig.client() as client:
            assert await succeeds(client, f"test ! -w {manager}/versions")

    run(scenario)


def test_no_server_starts_in_another_project_at_a_mounts_path(folders):
    folders.init_repository()
    sandbox, server = make_sandbox("mount"), ServerConfig(command=COMMAND)
    discovery.discover(sandbox).store(sandbox)
    prepare_launch(server, sandbox, load_settings()).close()
    folders.project.rename(folders.top / "earlier")
    folders.project.mkdir()
    with pytest.raises(SbxError, match="is not the one"):
        prepare_launch(server, sandbox, load_settings())
