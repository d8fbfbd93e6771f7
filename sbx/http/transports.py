"""The host's own requests and downloads. They follow the [network] settings, as the proxy does."""

import contextlib
import functools
import os
import re
import ssl
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import httpx2

from sbx.base.errors import SbxError
from sbx.base.values import show_size
from sbx.config.settings import NetworkSettings, load_settings
from sbx.http.names import canonical_host
from sbx.http.routes import Routes, context_for, reachable_first

T = TypeVar("T")

_CONNECT_TIMEOUT = 60


class _Router(Generic[T]):
    _make: Callable[..., T]

    def __init__(self, settings: NetworkSettings) -> None:
        self._routes, self._context = Routes(settings, os.environ), context_for(settings)
        # By origin, since mapped names may share an address but not a certificate.
        self._inner: dict[tuple[str, str, int], T] = {}

    @functools.cached_property
    def _trust(self) -> ssl.SSLContext:
        self._context.load_default_certs()
        return self._context

    def _route(self, request: httpx2.Request) -> tuple[T, httpx2.Request]:
        url = request.url
        if url.scheme not in ("http", "https"):
            raise httpx2.UnsupportedProtocol("it is not an http:// or https:// URL")
        try:
            host, port = canonical_host(url.host), url.port or (443 if url.scheme == "https" else 80)
            fixed = self._routes.fixed(host, port)
            if (origin := (url.scheme, host, port)) not in self._inner:
                local = host == "localhost" or (host.address is not None and host.address.is_loopback)
                proxy = None if fixed or local else self._routes.proxy_for(host, port, url.scheme == "http")
                via = proxy and httpx2.Proxy(proxy.url, ssl_context=self._trust if proxy.tls else None)
                self._inner[origin] = self._make(verify=self._trust, proxy=via, trust_env=False)
        except SbxError as error:
            raise httpx2.ProxyError(f"{error.message}; {error.hint}") from None
        if fixed:
            request = httpx2.Request(
                request.method,
                url.copy_with(host=str(fixed[0]), port=fixed[1]),
                headers=request.headers,
                stream=request.stream,
                extensions={**request.extensions, "sni_hostname": url.host},
            )
        return self._inner[origin], request


class Transport(_Router[httpx2.HTTPTransport], httpx2.BaseTransport):
    _make = httpx2.HTTPTransport

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        inner, request = self._route(request)
        with reachable_first(request.extensions.get("timeout", {}).get("connect") or _CONNECT_TIMEOUT):
            return inner.handle_request(request)

    def close(self) -> None:
        for inner in self._inner.values():
            inner.close()


class AsyncTransport(_Router[httpx2.AsyncHTTPTransport], httpx2.AsyncBaseTransport):
    _make = httpx2.AsyncHTTPTransport

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        inner, request = self._route(request)
        return await inner.handle_async_request(request)

    async def aclose(self) -> None:
        for inner in self._inner.values():
            await inner.aclose()


Progress = Callable[[str], None]

_CHUNK = 1 << 18


class DownloadNotFoundError(SbxError):
    pass


class InterruptedDownloadError(SbxError):
    """A retry may succeed."""


def without_password(url: str) -> str:
    return re.sub(r"://[^/]*@", "://", url, count=1)


def download_client() -> httpx2.Client:
    return httpx2.Client(
        transport=Transport(load_settings().network),
        follow_redirects=True,
        timeout=60,
        headers={"Accept-Encoding": "identity"},
        trust_env=False,
    )


@contextlib.contextmanager
def download(http: httpx2.Client, url: str, hint: str) -> Iterator[Iterator[bytes]]:
    shown = without_password(url)
    try:
        with http.stream("GET", url) as response:
            if (status := response.status_code) != 200:
                other = InterruptedDownloadError if status >= 500 else SbxError
                kind = DownloadNotFoundError if status == 404 else other
                raise kind(f"{shown} answered with status {status}", hint)
            yield response.iter_raw(_CHUNK)
    except (httpx2.UnsupportedProtocol, httpx2.InvalidURL):
        raise SbxError(f"{shown} is not an http:// or https:// URL", hint) from None
    except httpx2.HTTPError as error:
        why = str(error) or type(error).__name__
        raise InterruptedDownloadError(f"cannot download {shown}: {why}", hint) from None


class Meter:
    """Reports each quarter of a transfer. Threads may share one."""

    def __init__(self, total: int, progress: Progress) -> None:
        self._total, self._progress = total, progress
        self._done = self._quarters = 0
        self._lock = threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self._done += count
            if (quarters := 4 * self._done // max(self._total, 1)) > self._quarters:
                self._quarters = quarters
                self._progress(f"      {show_size(self._done)} of {show_size(self._total)}")
