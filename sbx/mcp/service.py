"""The supervisor's side of MCP: the gateway, and what jailed servers get of a synced project.

The SDK is loaded when the guest first connects.
"""

import asyncio
import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

from msgspec.structs import replace

from sbx.audit.actions import Action, Ledger
from sbx.base import paths
from sbx.base.errors import SbxError, disk_full
from sbx.base.namespaces import helper
from sbx.channel.mux import Stream
from sbx.mcp import reach
from sbx.mcp.grants import HOST, Amendment, McpGrant, McpGrants, load_grants
from sbx.mcp.launch import Launch, launch_inputs, prepare_launch, surroundings
from sbx.mcp.reach import jail_of
from sbx.mcp.servers import ServerConfig, Servers, load_servers, servers_path, upgrade_notice
from sbx.policy.service import PolicyService
from sbx.sandbox.record import SandboxRecord
from sbx.secrets import grants as secret_grants
from sbx.secrets import store as secrets
from sbx.secrets.scrub import Scrubber
from sbx.tree import nofollow, versions
from sbx.vm.host import free_space
from sbx.vm.service import Context, Service
from sbx.workspace.mount.service import GuardService
from sbx.workspace.record import JailGuardState, Workspace
from sbx.workspace.sync.service import SyncService

if TYPE_CHECKING:
    from sbx.mcp.gateway import Gateway

SHIM = "/usr/local/bin/sbx-mcp"
_COPY = "copy-for-servers"
_NOT_SYNCED = "is not called while the project is not synced; `sbx inspect` says why"
_MASK_TIMEOUT = 60
# What git needs to show a repository. Its other files can hold a remote's token, or git-crypt's key. A lock
# is renamed when git is done, and would take its mask along.
_NEEDED_BY_GIT = re.compile(
    r"(?!FETCH_|ORIG_)\w*HEAD|index|sharedindex\..*|objects|refs|packed-refs|shallow|commondir|gitdir|info|.*\.lock"
)


class ProjectCopy:
    """What jailed servers get in place of a synced project. It holds only bytes that were synced.

    Masks over the real folder would not do: a file that an editor saves by renaming comes out from under its
    mask, and a new one has none, until the next request.
    """

    def __init__(self, sandbox: SandboxRecord, sync: SyncService, reserve: int) -> None:
        """`reserve` bytes stay free."""
        self.folder = (sandbox.folder / _COPY).resolve()
        self._project, self._sync, self._reserve = sandbox.project, sync, reserve
        self._held: dict[str, str] = {}
        self._lock = asyncio.Lock()
        self._is_new = True

    async def update(self) -> None:
        # A request that is cancelled must not free the lock while the thread still writes.
        await asyncio.shield(self._update())

    async def _update(self) -> None:
        async with self._lock:
            if (wanted := await self._sync.ask(lambda session: session.synced_versions())) is None:
                raise SbxError(_NOT_SYNCED)
            try:
                await asyncio.to_thread(self._follow, wanted)
            except OSError as error:
                raise SbxError(
                    f"is not called, since the project cannot be copied: {error.strerror}"
                ) from None

    def _follow(self, wanted: Mapping[str, str]) -> None:
        if self._is_new:
            shutil.rmtree(self.folder, ignore_errors=True)  # what a killed supervisor left
            self.folder.mkdir()
            self._is_new = False
        outdated = [path for path, held in self._held.items() if not _fits(held, wanted.get(path))]
        for path in sorted(outdated, reverse=True):
            self._remove(path)
        for path in sorted(path for path, version in wanted.items() if self._held.get(path) != version):
            # It has changed since it was listed, and the next request gets it.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError, _ChangedError):
                self._put(path, wanted[path])
                self._held[path] = wanted[path]

    def _remove(self, path: str) -> None:
        folder, name = os.path.split(f"{self.folder}/{path}")
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), nofollow.folder(folder) as parent:
            if versions.is_folder(self._held[path]):
                shutil.rmtree(name, dir_fd=parent)
            else:
                os.unlink(name, dir_fd=parent)
        del self._held[path]

    def _put(self, path: str, version: str) -> None:
        folder, name = os.path.split(path)
        with (
            nofollow.folder(f"{self._project}/{folder}") as source,
            nofollow.folder(f"{self.folder}/{folder}", making=True) as target,
        ):
            found = os.lstat(name, dir_fd=source)
            if versions.is_folder(version):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=target)
            elif stat.S_ISLNK(found.st_mode):
                leads_to = os.readlink(name, dir_fd=source)
                _require_unchanged(versions.of("link", [os.fsencode(leads_to)]) == version)
                nofollow.put_link(target, name, leads_to)
            else:
                _require_unchanged(stat.S_ISREG(found.st_mode) and versions.is_file(version))
                if found.st_size > versions.CHUNK and free_space(self.folder) < found.st_size + self._reserve:
                    raise disk_full(": MCP servers get a copy of the project")
                with (
                    nofollow.open_in(source, name) as file,
                    nofollow.replacing(target, name, versions.mode_of(version)) as copy,
                ):
                    chunks = iter(lambda: file.read(versions.CHUNK), b"")
                    _require_unchanged(versions.of(version[:3], chunks, copy) == version)
                os.utime(name, ns=(found.st_atime_ns, found.st_mtime_ns), dir_fd=target)


class _ChangedError(Exception):
    pass


def _require_unchanged(is_same: bool) -> None:
    if not is_same:
        raise _ChangedError


def _fits(held: str, wanted: str | None) -> bool:
    """Whether the new version can take the old one's place in one step."""
    return wanted is not None and versions.is_folder(held) == versions.is_folder(wanted)


def _paths_to_mask(server: ServerConfig, unsynced: Iterable[str], git_dir: str | None) -> list[str]:
    """Only a server for git gets a part of git's folders. `git_dir` is one outside the project."""
    is_for_git = reach.is_for_git(server)
    found: list[str] = []
    for path in unsynced:
        if path.endswith("/.git") and not os.path.isdir(path):  # it only says where git's folder is
            continue
        # The jail has `git_dir` as a folder of its own, which cannot be masked as a whole.
        if path == git_dir or (is_for_git and path.endswith("/.git")):
            found += _private_in(path, _NEEDED_BY_GIT if is_for_git else None)
        else:
            found.append(path)
    return found


def _private_in(folder: str, needed: re.Pattern[str] | None) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        is_git_dir = os.path.lexists(f"{folder}/HEAD")
        for each in entries:
            leads_on = each.name in ("modules", "worktrees") or not is_git_dir
            if needed and leads_on and each.is_dir(follow_symlinks=False):
                yield from _private_in(each.path, needed)
            elif not (needed and needed.fullmatch(each.name)):
                yield each.path


class JailMasks:
    """Hides what a sync keeps from the guest from a server that the user gave the real project, read-only.

    Such files come and go while the user works, and a restart would cost the server its state. So the masks
    are added to the running jail, before each request.
    """

    def __init__(self, launch: Launch, unsynced: Callable[[], Awaitable[Sequence[str] | None]]) -> None:
        self._launch, self._unsynced = launch, unsynced
        # What lay at each path when it was masked. A file that is replaced loses its mask.
        self._masked: dict[str, tuple[int, int]] = {}
        self._lock = asyncio.Lock()

    async def update(self) -> None:
        async with self._lock:
            if (paths := await self._unsynced()) is None:
                raise SbxError(_NOT_SYNCED)
            await asyncio.to_thread(self._mask, paths)

    def _mask(self, paths: Sequence[str]) -> None:
        jail = self._launch.jail
        assert jail
        found: dict[str, tuple[int, int]] = {}
        wanted: dict[str, list[str]] = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.lstat(path)
                found[path] = status.st_ino, status.st_ctime_ns
                if self._masked.get(path) != found[path] and (top := jail.read_only_folder_of(path)):
                    wanted.setdefault(top, []).append(path[len(top) + 1 :])
        if wanted:
            try:
                job = json.dumps([[top, os.stat(top).st_ino, inner] for top, inner in wanted.items()])
                command = helper("sbx.workspace.mount.mounter", self._launch.jail_pid(), "hide")
                subprocess.run(
                    command, input=job.encode(), capture_output=True, check=True, timeout=_MASK_TIMEOUT
                )
            except (OSError, ValueError, subprocess.SubprocessError):
                raise SbxError(
                    "is not called, since the project's ignored files cannot be hidden from it; "
                    "restart the sandbox"
                ) from None
        self._masked = found


def _import_gateway() -> "type[Gateway]":
    from sbx.mcp.gateway import Gateway

    return Gateway


class McpService(Service):
    """Also the `GatewayHost`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.scrubber = Scrubber()
        self._granted: dict[str, tuple[ServerConfig, McpGrant]] = {}
        self._gateway: Gateway | None = None
        self._launch_inputs: dict[str, object] = {}
        self._scrubbed: set[tuple[str, float]] = set()
        self._has_shim = False
        self._copy: ProjectCopy | None = None

    async def prepare(self, adopting: bool) -> None:
        self._granted = self._load()
        narrowed = Servers.load_or_new(servers_path()).narrowed if self._granted else []
        if names := [name for name in narrowed if name in self._granted]:
            self.context.notice(upgrade_notice(names))

    async def bind(self) -> None:
        self._has_shim = False
        await self._install_shim()

    async def reload(self) -> None:
        self._granted = {}  # fail closed if the files cannot be read
        try:
            self._granted = self._load()
        finally:
            if self._gateway:
                await self._gateway.update(self._granted)
        if self._gateway:
            await self._add_secrets_to_scrubber()
        for backend in self._gateway.backends() if self._gateway else ():
            now = await asyncio.to_thread(launch_inputs, backend.server, self.context.sandbox)
            if self._launch_inputs.get(backend.server.id, now) != now:
                backend.restart("was restarted, because its secrets or the shared folders changed")
        # A guest that is paused or hostile must not hold up a change of grants.
        if not self._has_shim and hasattr(self.context, "guest"):
            with contextlib.suppress(SbxError):
                await self._install_shim(timeout=5)

    async def release(self) -> None:
        gateway, self._gateway = self._gateway, None
        if gateway:
            await gateway.close()
        self._copy = None
        await asyncio.to_thread(shutil.rmtree, self.context.sandbox.folder / _COPY, ignore_errors=True)

    def _load(self) -> dict[str, tuple[ServerConfig, McpGrant]]:
        grants = load_grants(self.context.sandbox)
        servers = load_servers() if grants else {}
        return {
            name: (servers[name], grant)
            for name, grant in grants.items()
            if name in servers and servers[name].id == grant.server
        }

    async def _install_shim(self, timeout: float = 120) -> None:
        if load_grants(self.context.sandbox):  # also those that a client serves
            text = (paths.PACKAGE / "guest" / "mcp.py").read_text()
            files = [{"path": SHIM, "text": text, "mode": 0o755}]
            await self.context.guest.call("write_files", files=files, timeout=timeout)
            self._has_shim = True

    def claims(self, host: str, port: int) -> bool:
        return port == 80 and host.lower().removesuffix(".") == HOST

    async def connect(self, stream: Stream, host: str, port: int) -> None:
        make_gateway = await asyncio.to_thread(_import_gateway)
        if not stream.closed.is_set():
            self._gateway = self._gateway or make_gateway(self, self._granted)
            await self._gateway.serve(stream)

    async def send(self, action: Action, body: IO[bytes], on_send: Callable[[], None]) -> tuple[bool, str]:
        make_gateway = await asyncio.to_thread(_import_gateway)
        self._gateway = self._gateway or make_gateway(self, self._granted)
        return await self._gateway.send(action.request["server"], json.load(body), on_send)

    def propose(self, server: str, params: dict[str, Any], summary: str) -> str:
        body = json.dumps(params).encode()
        digest = hashlib.sha256(body).hexdigest()
        action = Action(
            kind="mcp", request={"server": server}, body_digest=digest, size=len(body), summary=summary
        )
        return Ledger(self.context.sandbox).propose(action, io.BytesIO(body))

    def on_event(self, event: str, details: dict[str, Any]) -> None:
        if event == "covers-changed" and self._gateway:
            for backend in self._gateway.backends():
                if backend.jailed:
                    backend.restart("was restarted, because other files are now hidden or protected")

    def busy(self) -> bool:
        return self._gateway is not None and self._gateway.busy

    @property
    def read_from(self) -> tuple[str, ...]:
        return self.context.service(PolicyService).sensitive

    def mark_read(self, server: str) -> None:
        self.context.service(PolicyService).mark_sensitive(server)

    def record(self, kind: str, /, **fields: Any) -> int:
        return self.context.audit.record(kind, **fields)

    async def objection(
        self, summary: str, action: dict[str, Any], always: Callable[[], None] | None
    ) -> str | None:
        answer = await self.context.service(PolicyService).approvals.ask("mcp", summary, action, always)
        return None if answer.approved else answer.reason

    def approve_always(self, server: str, tool: str) -> None:
        with McpGrants.editing(self.context.sandbox) as stored:
            if server not in load_grants(self.context.sandbox):
                raise SbxError(f'MCP server "{server}" is no longer granted', f"sbx mcp grant {server}")
            own = stored.grants.get(server) or stored.amendments.setdefault(server, Amendment())
            own.approved.append(tool)
        self.record("grant", of="mcp", event="approved", server=server, tools=[tool])
        if server in self._granted:
            self._granted[server][1].approved.append(tool)

    async def launch(self, server: ServerConfig) -> Launch:
        self._launch_inputs[server.id] = await asyncio.to_thread(launch_inputs, server, self.context.sandbox)
        await self._add_secrets_to_scrubber()
        sandbox, settings = self.context.sandbox, self.context.settings
        if not (sandbox.workspace == "sync" and server.command and server.jailed) or sandbox.host:
            return await asyncio.to_thread(prepare_launch, server, sandbox, settings)
        sync = self.context.service(SyncService)
        if not server.folders:
            copy = self._copy = self._copy or ProjectCopy(sandbox, sync, settings.limits.host_reserve)
            await copy.update()
            made = await asyncio.to_thread(prepare_launch, server, sandbox, settings, copy=copy.folder)
            made.before_request = copy.update
            return made
        git_dir = Workspace.of(sandbox).common_dir

        async def unsynced() -> list[str] | None:
            found = await sync.ask(lambda session: session.unsynced_paths())
            return None if found is None else _paths_to_mask(server, found, git_dir)

        made = await asyncio.to_thread(prepare_launch, server, sandbox, settings, await unsynced() or ())
        if made.jail and any(each.read_only for each in made.jail.folders_for(sandbox.project)):
            made.before_request = JailMasks(made, unsynced).update
        return made

    async def _add_secrets_to_scrubber(self) -> None:
        """A server that reads files could find a secret that the guest may use but not see."""
        for grant in secret_grants.granted(self.context.sandbox):
            version = (grant.secret.name, grant.secret.updated)
            if grant.from_env:
                self.scrubber.add(os.environ.get(grant.from_env, "").strip())
            elif version not in self._scrubbed:
                with contextlib.suppress(SbxError):
                    self.scrubber.add(await asyncio.to_thread(secrets.read, grant.secret))
                    self._scrubbed.add(version)


class JailGuardService(GuardService):
    """A jailed server that writes to a synced project bypasses the sync's rules, so it needs a mount's guard.

    The guard cannot tell the user's new git settings from planted ones, so one that only reads gets none.
    """

    FAILURE = "the project can no longer be guarded from its MCP servers"

    def _is_needed(self) -> bool:
        sandbox = self.context.sandbox
        if sandbox.workspace != "sync":
            return False
        granted = load_grants(sandbox)
        servers = [each for name, each in load_servers().items() if name in granted] if granted else []
        jails = filter(None, (jail_of(each, surroundings(sandbox)) for each in servers))
        writes = any(not folder.read_only for jail in jails for folder in jail.folders_for(sandbox.project))
        return writes or JailGuardState.of(sandbox).armed

    async def prepare(self, adopting: bool) -> None:
        await self.reload()

    async def reload(self) -> None:
        if self._guard or not self._is_needed():
            return
        from sbx.workspace.mount.guard import ShareGuard

        context, loop = self.context, asyncio.get_running_loop()
        as_mounted = replace(context.sandbox, workspace="mount", mounts=[])
        guard = ShareGuard(as_mounted, context.settings.files, for_jails=True)
        self._attach(guard, loop)
        guard.on_masks = lambda: loop.call_soon_threadsafe(context.emit, "covers-changed")
        try:
            await asyncio.to_thread(guard.start)
        except Exception:
            self._failed()
            raise
