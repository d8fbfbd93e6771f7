"""The agents of a sandbox: their commands, variables and settings in the guest, kept current."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from sbx.agents import profile, records
from sbx.agents.profile import Access, Gateway, Login, Profile
from sbx.agents.records import Prepared
from sbx.agents.settings_file import fill, leaves
from sbx.control.messages import PrepareAgent
from sbx.errors import SbxError
from sbx.mcp.grants import granted_servers
from sbx.secrets import grants
from sbx.state.container import workspace_folder
from sbx.supervisor import agent_login
from sbx.supervisor.agent_home import DesiredSettings, GuestHome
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
        self._callbacks: dict[int, tuple[asyncio.Server, asyncio.Task[None]]] = {}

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
        for port in list(self._callbacks):
            self._close_callback(port)

    def _close_callback(self, port: int) -> None:
        if port in self._callbacks:
            server, closer = self._callbacks.pop(port)
            server.close()
            closer.cancel()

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
                self._add(self._profiles[name], prepared)

    def _add(self, agent: Profile, prepared: Prepared) -> None:
        sandbox = self.context.sandbox
        place = {"workspace": workspace_folder(sandbox)}
        parts: list[tuple[Profile | Access | Gateway, dict[str, str]]] = [(agent, place)]
        if login := self._login(agent):
            parts.append((login, place))
        elif prepared.key in agent.keys and (key := grants.placeholder(sandbox, prepared.key)):
            access, fields = agent.keys[prepared.key], place | {"key": key, "key_end": key[-20:]}
            parts.append((access, fields))
            if prepared.url and access.gateway:
                parts.append((access.gateway, fields | {"url": prepared.url}))
        self._env |= prepared.settings
        # Every file is visited, so that a key's settings are removed when the key is.
        for access in agent.keys.values():
            for path in (*access.files, *(access.gateway.files if access.gateway else ())):
                self._settings.setdefault(path, DesiredSettings())
        for part, fields in parts:
            self._env |= fill(part.env, fields)
            for path, table in part.files.items():
                self._settings.setdefault(path, DesiredSettings()).values.update(leaves(fill(table, fields)))
        if agent.mcp:
            tables = self._settings.setdefault(agent.mcp.file, DesiredSettings()).server_tables
            tables[tuple(agent.mcp.table.split("."))] = agent.mcp.entry

    def _login(self, agent: Profile) -> Login | None:
        return agent.login if self.context.sandbox.auth == "login" else None

    async def _apply(self, home: GuestHome) -> None:
        async with self._writing:
            state = programs, settings, servers = self._programs, self._settings, self._servers
            if programs:
                await self.context.guest.call("link_programs", programs=programs)
            await home.merge_settings("seeded", settings, servers, insist=True)
            self._applied = state

    async def prepare_agent(self, request: PrepareAgent, notice: Callable[[str], None]) -> list[str]:
        """Before each run of an agent. Returns which of the user's files were left out, and why."""
        self._load()
        name, home = request.agent, GuestHome(self.context.guest, notice)
        agent = self._profiles.get(name)
        await self._apply(home)
        if (
            agent
            and (login := self._login(agent))
            and not await agent_login.signed_in(self.context.guest, login)
        ):
            notice(f"{name} will sign in by itself, and its token will be stored inside the sandbox.")
            if login.hint:
                notice(login.hint)
            if login.callback_port:
                await self._open_callback(name, login, login.callback_port, notice)
        if not agent:
            return []
        if not (agent.personal and request.personal):
            if agent.instructions:
                async with self._writing:
                    await home.mirror(f"{name}.files", _with_briefing({}, agent, request.briefing))
            return []
        from sbx.agents.personal import PersonalFiles

        folder = Path(request.personal)
        found = await asyncio.to_thread(PersonalFiles, agent.personal, folder, writable_folders())
        async with self._writing:
            await home.mirror(f"{name}.files", _with_briefing(found.files, agent, request.briefing))
            paths = [f"{agent.personal.folder}/{each}" for each in agent.personal.settings]
            settings = {path: DesiredSettings(found.settings.get(path, {})) for path in paths}
            await home.merge_settings(f"{name}.settings", settings, {}, insist=False)
        return [one_line(each) for each in found.left_out[:100]]

    async def _open_callback(self, name: str, login: Login, port: int, notice: Callable[[str], None]) -> None:
        self._close_callback(port)
        self.context.audit.record("login-callback", agent=name, port=port)
        try:
            server = await agent_login.listen(self.context.guest, port)
        except OSError:
            notice(f"Port {port} is in use on this host, so the browser cannot reach the sandbox there.")
            return
        closer = self.context.spawn(agent_login.close_after_login(server, self.context.guest, login))
        self._callbacks[port] = server, closer

    async def logins(self) -> list[str]:
        return [
            name
            for name, agent in self._profiles.items()
            if agent.login and await agent_login.signed_in(self.context.guest, agent.login)
        ]


def _with_briefing(files: _Files, agent: Profile, briefing: str) -> _Files:
    if not (agent.instructions and briefing):
        return files
    path = next((each for each in agent.instructions if each in files), agent.instructions[-1])
    own = files[path][0].rstrip() + b"\n\n" if path in files else b""
    return files | {path: (own + briefing.encode(), False)}
