"""The [network] settings as variables, for the programs that sbx starts on the host."""

import os

from sbx.config.tables import NetworkSettings
from sbx.uplink.routes import Routes
from sbx.uplink.trust import bundle_file

BUNDLE = "SSL_CERT_FILE"
_BUNDLES = (BUNDLE, "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")


def environment(settings: NetworkSettings) -> dict[str, str]:
    routes, found = Routes(settings, os.environ), {}
    if routes.secure_proxy or routes.plain_proxy:
        direct = ",".join(dict.fromkeys([*routes.direct, "localhost", "127.0.0.1", "::1"]))
        found = {"HTTPS_PROXY": routes.secure_proxy, "HTTP_PROXY": routes.plain_proxy, "NO_PROXY": direct}
        # Programs disagree on the case, and Node reads them only when told to.
        found |= {name.lower(): value for name, value in found.items()} | {"NODE_USE_ENV_PROXY": "1"}
    return found | (
        dict.fromkeys(_BUNDLES, str(bundle_file(settings).resolve())) if settings.ca_files else {}
    )
