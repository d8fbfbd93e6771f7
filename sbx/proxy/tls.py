"""TLS over any pipe, and the sandbox's CA. asyncio's TLS needs a transport, which a guest's stream lacks."""

import contextlib
import datetime
import functools
import hashlib
import os
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from sbx.base.errors import SbxError
from sbx.base.files import write_atomic
from sbx.base.process import memory_file
from sbx.http.messages import LARGEST_CHUNK, Pipe
from sbx.http.names import Host

_RECORD = 16 * 1024
# A MemoryBIO never shrinks, so it is given only this much at a time.
_STEP = 2 * _RECORD
_MAX_HELLO = 64 * 1024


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
        return getattr(self._session, "sni", None)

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


def server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    context.sni_callback = lambda session, name, _: setattr(session, "sni", name)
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
    return data, getattr(session, "sni", None)


_PEM = serialization.Encoding.PEM


class CertificateAuthority:
    """Its key never leaves the host."""

    def __init__(self, path: Path) -> None:
        """Load the CA from `path`, creating it if needed."""
        if not path.exists():
            write_atomic(path, _new_authority())
        try:
            stored = path.read_bytes()
            certificate = x509.load_pem_x509_certificate(stored)
            key = serialization.load_pem_private_key(stored, None)
        except ValueError:
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise SbxError(f"{path} is damaged", "delete it, and the next start makes a new one")
        self._key = key
        self._name = certificate.subject
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())
        self.context_for = functools.lru_cache(maxsize=128)(self._context_for)
        self.pem = certificate.public_bytes(_PEM).decode()
        # The name that OpenSSL looks up in a CA directory. The subject is already in canonical form.
        digest = hashlib.sha1(self._name.public_bytes()[2:], usedforsecurity=False).digest()
        self.subject_hash = digest[3::-1].hex()

    def _context_for(self, host: Host) -> ssl.SSLContext:
        name = x509.IPAddress(host.address) if host.address else x509.DNSName(host)
        subject = x509.Name.from_rfc4514_string(f"O=sbx,CN={host[-64:]}")
        extensions = [
            x509.SubjectAlternativeName([name]),
            x509.BasicConstraints(ca=False, path_length=None),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        ]
        context = server_context()
        # ssl loads keys only from a path.
        with open(memory_file("leaf"), "wb", buffering=0) as file:
            file.write(_issue(subject, self._leaf_key, self._name, self._key, extensions, days=390))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _new_authority() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN=sbx sandbox {os.urandom(4).hex()}")
    signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    extensions = [x509.BasicConstraints(ca=True, path_length=0), signs_certificates]
    return _issue(name, key, name, key, extensions, days=7300)


def _issue(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    issuer: x509.Name,
    issuer_key: ec.EllipticCurvePrivateKey,
    extensions: list[x509.ExtensionType],
    days: int,
) -> bytes:
    """A certificate and its private key, in PEM."""
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=2)  # for a clock that lags
    end = start + datetime.timedelta(days=days)
    public = key.public_key()
    draft = x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), start, end)
    own_id = x509.SubjectKeyIdentifier.from_public_key(public)
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    for each in (own_id, issuer_id, *extensions):
        draft = draft.add_extension(each, critical=isinstance(each, x509.BasicConstraints | x509.KeyUsage))
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return draft.sign(issuer_key, hashes.SHA256()).public_bytes(_PEM) + private
