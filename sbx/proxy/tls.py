"""TLS over any pipe, and the sandbox's CA. asyncio's TLS needs a transport, which a guest's stream lacks."""

import contextlib
import datetime
import functools
import hashlib
import os
import ssl
import weakref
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


_PEM = serialization.Encoding.PEM


class CertificateAuthority:
    """Its key never leaves the host."""

    def __init__(self, path: Path) -> None:
        """Load the CA from `path`, creating it if needed."""
        if not path.exists():
            write_atomic(path, _new_authority())
        try:
            stored = path.read_bytes()
            self._certificate = x509.load_pem_x509_certificate(stored)
            key = serialization.load_pem_private_key(stored, None)
        except ValueError:
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise SbxError(f"{path} is damaged", "delete it, and the next start makes a new one")
        self._key = key
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())
        self.context_for = functools.lru_cache(maxsize=128)(self._context_for)

    @property
    def pem(self) -> str:
        return self._certificate.public_bytes(_PEM).decode()

    @property
    def subject_hash(self) -> str:
        """The name that OpenSSL looks up in a CA directory. The subject is already in canonical form."""
        digest = hashlib.sha1(self._certificate.subject.public_bytes()[2:], usedforsecurity=False).digest()
        return digest[3::-1].hex()

    def _context_for(self, host: Host) -> ssl.SSLContext:
        name = x509.IPAddress(host.address) if host.address else x509.DNSName(host)
        subject = x509.Name.from_rfc4514_string(f"O=sbx,CN={host[-64:]}")
        certificate = (
            _certificate_builder(subject, self._leaf_key, self._certificate.subject, self._key, days=390)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        context = server_context()
        # ssl loads keys only from a path.
        with open(memory_file("leaf"), "wb", buffering=0) as file:
            file.write(certificate.public_bytes(_PEM) + _key_pem(self._leaf_key))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _new_authority() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN=sbx sandbox {os.urandom(4).hex()}")
    signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    certificate = (
        _certificate_builder(name, key, name, key, days=7300)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(_PEM) + _key_pem(key)


def _certificate_builder(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    issuer: x509.Name,
    issuer_key: ec.EllipticCurvePrivateKey,
    days: int,
) -> x509.CertificateBuilder:
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=2)  # for a clock that lags
    end = start + datetime.timedelta(days=days)
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), start, end)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False
        )
    )


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
