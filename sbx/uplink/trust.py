"""Which certificates the host accepts from a server: its own store's, and the user's `ca_files`."""

import hashlib
import ssl
from pathlib import Path

from sbx.config import limits
from sbx.config.tables import NetworkSettings
from sbx.errors import SbxError
from sbx.state import paths
from sbx.state.files import write_atomic


def context_for(settings: NetworkSettings) -> ssl.SSLContext:
    """Without the host's store, which is slow to load.

    Not Python's default context: from 3.13 that rejects a CA without key usage, as many companies' are.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    for path in (paths.config_dir() / Path(name).expanduser() for name in settings.ca_files):
        try:
            context.load_verify_locations(cadata=_certificates(limits.read(path, limits.MAX_CERTIFICATES)))
        except (OSError, ValueError) as error:
            why = (
                "it holds no certificate" if isinstance(error, ssl.SSLError | ValueError) else error.strerror
            )
            raise SbxError(f"cannot use {path}: {why}", "correct ca_files under [network]") from None
    return context


def _certificates(content: bytes) -> str | bytes:
    """PEM, whatever its comments and encoding, or else DER."""
    text = content.replace(b"\0", b"").replace(b"\r\n", b"\n").replace(b"\r", b"\n").decode("ascii", "ignore")
    return text if "-----BEGIN" in text else content


def bundle_file(settings: NetworkSettings) -> Path:
    """Both in one file, for other programs."""
    own, store = context_for(settings).get_ca_certs(binary_form=True), ssl.get_default_verify_paths().cafile
    content = Path(store).read_bytes() + b"\n" if store else b""
    content += "".join(map(ssl.DER_cert_to_PEM_cert, own)).encode()
    path = paths.private(paths.cache_dir() / "trust") / f"{hashlib.sha256(content).hexdigest()[:16]}.pem"
    if not path.exists():
        write_atomic(path, content)
    return path
