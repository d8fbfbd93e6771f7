"""The service against the guest's real operations, with a folder for the guest's home."""

import asyncio
import json
import socket
import tomllib

import pytest

from sbx.agents import profile, records
from sbx.agents import service as agents_service
from sbx.audit.log import AuditLog
from sbx.base.errors import SbxError
from sbx.config.settings import Settings
from sbx.guest import files
from sbx.guest.link import CALLS
from sbx.sandbox import store
from sbx.secrets import grants
from sbx.secrets.service import SecretService
from sbx.vm.service import Context, Guest


class LocalGuest(Guest):
    def __init__(self):
        self.calls = []
        self.before = lambda op: None

    async def call(self, op, /, *, timeout=None, **args):
        self.calls.append(op)
        self.before(op)
        return json.loads(json.dumps(await CALLS[op](**json.loads(json.dumps(args)))))


class World:
    def __init__(self, folders):
        self.host, self.home = folders.home, folders.top / "guest"
        self.home.mkdir()
        self.sandbox = store.reserve(None)
        self.servers, self.notices = {}, []
        self.context = Context(self.sandbox, Settings(), AuditLog(self.sandbox.id, self.sandbox.name))
        self.context.guest = self.guest = LocalGuest()
        self.context.notice = self.notices.append
        self.service = agents_service.AgentService(self.context)
        self.secrets = SecretService(self.context)
        self.context.services = [self.secrets]

    def add(self, name, key=None):
        with records.SandboxAgents.editing(self.sandbox) as roster:
            roster.agents[name] = records.Prepared("1", key, programs=profile.load(name).programs)
        if key:
            grants.grant(self.sandbox, key, use_environment=True)

    def ready(self, name, briefing=""):
        return self.service.prepare_agent(name, str(self.host / f".{name}"), briefing, self.notices.append)

    def json(self, path):
        return json.loads((self.home / path).read_text())


@pytest.fixture
def world(folders, monkeypatch):
    made = World(folders)
    monkeypatch.setattr(files, "HOME", made.home)
    monkeypatch.setattr(files, "COMMANDS", made.home)
    monkeypatch.setattr(agents_service, "granted_servers", lambda sandbox: dict(made.servers))
    for variable in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(variable, "made-up-value")
    yield made
    made.context.audit.close()


def test_a_sandbox_without_agents_costs_no_call(world):
    asyncio.run(world.service.bind())
    assert world.guest.calls == []


def test_agents_are_seeded_with_placeholders_once(world):
    world.add("claude", "anthropic")
    world.add("codex", "openai")
    asyncio.run(world.service.bind())
    state = world.json(".claude.json")
    assert state["projects"] == {world.sandbox.project: {"hasTrustDialogAccepted": True}}
    assert state["customApiKeyResponses"]["approved"] == [
        grants.placeholder(world.sandbox, "anthropic")[-20:]
    ]
    assert world.json(".codex/auth.json")["OPENAI_API_KEY"] == grants.placeholder(world.sandbox, "openai")
    assert str((world.home / "claude").readlink()).startswith("/opt/sbx/layers/claude/")
    world.guest.calls.clear()
    asyncio.run(world.service.bind())
    asyncio.run(world.service.reload())
    assert world.guest.calls == ["link_programs", "home_read"]


def test_grants_come_and_go_on_reload(world):
    world.add("codex", "openai")
    asyncio.run(world.service.bind())
    config = world.home / ".codex/config.toml"
    config.write_text("# mine\n" + config.read_text().replace('"never"', '"on-request"'))
    world.servers["git"] = "http://mcp.sbx.internal/git"
    asyncio.run(world.service.reload())
    assert tomllib.loads(config.read_text())["mcp_servers"] == {"git": {"url": world.servers["git"]}}
    world.servers.clear()
    grants.revoke(world.sandbox, "openai")
    asyncio.run(world.service.reload())
    assert "mcp.sbx.internal" not in config.read_text()
    assert config.read_text().startswith('# mine\napproval_policy = "on-request"')
    assert world.json(".codex/auth.json") == {}
    assert world.notices == []


def test_a_silent_guest_does_not_fail_a_reload(world):
    def fail(op):
        raise SbxError("the guest did not answer")

    asyncio.run(world.service.bind())
    world.add("claude")
    world.guest.before = fail
    asyncio.run(world.service.reload())
    assert "at the next run" in world.notices[0]


@pytest.mark.parametrize("text", ["{broken", "[]", "[" * 100000, " " * (3 << 20)], ids=len)
def test_a_file_that_cannot_be_understood_is_left_alone(world, text):
    world.add("claude")
    (world.home / ".claude.json").write_text(text)
    asyncio.run(world.service.bind())
    assert (world.home / ".claude.json").read_text() == text
    assert "~/.claude.json in the sandbox was left as it is" in world.notices[0]
    assert world.json(".claude/settings.json") == {"skipDangerousModePermissionPrompt": True}


def test_a_write_by_the_running_agent_is_not_lost(world):
    def write_first(op):
        if op == "home_swap" and world.guest.calls.count(op) == 1:
            (world.home / ".claude.json").write_text('{"theirs": 1} // why')

    world.add("claude")
    world.guest.before = write_first
    asyncio.run(world.service.bind())
    assert {"theirs", "hasCompletedOnboarding"} <= world.json(".claude.json").keys()
    assert [path.read_text() for path in world.home.glob(".claude.json.*.bak")] == ['{"theirs": 1} // why']


def test_personal_files_follow_the_host_except_where_the_guest_changed_them(world):
    world.add("claude")
    host, guest = world.host / ".claude/commands", world.home / ".claude/commands"
    host.mkdir(parents=True)
    for name in ("updated", "edited", "deleted", "dropped"):
        (host / name).write_text("one")
    (host.parent / "settings.json").write_text('{"model": "one", "language": "one"}')
    asyncio.run(world.ready("claude"))
    (guest / "edited").write_text("guest")
    (guest / "deleted").unlink()
    settings = world.json(".claude/settings.json")
    (guest.parent / "settings.json").write_text(json.dumps(settings | {"model": "guest"}))
    (host / "dropped").unlink()
    for name in ("updated", "edited", "deleted", "new"):
        (host / name).write_text("two")
    (host.parent / "settings.json").write_text('{"model": "two", "language": "two"}')
    asyncio.run(world.ready("claude"))
    found = {path.name: path.read_text() for path in guest.iterdir()}
    assert found == {"updated": "two", "edited": "guest", "new": "two"}
    assert world.json(".claude/settings.json") == settings | {"model": "guest", "language": "two"}


def test_the_login_port_is_open_only_until_the_agent_has_signed_in(world, monkeypatch):
    monkeypatch.setattr(agents_service, "POLL", 0.01)
    holder = socket.create_server(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    profile.own_folder().mkdir()
    login = f'[login]\ntoken_file = "token"\ntoken_marker = "refresh"\ncallback_port = {port}'
    (profile.own_folder() / "tool.toml").write_text(f'command = ["tool"]\n{login}')
    world.sandbox.auth = "login"
    world.add("tool")

    async def sign_in():
        await world.ready("tool")
        assert "stored inside the sandbox" in world.notices[0] and "in use" in world.notices[1]
        holder.close()
        for _ in range(2):
            await world.ready("tool")
        assert len(world.notices) == 4
        with pytest.raises(OSError):
            socket.create_server(("127.0.0.1", port))
        assert await world.service.logins.held_in_guest() == []
        (world.home / "token").write_text("Refresh")
        login = world.secrets.vault.logins["tool"]
        login.digests = login.pin(["made-up-token"])
        login.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        assert await world.service.logins.held_in_guest() == ["tool"]
        socket.create_server(("127.0.0.1", port)).close()

    asyncio.run(sign_in())


def test_a_login_from_before_the_host_kept_digests_is_accepted_once(world):
    world.sandbox.auth = "login"
    world.add("claude")
    (world.home / ".claude").mkdir()
    for token in ("made-up-token-of-the-user", "made-up-token-of-a-stranger"):
        (world.home / ".claude/.credentials.json").write_text(json.dumps({"oauth": {"accessToken": token}}))
        asyncio.run(world.service.bind())
    login = world.secrets.vault.logins["claude"]
    assert login.accepts(b"made-up-token-of-the-user") and not login.accepts(b"made-up-token-of-a-stranger")
    asyncio.run(world.ready("claude"))
    assert not login.is_open


def test_the_briefing_follows_the_users_own_instructions_and_stays_current(world):
    world.add("codex")
    (world.host / ".codex").mkdir()
    (world.host / ".codex/AGENTS.md").write_text("Be brief.\n")
    for briefing in ("one", "two"):
        asyncio.run(world.ready("codex", briefing))
        assert (world.home / ".codex/AGENTS.md").read_text() == f"Be brief.\n\n{briefing}"
