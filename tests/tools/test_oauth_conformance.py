"""The MCP conformance suite's scenarios on a client's authorization."""

import subprocess
import sys

import pytest

from tests.support.cli import REPOSITORY
from tests.support.mcp import real

# All but cross-app access, an extension that sbx does not have.
SCENARIOS = """metadata-default metadata-var1 metadata-var2 metadata-var3 basic-cimd pre-registration
scope-from-www-authenticate scope-from-scopes-supported scope-omitted-when-undefined scope-step-up
scope-retry-limit token-endpoint-auth-basic token-endpoint-auth-post token-endpoint-auth-none
2025-03-26-oauth-metadata-backcompat 2025-03-26-oauth-endpoint-fallback resource-mismatch
offline-access-scope offline-access-not-supported client-credentials-jwt client-credentials-basic"""


@pytest.mark.parametrize("scenario", SCENARIOS.split())
def test_scenario(scenario):
    suite = real.node_modules() / "@modelcontextprotocol/conformance/dist/index.js"
    client = f"{sys.executable} -m tests.support.mcp.oauth_client"
    words = ["client", "--command", client, "--scenario", f"auth/{scenario}", "--timeout", "120000"]
    done = subprocess.run([real.node_24(), suite, *words], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0 and "OVERALL: PASSED" in done.stderr, done.stderr[-3000:]
