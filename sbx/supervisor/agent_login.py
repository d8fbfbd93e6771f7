"""The logins of a sandbox's agents: what the proxy accepts for each, and the time in which one signs in."""

import asyncio
import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping

import msgspec

from sbx.agents import calls, records, settings_file
from sbx.agents.access import Login
from sbx.agents.profile import Profile
from sbx.agents.records import Prepared
from sbx.channel.relay import relay
from sbx.errors import SbxError
from sbx.secrets import guest_logins, shared_logins
from sbx.secrets.guest_logins import GuestLogins
from sbx.secrets.logins import AgentLogin
from sbx.supervisor.agent_home import GuestHome
from sbx.supervisor.secrets import SecretService
from sbx.supervisor.server import answers
from sbx.supervisor.service import Context

POLL = 2.0
_NAMES_A_TOKEN = re.compile("token|key|access|refresh", re.IGNORECASE)


class Logins:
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
            if agent.login and (in_guest or agents[name].key == shared_logins.name_of(name)):
                login = logins[name] = self._logins.get(name) or AgentLogin(name)
                login.issuers = agent.login.issuers
                login.digests = pinned.get(name) if in_guest else None
                login.pin = functools.partial(guest_logins.pin, sandbox, name) if in_guest else None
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
                tokens = []
                found = await home.read(self._profile(name).token_file, *self._profiles[name].files)
                for path, content in found.items():
                    with contextlib.suppress(ValueError, RecursionError):
                        values = settings_file.leaves(settings_file.parse(path, content or b""))
                        tokens += [
                            value
                            for keys, value in values
                            if isinstance(value, str)
                            and len(value) >= 16
                            and _NAMES_A_TOKEN.search(str(keys))
                        ]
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

    @answers(calls.begin_sign_in)
    async def begin(self, name: str, for_host: bool, notice: Callable[[str], None]) -> None:
        port = self._profile(name).callback_port
        self.end()  # or an answer from an issuer of two agents could be taken for the other's
        login = self._logins[name]
        self._context.audit.record("secret", event="sign-in", secret=shared_logins.name_of(name))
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

    @answers(calls.finish_sign_in)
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
            written = json.dumps(
                settings_file.parse(path, (await home.read(path)).get(path) or b""), default=str
            )
            if placeholder in written:
                secret.login.token_file = json.loads(written.replace(placeholder, "{key}"))
                return msgspec.json.encode((secret, tokens))
        raise SbxError(f"{name} signed in, but did not save that in ~/{path}", f"sbx login {name}")

    @answers(calls.list_logins)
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
