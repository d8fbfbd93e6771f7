"""The agents of a sandbox: their commands, variables, settings and logins in the guest, kept current."""

import asyncio
import base64
import contextlib
import copy
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from sbx.agents import profile, records, settings_file
from sbx.agents.profile import Access, Gateway, Login, Profile
from sbx.agents.records import Prepared
from sbx.agents.settings_file import Keys, Table, fill, leaves
from sbx.base.errors import SbxError
from sbx.base.text import one_line
from sbx.channel.mux import relay
from sbx.mcp.grants import granted_servers
from sbx.sandbox.server import answers
from sbx.sandbox.setup import workspace_folder
from sbx.secrets import bindings, grants
from sbx.secrets.logins import AgentLogin, GuestLogins, pin_guest_login, shared_name
from sbx.secrets.service import SecretService
from sbx.vm.service import Context, Guest, Service
from sbx.workspace.record import writable_folders

T = TypeVar("T")

# What sbx wrote is listed in the guest, so that restoring a snapshot restores the list too.
_MANIFESTS = ".local/state/sbx"
_BATCH = 2 << 20
_ATTEMPTS = 3
_TIMEOUT = 60
POLL = 2.0
_NAMES_A_TOKEN = re.compile("token|key|access|refresh", re.IGNORECASE)

# By path, the content and whether it is executable.
_Files = dict[str, tuple[bytes, bool]]


class DesiredSettings(msgspec.Struct):
    """What one settings file should hold."""

    values: dict[Keys, Any] = {}
    # Those that replace what is there.
    forced: set[Keys] = set()
    # By the table that lists MCP servers, the form of an entry.
    server_tables: dict[Keys, Table] = {}


class _Manifest(msgspec.Struct, Generic[T]):
    format: int = 1
    files: dict[str, T] = {}


def _sha(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()


def _change(path: str, was: str | None, data: bytes | None, mode: int = 0o600) -> dict[str, Any]:
    encoded = None if data is None else base64.b64encode(data).decode()
    return {"path": path, "was": was, "base64": encoded, "mode": mode}


def _parse_manifest(data: bytes | None, kind: type[_Manifest[T]]) -> _Manifest[T]:
    try:
        return msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return _Manifest()


class GuestHome:
    """Keeps files in the guest's home folder current, without undoing what was changed there."""

    def __init__(self, guest: Guest, notice: Callable[[str], None]) -> None:
        self._guest = guest
        self._notice = notice

    async def read(self, *paths: str) -> dict[str, bytes | None]:
        return await self._guest.ask(dict[str, bytes | None], "home_read", paths=paths, timeout=_TIMEOUT)

    async def _swap(self, changes: list[dict[str, Any]]) -> set[str]:
        batches: list[list[dict[str, Any]]] = []
        size = _BATCH
        for change in changes:
            weight = len(change["base64"] or "") + 6 * len(change["path"]) + 200
            if size + weight > _BATCH:
                batches.append([])
                size = 0
            batches[-1].append(change)
            size += weight
        done: set[str] = set()
        for batch in batches:
            done |= await self._guest.ask(set[str], "home_swap", changes=batch, timeout=_TIMEOUT)
        return done

    async def _save_manifest(self, path: str, before: bytes | None, manifest: msgspec.Struct) -> None:
        if (after := msgspec.json.encode(manifest)) != before:
            await self._swap([_change(path, _sha(before), after)])

    async def merge_settings(
        self, owner: str, wanted: Mapping[str, DesiredSettings], servers: Mapping[str, str], *, insist: bool
    ) -> None:
        """Merge settings into their files. One that cannot be understood is reported and left as it is."""
        manifest_path, pending = f"{_MANIFESTS}/{owner}.json", list(wanted)
        # An agent that is running may write its file between our reading and our writing.
        for _ in range(_ATTEMPTS):
            if not pending:
                return
            found = await self.read(manifest_path, *pending)
            manifest = _parse_manifest(found.get(manifest_path), _Manifest[dict[str, str]])
            changes, written = [], {}
            for path in pending:
                try:
                    if path not in found:
                        raise ValueError("it is too large, or not a plain file")
                    earlier = manifest.files.get(path, {}) if found[path] else {}
                    made, written[path] = await asyncio.to_thread(
                        _merged, path, found[path], wanted[path], earlier, servers, insist
                    )
                    changes += made
                except (ValueError, RecursionError) as error:
                    self._notice(f"~/{path} in the sandbox was left as it is: {one_line(str(error), 200)}")
            done = await self._swap(changes)
            pending = [each["path"] for each in changes if each["path"] in written.keys() - done]
            manifest.files |= {path: entries for path, entries in written.items() if path not in pending}
            await self._save_manifest(manifest_path, found.get(manifest_path), manifest)
        for path in pending:
            self._notice(f"~/{path} in the sandbox could not be written")

    async def mirror(self, owner: str, files: _Files) -> None:
        """Add, update and remove copies, except those that were edited or deleted in the guest."""
        manifest_path = f"{_MANIFESTS}/{owner}.json"
        before = (await self.read(manifest_path)).get(manifest_path)
        manifest = _parse_manifest(before, _Manifest[str])
        digests = {path: hashlib.sha256(data).hexdigest() for path, (data, _) in files.items()}
        changes = [
            _change(path, manifest.files.get(path), data, 0o755 if executable else 0o644)
            for path, (data, executable) in files.items()
            if manifest.files.get(path) != digests[path]
        ]
        changes += [_change(path, was, None) for path, was in manifest.files.items() if path not in files]
        done = await self._swap(changes)
        kept = {path: was for path, was in manifest.files.items() if path in files}
        manifest.files = kept | {path: digest for path, digest in digests.items() if path in done}
        if before or manifest.files:
            await self._save_manifest(manifest_path, before, manifest)


def _merged(
    path: str,
    before: bytes | None,
    wanted: DesiredSettings,
    manifest: Mapping[str, str],
    servers: Mapping[str, str],
    insist: bool,
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    table = settings_file.parse(path, before or b"")
    unchanged = settings_file.digest(table)
    written = settings_file.offer(table, copy.deepcopy(wanted.values), manifest, insist, wanted.forced)
    for keys, template in wanted.server_tables.items():
        settings_file.list_servers(table, keys, template, servers)
    if settings_file.digest(table) == unchanged:
        return [], written
    after = settings_file.render(path, before or b"", table)
    if len(after) > 2560 * 1024:
        raise ValueError("it is too large")
    changes = [_change(path, _sha(before), after)]
    if before and settings_file.loses_comments(path, before):
        changes.insert(0, _change(f"{path}.{(_sha(before) or '')[:8]}.bak", None, before))
    return changes, written


def _tokens_in(path: str, data: bytes) -> Iterator[str]:
    with contextlib.suppress(ValueError, RecursionError):
        for keys, value in leaves(settings_file.parse(path, data)):
            if isinstance(value, str) and len(value) >= 16 and _NAMES_A_TOKEN.search(str(keys)):
                yield value


class Logins:
    """What the proxy accepts as each agent's login, and the time in which one may sign in."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._logins: dict[str, AgentLogin] = {}
        self._profiles: dict[str, Profile] = {}
        self._callback: tuple[asyncio.Server, asyncio.Task[None]] | None = None

    def load(self, profiles: Mapping[str, Profile], agents: Mapping[str, Prepared]) -> None:
        sandbox, logins = self._context.sandbox, {}
        pinned = GuestLogins.of(sandbox).digests if agents else {}
        for name, agent in profiles.items():
            in_guest = records.signs_in(sandbox, agents[name])
            if agent.login and (in_guest or agents[name].key == shared_name(name)):
                login = logins[name] = self._logins.get(name) or AgentLogin(name)
                login.issuers = agent.login.issuers
                login.digests = pinned.get(name) if in_guest else None
                login.pin = functools.partial(pin_guest_login, sandbox, name) if in_guest else None
                if not in_guest:
                    login.close()
        self._logins, self._profiles = logins, dict(profiles)
        secrets = self._context.service(SecretService)
        secrets.vault.logins = logins
        secrets.on_change(())

    def _profile(self, name: str) -> Login:
        if name in self._logins and (login := self._profiles[name].login):
            return login
        raise SbxError(f"{name} does not sign in by itself in this sandbox", f"sbx login {name}")

    async def adopt(self, home: GuestHome) -> None:
        """Accept, once, the tokens of a login that is older than the host's digests."""
        for name, login in self._logins.items():
            if login.pin and login.digests is None:
                found = await home.read(self._profile(name).token_file, *self._profiles[name].files)
                tokens = [token for path, data in found.items() for token in _tokens_in(path, data or b"")]
                login.digests = await asyncio.to_thread(login.pin, tokens)

    async def before_run(self, name: str, notice: Callable[[str], None]) -> None:
        """An agent that once signed in gets no second chance unasked: it could bring a stranger's account."""
        login = self._logins.get(name)
        if not (login and login.pin):
            return
        if not login.digests and self._context.sandbox.auth == "login":
            notice(f"{name} will sign in by itself, and its token will be stored inside the sandbox.")
            if hint := self._profile(name).hint:
                notice(hint)
            await self.begin(name, False, notice)
        elif login.digests and not await self._holds_token(name):
            notice(f"{name} is signed out. `sbx login {name}` signs it in again.")

    @answers(records.begin_sign_in)
    async def begin(self, name: str, for_host: bool, notice: Callable[[str], None]) -> None:
        port = self._profile(name).callback_port
        self.end()  # or an answer from an issuer of two agents could be taken for the other's
        login = self._logins[name]
        self._context.audit.record("secret", event="sign-in", secret=shared_name(name))
        login.for_host = for_host
        login.open()
        if port:
            await self._open_callback(login, port, notice)

    def end(self) -> None:
        for login in self._logins.values():
            login.close()
        if self._callback:
            (server, closer), self._callback = self._callback, None
            server.close()
            closer.cancel()

    @answers(records.finish_sign_in)
    async def finish(self, name: str, notice: Callable[[str], None]) -> bytes | None:
        home = GuestHome(self._context.guest, notice)
        path, login = self._profile(name).token_file, self._logins[name]
        was_open = login.is_open
        self.end()
        if not login.for_host:
            return None if was_open or not login.digests else b""
        if not login.captured:
            return None
        secret, tokens = login.captured
        assert secret.login
        placeholder = self._context.service(SecretService).vault.grants[secret.name].placeholder
        with contextlib.suppress(ValueError, RecursionError):
            content = (await home.read(path)).get(path) or b""
            written = json.dumps(settings_file.parse(path, content), default=str)
            if placeholder in written:
                secret.login.token_file = json.loads(written.replace(placeholder, "{key}"))
                return msgspec.json.encode((secret, tokens))
        raise SbxError(f"{name} signed in, but did not save that in ~/{path}", f"sbx login {name}")

    @answers(records.list_logins)
    async def held_in_guest(self) -> list[str]:
        return [name for name, each in self._logins.items() if each.digests and await self._holds_token(name)]

    async def _holds_token(self, name: str) -> bool:
        login = self._profile(name)
        return await self._context.guest.ask(
            bool, "home_holds", path=login.token_file, text=login.token_marker
        )

    async def _open_callback(self, login: AgentLogin, port: int, notice: Callable[[str], None]) -> None:
        """Lets the host's browser finish the sign-in. The port is fixed by the provider."""
        guest = self._context.guest

        async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(SbxError):
                await relay(await guest.dial(port), reader, writer)

        async def close_afterwards() -> None:
            # The same agent on the host, or in another sandbox, needs the port too.
            with contextlib.closing(server):
                while login.is_open:
                    await asyncio.sleep(POLL)
                await asyncio.sleep(5 * POLL)  # the browser is sent on to a closing page

        self._context.audit.record("login-callback", agent=login.agent, port=port)
        try:
            server = await asyncio.start_server(forward, "127.0.0.1", port)
        except OSError:
            notice(f"Port {port} is in use on this host, so the browser cannot reach the sandbox there.")
            return
        self._callback = server, self._context.spawn(close_afterwards())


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
            held = grants.placeholder(sandbox, bindings.headers_name(name))
            lines = [self._env.get(variable), *prepared.headers, held and f"{bindings.CUSTOM_HEADER}: {held}"]
            if any(lines):
                self._env[variable] = "\n".join(filter(None, lines))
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

    @answers(records.prepare_agent)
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

        found = await asyncio.to_thread(PersonalFiles, agent.personal, Path(personal), writable_folders())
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
