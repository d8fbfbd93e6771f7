"""The agents of a sandbox: their commands, variables and settings in the guest, kept current."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sbx.agents import calls, profile, records
from sbx.agents.access import Access, Gateway
from sbx.agents.profile import Profile
from sbx.agents.records import Prepared
from sbx.agents.settings_file import Keys, fill, leaves
from sbx.errors import SbxError
from sbx.mcp.grants import granted_servers
from sbx.secrets import custom_headers, grants
from sbx.state.container import workspace_folder
from sbx.supervisor.agent_home import DesiredSettings, GuestHome
from sbx.supervisor.agent_login import Logins
from sbx.supervisor.secrets import SecretService
from sbx.supervisor.server import answers
from sbx.supervisor.service import Context, Service
from sbx.text import one_line
from sbx.workspace.record import writable_folders

# By path, the content and whether it is executable.
_Files = dict[str, tuple[bytes, bool]]


class AgentService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._profiles: dict[str, Profile] = {}
        self._env: dict[str, str] = {}
        self._programs: dict[str, str] = {}
        self._settings: dict[str, DesiredSettings] = {}
        self._servers: dict[str, str] = {}
        self._applied: object = None
        self._bound = False
        self._writing = asyncio.Lock()
        self.logins = Logins(context)

    def environment(self) -> dict[str, str]:
        return self._env

    async def prepare(self, adopting: bool) -> None:
        self._load()

    async def bind(self) -> None:
        self._load()
        self._bound = True
        await self._apply(GuestHome(self.context.guest, self.context.notice))

    async def reload(self) -> None:
        self._load()
        if self._bound and self._applied != (self._programs, self._settings, self._servers):
            try:
                async with asyncio.timeout(20):
                    await self._apply(GuestHome(self.context.guest, self.context.notice))
            except (SbxError, TimeoutError):
                # A guest that does not answer must not hold up a revocation: its files carry no authority.
                self.context.notice("the agents' settings in the sandbox will be updated at the next run")

    async def release(self) -> None:
        self._bound = False
        self.logins.end()

    def _load(self) -> None:
        agents = records.prepared(self.context.sandbox)
        self._servers = granted_servers(self.context.sandbox) if agents else {}
        self._profiles, self._env, self._programs, self._settings = {}, {}, {}, {}
        for name, prepared in agents.items():
            self._programs |= {program: f"{name}/{path}" for program, path in prepared.programs.items()}
            try:
                self._profiles[name] = profile.load(name)
            except SbxError as error:
                self.context.notice(f"{name} is not set up in this sandbox: {error.message}")
            else:
                self._add(name, self._profiles[name], prepared)
        self.logins.load(self._profiles, agents)

    def _add(self, name: str, agent: Profile, prepared: Prepared) -> None:
        sandbox = self.context.sandbox
        place = {"workspace": workspace_folder(sandbox)}
        parts: list[tuple[Profile | Access | Gateway, dict[str, str]]] = [(agent, place)]
        if agent.login and records.signs_in(sandbox, prepared):
            parts.append((agent.login, place))
        elif agent.login and (shared := self._shared_login(prepared)):
            parts.append((agent.login, place))
            desired = self._settings.setdefault(agent.login.token_file, DesiredSettings())
            desired.values.update(shared)
            desired.forced.update(shared)
        elif prepared.key in agent.keys and (key := grants.placeholder(sandbox, prepared.key)):
            access, fields = agent.keys[prepared.key], place | {"key": key, "key_end": key[-20:]}
            parts.append((access, fields))
            self._env |= access.switched_on(prepared.settings) or dict.fromkeys(access.switches[:1], "1")
            if prepared.url and access.gateway:
                parts.append((access.gateway, fields | {"url": prepared.url}))
        self._env |= prepared.settings
        # Every file is visited, so that a key's settings are removed when the key is.
        for access in agent.keys.values():
            for path in (*access.files, *(access.gateway.files if access.gateway else ())):
                self._settings.setdefault(path, DesiredSettings())
        if agent.login and agent.login.shared:
            self._settings.setdefault(agent.login.token_file, DesiredSettings())
        for part, fields in parts:
            self._env |= fill(part.env, fields)
            for path, table in part.files.items():
                self._settings.setdefault(path, DesiredSettings()).values.update(leaves(fill(table, fields)))
        if variable := agent.provider.headers:
            held = grants.placeholder(sandbox, custom_headers.name_of(name))
            lines = [self._env.get(variable), *prepared.headers, held and f"{custom_headers.HEADER}: {held}"]
            self._env |= {variable: "\n".join(filter(None, lines))} if any(lines) else {}
        if agent.mcp:
            tables = self._settings.setdefault(agent.mcp.file, DesiredSettings()).server_tables
            tables[tuple(agent.mcp.table.split("."))] = agent.mcp.entry

    def _shared_login(self, prepared: Prepared) -> dict[Keys, Any]:
        """What the agent's token file should hold."""
        grant = self.context.service(SecretService).vault.grants.get(prepared.key or "")
        login = grant and grant.secret.login
        return dict(leaves(fill(login.token_file, {"key": grant.placeholder}))) if grant and login else {}

    async def _apply(self, home: GuestHome) -> None:
        async with self._writing:
            await self.logins.adopt(home)
            state = programs, settings, servers = self._programs, self._settings, self._servers
            if programs:
                await self.context.guest.call("link_programs", programs=programs)
            await home.merge_settings("seeded", settings, servers, insist=True)
            self._applied = state

    @answers(calls.prepare_agent)
    async def prepare_agent(
        self, name: str, personal: str | None, briefing: str, notice: Callable[[str], None]
    ) -> list[str]:
        self._load()
        home = GuestHome(self.context.guest, notice)
        agent = self._profiles.get(name)
        await self._apply(home)
        await self.logins.before_run(name, notice)
        if not agent:
            return []
        if not (agent.personal and personal):
            if agent.instructions:
                async with self._writing:
                    await home.mirror(f"{name}.files", _with_briefing({}, agent, briefing))
            return []
        from sbx.agents.personal import PersonalFiles

        folder = Path(personal)
        found = await asyncio.to_thread(PersonalFiles, agent.personal, folder, writable_folders())
        async with self._writing:
            await home.mirror(f"{name}.files", _with_briefing(found.files, agent, briefing))
            paths = [f"{agent.personal.folder}/{each}" for each in agent.personal.settings]
            settings = {path: DesiredSettings(found.settings.get(path, {})) for path in paths}
            await home.merge_settings(f"{name}.settings", settings, {}, insist=False)
        return [one_line(each) for each in found.left_out[:100]]


def _with_briefing(files: _Files, agent: Profile, briefing: str) -> _Files:
    if not (agent.instructions and briefing):
        return files
    path = next((each for each in agent.instructions if each in files), agent.instructions[-1])
    own = files[path][0].rstrip() + b"\n\n" if path in files else b""
    return files | {path: (own + briefing.encode(), False)}
