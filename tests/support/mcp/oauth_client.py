"""The client for the conformance suite's scenarios: sbx's own commands, used as a person would use them."""

import contextlib
import json
import os
import re
import sys

from mcp import MCPError

from sbx.base.errors import SbxError
from sbx.mcp.servers import require_server
from tests.support.cli import Sbx, using
from tests.support.mcp.rig import command, run, store_secret

BROWSER = "curl -q -sL --noproxy * -o /dev/null %s"


def flags_for(scenario, given, folder):
    flags = ["--machine"] * ("client-credentials" in scenario)
    # This scenario's metadata names another issuer than its own address, which sbx refuses by default.
    flags += ["--lax-issuer"] * ("metadata-backcompat" in scenario)
    if "cimd" in scenario:
        return ["--client-id", "https://conformance-test.local/client-metadata.json"]
    if "client_secret" in given:
        store_secret("client", given["client_secret"])
        flags += ["--client-secret", "client"]
    if "private_key_pem" in given:
        (folder / "key.pem").write_text(given["private_key_pem"])
        flags += ["--private-key", folder / "key.pem"]
    return [*flags, "--client-id", given["client_id"]] if "client_id" in given else flags


def call_a_tool():
    """Through the gateway, as an agent does. Returns the error, if any."""
    errors = []

    async def scenario(rig):
        await rig.command("grant", "remote")
        async with rig.client("remote") as client:
            try:
                for tool in (await client.list_tools()).tools[:1]:
                    result = await client.call_tool(tool.name, {})
                    errors.extend(each.text for each in result.content if result.is_error)
            except MCPError as error:
                errors.append(error.message)

    run(scenario)
    return "".join(errors)


def main(url):
    scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
    given = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    sbx = Sbx()
    sbx.env["BROWSER"] = BROWSER
    with contextlib.ExitStack() as stack:
        stack.callback(sbx.destroy)
        stack.enter_context(using(sbx))
        command("add", "remote", "--url", url)
        try:
            command("login", "remote", *flags_for(scenario, given, sbx.top))
        except SbxError as error:
            sys.exit(error.message)
        assert require_server("remote").oauth
        if wanted := re.search("`sbx mcp (login remote --scope .*)`", error := call_a_tool()):
            command(*wanted[1].split())
            error = call_a_tool()
        sys.exit(error or 0)


if __name__ == "__main__":
    main(sys.argv[1])
