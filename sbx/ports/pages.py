"""A sandbox's pages: its web servers, each at http://PORT.NAME.localhost:HOSTPORT."""

import contextlib
import itertools
import random
import socket
from typing import Annotated, ClassVar

import msgspec

from sbx.base import files, paths
from sbx.base.errors import NotRunningError, SbxError
from sbx.base.values import LOOPBACK, Port
from sbx.ports.record import bind_port
from sbx.sandbox import client, store
from sbx.sandbox.client import on_supervisor
from sbx.sandbox.record import SandboxRecord, TaskRef
from sbx.vm.status import state_of

VARIABLE = "SBX_PAGE_URL"
MAX_PAGES = 32
# Below those that the kernel hands out by itself, so that a port is still free after a restart.
_HOST_PORTS = range(20000, 30000)

PortNumber = Annotated[int, msgspec.Meta(ge=1, le=65535)]
Servers = Annotated[list[PortNumber], msgspec.Meta(max_length=MAX_PAGES)]


class Page(msgspec.Struct, frozen=True):
    # In the guest.
    port: int
    url: str


class Site(msgspec.Struct, frozen=True):
    # No two sandboxes have the same, since a browser keeps cookies by name, whatever the port.
    name: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9][a-z0-9-]{0,50}\Z")]
    host_port: PortNumber

    def url(self, port: int | str = "PORT") -> str:
        return f"http://{port}.{self.name}.localhost:{self.host_port}"


class Pages(files.SandboxDocument):
    NAME: ClassVar[str] = "pages.json"

    site: Site | None = None
    # As the guest last reported them.
    servers: Servers = []


def wanted_name(task: TaskRef | None) -> str | None:
    """None for a sandbox that gets no pages."""
    return task.name if task and not task.is_check else None


def pages_of(sandbox: SandboxRecord) -> list[Page]:
    """Those that can be opened now."""
    stored = Pages.of(sandbox)
    if not (stored.site and files.is_locked(client.lock_path(sandbox))):
        return []
    if not sandbox.host and state_of(sandbox) == "stopped":
        return []
    return [Page(port, stored.site.url(port)) for port in stored.servers]


def is_down(sandbox: SandboxRecord, is_suspended: bool) -> NotRunningError:
    if is_suspended:
        return NotRunningError(f'"{sandbox.name}" is suspended', "reload the page to wake it")
    return NotRunningError(f'"{sandbox.name}" is stopped', "`sbx task attach` starts it")


def bind_site(sandbox: SandboxRecord, name: str) -> tuple[Site, list[socket.socket]]:
    """Listen at its stored site. Where it has none, or the port is taken, another is chosen and stored."""
    with files.locked(paths.data_dir() / "pages.lock"), Pages.editing(sandbox) as stored:
        others = _sites_apart_from(sandbox)
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        ports = [each for each in random.sample(_HOST_PORTS, 50) if all(each != o.host_port for o in others)]
        if stored.site:
            names, ports = itertools.chain([stored.site.name], names), [stored.site.host_port, *ports]
        name = next(each for each in names if all(each != other.name for other in others))
        for port in ports:
            with contextlib.suppress(SbxError):
                sockets = bind_port(Port(LOOPBACK, port, port))
                stored.site = Site(name, port)
                return stored.site, sockets
    raise SbxError("no port on the host's loopback is free for its pages", "`sbx restart` tries again")


def reserve_site(sandbox: SandboxRecord, name: str) -> None:
    if not Pages.of(sandbox).site:
        for each in bind_site(sandbox, name)[1]:
            each.close()


def _sites_apart_from(sandbox: SandboxRecord) -> list[Site]:
    found = []
    for other in store.sandboxes() + store.stubs():
        with contextlib.suppress(SbxError):
            if other.id != sandbox.id and (site := Pages.of(other).site):
                found.append(site)
    return found


# A link makes these calls, to serve on the user's machine the pages of a sandbox elsewhere.


@on_supervisor("pages.site")
def announce_site(sandbox: SandboxRecord, site: Site) -> None:
    """Say where the user finds its pages."""


@on_supervisor("pages.servers")
def await_servers(sandbox: SandboxRecord, known: list[int] | None) -> Servers:
    """The ports of its web servers, once those are not the `known` ones, or after a minute."""


@on_supervisor("pages.dial", "supervisor")
def dial_page(sandbox: SandboxRecord, port: int, wake: bool) -> None:
    """Like `dial_port`, but what the connection carries does not keep the sandbox from being idle."""


@on_supervisor("pages.touch")
def note_visit(sandbox: SandboxRecord) -> None:
    """Somebody uses its pages, so it is not idle."""
