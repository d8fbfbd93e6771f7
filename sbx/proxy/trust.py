"""Where a sandbox's CA is kept, and how programs in the guest are pointed at it."""

import contextlib
from pathlib import Path

from sbx.base.files import write_atomic
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Step

# For programs that bring certificates of their own and would ignore the system's.
BUNDLE_VARIABLES = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "CONDA_SSL_VERIFY",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HEX_CACERTS_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
]

GUEST_ENVIRONMENT = dict.fromkeys(BUNDLE_VARIABLES, "/etc/ssl/certs/ca-certificates.crt") | {
    "NODE_EXTRA_CA_CERTS": "/etc/sbx/trust/ca.pem",
    "PLAYWRIGHT_FIREFOX_POLICIES_JSON": "/etc/firefox/policies/policies.json",
    "JAVA_TOOL_OPTIONS": "-Djavax.net.ssl.trustStore=/etc/sbx/trust/java.jks",
}


def authority_path(sandbox: SandboxRecord) -> Path:
    return sandbox.folder / "authority.pem"


class AuthorityStep(Step):
    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        # Its running programs have loaded the parent's CA. Sharing it opens nothing: the key stays on
        # the host, and a guest only ever talks to its own supervisor.
        with contextlib.suppress(FileNotFoundError):
            write_atomic(authority_path(child), authority_path(parent).read_bytes())
