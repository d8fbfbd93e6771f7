"""Downloads by the host itself: Debian's packages, and published images."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator

import httpx2

from sbx.base.errors import SbxError
from sbx.base.units import show_size
from sbx.config.settings import load_settings
from sbx.http.transports import Transport

Progress = Callable[[str], None]

_CHUNK = 1 << 18


class NotFoundError(SbxError):
    pass


class InterruptedDownloadError(SbxError):
    """A retry may succeed."""


def without_password(url: str) -> str:
    return re.sub(r"://[^/]*@", "://", url, count=1)


def client() -> httpx2.Client:
    return httpx2.Client(
        transport=Transport(load_settings().network),
        follow_redirects=True,
        timeout=60,
        headers={"Accept-Encoding": "identity"},
        trust_env=False,
    )


@contextlib.contextmanager
def chunks(http: httpx2.Client, url: str, hint: str) -> Iterator[Iterator[bytes]]:
    shown = without_password(url)
    try:
        with http.stream("GET", url) as response:
            if (status := response.status_code) != 200:
                other = InterruptedDownloadError if status >= 500 else SbxError
                kind = NotFoundError if status == 404 else other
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
