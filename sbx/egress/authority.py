"""The sandbox's own certificate authority. Its key never leaves the host."""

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

from sbx.egress.tls import server_context
from sbx.errors import SbxError
from sbx.policy.names import Host
from sbx.process import memory_file
from sbx.state.files import write_atomic

_PEM = serialization.Encoding.PEM


class CertificateAuthority:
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
