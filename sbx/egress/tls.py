"""TLS over any pipe. asyncio's TLS needs a transport, which a stream from the guest does not have."""

import contextlib
import ssl
import weakref
from collections.abc import Sequence

from sbx.config.tables import NetworkSettings
from sbx.http.limits import LARGEST_CHUNK
from sbx.http.pipes import Pipe
from sbx.uplink.trust import context_for

_RECORD = 16 * 1024
# A MemoryBIO never shrinks, so it is given only this much at a time.
_STEP = 2 * _RECORD
_MAX_HELLO = 64 * 1024

_server_names: weakref.WeakKeyDictionary[object, str | None] = weakref.WeakKeyDictionary()


class TlsPipe:
    """Acts as the client if `host` is given, and otherwise as the server."""

    def __init__(self, inner: Pipe, context: ssl.SSLContext, host: str | None = None, first: bytes = b""):
        self._inner = inner
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, host is None, host)
        self._incoming.write(first)
        self._unread = b""
        self._ended = False

    @property
    def protocol(self) -> str | None:
        return self._session.selected_alpn_protocol()

    @property
    def server_name(self) -> str | None:
        """The client's SNI."""
        return _server_names.get(self._session)

    @property
    def idle(self) -> bool:
        return not (self._incoming.pending or self._ended)

    async def handshake(self) -> None:
        while True:
            try:
                self._session.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not (data := await self._inner.read(_RECORD)):
                    raise ConnectionResetError("the connection ended during the TLS handshake") from None
                self._incoming.write(data)
            except ssl.SSLError:
                with contextlib.suppress(OSError):
                    await self._flush()  # the alert
                raise
            else:
                return await self._flush()

    async def read(self, limit: int = LARGEST_CHUNK, /) -> bytes:
        """May exceed `limit` by a record. Many peers end without close_notify, so that is no error."""
        data, self._unread = self._unread, b""
        if self._incoming.pending:
            data += self._decrypt(b"")
        while not data and not self._ended:
            if data := await self._inner.read(limit):
                data = self._decrypt(data)
            else:
                self._ended = True
        return data

    def unread(self, data: bytes) -> None:
        self._unread = data

    def _decrypt(self, received: bytes) -> bytes:
        incoming, records, view = self._incoming, [], memoryview(received)
        for at in range(0, len(received) or 1, _STEP):
            incoming.write(view[at : at + _STEP])
            try:
                while incoming.pending and not self._ended:
                    records.append(self._session.read(_RECORD))
                    self._ended = not records[-1]
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                self._ended = True
        return b"".join(records)

    async def write(self, data: bytes, /) -> None:
        await self._inner.write(self._encrypt(data))

    def _encrypt(self, data: bytes) -> bytes:
        records, view = [], memoryview(data)
        for at in range(0, len(data), _STEP):
            self._session.write(view[at : at + _STEP])
            records.append(self._outgoing.read())
        return b"".join(records)

    async def send_close_notify(self) -> None:
        # `unwrap` also reads, and would fail on application data that the peer may still send.
        unread = self._incoming.read()
        with contextlib.suppress(ssl.SSLError):
            self._session.unwrap()
        self._incoming.write(unread)
        await self._flush()

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await self._inner.write(self._outgoing.read())

    def write_eof(self) -> None:
        self._inner.write_eof()

    def abort(self) -> None:
        self._inner.abort()


def _note_name(session: object, name: str | None, _: object) -> None:
    _server_names[session] = name


def server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    context.sni_callback = _note_name
    context.set_alpn_protocols(["h2", "http/1.1"])
    return context


async def read_hello(pipe: Pipe, data: bytes) -> tuple[bytes, str | None]:
    """Read a whole ClientHello, and return it with its SNI as OpenSSL parses it. Sends nothing."""
    incoming = ssl.MemoryBIO()
    session = server_context().wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    more = data
    while more and len(data) <= _MAX_HELLO:
        incoming.write(more)
        try:
            session.do_handshake()
        except ssl.SSLWantReadError:
            more = await pipe.read(_RECORD)
            data += more
        except ssl.SSLError:  # always reached, since the context has no certificate
            break
    return data, _server_names.get(session)


class TlsConnector:
    """Starts TLS towards upstreams, trusting the host's store and the user's `ca_files`."""

    def __init__(self, settings: NetworkSettings) -> None:
        self._context = context_for(settings)
        self._has_host_store = False

    async def secure(self, pipe: Pipe, host: str, protocols: Sequence[str]) -> TlsPipe:
        if not self._has_host_store:  # slow to load, and many sandboxes never need it
            self._context.load_default_certs()
            self._has_host_store = True
        self._context.set_alpn_protocols(protocols)  # the session takes a copy
        secured = TlsPipe(pipe, self._context, host)
        await secured.handshake()
        return secured
