"""What a request for a page asks for, and which headers change on its way. There is no I/O here.

Host reaches the server as the browser sent it, so the links that the server builds lead back to it.
"""

import re

from sbx.http.messages import Headers, HttpRequest, header
from sbx.ports.pages import Site

_URL = re.compile(rb"(?is)(?:http:)?//([^/?#]*?)(?::(\d{1,5}))?([/?#].*)?")
_LOOPBACK = (b"localhost", b"127.0.0.1", b"0.0.0.0", b"[::1]", b"[::]")
_COOKIE_DOMAIN = re.compile(rb"(?i);\s*domain\s*=\s*\.?([^;]*)")


def guest_port(site: Site, authority: bytes) -> int | None:
    """None for a name that is not this site's. Any host port will do, since a tunnel changes it."""
    named = re.fullmatch(rb"(?i)([1-9]\d{0,4})[.-]%b\.localhost(?::\d{1,5})?" % site.name.encode(), authority)
    return int(named[1]) if named and int(named[1]) < 65536 else None


def one_label_url(request: HttpRequest) -> bytes | None:
    """The same page as PORT-NAME.localhost, for Rails, which accepts only one label before `.localhost`."""
    if request.authority.count(b".") == 1:
        return None
    return b"http://%b%b" % (request.authority.replace(b".", b"-", 1), request.target)


def is_from_another_site(site: Site, request: HttpRequest) -> bool:
    """Dev servers let any page under `.localhost` read them, and so would let another task's."""
    origin, mode = (header(request.headers, name) for name in (b"origin", b"sec-fetch-mode"))
    is_same = header(request.headers, b"sec-fetch-site") == b"same-origin"
    if not origin or is_same or mode == b"navigate":
        return False
    return guest_port(site, origin.removeprefix(b"http://")) is None


def is_deliberate(request: HttpRequest) -> bool:
    """Whether a person or a plain client asks, and not a page that retries or reloads by itself."""
    headers = request.headers
    if not (source := header(headers, b"sec-fetch-site")):
        return not (request.upgrade and header(headers, b"origin"))  # a browser's WebSocket has only that
    if header(headers, b"sec-fetch-mode") != b"navigate" or header(headers, b"sec-purpose"):
        return False
    return source != b"same-origin" or bool(header(headers, b"sec-fetch-user"))


def for_server(request: HttpRequest, port: int) -> Headers:
    """Next.js gives its own files and hot reload only to an origin with at most one label before that."""
    if not re.search(rb"/(_next/|__nextjs)", request.target):
        return request.headers
    own = (b"origin", b"http://%b" % request.authority)
    return [(b"origin", b"http://localhost:%d" % port) if each == own else each for each in request.headers]


def for_browser(site: Site, request: HttpRequest, headers: Headers) -> Headers:
    changed = []
    for name, value in headers:
        if name == b"location":
            changed.append((name, _location(site, request.authority, value)))
        elif name == b"set-cookie":
            changed.append((name, _cookie(site, value)))
        else:
            changed.append((name, value))
    return changed


def _location(site: Site, authority: bytes, location: bytes) -> bytes:
    """A server may name itself as the guest sees it, or put its own port after the name that it was sent."""
    if not (url := _URL.fullmatch(location)):
        return location
    host, port, rest = url[1].lower(), int(url[2] or 80), url[3] or b""
    asked, colon, host_port = authority.partition(b":")
    if host in _LOOPBACK:
        is_this_server = port in (site.host_port, guest_port(site, authority))
        host = asked if is_this_server else b"%d.%b.localhost" % (port, site.name.encode())
    elif guest_port(site, host) is None:
        return location
    return b"http://%b%b%b%b" % (host, colon, host_port, rest)


def _cookie(site: Site, cookie: bytes) -> bytes:
    """One for a domain beyond the site, such as `localhost`, is kept for the host that sets it."""
    own = f"{site.name}.localhost".encode()
    return _COOKIE_DOMAIN.sub(lambda domain: domain[0] if domain[1].strip().lower() == own else b"", cookie)
