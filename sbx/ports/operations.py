"""Reaching servers in a sandbox from the host. A port is written [[ADDRESS:]HOSTPORT:]PORT."""

from collections.abc import Sequence

from sbx.base.errors import NotFoundError, NotRunningError, SbxError
from sbx.base.values import Port, parse_port
from sbx.ports import step as ports_step
from sbx.ports.pages import Page, Pages, pages_of
from sbx.ports.record import port_problems, published
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded, on_client, on_stub


@on_stub
def publish(name: str | None, ports: Sequence[str]) -> list[Port]:
    """All or none. A host port of 0 picks a free one. Publishing twice changes nothing."""
    wanted, sandbox = list(map(parse_port, ports)), store.reserve(name)
    before, added = published(sandbox), ports_step.add(sandbox, wanted)
    client.reload(sandbox)
    found = _problems(sandbox) or {}
    for port in added:
        if str(port) in found:
            ports_step.unpublish(sandbox, *(each for each in added if each not in before))
            raise SbxError(*found[str(port)])
    return added


def _problems(sandbox: SandboxRecord) -> dict[str, tuple[str, str]] | None:
    """None when the sandbox is down."""
    try:
        return port_problems(sandbox)
    except NotRunningError:
        return None


@forwarded("ports.asked_for")
def asked_for(name: str | None) -> list[int]:
    """The ports that its devcontainer forwards, and that are not published."""
    from sbx.environment.step import unpublished_ports

    return unpublished_ports(store.require(name))


@on_stub
def unpublish(name: str | None, ports: Sequence[str]) -> None:
    """A lone number is a host port, or else a guest port. Open connections end."""
    sandbox = store.require_reserved(name)
    present = published(sandbox)
    ports_step.unpublish(sandbox, *(port for text in ports for port in _named(text, present)))


def _named(text: str, present: list[Port]) -> list[Port]:
    asked = parse_port(text)
    found = [port for port in present if asked.host_port in (0, port.host_port)]
    if ":" in text:
        found = [port for port in found if port.guest_port == asked.guest_port]
    if text.count(":") > 1:
        found = [port for port in found if port.address == asked.address]
    if ":" not in text and not found:
        found = [port for port in present if port.guest_port == asked.guest_port]
    if not found:
        raise NotFoundError(f"{text} is not published", "`sbx port ls` lists the ports that are")
    return found


@on_client("on_known_stub")
def pages(name: str | None) -> list[Page]:
    """The web servers that were found in a task's sandbox, with their addresses. It is never woken."""
    return pages_of(store.require_reserved(name))


@on_client("on_known_stub")
def page_url(name: str | None) -> str | None:
    """The address of any page of a task's sandbox, with PORT for the server's port."""
    site = Pages.of(store.require_reserved(name)).site
    return site.url() if site else None


@on_stub
def list_all(name: str | None) -> dict[Port, str]:
    """Each with "listening", or with why it is not."""
    sandbox = store.require_reserved(name)
    ports = published(sandbox)
    found = _problems(sandbox) if ports else None
    return {
        port: "sandbox is down" if found is None else found.get(str(port), ["listening"])[0] for port in ports
    }
